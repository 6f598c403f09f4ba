"""Regret as metrics: the certified interval of each run's worst window, and the theorems' bound."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import losses, theory
from rolling_regret._core import chunks
from rolling_regret.metrics import base, scores
from rolling_regret.models import linear
from rolling_regret.regret import results, tracking, windows

_BOUNDS = {"ogd": theory.ogd_bound, "convg_adam": theory.convg_adam_bound}
_UNSOLVED = (
    "The regret's interval is valid but wide, as the run was stopped before its latest windows "
    "were solved. Run the same command to go on."
)


class RegretState(NamedTuple):
    """The tracker's, the times of its unfinished segment, and those of each worst window."""

    tracker: tracking.TrackerState
    times: windows.Buffer
    span: np.ndarray


def certified(scope: base.Scope) -> base.Metric | None:
    """The tracker has a row for each run, and then one for the mean loss of each set of seeds."""
    if (options := scope.regret) is None:
        return None
    count, seeds = len(scope.runs), _seeds(scope)

    def init() -> RegretState:
        span = np.full((count + len(seeds), 2), np.nan)
        return RegretState(tracking.TrackerState(), windows.Buffer(), span)

    def series(found: results.Windows) -> list[base.Series]:
        columns = {"regret_lower": found.lower[:count], "regret_upper": found.upper[:count]}
        return [scope.series(found.first, columns)]

    def update(state: RegretState, samples: base.Samples) -> tuple[RegretState, list[base.Series]]:
        own = np.array([outputs.losses for outputs in samples.outputs], np.float64)
        rows = np.vstack([own, *(own[places].mean(axis=0) for places in seeds)])
        tracker, settled = tracking.update(options, state.tracker, rows, samples.batch.chunk)
        _, times, span = state
        if samples.clock is not None:
            times, segments = windows.push(times, scope.window, times=samples.clock)
            for segment in segments:
                span = base.spans(span, segment, tracker.worst.start, scope.window)
        return RegretState(tracker, times, span), series(settled)

    def result(
        state: RegretState, effort: base.Effort
    ) -> tuple[list[base.Fields], list[base.Series]]:
        unsolved = effort == "none" and not options.comparator.closed_form
        within = dataclasses.replace(options, max_solves=0) if unsolved else options
        found = tracking.result(within, state.tracker, quick=effort == "quick" or unsolved)
        span = base.spans(state.span, state.times.held(), found.worst.start, scope.window)
        worst = [_worst(scope, found.worst, row, times) for row, times in enumerate(span.tolist())]
        means = {
            place: scores.ExpectedRegret(len(places), mean)
            for places, mean in zip(seeds, worst[count:], strict=True)
            for place in places
        }
        message = _UNSOLVED if unsolved and found.message else found.message
        fields = [
            {
                "worst_regret": own,
                # It concerns the runs whose worst window is loose or, if there are none, all.
                "regret_message": None if own.converged > found.worst.converged.all() else message,
                "expected_regret": means.get(place),
                "beats_ball": bool(found.domain and not options.domain and own.upper < 0),
            }
            for place, own in enumerate(worst[:count])
        ]
        return fields, series(found)

    return base.Metric(init, update, result)


def _seeds(scope: base.Scope) -> list[list[int]]:
    """The places of the runs that differ only in seed, on data that has its own."""
    places: dict[str, list[int]] = {}
    for place, run in enumerate(scope.runs):
        if run.config.data.seed is not None:
            key = repr((run.learner, run.step_size, run.config.model_copy(update={"seed": 0})))
            places.setdefault(key, []).append(place)
    return [each for each in places.values() if len(each) > 1]


def _worst(
    scope: base.Scope, worst: results.Worst, row: int, times: list[float]
) -> scores.WorstRegret:
    assert scope.regret
    lower, upper, start, converged, loss = (
        x[row].item() for x in (worst.lower, worst.upper, worst.start, worst.converged, worst.loss)
    )
    model = scope.regret.comparator.model
    noise = None if scope.schema.weighted else regret_of_noise(model, scope.window, loss - lower)
    return scores.WorstRegret(lower, upper, start, converged, scores.Span.of(*times), noise)


def regret_of_noise(model: linear.Linear, window: int, least_loss: float) -> float | None:
    """The usual regret of a model that is right, in a window whose optimum is `least_loss`.

    The rules count every weight as free, so a penalty, a domain or redundant features make it less.
    They need a window that is well longer than the weights are many. Else there is none.
    """
    (rows, width), loss = model.shape, model.score_loss
    if model.penalised or width >= window:
        return None
    if isinstance(loss, losses.Squared):  # The optimum keeps 1 - width / window of the noise.
        return max(least_loss, 0) * width / (window - width)
    return width * (rows - 1) / 2 if isinstance(loss, losses.Logistic) else None  # Wilks's theorem.


def bound(scope: base.Scope) -> base.Metric | None:
    """B1 or B3, for runs in a box, with the gradient bound taken from the data."""
    if all(x.config.domain.kind != "box" for x in scope.runs):
        return None
    return base.Metric(
        lambda: np.zeros(3),
        lambda seen, samples: (np.maximum(seen, _extremes(samples.batch.chunk)), []),
        lambda seen, effort: ([{"bound": _bound(run, seen)} for run in scope.runs], []),
    )


def _extremes(chunk: chunks.Chunk) -> np.ndarray:
    """The largest `|z|_inf`, `|z|_inf |z|_1` and `|z|_inf |y|` of any sample, times its weight."""
    _, labels, weights = chunks.parts(chunk)
    sizes = abs(chunk[0]).astype(np.float64)
    largest = sizes.max(axis=1).toarray().ravel() if sparse.issparse(sizes) else sizes.max(axis=1)
    largest = largest if weights is None else largest * weights
    label = np.abs(labels).reshape(len(labels), -1).max(axis=1)
    return np.max([largest, largest * sizes.sum(axis=1), largest * label], axis=1)


def _bound(run: base.ScoredRun, seen: np.ndarray) -> float | None:
    """The bound on every window's regret, if a theorem covers the run."""
    name, step, config, model = run.rule, run.step_size, run.config, run.model
    plain = not (config.optimizer.clip or config.data.label_delay)
    plain &= config.batch_size == 1
    if not (plain and config.domain.kind == "box" and name in _BOUNDS and step):
        return None
    if (convex := model.comparator()) is None:
        return None
    model = convex.linear
    if model.score_loss.slope_growth is None:
        return None
    constant, per_score, per_label = model.score_loss.slope_growth
    radius = config.domain.radius
    slope = constant * seen[0] + per_score * radius * seen[1] + per_label * seen[2]
    setting = theory.Setting(
        int(config.window),
        math.prod(model.shape),
        2 * radius,
        float(slope + model.l2 * radius),
        model.l2,
        config.optimizer.b1,
        config.optimizer.b2,
        config.optimizer.memory,
    )
    return _BOUNDS[name](setting, step)
