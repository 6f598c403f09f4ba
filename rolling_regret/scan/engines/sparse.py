"""The scan over sparse rows, whose cost follows the non-zeros and whose result is the dense one's.

A feature's weights and optimizer state lie in one row of a table, beside the time when they were
last brought up to date. A step gathers a sample's features, takes their idle steps in closed form,
applies the optimizer's ordinary update, and scatters them back.

A step handles at most `PIECE` entries. A longer sample takes several steps: its pieces are first
all scored, and then all updated. So no sample pays for a longer one.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import chunks, numerics, pytrees
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.pytrees import PyTree
from rolling_regret.scan.engines import base
from rolling_regret.scan.state import RunState
from rolling_regret.scan.step import Outputs

PIECE = 64
# From 1,024 on, the columns and values are both large, and JAX 0.12.2 no longer makes one kernel.
_BLOCK_STEPS = 768
_MOST_COUNT = np.iinfo(np.int32).max


class Pieces(NamedTuple):
    """The steps of one compiled call. Padding points at a spare last row of the table."""

    columns: Any
    values: Any
    labels: Any
    weights: Any
    continues: Any  # The sample's earlier pieces have left scores to add to.
    scores: Any  # This piece adds to the scores.
    learns: Any
    ticks: Any  # This piece is the last of a sample that is learnt.


class _Carry(NamedTuple):
    """`clock` counts the samples since `pack`. `rest` is the state then, without its arrays."""

    table: jax.Array
    scores: jax.Array
    clock: jax.Array
    rest: RunState


@dataclasses.dataclass(frozen=True)
class Sparse(base.Engine):
    """For a separable rule that can `skip`, and a model with a separable loss."""

    period = 2**22  # Times are floats, so the clock restarts well before 2^24.

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> _Carry:
        return _pack(state)

    def unpack(self, carry: _Carry) -> RunState:
        return _unpack(carry)._replace(key=pytrees.copy(carry.rest.key))

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[Pieces, np.ndarray]]:
        features, labels, weights = chunks.parts(chunk)
        pieces = np.maximum(-(-np.diff(features.indptr) // PIECE), 1)
        steps = np.where(learn, 2 * pieces - 1, pieces)
        sample = np.repeat(np.arange(len(labels)), steps)
        step = np.arange(len(sample)) - (np.cumsum(steps) - steps)[sample]
        last = pieces[sample] - 1
        begin = features.indptr[sample] + step % (last + 1) * PIECE
        filled = np.minimum(features.indptr[sample + 1] - begin, PIECE).astype(np.int32)
        learns = learn[sample] & (step >= last)
        flags = (
            *pytrees.take((labels, weights), sample),
            step > 0,
            step <= last,
            learns,
            learns & (step == 2 * last),
        )
        padded = functools.partial(chunks.padded, length=_BLOCK_STEPS)
        for first in range(0, len(sample), _BLOCK_STEPS):
            part = slice(first, first + _BLOCK_STEPS)
            found = entries(features, begin[part], padded(filled[part]), PIECE)
            block = Pieces(*found, *jax.tree.map(padded, pytrees.take(flags, part)))
            yield block, np.flatnonzero(step[part] == last[part])

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: _Carry,
        block: Pieces,
        loop: base.Loop,
    ) -> tuple[_Carry, Outputs]:
        optimizer: Any = recipe.build()
        linear: Any = model
        like = (carry.rest.params, carry.rest.opt_state)

        def step(
            now: tuple[jax.Array, ...], piece: Pieces
        ) -> tuple[tuple[jax.Array, ...], Outputs]:
            table, scores, clock = now
            values = piece.values.astype(table.dtype)
            gathered = table.at[piece.columns].get(mode="promise_in_bounds")
            old = jax.lax.optimization_barrier(gathered.T)
            learner, updated_at = _from_fields(old, like)
            params, opt_state = optimizer.skip(*learner, clock - updated_at)
            added = jnp.where(piece.scores, numerics.product(params, values), 0)
            scores = jnp.where(piece.continues, scores, 0) + added
            loss, prediction, slope, aux = linear.evaluate_scores(
                scores, piece.labels, piece.weights
            )
            gradient = jnp.outer(slope, values)
            updates, opt_state = optimizer.update(gradient, opt_state, params)
            learner = (optax.apply_updates(params, updates), opt_state)
            new = _fields(learner, jnp.full_like(updated_at, clock + 1))
            table = scatter(
                table, piece.columns, jnp.where(piece.learns, new, old).T, loop.branches
            )
            return (table, scores, clock + piece.ticks), Outputs(loss, prediction, aux)

        end, outputs = loop.scan(step, (carry.table, carry.scores, carry.clock), block)
        return carry._replace(table=end[0], scores=end[1], clock=end[2]), outputs


def entries(
    features: Any, begin: np.ndarray, filled: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Columns and values of stretches of CSR entries, each padded to `length`."""
    low, high = begin.min(), (begin + filled[: len(begin)]).max()
    offsets = chunks.padded(begin - low, len(filled))
    used = np.arange(length, dtype=np.int32) < filled[:, None]

    def pieces(stored: np.ndarray, spare: int) -> np.ndarray:
        stretch = chunks.padded(stored[low:high], high - low + length)
        windows = np.lib.stride_tricks.sliding_window_view(stretch, length)
        return np.where(used, windows[offsets], spare)

    columns = pieces(features.indices, features.shape[1]).astype(np.int32, copy=False)
    return columns, pieces(features.data, 0)


@jax.jit
def _pack(state: RunState) -> _Carry:
    """The table has a row per feature, and the spare one."""
    params = state.params
    updated_at = jnp.zeros_like(params[0]) if state.idle is None else -state.idle
    table = jnp.pad(_fields((params, state.opt_state), updated_at[None]).T, ((0, 1), (0, 0)))
    hollow, counters = jax.tree.map(lambda x: x[:, :0] if x.ndim else x, (params, state.opt_state))
    rest = RunState(hollow, counters, state.key, None)
    return _Carry(table, jnp.zeros_like(params[:, 0]), jnp.zeros((), table.dtype), rest)


@jax.jit
def _unpack(carry: _Carry) -> RunState:
    steps = carry.clock.astype(jnp.int32)
    like = jax.tree.map(
        lambda x: x if x.ndim else jnp.minimum(x, _MOST_COUNT - steps) + steps, carry.rest[:2]
    )
    (params, opt_state), updated_at = _from_fields(carry.table[:-1].T, like)
    return RunState(params, opt_state, None, None, idle=carry.clock - updated_at[0])


def _fields(learner: PyTree, updated_at: jax.Array) -> jax.Array:
    leaves = [leaf for leaf in jax.tree.leaves(learner) if leaf.ndim]
    return jnp.concatenate([*leaves, updated_at.astype(leaves[0].dtype)])


def _from_fields(fields: jax.Array, like: PyTree) -> tuple[PyTree, jax.Array]:
    count = sum(1 for leaf in jax.tree.leaves(like) if leaf.ndim)
    parts = iter(jnp.split(fields[:-1], count))
    return jax.tree.map(lambda leaf: next(parts) if leaf.ndim else leaf, like), fields[-1:]


def scatter(table: jax.Array, columns: jax.Array, rows: jax.Array, loop: bool) -> jax.Array:
    """On a CPU a loop, since XLA cannot compile a scatter into the scan's own kernel."""
    if not loop:
        return table.at[columns].set(rows, mode="promise_in_bounds")
    columns = columns.astype(jnp.uint32)
    return jax.lax.fori_loop(
        0,
        len(columns),
        lambda i, table: jax.lax.dynamic_update_index_in_dim(table, rows[i], columns[i], 0),
        table,
    )
