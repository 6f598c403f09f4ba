"""Scaling that never looks ahead, and that does not depend on where chunks end."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import chunks
from rolling_regret.streams.features import scales

# Narrow data stays in float64 for exact least squares. Wide data is mostly memory traffic.
_WIDEST_FLOAT64 = 256


class Scale(NamedTuple):
    """A way to scale. Its functions return new statistics, and never write to the old ones.

    Attributes:
        statistics: How many numbers it keeps for each feature. They start at 0.
        dense: `(statistics, values, absent, learn, out) -> statistics`, which fills `out`.
        sparse: `(statistics, values, indices, learn) -> (statistics, values)`, on stored entries.
    """

    statistics: int
    dense: Callable[[np.ndarray, np.ndarray, np.ndarray | None, bool, np.ndarray], np.ndarray]
    sparse: Callable[[np.ndarray, np.ndarray, np.ndarray, bool], tuple[np.ndarray, np.ndarray]]


SCALES = {
    "none": Scale(0, scales.unscaled_dense, scales.unscaled_sparse),
    "maxabs": Scale(1, scales.maxabs_dense, scales.maxabs_sparse),
    "standard": Scale(4, scales.standard_dense, scales.standard_sparse),
}


@dataclasses.dataclass(frozen=True)
class Scaler:
    """Scales each sample by the statistics of those so far, itself included.

    A missing value, NaN, stays out of the statistics and comes out as 0.

    Attributes:
        scale: A name in `SCALES`.
        width: The number of features, without the intercept.
        intercept: Whether to append a constant 1.
        statistics: Shape `(SCALES[scale].statistics, width)`. By default, those of no samples.
        missing: The number of missing values so far.
    """

    scale: str
    width: int
    intercept: bool
    statistics: np.ndarray = None  # type: ignore[assignment]
    missing: int = 0

    def __post_init__(self) -> None:
        if self.statistics is None:
            shape = (SCALES[self.scale].statistics, self.width)
            object.__setattr__(self, "statistics", np.zeros(shape))

    def update(self, features: chunks.Rows) -> tuple["Scaler", chunks.Rows]:
        """The scaler after these rows, and the scaled rows, `(n, width + intercept)`."""
        return self._scaled(features, learn=True)

    def apply(self, features: chunks.Rows) -> chunks.Rows:
        """The rows scaled by the statistics as they stand, `(n, width + intercept)`."""
        return self._scaled(features, learn=False)[1]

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
        else:
            rows = chunks.aligned_empty((len(values), self.width + self.intercept), dtype)
            rows[:, self.width :] = 1
            with np.errstate(over="ignore"):
                out = rows[:, : self.width]
                statistics = scale.dense(self.statistics, values, absent, learn, out)
        return dataclasses.replace(self, statistics=statistics, missing=missing), rows

    def _sparse_rows(self, pattern: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
        indices, indptr = pattern.indices, pattern.indptr
        if self.intercept:
            values = np.insert(values, indptr[1:], 1)
            indices = np.insert(indices, indptr[1:], self.width)
            indptr = indptr + np.arange(len(indptr), dtype=indptr.dtype)
        shape = (pattern.shape[0], self.width + self.intercept)
        return sparse.csr_array((values, indices, indptr), shape=shape)
