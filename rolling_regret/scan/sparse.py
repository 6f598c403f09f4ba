"""The scan over sparse rows, whose cost follows the non-zeros and whose result is the dense one's.

A feature's weights and optimizer state lie in one row of a table, beside the time when they were
last brought up to date. A step gathers a sample's features, takes their idle steps in closed form,
applies the optimizer's ordinary update, and scatters them back.

A step handles at most `PIECE` entries. A longer sample takes several steps: its pieces are first
all scored, and then all updated. So no sample pays for a longer one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import chunks
from rolling_regret.domains import PyTree
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers

PIECE = 64
# Times are floats, so the clock restarts well before 2^24, with every feature brought up to date.
CLOCK_PERIOD = 2**22
_BLOCK_STEPS = 1024


class Block(NamedTuple):
    """The steps of one compiled call. Padding points at a spare last row of the table."""

    columns: Any
    values: Any
    labels: Any
    clock: Any
    continues: Any  # The sample's earlier pieces have left scores to add to.
    scores: Any  # This piece adds to the scores.
    learns: Any


def blocks(chunk: chunks.Chunk, learn: np.ndarray, clock: int) -> Iterator[tuple[Block, Any]]:
    """The chunk's blocks, each with the steps at which a sample's loss is complete."""
    features, labels = chunk
    pieces = np.maximum(-(-np.diff(features.indptr) // PIECE), 1)
    steps = np.where(learn, 2 * pieces - 1, pieces)
    sample = np.repeat(np.arange(len(labels)), steps)
    step = np.arange(len(sample)) - (np.cumsum(steps) - steps)[sample]
    last = pieces[sample] - 1
    begin = features.indptr[sample] + step % (last + 1) * PIECE
    filled = np.minimum(features.indptr[sample + 1] - begin, PIECE).astype(np.int32)
    clocks = (clock + np.cumsum(learn) - learn).astype(np.float32)
    flags = (labels[sample], clocks[sample], step > 0, step <= last, learn[sample] & (step >= last))
    for first in range(0, len(sample), _BLOCK_STEPS):
        part = slice(first, first + _BLOCK_STEPS)
        entries = _entries(features, begin[part], chunks.padded(filled[part], _BLOCK_STEPS))
        block = Block(*entries, *(chunks.padded(flag[part], _BLOCK_STEPS) for flag in flags))
        yield block, np.flatnonzero(step[part] == last[part])


def _entries(features: Any, begin: np.ndarray, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns and values of the pieces, padded."""
    low, high = begin.min(), (begin + filled[: len(begin)]).max()
    offsets = chunks.padded(begin - low, len(filled))
    used = np.arange(PIECE, dtype=np.int32) < filled[:, None]

    def pieces(entries: np.ndarray, spare: int) -> np.ndarray:
        stretch = chunks.padded(entries[low:high], high - low + PIECE)
        windows = np.lib.stride_tricks.sliding_window_view(stretch, PIECE)
        return np.where(used, windows[offsets], spare)

    columns = pieces(features.indices, features.shape[1]).astype(np.int32, copy=False)
    return columns, pieces(features.data, 0)


def pack(learner: PyTree, updated_at: jax.Array) -> jax.Array:
    """The table of `(params, opt_state)`: a row per feature, and the spare one."""
    return jnp.pad(_fields(learner, updated_at[None]).T, ((0, 1), (0, 0)))


def unpack(table: jax.Array, like: PyTree) -> tuple[PyTree, jax.Array]:
    """The inverse of `pack`. Scalars, which the table does not hold, come from `like`."""
    learner, updated_at = _from_fields(table[:-1].T, like)
    return learner, updated_at[0]


def _fields(learner: PyTree, updated_at: jax.Array) -> jax.Array:
    leaves = [leaf for leaf in jax.tree.leaves(learner) if leaf.ndim]
    return jnp.concatenate([*leaves, updated_at.astype(leaves[0].dtype)])


def _from_fields(fields: jax.Array, like: PyTree) -> tuple[PyTree, jax.Array]:
    count = sum(1 for leaf in jax.tree.leaves(like) if leaf.ndim)
    parts = iter(jnp.split(fields[:-1], count))
    return jax.tree.map(lambda leaf: next(parts) if leaf.ndim else leaf, like), fields[-1:]


def catch_up(recipe: optimizers.Recipe, learner: PyTree, idle: jax.Array) -> PyTree:
    """`(params, opt_state)` after each feature's idle steps."""
    return recipe.build().skip(*learner, idle[None])  # type: ignore[attr-defined]


def scan(
    recipe: optimizers.Recipe,
    model: linear.Linear,
    carry: tuple[jax.Array, jax.Array],
    block: Block,
    *,
    branch: bool,
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """Runs one block from `(table, scores)`, and returns each step's loss and prediction.

    `branch` says that control flow is cheap, as it is on a CPU.
    """
    optimizer, loss = recipe.build(), model.score_loss
    weights = jnp.zeros((model.shape[0], PIECE), carry[0].dtype)
    like = (weights, optimizer.init(weights))

    def step(carry: tuple[jax.Array, jax.Array], piece: Block) -> tuple[Any, Any]:
        table, scores = carry
        values = piece.values.astype(table.dtype)
        old = jax.lax.optimization_barrier(table.at[piece.columns].get(mode="promise_in_bounds").T)
        learner, updated_at = _from_fields(old, like)
        params, opt_state = catch_up(recipe, learner, piece.clock - updated_at[0])
        added = jnp.where(piece.scores, jnp.matmul(params, values, precision="highest"), 0)
        scores = jnp.where(piece.continues, scores, 0) + added
        gradient = jnp.outer(loss.gradient(scores, piece.labels), values)
        updates, opt_state = optimizer.update(gradient, opt_state, params)
        learner = (optax.apply_updates(params, updates), opt_state)
        new = _fields(learner, jnp.full_like(updated_at, piece.clock + 1))
        table = _scatter(table, piece.columns, jnp.where(piece.learns, new, old).T, branch)
        return (table, scores), (loss.value(scores, piece.labels), loss.predict(scores))

    return jax.lax.scan(step, carry, block)


def _scatter(table: jax.Array, columns: jax.Array, rows: jax.Array, loop: bool) -> jax.Array:
    """On a CPU a loop, since XLA cannot compile a scatter into the scan's own kernel."""
    if not loop:
        return table.at[columns].set(rows, mode="promise_in_bounds")
    columns = columns.astype(jnp.uint32)
    return jax.lax.fori_loop(
        0,
        PIECE,
        lambda i, table: jax.lax.dynamic_update_index_in_dim(table, rows[i], columns[i], 0),
        table,
    )
