"""What an engine is, and the one over dense rows, which serves any optimizer and model.

Chunks are cut into blocks of one fixed length, so every chunk size runs the same compiled code.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.state import RunState, flush

_BLOCK_NUMBERS = 2**20  # A block of this many numbers stays in a CPU's cache.
_MOST_BLOCK_ROWS = 4096
PAD, LEARN, SCORE = range(3)


class Loop(NamedTuple):
    """How to loop on the hardware at hand: a `lax.scan`, and whether control flow is cheap."""

    scan: Callable[..., PyTree]
    branches: bool


class Engine(abc.ABC):
    """A way to take the same steps, with its own layout of the state (the carry) and the data.

    `blocks` runs on the host. The rest are pure functions of one run, which a sweep may vmap.

    Attributes:
        period: The state must be flushed and packed anew at every multiple of this position.
    """

    period: ClassVar[int | None] = None

    @abc.abstractmethod
    def pack(self, recipe: optimizers.Recipe, state: RunState) -> PyTree:
        """The carry of a state, whose pending steps, if any, are `recipe`'s."""

    @abc.abstractmethod
    def unpack(self, carry: PyTree) -> RunState:
        """The state, without a position or a recipe. It shares no memory with the carry."""

    @abc.abstractmethod
    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[PyTree, Any]]:
        """The chunk in blocks of one shape, each with the index of its samples' outputs."""

    @abc.abstractmethod
    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: PyTree,
        loop: Loop,
    ) -> tuple[PyTree, step.Outputs]:
        """Runs one block."""


class Block(NamedTuple):
    """Samples, what to do with each, and each one's place in the stream as two 32-bit halves."""

    features: PyTree
    labels: PyTree
    weights: Any
    action: Any
    position: Any


@dataclasses.dataclass(frozen=True)
class Dense(Engine):
    """Takes `step.learn` on every sample. The carry is the state itself."""

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> PyTree:
        return flush(state, recipe)

    def unpack(self, carry: PyTree) -> RunState:
        return pytrees.copy(carry)

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[Block, Any]]:
        length, action = block_length(chunk), np.where(learn, LEARN, SCORE).astype(np.int32)
        whole = Block(*chunks.parts(chunk), action, positions(learn, position))
        for first in range(0, len(learn), length):
            rows = pytrees.take(whole, slice(first, first + length))
            block = jax.tree.map(lambda leaf: chunks.padded(chunks.dense(leaf), length), rows)
            yield block, slice(len(rows.action))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: Block,
        loop: Loop,
    ) -> tuple[PyTree, step.Outputs]:
        learn = functools.partial(step.learn, recipe.build(), model)
        score = functools.partial(step.score, model)

        def pad(params: PyTree, sample: models.Sample) -> step.Outputs:
            return jax.tree.map(jnp.zeros_like, score(params, sample))

        def act(
            learner: PyTree, row: tuple[jax.Array, models.Sample]
        ) -> tuple[PyTree, step.Outputs]:
            action, sample = row

            def watch(learner: PyTree, sample: models.Sample) -> tuple[PyTree, step.Outputs]:
                return learner, jax.lax.cond(action == SCORE, score, pad, learner[0], sample)

            if loop.branches:  # Not a switch of three, in which XLA copies the state at each step.
                return jax.lax.cond(action == LEARN, learn, watch, learner, sample)
            learnt, outputs = learn(learner, sample)
            return jax.tree.map(lambda *x: jnp.where(action == LEARN, *x), learnt, learner), outputs

        noise = step.draws(model, carry.key, block.position[:, 0], block.position[:, 1])
        rows = (block.action, models.Sample(block.features, block.labels, noise, block.weights))
        (params, opt_state), outputs = loop.scan(act, (carry.params, carry.opt_state), rows)
        return carry._replace(params=params, opt_state=opt_state), outputs


def block_length(chunk: chunks.Chunk) -> int:
    row_size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(chunk[0]))
    return min(max(_BLOCK_NUMBERS // chunks.next_power_of_two(row_size), 1), _MOST_BLOCK_ROWS)


def positions(learn: np.ndarray, first: int) -> np.ndarray:
    """For a `Block`."""
    return (first + np.cumsum(learn) - learn).astype("<u8").view("<u4").reshape(-1, 2)
