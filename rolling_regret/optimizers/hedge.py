"""Hedge, for prediction with expert advice."""

from typing import NamedTuple

import jax
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base


@serialise.stored("count", "losses")
class HedgeState(NamedTuple):
    """State of `hedge`.

    Attributes:
        count: Updates so far, for schedules.
        losses: Each weight's sum of step sizes times gradients, less the smallest such sum.
    """

    count: jax.Array  # type: ignore[assignment]
    losses: jax.Array


def hedge(
    step_size: optax.ScalarOrSchedule, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Exponential weights on the simplex, from equal ones (Freund and Schapire, 1997).

    With the gradient g, each update is::

        w <- w exp(-eta g) / sum(w exp(-eta g))

    With K weights, and gradients whose entries lie within a range R, the regret of the first T
    samples is at most `ln(K) / eta + eta T R^2 / 8`. That is no bound on later windows.

    Args:
        step_size: The step size eta, or a schedule.
        domain: A `Simplex`, if the weights do not sum to 1.

    Returns:
        An optax transformation, whose `update` needs the weights.

    Examples:
        >>> data = np.tile([1.0, 0.0], (50, 1)), np.ones(50)
        >>> rr.run(rr.hedge(0.5), rr.Linear("linear", 2), data).params.round(3).tolist()
        [[0.0, 1.0]]
    """
    errors.check_number("step_size", step_size)
    simplex = domain or domains.Simplex(1.0)
    if not isinstance(simplex, domains.Simplex):
        raise errors.InputError(f"hedge works on a simplex, and not on a {simplex.describe()}.")

    def init(params: PyTree) -> HedgeState:
        losses, _ = flatten_util.ravel_pytree(averages.zeros_like(params))
        return HedgeState(count=base.new_counter(), losses=losses)

    def update(
        updates: PyTree, state: HedgeState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, HedgeState]:
        del extra_args
        params = base.require_params(params, "hedge")
        base.check_gradient(updates, params)
        gradient, unravel = flatten_util.ravel_pytree(updates)
        losses = state.losses + base.value_at(step_size, state.count) * gradient
        losses = (losses - losses.min()).astype(state.losses.dtype)
        weights = simplex.radius * jax.nn.softmax(-losses)
        steps = optax.tree.sub(unravel(weights.astype(gradient.dtype)), params)
        return steps, HedgeState(base.increment(state.count), losses)

    return base.make_rule(init, update, base.Recipe(hedge, (step_size, simplex)))
