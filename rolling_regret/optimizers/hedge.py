"""Hedge, for prediction with expert advice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


class HedgeState(NamedTuple):
    """`losses` is each weight's sum of steps times gradients, less the least of them."""

    count: jax.Array  # type: ignore[assignment]
    losses: jax.Array


def hedge(
    step_size: optax.ScalarOrSchedule, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Exponential weights on the simplex, from equal ones (Freund and Schapire, 1997).

        w <- w exp(-eta g) / sum(w exp(-eta g))

    With K weights, and gradients whose entries lie within a range R, the regret of the first T
    samples is at most `ln(K) / eta + eta T R^2 / 8`. That is no bound on later windows.

    Args:
        step_size: eta.
        domain: A `Simplex`, if the weights do not sum to 1.

    >>> data = np.tile([1.0, 0.0], (50, 1)), np.ones(50)
    >>> rr.run(rr.hedge(0.5), rr.Linear("linear", 2), data).params.round(3).tolist()
    [[0.0, 1.0]]
    """
    base.check_step_size(step_size)
    simplex = domain or domains.Simplex(1.0)
    if not isinstance(simplex, domains.Simplex):
        raise errors.InputError(f"hedge works on a simplex, and not on a {simplex.describe()}.")

    def init(params: PyTree) -> HedgeState:
        flat, _ = flatten_util.ravel_pytree(base.zero_moments(params))
        return HedgeState(base.new_counter(), flat)

    def update(
        updates: PyTree, state: HedgeState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, HedgeState]:
        base.check_gradient(updates, base.require_params(params, "hedge"))
        gradient, unravel = flatten_util.ravel_pytree(updates)
        losses = state.losses + base.step_size(step_size, state.count) * gradient
        losses = (losses - losses.min()).astype(state.losses.dtype)
        shares = simplex.radius * jax.nn.softmax(-losses)
        steps = optax.tree.sub(unravel(shares.astype(gradient.dtype)), params)
        return steps, HedgeState(jnp.asarray(optax.safe_increment(state.count)), losses)

    return base.rule(init, update, base.Recipe(hedge, (step_size, simplex)))
