"""Scaling that never looks ahead, and that does not depend on where chunks end."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.streams.features import robust, scales

# Narrow data stays in float64 for exact least squares. Wide data is mostly memory traffic.
_WIDEST_FLOAT64 = 256


class Scale(NamedTuple):
    """A way to scale. Its functions return new statistics, and never write to the old ones.

    Attributes:
        statistics: How many numbers it keeps for each feature. They start at 0.
        dense: `(statistics, values, absent, learn, out) -> statistics`, which fills `out`.
        sparse: `(statistics, values, indices, learn) -> (statistics, values)`, on stored entries.
        refresh: For a scale that learns from whole blocks of raw rows, and not row by row:
            `(statistics, block, position)`, which alone writes to the statistics that it is given.
        one: `(statistics, values) -> (statistics, values)`: `dense` for one row with nothing
            missing, at a far lower fixed cost.
    """

    statistics: int
    dense: Callable[[np.ndarray, np.ndarray, np.ndarray | None, bool, np.ndarray], np.ndarray]
    sparse: Callable[[np.ndarray, np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray]]
    refresh: Callable[[np.ndarray, chunks.Rows, int], None] | None = None
    one: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None


SCALES = {
    "none": Scale(0, scales.unscaled_dense, scales.unscaled_sparse, one=scales.unscaled_one),
    "maxabs": Scale(1, scales.maxabs_dense, scales.maxabs_sparse, one=scales.maxabs_one),
    "standard": Scale(4, scales.standard_dense, scales.standard_sparse, one=scales.standard_one),
    "robust": Scale(2, robust.scale_dense, robust.scale_sparse, robust.refresh),
}


@dataclasses.dataclass(frozen=True)
class Scaler:
    """Scales each sample by the statistics of those so far, and of none that is later.

    A missing value, NaN, stays out of the statistics and comes out as 0.

    Attributes:
        scale: A name in `SCALES`.
        width: The number of features, without the intercept.
        intercept: Whether to append a constant 1.
        statistics: Shape `(SCALES[scale].statistics, width)`. By default, those of no samples.
        missing: The number of missing values so far.
        position: The number of samples so far.
        block: The raw rows of the unfinished block, if the scale learns from blocks.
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
            shape = (SCALES[self.scale].statistics, self.width)
            object.__setattr__(self, "statistics", np.zeros(shape))

    def update(self, features: chunks.Rows) -> tuple["Scaler", chunks.Rows]:
        """The scaler after these rows, and the scaled rows, `(n, width + intercept)`."""
        refresh = SCALES[self.scale].refresh
        if refresh and features.shape[0]:
            return self._by_blocks(features, refresh)
        return self._scaled(features, learn=True)

    def apply(self, features: chunks.Rows) -> chunks.Rows:
        """The rows scaled by the statistics as they stand, `(n, width + intercept)`."""
        return self._scaled(features, learn=False)[1]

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

    def _scaled(self, features: chunks.Rows, learn: bool) -> tuple["Scaler", chunks.Rows]:
        scale, is_sparse = SCALES[self.scale], sparse.issparse(features)
        values, missing = features.data if is_sparse else features, self.missing
        absent = np.isnan(values) if np.isnan(values.max(initial=0)) else None
        if absent is not None:
            values, missing = np.where(absent, 0, values), missing + int(absent.sum())
        dtype = np.float64 if self.width <= _WIDEST_FLOAT64 else np.float32
        if is_sparse:
            statistics, values = scale.sparse(self.statistics, values, features.indices, learn)
            rows = self._sparse_rows(features, values.astype(dtype, copy=False))
        elif not (scale.statistics or self.intercept) and values.dtype == dtype:
            statistics, rows = self.statistics, values
        else:
            rows = chunks.aligned_empty((len(values), self.width + self.intercept), dtype)
            rows[:, self.width :] = 1
            with np.errstate(over="ignore"):
                out = rows[:, : self.width]
                statistics = scale.dense(self.statistics, values, absent, learn, out)
        position = self.position + features.shape[0]
        after = dataclasses.replace(self, statistics=statistics, missing=missing, position=position)
        return after, rows

    def _sparse_rows(self, pattern: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
        indices, indptr = pattern.indices, pattern.indptr
        if self.intercept:
            values = np.insert(values, indptr[1:], 1)
            indices = np.insert(indices, indptr[1:], self.width)
            indptr = indptr + np.arange(len(indptr), dtype=indptr.dtype)
        shape = (pattern.shape[0], self.width + self.intercept)
        return sparse.csr_array((values, indices, indptr), shape=shape)
