"""From encoded rows to what a learner sees: past labels are added, and then all is scaled."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.features import clipping, encoding, robust, scaling
from rolling_regret.features import history as history_lib
from rolling_regret.features.schema import Schema

_LARGEST_SQUARE = 1e70  # Of a row whose values all fit in float32.
_ONE = np.ones(1)


class FeatureState(NamedTuple):
    """All that a row's features depend on, beside the row; and the `clipping.Range`s, as rows."""

    scaler: scaling.Scaler
    history: history_lib.History = history_lib.History()
    ranges: np.ndarray | None = None

    @property
    def clipped(self) -> int:
        """The number of wild labels and weights so far."""
        return 0 if self.ranges is None else int(self.ranges[:, -1].sum())


class Prepared(NamedTuple):
    """Rows before and after scaling, with `history.Past`'s `clock` and `outstanding`."""

    raw: chunks.Rows
    features: chunks.Rows
    clock: np.ndarray | None
    outstanding: np.ndarray


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """`scale` is a name in `scaling.SCALES`. `delay` is that of the labels, which it `clips`."""

    schema: Schema
    scale: str
    intercept: bool
    delay: history_lib.Length
    clips: bool = False

    @functools.cached_property
    def encoder(self) -> encoding.Encoder:
        return encoding.Encoder(self.schema)

    @functools.cached_property
    def lookback(self) -> history_lib.Lookback:
        return history_lib.Lookback(self.delay, self.schema.lags)

    @property
    def looks_back(self) -> bool:
        """Whether a row's features, or the labels that have arrived, depend on the history."""
        return bool(self.schema.lags) or isinstance(self.delay, str)

    def init(self) -> FeatureState:
        return FeatureState(scaling.Scaler(self.scale, self.schema.num_features, self.intercept))

    def update(
        self, state: FeatureState, chunk: chunks.Chunk, times: np.ndarray | None
    ) -> tuple[FeatureState, Prepared, chunks.Chunk]:
        """Takes the next samples, and also gives them as they are to be learnt.

        A sample's own label has no part in its features. One of weight 0 leaves no other trace than
        its place among the lags, and gets zeros.
        """
        rows, labels, weights = chunks.parts(chunk)
        counts: Any = slice(None) if weights is None or weights.all() else np.flatnonzero(weights)
        if (ranges := self.ranges_of(state.ranges)) and len(labels[counts]):
            own = labels[counts], None if weights is None else weights[counts]
            ranges, *own = clipping.update(ranges, *own, state.scaler.position)  # type: ignore[assignment]
            labels, weights = (
                _replaced(x, counts, y) for x, y in zip((labels, weights), own, strict=True)
            )
        history, past, raw = self._with_lags(state.history, rows, labels, times)
        if isinstance(counts, slice):
            scaler, features = state.scaler.update(raw)
        else:
            scaler, features = state.scaler.update(raw := raw[counts])
            features = (
                sparse.eye_array(len(labels), dtype=features.dtype, format="csc")[:, counts].tocsr()
                @ features
            )
            features = features.sorted_indices() if sparse.issparse(features) else features
        after = FeatureState(scaler, history, _stored(ranges))
        return after, Prepared(raw, features, *past[:2]), chunks.of(features, labels, weights)

    def ranges_of(self, stored: np.ndarray | None) -> list[clipping.Range]:
        """No ranges mean no clipping."""
        rows = self.schema.first_ranges if stored is None else stored.tolist()
        return [clipping.Range(*row) for row in rows] if self.clips else []

    def apply(self, state: FeatureState, rows: chunks.Rows, times: np.ndarray | None) -> Prepared:
        """Rows that come next, scaled as things stand. The newest label stands in for theirs."""
        if not rows.shape[0]:
            raw = np.zeros((0, self.schema.num_features))
            return Prepared(raw, state.scaler.apply(raw), None, np.full(1, np.iinfo(int).max))
        known, outputs = state.history.labels, self.schema.outputs
        newest = np.full((1, outputs) if outputs else 1, np.nan) if known is None else known[-1:]
        labels = np.repeat(newest, rows.shape[0], axis=0)
        _, past, raw = self._with_lags(state.history, rows, labels, times)
        return Prepared(raw, state.scaler.apply(raw), *past[:2])

    def lag_features(self, labels: np.ndarray) -> np.ndarray:
        """From the lags' labels, of one row or many: numbers as they are, and classes one-hot."""
        if self.schema.classes:
            labels = labels[..., None] == np.arange(self.schema.lag_width)
        elif not self.schema.outputs:
            return labels
        return labels.reshape(*labels.shape[:-2], -1)

    def _with_lags(
        self,
        history: history_lib.History,
        rows: chunks.Rows,
        labels: np.ndarray,
        times: np.ndarray | None,
    ) -> tuple[history_lib.History, history_lib.Past, chunks.Rows]:
        if times is None and not self.schema.lags:
            delay = 0 if isinstance(self.delay, str) else self.delay
            return (
                history,
                history_lib.Past(None, np.full(len(labels) + 1, delay), labels),
                rows,
            )
        history, past = self.lookback.update(history, labels, times)
        if self.schema.lags:
            lagged = self.lag_features(past.labels).astype(np.float64)
            stack = (
                functools.partial(sparse.hstack, format="csr")
                if sparse.issparse(rows)
                else np.hstack
            )
            rows = stack([rows, lagged])
        return history, past, rows


class Event(NamedTuple):
    """One row, ready to be scored, and what learning it will change.

    Attributes:
        columns: Where its `raw` values are, if they are sparse. `statistics` are those columns'.
        features: Scaled, with the intercept.
        oldest: The oldest sample of the history that is still needed.
    """

    columns: np.ndarray | None
    raw: np.ndarray
    features: chunks.Row
    statistics: scaling.Statistics
    time: float | None
    outstanding: Any
    oldest: int
    missing: int
    unknown: int


class RowPreprocessor:
    """A `Preprocessor` and its state, a row at a time. The state changes in place."""

    def __init__(self, preprocessor: Preprocessor, state: FeatureState) -> None:
        self._preprocessor, (self._scaler, self._history, ranges) = preprocessor, state
        self._ranges = preprocessor.ranges_of(ranges)
        schema, self._scale = preprocessor.schema, scaling.SCALES[preprocessor.scale]
        self._width, self._dense = schema.num_features, schema.dense or not self._scale.keeps_zeros
        self._is_plain, self._looks_back = not schema.blocks, preprocessor.looks_back
        self._count = self._missing = 0  # Since the scaler was last brought up to date.
        self._block: list[chunks.Row] = []
        self._flush()

    def prepare(self, cells: encoding.Cells) -> Event | None:
        """None for the rare row that needs a batch's care: the first, or one with huge values."""
        values, columns, present = cells.numbers, None, True
        others, unknown = ({}, 0) if self._is_plain else self._preprocessor.encoder.row(cells)
        outstanding, oldest, missing, lagged = self._preprocessor.delay, 0, 0, values[:0]
        if self._looks_back:
            labels, clock, _ = history = self._history
            if labels is None:
                return None
            now = None if clock is None or cells.time is None else max(cells.time, clock[-1])
            places, lagged = self._preprocessor.lookback.recall(history, len(labels), now)
            arrived, *rest = places.tolist()
            outstanding, oldest = len(labels) - 1 - arrived, min(rest, default=arrived)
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
        statistics, scaled = scaling.scale_row(self._scale, statistics, known, present)
        positions = columns
        if self._scaler.intercept:
            scaled = np.concatenate((scaled, _ONE))
            positions = None if columns is None else np.concatenate((columns, (self._width,)))
        features = chunks.Row(positions, scaled)
        return Event(
            columns, values, features, statistics, cells.time, outstanding, oldest, missing, unknown
        )

    def clip(self, label: float, weight: float) -> tuple[list[clipping.Range], float, float]:
        """The ranges to `commit`, and what one label and a positive weight are taken as."""
        if not (ranges := self._ranges):
            return ranges, label, weight
        position = self._scaler.position + self._count + len(self._block)
        of_weights, weight = clipping.step(ranges[-1], weight, position, clipping.WEIGHT_FACTOR)
        if len(ranges) == 1:
            return [of_weights], label, weight
        of_labels, label = clipping.step(ranges[0], label, position, clipping.LABEL_FACTOR)
        return [of_labels, of_weights], label, weight

    def commit(self, event: Event, label: Any, ranges: list[clipping.Range]) -> None:
        """Takes the row that was last prepared."""
        self._ranges = ranges
        if self._looks_back:
            self._history = history_lib.appended(self._history, event.oldest, label, event.time)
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
        return FeatureState(self._scaler, self._history, _stored(self._ranges))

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


def _stored(ranges: list[clipping.Range]) -> np.ndarray | None:
    return np.array(ranges, np.float64) if ranges else None


def _replaced(whole: Any, rows: Any, values: Any) -> Any:
    if whole is not None:
        (whole := whole.copy())[rows] = values
    return whole
