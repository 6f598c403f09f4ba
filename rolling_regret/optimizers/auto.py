"""The recipe with nothing to tune: Kalman filters and the paper's rules, under fixed share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains, errors
from rolling_regret.optimizers import base, covariance, fixed_share, kalman, scale_free
from rolling_regret.pytrees import PyTree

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
_RUNGS = 30 * 4.0 ** -np.arange(7)


def auto(
    window: int = 1000, domain: domains.Domain | None = None, *, label_delay: int = 0
) -> optax.GradientTransformationExtraArgs:
    """A learner with nothing to tune: `fixed_share` over `kalman`, `ogd` and `convg_adam`.

    The filters' drifts span nine orders of magnitude. The step sizes are a ladder, placed by the
    loss and the gradient at zero weights, so the data's units do not matter. On sparse rows its
    cost follows the non-zeros, unless there is a domain, a penalty or a delay. It needs `value_fn`,
    which the scan passes.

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
    errors.check_count("label_delay", label_delay, least=0)
    domains.check_domain(domain)
    return _auto(window, domain, base.Static(label_delay))


def _auto(window: Any, domain: domains.Domain | None, delay: base.Static) -> base.Rule:
    def mixture(wide: bool) -> Any:
        filters = _DIAGONAL_FILTERS if wide else _FILTERS
        # What is learnt and forgotten within the delay is of no use, and bold guesses cost more.
        lag = 1 + delay.value
        widest = max(_WIDEST_PRIOR / lag**2, 1.0)
        experts = [kalman.kalman(x / lag**2, domain, prior=min(y, widest)) for x, y in filters]
        for rule in ("ogd", "convg_adam"):
            experts += [scale_free.scale_free(base.Static(rule), x / lag, domain) for x in _RUNGS]
        return fixed_share.fixed_share(experts, window, label_delay=delay.value)

    def init(params: PyTree) -> PyTree:
        form = covariance.form_for(kalman.table_shape(params))
        return mixture(form == covariance.Diagonal()).init(params)

    def mixture_of(state: PyTree) -> Any:
        return mixture(state.states[0].covariance.ndim == 2)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> PyTree:
        if (linear := extras.get("linear")) and linear.bounded_slope:
            # From a temperature of 0, one lucky guess would hand the boldest expert all the shares.
            first = (_FIRST_GAP * jnp.abs(extras["value"])).astype(state.gap.dtype)
            state = state._replace(gap=jnp.where(state.count == 0, first, state.gap))
        return mixture_of(state).update(updates, state, params, **extras)

    def skip(params: PyTree, state: PyTree, idle: Any) -> PyTree:
        return mixture_of(state).skip(params, state, idle)

    recipe, skips = base.Recipe(_auto, (window, domain, delay)), not (domain or delay.value)
    return base.rule(init, update, recipe, skip=skip if skips else None, separable=False)
