"""From encoded rows to what a learner sees: past labels are added, and then all is scaled."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.features import clipping, encoding, scaling
from rolling_regret.features import history as history_lib
from rolling_regret.features import sizes as sizes_lib
from rolling_regret.features.schema import Schema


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

    `base` is what a learner's labels and predictions are counted from.
    """

    raw: chunks.Rows
    features: chunks.Rows
    clock: np.ndarray | None
    outstanding: np.ndarray
    base: Any = 0


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """`scale` is a name in `scaling.SCALES`. `delay` is that of the labels, which it `clips`.

    If it takes `changes`, labels and older lags are counted from the newest label that has arrived.
    Zero weights then repeat the last value, which is hard to beat and slow to learn. With several
    series, the other features then count in proportion to each one's size.
    """

    schema: Schema
    scale: str
    intercept: bool
    delay: history_lib.Length
    clips: bool = False
    changes: bool = False

    @functools.cached_property
    def encoder(self) -> encoding.Encoder:
        return encoding.Encoder(self.schema)

    @functools.cached_property
    def lookback(self) -> history_lib.Lookback:
        return history_lib.Lookback(self.schema, self.delay, self.schema.lags)

    @property
    def looks_back(self) -> bool:
        """Whether a row's features, or the labels that have arrived, depend on the history."""
        return bool(self.schema.lags) or isinstance(self.delay, str) or self.schema.together

    def init(self) -> FeatureState:
        scaler = scaling.Scaler(self.scale, self.schema.num_features, self.intercept)
        sizes = sizes_lib.Sizes() if self.changes and self.schema.series else None
        return FeatureState(scaler, sizes=sizes)

    def update(
        self, state: FeatureState, chunk: chunks.Chunk, times: history_lib.Times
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
        sizes, shares = _resized(state.sizes, times, past)
        after = FeatureState(scaler, history, stored_ranges(ranges), sizes)
        prepared = self._prepared(raw, features, past, shares)
        return after, prepared, chunks.of(prepared.features, labels - prepared.base, weights)

    def ranges_of(self, stored: np.ndarray | None) -> list[clipping.Range]:
        """No ranges mean no clipping."""
        rows = self.schema.first_ranges if stored is None else stored.tolist()
        return [clipping.Range(*row) for row in rows] if self.clips else []

    def apply(self, state: FeatureState, rows: chunks.Rows, times: history_lib.Times) -> Prepared:
        """Rows that come next, in any order, scaled as things stand.

        The newest label stands in for theirs.
        """
        if not rows.shape[0]:
            raw = np.zeros((0, self.schema.num_features))
            return Prepared(raw, state.scaler.apply(raw), None, np.full(1, np.iinfo(int).max))
        order = back = np.arange(rows.shape[0])
        shares = state.sizes and sizes_lib.shares(state.sizes, times.series)
        if times.instant is not None and self.schema.lags:
            self.lookback.check_is_next(state.history, times)
            back = np.argsort(order := np.argsort(times.instant, kind="stable"))
            times = history_lib.Times(*(x[order] if np.ndim(x) else x for x in times))
        _, past, raw = self._with_lags(
            state.history, rows[order], self.no_labels(len(order)), times
        )
        raw, past = raw[back], past._replace(labels=past.labels[back], leaps=past.leaps[back])
        return self._prepared(raw, state.scaler.apply(raw), past, shares)

    def reserve(
        self, state: FeatureState, rows: chunks.Rows, times: history_lib.Times
    ) -> tuple[FeatureState, Prepared]:
        """As `update`, for rows whose labels will be given later."""
        history, past, raw = self._with_lags(
            state.history, rows, self.no_labels(rows.shape[0]), times
        )
        scaler, features = state.scaler.update(raw)
        sizes, shares = _resized(state.sizes, times, past)
        after = FeatureState(scaler, history, state.ranges, sizes)
        return after, self._prepared(raw, features, past, shares)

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

    @functools.cached_property
    def _is_own(self) -> np.ndarray:
        """1 for the features that need no size: the lags, and those that name a series."""
        schema, flags = self.schema, np.zeros(self.schema.num_features + self.intercept, int)
        names = [x in schema.series for x, known in schema.categories.items() for _ in known]
        flags[schema.width : schema.width + len(names)] = names
        flags[schema.num_features - len(schema.lags) : schema.num_features] = 1
        return flags

    def _prepared(
        self, raw: chunks.Rows, features: chunks.Rows, past: history_lib.Past, shares: Any
    ) -> Prepared:
        if not self.changes:
            return Prepared(raw, features, *past[:2])
        # A row with no past, or one long after it, has no change to learn from.
        has_past = ~(np.isnan(past.labels[:, :1]) | past.leaps)
        factors = np.column_stack([has_past[:, 0] * (1.0 if shares is None else shares), has_past])
        if sparse.issparse(features):
            features = features.copy()
            features.data *= factors[features.tocoo().row, self._is_own[features.indices]]
        else:
            features = features * factors.astype(features.dtype)[:, self._is_own]
        return Prepared(raw, features, *past[:2], np.nan_to_num(past.labels[:, 0]))

    def _with_lags(
        self,
        history: history_lib.History,
        rows: chunks.Rows,
        labels: np.ndarray,
        times: history_lib.Times,
    ) -> tuple[history_lib.History, history_lib.Past, chunks.Rows]:
        if times.instant is None and not self.schema.lags:
            delay = 0 if isinstance(self.delay, str) else self.delay
            return (
                history,
                history_lib.Past(
                    None, np.full(len(labels) + 1, delay), labels, np.zeros((len(labels), 1), bool)
                ),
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


def _resized(
    sizes: sizes_lib.Sizes | None, times: history_lib.Times, past: history_lib.Past
) -> tuple[sizes_lib.Sizes | None, np.ndarray | None]:
    return (None, None) if sizes is None else sizes_lib.update(sizes, times.series, past.labels)


def stored_ranges(ranges: list[clipping.Range]) -> np.ndarray | None:
    return np.array(ranges, np.float64) if ranges else None


def _replaced(whole: Any, rows: Any, values: Any) -> Any:
    if whole is not None:
        (whole := whole.copy())[rows] = values
    return whole
