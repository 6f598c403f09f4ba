"""The scan over dense rows, for any optimizer and model.

Chunks are cut into blocks of one fixed length, so every chunk size runs the same compiled code.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import chunks
from rolling_regret.domains import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers

_BLOCK_NUMBERS = 2**20  # A block of this many numbers stays in a CPU's cache.
_MOST_BLOCK_ROWS = 4096
PAD, LEARN, SCORE = range(3)


class Block(NamedTuple):
    """Rows, what to do with each, and each one's place in the stream as two 32-bit halves."""

    features: Any
    labels: Any
    action: Any
    position: Any


def blocks(chunk: chunks.Chunk, learn: np.ndarray, position: int) -> Iterator[tuple[Block, slice]]:
    """The chunk's blocks, each with the slice of its outputs that is not padding."""
    features, labels = chunk
    row_size = chunks.next_power_of_two(int(np.prod(features.shape[1:])))
    length = min(max(_BLOCK_NUMBERS // row_size, 1), _MOST_BLOCK_ROWS)
    action = np.where(learn, LEARN, SCORE).astype(np.int32)
    positions = (position + np.cumsum(learn) - learn).astype("<u8").view("<u4").reshape(-1, 2)
    for first in range(0, len(labels), length):
        rows = slice(first, first + length)
        parts = (chunks.dense(features[rows]), labels[rows], action[rows], positions[rows])
        yield Block(*(chunks.padded(part, length) for part in parts)), slice(len(labels[rows]))


def scan(
    recipe: optimizers.Recipe,
    model: models.Model,
    carry: tuple[PyTree, PyTree, jax.Array],
    block: Block,
    *,
    branch: bool,
) -> tuple[tuple[PyTree, PyTree, jax.Array], tuple[jax.Array, jax.Array | None]]:
    """Runs one block from `(params, opt_state, key)`, and returns its losses and predictions.

    With `branch`, rows that are not learnt from skip the work. An accelerator would have to ask
    the host which branch to take, so there the work is done and thrown away.
    """
    optimizer = recipe.build()
    *learner, key = carry

    def draw(position: jax.Array) -> Any:
        stream_key = jax.random.fold_in(jax.random.wrap_key_data(key), position[1])
        return model.draw(jax.random.fold_in(stream_key, position[0]))

    def learn(learner: list[PyTree], features: Any, label: Any, noise: Any) -> tuple[Any, Any]:
        params, opt_state = learner
        loss, prediction, gradient = model.evaluate(params, features, label, noise)
        updates, opt_state = optimizer.update(
            gradient,
            opt_state,
            params,
            value=loss,
            grad=gradient,
            value_fn=lambda params: model(params, features, label),
        )
        return [optax.apply_updates(params, updates), opt_state], (loss, prediction)

    def score(params: PyTree, *sample: Any) -> tuple[Any, ...]:
        return tuple(model.evaluate(params, *sample)[:2])

    def pad(params: PyTree, *sample: Any) -> tuple[Any, ...]:
        return jax.tree.map(jnp.zeros_like, score(params, *sample))

    def step(learner: list[PyTree], row: tuple[Any, ...]) -> tuple[Any, Any]:
        action, *sample = row

        def watch(learner: list[PyTree], *sample: Any) -> tuple[Any, Any]:
            return learner, jax.lax.cond(action == SCORE, score, pad, learner[0], *sample)

        if branch:  # Not a switch of three, in which XLA copies the whole state at every step.
            return jax.lax.cond(action == LEARN, learn, watch, learner, *sample)
        learnt, outputs = learn(learner, *sample)
        return jax.tree.map(lambda *x: jnp.where(action == LEARN, *x), learnt, learner), outputs

    rows = (block.action, block.features, block.labels, jax.vmap(draw)(block.position))
    (params, opt_state), outputs = jax.lax.scan(step, learner, rows)
    return (params, opt_state, key), outputs
