"""Regret as metrics: the certified interval of each run's worst window, and the theorems' bound."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import losses, theory
from rolling_regret._core import serialise
from rolling_regret.data.batch import Batch
from rolling_regret.metrics import scores
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, ScoredRun, Series
from rolling_regret.metrics.span import Span
from rolling_regret.metrics.windows import update_spans
from rolling_regret.models import linear
from rolling_regret.pipeline import target
from rolling_regret.regret import results, streaming, windows

BOUNDS = {"ogd": theory.ogd_bound, "convg_adam": theory.convg_adam_bound}
_UNSOLVED = (
    "The regret's interval is valid but wide, as the run was stopped before its latest windows "
    "were solved. Run the same command to go on."
)


@serialise.stored("tracker", "times", "span")
class RegretState(NamedTuple):
    """The tracker's state, the times of its unfinished segment, and those of each worst window."""

    tracker: streaming.TrackerState
    times: windows.Buffer
    span: np.ndarray


def certified_metric(scope: Scope) -> Metric | None:
    """Makes the metric of certified regret.

    The tracker has a row for each run, and then one for the mean loss of each set of seeds.
    """
    options = scope.regret
    if options is None:
        return None
    count = len(scope.runs)
    seed_sets = _find_seed_sets(scope)
    if not seed_sets:
        options = dataclasses.replace(options, families=_number_families(scope))

    def init() -> RegretState:
        span = np.full((count + len(seed_sets), 2), np.nan)
        return RegretState(streaming.TrackerState(), windows.Buffer(), span)

    def as_series(found: results.Windows) -> list[Series]:
        columns = {"regret_lower": found.lower[:count], "regret_upper": found.upper[:count]}
        return [scope.series(found.first, columns)]

    def update(state: RegretState, samples: Samples) -> tuple[RegretState, list[Series]]:
        losses = np.array([outputs.losses for outputs in samples.outputs], np.float64)
        losses = np.vstack([losses, *(losses[runs].mean(axis=0) for runs in seed_sets)])
        rows = samples.comparator_rows or samples.batch
        tracker, ended = streaming.update(options, state.tracker, losses, rows.chunk)
        times = state.times
        span = state.span
        if samples.clock is not None:
            times, segments = windows.push(times, scope.window, times=samples.clock)
            for segment in segments:
                span = update_spans(span, segment, tracker.worst.start, scope.window)
        return RegretState(tracker, times, span), as_series(ended)

    def result(state: RegretState, effort: Effort) -> tuple[list[Fields], list[Series]]:
        unsolved = effort == "none" and not options.comparator.closed_form
        within = dataclasses.replace(options, max_solves=0) if unsolved else options
        found = streaming.result(within, state.tracker, quick=effort == "quick" or unsolved)
        spans = update_spans(state.span, state.times.held(), found.worst.start, scope.window)
        worst = [
            _describe_worst(scope, found.worst, row, Span.of(*span))
            for row, span in enumerate(spans.tolist())
        ]
        expected = {
            run: scores.ExpectedRegret(len(runs), mean)
            for runs, mean in zip(seed_sets, worst[count:], strict=True)
            for run in runs
        }
        message = _UNSOLVED if unsolved and found.message else found.message
        spared = [] if unsolved else _find_spared(options, worst)
        fields: list[Fields] = []
        for run, own in enumerate(worst[:count]):
            # The message concerns the runs whose worst window is loose or, if there are none, all.
            is_concerned = not own.converged or found.worst.converged.all()
            if run in spared:
                is_concerned = False
            fields.append(
                {
                    "worst_regret": own,
                    "regret_message": message if is_concerned else None,
                    "expected_regret": expected.get(run),
                    "beats_ball": bool(found.domain and not options.domain and own.upper < 0),
                }
            )
        return fields, as_series(found)

    return Metric(init, update, result)


def _find_seed_sets(scope: Scope) -> list[list[int]]:
    """Finds the sets of runs that differ only in seed, on data that has its own."""
    sets: dict[str, list[int]] = {}
    for index, run in enumerate(scope.runs):
        if run.config.data.seed is not None:
            key = repr((run.learner, run.step_size, run.config.model_copy(update={"seed": 0})))
            sets.setdefault(key, []).append(index)
    return [runs for runs in sets.values() if len(runs) > 1]


def _number_families(scope: Scope) -> tuple[int, ...]:
    """Numbers the runs by learner and settings, if the worst loss alone picks the steps to show."""
    config = scope.config
    is_tuned_apart = config.tune_until or config.tune_seeds
    if config.rank_by != "worst_loss" or config.regret.every_window or is_tuned_apart:
        return ()
    keys = [repr((run.learner, run.config)) for run in scope.runs]
    return tuple(map(keys.index, keys))


def _find_spared(options: streaming.Options, worst: list[scores.WorstRegret]) -> list[int]:
    """Finds the runs that are loose by design: within `LOOSE_RTOL`, beside a step that is tight."""
    runs = list(zip(options.families, worst, strict=False))
    tight = {family for family, regret in runs if regret.converged}
    return [
        index
        for index, (family, regret) in enumerate(runs)
        if family in tight
        and regret.upper - regret.lower <= streaming.LOOSE_RTOL * abs(regret.lower)
    ]


def _describe_worst(
    scope: Scope, worst: results.Worst, row: int, span: Span | None
) -> scores.WorstRegret:
    assert scope.regret
    lower = worst.lower[row].item()
    noise = None
    if not scope.schema.weighted:
        optimum = worst.loss[row].item() - lower
        noise = regret_of_noise(scope.regret.comparator.model, scope.window, optimum)
    return scores.WorstRegret(
        lower=lower,
        upper=worst.upper[row].item(),
        start=worst.start[row].item(),
        converged=worst.converged[row].item(),
        span=span,
        noise=noise,
    )


def regret_of_noise(model: linear.Linear, window: int, least_loss: float) -> float | None:
    """Estimates the regret of a model that is right, in a window whose optimum is `least_loss`.

    The rules count every weight as free, so a penalty, a domain or redundant features make it less.
    They need a window that is well longer than the weights are many. Else there is none.
    """
    rows, width = model.shape
    loss = model.score_loss
    if model.penalised or width >= window:
        return None
    if isinstance(loss, losses.Squared):  # The optimum keeps 1 - width / window of the noise.
        return max(least_loss, 0) * width / (window - width)
    if isinstance(loss, losses.Logistic):  # Wilks's theorem.
        return width * (rows - 1) / 2
    return None


@serialise.stored("feature", "score", "label")
class Magnitudes(NamedTuple):
    """The largest `|z|_inf`, `|z|_inf |z|_1` and `|z|_inf |y|` of any row, times its weight."""

    feature: float = 0.0
    score: float = 0.0
    label: float = 0.0


def bound_metric(scope: Scope) -> Metric | None:
    """Makes the metric of B1 or B3, for runs in a box, with the gradient bound from the data."""
    if all(run.config.domain.kind != "box" for run in scope.runs):
        return None
    is_rescaled = not target.choose_transform(scope.schema, scope.config).keeps_losses

    def update(seen: Magnitudes, samples: Samples) -> tuple[Magnitudes, list[Series]]:
        if is_rescaled or samples.has_outliers:  # No theorem covers steps on other labels.
            return Magnitudes(math.inf, math.inf, math.inf), []
        new = _measure_rows(samples.comparator_rows or samples.batch)
        return Magnitudes._make(map(max, seen, new)), []

    def result(seen: Magnitudes, effort: Effort) -> tuple[list[Fields], list[Series]]:
        return [{"bound": _compute_bound(run, seen)} for run in scope.runs], []

    return Metric(Magnitudes, update, result)


def _measure_rows(batch: Batch) -> Magnitudes:
    sizes = abs(batch.features).astype(np.float64)
    largest = sizes.max(axis=1)
    if sparse.issparse(largest):
        largest = largest.toarray().ravel()
    largest = largest * batch.weights_or_ones
    labels = np.abs(batch.labels).reshape(batch.size, -1).max(axis=1)
    return Magnitudes(
        feature=float(largest.max()),
        score=float(np.max(largest * sizes.sum(axis=1))),
        label=float(np.max(largest * labels)),
    )


def _compute_bound(run: ScoredRun, seen: Magnitudes) -> float | None:
    """Computes the bound on every window's regret, if a theorem covers the run."""
    setting = find_setting(run, seen)
    if not (setting and run.rule and run.step_size):
        return None
    return BOUNDS[run.rule](setting, run.step_size)


def find_setting(run: ScoredRun, seen: Magnitudes) -> theory.Setting | None:
    """Finds the constants of the run's bound in `BOUNDS`, if that theorem covers it."""
    config = run.config
    is_plain = not (config.optimizer.clip or config.data.label_delay) and config.batch_size == 1
    if not (is_plain and config.domain.kind == "box" and run.rule in BOUNDS and run.step_size):
        return None
    convex = run.model.comparator()
    if convex is None or math.isinf(seen.feature):
        return None
    model = convex.linear
    if model.score_loss.slope_growth is None:
        return None
    constant, per_score, per_label = model.score_loss.slope_growth
    radius = config.domain.radius
    slope = constant * seen.feature + per_score * radius * seen.score + per_label * seen.label
    return theory.Setting(
        int(config.window),
        math.prod(model.shape),
        2 * radius,
        float(slope + model.l2 * radius),
        model.l2,
        config.optimizer.b1,
        config.optimizer.b2,
        config.optimizer.memory,
    )
