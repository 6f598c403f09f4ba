"""ConvgAdam, the paper's Algorithm 2, and its variant with a finite memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import errors, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base


@serialise.stored("count", "m", "v", "vhat", "block_max", "block_steps")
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
    """Turns gradients into ConvgAdam's direction, without a step size or its minus sign.

    With the averages that `convg_adam` keeps::

        direction = m / sqrt(vhat)      with 0 / 0 = 0

    Args:
        b1: Decay of the gradient's average.
        b2: Decay of the squared gradient's average.
        memory: The length of the blocks over which `vhat` is a maximum. See `convg_adam`.

    Returns:
        An optax transformation, whose state is a `ConvgAdamState`.

    Examples:
        >>> optimizer = optax.chain(rr.scale_by_convg_adam(b1=0.5, b2=0.75), optax.scale(-2.0))
        >>> updates, _ = optimizer.update(jnp.array([8.0, 0.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.tolist()
        [-2.0, -0.0]
    """
    _check_settings(b1, b2, memory)

    def init(params: PyTree) -> ConvgAdamState:
        return _init_state(params, memory)

    def update(
        updates: PyTree, state: ConvgAdamState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, ConvgAdamState]:
        del params, extra_args
        state = _update_moments(updates, state, b1, b2, memory)
        return optax.tree.cast_like(_direction(state), updates), state

    return base.make_rule(init, update, base.Recipe(scale_by_convg_adam, (b1, b2, memory)))


def convg_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.8,
    b2: float = 0.81,
    domain: domains.Domain | None = None,
    memory: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Convergent Adam (Fang and Klabjan 2019, Algorithm 2).

    With the gradient g, each update is::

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

    Returns:
        An optax transformation, whose state is a `ConvgAdamState`.

    Examples:
        >>> optimizer = rr.convg_adam(0.25, b1=0.5, b2=0.75)
        >>> updates, state = optimizer.update(jnp.array([8.0, -2.0]), optimizer.init(jnp.zeros(2)))
        >>> updates.tolist(), state.vhat.tolist()
        ([-0.25, 0.25], [16.0, 1.0])
    """
    errors.check_number("learning_rate", learning_rate)
    domains.check_domain(domain)
    _check_settings(b1, b2, memory)

    def init(params: PyTree) -> ConvgAdamState:
        return _init_state(params, memory)

    def update(
        updates: PyTree, state: ConvgAdamState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, ConvgAdamState]:
        del extra_args
        step_size = base.value_at(learning_rate, state.count)
        state = _update_moments(updates, state, b1, b2, memory)
        metric = None
        if domain is not None:
            metric = jax.tree.map(numerics.sqrt, state.vhat)
        steps = base.descend(_direction(state), step_size, params, domain, metric)
        return optax.tree.cast_like(steps, updates), state

    def sum_momentum(pending: jax.Array) -> jax.Array:
        """Returns `1 + b1 + b1^2 + ...`, with `pending` terms."""
        return (1 - _power(b1, pending)) / (1 - b1)

    def skip(
        params: PyTree, state: ConvgAdamState, pending: jax.Array
    ) -> tuple[PyTree, ConvgAdamState]:
        # Under zero gradients `vhat` stays, and so the direction only shrinks, by b1 a step.
        distance = base.value_at(learning_rate, state.count) * b1 * sum_momentum(pending)
        params = jax.tree.map(lambda w, d: w - distance * d, params, _direction(state))
        m = optax.tree.scale(_power(b1, pending), state.m)
        v = optax.tree.scale(_power(b2, pending), state.v)
        return params, state._replace(m=m, v=v)

    recipe = base.Recipe(convg_adam, (learning_rate, b1, b2, domain, memory))
    if domain is not None or memory is not None:
        return base.make_rule(init, update, recipe)
    return base.make_rule(init, update, recipe, skip=skip, lazy_distance=sum_momentum)


def _check_settings(b1: float, b2: float, memory: int | None) -> None:
    averages.check_decay("b1", b1)
    averages.check_decay("b2", b2)
    if memory is not None and not isinstance(memory, jax.Array):
        errors.check_count("memory", memory)
        errors.check_number("memory", memory, below=2**31)


def _init_state(params: PyTree, memory: int | None) -> ConvgAdamState:
    state = ConvgAdamState(
        count=base.new_counter(),
        m=averages.zeros_like(params),
        v=averages.zeros_like(params),
        vhat=averages.zeros_like(params),
    )
    if memory is None:
        return state
    return state._replace(block_max=averages.zeros_like(params), block_steps=base.new_counter())


def _update_moments(
    gradient: PyTree, state: ConvgAdamState, b1: float, b2: float, memory: int | None
) -> ConvgAdamState:
    """Takes steps 5 to 7 of Algorithm 2."""
    base.check_gradient(gradient, state.m)
    m = jax.tree.map(lambda m, g: averages.update_first_moment(m, g, b1), state.m, gradient)
    v = jax.tree.map(lambda v, g: averages.update_second_moment(v, g, b2), state.v, gradient)
    count = base.increment(state.count)
    if memory is None or state.block_steps is None:
        return ConvgAdamState(count, m, v, vhat=jax.tree.map(jnp.maximum, state.vhat, v))

    # When a block begins, `vhat` forgets all but the block that has just ended.
    begins_block = state.block_steps >= memory
    remembered = optax.tree.where(begins_block, state.block_max, state.vhat)
    vhat = jax.tree.map(jnp.maximum, remembered, v)
    block_max = optax.tree.where(begins_block, v, jax.tree.map(jnp.maximum, state.block_max, v))
    block_steps = jnp.where(begins_block, 1, state.block_steps + 1)
    return ConvgAdamState(count, m, v, vhat, block_max, block_steps)


def _direction(state: ConvgAdamState) -> PyTree:
    return jax.tree.map(averages.normalise, state.m, state.vhat)


def _power(decay: float, steps: jax.Array) -> jax.Array:
    """Returns `decay ** steps`, with a single logarithm. The floor keeps `0 ** 0` at 1."""
    return jnp.exp(steps * jnp.maximum(jnp.log(decay), -1e3))
