"""Control flow that depends on data, in the form that suits the device.

An accelerator cannot decide by itself whether a loop goes on, or which branch to take: the host
reads the condition, and the device waits. So there a sample's step does a fixed amount of work and
masks what was not needed, and a solver takes several iterations between reads. On a CPU these are
plain `lax.while_loop` and `lax.cond`.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import optax

from rolling_regret._core import hardware
from rolling_regret._core.pytrees import PyTree

State = TypeVar("State")
Flag: TypeAlias = jax.Array | bool

_ITERATIONS_PER_READ = 4


def choose(
    flag: Flag, if_true: Callable[..., State], if_false: Callable[..., State], *operands: PyTree
) -> State:
    """Does what `lax.cond` does. An accelerator computes both branches."""
    if hardware.current().sequential:
        return jax.lax.cond(flag, if_true, if_false, *operands)
    return optax.tree.where(flag, if_true(*operands), if_false(*operands))


def repeat_while(
    should_continue: Callable[[State], Flag],
    advance: Callable[[State], State],
    state: State,
    enough: int,
) -> State:
    """Runs a short loop within a step. An accelerator runs just `enough` iterations of it."""
    if hardware.current().sequential:
        return jax.lax.while_loop(should_continue, advance, state)
    return _repeat_masked(should_continue, advance, state, enough)


def iterate_while(
    should_continue: Callable[[State], Flag], advance: Callable[[State], State], state: State
) -> State:
    """Runs a solver's loop. An accelerator's host reads the condition once per batch of steps."""
    if hardware.current().sequential:
        return jax.lax.while_loop(should_continue, advance, state)

    def advance_batch(state: State) -> State:
        return _repeat_masked(should_continue, advance, state, _ITERATIONS_PER_READ)

    return jax.lax.while_loop(should_continue, advance_batch, state)


def _repeat_masked(
    should_continue: Callable[[State], Flag],
    advance: Callable[[State], State],
    state: State,
    count: int,
) -> State:
    """Takes `count` steps, and discards those that the condition would not have allowed."""

    def advance_if_allowed(_: int, state: State) -> State:
        return optax.tree.where(should_continue(state), advance(state), state)

    return jax.lax.fori_loop(0, count, advance_if_allowed, state)
