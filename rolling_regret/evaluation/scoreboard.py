"""Window statistics of the runs that share a window and a comparator, and so their solves.

A scoreboard sums several series over every window: each run's loss, then each run's error, then
the baselines' errors, then any metrics, and last any sample weights, by which the errors and the
metrics are averaged. It settles them
in the same segments as the regret, and keeps only the totals. The windows at every `stride`
starts are handed back, as rows for the stored curves.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.evaluation import baseline, measures, noise
from rolling_regret.regret import results, tracking, windows
from rolling_regret.results import curves, records


class Plan(NamedTuple):
    """What stays fixed. `runs` are their numbers in the curves; `regret` is None if not wanted.

    If `timed`, the samples have times, and there is the baseline of one window ago. Each of
    `seeds` lists the places of some runs, whose mean loss also gets a regret.
    """

    runs: tuple[int, ...]
    window: int
    burn_in: int
    stride: int
    regret: tracking.Options | None
    measure: measures.Measure = measures.Measure()
    weighted: bool = False
    timed: bool = False
    metrics: tuple[str, ...] = ()
    seeds: tuple[tuple[int, ...], ...] = ()

    @property
    def baselines(self) -> tuple[str, ...]:
        return baseline.NAMES + (baseline.PERIOD_AGO,) * self.timed


class Totals(NamedTuple):
    """Per series: its sum, its worst window sum after the burn-in, and where that starts.

    With times, `spans` holds that window's first and last, and `regret_spans` those of each run's
    worst regret.
    """

    total: np.ndarray
    worst: np.ndarray
    start: np.ndarray
    spans: np.ndarray | None = None
    regret_spans: np.ndarray | None = None


@serialise.names(buffer="", totals="")
class ScoreboardState(NamedTuple):
    """The series' unsettled samples, the totals of the settled ones, and the regret's state."""

    buffer: windows.Buffer
    totals: Totals
    regret: tracking.TrackerState | None


def init(plan: Plan) -> ScoreboardState:
    """The state before any sample."""
    series = _error_series(plan).stop + plan.weighted
    totals = Totals(np.zeros(series), np.full(series, -np.inf), np.full(series, -1))
    if plan.timed:
        spans, regret_spans = (
            np.full((count, 2), np.nan) for count in (series, len(plan.runs) + len(plan.seeds))
        )
        totals = totals._replace(spans=spans, regret_spans=regret_spans)
    return ScoreboardState(
        windows.Buffer(), totals, tracking.TrackerState() if plan.regret else None
    )


def with_metrics(errors: np.ndarray, metrics: np.ndarray) -> np.ndarray:
    """For `update`, from `(runs, metrics, n)`. Negated, they also give their lowest windows."""
    return np.vstack([errors, *metrics, *-metrics])


def update(
    plan: Plan,
    state: ScoreboardState,
    losses: np.ndarray,
    errors: np.ndarray,
    chunk: chunks.Chunk,
    times: np.ndarray | None = None,
) -> tuple[ScoreboardState, list[curves.Rows]]:
    """Takes `(runs, n)` losses, and `(runs + baselines, n)` errors, on a chunk of `n` samples.

    Returns:
        The new state, and the curves' rows for each segment that the chunk completes.
    """
    tracked, regret = state.regret, None
    if plan.regret and tracked:
        means = [losses[list(places)].mean(axis=0) for places in plan.seeds]
        tracked, regret = tracking.update(plan.regret, tracked, np.vstack([losses, *means]), chunk)
    if plan.weighted:
        errors = np.vstack([np.where(chunk[2] > 0, errors, 0) * chunk[2], chunk[2]])
    columns = {"series": np.vstack([losses, errors]).T} | ({"times": times} if plan.timed else {})
    buffer, completed = windows.push(state.buffer, plan.window, **columns)
    totals, settled = state.totals, []
    for segment in completed:
        # Its last samples also begin the next segment, which counts them.
        counted = windows.starts_per_segment(plan.window)
        totals, rows = _settle(plan, totals, segment, regret, counted)
        if tracked:
            totals = _with_regret_spans(plan, totals, segment, np.asarray(tracked.worst.start))
        settled.append(rows)
    return ScoreboardState(buffer, totals, tracked), settled


def standing(
    plan: Plan, state: ScoreboardState, *, quick: bool
) -> tuple[list[records.Scores], curves.Rows] | None:
    """Each run's scores so far, and the curves' rows for the unfinished segment.

    None until there is a window after the burn-in. A `quick` look spends few solves on the regret.
    """
    samples = state.buffer.samples
    if samples < plan.window + plan.burn_in:
        return None
    regret = None
    if plan.regret and state.regret:
        regret = tracking.result(plan.regret, state.regret, quick=quick)
    counted = samples - state.buffer.first
    totals, rows = _settle(plan, state.totals, state.buffer.held(), regret, counted)
    if regret:
        totals = _with_regret_spans(plan, totals, state.buffer.held(), regret.worst.start)
    runs = len(plan.runs)
    means, errors = totals.total[:runs] / samples, _errors(plan, totals, samples)
    baselines = dict(zip(plan.baselines, errors[runs:], strict=False))
    scores = [
        records.Scores(
            mean_loss=float(means[row]),
            worst_loss=records.WorstLoss(
                float(totals.worst[row]), int(totals.start[row]), _span(totals.spans, row)
            ),
            worst_regret=_worst_regret(plan, totals, regret.worst, row) if regret else None,
            error=errors[row],
            baselines={} if plan.measure.quantile else baselines,
            regret_message=_message(regret, row) if regret else None,
            mean_weight=float(totals.total[-1] / samples) if plan.weighted else 1.0,
            metrics=_metrics(plan, errors, row) or None,
            expected_regret=_expected(plan, totals, regret.worst, row) if regret else None,
        )
        for row in range(runs)
    ]
    return scores, rows


def _error_series(plan: Plan) -> slice:
    """With the metrics."""
    runs = len(plan.runs)
    return slice(runs, 2 * runs * (1 + len(plan.metrics)) + len(plan.baselines))


def _metrics(plan: Plan, errors: list[records.Error], row: int) -> dict[str, records.Metric]:
    count, first = len(plan.metrics), len(plan.runs) + len(plan.baselines)
    own, negated = (errors[first + (x + row) * count :] for x in (0, len(plan.runs)))
    found = zip(plan.metrics, own, negated, strict=False)
    return {name: records.Metric(x.mean, 0 - y.worst, x.worst) for name, x, y in found}


def _expected(
    plan: Plan, totals: Totals, worst: results.Worst, row: int
) -> records.ExpectedRegret | None:
    for mean, places in enumerate(plan.seeds, len(plan.runs)):
        if row in places:
            return records.ExpectedRegret(len(places), _worst_regret(plan, totals, worst, mean))
    return None


def _errors(plan: Plan, totals: Totals, samples: int) -> list[records.Error]:
    """The runs', and then the baselines'."""
    weight = float(totals.total[-1] or np.nan) if plan.weighted else samples

    def error(row: int) -> records.Error:
        mean, worst = float(totals.total[row]) / weight, float(totals.worst[row]) / plan.window
        if not plan.measure.quantile:
            return records.Error(mean, worst)
        return records.Error(mean, worst, int(totals.start[row]), _span(totals.spans, row))

    return list(map(error, range(len(totals.total))[_error_series(plan)]))


def _worst_regret(
    plan: Plan, totals: Totals, worst: results.Worst, row: int
) -> records.WorstRegret:
    lower, upper, start, converged = (
        field[row].item() for field in (worst.lower, worst.upper, worst.start, worst.converged)
    )
    assert plan.regret
    least = worst.loss[row].item() - lower
    of_noise = (
        None if plan.weighted else noise.regret(plan.regret.comparator.model, plan.window, least)
    )
    return records.WorstRegret(
        lower, upper, start, converged, _span(totals.regret_spans, row), of_noise
    )


def _message(regret: results.Regret, row: int) -> str | None:
    """It concerns the runs whose worst window is loose or, if there are none, all of them."""
    converged = regret.worst.converged
    return regret.message if not converged[row] or converged.all() else None


def _settle(
    plan: Plan,
    before: Totals,
    segment: windows.Segment,
    regret: results.Windows | None,
    counted: int,
) -> tuple[Totals, curves.Rows]:
    """The totals with the segment's windows and its first `counted` samples, and its rows."""
    # A fixed memory layout fixes the order of additions.
    series = np.ascontiguousarray(segment.columns["series"], np.float64)
    sums = _window_sums(series, plan.window)
    starts = segment.first + np.arange(len(sums))
    counts = np.broadcast_to(starts[:, None] >= plan.burn_in, sums.shape).copy()
    if plan.weighted:  # A window without any weight has no error.
        sums, has_weight = sums.copy(), sums[:, -1:] > 0
        sums[:, _error_series(plan)] *= plan.window / np.where(has_weight, sums[:, -1:], np.nan)
        counts[:, _error_series(plan)] &= has_weight
    # Row 0 is the worst of the earlier segments, which therefore wins a tie.
    candidates = np.vstack([before.worst, np.where(counts, sums, -np.inf)])
    place = _badness(plan, candidates).argmax(axis=0)
    totals = Totals(
        total=before.total + series[:counted].sum(axis=0),
        worst=np.take_along_axis(candidates, place[None], axis=0)[0],
        start=np.where(place == 0, before.start, segment.first + place - 1),
        regret_spans=before.regret_spans,
    )
    totals = totals._replace(spans=_spans(plan, before.spans, segment, totals.start))
    worst_so_far = np.maximum.accumulate(candidates[:, : len(plan.runs)])[1:]
    kept = starts % plan.stride == 0
    times = segment.columns["times"][: len(kept)][kept] if plan.timed else None
    return totals, _rows(plan, starts[kept], sums[kept].T, worst_so_far[kept].T, regret, times)


def _spans(
    plan: Plan, before: np.ndarray | None, segment: windows.Segment, starts: np.ndarray
) -> np.ndarray | None:
    """With the times of those windows that lie in this segment."""
    if before is None or len(times := segment.columns["times"]) < plan.window:
        return before
    ends = (starts - segment.first)[:, None] + [0, plan.window - 1]
    inside = (ends[:, :1] >= 0) & (ends[:, 1:] < len(times))
    return np.where(inside, times.take(ends, mode="clip"), before)


def _with_regret_spans(
    plan: Plan, totals: Totals, segment: windows.Segment, starts: np.ndarray
) -> Totals:
    return totals._replace(regret_spans=_spans(plan, totals.regret_spans, segment, starts))


def _span(spans: np.ndarray | None, row: int) -> records.Span | None:
    return None if spans is None else records.Span.of(*spans[row].tolist())


def _badness(plan: Plan, sums: np.ndarray) -> np.ndarray:
    """The sums; but a coverage is as bad as it is far from its quantile, on either side."""
    if plan.measure.quantile is None:
        return sums
    distance = np.abs(sums - plan.measure.quantile * plan.window)
    is_coverage = np.arange(sums.shape[1]) >= len(plan.runs)
    return np.where(is_coverage & (sums > -np.inf), distance, sums)


def _window_sums(series: np.ndarray, window: int) -> np.ndarray:
    """`(windows, series)`, where there may be no window."""
    if len(series) < window:
        return series[:0]
    return windows.device_window_sums(series, window, windows.padded_length(len(series), window))


def _rows(
    plan: Plan,
    starts: np.ndarray,
    sums: np.ndarray,
    worst_so_far: np.ndarray,
    regret: results.Windows | None,
    times: np.ndarray | None,
) -> curves.Rows:
    """The stored columns, from `(series, windows)` sums."""
    loss = sums[: len(plan.runs)]
    ends = np.cumsum([len(loss), len(plan.baselines), len(loss) * len(plan.metrics)])
    error, baseline_errors, metrics, _ = np.split(sums[_error_series(plan)], ends)
    columns = {"window_loss": loss, "running_max": worst_so_far, "error": error / plan.window}
    for name, total in zip(plan.baselines, baseline_errors, strict=True):
        total = np.nan if plan.measure.quantile else total
        columns[f"{name}_error"] = np.broadcast_to(total / plan.window, loss.shape)
    if regret:
        columns["regret_lower"] = regret.lower[: len(loss), starts - regret.first]
        columns["regret_upper"] = regret.upper[: len(loss), starts - regret.first]
    if times is not None:
        columns["time"] = np.broadcast_to(times, loss.shape)
    for place, name in enumerate(plan.metrics):
        columns[curves.metric_column(name)] = metrics[place :: len(plan.metrics)] / plan.window
    columns = dict.fromkeys(curves.COLUMNS, np.full_like(loss, np.nan)) | columns
    values = np.array(list(columns.values()))
    values = np.where(np.isfinite(values), values, np.nan)
    return curves.Rows(plan.runs, plan.stride, starts, values, tuple(columns))
