"""Data diagnostics: finds columns and labels whose size spoils a result. It keeps no rows."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import schema
from rolling_regret.pipeline import scale as scaling

_FRAGILE = ("maxabs", "standard")
_WIDEST_SPARSE = 256
_RESIDUE = 1e-11  # What rounding leaves of a zero, such as a sine's, is no usual value.
_FEWEST_VALUES = 8
_SILENT_RANGE = 0.01
_LEAP = 10  # Standard deviations.
_MOST_NAMED = 5
_HEADROOM = 1e3  # For sums of squares, and for predictions that overshoot.


class DiagnosticsState(NamedTuple):
    """Each part is None until it has something to hold.

    Attributes:
        features: Their `_sizes`, under a scale that one value can spoil; and `labels` theirs.
        largest_label: The largest magnitude of any label.
        leaps: `(width,)`: each feature's largest standard score, under standard scaling.
    """

    features: np.ndarray | None = None
    labels: np.ndarray | None = None
    largest_label: np.ndarray | None = None
    leaps: np.ndarray | None = None


def update(
    state: DiagnosticsState, raw: chunks.Chunk, scaled: chunks.Rows, scale: str
) -> DiagnosticsState:
    """The state after more samples, which the named scale has made `scaled`."""
    labels = raw[1].reshape(-1, 1).astype(np.float64)
    state = state._replace(
        labels=_sizes(state.labels, labels),
        largest_label=_running_max(state.largest_label, np.abs(labels)),
    )
    if scale == "standard":
        state = state._replace(leaps=_running_max(state.leaps, np.abs(scaled)))
    if scale in _FRAGILE and not (sparse.issparse(raw[0]) and raw[0].shape[1] > _WIDEST_SPARSE):
        values = chunks.dense(raw[0])
        state = state._replace(features=_sizes(state.features, values * (abs(values) > _RESIDUE)))
    return state


def _sizes(before: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """Each column's count of values but 0, the sum of their binary exponents, and its range.

    Whole numbers add up alike wherever chunks end.
    """
    present = np.abs(values) > 0
    own = [present.sum(axis=0), np.frexp(values)[1].sum(axis=0, where=present)]
    own += [np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)]
    if before is None:
        return np.array(own, np.float64)
    return np.array(
        [*(before[:2] + own[:2]), np.minimum(before[2], own[2]), np.maximum(before[3], own[3])]
    )


def _usual(sizes: np.ndarray) -> np.ndarray:
    """About the geometric mean of the magnitudes, which a few wild ones hardly move."""
    return np.exp2(sizes[1] / np.maximum(sizes[0], 1) - 1 / 2)


def column_warnings(
    state: DiagnosticsState, scaler: scaling.Scaler, columns: schema.Schema
) -> list[str]:
    """Sentences that name the features which the scale silences, or lets leap."""
    if state.features is None:
        return []
    lines, (counts, _, low, high) = [], state.features
    widths = np.minimum(4 * _usual(state.features), high - low) / _divisors(scaler)
    silent = (counts >= _FEWEST_VALUES) & (widths > 0) & (widths < _SILENT_RANGE)
    if silent.any():
        lines.append(
            f"Scaling by {scaler.scale} all but silences "
            f"{_named(np.flatnonzero(silent), columns)}: "
            f"the usual values span about {widths[silent].max():.2g} once scaled, because of a "
            "few far larger ones or a large offset. Set data.scale=robust."
        )
    if state.leaps is not None and len(leapt := np.flatnonzero(state.leaps > _LEAP)):
        leapt = leapt[np.argsort(-state.leaps[leapt], kind="stable")]
        lines.append(
            f"A sudden move took {_named(leapt, columns)} as far as {state.leaps.max():,.0f} "
            "standard deviations from the mean, which can make a learner diverge. Set "
            "data.scale=robust."
        )
    return lines


def underflows(state: DiagnosticsState, dtype: np.dtype) -> bool:
    """Whether the square of a usual label's last digit is too small for this type."""
    limits = np.finfo(dtype)
    return 0 < _usual_label(state) < np.sqrt(limits.tiny) / limits.eps


def label_warning(state: DiagnosticsState, dtype: np.dtype) -> str | None:
    """A sentence that names the labels' size, if their squares are out of the type's range."""
    largest = 0.0 if state.largest_label is None else state.largest_label.item()
    if largest > float(np.sqrt(np.finfo(dtype).max)) / _HEADROOM:
        size, fault, cure = f"reach {largest:.2g}", "overflow", ", or remove the wild ones"
    elif underflows(state, dtype):
        size, fault, cure = f"are only about {_usual_label(state):.0e}", "underflow", ""
    else:
        return None
    return (
        f"The labels {size} in size, so losses can {fault} in {dtype}, and these results cannot "
        f"be trusted. Give the labels in a unit that makes them nearer to 1{cure}: data.scale "
        "changes only the features."
    )


def _usual_label(state: DiagnosticsState) -> float:
    """Of those that are not 0."""
    return _usual(state.labels).item() if state.labels is not None and state.labels[0] else 0.0


def _divisors(scaler: scaling.Scaler) -> np.ndarray:
    """What the scaler now divides each feature by: infinity for one that it sets to 0."""
    statistics = scaler.statistics
    divisors = statistics[0] if scaler.scale == "maxabs" else scaling.moments(*statistics[1:])[1]
    return np.where(divisors > 0, divisors, np.inf)


def _running_max(before: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    return np.maximum(0 if before is None else before, values.max(axis=0, initial=0))


def _named(features: np.ndarray, columns: schema.Schema) -> str:
    """The columns that these features come from."""
    ends = columns.width + np.cumsum([size for _, size in columns.blocks])

    def name(feature: int) -> str:
        if feature >= columns.width:
            return columns.blocks[int(np.searchsorted(ends, feature, side="right"))][0]
        return repr(columns.names[feature]) if columns.names else f"feature {feature} (from 0)"

    return errors.listing(dict.fromkeys(map(name, features.tolist())), _MOST_NAMED)
