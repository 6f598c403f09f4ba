"""`preprocessing` for one row at a time, where a batch's arrays would cost more than the step."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data import encode
from rolling_regret.pipeline import lags as history_lib
from rolling_regret.pipeline import outliers, robust, scale
from rolling_regret.pipeline.preprocessing import FeatureState, Preprocessor, stored_ranges

_LARGEST_SQUARE = 1e70  # Of a row whose values all fit in float32.
_ONE = np.ones(1)


class Event(NamedTuple):
    """One row, ready to be scored, and what learning it will change.

    Attributes:
        columns: Where its `raw` values are, if they are sparse. `statistics` are those columns'.
        features: Scaled, with the intercept.
        instant: Its time as given, which is behind that of its `marks` if it came late.
        oldest: The oldest sample of the history that is still needed.
    """

    columns: np.ndarray | None
    raw: np.ndarray
    features: chunks.Row
    statistics: scale.Statistics
    marks: list[float] | None
    instant: float | None
    outstanding: Any
    oldest: int
    missing: int
    unknown: int
    base: float


class RowPreprocessor:
    """A `Preprocessor` and its state, a row at a time. The state changes in place."""

    def __init__(self, preprocessor: Preprocessor, state: FeatureState) -> None:
        self._preprocessor = preprocessor
        self._scaler, self._history, ranges, self._sizes = state
        self._ranges = preprocessor.ranges_of(ranges)
        schema, self._scale = preprocessor.schema, scale.SCALES[preprocessor.scale]
        self._width, self._dense = schema.num_features, schema.dense or not self._scale.keeps_zeros
        self._is_plain, self._looks_back = not schema.blocks, preprocessor.looks_back
        self._count = self._missing = 0  # Since the scaler was last brought up to date.
        self._block: list[chunks.Row] = []
        self._flush()

    def prepare(self, cells: encode.Cells) -> Event | None:
        """None for the rare row that needs a batch's care: the first, or one with huge values."""
        values, columns, present = cells.numbers, None, True
        others, unknown = ({}, 0) if self._is_plain else self._preprocessor.encoder.row(cells)
        outstanding, oldest, missing, lagged = self._preprocessor.delay, 0, 0, values[:0]
        marks, instant, base = None, None, 0
        if self._looks_back:
            history, lookback = self._history, self._preprocessor.lookback
            instant = None if cells.time is None else cells.time - cells.offset
            if history.labels is None or not (
                marks := lookback.following(history, instant, cells.offset)
            ):
                return None
            arrived, places, lagged = lookback.recall(history, len(history.labels), marks)
            outstanding = len(history.labels) - 1 - arrived
            oldest = min(places.tolist(), default=arrived)
            if self._preprocessor.changes and np.isnan(base := lagged[0]):
                return None
            lagged = self._preprocessor.lag_features(lagged)
        if not (self._is_plain and self._dense):
            columns, values = self._assembled(values, others, lagged)
        if not np.vdot(values, values) < _LARGEST_SQUARE:
            present = values == values
            known, missing = np.where(present, values, 0), int((~present).sum())
            if not np.vdot(known, known) < _LARGEST_SQUARE:
                return None
        else:
            known = values
        statistics = self._statistics if columns is None else [x[columns] for x in self._statistics]
        statistics, scaled = scale.scale_row(self._scale, statistics, known, present)
        positions = columns
        if self._scaler.intercept:
            scaled = np.concatenate((scaled, _ONE))
            positions = None if columns is None else np.concatenate((columns, (self._width,)))
        features = chunks.Row(positions, scaled)
        return Event(
            columns,
            values,
            features,
            statistics,
            marks,
            instant,
            outstanding,
            oldest,
            missing,
            unknown,
            base,
        )

    def clip(self, label: float, weight: float) -> tuple[list[outliers.Range], float, float]:
        """The ranges to `commit`, and what one label and a positive weight are taken as."""
        if not (ranges := self._ranges):
            return ranges, label, weight
        position = self._scaler.position + self._count + len(self._block)
        of_weights, weight = outliers.step(ranges[-1], weight, position, outliers.WEIGHT_FACTOR)
        if len(ranges) == 1:
            return [of_weights], label, weight
        of_labels, label = outliers.step(ranges[0], label, position, outliers.LABEL_FACTOR)
        return [of_labels, of_weights], label, weight

    def newest_of(self, series: float) -> tuple[float, float]:
        """What `give` knows a series' newest row by."""
        return history_lib.newest_of(self._history, series)

    def give(self, sample: Any, label: Any, ranges: list[outliers.Range] | None = None) -> None:
        """The label of a row that was taken without one; or None, if it will never come."""
        self._history = history_lib.labelled(self._history, sample, label)
        self._ranges = ranges or self._ranges

    def commit(self, event: Event, label: Any, ranges: list[outliers.Range] | None = None) -> None:
        """Takes the row that was last prepared."""
        self._ranges = ranges or self._ranges
        if event.marks:
            self._history = history_lib.appended(
                self._history, event.oldest, label, event.marks, event.instant
            )
        if self._scale.refresh:
            self._block.append(chunks.Row(event.columns, event.raw))
            if len(self._block) == self._due:
                self._flush()
            return
        self._count, self._missing = self._count + 1, self._missing + event.missing
        if self._scale.learn:
            for stored, own in zip(self._statistics, event.statistics, strict=True):
                stored[... if event.columns is None else event.columns] = own

    @property
    def state(self) -> FeatureState:
        """It shares the scaler's statistics, until the next `commit` changes them."""
        self._flush()
        return FeatureState(self._scaler, self._history, stored_ranges(self._ranges), self._sizes)

    def _flush(self) -> None:
        scaler = self._scaler
        if self._block:
            scaler, _ = scaler.update(chunks.stacked(self._block, self._width))
        position, missing = scaler.position + self._count, scaler.missing + self._missing
        self._scaler = dataclasses.replace(scaler, position=position, missing=missing)
        self._count, self._missing, self._block = 0, 0, []
        self._due = robust.next_refresh(position) - position
        self._statistics = tuple(scaler.statistics)  # Views, which are slow to take anew.

    def _assembled(
        self, numbers: np.ndarray, others: dict[int, float], lagged: np.ndarray
    ) -> chunks.Row:
        first_lag = self._width - len(lagged)
        if self._dense:
            values = np.zeros(self._width)
            values[: len(numbers)], values[first_lag:] = numbers, lagged
            for place, value in others.items():
                values[place] = value
            return chunks.Row(None, values)
        columns = np.array([*range(len(numbers)), *others, *range(first_lag, self._width)], int)
        return chunks.Row(columns, np.concatenate((numbers, list(others.values()), lagged)))
