"""AdaBound, the one method of the paper's comparison that optax lacks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


class AdaBoundState(NamedTuple):
    """State of `adabound`: the number of updates, and Adam's two averages."""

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

    At update t, from 1, the band is `final_rate * [1 - 1 / (gamma t + 1), 1 + 1 / (gamma t)]`.

    Args:
        learning_rate: Adam's step size, or a schedule.
        b1: Decay of the gradient's average.
        b2: Decay of the squared gradient's average.
        final_rate: The step size of the gradient descent that it turns into.
        gamma: How fast the band closes.

    >>> optimizer = rr.adabound(0.01)
    >>> updates, _ = optimizer.update(jnp.array(5.0), optimizer.init(jnp.zeros(())))
    >>> round(float(updates), 4)
    -0.01
    """
    for name, value in {"learning_rate": learning_rate, "final_rate": final_rate}.items():
        errors.check_number(name, value)
    errors.check_number("gamma", gamma, positive=True)
    base.check_decay("b1", b1)
    base.check_decay("b2", b2)

    def init(params: PyTree) -> AdaBoundState:
        return AdaBoundState(base.new_counter(), *(base.zero_moments(params) for _ in range(2)))

    def update(
        updates: PyTree, state: AdaBoundState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, AdaBoundState]:
        del params, extra_args
        base.check_gradient(updates, state.m)
        count = jnp.asarray(optax.safe_increment(state.count))
        m = jax.tree.map(lambda m, g: base.first_moment(m, g, b1), state.m, updates)
        v = jax.tree.map(lambda v, g: base.second_moment(v, g, b2), state.v, updates)
        eta = base.step_size(learning_rate, state.count)

        def step(m: jax.Array, v: jax.Array) -> jax.Array:
            t = count.astype(m.dtype)
            rate = eta * jnp.sqrt(1 - b2**t) / (1 - b1**t) / (numerics.sqrt(v) + 1e-8)
            least, most = 1 - 1 / (gamma * t + 1), 1 + 1 / (gamma * t)
            return -jnp.clip(rate, final_rate * least, final_rate * most) * m

        steps = optax.tree.cast_like(jax.tree.map(step, m, v), updates)
        return steps, AdaBoundState(count, m, v)

    recipe = base.Recipe(adabound, (learning_rate, b1, b2, final_rate, gamma))
    return base.rule(init, update, recipe)
