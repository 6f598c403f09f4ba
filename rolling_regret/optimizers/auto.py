"""The learner with nothing to tune: Kalman filters and scale-free rules, under fixed share."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, covariance, kalman
from rolling_regret.optimizers.fixed_share import FixedShareState, fixed_share
from rolling_regret.optimizers.scale_free import InnerRule, scale_free


class _Filter(NamedTuple):
    """The settings of one Kalman filter among the experts."""

    drift: float
    prior: float


# The wide priors suit features that are far from zero.
_FILTERS = (
    _Filter(drift=1e-8, prior=0.02),
    _Filter(drift=1e-7, prior=0.2),
    _Filter(drift=1e-6, prior=300.0),
    _Filter(drift=1e-5, prior=0.1),
    _Filter(drift=1e-4, prior=1.0),
    _Filter(drift=1e-3, prior=100.0),
    _Filter(drift=1e-2, prior=1.0),
    _Filter(drift=0.1, prior=1.0),
    _Filter(drift=1.0, prior=10.0),
    _Filter(drift=10.0, prior=10.0),
)
_DIAGONAL_FILTERS = (_Filter(drift=1e-7, prior=0.01), _Filter(drift=1e-5, prior=0.1))
_MAX_PRIOR = max(settings.prior for settings in _FILTERS)
_RELATIVE_STEPS = 30 * 4.0 ** -np.arange(7)  # The step-size grid of `scale_free`, largest first.
_INITIAL_GAP = 8  # In units of the first loss.
_MAX_LOSS_RATIO = 1e4  # How many typical samples an outlier may count for, at zero weights.


def auto(
    window: int = 1000, domain: domains.Domain | None = None, *, label_delay: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """A learner with nothing to tune: `fixed_share` over `kalman`, `ogd` and `convg_adam`.

    It plays a weighted mean of its experts' weights w_i::

        w = sum of p_i w_i      with p updated as in `fixed_share`

    The filters' drifts span nine orders of magnitude. The step sizes are a grid, placed by the
    loss and the gradient at zero weights, so the data's units do not matter. An outlying label or
    weight counts for at most 10,000 typical samples. On sparse rows the cost follows the
    non-zeros, unless there is a domain, a penalty or a delay.

    Args:
        window: The number of samples over which performance matters.
        domain: A set to keep the weights in.
        label_delay: By how many samples the labels are late, if they are. See `fixed_share`.

    Returns:
        An optax transformation, whose state is a `FixedShareState`. Its `update` needs
        `value_fn`, the sample's loss as a function of the weights. The scan passes it.

    Examples:
        >>> data = np.ones((100, 1)), np.full(100, 5000.0)
        >>> result = rr.run(rr.auto(window=50), rr.Linear("squared", num_features=1), data)
        >>> round(float(result.params[0, 0]), -2)
        5000.0
    """
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay or 0, least=0)
    domains.check_domain(domain)
    return _make_auto(window, domain, base.Static(label_delay or 0))


def _make_auto(window: int, domain: domains.Domain | None, label_delay: base.Static) -> base.Rule:
    """Builds `auto` from arguments that can pass through jit."""
    delay = label_delay.value

    def make_mixture(is_diagonal: bool) -> base.Rule:
        experts = _make_experts(window, domain, delay, is_diagonal)
        return cast(base.Rule, fixed_share(experts, window, label_delay=delay))

    def mixture_for(state: FixedShareState) -> base.Rule:
        # A sparse scan shows only some features, so the weights' shape would not tell the form.
        # One axis is the filters', and a diagonal has only one more.
        return make_mixture(is_diagonal=_filter_states(state).covariance.ndim == 2)

    def init(params: PyTree) -> PyTree:
        form = covariance.choose_form(kalman.table_shape(params))
        return make_mixture(is_diagonal=isinstance(form, covariance.Diagonal)).init(params)

    def update(
        updates: PyTree, state: FixedShareState, params: PyTree | None = None, **extras: PyTree
    ) -> tuple[PyTree, PyTree]:
        linear = extras.get("linear")
        if linear and linear.nonnegative:
            # All the filters keep the same averages, of which the first is the loss's.
            typical_loss = _filter_states(state).at_zero[0, 0]
            extras |= _downweight_outlier(extras, linear, typical_loss)
        if linear and linear.bounded_slope:
            # From a temperature of 0, one lucky guess would hand the boldest expert all the weight.
            initial_gap = (_INITIAL_GAP * jnp.abs(extras["value"])).astype(state.gap.dtype)
            state = state._replace(gap=jnp.where(state.count == 0, initial_gap, state.gap))
        return mixture_for(state).update(updates, state, params, **extras)

    def skip(params: PyTree, state: FixedShareState, pending: jax.Array) -> tuple[PyTree, PyTree]:
        mixture = mixture_for(state)
        assert mixture.skip is not None
        return mixture.skip(params, state, pending)

    recipe = base.Recipe(_make_auto, (window, domain, label_delay))
    if domain is not None or delay > 0:
        return base.make_rule(init, update, recipe, separable=False)
    return base.make_rule(init, update, recipe, skip=skip, separable=False)


def _make_experts(
    window: int, domain: domains.Domain | None, delay: int, is_diagonal: bool
) -> list[optax.GradientTransformation]:
    """Lists the Kalman filters, and then OGD and ConvgAdam at each step size of the grid."""
    # What is learnt and forgotten within the delay is of no use, and bold guesses cost more.
    lag = 1 + delay
    max_prior = max(_MAX_PRIOR / lag**2, 1.0)
    filters = _DIAGONAL_FILTERS if is_diagonal else _FILTERS

    experts: list[optax.GradientTransformation] = []
    for settings in filters:
        prior = min(settings.prior, max_prior)
        experts.append(kalman.kalman(settings.drift / lag**2, domain, prior=prior))
    for inner_rule in InnerRule:
        for relative_step in _RELATIVE_STEPS:
            experts.append(scale_free(base.Static(inner_rule), relative_step / lag, domain))
    if domain is not None:
        # The smallest step gives way to an expert with a bound against fixed weights.
        fixed_step = 2 * domain.radius / window**0.5
        experts[-1] = scale_free(base.Static(InnerRule.CONVG_ADAM), 0.0, domain, fixed_step)
    return experts


def _filter_states(state: FixedShareState) -> kalman.KalmanState:
    """Returns the stacked states of the Kalman filters, which are the first group of experts."""
    return state.states[0]


def _downweight_outlier(
    extras: dict[str, PyTree], linear: base.LinearSample, typical_loss: jax.Array
) -> dict[str, PyTree]:
    """Gives the sample less weight, if its loss at zero weights is far beyond the typical one.

    Returns:
        The extra arguments that replace the sample's own.
    """
    num_scores = len(extras["grad"])
    loss_at_zero, _ = linear.loss_and_slope(jnp.zeros(num_scores, typical_loss.dtype))
    max_loss = _MAX_LOSS_RATIO * typical_loss
    is_outlier = (loss_at_zero > max_loss) & (max_loss > 0)
    weight = jnp.where(is_outlier, max_loss / numerics.above_zero(loss_at_zero), 1)

    def scale(value: jax.Array) -> jax.Array:
        return jnp.where(weight > 0, weight * value, 0).astype(value.dtype)

    def scale_outputs(function: Callable[[jax.Array], PyTree]) -> Callable[[jax.Array], PyTree]:
        return lambda argument: jax.tree.map(scale, function(argument))

    return {
        "linear": linear._replace(
            loss_and_slope=scale_outputs(linear.loss_and_slope),
            curvature=scale_outputs(linear.curvature),
            loss_and_gradient=scale_outputs(linear.loss_and_gradient),
        ),
        "value_fn": scale_outputs(extras["value_fn"]),
        "value": scale(extras["value"]),
    }
