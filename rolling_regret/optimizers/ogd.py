"""Online gradient descent, the paper's Algorithm 1."""

from typing import NamedTuple

import jax
import optax

from rolling_regret import domains
from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


@serialise.stored("count")
class OGDState(NamedTuple):
    """State of `ogd`.

    Attributes:
        count: Updates so far, for schedules.
    """

    count: jax.Array  # type: ignore[assignment]


def ogd(
    learning_rate: optax.ScalarOrSchedule, domain: domains.Domain | None = None
) -> optax.GradientTransformationExtraArgs:
    """Online gradient descent (Fang and Klabjan 2019, Algorithm 1).

    With the gradient g, each update is::

        w <- project(w - eta * g)

    Args:
        learning_rate: The step size eta, or a schedule. Keep it constant on an endless stream.
        domain: A set to keep the weights in. With one, put this last in a chain.

    Returns:
        An optax transformation, whose state is an `OGDState`.

    Examples:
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
        updates: PyTree, state: OGDState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, OGDState]:
        del extra_args
        base.check_gradient(updates, params)
        step_size = base.value_at(learning_rate, state.count)
        new_state = OGDState(count=base.increment(state.count))
        return base.descend(updates, step_size, params, domain), new_state

    def skip(params: PyTree, state: OGDState, pending: jax.Array) -> tuple[PyTree, OGDState]:
        del pending  # A zero gradient moves nothing.
        return params, state

    recipe = base.Recipe(ogd, (learning_rate, domain))
    if domain is not None:
        return base.make_rule(init, update, recipe)
    return base.make_rule(init, update, recipe, skip=skip)
