"""The engines for sparse rows, whose cost follows the non-zeros and whose result is the dense one.

The state is kept as a table with a row for each feature: see `feature_table`. A step gathers a
sample's features, takes their pending steps in closed form, applies the optimizer's ordinary
update, and scatters them back.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

from rolling_regret._core import chunks, numerics, pytrees
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import dense, feature_table
from rolling_regret.scan.engines.feature_table import TableCarry
from rolling_regret.scan.state import RunState

_PIECE_ENTRIES = 64
# From 1,024 on, the columns and values are both large, and JAX 0.12.2 no longer makes one kernel.
_PIECES_PER_BLOCK = 768
_ROWS_PER_BLOCK = 256
_MIN_ROW_ENTRIES = 64
_MAX_COUNT = np.iinfo(np.int32).max


class _TableEngine(dense.Engine):
    """An engine whose carry is a table of features."""

    period = 2**22  # Times are floats, so the clock restarts well before 2^24.

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> TableCarry:
        return feature_table.pack(state)

    def unpack(self, carry: TableCarry) -> RunState:
        return feature_table.unpack(carry)._replace(key=pytrees.copy(carry.key))


class Pieces(NamedTuple):
    """A block of `Sparse`, with a piece of a sample for each step.

    Attributes:
        columns: The columns of the piece's entries. Padding points at the table's spare row.
        values: Their values.
        labels: The sample's label.
        weights: The sample's weight, if it has one.
        continues: Whether the sample's earlier steps have left scores to add to.
        adds_to_scores: Whether the piece adds to those scores.
        is_learnt: Whether the piece's features are updated.
        advances_clock: Whether this is the last step of a sample that is learnt.
    """

    columns: jax.Array
    values: jax.Array
    labels: jax.Array
    weights: jax.Array | None
    continues: jax.Array
    adds_to_scores: jax.Array
    is_learnt: jax.Array
    advances_clock: jax.Array


class _PieceCarry(NamedTuple):
    """The part of a `TableCarry` that changes at every step of `Sparse`."""

    table: jax.Array
    scores: jax.Array
    clock: jax.Array


@dataclasses.dataclass(frozen=True)
class Sparse(_TableEngine):
    """The engine for a rule that acts on each weight alone.

    A step handles one piece of a sample, with a fixed number of entries, so no sample pays for a
    longer one. A sample's pieces are first all scored, and then all updated. The step that scores
    the last piece also updates it, so p pieces take 2p - 1 steps.
    """

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[Pieces, dense.Index]]:
        features, labels, weights = chunks.parts(chunk)

        # For each sample:
        num_pieces = np.maximum(-(-np.diff(features.indptr) // _PIECE_ENTRIES), 1)
        num_steps = np.where(learn, 2 * num_pieces - 1, num_pieces)
        first_step = np.cumsum(num_steps) - num_steps

        # For each step:
        sample = np.repeat(np.arange(len(labels)), num_steps)
        step_in_sample = np.arange(len(sample)) - first_step[sample]
        last_piece = num_pieces[sample] - 1
        piece = step_in_sample % (last_piece + 1)
        starts = features.indptr[sample] + piece * _PIECE_ENTRIES
        counts = np.minimum(features.indptr[sample + 1] - starts, _PIECE_ENTRIES).astype(np.int32)
        is_learnt = learn[sample] & (step_in_sample >= last_piece)
        per_step = {
            "labels": labels[sample],
            "weights": pytrees.take(weights, sample),
            "continues": step_in_sample > 0,
            "adds_to_scores": step_in_sample <= last_piece,
            "is_learnt": is_learnt,
            "advances_clock": is_learnt & (step_in_sample == 2 * last_piece),
        }

        pad = functools.partial(chunks.pad_rows, length=_PIECES_PER_BLOCK)
        for first in range(0, len(sample), _PIECES_PER_BLOCK):
            steps = slice(first, first + _PIECES_PER_BLOCK)
            entries = _pad_entries(features, starts[steps], pad(counts[steps]), _PIECE_ENTRIES)
            block = Pieces(**entries._asdict(), **jax.tree.map(pad, pytrees.take(per_step, steps)))
            # A sample's scores are complete at its last piece.
            yield block, np.flatnonzero(step_in_sample[steps] == last_piece[steps])

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: TableCarry,
        block: Pieces,
        loop: dense.Loop,
    ) -> tuple[TableCarry, step.Outputs]:
        optimizer = recipe.build()
        linear_model = cast(linear.Linear, model)  # No other model has a separable loss.

        def take_step(before: _PieceCarry, piece: Pieces) -> tuple[_PieceCarry, step.Outputs]:
            values = piece.values.astype(before.table.dtype)
            current = carry._replace(table=before.table, clock=before.clock)
            old_fields, (params, opt_state) = gather_features(optimizer, current, piece.columns)
            piece_scores = jnp.where(piece.adds_to_scores, numerics.product(params, values), 0)
            scores = jnp.where(piece.continues, before.scores, 0) + piece_scores
            evaluation = linear_model.evaluate_scores(scores, piece.labels, piece.weights)

            gradient = jnp.outer(evaluation.gradient, values)
            updates, opt_state = optimizer.update(gradient, opt_state, params)
            learnt = step.TrainState(optax.apply_updates(params, updates), opt_state)
            updated_at = jnp.full_like(old_fields[-1:], before.clock + 1)
            new_fields, _ = feature_table.to_fields(learnt, carry.rest, updated_at)
            fields = jnp.where(piece.is_learnt, new_fields, old_fields)
            table = feature_table.write_fields(
                before.table, piece.columns, fields, in_loop=loop.branches
            )
            after = _PieceCarry(table, scores, before.clock + piece.advances_clock)
            return after, step.to_outputs(evaluation)

        start = _PieceCarry(carry.table, carry.scores, carry.clock)
        end, outputs = loop.scan(take_step, start, block)
        # It is quicker to count the block's steps at once than one by one.
        rest = _count_steps(carry.rest, block.advances_clock.sum(dtype=jnp.int32))
        return TableCarry(end.table, end.scores, end.clock, rest, carry.key), outputs


def _count_steps(rest: step.TrainState, num_steps: jax.Array) -> step.TrainState:
    """Adds to the scalars of a separable rule's state, which are counters, without overflow."""

    def add(leaf: jax.Array) -> jax.Array:
        if leaf.ndim:
            return leaf
        return jnp.minimum(leaf, _MAX_COUNT - num_steps) + num_steps

    return jax.tree.map(add, rest)


class PaddedRows(NamedTuple):
    """A block of `Gathering`, with a whole sample for each step.

    Attributes:
        columns: The columns of the sample's entries. Padding points at the table's spare row.
        values: Their values.
        labels: The sample's label.
        weights: The sample's weight, if it has one.
        action: `PAD`, `LEARN` or `SCORE`.
    """

    columns: jax.Array
    values: jax.Array
    labels: jax.Array
    weights: jax.Array | None
    action: jax.Array


@dataclasses.dataclass(frozen=True)
class Gathering(_TableEngine):
    """The engine for a rule that must see a whole sample at once, such as a mixture.

    Rows are padded to the longest in their block, so where chunks end can change how sums are
    rounded. A step that would leave a weight inf or NaN is not taken.
    """

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[PaddedRows, dense.Index]]:
        features, labels, weights = chunks.parts(chunk)
        starts = features.indptr[:-1]
        counts = np.diff(features.indptr)
        per_row = {"labels": labels, "weights": weights, "action": dense.to_actions(learn)}

        pad = functools.partial(chunks.pad_rows, length=_ROWS_PER_BLOCK)
        for first in range(0, len(learn), _ROWS_PER_BLOCK):
            rows = slice(first, first + _ROWS_PER_BLOCK)
            length = _MIN_ROW_ENTRIES
            while length < counts[rows].max():
                length *= 4  # There are few lengths, since each is compiled anew.
            entries = _pad_entries(features, starts[rows], pad(counts[rows]), length)
            others = jax.tree.map(pad, pytrees.take(per_row, rows))
            yield PaddedRows(**entries._asdict(), **others), slice(len(counts[rows]))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: TableCarry,
        block: PaddedRows,
        loop: dense.Loop,
    ) -> tuple[TableCarry, step.Outputs]:
        optimizer = recipe.build()
        # The step sees a dense model, whose features are the sample's entries.
        num_entries = block.columns.shape[1]
        narrow_model = dataclasses.replace(cast(linear.Linear, model), num_features=num_entries)

        def take_step(before: TableCarry, row: PaddedRows) -> tuple[TableCarry, step.Outputs]:
            old_fields, train_state = gather_features(optimizer, before, row.columns)
            sample = models.Sample(row.values, row.labels, noise=None, weight=row.weights)
            learnt, outputs = step.learn(optimizer, narrow_model, train_state, sample)
            updated_at = jnp.full_like(old_fields[-1:], before.clock + 1)
            new_fields, new_rest = feature_table.to_fields(learnt, before.rest, updated_at)
            is_learnt = (row.action == dense.LEARN) & jnp.isfinite(learnt.params).all()

            def select(new: jax.Array, old: jax.Array) -> jax.Array:
                if new.size == 0:
                    return old
                return jnp.where(is_learnt, new, old)

            fields = select(new_fields, old_fields)
            rest = jax.tree.map(select, new_rest, before.rest)
            table = feature_table.write_fields(
                before.table, row.columns, fields, in_loop=loop.branches
            )
            return before._replace(table=table, clock=before.clock + is_learnt, rest=rest), outputs

        end, outputs = loop.scan(take_step, carry._replace(key=None), block)
        return end._replace(key=carry.key), outputs


def gather_features(
    optimizer: optax.GradientTransformation, carry: TableCarry, columns: jax.Array
) -> tuple[jax.Array, step.TrainState]:
    """Gathers some features from the table, and takes their pending steps.

    Returns:
        Their fields as they are stored; and their current weights and optimizer state.
    """
    assert isinstance(optimizer, optimizers.Rule) and optimizer.skip is not None
    fields = feature_table.read_fields(carry.table, columns)
    stored, updated_at = feature_table.from_fields(fields, carry.rest)
    params, opt_state = optimizer.skip(stored.params, stored.opt_state, carry.clock - updated_at)
    return fields, step.TrainState(params, opt_state)


class _Entries(NamedTuple):
    """The columns and values of sparse entries, each `(steps, length)`."""

    columns: np.ndarray
    values: np.ndarray


def _pad_entries(
    features: scipy.sparse.csr_array, starts: np.ndarray, counts: np.ndarray, length: int
) -> _Entries:
    """Copies stretches of a matrix's stored entries into rows of one length.

    Args:
        features: The matrix.
        starts: The index of each stretch's first entry.
        counts: The number of entries in each stretch, followed by a 0 for each row of padding.
        length: The length of a row. Its unused places get the value 0 and the spare column.
    """
    low = starts.min()
    high = (starts + counts[: len(starts)]).max()
    offsets = chunks.pad_rows(starts - low, len(counts))
    is_used = np.arange(length, dtype=np.int32) < counts[:, None]

    def to_rows(stored: np.ndarray, fill_value: int) -> np.ndarray:
        span = chunks.pad_rows(stored[low:high], high - low + length)
        windows = np.lib.stride_tricks.sliding_window_view(span, length)
        return np.where(is_used, windows[offsets], fill_value)

    spare_column = features.shape[1]
    return _Entries(
        columns=to_rows(features.indices, spare_column).astype(np.int32, copy=False),
        values=to_rows(features.data, 0),
    )
