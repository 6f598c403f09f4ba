"""Scaling that never looks ahead, and that does not depend on where chunks end."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret import chunks, errors

SCALES = ("none", "maxabs", "standard")
# Narrow data stays in float64 for exact least squares. Wide data is mostly memory traffic.
_WIDEST_FLOAT64 = 256


@dataclasses.dataclass
class Scaler:
    """Scales each sample by the statistics of those so far, itself included.

    A missing value, NaN, stays out of the statistics and comes out as 0.

    Attributes:
        scale: "maxabs" divides by the largest magnitude, and "standard" takes z-scores.
        width: The number of features, without the intercept.
        intercept: Whether to append a constant 1.
        statistics: One row for "maxabs". For "standard" four: each feature's first value, and
            the count, sum and sum of squares of the differences from it.
        missing: The number of missing values so far.
    """

    scale: str
    width: int
    intercept: bool
    statistics: Any = None
    missing: int = 0

    def __post_init__(self) -> None:
        rows = {"none": 0, "maxabs": 1, "standard": 4}[self.scale]
        if self.statistics is None:
            self.statistics = np.zeros((rows, self.width))

    def update(self, features: chunks.Rows) -> chunks.Rows:
        """Takes the next rows into the statistics, and scales them."""
        return self._scaled(features, learn=True)

    def apply(self, features: chunks.Rows) -> chunks.Rows:
        """Scales rows by the statistics as they stand."""
        return self._scaled(features, learn=False)

    def _scaled(self, features: chunks.Rows, learn: bool) -> chunks.Rows:
        is_sparse = sparse.issparse(features)
        values = features.data if is_sparse else features
        absent = np.isnan(values) if np.isnan(values.max(initial=0)) else None
        if absent is not None:
            values = np.where(absent, 0, values)
            self.missing += learn * int(absent.sum())
        dtype = np.float64 if self.width <= _WIDEST_FLOAT64 else np.float32
        if is_sparse:
            return self._scaled_sparse(features, values, dtype, learn)
        result = chunks.aligned_empty((len(values), self.width + self.intercept), dtype)
        result[:, self.width :] = 1
        with np.errstate(over="ignore"):
            if self.scale == "maxabs":
                self._maxabs(values, result[:, : self.width], learn)
            elif self.scale == "standard":
                result[:, : self.width] = self._standard(values, absent, learn)
            else:
                result[:, : self.width] = values
        return result

    def _maxabs(self, values: np.ndarray, out: np.ndarray, learn: bool) -> None:
        largest = self.statistics[0]
        divisor = np.where(largest > 0, largest, 1)
        narrow = divisor.astype(out.dtype)
        np.divide(values, (narrow if (narrow == divisor).all() else divisor), out=out)
        if not learn:
            return
        # After the first chunks, few columns set a new record.
        peaks = np.maximum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0))
        rising = np.flatnonzero(peaks > largest)
        running = np.maximum(np.maximum.accumulate(np.abs(values[:, rising])), largest[rising])
        out[:, rising] = values[:, rising] / np.where(running > 0, running, 1)
        largest[rising] = peaks[rising]

    def _standard(self, values: np.ndarray, absent: np.ndarray | None, learn: bool) -> np.ndarray:
        present = np.ones(values.shape, bool) if absent is None else ~absent
        origin, *totals = self.statistics
        if learn:
            firsts = values[present.argmax(axis=0), np.arange(self.width)]
            np.copyto(origin, firsts, where=totals[0] == 0)
        shifted = np.where(present, values - origin, 0)
        if learn:
            terms = (present, shifted, np.square(shifted))
            totals = [np.cumsum(np.vstack(x), axis=0)[1:] for x in zip(totals, terms, strict=True)]
            self.statistics[1:] = [total[-1] for total in totals]
        mean, mean_square = (total / np.maximum(totals[0], 1) for total in totals[1:])
        deviation = np.sqrt(np.maximum(mean_square - mean * mean, 0))
        return np.where(present, shifted - mean, 0) / np.where(deviation > 0, deviation, np.inf)

    def _scaled_sparse(self, features: Any, values: np.ndarray, dtype: type, learn: bool) -> Any:
        if self.scale == "standard":
            raise errors.InputError(
                "Standard scaling would make these wide, sparse rows dense. Use maxabs or none."
            )
        indices, indptr = features.indices, features.indptr
        if self.scale == "maxabs":
            divisor = self.statistics[0][indices]
            if learn:
                self._raise_sparse_maxima(indices, np.abs(values), divisor)
            values = values / np.where(divisor > 0, divisor, 1)
        if self.intercept:
            values = np.insert(values, indptr[1:], 1)
            indices = np.insert(indices, indptr[1:], self.width)
            indptr = indptr + np.arange(len(indptr), dtype=indptr.dtype)
        shape = (features.shape[0], self.width + self.intercept)
        return sparse.csr_array((values.astype(dtype, copy=False), indices, indptr), shape=shape)

    def _raise_sparse_maxima(self, indices: Any, sizes: np.ndarray, divisor: np.ndarray) -> None:
        rising = np.zeros(self.width, bool)
        rising[indices[sizes > divisor]] = True
        entries = np.flatnonzero(rising[indices])
        entries = entries[np.argsort(indices[entries], kind="stable")]
        # Complex numbers compare by their real part first, so the maximum restarts at each column.
        keyed = indices[entries] + 1j * np.maximum(sizes[entries], divisor[entries])
        divisor[entries] = np.maximum.accumulate(keyed).imag
        np.maximum.at(self.statistics[0], indices[entries], divisor[entries])
