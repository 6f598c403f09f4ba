"""A metric is `(init, update, result)`: pure functions over the chunks of a stream.

Each is made for a `Scope`, the runs that share a window and a comparator. It gives fields for
their summaries, and named series for the stored curves. `windowed` makes one of any value per
sample. The table of them is in `catalogue.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.metrics import scores
from rolling_regret.models import base as models
from rolling_regret.pipeline import lags
from rolling_regret.regret import tracking, windows
from rolling_regret.scan import step

Fields: TypeAlias = dict[str, Any]  # Some of those of `scores.Scores`.
Effort: TypeAlias = Literal["full", "quick", "none"]  # The solves to spend on the latest windows.


class ScoredRun(NamedTuple):
    """`index` is its number in the workdir. `rule` is its learner's name, if that is ours."""

    index: int  # type: ignore[assignment]
    learner: str
    rule: str | None
    step_size: float | None
    config: Config
    model: models.Model
    logged: bool = False


class Scope(NamedTuple):
    """Runs that are scored together.

    Attributes:
        regret: How to certify their regret, if at all.
        aux: The names of their model's own metrics.
        has_scores: Their outputs' `aux` are their scores instead.
        period: How long ago the seasonal baseline looks, if the samples have dates.
        series_names: By the numbers that stand for them.
    """

    runs: Sequence[ScoredRun]
    schema: Schema
    regret: tracking.Options | None = None
    aux: tuple[str, ...] = ()
    has_scores: bool = False
    period: str | None = None
    series_names: Mapping[float, str] = {}

    @property
    def config(self) -> Config:
        """Right for all its runs in the keys that concern the data and the windows."""
        return self.runs[0].config

    @property
    def window(self) -> int:
        return int(self.config.window)

    def series(self, first: int, columns: Mapping[str, np.ndarray]) -> "Series":
        """Every `stride`-th of the windows from `first`. A single row stands for all the runs."""
        stride, count = self.config.stride or 1, next(iter(columns.values())).shape[-1]
        kept = np.arange(-first % stride, count, stride)
        shape = (len(self.runs), len(kept))
        columns = {name: np.broadcast_to(x[..., kept], shape) for name, x in columns.items()}
        return Series(tuple(run.index for run in self.runs), stride, first + kept, columns)


class Samples(NamedTuple):
    """A chunk as the learners saw it, and each run's outputs.

    `clock` and `outstanding` are as in `history.Past`. `raw` has the features before scaling, of
    the samples whose weight is not 0. `first` is the first one's number. `base` is what the labels
    and predictions are counted from.
    """

    batch: Batch
    outputs: Sequence[step.Outputs]
    clock: np.ndarray | None
    outstanding: np.ndarray
    times: lags.Times
    raw: chunks.Rows
    first: int = 0
    base: Any = 0


class Series(NamedTuple):
    """Named columns of `(runs, starts)`, for the "curves" or for an audit's "periods"."""

    runs: tuple[int, ...]
    stride: int
    starts: np.ndarray
    columns: dict[str, np.ndarray]
    table: str = "curves"


class Metric(NamedTuple):
    """Its state is a pytree, which a checkpoint holds.

    Attributes:
        init: `() -> state`.
        update: `(state, samples) -> (state, series)`, with the windows that are now final.
        result: `(state, effort) -> (each run's fields, series)`, with the windows that are not. It
            is called only once there is a whole window after the burn-in.
    """

    init: Callable[[], Any]
    update: Callable[[Any, Samples], tuple[Any, list[Series]]]
    result: Callable[[Any, Effort], tuple[list[Fields], list[Series]]]


class Extreme(NamedTuple):
    value: float
    start: int
    span: scores.Span | None


class Statistics(NamedTuple):
    """Of one series: its mean, its extreme windows after the burn-in, and the mean weight."""

    mean: float
    highest: Extreme
    lowest: Extreme
    mean_weight: float


class WindowState(NamedTuple):
    """The samples of an unfinished segment, and the totals of those before.

    Attributes:
        total: `(names, rows)`, and `weight` is the samples' total.
        extreme: `(2, names, rows)`: the highest window's value, and the lowest's.
        start: Where those start, and `span` their first and last times along one more axis.
        carry: The state of the function that makes the values.
    """

    buffer: windows.Buffer
    total: np.ndarray
    weight: float
    extreme: np.ndarray
    start: np.ndarray
    span: np.ndarray
    carry: Any


def windowed(
    scope: Scope,
    names: Sequence[str],
    values: Callable[[Any, Samples], tuple[Any, Any]],
    fields: Callable[[dict[str, Statistics]], Fields],
    *,
    carry: Any = None,
    shared: bool = False,
    sums: bool = False,
    firsts: int = 0,
) -> Metric:
    """The weighted mean of some values over every window.

    Args:
        scope: The runs.
        names: Of the series, which are their columns in the curves.
        values: `(carry, samples) -> (carry, values)`, of the shape `(names, runs, n)`.
        fields: Gives a run's fields, from its statistics by name.
        carry: The first.
        shared: There is one row of values for all the runs.
        sums: Windows are plain sums, and the curves also get the first series' running maximum.
        firsts: So many last series are stored as each window's first value, and not its mean.
    """
    shape = (len(names), 1 if shared else len(scope.runs))

    def init() -> WindowState:
        extreme = np.array([np.full(shape, -np.inf), np.full(shape, np.inf)])
        start, span = np.full(extreme.shape, -1), np.full((*extreme.shape, 2), np.nan)
        return WindowState(windows.Buffer(), np.zeros(shape), 0.0, extreme, start, span, carry)

    def update(state: WindowState, samples: Samples) -> tuple[WindowState, list[Series]]:
        after, found = values(state.carry, samples)
        found, weights = np.asarray(found, np.float64), chunks.parts(samples.batch.chunk)[2]
        if weights is not None and not sums:
            found = np.where(weights > 0, found, 0) * weights
        columns = {"values": np.moveaxis(found, -1, 0), "weights": weights, "times": samples.clock}
        given = {name: column for name, column in columns.items() if column is not None}
        (buffer, segments), series = windows.push(state.buffer, scope.window, **given), []
        for segment in segments:
            # Its last samples also begin the next segment, which counts them.
            counted = windows.starts_per_segment(scope.window)
            state, settled = _settle(scope, names, state, segment, counted, sums, firsts)
            series += settled
        return state._replace(buffer=buffer, carry=after), series

    def result(state: WindowState, effort: Effort) -> tuple[list[Fields], list[Series]]:
        count, held = state.buffer.samples, state.buffer.held()
        state, series = _settle(scope, names, state, held, count - held.first, sums, firsts)
        count -= scope.config.tune_until
        means = state.total / (count if sums else state.weight or np.nan)

        def statistics(name: int, row: int) -> Statistics:
            found = zip(*(x[:, name, row].tolist() for x in state[3:6]), strict=True)
            highest, lowest = (Extreme(x, start, scores.Span.of(*span)) for x, start, span in found)
            return Statistics(float(means[name, row]), highest, lowest, state.weight / count)

        rows = [0 if shared else row for row in range(len(scope.runs))]
        return [
            fields({x: statistics(i, row) for i, x in enumerate(names)}) for row in rows
        ], series

    return Metric(init, update, result)


def _settle(
    scope: Scope,
    names: Sequence[str],
    before: WindowState,
    segment: windows.Segment,
    counted: int,
    sums: bool,
    firsts: int,
) -> tuple[WindowState, list[Series]]:
    """With the segment's windows, and the totals of its first `counted` samples."""
    # A fixed memory layout fixes the order of additions.
    values, window = np.ascontiguousarray(segment.columns["values"]), scope.window
    weights, times = segment.columns.get("weights"), segment.columns.get("times")
    own = slice(min(max(scope.config.tune_until - segment.first, 0), counted), counted)
    weight = before.weight + float(counted - own.start if weights is None else weights[own].sum())
    total = np.ascontiguousarray(np.moveaxis(values[own], 0, -1)).sum(axis=-1)
    state = before._replace(total=before.total + total, weight=weight)
    if len(values) < window:
        return state, []
    padded = windows.padded_length(len(values), window)
    found = windows.device_window_sums(values, window, padded)
    counts = segment.first + np.arange(len(found)) >= int(scope.config.burn_in)
    if not sums:  # A window without any weight has no mean.
        divisors = (
            np.full(len(found), window)
            if weights is None
            else windows.device_window_sums(weights, window, padded)
        )
        found = found / np.where(divisors > 0, divisors, np.nan)[:, None, None]
        counts = counts & (divisors > 0)
    # The lowest is the highest of the negated. Row 0 is the extreme so far, which wins a tie.
    signs = np.array([1.0, -1.0])[:, None, None]
    candidates = np.where(counts[:, None, None, None], signs * found[:, None], -np.inf)
    candidates = np.concatenate([[signs * before.extreme], candidates])
    place = candidates.argmax(axis=0)
    start = np.where(place == 0, before.start, segment.first + place - 1)
    extreme = signs * np.take_along_axis(candidates, place[None], axis=0)[0]
    state = state._replace(
        extreme=extreme, start=start, span=spans(before.span, segment, start, window)
    )
    columns = dict(zip(names, np.moveaxis(found, 0, -1), strict=True))
    for place in range(len(names) - firsts, len(names)):
        first = values[: len(found), place].T
        columns[names[place]] = (
            first
            if weights is None
            else first / np.where(weights > 0, weights, np.nan)[: len(found)]
        )
    if sums:
        columns["running_max"] = np.maximum.accumulate(candidates[:, 0, 0])[1:].T
    if times is not None:
        columns["time"] = times[: len(found)]
    return state, [scope.series(segment.first, columns)]


def spans(
    before: np.ndarray, segment: windows.Segment, starts: np.ndarray, window: int
) -> np.ndarray:
    """The first and last times of the windows from `starts`: anew, for those in the segment."""
    if len(times := segment.columns.get("times", ())) < window:
        return before
    ends = (starts - segment.first)[..., None] + [0, window - 1]
    inside = (ends[..., :1] >= 0) & (ends[..., 1:] < len(times))
    return np.where(inside, np.take(times, ends, mode="clip"), before)


def merged(series: Sequence[Series]) -> list[Series]:
    """The series of several metrics and updates, as one for each table and set of runs."""
    groups: dict[tuple[Any, ...], list[Series]] = {}
    for each in series:
        groups.setdefault((each.table, each.runs), []).append(each)
    result = []
    for parts in groups.values():
        starts = np.unique(np.concatenate([part.starts for part in parts]))
        columns: dict[str, np.ndarray] = {}
        for part in parts:
            for name, values in part.columns.items():
                if name not in columns:
                    columns[name] = np.full((len(part.runs), len(starts)), np.nan)
                columns[name][:, starts.searchsorted(part.starts)] = values
        result.append(parts[0]._replace(starts=starts, columns=columns))
    return result
