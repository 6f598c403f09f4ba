"""Algorithm 2: ConvgAdam, and its variant with a finite memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base


class ConvgAdamState(NamedTuple):
    """State of `convg_adam` and `scale_by_convg_adam`.

    Attributes:
        count: Updates so far, for schedules.
        m: Moving average of the gradient.
        v: Moving average of its square.
        vhat: The largest `v` so far, or within the memory.
        block_max: With a memory, the largest `v` of the current block. Otherwise None.
        block_steps: With a memory, the steps taken in the current block. Otherwise None.
    """

    count: jax.Array  # type: ignore[assignment]
    m: PyTree
    v: PyTree
    vhat: PyTree
    block_max: PyTree | None = None
    block_steps: jax.Array | None = None


def scale_by_convg_adam(
    b1: float = 0.8, b2: float = 0.81, memory: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """ConvgAdam's direction `m / sqrt(vhat)`, without a step size or its minus sign.

    The arguments are those of `convg_adam`.

    >>> optimizer = optax.chain(rr.scale_by_convg_adam(b1=0.5, b2=0.75), optax.scale(-2.0))
    >>> updates, _ = optimizer.update(jnp.array([8.0, 0.0]), optimizer.init(jnp.zeros(2)))
    >>> updates.tolist()
    [-2.0, -0.0]
    """
    _check(b1, b2, memory)

    def update(
        updates: PyTree, state: ConvgAdamState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, ConvgAdamState]:
        del params, extra_args
        state = _observe(updates, state, b1, b2, memory)
        return optax.tree.cast_like(_direction(state), updates), state

    recipe = base.Recipe(scale_by_convg_adam, (b1, b2, memory))
    return base.rule(lambda params: _init(params, memory), update, recipe)


def convg_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.8,
    b2: float = 0.81,
    domain: domains.Domain | None = None,
    memory: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Convergent Adam (Fang and Klabjan 2019, Algorithm 2).

    ::

        m    <- b1 * m + (1 - b1) * g
        v    <- b2 * v + (1 - b2) * g^2
        vhat <- max(vhat, v)
        w    <- project(w - eta * m / sqrt(vhat))      with 0 / 0 = 0

    Args:
        learning_rate: The step size eta, or a schedule. Keep it constant on an endless stream.
        b1: Decay of the gradient's average.
        b2: Decay of the squared gradient's average.
        domain: A set to keep the weights in. The projection is in the norm weighted by
            `sqrt(vhat)`, which the regret bound needs. With one, put this last in a chain.
        memory: `vhat` is the maximum over the current and the previous block of so many steps,
            so that an outlier is forgotten. None is Algorithm 2, which never forgets.

    >>> optimizer = rr.convg_adam(0.25, b1=0.5, b2=0.75)
    >>> updates, state = optimizer.update(jnp.array([8.0, -2.0]), optimizer.init(jnp.zeros(2)))
    >>> updates.tolist(), state.vhat.tolist()
    ([-0.25, 0.25], [16.0, 1.0])
    """
    errors.check_number("learning_rate", learning_rate)
    domains.check_domain(domain)
    _check(b1, b2, memory)

    def update(
        updates: PyTree, state: ConvgAdamState, params: PyTree | None = None, **extra_args: Any
    ) -> tuple[PyTree, ConvgAdamState]:
        del extra_args
        eta = base.step_size(learning_rate, state.count)
        state = _observe(updates, state, b1, b2, memory)
        metric = jax.tree.map(numerics.sqrt, state.vhat) if domain else None
        steps = base.descend(_direction(state), eta, params, domain, metric)
        return optax.tree.cast_like(steps, updates), state

    def coast(idle: jax.Array) -> jax.Array:
        return (1 - _power(b1, idle)) / (1 - b1)

    def skip(params: PyTree, state: ConvgAdamState, idle: jax.Array) -> tuple[PyTree, PyTree]:
        length = learning_rate * b1 * coast(idle)  # type: ignore[operator]
        params = jax.tree.map(lambda w, x: w - length * x, params, _direction(state))
        m = optax.tree.scale(_power(b1, idle), state.m)
        v = optax.tree.scale(_power(b2, idle), state.v)
        return params, state._replace(m=m, v=v)

    return base.rule(
        lambda params: _init(params, memory),
        update,
        base.Recipe(convg_adam, (learning_rate, b1, b2, domain, memory)),
        skip=skip if domain is None and memory is None else None,
        coast=coast,
    )


def _check(b1: float, b2: float, memory: int | None) -> None:
    base.check_decay("b1", b1)
    base.check_decay("b2", b2)
    if memory is not None and not isinstance(memory, jax.Array):
        errors.check_count("memory", memory)
        errors.check_number("memory", memory, below=2**31)


def _init(params: PyTree, memory: int | None) -> ConvgAdamState:
    state = ConvgAdamState(base.new_counter(), *(base.zero_moments(params) for _ in range(3)))
    if memory is None:
        return state
    return state._replace(block_max=base.zero_moments(params), block_steps=base.new_counter())


def _observe(
    gradient: PyTree, state: ConvgAdamState, b1: float, b2: float, memory: int | None
) -> ConvgAdamState:
    """Steps 5 to 7."""
    base.check_gradient(gradient, state.m)
    m = jax.tree.map(lambda m, g: base.first_moment(m, g, b1), state.m, gradient)
    v = jax.tree.map(lambda v, g: base.second_moment(v, g, b2), state.v, gradient)
    count = jnp.asarray(optax.safe_increment(state.count))
    if memory is None or state.block_steps is None:
        return ConvgAdamState(count, m, v, jax.tree.map(jnp.maximum, state.vhat, v))
    new_block = state.block_steps >= memory
    vhat = jax.tree.map(jnp.maximum, optax.tree.where(new_block, state.block_max, state.vhat), v)
    block_max = optax.tree.where(new_block, v, jax.tree.map(jnp.maximum, state.block_max, v))
    block_steps = jnp.where(new_block, 1, state.block_steps + 1)
    return ConvgAdamState(count, m, v, vhat, block_max, block_steps)


def _direction(state: ConvgAdamState) -> PyTree:
    return jax.tree.map(base.normalised, state.m, state.vhat)


def _power(decay: float, steps: jax.Array) -> jax.Array:
    """`decay ** steps`, with a single logarithm; the floor keeps `0 ** 0` at 1."""
    return jnp.exp(steps * jnp.maximum(jnp.log(decay), -1e3))
