"""The row checksum, which says whether data is the same, has grown or has changed.

It runs over the rows as they are learnt, so it does not depend on the file's format, on its name,
or on where batches end. Checkpoints store its values, so they must never change.

A delivery is all that one launch read from a pipe.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data.batch import Batch
from rolling_regret.data.hashing import ODD_NUMBER

Marks: TypeAlias = dict[int, int]  # By a number of rows, the checksum of so many first rows.

MAX_DELIVERIES = 1000  # So many deliveries are remembered.
_FIRST_CHECK = 100  # A delivery has a checksum after so many rows,
_LAST_CHECK = 10_000  # and one after so many, or at its end.
_CACHED_NUMBERS = 2**15  # So many stay in the processor's cache while they are mixed.


class ChangedError(Exception):
    """The rows are not those that were learnt. The first `same` are known to be."""

    def __init__(self, same: int) -> None:
        self.same = same


class Checksums(NamedTuple):
    """The checksums of the rows so far.

    Attributes:
        marks: Those of the whole stream, before its last row and after it.
        batches: For a pipe, those of each delivery. This launch's is the last.
    """

    marks: Marks
    batches: list[Marks] | None = None

    def update(self, batch: Batch) -> "Checksums":
        """Returns the checksums after the next batch."""
        start = max(self.marks, default=0)
        end = start + batch.size
        marks = {0: 0} | self.marks
        marks |= compute_marks([end - 1, end], batch, start, marks[start])
        deliveries = self.batches
        if deliveries:
            *earlier, latest = deliveries
            deliveries = [*earlier, _extend_delivery(latest, batch)]
        return Checksums({end - 1: marks[end - 1], end: marks[end]}, deliveries)


def compute_marks(counts: Iterable[int], batch: Batch, start: int = 0, before: int = 0) -> Marks:
    """Computes the checksums after those `counts` of rows that end within a batch.

    The batch follows `start` rows, whose checksum is `before`.
    """
    table = _tabulate(batch)
    marks = {}
    checksum = before
    done = 0
    for end in sorted(count - start for count in set(counts) if 0 < count - start <= len(table)):
        checksum = zlib.crc32(table[done:end].tobytes(), checksum)
        marks[start + end] = checksum
        done = end
    return marks


def hash_each_row(batch: Batch) -> np.ndarray:
    """Computes a hash of each row that does not depend on the rows before it."""
    table = _tabulate(batch._replace(skipped=None))
    hashes = np.zeros(batch.size, np.uint64)
    for column in table.T:
        hashes = (hashes ^ column) * np.uint64(ODD_NUMBER)
        hashes ^= hashes >> 32
    return hashes


def verify_and_skip(marks: Marks, stream: Iterable[Batch]) -> Iterator[Batch]:
    """Reads the rows that have these checksums, and returns the rest of the stream.

    Raises:
        ChangedError: If the rows are other ones, or fewer.
    """
    stream = iter(stream)
    count = max(marks, default=0)
    computed = {0: 0}
    position = 0
    surplus = []
    while position < count:
        batch = next(stream, None)
        if batch is None:
            raise ChangedError(-1)
        end = position + batch.size
        computed |= compute_marks({*marks, end}, batch, position, computed[position])
        if end > count:
            surplus.append(batch.take(slice(count - position, None)))
        position = end
    agreeing = [rows for rows, checksum in marks.items() if computed.get(rows) == checksum]
    if len(agreeing) < len(marks):
        raise ChangedError(max(agreeing, default=-1))
    return itertools.chain(surplus, stream)


def refuse_repeats(stream: Iterator[Batch], deliveries: Sequence[Marks]) -> Iterator[Batch]:
    """Yields the batches, or refuses them if they begin with an earlier delivery.

    They are held back only while they agree with one, so a live stream hardly waits. A delivery
    that is too short for the first check could recur by chance, so it must be the whole stream.
    """
    held = []
    position = 0
    checksum = 0
    for batch in stream:
        held.append(batch)
        end = position + batch.size
        computed = compute_marks({end, *itertools.chain(*deliveries)}, batch, position, checksum)
        position = end
        checksum = computed.get(end, checksum)
        deliveries = [
            marks
            for marks in deliveries
            if all(computed.get(rows, value) == value for rows, value in marks.items())
            and max(marks) >= min(position, _FIRST_CHECK)
        ]
        if not deliveries or any(_FIRST_CHECK <= max(marks) <= position for marks in deliveries):
            break
    repeated = [max(marks) for marks in deliveries if max(marks) <= position]
    if repeated:
        raise errors.InputError(
            f"This batch was learnt before: its first {max(repeated):,} samples are those of an "
            "earlier one. Nothing was changed. With --append, pipe only new samples."
        )
    yield from held
    held.clear()
    yield from stream


def _extend_delivery(marks: Marks, batch: Batch) -> Marks:
    """Returns a delivery's checksums after its next batch."""
    start = max(marks, default=0)
    end = min(start + batch.size, _LAST_CHECK)
    if end == start:
        return marks
    counts = (min(end, _FIRST_CHECK), end)
    marks = marks | compute_marks(counts, batch, start, marks.get(start, 0))
    return {rows: marks[rows] for rows in counts}


def _tabulate(batch: Batch) -> np.ndarray:
    """Returns for each row the hash of its features, and the bits of its other columns."""
    columns = batch.columns()
    del columns["features"]
    bits = (column.astype(np.float64).view(np.uint64) for column in columns.values())
    return np.column_stack([_hash_rows(batch.features), *bits])


def _hash_rows(rows: chunks.Rows) -> np.ndarray:
    """Hashes dense and sparse rows alike: a zero adds nothing, and integers wrap in any order."""
    if sparse.issparse(rows):
        totals = np.cumsum(_hash_entries(rows.data, rows.indices))
        return np.diff(np.append(np.uint64(0), totals)[rows.indptr])
    columns = np.arange(rows.shape[1])
    length = _CACHED_NUMBERS // (rows.shape[1] + 1) + 1
    blocks = (rows[start : start + length] for start in range(0, len(rows), length))
    return np.concatenate([_hash_entries(block, columns).sum(axis=1) for block in blocks])


def _hash_entries(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values = np.add(values, 0.0, dtype=np.float64)  # No negative zero.
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, nan=np.pi)  # NaN has many patterns of bits.
    bits = values.view(np.uint64)
    mixed = (bits ^ (bits >> 32)) * (2 * columns.astype(np.uint64) + ODD_NUMBER) ** 3
    return mixed ^ (mixed >> 29)
