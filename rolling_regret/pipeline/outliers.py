"""Clips outlying labels and weights for learning, by the earlier values of their series alone.

A value is an outlier if it is many times as large as any before it. It is then learnt as the
nearest value so far. But what recurs is no accident, so each outlier extends the reach of the
values that are accepted. A peak of up to a thousand times is learnt the second time that it comes.

The first few values have nothing to be judged by, and are accepted. If one of them then turns out
to be an outlier, whatever learnt from it starts again.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.data.batch import Batch

LABEL_FACTOR = 10
WEIGHT_FACTOR = 100
OPENING = 10  # The number of first values that are judged only together.
_REACH_GROWTH = 100
WEIGHTS = -1  # As a column's index.


class Range(NamedTuple):
    """The values of one column in one series so far.

    Attributes:
        low: The least that was accepted, and `high` the greatest.
        reach: The size that earlier outliers have shown to be possible.
        opened: How many values there have been, up to `OPENING`.
        runner_up: The second largest size among those.
        opened_badly: Whether the largest of them turned out to be an outlier.
    """

    low: float = math.inf
    high: float = -math.inf
    reach: float = 0.0
    opened: float = 0
    runner_up: float = 0.0
    opened_badly: float = False


def clip_value(seen: Range, value: float, factor: float) -> tuple[Range, float]:
    """Returns the range after a value, and what the value is learnt as."""
    if seen.opened < OPENING:
        return _add_opening_value(seen, value, factor), value
    if seen.low <= value <= seen.high:
        return seen, value
    size = max(seen.high, -seen.low, seen.reach)
    if 0 < factor * size < abs(value):
        reach = min(abs(value), _REACH_GROWTH * size)
        return seen._replace(reach=reach), min(max(value, seen.low), seen.high)
    return seen._replace(low=min(seen.low, value), high=max(seen.high, value)), value


def _add_opening_value(seen: Range, value: float, factor: float) -> Range:
    largest = max(seen.high, -seen.low, 0)
    runner_up = max(seen.runner_up, min(largest, abs(value)))
    low = min(seen.low, value)
    high = max(seen.high, value)
    if seen.opened + 1 == OPENING and 0 < factor * runner_up < max(high, -low):
        reach = min(max(high, -low), _REACH_GROWTH * runner_up)
        return Range(max(low, -runner_up), min(high, runner_up), reach, OPENING, runner_up, True)
    return Range(low, high, 0.0, seen.opened + 1, runner_up)


def clip_column(seen: Range, values: np.ndarray, factor: float) -> tuple[Range, np.ndarray]:
    """Applies `clip_value` to each of the values in turn."""
    values = values.copy()
    opening = min(int(OPENING - seen.opened), len(values))
    for value in values[:opening].tolist():
        seen = _add_opening_value(seen, value, factor)
    rest = values[opening:]
    outside = (rest < np.float64(seen.low)) | (rest > np.float64(seen.high))
    for row in np.flatnonzero(outside).tolist():
        seen, rest[row] = clip_value(seen, float(rest[row]), factor)
    return seen, values


class ClipState(NamedTuple):
    """What the clipping has seen.

    Attributes:
        ranges: By a column's index and a series. The weights have one range for all series.
        clipped: The number of outlying labels and weights so far.
        restart_at: The number of the row that showed the learners to have learnt an outlier, or -1.
    """

    ranges: Mapping[tuple[int, float], Range] = {}
    clipped: int = 0
    restart_at: int = -1

    def opened_badly(self, series: float) -> bool:
        """Whether one of a series' first labels turned out to be an outlier."""
        return bool(self.ranges.get((0, series), _NO_RANGE).opened_badly)

    def to_arrays(self) -> serialise.Arrays:
        """Gives the ranges as named columns."""
        arrays = {
            "clipped": np.array(self.clipped),
            "restart_at": np.array(self.restart_at),
            "column": np.array([column for column, _ in self.ranges], np.int64),
            "series": np.array([series for _, series in self.ranges], np.float64),
        }
        table = np.array(list(self.ranges.values()), np.float64).reshape(-1, len(_STORED_FIELDS))
        return arrays | dict(zip(_STORED_FIELDS, table.T, strict=True))

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "ClipState") -> "ClipState":
        """Inverts `to_arrays`."""
        if not arrays:
            return like
        keys = zip(arrays["column"].tolist(), arrays["series"].tolist(), strict=True)
        ranges = map(Range, *(arrays[name].tolist() for name in _STORED_FIELDS))
        by_key = dict(zip(keys, ranges, strict=True))
        return ClipState(by_key, int(arrays["clipped"]), int(arrays["restart_at"]))


_NO_RANGE = Range()
_STORED_FIELDS = ("low", "high", "reach", "opened", "runner_up", "opened_badly")


class ClippedBatch(NamedTuple):
    """The state after a batch, the batch as it is learnt, and which rows an outlier has touched."""

    state: ClipState
    batch: Batch
    outliers: np.ndarray


@dataclasses.dataclass(frozen=True)
class Clipper:
    """Clips labels and weights. Rows of weight 0 are passed over.

    Attributes:
        clips_labels: Whether labels are clipped, and `clips_weights` whether weights are.
        limits_series: Whether the target's transform limits what one series can teach, so that a
            series that opens badly need not restart the learners.
    """

    clips_labels: bool
    clips_weights: bool
    limits_series: bool

    def clip(self, state: ClipState, batch: Batch, first: int) -> ClippedBatch:
        """Clips a batch whose first row has this number."""
        outliers = np.zeros(batch.size, bool)
        counted = np.flatnonzero(batch.weights_or_ones)
        columns = []
        if self.clips_labels:
            batch = batch._replace(labels=batch.labels.copy())
            for series, rows in _split_by_series(batch, counted):
                for index, column in enumerate(batch.labels.reshape(batch.size, -1).T):
                    columns.append(((index, series), column, rows, LABEL_FACTOR))
        if self.clips_weights and batch.weights is not None:
            weights = batch.weights.copy()
            batch = batch._replace(weights=weights)
            columns.append(((WEIGHTS, 0.0), weights, counted, WEIGHT_FACTOR))

        ranges = dict(state.ranges)
        clipped = state.clipped
        restart_at = state.restart_at
        for key, column, rows, factor in columns:
            before = ranges.get(key, _NO_RANGE)
            ranges[key], values = clip_column(before, column[rows], factor)
            changed = rows[values != column[rows]]
            column[rows] = values
            outliers[changed] = True
            clipped += len(changed)
            if ranges[key].opened_badly and not before.opened_badly:
                opening = rows[: int(OPENING - before.opened)]
                outliers[opening] = True
                clipped += 1
                if factor == WEIGHT_FACTOR or not self.limits_series:
                    restart_at = first + int(opening[-1])
        return ClippedBatch(ClipState(ranges, clipped, restart_at), batch, outliers)

    def clip_row(
        self, state: ClipState, series: float, label: float, weight: float
    ) -> tuple[ClipState, float, float]:
        """Clips one label and its positive weight."""
        if self.clips_labels:
            state, label = _clip_one(state, (0, series), label, LABEL_FACTOR)
        if self.clips_weights:
            state, weight = _clip_one(state, (WEIGHTS, 0.0), weight, WEIGHT_FACTOR)
        return state, label, weight


def _clip_one(
    state: ClipState, key: tuple[int, float], value: float, factor: float
) -> tuple[ClipState, float]:
    before = state.ranges.get(key, _NO_RANGE)
    after, learnt = clip_value(before, value, factor)
    if after is before:
        return state, learnt
    is_outlier = learnt != value or after.opened_badly > before.opened_badly
    ranges = {**state.ranges, key: after}
    return ClipState(ranges, state.clipped + is_outlier, state.restart_at), learnt


def _split_by_series(batch: Batch, rows: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Gives each series with its own among these rows, in order."""
    if batch.series is None:
        return [(0.0, rows)]
    rows = rows[np.argsort(batch.series[rows], kind="stable")]
    series, starts = np.unique(batch.series[rows], return_index=True)
    return list(zip(series.tolist(), np.split(rows, starts[1:]), strict=False))
