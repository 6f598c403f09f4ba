"""The queue of rows that have been scored, and wait for their labels to arrive.

Rows are numbered by their place in the stream. Labels arrive in that order, so one count,
`arrived`, says which are due: those of the rows with a lower number.
"""

import bisect
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.data import batch as batches
from rolling_regret.data.batch import Batch
from rolling_regret.scan import late_labels

_MAX_SINGLE_ROWS = 64  # More are stacked, so that adding a row stays cheap.


class WaitingRow(NamedTuple):
    """One row as a learner is to see it, with its number in the stream."""

    features: chunks.Row
    label: float | np.ndarray
    weight: float
    number: int = 0


class Turn(NamedTuple):
    """Rows in the order that a learner meets them.

    Attributes:
        rows: A row whose label is late stands twice: to be scored, and later to be learnt.
        learn: Which of them to learn from.
        scored: The indices of those whose outputs count, one for each new row.
        numbers: The stream's numbers of those that are learnt.
    """

    rows: Batch
    learn: np.ndarray
    scored: np.ndarray
    numbers: np.ndarray

    def take(self, begin: int, end: int) -> "Turn":
        """Selects the rows from `begin` up to `end`."""
        rows = slice(begin, end)
        scored = self.scored[(self.scored >= begin) & (self.scored < end)] - begin
        learnt = slice(self.learn[:begin].sum(), self.learn[:end].sum())
        return Turn(self.rows.take(rows), self.learn[rows], scored, self.numbers[learnt])


class LabelQueue(NamedTuple):
    """The waiting rows, oldest first. Rows come a batch at a time, or singly and cheaply.

    Attributes:
        width: The number of features.
        stacked: The older rows, from the index `start` on; and `numbers` their numbers.
        singles: The rows that have come singly since.
    """

    width: int
    stacked: Batch | None = None
    numbers: np.ndarray = np.zeros(0, np.int64)
    start: int = 0
    singles: tuple[WaitingRow, ...] = ()

    @property
    def size(self) -> int:
        """The number of rows that wait."""
        return len(self.numbers) - self.start + len(self.singles)

    def count_due(self, arrived: int) -> int:
        """Counts the waiting rows whose number is below `arrived`."""
        count = bisect.bisect_left(self.singles, arrived, key=operator.attrgetter("number"))
        if self.stacked is None:
            return count
        return count + max(int(self.numbers.searchsorted(arrived)) - self.start, 0)

    def count_each_due(self, arrived: np.ndarray) -> np.ndarray:
        """Applies `count_due` to each of the counts."""
        return self.stack().numbers.searchsorted(arrived)

    def peek(self, first: int, last: int) -> list[WaitingRow]:
        """Returns the rows from the `first`-oldest up to the `last`, one by one."""
        older = len(self.numbers) - self.start
        rows = []
        if self.stacked is not None:
            indices = range(self.start + first, self.start + min(last, older))
            rows = [take_row(self.stacked, index) for index in indices]
        return [*rows, *self.singles[max(first - older, 0) : max(last - older, 0)]]

    def drop(self, count: int) -> "LabelQueue":
        """Removes the `count` oldest rows."""
        older = len(self.numbers) - self.start
        if count < older:
            return self._replace(start=self.start + count)
        return LabelQueue(self.width, singles=self.singles[count - older :])

    def push(self, row: WaitingRow) -> "LabelQueue":
        """Adds one row."""
        queue = self._replace(singles=(*self.singles, row))
        if len(queue.singles) == _MAX_SINGLE_ROWS:
            return queue.stack()
        return queue

    def stack(self) -> "LabelQueue":
        """Returns the same queue with all its rows in `stacked`."""
        parts = []
        if self.stacked is not None:
            parts.append(self.stacked.take(slice(self.start, None)) if self.start else self.stacked)
        if self.singles:
            parts.append(stack_rows(self.singles, self.width))
        numbers = np.append(self.numbers[self.start :], [row.number for row in self.singles])
        return LabelQueue(self.width, _join(parts), numbers.astype(np.int64))

    def interleave(
        self, batch: Batch, first: int, outstanding: np.ndarray
    ) -> tuple["LabelQueue", Turn]:
        """Adds a batch, and orders its rows with the waiting ones as a learner meets them.

        Args:
            batch: The next rows, with no other columns than features, labels and weights.
            first: The number of its first row.
            outstanding: `(n + 1,)`: how many earlier labels have not arrived as each row is scored,
                and after the last.
        """
        if not self.size and not outstanding.any():
            every = np.arange(batch.size)
            return self, Turn(batch, np.ones(batch.size, bool), every, first + every)
        queue = self.stack()
        ends = first + np.arange(batch.size + 1)
        numbers = np.append(queue.numbers, ends[:-1])
        # Rows that were predicted under an id have a number, but do not wait here.
        delays = numbers.searchsorted(ends) - numbers.searchsorted(ends - outstanding)
        waiting = queue.stacked
        if waiting is not None:
            waiting, batch = _align_weights([waiting, batch])
        waiting, rows, learn = late_labels.interleave(waiting, batch, delays)
        after = LabelQueue(self.width, waiting, numbers[len(numbers) - delays[-1] :])
        return after, Turn(rows, learn, np.flatnonzero(~learn), numbers[: learn.sum()])

    def to_arrays(self) -> serialise.Arrays:
        """Gives the waiting rows as named arrays."""
        queue = self.stack()
        if queue.stacked is None:
            return {}
        return serialise.to_arrays(queue.stacked.columns() | {"numbers": queue.numbers})

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "LabelQueue") -> "LabelQueue":
        """Inverts `to_arrays`."""
        if not arrays:
            return LabelQueue(like.width)
        rows = Batch(
            chunks.from_arrays("features", arrays), arrays["labels"], arrays.get("weights")
        )
        return LabelQueue(like.width, rows, arrays["numbers"])


def take_row(batch: Batch, index: int) -> WaitingRow:
    """Takes one row out of a batch."""
    weight = 1.0 if batch.weights is None else batch.weights[index]
    return WaitingRow(chunks.row_of(batch.features, index), batch.labels[index], weight)


def stack_rows(rows: Sequence[WaitingRow], width: int) -> Batch:
    """Makes a batch of at least one row."""
    return Batch(
        chunks.stack_rows([row.features for row in rows], width),
        np.array([row.label for row in rows]),
        np.array([row.weight for row in rows], float),
    )


def _join(parts: list[Batch]) -> Batch | None:
    if parts:
        return batches.concatenate(_align_weights(parts))
    return None


def _align_weights(parts: list[Batch]) -> list[Batch]:
    """Gives every part weights if any has them."""
    if all(part.weights is None for part in parts):
        return parts
    return [part._replace(weights=part.weights_or_ones) for part in parts]
