"""Finds columns and labels whose size spoils a result. It keeps no rows."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.data import schema
from rolling_regret.data.batch import Batch
from rolling_regret.pipeline.scale import Scaler, moments

_FRAGILE = ("maxabs", "standard")
_MAX_SPARSE_WIDTH = 256
_RESIDUE = 1e-11  # What rounding leaves of a zero, such as a sine's, is no usual value.
_MIN_VALUES = 8
_SILENT_RANGE = 0.01
_LEAP = 10  # Standard deviations.
_MAX_NAMED = 5
_HEADROOM = 1e3  # For sums of squares, and for predictions that overshoot.


@serialise.stored("nonzero", "exponents", "low", "high")
class ColumnSizes(NamedTuple):
    """For each column: how many values are not 0, the sum of their binary exponents, and the range.

    Whole numbers add up alike wherever batches end.
    """

    nonzero: np.ndarray | None = None
    exponents: np.ndarray | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    def add(self, values: np.ndarray) -> "ColumnSizes":
        """Returns the sizes after more rows."""
        present = np.abs(values) > 0
        _, exponents = np.frexp(values)
        return ColumnSizes(
            nonzero=_combine(np.add, self.nonzero, present.sum(axis=0)),
            exponents=_combine(np.add, self.exponents, exponents.sum(axis=0, where=present)),
            low=_combine(np.minimum, self.low, np.fmin.reduce(values, initial=np.inf)),
            high=_combine(np.maximum, self.high, np.fmax.reduce(values, initial=-np.inf)),
        )

    @property
    def typical(self) -> np.ndarray:
        """About the geometric mean of the magnitudes, which a few outliers hardly move; or 0."""
        if self.nonzero is None or self.exponents is None:
            return np.zeros(1)
        return np.exp2(self.exponents / np.maximum(self.nonzero, 1) - 1 / 2) * (self.nonzero > 0)


@serialise.stored("features", "labels", "largest_label", "leaps")
class DiagnosticsState(NamedTuple):
    """What has been seen of the data. Each array is None until it has something to hold.

    Attributes:
        features: The features' sizes, under a scale that one value can spoil.
        labels: The sizes of the labels that were learnt, and `largest_label` their largest.
        leaps: `(width,)`: each feature's largest standard score, under standard scaling.
    """

    features: ColumnSizes = ColumnSizes()
    labels: ColumnSizes = ColumnSizes()
    largest_label: np.ndarray | None = None
    leaps: np.ndarray | None = None


def update(
    state: DiagnosticsState, raw: chunks.Rows, learnt: Batch, scale: str
) -> DiagnosticsState:
    """Returns the state after a batch, whose features the named scale made of the `raw` ones."""
    labels = learnt.labels.reshape(-1, 1).astype(np.float64)
    largest = _combine(np.maximum, state.largest_label, np.abs(labels).max(axis=0, initial=0))
    state = state._replace(labels=state.labels.add(labels), largest_label=largest)
    if scale == "standard":
        leaps = np.abs(learnt.features).max(axis=0, initial=0)
        state = state._replace(leaps=_combine(np.maximum, state.leaps, leaps))
    if scale in _FRAGILE and not (sparse.issparse(raw) and raw.shape[1] > _MAX_SPARSE_WIDTH):
        values = chunks.dense(raw)
        state = state._replace(features=state.features.add(values * (abs(values) > _RESIDUE)))
    return state


def _combine(ufunc: np.ufunc, before: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    if before is None:
        return new.astype(np.float64)
    return ufunc(before, new)


def column_warnings(state: DiagnosticsState, scaler: Scaler, columns: schema.Schema) -> list[str]:
    """Names, in sentences, the features that the scale silences or lets leap."""
    sizes = state.features
    if sizes.nonzero is None or sizes.low is None or sizes.high is None:
        return []
    lines = []
    widths = np.minimum(4 * sizes.typical, sizes.high - sizes.low) / _divisors(scaler)
    silent = (sizes.nonzero >= _MIN_VALUES) & (widths > 0) & (widths < _SILENT_RANGE)
    if silent.any():
        lines.append(
            f"Scaling by {scaler.scale} all but silences "
            f"{_name_columns(np.flatnonzero(silent), columns)}: "
            f"the usual values span about {widths[silent].max():.2g} once scaled, because of a "
            "few far larger ones or a large offset. Set data.scale=robust."
        )
    if state.leaps is not None and state.leaps.max(initial=0) > _LEAP:
        leapt = np.flatnonzero(state.leaps > _LEAP)
        leapt = leapt[np.argsort(-state.leaps[leapt], kind="stable")]
        lines.append(
            f"A sudden move took {_name_columns(leapt, columns)} as far as "
            f"{state.leaps.max():,.0f} standard deviations from the mean, which can make a learner "
            "diverge. Set data.scale=robust."
        )
    return lines


def underflows(state: DiagnosticsState, dtype: np.dtype) -> bool:
    """Whether the square of a usual label's last digit is too small for this type."""
    limits = np.finfo(dtype)
    return 0 < state.labels.typical.item() < np.sqrt(limits.tiny) / limits.eps


def label_warning(state: DiagnosticsState, dtype: np.dtype) -> str | None:
    """Names the labels' size in a sentence, if their squares are out of the type's range."""
    largest = 0.0 if state.largest_label is None else state.largest_label.item()
    if largest > float(np.sqrt(np.finfo(dtype).max)) / _HEADROOM:
        size = f"reach {largest:.2g}"
        fault = "overflow"
        cure = ", or remove the outliers"
    elif underflows(state, dtype):
        size = f"are only about {state.labels.typical.item():.0e}"
        fault = "underflow"
        cure = ""
    else:
        return None
    return (
        f"The labels {size} in size, so losses can {fault} in {dtype}, and these results cannot "
        f"be trusted. Give the labels in a unit that makes them nearer to 1{cure}: data.scale "
        "changes only the features."
    )


def _divisors(scaler: Scaler) -> np.ndarray:
    """Gives what the scaler now divides each feature by: infinity for one that it sets to 0."""
    if scaler.scale == "maxabs":
        (divisors,) = scaler.statistics
    else:
        _, count, total, squares = scaler.statistics
        _, divisors = moments(count, total, squares)
    return np.where(divisors > 0, divisors, np.inf)


def _name_columns(features: np.ndarray, columns: schema.Schema) -> str:
    """Names the columns that these features come from."""
    ends = columns.width + np.cumsum([size for _, size in columns.blocks])

    def name(feature: int) -> str:
        if feature >= columns.width:
            title, _ = columns.blocks[int(np.searchsorted(ends, feature, side="right"))]
            return title
        if columns.names:
            return repr(columns.names[feature])
        return f"feature {feature} (from 0)"

    return errors.listing(dict.fromkeys(map(name, features.tolist())), _MAX_NAMED)
