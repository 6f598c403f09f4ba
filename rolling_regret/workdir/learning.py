"""Tells which runs have not learnt, so that a ranking by the worst window can pass them over.

A learner that barely moves has no bad spells. Under the hinge loss, zero weights lose just 1 a
sample, which is less than a good learner loses after a change. Such a run is known by doing more
like a trivial predictor than like the best run, where the best is clearly better than trivial.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret.workdir import summaries

# The best run is clearly better than a trivial predictor below these shares of its figure. The
# error needs the wider margin: no learner aims at an error rate, and a rare class makes it noisy.
CLEAR_LOSS_SHARE = 0.9
_CLEAR_ERROR_SHARE = 0.75


class Standing(NamedTuple):
    """How a run did beside the trivial predictors, without any outliers. NaN where unknown.

    Attributes:
        loss: Its mean loss, and `initial_loss` that of its initial weights.
        error: Its mean error, and `baseline_error` that of the running mean or majority.
    """

    loss: float
    initial_loss: float
    error: float
    baseline_error: float


def find_learnt(
    contenders: Sequence[Sequence[summaries.RunSummary]], *, for_tuning: bool = False
) -> list[bool]:
    """Tells which of one problem's contenders have learnt.

    Args:
        contenders: The seeds of each.
        for_tuning: Whether to go by the rows before `tune_until`, where that is set.
    """
    standings = []
    for seeds in contenders:
        by_seed = [_measure_standing(run, for_tuning and run.tune_until > 0) for run in seeds]
        standings.append(Standing(*map(statistics.fmean, zip(*by_seed, strict=True))))
    return [_has_learnt(own, standings) for own in standings]


def _measure_standing(run: summaries.RunSummary, before_tune_until: bool) -> Standing:
    """Reads a run's standing from its summary, on the rows that it is judged or tuned on."""
    if run.scores is None or run.logged:
        return Standing(math.nan, math.nan, math.nan, math.nan)
    scores = run.scores
    others = scores.without_outliers or {}
    mean_loss = others.get("mean_loss", scores.mean_loss)
    initial_loss = mean_loss / run.loss_ratio if run.loss_ratio else math.nan
    baseline_error = math.nan
    if run.predicts and "running_guess" in scores.baselines:
        baseline_error = others.get("running_guess_error", scores.baselines["running_guess"].mean)
    if before_tune_until:
        early = scores.tuning or {}
        loss = early.get("mean_loss", math.nan)
        return Standing(loss, initial_loss, early.get("error", math.nan), baseline_error)

    # The means include the burn-in. A slow starter shows by its worst window that it has learnt.
    loss = min(mean_loss, others.get("worst_loss", scores.worst_loss.value) / run.window)
    error = min(others.get("error", scores.error.mean), scores.error.worst)
    return Standing(loss, initial_loss, error, baseline_error)


def _has_learnt(own: Standing, rivals: Sequence[Standing]) -> bool:
    """Tells whether a run is nearer to the best of its rivals than to the trivial predictors."""
    best_loss = _min_known([rival.loss for rival in rivals])
    best_error = _min_known([rival.error for rival in rivals])
    if _is_nearer_trivial(own.loss, best_loss, own.initial_loss, CLEAR_LOSS_SHARE):
        return False
    # The loss is what is ranked, so the run with the least is never passed over for its error.
    if own.loss <= best_loss:
        return True
    return not _is_nearer_trivial(own.error, best_error, own.baseline_error, _CLEAR_ERROR_SHARE)


def _is_nearer_trivial(own: float, best: float, trivial: float, clear_share: float) -> bool:
    return best < clear_share * trivial and own > (best + trivial) / 2


def _min_known(values: list[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)
