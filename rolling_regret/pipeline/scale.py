"""Scaling that never looks ahead, and that does not depend on where batches end.

Each scale is written once, value by value. It learns through `running(ufunc, before, values)`, the
running maximum or sum of each value's feature up to and including that value. One row, dense rows
and sparse rows each have their own `running`, and share the rest.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.pipeline import peak, robust

# Narrow data stays in float64 for exact least squares. Wide data is mostly memory traffic.
_MAX_FLOAT64_WIDTH = 256
_MAX_SQUARED_NORM = 1e70  # Of a row whose values all fit in float32.
_ONE = np.ones(1)
# Before so many rows, it is no news that a value is out of range. The ranges are measured there.
_SETTLING_ROWS = 32

OUT_OF_RANGE = "feature values beyond twice their range so far, each clipped"

# A scale's statistics. Each broadcasts against the values.
Statistics: TypeAlias = Sequence[np.ndarray] | np.ndarray
Running: TypeAlias = Callable[[np.ufunc, np.ndarray, np.ndarray], np.ndarray]
Present: TypeAlias = bool | np.ndarray  # Which values are not missing.


class Scale(NamedTuple):
    """A way to scale. A missing value comes as 0, and is not `present`.

    Attributes:
        size: How many statistics it keeps for each feature. They start at 0.
        apply: `(statistics, values) -> scaled values`.
        learn: `(running, statistics, values, present) -> statistics` as of each value.
        refresh: For a scale that learns from whole blocks of raw rows instead:
            `(statistics, block, position)`, which writes to the statistics.
        find_clipped: For such a scale, `(statistics, values) -> which values it clips`.
        keeps_zeros: Whether 0 stays 0, as sparse rows need.
    """

    size: int
    apply: Callable[[Statistics, np.ndarray], np.ndarray]
    learn: Callable[[Running, Statistics, np.ndarray, Present], Statistics] | None = None
    refresh: Callable[[np.ndarray, chunks.Rows, int], None] | None = None
    find_clipped: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    keeps_zeros: bool = True


def _learn_maxabs(
    running: Running, statistics: Statistics, values: np.ndarray, present: Present
) -> Statistics:
    (largest,) = statistics
    return (running(np.maximum, largest, np.abs(values)),)


def _apply_maxabs(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    (largest,) = statistics
    return values / (largest + (largest == 0))


def _learn_standard(
    running: Running, statistics: Statistics, values: np.ndarray, present: Present
) -> Statistics:
    """Keeps each feature's first value, and the count, sum and squares of differences from it."""
    origin, count, total, squares = statistics
    count = running(np.add, count, np.ones(values.shape) * present)
    origin = running(np.add, origin, values * (count == 1))
    shifted = (values - origin) * present
    total = running(np.add, total, shifted)
    squares = running(np.add, squares, shifted * shifted)
    return origin, count, total, squares


def _apply_standard(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    origin, count, total, squares = statistics
    mean, deviation = moments(count, total, squares)
    return (values - origin - mean) / np.where(deviation > 0, deviation, np.inf)


def moments(
    count: np.ndarray, total: np.ndarray, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Computes the mean and the standard deviation from the sums of values and of their squares."""
    mean = total / np.maximum(count, 1)
    mean_square = squares / np.maximum(count, 1)
    return mean, np.sqrt(np.maximum(mean_square - mean * mean, 0))


SCALES = {
    "none": Scale(0, lambda statistics, values: values),
    "peak": Scale(1, peak.apply, refresh=peak.refresh, find_clipped=peak.find_clipped),
    "maxabs": Scale(1, _apply_maxabs, _learn_maxabs),
    "standard": Scale(4, _apply_standard, _learn_standard, keeps_zeros=False),
    "robust": Scale(4, robust.apply, refresh=robust.refresh, find_clipped=robust.find_clipped),
}


class ScaledRow(NamedTuple):
    """One row before and after scaling, with its columns' statistics once it is learnt."""

    raw: chunks.Row
    features: chunks.Row
    statistics: Statistics
    missing: int


@dataclasses.dataclass(slots=True)
class Scaler:
    """Scales each row by the statistics of those so far, and of none that is later.

    A missing value, NaN, stays out of the statistics and comes out as 0. No method changes a
    scaler. It is not frozen only because every event makes a new one, and that would be slow.

    Attributes:
        scale: A name in `SCALES`.
        width: The number of features, without the intercept.
        intercept: Whether to append a constant 1.
        statistics: Shape `(SCALES[scale].size, width)`. By default, those of no rows.
        missing: The number of missing values so far.
        position: The number of rows so far.
        block: The values of the unfinished block, if the scale learns from blocks.
        singles: The rows of that block that have come singly since.
        clipped: The number of values that were clipped, before the `singles`.
        is_fixed: Whether `preview` leaves a row's own values out of its statistics.
        lag_features: How many of the last features are past labels. The user did not give those
            values, so `clipped` leaves them out.
    """

    scale: str
    width: int
    intercept: bool
    statistics: np.ndarray = None  # type: ignore[assignment]
    missing: int = 0
    position: int = 0
    block: chunks.Rows | None = None
    singles: tuple[chunks.Row, ...] = ()
    clipped: int = 0
    is_fixed: bool = False
    lag_features: int = 0

    def __post_init__(self) -> None:
        if self.statistics is None:
            self.statistics = np.zeros((SCALES[self.scale].size, self.width))

    def update(self, features: chunks.Rows) -> tuple["Scaler", chunks.Rows]:
        """Returns the scaler after these rows, and the scaled rows, `(n, width + intercept)`."""
        if not features.shape[0]:
            return self._scale_rows(features, None)
        if SCALES[self.scale].refresh:
            return self._update_by_blocks(features)
        if sparse.issparse(features):
            return self._scale_rows(features, functools.partial(_along_entries, features.indices))
        return self._scale_rows(features, _down_columns)

    def preview(self, features: chunks.Rows) -> chunks.Rows:
        """Scales each row as `update` would if that row were the next."""
        learns = features.shape[0] and not self.is_fixed
        _, rows = self._scale_rows(features, operator.call if learns else None)
        return rows

    def scale_row(self, raw: chunks.Row) -> ScaledRow | None:
        """Scales one row as the next, or returns None if its values are huge."""
        values = raw.values
        present: Present = True
        missing = 0
        if not np.vdot(values, values) < _MAX_SQUARED_NORM:
            present = values == values
            missing = len(values) - int(np.count_nonzero(present))
            values = np.where(present, values, 0)
            if not np.vdot(values, values) < _MAX_SQUARED_NORM:
                return None

        scale = SCALES[self.scale]
        columns = raw.columns
        statistics: Statistics = self.statistics if columns is None else self.statistics[:, columns]
        if scale.learn:
            statistics = scale.learn(operator.call, statistics, values, present)
        scaled = scale.apply(statistics, values)
        if missing:
            scaled = scaled * present
        if self.intercept:
            scaled = np.concatenate((scaled, _ONE))
            if columns is not None:
                columns = np.concatenate((columns, (self.width,)))
        return ScaledRow(raw, chunks.Row(columns, scaled), statistics, missing)

    def add_row(self, row: ScaledRow) -> "Scaler":
        """Returns the scaler after a row that `scale_row` has just scaled."""
        scale = SCALES[self.scale]
        statistics = self.statistics
        columns = row.raw.columns
        if scale.learn and columns is None:
            statistics = np.array(row.statistics)
        elif scale.learn and not np.array_equal(statistics[:, columns], row.statistics):
            statistics = statistics.copy()
            statistics[:, columns] = row.statistics
        after = Scaler(
            self.scale,
            self.width,
            self.intercept,
            statistics,
            self.missing + row.missing,
            self.position + 1,
            self.block,
            (*self.singles, row.raw) if scale.refresh else (),
            self.clipped,
            lag_features=self.lag_features,
        )
        if scale.refresh and robust.is_refresh(after.position):
            return after._with_own_statistics()._refresh_in_place()
        return after

    def find_discounted(self, scaled: chunks.Rows) -> np.ndarray:
        """Tells which scaled rows have a value so far out that they should hardly be learnt."""
        is_discounted = np.zeros(scaled.shape[0], bool)
        if self.scale != "peak":
            return is_discounted
        if not sparse.issparse(scaled):
            return np.asarray(peak.is_absurd(scaled).any(axis=1))
        entries = np.flatnonzero(peak.is_absurd(scaled.data))
        is_discounted[np.searchsorted(scaled.indptr, entries, side="right") - 1] = True
        return is_discounted

    def discount(self, scaled: chunks.Row, weight: float) -> float:
        """Returns the weight with which one scaled row is learnt."""
        if self.scale == "peak" and np.count_nonzero(peak.is_absurd(scaled.values)):
            return weight * peak.DISCOUNT
        return weight

    def count_clipped(self) -> int:
        """Counts the values so far that were out of range, but for those of the first few rows."""
        return self._merge_singles().clipped

    def count_out_of_range(self, features: chunks.Rows) -> int:
        """Counts the values that would now be clipped, but for lags, which the rows may lack."""
        find_clipped = SCALES[self.scale].find_clipped
        if find_clipped is None:
            return 0
        width = min(features.shape[1], self.width - self.lag_features)
        if sparse.issparse(features):
            is_clipped = find_clipped(self.statistics[:, features.indices], features.data)
            is_clipped &= features.indices < width
        else:
            is_clipped = find_clipped(self.statistics[:, :width], features[:, :width])
        return int(np.count_nonzero(is_clipped))

    def to_arrays(self) -> serialise.Arrays:
        """Gives the state as named arrays, which hold nobody's row."""
        arrays = {"statistics": self.statistics, "counts": np.array([self.missing, self.position])}
        merged = self._merge_singles()
        if merged.block is not None:
            arrays |= chunks.to_arrays("block", _sort_columns(merged.block))
        if merged.clipped:
            arrays["clipped"] = np.array(merged.clipped)
        if self.is_fixed:
            arrays["is_fixed"] = np.array(True)
        return arrays

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "Scaler") -> "Scaler":
        """Inverts `to_arrays`."""
        missing, position = arrays["counts"].tolist()
        return dataclasses.replace(
            like,
            statistics=arrays["statistics"].copy(),
            missing=missing,
            position=position,
            block=serialise.from_arrays(arrays, None, "block"),
            clipped=int(arrays.get("clipped", 0)),
            is_fixed="is_fixed" in arrays,
        )

    def _merge_singles(self) -> "Scaler":
        """Moves the single rows into the block. They are counted here, which spares each event."""
        if not self.singles:
            return self
        singles = chunks.stack_rows(self.singles, self.width)
        return dataclasses.replace(self._add_to_block(singles), singles=())

    def _add_to_block(self, raw: chunks.Rows) -> "Scaler":
        """Keeps the latest rows, which were all scaled by the present statistics."""
        block = raw.copy() if self.block is None else chunks.concatenate([self.block, raw])
        clipped = self.clipped
        if self.position > _SETTLING_ROWS:
            clipped += self.count_out_of_range(raw)
        return dataclasses.replace(self, block=block, clipped=clipped)

    def _with_own_statistics(self) -> "Scaler":
        """Returns a scaler that `_refresh_in_place` may change."""
        return dataclasses.replace(self._merge_singles(), statistics=self.statistics.copy())

    def _refresh_in_place(self) -> "Scaler":
        """Measures the block, which goes on filling if it is the first and not yet whole."""
        refresh = SCALES[self.scale].refresh
        assert refresh is not None
        refresh(self.statistics, self.block, self.position)
        if self.position % robust.BLOCK == 0:
            return dataclasses.replace(self, block=None)
        return self

    def _update_by_blocks(self, features: chunks.Rows) -> tuple["Scaler", chunks.Rows]:
        scaler = self._with_own_statistics()  # Wide statistics are copied only once.
        parts = []
        while scaler.position < self.position + features.shape[0]:
            due = robust.next_refresh(scaler.position)
            raw = features[scaler.position - self.position : due - self.position]
            scaler, rows = scaler._scale_rows(raw, None)
            parts.append(rows)
            scaler = scaler._add_to_block(raw)
            if scaler.position == due:
                scaler = scaler._refresh_in_place()
        return scaler, chunks.concatenate(parts)

    def _scale_rows(
        self, features: chunks.Rows, running: Running | None
    ) -> tuple["Scaler", chunks.Rows]:
        """Scales rows, learning from each through `running` first, if that is given."""
        scale = SCALES[self.scale]
        if scale.learn is None:
            running = None
        is_sparse = sparse.issparse(features)
        values = features.data if is_sparse else features
        present: Present = True
        missing = self.missing
        if np.isnan(values.max(initial=0)):
            present = ~np.isnan(values)
            values = np.where(present, values, 0)
            missing += int(np.sum(~present))

        dtype = np.float64 if self.width <= _MAX_FLOAT64_WIDTH else np.float32
        statistics = self.statistics
        if is_sparse:
            statistics, values = _scale_sparse(scale, running, statistics, values, features.indices)
            rows = self._as_sparse_rows(features, values.astype(dtype, copy=False))
        elif not (scale.size or self.intercept) and values.dtype == dtype:
            rows = values
        else:
            rows = chunks.aligned_empty((len(values), self.width + self.intercept), dtype)
            rows[:, self.width :] = 1
            with np.errstate(over="ignore"):
                out = rows[:, : self.width]
                statistics = _scale_dense(scale, running, statistics, values, present, out)
        position = self.position + features.shape[0]
        after = dataclasses.replace(self, statistics=statistics, missing=missing, position=position)
        return after, rows

    def _as_sparse_rows(self, pattern: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
        indices = pattern.indices
        indptr = pattern.indptr
        if self.intercept:
            values = np.insert(values, indptr[1:], 1)
            indices = np.insert(indices, indptr[1:], self.width)
            indptr = indptr + np.arange(len(indptr), dtype=indptr.dtype)
        shape = (pattern.shape[0], self.width + self.intercept)
        return sparse.csr_array((values, indices, indptr), shape=shape)


def _scale_dense(
    scale: Scale,
    running: Running | None,
    statistics: np.ndarray,
    values: np.ndarray,
    present: Present,
    out: np.ndarray,
) -> np.ndarray:
    """Fills `out` with the scaled values, and returns the statistics as of the last row."""
    columns: slice | np.ndarray = slice(None)
    if scale.apply is _apply_maxabs:  # After the first batches, few columns set a new record.
        narrow = statistics.astype(out.dtype)
        out[:] = _apply_maxabs(narrow if (narrow == statistics).all() else statistics, values)
        peaks = np.maximum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0))
        records = np.flatnonzero(peaks > statistics[0])
        if running is None or not len(records):
            return statistics
        columns = records
    own: Statistics = statistics[:, columns]
    values = values[:, columns]
    if running and scale.learn:
        own = scale.learn(running, own, values, present)
        statistics = statistics.copy()
        statistics[:, columns] = [of_each_row[-1] for of_each_row in own]
    out[:, columns] = scale.apply(own, values)
    if not scale.keeps_zeros:
        out *= present
    return statistics


def _scale_sparse(
    scale: Scale,
    running: Running | None,
    statistics: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the new statistics, which are copied only if they change, and the scaled entries."""
    if not scale.keeps_zeros:
        raise errors.InputError(
            "Standard scaling would make these wide, sparse rows dense. Leave data.scale unset."
        )
    own: Statistics = [statistic[indices] for statistic in statistics]
    if running and scale.learn:
        (before,) = own
        own = scale.learn(running, own, values, True)
        (after,) = own
        risen = np.flatnonzero(after > before)
        if len(risen):
            statistics = statistics.copy()
            np.maximum.at(statistics[0], indices[risen], after[risen])
    return statistics, scale.apply(own, values)


def _down_columns(ufunc: np.ufunc, before: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The `running` of dense rows."""
    return ufunc.accumulate(np.vstack([before, values]))[1:]


def _along_entries(
    indices: np.ndarray, ufunc: np.ufunc, before: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """The `running` of sparse rows, whose entries are in these columns."""
    assert ufunc is np.maximum, "A sum would need every row's zeros too."
    entries = np.flatnonzero(np.isin(indices, indices[values > before], kind="table"))
    entries = entries[np.argsort(indices[entries], kind="stable")]
    # Complex numbers compare by their real part first, so the maximum restarts at each column.
    keyed = indices[entries] + 1j * np.maximum(values[entries], before[entries])
    result = before.copy()
    result[entries] = np.maximum.accumulate(keyed).imag
    return result


def _sort_columns(block: chunks.Rows) -> chunks.Rows:
    """Sorts each column apart. That keeps all that a scale needs, and nobody's row."""
    if not sparse.issparse(block):
        return np.sort(block, axis=0)
    order = np.lexsort((block.data, block.indices))
    columns = block.indices[order]
    ranks = np.arange(len(columns)) - np.searchsorted(columns, columns)
    return sparse.csr_array((block.data[order], (ranks, columns)), block.shape)
