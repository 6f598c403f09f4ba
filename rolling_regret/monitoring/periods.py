"""A buffer that cuts a stream of rows into periods of equal length.

The rows are any record of arrays with the rows on their first axis. Each detector has its own
record and its own length of period. The periods do not depend on how the stream was chunked.
"""

from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from rolling_regret._core import pytrees, serialise

Record = TypeVar("Record")


@serialise.stored("start", "rows")
class PeriodBuffer(NamedTuple, Generic[Record]):
    """The rows of one period so far. `start` is the number of its first row in the stream."""

    start: int
    rows: Record

    @property
    def size(self) -> int:
        """The number of rows that it holds."""
        return pytrees.length(self.rows)

    @property
    def position(self) -> int:
        """The number of the next row in the stream."""
        return self.start + self.size


def push(
    buffer: PeriodBuffer[Record], rows: Record, length: int
) -> tuple[PeriodBuffer[Record], list[PeriodBuffer[Record]]]:
    """Adds rows, and returns the unfinished period and the whole periods of `length` before it."""
    joined = jax.tree.map(lambda held, new: np.concatenate([held, new]), buffer.rows, rows)
    used = pytrees.length(joined) // length * length
    finished = [
        PeriodBuffer(buffer.start + first, pytrees.take(joined, slice(first, first + length)))
        for first in range(0, used, length)
    ]
    # A view would keep the finished periods in memory.
    rest = jax.tree.map(lambda column: column[used:].copy(), joined)
    return PeriodBuffer(buffer.start + used, rest), finished


def split_at_ends(buffer: PeriodBuffer[Record], count: int, length: int) -> list[slice]:
    """Splits the next `count` rows wherever a period ends, for a caller that must act there."""
    pieces = []
    begin = 0
    room = length - buffer.size
    while begin < count:
        end = min(begin + room, count)
        pieces.append(slice(begin, end))
        begin = end
        room = length
    return pieces
