"""From encoded rows to what a learner sees: past labels are added, and then all is scaled."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.data import encode
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import lags as history_lib
from rolling_regret.pipeline import outliers
from rolling_regret.pipeline import scale as scaling
from rolling_regret.pipeline import series_scale as sizes_lib


class FeatureState(NamedTuple):
    """All that a row's features depend on, beside the row; and the `clipping.Range`s, as rows."""

    scaler: scaling.Scaler
    history: history_lib.History = history_lib.History()
    ranges: np.ndarray | None = None
    sizes: sizes_lib.Sizes | None = None

    @property
    def clipped(self) -> int:
        """The number of wild labels and weights so far."""
        return 0 if self.ranges is None else int(self.ranges[:, -1].sum())


class Prepared(NamedTuple):
    """Rows before and after scaling, with `history.Past`'s `clock` and `outstanding`.

    A learner's labels and predictions are counted from `base`, in multiples of `unit`.
    """

    raw: chunks.Rows
    features: chunks.Rows
    clock: np.ndarray | None
    outstanding: np.ndarray
    base: Any = 0
    unit: Any = 1

    def restored(self, scores: np.ndarray) -> np.ndarray:
        """A learner's `(n, classes or outputs)`, in the labels' own terms."""
        return np.reshape(self.base, (-1, 1)) + np.reshape(self.unit, (-1, 1)) * scores


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """`scale` is a name in `scaling.SCALES`. `delay` is that of the labels, which it `clips`.

    If it takes `changes`, labels and older lags are counted from the newest label that has arrived.
    Zero weights then repeat the last value, which is hard to beat and slow to learn. With several
    series, those changes are in units of each one's size.
    """

    schema: Schema
    scale: str
    intercept: bool
    delay: history_lib.Length
    clips: bool = False
    changes: bool = False

    @functools.cached_property
    def encoder(self) -> encode.Encoder:
        return encode.Encoder(self.schema)

    @functools.cached_property
    def lookback(self) -> history_lib.Lookback:
        return history_lib.Lookback(self.schema, self.delay, self.schema.lags)

    @property
    def looks_back(self) -> bool:
        """Whether a row's features, or the labels that have arrived, depend on the history."""
        return bool(self.schema.lags) or isinstance(self.delay, str) or self.schema.together

    @property
    def is_sized(self) -> bool:
        return self.changes and bool(self.schema.series)

    def init(self) -> FeatureState:
        scaler = scaling.Scaler(self.scale, self.schema.num_features, self.intercept)
        return FeatureState(scaler, sizes=sizes_lib.Sizes() if self.is_sized else None)

    def update(
        self, state: FeatureState, chunk: chunks.Chunk, times: history_lib.Times
    ) -> tuple[FeatureState, Prepared, chunks.Chunk]:
        """Takes the next samples, and also gives them with labels as changes, for `learnt`.

        A sample's own label has no part in its features. One of weight 0 leaves no other trace than
        its place among the lags, and gets zeros.
        """
        rows, labels, weights = chunks.parts(chunk)
        counts: Any = slice(None) if weights is None or weights.all() else np.flatnonzero(weights)
        if (ranges := self.ranges_of(state.ranges)) and len(labels[counts]):
            own = labels[counts], None if weights is None else weights[counts]
            ranges, *own = outliers.update(ranges, *own, state.scaler.position)  # type: ignore[assignment]
            labels, weights = (
                _replaced(x, counts, y) for x, y in zip((labels, weights), own, strict=True)
            )
        history, past = self._past(state.history, labels, times)
        sizes, unit = _resized(state.sizes, times, past)
        raw = self._with_lags(rows, past, unit)
        if isinstance(counts, slice):
            scaler, features = state.scaler.update(raw)
        else:
            scaler, features = state.scaler.update(raw := raw[counts])
            features = (
                sparse.eye_array(len(labels), dtype=features.dtype, format="csc")[:, counts].tocsr()
                @ features
            )
            features = features.sorted_indices() if sparse.issparse(features) else features
        after = FeatureState(scaler, history, stored_ranges(ranges), sizes)
        prepared = self._prepared(raw, features, past, unit)
        return after, prepared, chunks.of(prepared.features, labels - prepared.base, weights)

    def learnt(self, changes: Any, unit: Any) -> Any:
        """Labels less their `base`, as a learner is to see them."""
        return sizes_lib.in_units(changes, unit) if self.is_sized else changes

    def ranges_of(self, stored: np.ndarray | None) -> list[outliers.Range]:
        """No ranges mean no clipping."""
        rows = self.schema.first_ranges if stored is None else stored.tolist()
        return [outliers.Range(*row) for row in rows] if self.clips else []

    def apply(self, state: FeatureState, rows: chunks.Rows, times: history_lib.Times) -> Prepared:
        """Rows that come next, in any order, scaled as things stand.

        The newest label stands in for theirs.
        """
        if not rows.shape[0]:
            raw = np.zeros((0, self.schema.num_features))
            return Prepared(raw, state.scaler.apply(raw), None, np.full(1, np.iinfo(int).max))
        order = back = np.arange(rows.shape[0])
        unit = 1 if state.sizes is None else sizes_lib.units(state.sizes, times.series)
        if times.instant is not None and self.schema.lags:
            self.lookback.check_is_next(state.history, times)
            back = np.argsort(order := np.argsort(times.instant, kind="stable"))
            times = history_lib.Times(*(x[order] if np.ndim(x) else x for x in times))
        _, past = self._past(state.history, self.no_labels(len(order)), times)
        past = past._replace(labels=past.labels[back], leaps=past.leaps[back])
        raw = self._with_lags(rows, past, unit)
        return self._prepared(raw, state.scaler.apply(raw), past, unit)

    def reserve(
        self, state: FeatureState, rows: chunks.Rows, times: history_lib.Times
    ) -> tuple[FeatureState, Prepared]:
        """As `update`, for rows whose labels will be given later."""
        history, past = self._past(state.history, self.no_labels(rows.shape[0]), times)
        sizes, unit = _resized(state.sizes, times, past)
        scaler, features = state.scaler.update(raw := self._with_lags(rows, past, unit))
        after = FeatureState(scaler, history, state.ranges, sizes)
        return after, self._prepared(raw, features, past, unit)

    def missing(self, state: FeatureState) -> int:
        """The gaps in the data so far. A series' first row has no past, which is no gap."""
        schema, marks = self.schema, state.history.marks
        series = 0 if marks is None else len(np.unique(marks[:, history_lib.SERIES]))
        unborn = schema.automatic * len(schema.lags) * schema.lag_width * series
        return max(state.scaler.missing - unborn, 0)

    def no_labels(self, count: int) -> np.ndarray:
        return np.full((count, self.schema.outputs) if self.schema.outputs else count, np.nan)

    def lag_features(self, labels: np.ndarray) -> np.ndarray:
        """From the lags' labels, of one row or many: numbers as they are, and classes one-hot."""
        if self.schema.classes:
            labels = labels[..., None] == np.arange(self.schema.lag_width)
        elif not self.schema.outputs:
            return labels - self._is_older * labels[..., :1] if self.changes else labels
        return labels.reshape(*labels.shape[:-2], -1)

    @functools.cached_property
    def _is_older(self) -> np.ndarray:
        return np.arange(len(self.schema.lags)) > 0

    def _prepared(
        self, raw: chunks.Rows, features: chunks.Rows, past: history_lib.Past, unit: Any
    ) -> Prepared:
        if not self.changes:
            return Prepared(raw, features, *past[:2])
        # A row with no past, or one long after it, has no change to learn from.
        has_past = ~(np.isnan(past.labels[:, 0]) | past.leaps[:, 0]) & (unit > 0)
        features = chunks.rows_times(features, has_past)
        return Prepared(raw, features, *past[:2], np.nan_to_num(past.labels[:, 0]), unit)

    def _past(
        self, history: history_lib.History, labels: np.ndarray, times: history_lib.Times
    ) -> tuple[history_lib.History, history_lib.Past]:
        if times.instant is not None or self.schema.lags:
            return self.lookback.update(history, labels, times)
        outstanding = np.full(len(labels) + 1, 0 if isinstance(self.delay, str) else self.delay)
        leaps = np.zeros((len(labels), 1), bool)
        return history, history_lib.Past(None, outstanding, labels, leaps)

    def _with_lags(self, rows: chunks.Rows, past: history_lib.Past, unit: Any) -> chunks.Rows:
        if not self.schema.lags:
            return rows
        lagged = self.lag_features(past.labels).astype(np.float64)
        if self.is_sized:
            lagged = sizes_lib.in_units(lagged * self._is_older, unit[:, None])
        if sparse.issparse(rows):
            return sparse.hstack([rows, lagged], format="csr")
        return np.hstack([rows, lagged])


def _resized(
    sizes: sizes_lib.Sizes | None, times: history_lib.Times, past: history_lib.Past
) -> tuple[sizes_lib.Sizes | None, Any]:
    return (None, 1) if sizes is None else sizes_lib.update(sizes, times.series, past.labels)


def stored_ranges(ranges: list[outliers.Range]) -> np.ndarray | None:
    return np.array(ranges, np.float64) if ranges else None


def _replaced(whole: Any, rows: Any, values: Any) -> Any:
    if whole is not None:
        (whole := whole.copy())[rows] = values
    return whole
