"""A learner without a step size: a mixture of OGD and ConvgAdam experts, led by recent losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, mixing, ogd
from rolling_regret.optimizers import convg_adam as adam

# A step on each rung changes a typical sample's loss by about so many times that loss.
_LADDER = 30 * 3.5 ** -np.arange(8)
# No expert's log weight falls further behind than this, so any can take the lead again.
_MOST_LAG = 20.0
_SCORE_WINDOWS = 0.5
_SCALE_WINDOWS = 10
# No sample counts for more than so many typical ones.
_OUTLIER_CLIP = 100
# A step that leaves less than this share of the loss has only gained margin, as on the hinge.
_FITTED_SHARE = 0.01


class SelfTuningState(NamedTuple):
    """State of `self_tuning`. Its experts lie along a leading axis, from the largest step down.

    Attributes:
        count: Updates so far.
        scales: Slow averages of the loss, and of its gradient's squared L2 norm and L1 norm.
        plain: The OGD experts' weights.
        adaptive: The ConvgAdam experts' weights.
        moments: The ConvgAdam experts' states.
        lag: Each expert's discounted loss, less the leader's; OGD's first.
        variance: The discounted variance of the experts' losses under the mixture.
        shares: Each expert's share of the mixture.
    """

    count: jax.Array  # type: ignore[assignment]
    scales: jax.Array
    plain: PyTree
    adaptive: PyTree
    moments: adam.ConvgAdamState
    lag: jax.Array
    variance: jax.Array
    shares: jax.Array


def self_tuning(
    window: int = 1000, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs OGD and ConvgAdam at eight step sizes each, and plays a weighted mean of their weights.

    The step sizes follow the scale of the losses and gradients. An expert's share falls
    exponentially with its recent loss, and one that falls far behind restarts from the mixture.
    It is meant for convex losses that are not negative.

    Each expert needs its own gradient, so `update` needs `value_fn`, the sample's loss as a
    function of the weights. `rr.run` passes it. Earlier stages of a chain do not reach the experts.

    Args:
        window: The number of samples over which performance matters.
        domain: A set to keep the weights in.

    >>> data = np.ones((100, 1)), np.full(100, 5000.0)
    >>> result = rr.run(rr.self_tuning(window=50), rr.Linear("squared", num_features=1), data)
    >>> round(float(result.params[0, 0]), -2)
    5000.0
    """
    errors.check_number("window", window, positive=True)
    domains.check_domain(domain)

    def init(params: PyTree) -> SelfTuningState:
        mixing.refuse_masks("self_tuning", params)
        experts = mixing.repeated(params, len(_LADDER))
        moments = jax.vmap(adam.scale_by_convg_adam().init)(experts)
        lag = jnp.zeros(2 * len(_LADDER))
        rest = (lag, jnp.zeros([]), jnp.full_like(lag, 1 / len(lag)))
        return SelfTuningState(base.new_counter(), jnp.zeros(3), experts, experts, moments, *rest)

    def update(
        updates: PyTree,
        state: SelfTuningState,
        params: PyTree | None = None,
        *,
        value_fn: Callable[[PyTree], jax.Array] | None = None,
        value: jax.Array | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, SelfTuningState]:
        del extra_args
        params, value_fn = mixing.required_value_fn("self_tuning", updates, params, value_fn)
        state = _rescaled(state, value_fn(params) if value is None else value, updates, window)
        state, losses = _experts_step(state, value_fn, domain)
        state, lost = _reweighted(state, losses, window)
        plain, adaptive = (
            jax.tree.map(lambda x, w, bad=bad: jnp.where(_along(bad, x), w[None], x), each, params)
            for each, bad in zip((state.plain, state.adaptive), jnp.split(lost, 2), strict=True)
        )
        # Without barriers, XLA works out each expert's step again wherever it is used.
        plain, adaptive = jax.lax.optimization_barrier((plain, adaptive))
        first, second = jnp.split(state.shares, 2)
        mixture = optax.tree.add(
            mixing.weighted_mean(first, [plain]), mixing.weighted_mean(second, [adaptive])
        )
        return optax.tree.sub(mixture, params), state._replace(plain=plain, adaptive=adaptive)

    return base.rule(init, update, base.Recipe(self_tuning, (window, domain)))


def effective_step(state: SelfTuningState) -> float:
    """The geometric mean, by share, of the experts' step sizes."""
    return float(jnp.exp(state.shares @ jnp.log(jnp.concatenate(_step_sizes(state)))))


def _step_sizes(state: SelfTuningState) -> tuple[jax.Array, jax.Array]:
    """For OGD, and for ConvgAdam."""
    loss, squared_norm, l1_norm = jnp.where(state.scales > 0, state.scales, 1)
    ladder = jnp.asarray(_LADDER, loss.dtype) * loss
    return ladder / squared_norm, ladder / l1_norm


def _rescaled(state: SelfTuningState, loss: Any, gradient: PyTree, window: int) -> SelfTuningState:
    norms = optax.tree.norm(gradient, squared=True), optax.tree.norm(gradient, ord=1)
    seen = jnp.nan_to_num(jnp.array([jnp.abs(loss), *norms], state.scales.dtype))
    count = jnp.asarray(optax.safe_increment(state.count))
    span = jnp.minimum(count.astype(seen.dtype), _SCALE_WINDOWS * window)
    # Early on, a large value is more likely the true scale than an outlier.
    settled = (state.scales > 0) & (count > _OUTLIER_CLIP)
    seen = jnp.where(settled, jnp.minimum(seen, _OUTLIER_CLIP * state.scales), seen)
    return state._replace(count=count, scales=state.scales + (seen - state.scales) / span)


def _experts_step(
    state: SelfTuningState, value_fn: Callable[[PyTree], jax.Array], domain: domains.Domain | None
) -> tuple[SelfTuningState, jax.Array]:
    """Every expert learns from the sample. Also gives their losses from before."""

    def learn(rule: Any, weights: PyTree, rule_state: Any) -> tuple[PyTree, Any, jax.Array]:
        loss, gradient = jax.value_and_grad(value_fn)(weights)
        gradient = jax.tree.map(lambda g: jnp.where(jnp.isnan(g), 0, g), gradient)
        steps, rule_state = rule.update(gradient, rule_state, weights)
        trial = jax.lax.optimization_barrier(optax.apply_updates(weights, steps))
        # A step that overshoots this very sample stops at the bottom of a fitted parabola. For a
        # linear model, these two slopes reuse the products that the two losses need anyway.
        after = value_fn(trial)
        here, there = (jax.jvp(value_fn, (weights,), (x,))[1] for x in (weights, trial))
        fall = here - there
        overshoots = (after > _FITTED_SHARE * loss) & (fall > 0) & (fall > 2 * (loss - after))
        length = jnp.where(
            overshoots, fall / jnp.where(overshoots, 2 * (after - loss + fall), 1), 1
        )
        moved = optax.tree.add_scale(weights, length, optax.tree.sub(trial, weights))
        return moved, rule_state, loss

    def plain(eta: Any, weights: PyTree) -> tuple[PyTree, Any, jax.Array]:
        rule = ogd.ogd(eta, domain)
        return learn(rule, weights, rule.init(weights))

    def adaptive(eta: Any, weights: PyTree, moments: Any) -> tuple[PyTree, Any, jax.Array]:
        return learn(adam.convg_adam(eta, domain=domain), weights, moments)

    plain_steps, adaptive_steps = _step_sizes(state)
    first, _, first_losses = jax.vmap(plain)(plain_steps, state.plain)
    second, moments, losses = jax.vmap(adaptive)(adaptive_steps, state.adaptive, state.moments)
    state = state._replace(plain=first, adaptive=second, moments=moments)
    return state, jnp.concatenate([first_losses, losses]).astype(state.lag.dtype)


def _reweighted(
    state: SelfTuningState, losses: jax.Array, window: int
) -> tuple[SelfTuningState, jax.Array]:
    """Exponential weights, at a rate of one over the losses' spread. Also gives who restarts."""
    unit, broken = jnp.where(state.scales[0] > 0, state.scales[0], 1), ~jnp.isfinite(losses)
    least = jnp.min(jnp.where(broken, jnp.inf, losses))
    excess = jnp.fmin(jnp.where(broken, jnp.inf, losses - least), _OUTLIER_CLIP * unit)
    deviation = excess - jnp.sum(state.shares * excess)
    discount = 1 - 1 / jnp.maximum(_SCORE_WINDOWS * window, 2)
    variance = discount * state.variance + jnp.sum(state.shares * deviation**2)
    spread = numerics.sqrt(variance) + 1e-6 * unit
    lag = discount * state.lag + excess
    lag -= lag.min()
    lost = broken | (lag > 2 * _MOST_LAG * spread)
    shares = jax.nn.softmax(-lag / spread)
    lag = jnp.minimum(lag, _MOST_LAG * spread)
    return state._replace(lag=lag, variance=variance, shares=shares), lost


def _along(values: jax.Array, experts: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (experts.ndim - 1))
