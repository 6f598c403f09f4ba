"""Algorithm 1: online gradient descent."""

from typing import Any, NamedTuple

import jax
import optax

from rolling_regret import domains
from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


class OGDState(NamedTuple):
    """State of `ogd`: the number of updates so far, for schedules."""

    count: jax.Array  # type: ignore[assignment]


def ogd(
    learning_rate: optax.ScalarOrSchedule, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Online gradient descent (Fang and Klabjan 2019, Algorithm 1): `w <- project(w - eta * g)`.

    Args:
        learning_rate: The step size eta, or a schedule. Keep it constant on an endless stream.
        domain: A set to keep the weights in. With one, put this last in a chain.

    >>> optimizer = rr.ogd(0.5, domain=rr.Box(1.0))
    >>> params = jnp.zeros(2)
    >>> updates, _ = optimizer.update(jnp.array([1.0, -4.0]), optimizer.init(params), params)
    >>> optax.apply_updates(params, updates).tolist()
    [-0.5, 1.0]
    """
    errors.check_number("learning_rate", learning_rate)
    domains.check_domain(domain)

    def init(params: PyTree) -> OGDState:
        del params
        return OGDState(count=base.new_counter())

    def update(
        updates: PyTree, state: OGDState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, OGDState]:
        del extra_args
        base.check_gradient(updates, params)
        eta = base.step_size(learning_rate, state.count)
        count = optax.safe_increment(state.count)
        return base.descend(updates, eta, params, domain), OGDState(count)

    def skip(params: PyTree, state: OGDState, idle: jax.Array) -> tuple[PyTree, OGDState]:
        del idle
        return params, state

    recipe = base.Recipe(ogd, (learning_rate, domain))
    return base.rule(init, update, recipe, skip=None if domain else skip)
