"""The row checksum, which says whether data is the same, has grown or has changed.

It runs over the samples as they are learnt, so it does not depend on the file's format, on its
name, or on where chunks end. A mark is its value after so many rows.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data.batch import Batch

Marks: TypeAlias = dict[int, int]  # By a number of rows, the checksum of so many first rows.

MOST_BATCHES = 1000
_FIRST_CHECK, _MOST_BATCH_ROWS = 100, 10_000
_ODD_NUMBER = 0x9E3779B97F4A7C15
_CACHED_NUMBERS = 2**15


class ChangedError(Exception):
    """The rows are not those that were learnt. The first `same` are known to be."""

    def __init__(self, same: int) -> None:
        self.same = same


class Seen(NamedTuple):
    """The marks of the samples so far; and, for a pipe, those of each batch, this launch's last."""

    marks: Marks
    batches: list[Marks] | None = None

    def including(self, chunk: Batch) -> "Seen":
        """After the next chunk. A stream's marks are before its last row, and after it."""
        first = max(self.marks, default=0)
        places = first + chunk.size - 1, first + chunk.size
        marks = {0: 0} | self.marks
        marks |= marks_at(places, chunk, first, marks[first])
        batches = self.batches and [*self.batches[:-1], _of_batch(self.batches[-1], chunk)]
        return Seen({rows: marks[rows] for rows in places}, batches)


def marks_at(places: Iterable[int], chunk: Batch, first: int = 0, before: int = 0) -> Marks:
    """For the places within a chunk, which follows `first` rows whose checksum is `before`."""
    columns = chunk.columns()
    del columns["features"]
    rest = (column.astype(np.float64).view(np.uint64) for column in columns.values())
    table = np.column_stack([_row_hashes(chunk.features), *rest])
    marks, done = {}, 0
    for end in sorted(x - first for x in set(places) if first < x <= first + len(table)):
        before = zlib.crc32(table[done:end].tobytes(), before)
        marks[first + end], done = before, end
    return marks


def _row_hashes(rows: chunks.Rows) -> np.ndarray:
    """The same for dense and sparse rows: a zero adds nothing, and integers wrap in any order."""
    if sparse.issparse(rows):
        totals = np.cumsum(_mixed(rows.data, rows.indices))
        return np.diff(np.append(np.uint64(0), totals)[rows.indptr])
    columns, length = np.arange(rows.shape[1]), _CACHED_NUMBERS // (rows.shape[1] + 1) + 1
    blocks = (rows[first : first + length] for first in range(0, len(rows), length))
    return np.concatenate([_mixed(block, columns).sum(axis=1) for block in blocks])


def _mixed(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values = np.add(values, 0.0, dtype=np.float64)  # No negative zero.
    bits = (values if np.isfinite(values).all() else np.nan_to_num(values, nan=np.pi)).view(
        np.uint64
    )
    mixed = (bits ^ (bits >> 32)) * (2 * columns.astype(np.uint64) + _ODD_NUMBER) ** 3
    return mixed ^ (mixed >> 29)


def after(marks: Marks, stream: Iterable[Batch]) -> Iterator[Batch]:
    """Reads the samples that have these marks, or raises a `ChangedError`; and gives the rest."""
    stream, count, found, seen = iter(stream), max(marks, default=0), {0: 0}, 0
    rest: list[Batch] = []
    while seen < count and (chunk := next(stream, None)):
        end = seen + chunk.size
        found |= marks_at({*marks, end}, chunk, seen, found[seen])
        rest, seen = [chunk.take(slice(count - seen, None))] * (end > count), end
    if not marks.items() <= found.items():
        raise ChangedError(
            max((x for x in marks if found.get(x) == marks[x] and seen >= count), default=-1)
        )
    return itertools.chain(rest, stream)


def _of_batch(marks: Marks, chunk: Batch) -> Marks:
    """A batch's marks after its next chunk: at the first check, and as far as it is followed."""
    first = max(marks, default=0)
    last = min(first + chunk.size, _MOST_BATCH_ROWS)
    if last == first:
        return marks
    marks = marks | marks_at({min(last, _FIRST_CHECK), last}, chunk, first, marks.get(first, 0))
    return {rows: marks[rows] for rows in (min(last, _FIRST_CHECK), last)}


def unless_repeated(stream: Iterator[Batch], batches: Sequence[Marks]) -> Iterator[Batch]:
    """The chunks, or a refusal if they begin with an earlier batch.

    They are held back only while they agree with one, so a live stream hardly waits.
    A batch that is too short for the first check could recur by chance, so it must be the whole.
    """
    held, seen, checksum = [], 0, 0
    for chunk in stream:
        held.append(chunk)
        end = seen + chunk.size
        places = {end, *(rows for marks in batches for rows in marks)}
        found = marks_at(places, chunk, seen, checksum)
        seen, checksum = end, found.get(end, checksum)
        batches = [
            marks
            for marks in batches
            if all(found.get(rows, value) == value for rows, value in marks.items())
            and not max(marks) < min(seen, _FIRST_CHECK)
        ]
        if not batches or any(_FIRST_CHECK <= max(marks) <= seen for marks in batches):
            break
    if repeated := [max(marks) for marks in batches if max(marks) <= seen]:
        raise errors.InputError(
            f"This batch was learnt before: its first {max(repeated):,} samples are those of an "
            "earlier one. Nothing was changed. With --append, pipe only new samples."
        )
    yield from held
    held.clear()
    yield from stream
