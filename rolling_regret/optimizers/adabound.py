"""AdaBound, the one method of the paper's comparison that optax lacks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base

_EPSILON = 1e-8  # Adam's guard against division by zero.


@serialise.stored("count", "m", "v")
class AdaBoundState(NamedTuple):
    """State of `adabound`.

    Attributes:
        count: Updates so far.
        m: Moving average of the gradient.
        v: Moving average of its square.
    """

    count: jax.Array  # type: ignore[assignment]
    m: PyTree
    v: PyTree


def adabound(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    final_rate: float = 0.1,
    gamma: float = 1e-3,
) -> optax.GradientTransformationExtraArgs:
    """Adam with each step size clipped to a band that closes on `final_rate` (Luo et al. 2019).

    With Adam's averages m and v, update number t, from 1, is::

        rate = eta * sqrt(1 - b2^t) / (1 - b1^t) / (sqrt(v) + 1e-8)
        band = final_rate * [1 - 1 / (gamma t + 1), 1 + 1 / (gamma t)]
        w   <- w - clip(rate, band) * m

    Args:
        learning_rate: Adam's step size eta, or a schedule.
        b1: Decay of the gradient's average.
        b2: Decay of the squared gradient's average.
        final_rate: The step size of the gradient descent that it turns into.
        gamma: How fast the band closes.

    Returns:
        An optax transformation.

    Examples:
        >>> optimizer = rr.adabound(0.01)
        >>> updates, _ = optimizer.update(jnp.array(5.0), optimizer.init(jnp.zeros(())))
        >>> round(float(updates), 4)
        -0.01
    """
    errors.check_number("learning_rate", learning_rate)
    errors.check_number("final_rate", final_rate)
    errors.check_number("gamma", gamma, positive=True)
    averages.check_decay("b1", b1)
    averages.check_decay("b2", b2)

    def init(params: PyTree) -> AdaBoundState:
        return AdaBoundState(
            count=base.new_counter(), m=averages.zeros_like(params), v=averages.zeros_like(params)
        )

    def update(
        updates: PyTree, state: AdaBoundState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, AdaBoundState]:
        del params, extra_args
        base.check_gradient(updates, state.m)
        count = base.increment(state.count)
        m = jax.tree.map(lambda m, g: averages.update_first_moment(m, g, b1), state.m, updates)
        v = jax.tree.map(lambda v, g: averages.update_second_moment(v, g, b2), state.v, updates)
        eta = base.value_at(learning_rate, state.count)

        def step(m: jax.Array, v: jax.Array) -> jax.Array:
            t = count.astype(m.dtype)
            rate = eta * jnp.sqrt(1 - b2**t) / (1 - b1**t) / (numerics.sqrt(v) + _EPSILON)
            lower = 1 - 1 / (gamma * t + 1)
            upper = 1 + 1 / (gamma * t)
            return -jnp.clip(rate, final_rate * lower, final_rate * upper) * m

        steps = optax.tree.cast_like(jax.tree.map(step, m, v), updates)
        return steps, AdaBoundState(count, m, v)

    recipe = base.Recipe(adabound, (learning_rate, b1, b2, final_rate, gamma))
    return base.make_rule(init, update, recipe)
