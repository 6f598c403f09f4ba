"""The scan over sparse rows, whose cost follows the non-zeros and whose result is the dense one's.

A feature's weights and optimizer state lie in one row of a table, beside the time when they were
last brought up to date. A step gathers a sample's features, takes their pending steps in closed
form, applies the optimizer's ordinary update, and scatters them back.

"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import chunks, numerics, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import dense
from rolling_regret.scan.state import RunState
from rolling_regret.scan.step import Outputs

PIECE = 64
# From 1,024 on, the columns and values are both large, and JAX 0.12.2 no longer makes one kernel.
_BLOCK_STEPS = 768
_MOST_COUNT = np.iinfo(np.int32).max
_BLOCK_ROWS, _LEAST_ENTRIES = 256, 64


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
    """`clock` counts the samples since `pack`. In `rest`, what the table holds has no columns.

    `scores` are those of the pieces of a sample so far.
    """

    table: Any
    scores: jax.Array
    clock: jax.Array
    rest: RunState


class _Tabled(dense.Engine):
    period = 2**22  # Times are floats, so the clock restarts well before 2^24.

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> _Carry:
        return _pack(state)

    def unpack(self, carry: _Carry) -> RunState:
        return _unpack(carry)._replace(key=pytrees.copy(carry.rest.key))


@dataclasses.dataclass(frozen=True)
class Sparse(_Tabled):
    """For a rule that acts on each weight alone.

    A step handles at most `PIECE` entries. A longer sample takes several steps: its pieces are
    first all scored, and then all updated. So no sample pays for a longer one.
    """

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
        loop: dense.Loop,
    ) -> tuple[_Carry, Outputs]:
        optimizer: Any = recipe.build()
        linear: Any = model

        def step(
            now: tuple[jax.Array, ...], piece: Pieces
        ) -> tuple[tuple[jax.Array, ...], Outputs]:
            table, scores, clock = now
            values = piece.values.astype(table.dtype)
            current = carry._replace(table=table, clock=clock)
            old, (params, opt_state) = gathered(optimizer, current, piece.columns)
            added = jnp.where(piece.scores, numerics.product(params, values), 0)
            scores = jnp.where(piece.continues, scores, 0) + added
            loss, prediction, slope, aux, _ = linear.evaluate_scores(
                scores, piece.labels, piece.weights
            )
            gradient = jnp.outer(slope, values)
            updates, opt_state = optimizer.update(gradient, opt_state, params)
            learner = (optax.apply_updates(params, updates), opt_state)
            new, _ = _to_fields(learner, carry.rest[:2], jnp.full_like(old[-1:], clock + 1))
            table = scatter(
                table, piece.columns, jnp.where(piece.learns, new, old).T, loop.branches
            )
            return (table, scores, clock + piece.ticks), Outputs(loss, prediction, aux)

        (table, scores, clock), outputs = loop.scan(step, carry[:3], block)
        # The state's scalars count steps. Adding the block's at once is quicker.
        steps = block.ticks.sum(dtype=jnp.int32)
        counted = jax.tree.map(
            lambda x: x if x.ndim else jnp.minimum(x, _MOST_COUNT - steps) + steps, carry.rest[:2]
        )
        return _Carry(table, scores, clock, _holding(carry.rest, counted)), outputs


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


class PaddedRows(NamedTuple):
    """Samples as entries of one length. Padding points at a spare last row of the table."""

    columns: Any
    values: Any
    labels: Any
    weights: Any
    action: Any


@dataclasses.dataclass(frozen=True)
class Gathering(_Tabled):
    """For a rule that must see a whole sample at once, such as a mixture.

    Rows are padded to the longest in their block, so where chunks end can change how sums are
    rounded.
    """

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[PaddedRows, slice]]:
        features, labels, weights = chunks.parts(chunk)
        action = np.where(learn, dense.LEARN, dense.SCORE).astype(np.int32)
        padded = functools.partial(chunks.padded, length=_BLOCK_ROWS)
        for first in range(0, len(learn), _BLOCK_ROWS):
            part = slice(first, first + _BLOCK_ROWS)
            filled, length = np.diff(features.indptr[first:][: _BLOCK_ROWS + 1]), _LEAST_ENTRIES
            while length < filled.max():  # Few lengths, as each is compiled anew.
                length *= 4
            found = entries(features, features.indptr[:-1][part], padded(filled), length)
            rest = jax.tree.map(padded, pytrees.take((labels, weights, action), part))
            yield PaddedRows(*found, *rest), slice(len(filled))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: _Carry,
        block: PaddedRows,
        loop: dense.Loop,
    ) -> tuple[_Carry, step.Outputs]:
        optimizer: Any = recipe.build()
        narrow = dataclasses.replace(model, num_features=block.columns.shape[1])  # type: ignore[type-var]

        def act(now: _Carry, row: PaddedRows) -> tuple[_Carry, step.Outputs]:
            old, learner = gathered(optimizer, now, row.columns)
            sample = models.Sample(row.values, row.labels, None, row.weights)
            learner, outputs = step.learn(optimizer, narrow, learner, sample)
            new, hollow = _to_fields(learner, now.rest[:2], jnp.full_like(old[-1:], now.clock + 1))
            learns = (row.action == dense.LEARN) & jnp.isfinite(learner[0]).all()
            new, hollow = jax.tree.map(
                lambda x, y: jnp.where(learns, x, y) if x.size else y,
                (new, hollow),
                (old, now.rest[:2]),
            )
            table = scatter(now.table, row.columns, new.T, loop.branches)
            return _Carry(
                table, now.scores, now.clock + learns, _holding(now.rest, hollow)
            ), outputs

        end, outputs = loop.scan(act, carry._replace(rest=carry.rest._replace(key=None)), block)
        return end._replace(rest=end.rest._replace(key=carry.rest.key)), outputs


def gathered(optimizer: Any, carry: _Carry, columns: jax.Array) -> tuple[jax.Array, PyTree]:
    """These features' fields as they are stored, and their current `(params, opt_state)`."""
    fields = jax.lax.optimization_barrier(carry.table.at[columns].get(mode="promise_in_bounds").T)
    learner, updated_at = _from_fields(fields, carry.rest[:2])
    return fields, optimizer.skip(*learner, carry.clock - updated_at)


@jax.jit
def _pack(state: RunState) -> _Carry:
    width = state.params.shape[-1]
    like = jax.tree.map(lambda x: x[..., :0] if x.shape[-1:] == (width,) else x, state[:2])
    updated_at = jnp.zeros_like(state.params[0]) if state.idle is None else -state.idle
    fields, hollow = _to_fields(state[:2], like, updated_at[None])
    table = jnp.pad(fields.T, ((0, 1), (0, 0)))
    scores, clock = jnp.zeros_like(state.params[:, 0]), jnp.zeros((), table.dtype)
    return _Carry(table, scores, clock, _holding(state, hollow))


@jax.jit
def _unpack(carry: _Carry) -> RunState:
    learner, updated_at = _from_fields(carry.table[:-1].T, carry.rest[:2])
    params, opt_state = pytrees.copy(learner)
    return RunState(params, opt_state, None, None, idle=carry.clock - updated_at[0])


def _holding(state: RunState, learner: PyTree) -> RunState:
    return RunState(learner[0], learner[1], state.key, None)


def _to_fields(learner: PyTree, like: PyTree, updated_at: jax.Array) -> tuple[jax.Array, PyTree]:
    """The leaves that are hollow in `like`, stacked as `(fields, features)`; and the others."""
    pairs = zip(jax.tree.leaves(learner), jax.tree.leaves(like), strict=True)
    rows = [leaf.reshape(-1, leaf.shape[-1]) for leaf, shell in pairs if not shell.size]
    rest = jax.tree.map(lambda leaf, shell: leaf if shell.size else shell, learner, like)
    return jnp.concatenate([*rows, updated_at]), rest


def _from_fields(fields: jax.Array, hollow: PyTree) -> tuple[PyTree, jax.Array]:
    leaves, structure = jax.tree.flatten(hollow)
    filled, first = [], 0
    for leaf in leaves:
        count = 0 if leaf.size else int(np.prod(leaf.shape[:-1]))
        filled.append(
            fields[first : first + count].reshape(*leaf.shape[:-1], -1) if count else leaf
        )
        first += count
    return jax.tree.unflatten(structure, filled), fields[-1:]
