"""Window statistics of the runs that share a window and a comparator, and so their solves.

A scoreboard sums several series over every window: each run's loss, then each run's error, then
the baselines' errors, and last any sample weights, by which the errors are averaged. It settles
them in the same segments as the regret, and keeps only the totals. The windows at every `stride`
starts are handed back, as rows for the stored curves.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret import chunks, serialise
from rolling_regret.evaluation import baseline, measures
from rolling_regret.regret import outcome, segments, tracking, windows
from rolling_regret.results import curves, records


class Plan(NamedTuple):
    """What stays fixed. `runs` are their numbers in the curves; `regret` is None if not wanted."""

    runs: tuple[int, ...]
    window: int
    burn_in: int
    stride: int
    regret: tracking.Plan | None
    measure: measures.Measure = measures.Measure()
    weighted: bool = False


class Totals(NamedTuple):
    """Per series: its sum, its worst window sum after the burn-in, and where that starts."""

    total: np.ndarray
    worst: np.ndarray
    start: np.ndarray


@serialise.names(buffer="", totals="")
class ScoreboardState(NamedTuple):
    """The series' unsettled samples, the totals of the settled ones, and the regret's state."""

    buffer: segments.Buffer
    totals: Totals
    regret: tracking.TrackerState | None


def init(plan: Plan) -> ScoreboardState:
    """The state before any sample."""
    series = 2 * len(plan.runs) + len(baseline.NAMES) + plan.weighted
    totals = Totals(np.zeros(series), np.full(series, -np.inf), np.full(series, -1))
    return ScoreboardState(segments.Buffer(), totals, plan.regret and tracking.TrackerState())


def update(
    plan: Plan, state: ScoreboardState, losses: np.ndarray, errors: np.ndarray, chunk: chunks.Chunk
) -> tuple[ScoreboardState, list[curves.Rows]]:
    """Takes `(runs, n)` losses, and `(runs + baselines, n)` errors, on a chunk of `n` samples.

    Returns:
        The new state, and the curves' rows for each segment that the chunk completes.
    """
    tracked, regret = state.regret, None
    if plan.regret and tracked:
        tracked, regret = tracking.update(plan.regret, tracked, losses, chunk)
    if plan.weighted:
        errors = np.vstack([np.where(chunk[2] > 0, errors, 0) * chunk[2], chunk[2]])
    series = np.vstack([losses, errors]).T
    buffer, completed = segments.push(state.buffer, plan.window, series=series)
    totals, settled = state.totals, []
    for segment in completed:
        # Its last samples also begin the next segment, which counts them.
        counted = segments.starts_per_segment(plan.window)
        totals, rows = _settle(plan, totals, segment, regret, counted)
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
    runs = len(plan.runs)
    means, errors = totals.total[:runs] / samples, _errors(plan, totals, samples)
    baselines = dict(zip(baseline.NAMES, errors[runs:], strict=True))
    scores = [
        records.Scores(
            mean_loss=float(means[row]),
            worst_loss=records.WorstLoss(float(totals.worst[row]), int(totals.start[row])),
            worst_regret=_worst_regret(regret.worst, row) if regret else None,
            error=errors[row],
            baselines={} if plan.measure.quantile else baselines,
            regret_message=_message(regret, row) if regret else None,
        )
        for row in range(runs)
    ]
    return scores, rows


def _error_series(plan: Plan) -> slice:
    return slice(len(plan.runs), 2 * len(plan.runs) + len(baseline.NAMES))


def _errors(plan: Plan, totals: Totals, samples: int) -> list[records.Error]:
    """The runs', and then the baselines'."""
    total, worst, start = (field[_error_series(plan)].tolist() for field in totals)
    weight = float(totals.total[-1] or np.nan) if plan.weighted else samples
    return [
        records.Error(x / weight, y / plan.window, place if plan.measure.quantile else None)
        for x, y, place in zip(total, worst, start, strict=True)
    ]


def _worst_regret(worst: outcome.Worst, row: int) -> records.WorstRegret:
    fields = (worst.lower, worst.upper, worst.start, worst.converged)
    return records.WorstRegret(*(field[row].item() for field in fields))


def _message(regret: outcome.Regret, row: int) -> str | None:
    """It concerns the runs whose worst window is loose or, if there are none, all of them."""
    converged = regret.worst.converged
    return regret.message if not converged[row] or converged.all() else None


def _settle(
    plan: Plan,
    before: Totals,
    segment: segments.Segment,
    regret: outcome.Windows | None,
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
    )
    worst_so_far = np.maximum.accumulate(candidates[:, : len(plan.runs)])[1:]
    kept = starts % plan.stride == 0
    return totals, _rows(plan, starts[kept], sums[kept].T, worst_so_far[kept].T, regret)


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
    return windows.device_window_sums(series, window, segments.capacity(len(series), window))


def _rows(
    plan: Plan,
    starts: np.ndarray,
    sums: np.ndarray,
    worst_so_far: np.ndarray,
    regret: outcome.Windows | None,
) -> curves.Rows:
    """The stored columns, from `(series, windows)` sums."""
    loss = sums[: len(plan.runs)]
    error, baseline_errors = np.split(sums[_error_series(plan)], [len(plan.runs)])
    columns = {"window_loss": loss, "running_max": worst_so_far, "error": error / plan.window}
    for name, total in zip(baseline.NAMES, baseline_errors, strict=True):
        total = np.nan if plan.measure.quantile else total
        columns[f"{name}_error"] = np.broadcast_to(total / plan.window, loss.shape)
    if regret:
        columns["regret_lower"] = regret.lower[:, starts - regret.first]
        columns["regret_upper"] = regret.upper[:, starts - regret.first]
    unknown = np.full_like(loss, np.nan)
    values = np.array([columns.get(name, unknown) for name in curves.COLUMNS])
    return curves.Rows(
        plan.runs, plan.stride, starts, np.where(np.isfinite(values), values, np.nan)
    )
