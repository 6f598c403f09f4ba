"""`Batch`: consecutive rows of a stream, with each column read by name."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks


class Batch(NamedTuple):
    """Consecutive rows. Each column has the rows on its first axis, or is None where absent.

    The row checksum runs over the columns in this order, so a new column goes last.

    Attributes:
        features: `(n, width)`, dense or sparse. Before scaling, a missing value is NaN.
        labels: `(n,)` numbers or class indices, or `(n, outputs)` numbers. A label that is not
            known yet is NaN.
        weights: The sample weights.
        time: Unix seconds, or plain steps if the schema has no dates.
        logged: `(n, columns)`: the predictions that deployed models logged.
        utc_offset: The seconds by which the local clock is ahead of `time`.
        label_time: When each label became known.
        series: A number that identifies each row's series.
        skipped: How many rows without a label came just before each row, in its series.
    """

    features: chunks.Rows
    labels: np.ndarray
    weights: np.ndarray | None = None
    time: np.ndarray | None = None
    logged: np.ndarray | None = None
    utc_offset: np.ndarray | None = None
    label_time: np.ndarray | None = None
    series: np.ndarray | None = None
    skipped: np.ndarray | None = None

    @staticmethod
    def from_chunk(chunk: chunks.Chunk) -> "Batch":
        """Names the parts of `(features, labels)` or `(features, labels, weights)`."""
        return Batch(*chunks.parts(chunk))

    @property
    def chunk(self) -> chunks.Chunk:
        """The features, labels and any weights, as the scan and the public functions take them."""
        return chunks.of(self.features, self.labels, self.weights)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.labels)

    @property
    def weights_or_ones(self) -> np.ndarray:
        """Each row's weight, which is 1 if the batch has none."""
        if self.weights is None:
            return np.ones(self.size)
        return self.weights

    @property
    def series_or_zeros(self) -> np.ndarray:
        """Each row's series, which is 0 if the batch has only one."""
        if self.series is None:
            return np.zeros(self.size)
        return self.series

    def columns(self) -> dict[str, chunks.Rows]:
        """Returns the columns that are present, by name and in order."""
        return {name: column for name, column in self._asdict().items() if column is not None}

    def take(self, rows: slice | np.ndarray) -> "Batch":
        """Selects rows by a slice, by their indices or by a mask."""
        return jax.tree.map(lambda column: column[rows], self)


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Joins consecutive batches that have the same columns."""
    return jax.tree.map(lambda *columns: chunks.concatenate(columns), *batches)


def skip_rows(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    """Yields the batches without the first `count` rows."""
    for batch in batches:
        if count == 0:
            yield batch
        elif count < batch.size:
            yield batch.take(slice(count, None))
        count = max(count - batch.size, 0)


def limit_rows(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    """Yields the first `count` rows, and reads no batch beyond them."""
    if count <= 0:
        return
    for batch in batches:
        if batch.size > count:
            batch = batch.take(slice(count))
        yield batch
        count -= batch.size
        if count == 0:
            return
