"""A learner without a step size: a mixture of OGD and ConvgAdam experts, led by recent losses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, convg_adam, mixing, ogd

# The step-size grid. Each step changes a typical sample's loss by about so many times that loss.
_RELATIVE_STEPS = 30 * 3.5 ** -np.arange(8)
# No expert's log weight falls further behind than this, so any can take the lead again.
_MAX_LAG = 20.0
_LOSS_MEMORY = 0.5  # In windows, of the losses that the experts are judged by.
_SCALE_MEMORY = 10  # In windows, of the averages that place the grid.
_OUTLIER_CLIP = 100  # No sample counts for more than so many typical ones.
# A step that leaves less than this fraction of the loss has only gained margin, as on the hinge.
_FITTED_FRACTION = 0.01


@serialise.stored("count", "scales", "plain", "adaptive", "moments", "lag", "variance", "shares")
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
        shares: Each expert's weight in the mixture.
    """

    count: jax.Array  # type: ignore[assignment]
    scales: jax.Array
    plain: PyTree
    adaptive: PyTree
    moments: convg_adam.ConvgAdamState
    lag: jax.Array
    variance: jax.Array
    shares: jax.Array


class _ExpertStep(NamedTuple):
    """An expert's weights and optimizer state after a sample, and its loss from before."""

    weights: PyTree
    opt_state: PyTree
    loss: jax.Array


def self_tuning(
    window: int = 1000, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Runs OGD and ConvgAdam at eight step sizes each, and plays a weighted mean of their weights.

    The step sizes follow the scale of the losses and gradients. An expert's weight in the mixture
    falls exponentially with its recent loss::

        lag_i = its discounted sum of losses, less the leader's
        p     = softmax(-lag / sqrt(the discounted variance of the experts' losses))
        w     = sum of p_i w_i

    An expert that falls far behind restarts from the mixture. This is meant for convex losses that
    are not negative. Earlier stages of a chain do not reach the experts.

    Args:
        window: The number of samples over which performance matters.
        domain: A set to keep the weights in.

    Returns:
        An optax transformation, whose state is a `SelfTuningState`. Each expert needs its own
        gradient, so `update` needs `value_fn`, the sample's loss as a function of the weights.
        `rr.run` passes it.

    Examples:
        >>> data = np.ones((100, 1)), np.full(100, 5000.0)
        >>> result = rr.run(rr.self_tuning(window=50), rr.Linear("squared", num_features=1), data)
        >>> round(float(result.params[0, 0]), -2)
        5000.0
    """
    errors.check_number("window", window, positive=True)
    domains.check_domain(domain)

    def init(params: PyTree) -> SelfTuningState:
        mixing.refuse_masks("self_tuning", params)
        experts = mixing.replicate(params, len(_RELATIVE_STEPS))
        num_experts = 2 * len(_RELATIVE_STEPS)
        lag = jnp.zeros(num_experts)
        return SelfTuningState(
            count=base.new_counter(),
            scales=jnp.zeros(3),
            plain=experts,
            adaptive=experts,
            moments=jax.vmap(convg_adam.scale_by_convg_adam().init)(experts),
            lag=lag,
            variance=jnp.zeros([]),
            shares=jnp.full_like(lag, 1 / num_experts),
        )

    def update(
        updates: PyTree,
        state: SelfTuningState,
        params: PyTree | None = None,
        *,
        value_fn: base.ValueFn | None = None,
        value: jax.Array | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, SelfTuningState]:
        del extra_args
        params, value_fn = mixing.require_params_and_value_fn(
            "self_tuning", updates, params, value_fn
        )
        if value is None:
            value = value_fn(params)
        state = _update_scales(state, value, updates, window)
        state, losses = _step_experts(state, value_fn, domain)
        state, must_restart = _reweight(state, losses, window)

        ogd_restarts, adam_restarts = jnp.split(must_restart, 2)
        ogd_experts = _restart(state.plain, ogd_restarts, params)
        adam_experts = _restart(state.adaptive, adam_restarts, params)
        # Without barriers, XLA works out each expert's step again wherever it is used.
        ogd_experts, adam_experts = jax.lax.optimization_barrier((ogd_experts, adam_experts))

        ogd_mixture_weights, adam_mixture_weights = jnp.split(state.shares, 2)
        mean = optax.tree.add(
            mixing.weighted_mean(ogd_mixture_weights, [ogd_experts]),
            mixing.weighted_mean(adam_mixture_weights, [adam_experts]),
        )
        state = state._replace(plain=ogd_experts, adaptive=adam_experts)
        return optax.tree.sub(mean, params), state

    return base.make_rule(init, update, base.Recipe(self_tuning, (window, domain)))


def effective_step(state: SelfTuningState) -> float:
    """Returns the geometric mean of the experts' step sizes, weighted as they are mixed."""
    step_sizes = jnp.concatenate(_step_size_grids(state))
    return float(jnp.exp(numerics.product(state.shares, jnp.log(step_sizes))))


def _step_size_grids(state: SelfTuningState) -> tuple[jax.Array, jax.Array]:
    """Returns the step sizes of the OGD experts, and those of the ConvgAdam experts."""
    loss, squared_norm, l1_norm = jnp.where(state.scales > 0, state.scales, 1)
    loss_changes = jnp.asarray(_RELATIVE_STEPS, loss.dtype) * loss
    return loss_changes / squared_norm, loss_changes / l1_norm


def _update_scales(
    state: SelfTuningState, loss: jax.Array, gradient: PyTree, window: int
) -> SelfTuningState:
    """Counts the sample, and adds it to the averages that place the step-size grids."""
    squared_norm = optax.tree.norm(gradient, squared=True)
    l1_norm = optax.tree.norm(gradient, ord=1)
    observed = jnp.array([jnp.abs(loss), squared_norm, l1_norm], state.scales.dtype)
    observed = jnp.nan_to_num(observed)
    count = base.increment(state.count)
    span = jnp.minimum(count.astype(observed.dtype), _SCALE_MEMORY * window)
    # Early on, a large value is more likely the true scale than an outlier.
    is_settled = (state.scales > 0) & (count > _OUTLIER_CLIP)
    observed = jnp.where(is_settled, jnp.minimum(observed, _OUTLIER_CLIP * state.scales), observed)
    return state._replace(count=count, scales=state.scales + (observed - state.scales) / span)


def _step_experts(
    state: SelfTuningState, value_fn: base.ValueFn, domain: domains.Domain | None
) -> tuple[SelfTuningState, jax.Array]:
    """Lets every expert learn from the sample. Also returns their losses from before."""

    def step_ogd(step_size: jax.Array, weights: PyTree) -> _ExpertStep:
        optimizer = ogd.ogd(step_size, domain)
        return _step_expert(optimizer, weights, optimizer.init(weights), value_fn)

    def step_adam(step_size: jax.Array, weights: PyTree, opt_state: PyTree) -> _ExpertStep:
        optimizer = convg_adam.convg_adam(step_size, domain=domain)
        return _step_expert(optimizer, weights, opt_state, value_fn)

    ogd_step_sizes, adam_step_sizes = _step_size_grids(state)
    ogd_steps = jax.vmap(step_ogd)(ogd_step_sizes, state.plain)
    adam_steps = jax.vmap(step_adam)(adam_step_sizes, state.adaptive, state.moments)
    state = state._replace(
        plain=ogd_steps.weights, adaptive=adam_steps.weights, moments=adam_steps.opt_state
    )
    return state, jnp.concatenate([ogd_steps.loss, adam_steps.loss]).astype(state.lag.dtype)


def _step_expert(
    optimizer: optax.GradientTransformation,
    weights: PyTree,
    opt_state: PyTree,
    value_fn: base.ValueFn,
) -> _ExpertStep:
    """Takes one step. If it overshoots this very sample, it stops at a fitted parabola's bottom."""
    loss, gradient = jax.value_and_grad(value_fn)(weights)
    gradient = jax.tree.map(lambda leaf: jnp.where(jnp.isnan(leaf), 0, leaf), gradient)
    steps, opt_state = optimizer.update(gradient, opt_state, weights)
    trial = jax.lax.optimization_barrier(optax.apply_updates(weights, steps))
    trial_loss = value_fn(trial)

    # For a linear model, these two slopes reuse the products that the two losses need anyway.
    _, slope_along_weights = jax.jvp(value_fn, (weights,), (weights,))
    _, slope_along_trial = jax.jvp(value_fn, (weights,), (trial,))
    predicted_fall = slope_along_weights - slope_along_trial

    overshoots = (
        (trial_loss > _FITTED_FRACTION * loss)
        & (predicted_fall > 0)
        & (predicted_fall > 2 * (loss - trial_loss))
    )
    curvature = jnp.where(overshoots, 2 * (trial_loss - loss + predicted_fall), 1)
    fraction = jnp.where(overshoots, predicted_fall / curvature, 1)
    new_weights = optax.tree.add_scale(weights, fraction, optax.tree.sub(trial, weights))
    return _ExpertStep(new_weights, opt_state, loss)


def _reweight(
    state: SelfTuningState, losses: jax.Array, window: int
) -> tuple[SelfTuningState, jax.Array]:
    """Takes a step of exponential weights, at a temperature of the losses' spread.

    Returns:
        The new state, and which experts must restart.
    """
    mean_loss = state.scales[0]
    typical_loss = jnp.where(mean_loss > 0, mean_loss, 1)
    has_diverged = ~jnp.isfinite(losses)
    min_loss = jnp.min(jnp.where(has_diverged, jnp.inf, losses))
    excess = jnp.where(has_diverged, jnp.inf, losses - min_loss)
    excess = jnp.fmin(excess, _OUTLIER_CLIP * typical_loss)

    deviation = excess - jnp.sum(state.shares * excess)
    discount = 1 - 1 / jnp.maximum(_LOSS_MEMORY * window, 2)
    variance = discount * state.variance + jnp.sum(state.shares * deviation**2)
    temperature = numerics.sqrt(variance) + 1e-6 * typical_loss

    lag = discount * state.lag + excess
    lag -= lag.min()
    must_restart = has_diverged | (lag > 2 * _MAX_LAG * temperature)
    mixture_weights = jax.nn.softmax(-lag / temperature)
    lag = jnp.minimum(lag, _MAX_LAG * temperature)
    return state._replace(lag=lag, variance=variance, shares=mixture_weights), must_restart


def _restart(experts: PyTree, must_restart: jax.Array, params: PyTree) -> PyTree:
    """Sets the chosen experts' weights to `params`."""

    def restart_leaf(stack: jax.Array, leaf: jax.Array) -> jax.Array:
        chosen = must_restart.reshape(-1, *[1] * (stack.ndim - 1))
        return jnp.where(chosen, leaf[None], stack)

    return jax.tree.map(restart_leaf, experts, params)
