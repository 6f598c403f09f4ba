"""Makes a metric of any value per row: its weighted mean over the stream, and in every window."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.metrics.span import Span
from rolling_regret.regret import windows

Carry = TypeVar("Carry")

MIN_WINDOWS = 4  # A shorter stream is mostly start, so nothing is set apart.
_SIGNS = np.array([1.0, -1.0])[:, None, None]  # The lowest is the highest of the negated.


class Extreme(NamedTuple):
    """A window's value, its first row, and its times."""

    value: float
    start: int
    span: Span | None


class Statistics(NamedTuple):
    """Of one value: its mean, its extreme windows after the burn-in, and the rows' mean weight.

    For sums, `after_start` is the highest window that begins after the first has ended.
    """

    mean: float
    highest: Extreme
    lowest: Extreme
    mean_weight: float
    after_start: Extreme | None = None


@serialise.stored("buffer", "total", "weight", "extreme", "start", "span", "carry", "later")
class WindowState(NamedTuple):
    """The rows of an unfinished segment, and the totals of those before.

    Attributes:
        buffer: The values of the rows whose windows are not final yet.
        total: `(names, runs)`: the values' sums, and `weight` the rows' total weight.
        extreme: `(2, names, runs)`: the highest window's value, and the lowest's.
        start: Where those windows start, and `span` their first and last times on one more axis.
        carry: The state of the function that makes the values.
        later: For sums, `(runs, 4)`: the value, the start and the span of `after_start`.
    """

    buffer: windows.Buffer
    total: np.ndarray
    weight: float
    extreme: np.ndarray
    start: np.ndarray
    span: np.ndarray
    carry: PyTree
    later: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class WindowMeans(Generic[Carry]):
    """The weighted means of some values over every window.

    Attributes:
        scope: The runs.
        names: The values' names, which are their columns in the curves.
        values: `(carry, samples) -> (carry, values)`, of the shape `(names, runs, n)`.
        fields: Gives a run's fields, from its statistics by name.
        carry: The initial state of `values`.
        shared: There is one row of values for all the runs.
        sums: Windows are plain sums, and the curves also get the first value's running maximum.
        unaveraged: These values are stored as each window's first, and not as its mean.
    """

    scope: Scope
    names: Sequence[str]
    values: Callable[[Carry, Samples], tuple[Carry, ArrayLike]]
    fields: Callable[[dict[str, Statistics]], Fields]
    carry: Carry | None = None
    shared: bool = False
    sums: bool = False
    unaveraged: Sequence[str] = ()

    def metric(self) -> Metric:
        """Returns the metric."""
        return Metric(self._init, self._update, self._result)

    def _init(self) -> WindowState:
        shape = (len(self.names), 1 if self.shared else len(self.scope.runs))
        extreme = np.array([np.full(shape, -np.inf), np.full(shape, np.inf)])
        start = np.full(extreme.shape, -1)
        span = np.full((*extreme.shape, 2), np.nan)
        return WindowState(windows.Buffer(), np.zeros(shape), 0.0, extreme, start, span, self.carry)

    def _update(self, state: WindowState, samples: Samples) -> tuple[WindowState, list[Series]]:
        carry, given = self.values(state.carry, samples)
        values = np.asarray(given, np.float64)
        weights = samples.batch.weights
        if weights is not None and not self.sums:
            values = np.where(weights > 0, values, 0) * weights
        columns = {"values": np.moveaxis(values, -1, 0), "weights": weights, "times": samples.clock}
        present = {name: column for name, column in columns.items() if column is not None}
        buffer, segments = windows.push(state.buffer, self.scope.window, **present)
        series = []
        for segment in segments:
            # Its last rows also begin the next segment, which counts them.
            counted = windows.starts_per_segment(self.scope.window)
            state, ended = self._add_segment(state, segment, counted)
            series += ended
        return state._replace(buffer=buffer, carry=carry), series

    def _result(self, state: WindowState, effort: Effort) -> tuple[list[Fields], list[Series]]:
        held = state.buffer.held()
        count = state.buffer.samples - self.scope.config.tune_until
        state, series = self._add_segment(state, held, state.buffer.samples - held.first)
        means = state.total / (count if self.sums else state.weight or np.nan)

        def find_extreme(side: int, value: int, run: int) -> Extreme:
            cell = side, value, run
            span = Span.of(*state.span[cell].tolist())
            return Extreme(state.extreme.item(cell), state.start.item(cell), span)

        def find_after_start(run: int) -> Extreme | None:
            if state.later is None or state.buffer.samples < MIN_WINDOWS * self.scope.window:
                return None
            value, start, *span = state.later[run].tolist()
            return Extreme(value, int(start), Span.of(*span))

        def summarise(run: int) -> dict[str, Statistics]:
            return {
                name: Statistics(
                    mean=means.item(value, run),
                    highest=find_extreme(0, value, run),
                    lowest=find_extreme(1, value, run),
                    mean_weight=state.weight / count,
                    after_start=find_after_start(run),
                )
                for value, name in enumerate(self.names)
            }

        runs = range(len(self.scope.runs))
        return [self.fields(summarise(0 if self.shared else run)) for run in runs], series

    def _add_segment(
        self, before: WindowState, segment: windows.Segment, counted: int
    ) -> tuple[WindowState, list[Series]]:
        """Adds a segment's windows, and the totals of its first `counted` rows."""
        window = self.scope.window
        # A fixed memory layout fixes the order of additions.
        values = np.ascontiguousarray(segment.columns["values"])
        weights = segment.columns.get("weights")
        rows = slice(min(max(self.scope.config.tune_until - segment.first, 0), counted), counted)
        weight = counted - rows.start if weights is None else weights[rows].sum()
        total = np.ascontiguousarray(np.moveaxis(values[rows], 0, -1)).sum(axis=-1)
        state = before._replace(total=before.total + total, weight=before.weight + float(weight))
        if len(values) < window:
            return state, []

        per_window, has_value = self._reduce_windows(values, weights)
        count = len(per_window)
        is_judged = has_value & (segment.first + np.arange(count) >= int(self.scope.config.burn_in))
        candidates = np.where(is_judged[:, None, None, None], _SIGNS * per_window[:, None], -np.inf)
        # The extreme so far comes first, and so wins a tie.
        candidates = np.concatenate([[_SIGNS * before.extreme], candidates])
        best = candidates.argmax(axis=0)
        start = np.where(best == 0, before.start, segment.first + best - 1)
        state = state._replace(
            extreme=_SIGNS * np.take_along_axis(candidates, best[None], axis=0)[0],
            start=start,
            span=update_spans(before.span, segment, start, window),
        )

        columns = dict(zip(self.names, np.moveaxis(per_window, 0, -1), strict=True))
        for name in self.unaveraged:
            columns[name] = values[:count, self.names.index(name)].T
            if weights is not None:
                columns[name] = columns[name] / np.where(weights > 0, weights, np.nan)[:count]
        if self.sums:
            state = state._replace(
                later=self._update_later(before.later, segment, per_window[:, 0])
            )
            columns["running_max"] = np.maximum.accumulate(candidates[:, 0, 0])[1:].T
        if "times" in segment.columns:
            columns["time"] = segment.columns["times"][:count]
        return state, [self.scope.series(segment.first, columns)]

    def _update_later(
        self, before: np.ndarray | None, segment: windows.Segment, sums: np.ndarray
    ) -> np.ndarray | None:
        """Follows the highest of the windows after the start, unless the burn-in covers that."""
        window = self.scope.window
        if not segment.first and int(self.scope.config.burn_in) < window:
            before = np.tile([-np.inf, -1, np.nan, np.nan], (sums.shape[1], 1))
        if before is None:
            return None
        is_later = segment.first + np.arange(len(sums)) >= window
        candidates = np.vstack([before[:, 0], np.where(is_later[:, None], sums, -np.inf)])
        best = candidates.argmax(axis=0)
        start = np.where(best == 0, before[:, 1], segment.first + best - 1).astype(int)
        span = update_spans(before[:, 2:], segment, start, window)
        return np.column_stack([candidates.max(axis=0), start, span])

    def _reduce_windows(
        self, values: np.ndarray, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives each window's sums or means, and whether it has any: a mean needs some weight."""
        window = self.scope.window
        padded = windows.padded_length(len(values), window)
        sums = windows.device_window_sums(values, window, padded)
        if self.sums:
            return sums, np.ones(len(sums), bool)
        if weights is None:
            return sums / window, np.ones(len(sums), bool)
        totals = windows.device_window_sums(weights, window, padded)
        return sums / np.where(totals > 0, totals, np.nan)[:, None, None], totals > 0


def update_spans(
    before: np.ndarray, segment: windows.Segment, starts: np.ndarray, window: int
) -> np.ndarray:
    """Gives the first and last times of the windows from `starts`, anew for the segment's."""
    times = segment.columns.get("times", np.zeros(0))
    if len(times) < window:
        return before
    ends = (starts - segment.first)[..., None] + [0, window - 1]
    inside = (ends[..., :1] >= 0) & (ends[..., 1:] < len(times))
    return np.where(inside, np.take(times, ends, mode="clip"), before)
