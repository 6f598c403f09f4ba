"""The recipe with nothing to tune: Kalman filters and scale-free rules, under fixed share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, convg_adam, covariance, fixed_share, kalman, ogd

_MEMORY = 10_000  # In samples.
# Where nothing else stops an overshoot, no rung is above this times the samples so far. A mixture
# would otherwise pay for its wildest experts before it has had time to judge them.
_RISE = 0.25
# Each filter's drift and prior. The wide priors suit features that are far from zero.
# fmt: off
_FILTERS = (
    (1e-8, 0.02), (1e-7, 0.2), (1e-6, 300.0), (1e-5, 0.1), (1e-4, 1.0),
    (1e-3, 100.0), (1e-2, 1.0), (0.1, 1.0), (1.0, 10.0), (10.0, 10.0),
)
# fmt: on
_DIAGONAL_FILTERS = ((1e-7, 0.01), (1e-5, 0.1))
_WIDEST_PRIOR = max(prior for _, prior in _FILTERS)
_FIRST_GAP = 8  # In units of the first loss.
_MOST_USUAL_LOSSES = 1e4  # What one sample may count for, at zero weights.
_RUNGS = 30 * 4.0 ** -np.arange(7)


class ScaleFreeState(NamedTuple):
    """`scales` are slow averages whose ratio is the unit of the step size."""

    count: jax.Array  # type: ignore[assignment]
    scales: jax.Array
    inner: PyTree


def scale_free(
    name: base.Static, rung: Any, domain: domains.Domain | None, fixed: Any = 0.0
) -> base.Rule:
    """The named rule, with a step that changes a typical loss by about `rung` times that loss.

    The loss is taken at zero weights, so that the unit depends on the data and not on the learner.
    A loss that can be negative has no such size: there a step is `rung` tenths of the radius.
    A `fixed` step above 0 takes the place of all that.
    """
    plain = name.value == "ogd"

    def rule(step: Any) -> Any:
        # Without momentum, a weight rests while its feature does, however the step size moves.
        return ogd.ogd(step, domain) if plain else convg_adam.convg_adam(step, 0.0, domain=domain)

    def init(params: PyTree) -> ScaleFreeState:
        return ScaleFreeState(base.new_counter(), jnp.zeros(2), rule(0.0).init(params))

    def measures(gradient: PyTree, value_fn: Any, linear: base.LinearSample | None) -> Any:
        if linear and not linear.nonnegative:
            size = numerics.norm(gradient) if plain else 1.0
            return (domain.radius if domain else 1) / 10, size
        at = linear.loss_and_gradient if linear else jax.value_and_grad(value_fn)
        loss, gradient = at(optax.tree.zeros_like(gradient))
        return jnp.abs(loss), optax.tree.norm(
            gradient, **({"squared": True} if plain else {"ord": 1})
        )

    def update(
        updates: PyTree,
        state: ScaleFreeState,
        params: PyTree | None = None,
        *,
        value: jax.Array,
        value_fn: Callable[[PyTree], jax.Array],
        linear: base.LinearSample | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, ScaleFreeState]:
        del extra_args
        count = jnp.asarray(optax.safe_increment(state.count))
        seen = jnp.array(measures(updates, value_fn, linear), state.scales.dtype)
        scales = state.scales + (seen - state.scales) / jnp.minimum(count, _MEMORY).astype(
            seen.dtype
        )
        reached = jnp.minimum(rung, _RISE * count) if linear and linear.bounded_slope else rung
        step = reached * scales[0] / numerics.above_zero(scales[1])
        if plain and linear:
            step = step / jnp.maximum(step * linear.l2, 1)
        steps, inner = rule(jnp.where(fixed > 0, fixed, step)).update(updates, state.inner, params)
        if not linear or (linear.nonnegative and not linear.bounded_slope):
            # On a parabola, a longer step would overshoot its bottom, and then run away.
            descent = numerics.above_zero(-optax.tree.vdot(updates, steps))
            steps = optax.tree.scale(
                jnp.where(fixed > 0, 1, jnp.minimum(2 * jnp.abs(value) / descent, 1)), steps
            )
        return steps, ScaleFreeState(count, scales, inner)

    def skip(params: PyTree, state: ScaleFreeState, idle: jax.Array) -> tuple[PyTree, PyTree]:
        return params, state._replace(inner=rule(0.0).skip(params, state.inner, idle)[1])

    recipe = base.Recipe(scale_free, (name, rung, domain, fixed))
    return base.rule(init, update, recipe, skip=None if domain else skip, separable=False)


def auto(
    window: int = 1000, domain: domains.Domain | None = None, *, label_delay: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """A learner with nothing to tune: `fixed_share` over `kalman`, `ogd` and `convg_adam`.

    The filters' drifts span nine orders of magnitude. The step sizes are a ladder, placed by the
    loss and the gradient at zero weights, so the data's units do not matter. On sparse rows its
    cost follows the non-zeros, unless there is a domain, a penalty or a delay. It needs `value_fn`,
    which the scan passes. A wild label or weight counts for at most 10,000 usual samples.

    Args:
        window: The number of samples over which performance matters.
        domain: A set to keep the weights in.
        label_delay: By how many samples the labels are late, if they are. See `fixed_share`.

    >>> data = np.ones((100, 1)), np.full(100, 5000.0)
    >>> result = rr.run(rr.auto(window=50), rr.Linear("squared", num_features=1), data)
    >>> round(float(result.params[0, 0]), -2)
    5000.0
    """
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay or 0, least=0)
    domains.check_domain(domain)
    return _auto(window, domain, base.Static(label_delay or 0))


def _auto(window: Any, domain: domains.Domain | None, delay: base.Static) -> base.Rule:
    def mixture(wide: bool) -> Any:
        filters = _DIAGONAL_FILTERS if wide else _FILTERS
        # What is learnt and forgotten within the delay is of no use, and bold guesses cost more.
        lag = 1 + delay.value
        widest = max(_WIDEST_PRIOR / lag**2, 1.0)
        experts = [kalman.kalman(x / lag**2, domain, prior=min(y, widest)) for x, y in filters]
        for rule in ("ogd", "convg_adam"):
            experts += [scale_free(base.Static(rule), x / lag, domain) for x in _RUNGS]
        if domain:  # The slowest rung gives way to an expert with a bound against fixed weights.
            experts[-1] = scale_free(
                base.Static("convg_adam"), 0.0, domain, 2 * domain.radius / window**0.5
            )
        return fixed_share.fixed_share(experts, window, label_delay=delay.value)

    def init(params: PyTree) -> PyTree:
        form = covariance.form_for(kalman.table_shape(params))
        return mixture(form == covariance.Diagonal()).init(params)

    def mixture_of(state: PyTree) -> Any:
        return mixture(state.states[0].covariance.ndim == 2)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> PyTree:
        if (linear := extras.get("linear")) and linear.nonnegative:
            extras |= _tamed(extras, linear, state.states[0].at_zero[0, 0])
        if linear and linear.bounded_slope:
            # From a temperature of 0, one lucky guess would hand the boldest expert all the shares.
            first = (_FIRST_GAP * jnp.abs(extras["value"])).astype(state.gap.dtype)
            state = state._replace(gap=jnp.where(state.count == 0, first, state.gap))
        return mixture_of(state).update(updates, state, params, **extras)

    def skip(params: PyTree, state: PyTree, idle: Any) -> PyTree:
        return mixture_of(state).skip(params, state, idle)

    recipe, skips = base.Recipe(_auto, (window, domain, delay)), not (domain or delay.value)
    return base.rule(init, update, recipe, skip=skip if skips else None, separable=False)


def _tamed(extras: dict[str, Any], linear: base.LinearSample, usual: jax.Array) -> dict[str, Any]:
    """The sample with less weight, if its loss at zero weights is far beyond the `usual` one."""
    own = linear.loss_and_slope(jnp.zeros(len(extras["grad"]), usual.dtype))[0]
    most = _MOST_USUAL_LOSSES * usual
    share = jnp.where((own > most) & (most > 0), most / numerics.above_zero(own), 1)

    def scaled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda x: jax.tree.map(
            lambda y: jnp.where(share > 0, share * y, 0).astype(y.dtype), function(x)
        )

    names = ("loss_and_slope", "curvature", "loss_and_gradient")
    linear = linear._replace(**{name: scaled(getattr(linear, name)) for name in names})  # type: ignore[arg-type]
    return {
        "linear": linear,
        "value_fn": scaled(extras["value_fn"]),
        "value": scaled(lambda x: x)(extras["value"]),
    }
