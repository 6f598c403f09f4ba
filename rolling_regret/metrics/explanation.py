"""The metric that says why each run's worst window was bad. docs/explain.md has the method.

No row is kept for it beyond the unfinished segment. So a window is examined as soon as it becomes
a run's worst, and its cause is decided at the end, when it is known what a usual window is like.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import pytrees, serialise
from rolling_regret.data.schema import Schema
from rolling_regret.metrics import evidence, measures, scores
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.metrics.evidence import Evidence
from rolling_regret.metrics.windows import MIN_WINDOWS
from rolling_regret.regret import windows

_WINDOWS_PER_STRETCH = 3  # One before the worst, and up to one after it.
_MAX_SAMPLED = 256
# A run has two worst windows: among those of the start, and among the later ones.
_EARLY = 0
_LATER = 1


@serialise.stored("buffer", "worst", "calm_loss", "sampled", "stride")
class ExplanationState(NamedTuple):
    """The unfinished segment, and what is known of the windows before it.

    Attributes:
        worst: The evidence of each run's two worst windows, on the leading axes `(2, runs)`.
        calm_loss: The least mean loss that fixed weights have had in any stretch that was fitted.
        sampled: `(windows, runs, 3)`: `measure_window` of every window whose start is a multiple
            of `stride`, which doubles as they grow many.
    """

    buffer: windows.Buffer
    worst: Evidence
    calm_loss: float
    sampled: np.ndarray
    stride: int


def metric(scope: Scope) -> Metric | None:
    """Makes the metric, for learners that predict the label, unless regret is turned off."""
    predicts = all(measures.predicts(run.model) for run in scope.runs)
    if not (scope.config.regret.enabled and predicts) or all(run.logged for run in scope.runs):
        return None
    count = len(scope.runs)
    length = _WINDOWS_PER_STRETCH * scope.window

    def init() -> ExplanationState:
        worst = jax.tree.map(lambda x: np.full((2, count, *np.shape(x)), x), Evidence())
        sampled = np.zeros((0, count, len(evidence.Typical._fields)))
        return ExplanationState(
            windows.Buffer(), worst, math.inf, sampled, max(scope.window // 4, 1)
        )

    def update(state: ExplanationState, samples: Samples) -> tuple[ExplanationState, list[Series]]:
        buffer, segments = windows.push(state.buffer, length, **_read_columns(scope, samples))
        for segment in segments:
            end = segment.first + scope.window + windows.starts_per_segment(length)
            state = _add_segment(scope, state, segment, end)
        return state._replace(buffer=buffer), []

    def result(state: ExplanationState, effort: Effort) -> tuple[list[Fields], list[Series]]:
        samples = state.buffer.samples
        state = _add_segment(scope, state, state.buffer.held(), samples - scope.window + 1)
        return [{"explanation": _explain(scope, state, run, samples)} for run in range(count)], []

    return Metric(init, update, result)


def _read_columns(scope: Scope, samples: Samples) -> windows.Columns:
    """Takes raw features, since scaling that follows the data would look like drift."""
    learnt = samples.learnt or samples.batch
    has_weight = learnt.weights_or_ones > 0
    features = samples.raw
    if not has_weight.any():
        features = samples.batch.features[:, : features.shape[1]]
    elif not has_weight.all():  # Such rows have no raw features, so a neighbour's stand in.
        features = features[np.maximum(np.cumsum(has_weight) - 1, 0)]
    # A series' lags are in the units that its labels are learnt in.
    labels = learnt.labels if scope.schema.automatic else samples.batch.labels
    losses = np.array([outputs.losses for outputs in samples.outputs], np.float64).T
    return {"features": features, "labels": labels, "counts": has_weight, "losses": losses}


def _add_segment(
    scope: Scope, state: ExplanationState, segment: windows.Segment, end: int
) -> ExplanationState:
    """Takes in a segment's windows that start before `end`, but for those of the segment before."""
    window = scope.window
    begin = segment.first + window if segment.first else 0
    starts = np.arange(begin, end)
    losses = segment.columns["losses"]
    totals = windows.window_sums(losses, window, axis=0)[starts - segment.first]
    is_judged = starts >= int(scope.config.burn_in)

    def losses_from(start: int) -> np.ndarray:
        return losses[start - segment.first :][:window].T

    stretch_around = _make_stretches(scope, segment)
    worst = jax.tree.map(np.copy, state.worst)
    calm_loss = state.calm_loss
    if not segment.first:
        calm_loss = stretch_around(0).calm_loss
    for slot, is_own in ((_EARLY, starts < window), (_LATER, starts >= window)):
        candidates = np.where((is_own & is_judged)[:, None], totals, -np.inf)
        highest = candidates.max(axis=0, initial=-np.inf)
        for run in np.flatnonzero(np.isfinite(highest) & (highest > worst.loss[slot])):
            start = int(starts[candidates[:, run].argmax()])
            found = stretch_around(start).examine(losses_from(start)[run], start, calm_loss)
            for field, value in zip(worst, found, strict=True):
                field[slot, run] = value

    sampled = state.sampled
    stride = state.stride
    with np.errstate(invalid="ignore", over="ignore"):  # A run may have diverged.
        for start in starts[starts % state.stride == 0].tolist():
            if start % stride == 0:
                sampled = np.concatenate([sampled, [evidence.measure_window(losses_from(start))]])
            if len(sampled) > _MAX_SAMPLED:
                sampled = sampled[::2]
                stride *= 2
    return ExplanationState(state.buffer, worst, calm_loss, sampled, stride)


def _make_stretches(scope: Scope, segment: windows.Segment) -> Callable[[int], evidence.Stretch]:
    """Makes the function that fits the rows around a window. Nearby windows share a fit."""
    window = scope.window
    spacing = max(window // 2, 1)
    columns = segment.columns

    @functools.cache
    def fit(begin: int) -> evidence.Stretch:
        rows = begin + np.flatnonzero(columns["counts"][begin:][: _WINDOWS_PER_STRETCH * window])
        num_classes = len(scope.schema.classes or ())
        features = columns["features"][rows]
        return evidence.Stretch(
            features, columns["labels"][rows], segment.first + rows, num_classes
        )

    return lambda start: fit(max(start - segment.first - window, 0) // spacing * spacing)


def _explain(
    scope: Scope, state: ExplanationState, run: int, samples: int
) -> scores.Explanation | None:
    """Explains the worst window. A later one with a cause comes before a mere start."""
    if not np.isfinite(state.sampled[:, run]).all():
        return None
    typical = evidence.find_typical(state.sampled[:, run])
    early, later = (pytrees.take(state.worst, (slot, run)) for slot in (_EARLY, _LATER))

    def explain(found: Evidence) -> scores.Explanation:
        cause = evidence.decide(found, typical, scope.window, samples)
        moved = {}
        if cause == "drift":
            moved = _name_moves(scope.schema, found)
        is_unusual = evidence.is_beyond_chance(found, typical, samples / scope.window)
        reason = _describe(scope, cause, found, moved, is_unusual)
        if cause == "none" and samples < 2 * scope.window:
            reason = "cannot be explained, as the stream is too short to show a usual window"
        text = f"The window from sample {found.start:,} {reason}."
        return scores.Explanation(int(found.start), cause, moved, text)

    if not math.isfinite(max(early.loss, later.loss)):
        return None
    if later.loss > early.loss:
        return explain(later)
    first = explain(early)
    if not math.isfinite(later.loss):
        return first
    second = explain(later)
    if first.cause == "start" and second.cause not in ("start", "none"):
        return second
    if samples < MIN_WINDOWS * scope.window:
        return first
    # The report may rank by the later window, so the text covers both.
    afterwards = second.text.removeprefix("The ")
    return dataclasses.replace(first, text=f"{first.text} After the start, the {afterwards}")


def _name_moves(schema: Schema, found: Evidence) -> dict[str, float]:
    moves = zip(found.features.tolist(), found.changes.tolist(), strict=True)
    return {
        _name_feature(schema, feature): change
        for feature, change in moves
        if feature != evidence.NO_FEATURE
    }


def _describe(
    scope: Scope, cause: scores.Cause, found: Evidence, moved: dict[str, float], is_unusual: bool
) -> str:
    if cause == "start":
        return "was bad as the learner had only begun to learn"
    if cause == "outlier":
        count = evidence.count_few(scope.window)
        rows = "its worst row makes" if count == 1 else f"its {count:,} worst rows make"
        return f"was bad for its outliers: {rows} {found.few / found.loss:.0%} of its loss"
    if cause == "noise":
        return "was noisy: fixed weights also did worse there than elsewhere"
    if cause == "drift":
        return f"had drift: {_describe_move(scope.schema, found, moved)}"
    if is_unusual:
        return "was worse than usual, but shows no drift, noise or outliers"
    return "was within the usual variation between windows"


def _describe_move(schema: Schema, found: Evidence, moved: dict[str, float]) -> str:
    changes = [
        f"{name!r} {'rose' if change > 0 else 'fell'} by {abs(change):.2g}"
        for name, change in moved.items()
    ]
    text = "the best weights"
    if schema.classes:
        text += f" for the class {schema.classes[found.output]!r}"
    elif schema.outputs:
        text += f" for output {found.output}"
    text += " moved"
    if changes:
        text += f". On standardised features, the weight of {', that of '.join(changes)}"
    if found.partner != evidence.NO_FEATURE:
        partner = _name_feature(schema, int(found.partner))
        text += f". The first is much like {partner!r}, so either may be to blame"
    return text


def _name_feature(schema: Schema, feature: int) -> str:
    if feature == evidence.INTERCEPT:
        return "(intercept)"
    return schema.name_feature(feature)
