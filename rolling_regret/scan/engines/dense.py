"""What an engine is, and the engine for dense rows, which serves any optimizer and model.

Chunks are cut into blocks of one fixed length, so every chunk size runs the same compiled code.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.state import RunState, flush

Index: TypeAlias = slice | np.ndarray
Array: TypeAlias = np.ndarray | jax.Array  # A block is made on the host, and read on the device.

_BLOCK_NUMBERS = 2**20  # A block of this many numbers stays in a CPU's cache.
_MAX_BLOCK_ROWS = 4096

# What a step does with its row.
PAD = 0  # Nothing. It is 0 because blocks are padded with zeros.
LEARN = 1  # Scores it, and then learns from it.
SCORE = 2  # Only scores it.


class Loop(NamedTuple):
    """How to loop on the hardware at hand.

    Attributes:
        scan: `lax.scan`, or a function that is called in the same way.
        branches: Whether control flow is cheap, so that a step can skip work.
    """

    scan: Callable[..., PyTree]
    branches: bool


class Engine(abc.ABC):
    """A way to take a run's steps, with its own layout of the state (the carry) and of the data.

    All engines take the same steps. `blocks` runs on the host. The other methods are pure
    functions of one run, which a sweep may vmap.

    Attributes:
        period: The state must be flushed and packed anew at every multiple of this position.
    """

    period: ClassVar[int | None] = None

    @abc.abstractmethod
    def pack(self, recipe: optimizers.Recipe, state: RunState) -> PyTree:
        """Makes the carry of a state, whose pending steps, if it has any, are `recipe`'s."""

    @abc.abstractmethod
    def unpack(self, carry: PyTree) -> RunState:
        """Returns a copy of the carry as a state, without a position or a recipe."""

    @abc.abstractmethod
    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[PyTree, Index]]:
        """Cuts a chunk into blocks of one shape.

        Args:
            chunk: The samples.
            learn: A flag per sample. Those that are False are only scored.
            position: The number of samples that were learnt before the chunk.

        Yields:
            A block, and the index of its samples among the outputs of its scan.
        """

    @abc.abstractmethod
    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: PyTree,
        loop: Loop,
    ) -> tuple[PyTree, step.Outputs]:
        """Takes the steps of one block, and returns the next carry and the block's outputs."""


class Block(NamedTuple):
    """Dense samples for one compiled call.

    Attributes:
        features: The samples' features.
        labels: Their labels.
        weights: Their sample weights, if they have any.
        action: `PAD`, `LEARN` or `SCORE`, for each step.
        position: Each sample's position in the stream, as its low and high 32 bits, `(n, 2)`.
    """

    features: PyTree
    labels: PyTree
    weights: Array | None
    action: Array
    position: Array


@dataclasses.dataclass(frozen=True)
class Dense(Engine):
    """Takes `step.learn` on every sample. The carry is the state itself."""

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> PyTree:
        return flush(state, recipe)

    def unpack(self, carry: PyTree) -> RunState:
        return pytrees.copy(carry)

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[Block, Index]]:
        length = block_length(chunk)
        whole = to_block(chunk, learn, position)
        for first in range(0, len(learn), length):
            rows = pytrees.take(whole, slice(first, first + length))
            block = jax.tree.map(lambda leaf: chunks.pad_rows(chunks.dense(leaf), length), rows)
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

        def zero_outputs(params: PyTree, sample: models.Sample) -> step.Outputs:
            return jax.tree.map(jnp.zeros_like, score(params, sample))

        def step_by_branching(
            train_state: step.TrainState, row: tuple[jax.Array, models.Sample]
        ) -> tuple[step.TrainState, step.Outputs]:
            action, sample = row

            def score_or_pad(
                train_state: step.TrainState, sample: models.Sample
            ) -> tuple[step.TrainState, step.Outputs]:
                params = train_state.params
                outputs = jax.lax.cond(action == SCORE, score, zero_outputs, params, sample)
                return train_state, outputs

            # In a switch of three branches, XLA would copy the state at each step.
            return jax.lax.cond(action == LEARN, learn, score_or_pad, train_state, sample)

        def step_by_masking(
            train_state: step.TrainState, row: tuple[jax.Array, models.Sample]
        ) -> tuple[step.TrainState, step.Outputs]:
            action, sample = row
            learnt, outputs = learn(train_state, sample)
            train_state = jax.tree.map(
                lambda new, old: jnp.where(action == LEARN, new, old), learnt, train_state
            )
            return train_state, outputs

        take_step = step_by_branching if loop.branches else step_by_masking
        rows = (block.action, draw_samples(model, carry.key, block))
        end, outputs = loop.scan(take_step, step.TrainState(carry.params, carry.opt_state), rows)
        return carry._replace(params=end.params, opt_state=end.opt_state), outputs


def block_length(chunk: chunks.Chunk) -> int:
    """Returns the number of rows in a block. It depends on their width, and not on their count."""
    features, *_ = chunk
    row_size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(features))
    rows_in_cache = _BLOCK_NUMBERS // chunks.next_power_of_two(row_size)
    return min(max(rows_in_cache, 1), _MAX_BLOCK_ROWS)


def to_actions(learn: np.ndarray) -> np.ndarray:
    """Turns a flag per sample into `LEARN` or `SCORE`."""
    return np.where(learn, LEARN, SCORE).astype(np.int32)


def to_block(chunk: chunks.Chunk, learn: np.ndarray, first_position: int) -> Block:
    """Returns a whole chunk as one block. Only the samples that are learnt advance the position."""
    features, labels, weights = chunks.parts(chunk)
    positions = first_position + np.cumsum(learn) - learn
    halves = positions.astype("<u8").view("<u4").reshape(-1, 2)
    return Block(features, labels, weights, to_actions(learn), halves)


def draw_samples(model: models.Model, key: jax.Array, block: Block) -> models.Sample:
    """Joins a block's samples with the model's noise for their positions."""
    halves = jnp.asarray(block.position)
    noise = step.draw_noise(model, key, low=halves[:, 0], high=halves[:, 1])
    return models.Sample(block.features, block.labels, noise, block.weights)
