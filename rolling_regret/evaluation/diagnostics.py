"""Data diagnostics: finds columns and labels whose size spoils a result.

It keeps a small uniform sample of the raw rows: those whose positions have the least hashes. That
sample does not depend on where chunks end, and does not fall into step with a periodic stream.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.features import robust, scaling, schema

SAMPLE_ROWS = 256
_FEWEST_VALUES = 8
_SILENT_RANGE = 0.01
_LEAP = 10  # Standard deviations.
_MOST_NAMED = 5
_HEADROOM = 1e3  # For sums of squares, and for predictions that overshoot.


class DiagnosticsState(NamedTuple):
    """Each part is None until it has something to hold.

    Attributes:
        hashes: Of the sampled rows' positions, in the order of `features` and `labels`.
        largest_label: The largest magnitude of any label.
        leaps: `(width,)`: each feature's largest standard score, under standard scaling.
    """

    hashes: np.ndarray | None = None
    features: chunks.Rows | None = None
    labels: np.ndarray | None = None
    largest_label: np.ndarray | None = None
    leaps: np.ndarray | None = None


def update(
    state: DiagnosticsState, raw: chunks.Chunk, scaled: chunks.Rows, scale: str, first: int
) -> DiagnosticsState:
    """The state after the samples from `first` on, which the named scale has made `scaled`."""
    features, labels = raw[:2]
    largest = _running_max(state.largest_label, np.abs(labels.reshape(-1, 1).astype(np.float64)))
    state = state._replace(largest_label=largest)
    if scale == "standard":
        state = state._replace(leaps=_running_max(state.leaps, np.abs(scaled)))
    hashes = _hashed(first + np.arange(len(labels)))
    chosen = np.argsort(hashes)[:SAMPLE_ROWS]
    if state.hashes is not None and len(state.hashes) == SAMPLE_ROWS:
        chosen = chosen[hashes[chosen] < state.hashes[-1]]
    parts = [hashes[chosen], features[chosen], labels[chosen]]
    if state.hashes is not None:
        old = (state.hashes, state.features, state.labels)
        parts = [chunks.concatenate(pair) for pair in zip(old, parts, strict=True)]
    kept = np.argsort(parts[0])[:SAMPLE_ROWS]
    return state._replace(hashes=parts[0][kept], features=parts[1][kept], labels=parts[2][kept])


def column_warnings(
    state: DiagnosticsState, scaler: scaling.Scaler, columns: schema.Schema
) -> list[str]:
    """Sentences that name the features which the scale silences, or lets leap."""
    if state.features is None or scaler.scale not in ("maxabs", "standard"):
        return []
    lines = []
    raw = robust.trimmed_ranges(state.features)
    widths = (raw.high - raw.low) / _divisors(scaler, raw.columns)
    silent = (raw.counts >= _FEWEST_VALUES) & (widths > 0) & (widths < _SILENT_RANGE)
    if silent.any():
        lines.append(
            f"Scaling by {scaler.scale} all but silences {_named(raw.columns[silent], columns)}: "
            f"the usual values span at most {widths[silent].max():.2g} once scaled, because of a "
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
        size, fault, cure = f"are only about {_usual_label(state):.2g}", "underflow", ""
    else:
        return None
    return (
        f"The labels {size} in size, so losses can {fault} in {dtype}, and these results cannot "
        f"be trusted. Give the labels in a unit that makes them nearer to 1{cure}: data.scale "
        "changes only the features."
    )


def _usual_label(state: DiagnosticsState) -> float:
    """The median magnitude of the labels that are not 0."""
    if state.labels is None or state.largest_label is None:
        return 0.0
    sizes = np.abs(state.labels[state.labels != 0])
    return float(np.median(sizes)) if len(sizes) else state.largest_label.item()


def _divisors(scaler: scaling.Scaler, features: np.ndarray) -> np.ndarray:
    """What the scaler now divides these features by: infinity for one that it sets to 0."""
    statistics = scaler.statistics[:, features]
    divisors = statistics[0] if scaler.scale == "maxabs" else scaling.moments(*statistics[1:])[1]
    return np.where(divisors > 0, divisors, np.inf)


def _running_max(before: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    return np.maximum(0 if before is None else before, values.max(axis=0, initial=0))


def _hashed(positions: np.ndarray) -> np.ndarray:
    """Distinct numbers that look random. Integers wrap."""
    mixed = positions.astype(np.uint64) + 1
    for _ in range(2):
        mixed = mixed * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> 32
    return mixed


def _named(features: np.ndarray, columns: schema.Schema) -> str:
    """The columns that these features come from."""
    ends = columns.width + np.cumsum([size for _, size in columns.blocks])

    def name(feature: int) -> str:
        if feature >= columns.width:
            return columns.blocks[int(np.searchsorted(ends, feature, side="right"))][0]
        return repr(columns.names[feature]) if columns.names else f"feature {feature} (from 0)"

    return errors.listing(dict.fromkeys(map(name, features.tolist())), _MOST_NAMED)
