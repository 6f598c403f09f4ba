"""Scaling that never looks ahead, and that does not depend on where chunks end.

Each scale is written once, value by value. It learns through `running(ufunc, before, values)`, the
running maximum or sum of each value's feature up to and including that value. One row, dense rows
and sparse rows each have their own `running`, and share the rest.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.pipeline import peak, robust

# Narrow data stays in float64 for exact least squares. Wide data is mostly memory traffic.
_WIDEST_FLOAT64 = 256

Statistics: TypeAlias = Any  # A sequence of arrays, each of which broadcasts against the values.
Running: TypeAlias = Callable[[np.ufunc, np.ndarray, Any], np.ndarray]


class Scale(NamedTuple):
    """A way to scale. A missing value comes as 0, and is not `present`.

    Attributes:
        size: How many statistics it keeps for each feature. They start at 0.
        apply: `(statistics, values) -> scaled values`.
        learn: `(running, statistics, values, present) -> statistics` as of each value.
        refresh: For a scale that learns from whole blocks of raw rows instead:
            `(statistics, block, position)`, which writes to the statistics.
        keeps_zeros: Whether 0 stays 0, as sparse rows need.
    """

    size: int
    apply: Callable[[Statistics, np.ndarray], np.ndarray]
    learn: Callable[[Running, Statistics, np.ndarray, Any], Statistics] | None = None
    refresh: Callable[[np.ndarray, chunks.Rows, int], None] | None = None
    keeps_zeros: bool = True


def _learn_maxabs(
    running: Running, statistics: Statistics, values: np.ndarray, _: Any
) -> Statistics:
    return (running(np.maximum, statistics[0], np.abs(values)),)


def _maxabs(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    largest = statistics[0]
    return values / (largest + (largest == 0))


def _learn_standard(
    running: Running, statistics: Statistics, values: np.ndarray, present: Any
) -> Statistics:
    """Each feature's first value, and the count, sum and sum of squares of differences from it."""
    count = running(np.add, statistics[1], np.ones(values.shape) * present)
    origin = running(np.add, statistics[0], values * (count == 1))
    shifted = (values - origin) * present
    total = running(np.add, statistics[2], shifted)
    return origin, count, total, running(np.add, statistics[3], shifted * shifted)


def _standard(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    mean, deviation = moments(*statistics[1:])
    return (values - statistics[0] - mean) / np.where(deviation > 0, deviation, np.inf)


def moments(
    count: np.ndarray, total: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation, from the sums of the values and of their squares."""
    mean, mean_square = total / np.maximum(count, 1), squares / np.maximum(count, 1)
    return mean, np.sqrt(np.maximum(mean_square - mean * mean, 0))


SCALES = {
    "none": Scale(0, lambda statistics, values: values),
    "peak": Scale(1, peak.scaled, refresh=peak.refresh),
    "maxabs": Scale(1, _maxabs, _learn_maxabs),
    "standard": Scale(4, _standard, _learn_standard, keeps_zeros=False),
    "robust": Scale(4, robust.scaled, refresh=robust.refresh),
}


def scale_row(
    scale: Scale, statistics: Statistics, values: np.ndarray, present: Any
) -> tuple[Statistics, np.ndarray]:
    """One row's features' statistics once it is learnt, and its scaled values."""
    if scale.learn:
        statistics = scale.learn(operator.call, statistics, values, present)
    scaled = scale.apply(statistics, values)
    return statistics, scaled if present is True else scaled * present


@dataclasses.dataclass(frozen=True)
class Scaler:
    """Scales each sample by the statistics of those so far, and of none that is later.

    A missing value, NaN, stays out of the statistics and comes out as 0.

    Attributes:
        scale: A name in `SCALES`.
        width: The number of features, without the intercept.
        intercept: Whether to append a constant 1.
        statistics: Shape `(SCALES[scale].size, width)`. By default, those of no samples.
        missing: The number of missing values so far.
        position: The number of samples so far.
        block: The values of the unfinished block, if the scale learns from blocks.
    """

    scale: str
    width: int
    intercept: bool
    statistics: np.ndarray = None  # type: ignore[assignment]
    missing: int = 0
    position: int = 0
    block: chunks.Rows | None = None

    def __post_init__(self) -> None:
        if self.statistics is None:
            object.__setattr__(self, "statistics", np.zeros((SCALES[self.scale].size, self.width)))

    def update(self, features: chunks.Rows) -> tuple["Scaler", chunks.Rows]:
        """The scaler after these rows, and the scaled rows, `(n, width + intercept)`."""
        refresh = SCALES[self.scale].refresh
        if refresh and features.shape[0]:
            return self._by_blocks(features, refresh)
        return self._scaled(features, learn=True)

    def apply(self, features: chunks.Rows) -> chunks.Rows:
        """The rows scaled by the statistics as they stand, `(n, width + intercept)`."""
        return self._scaled(features, learn=False)[1]

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"statistics": self.statistics, "counts": np.array([self.missing, self.position])}
        return arrays | (
            {} if self.block is None else chunks.to_arrays("block", _sorted_columns(self.block))
        )

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], like: "Scaler") -> "Scaler":
        block = chunks.from_arrays("block", arrays) if len(arrays) > 2 else None
        missing, position = arrays["counts"].tolist()
        statistics = arrays["statistics"].copy()
        return Scaler(like.scale, like.width, like.intercept, statistics, missing, position, block)

    def _scaled(self, features: chunks.Rows, learn: bool) -> tuple["Scaler", chunks.Rows]:
        scale, is_sparse = SCALES[self.scale], sparse.issparse(features)
        scale = scale if learn and features.shape[0] else scale._replace(learn=None)
        values, missing, present = features.data if is_sparse else features, self.missing, True
        if np.isnan(values.max(initial=0)):
            present = ~np.isnan(values)
            values, missing = np.where(present, values, 0), missing + int(np.sum(~present))
        dtype = np.float64 if self.width <= _WIDEST_FLOAT64 else np.float32
        if is_sparse:
            statistics, values = _sparse(scale, self.statistics, values, features.indices)
            rows = self._sparse_rows(features, values.astype(dtype, copy=False))
        elif not (scale.size or self.intercept) and values.dtype == dtype:
            statistics, rows = self.statistics, values
        else:
            rows = chunks.aligned_empty((len(values), self.width + self.intercept), dtype)
            rows[:, self.width :] = 1
            with np.errstate(over="ignore"):
                statistics = _dense(scale, self.statistics, values, present, rows[:, : self.width])
        position = self.position + features.shape[0]
        after = dataclasses.replace(self, statistics=statistics, missing=missing, position=position)
        return after, rows

    def _by_blocks(
        self, features: chunks.Rows, refresh: Callable[[np.ndarray, chunks.Rows, int], None]
    ) -> tuple["Scaler", chunks.Rows]:
        scaler = dataclasses.replace(self, statistics=self.statistics.copy())
        block, parts = self.block, []
        while (begin := scaler.position - self.position) < features.shape[0]:
            due = robust.next_refresh(scaler.position)
            raw = features[begin : due - self.position]
            scaler, rows = scaler._scaled(raw, learn=True)
            parts.append(rows)
            block = raw.copy() if block is None else chunks.concatenate([block, raw])
            if scaler.position == due:
                refresh(scaler.statistics, block, due)
                block = block if due % robust.BLOCK else None
        return dataclasses.replace(scaler, block=block), chunks.concatenate(parts)

    def _sparse_rows(self, pattern: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
        indices, indptr = pattern.indices, pattern.indptr
        if self.intercept:
            values = np.insert(values, indptr[1:], 1)
            indices = np.insert(indices, indptr[1:], self.width)
            indptr = indptr + np.arange(len(indptr), dtype=indptr.dtype)
        shape = (pattern.shape[0], self.width + self.intercept)
        return sparse.csr_array((values, indices, indptr), shape=shape)


def _dense(
    scale: Scale, statistics: np.ndarray, values: np.ndarray, present: Any, out: np.ndarray
) -> np.ndarray:
    """Fills `out`, and gives the new statistics."""
    columns: Any = slice(None)
    if scale.apply is _maxabs:  # After the first chunks, few columns set a new record.
        narrow = statistics.astype(out.dtype)
        out[:] = _maxabs(narrow if (narrow == statistics).all() else statistics, values)
        peaks = np.maximum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0))
        if not (scale.learn and len(columns := np.flatnonzero(peaks > statistics[0]))):
            return statistics
    own, values = statistics[:, columns], values[:, columns]
    if scale.learn:
        own, statistics = scale.learn(_down_columns, own, values, present), statistics.copy()
        statistics[:, columns] = [running[-1] for running in own]
    out[:, columns] = scale.apply(own, values)
    if not scale.keeps_zeros:
        out *= present
    return statistics


def _down_columns(ufunc: np.ufunc, before: np.ndarray, values: np.ndarray) -> np.ndarray:
    return ufunc.accumulate(np.vstack([before, values]))[1:]


def _sparse(
    scale: Scale, statistics: np.ndarray, values: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The new statistics, which are copied only if they change, and the scaled entries."""
    if not scale.keeps_zeros:
        raise errors.InputError(
            "Standard scaling would make these wide, sparse rows dense. Leave data.scale unset."
        )
    own: Sequence[np.ndarray] = [row[indices] for row in statistics]
    if scale.learn:
        before = own
        own = scale.learn(functools.partial(_along_entries, indices), own, values, True)
        if len(risen := np.flatnonzero(own[0] > before[0])):
            statistics = statistics.copy()
            np.maximum.at(statistics[0], indices[risen], own[0][risen])
    return statistics, scale.apply(own, values)


def _along_entries(
    indices: np.ndarray, ufunc: np.ufunc, before: np.ndarray, values: np.ndarray
) -> np.ndarray:
    assert ufunc is np.maximum, "A sum would need every row's zeros too."
    entries = np.flatnonzero(np.isin(indices, indices[values > before], kind="table"))
    entries = entries[np.argsort(indices[entries], kind="stable")]
    # Complex numbers compare by their real part first, so the maximum restarts at each column.
    keyed = indices[entries] + 1j * np.maximum(values[entries], before[entries])
    result = before.copy()
    result[entries] = np.maximum.accumulate(keyed).imag
    return result


def _sorted_columns(block: chunks.Rows) -> chunks.Rows:
    """The same values in each column, which is all that a scale needs; but nobody's row."""
    if not sparse.issparse(block):
        return np.sort(block, axis=0)
    order = np.lexsort((block.data, block.indices))
    columns = block.indices[order]
    ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
    return sparse.csr_array((block.data[order], (ranks, columns)), block.shape)
