"""Finds reasons to doubt a comparison's answer, and says what to do about each."""

import math

from rolling_regret.report import wording
from rolling_regret.workdir import learning, ranking, summaries

# A window counts as fitted perfectly if the best fixed weights keep at most this share of its loss.
_PERFECT_FIT_SHARE = 1e-3
_PERFECT_FIT_SHARE_IF_NO_LOSS_IS_PROVEN = 0.01
_NEAR_TIE = 0.05  # Of a baseline's error. Its first few guesses alone can cost that much.
_USEFUL_AUC = 0.6
_BOUND_ROUNDING = 1e-5  # A gradient's norm may exceed a true bound by this share, in float32.
_FAR_COVERAGE = 0.5  # Of the share of labels on the quantile's rarer side.


def find_caveats(
    comparison: ranking.Comparison, data: summaries.DataDescription | None
) -> list[str]:
    """Finds what makes the whole result worthless, and so must come before it."""
    winner = comparison.winner
    if data is None or winner is None:
        return []
    run = winner.runs[0]
    classifies = bool(data.classes)
    lines = []
    if data.leak:
        lines.append(data.leak)

    names = _name_fair_baselines(winner, classifies)
    best = min(names, key=lambda key: winner.fair_error(key).mean, default=None)
    if best and winner.fair_error(best).mean <= winner.fair_error().mean:
        subject = "It" if run.logged else "The winner"
        error = wording.format_error(winner.fair_error().mean, run, classifies)
        baseline_error = wording.format_error(winner.fair_error(best).mean, run, classifies)
        lines.append(
            f"{subject} does not beat a naive baseline: its {_name_error(winner, classifies)} "
            f"is {error}, and {names[best]} gets {baseline_error}."
        )
    return lines


def find_warnings(
    comparison: ranking.Comparison, data: summaries.DataDescription | None
) -> list[str]:
    """Finds the lesser reasons to doubt the answer."""
    stored = []
    if data:
        stored += [data.label_warning, *(data.column_warnings or ())]
    stored += [run.scores.regret_warning for run in comparison.runs if run.scores]
    lines = [line for line in dict.fromkeys(stored) if line]

    winner = comparison.winner
    if winner is None or (data and data.label_warning):  # Such losses support no other advice.
        return lines
    lines += _check_baselines(winner, classifies=bool(data and data.classes))
    lines += _check_gradient_bounds(comparison)
    lines += _check_coverage(winner)
    lines += _check_same_loss(comparison)
    lines += _check_grid_edges(comparison)
    lines += _check_neighbouring_steps(comparison.steps_of(winner.family), winner)
    lines += _check_worst_window(winner.runs[0])
    return lines


def _check_baselines(winner: ranking.Contender, classifies: bool) -> list[str]:
    """Warns of a baseline that nearly ties, or has the better worst window.

    One that is better overall is among the caveats.
    """
    run = winner.runs[0]
    error = winner.fair_error()
    measure = _name_error(winner, classifies)

    def contrast(baseline_value: float, winner_value: float) -> str:
        return (
            f"{wording.format_error(baseline_value, run, classifies)} against "
            f"{wording.format_error(winner_value, run, classifies)}"
        )

    lines = []
    for key, name in _name_fair_baselines(winner, classifies).items():
        baseline = winner.fair_error(key)
        if (1 - _NEAR_TIE) * baseline.mean <= error.mean < baseline.mean:
            lines.append(
                f"A trivial baseline is about as good: {name} has much the same {measure} over "
                f"the whole stream, {contrast(baseline.mean, error.mean)}."
            )
        elif error.mean < baseline.mean and baseline.worst < error.worst:
            lines.append(
                f"A trivial baseline is better: {name} has a lower {measure} in its worst window, "
                f"{contrast(baseline.worst, error.worst)}."
            )
    return lines


def _name_fair_baselines(winner: ranking.Contender, classifies: bool) -> dict[str, str]:
    """Leaves out the majority if the winner ranks well, as it may never predict a rare class."""
    names = wording.baseline_names(winner.runs[0], classifies)
    if winner.mean(ranking.auc) >= _USEFUL_AUC:
        names.pop("running_guess", None)
    return names


def _name_error(winner: ranking.Contender, classifies: bool) -> str:
    name = wording.error_name(winner.runs[0], classifies)
    if winner.compares_without_outliers:
        return f"{name} without the outliers"
    return name


def _check_gradient_bounds(comparison: ranking.Comparison) -> list[str]:
    """Warns of learners that met larger gradients than the bound that sets their steps."""
    largest: dict[str, float] = {}
    for contender in comparison.contenders:
        for run in contender.runs:
            check = run.gradients
            if check and check.bound * (1 + _BOUND_ROUNDING) < check.largest < math.inf:
                largest[contender.name] = max(check.largest, largest.get(contender.name, 0))
    if not largest:
        return []
    figure = f"{_round_up(max(largest.values())):g}"
    return [
        f"{wording.join_with_and(list(largest))} met gradients of norm up to {figure}, above "
        "optimizer.gradient_bound, so the steps were too large and no guarantee holds. "
        f"Set --config.optimizer.gradient_bound={figure}."
    ]


def _round_up(value: float) -> float:
    """Rounds a positive number up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit


def _check_coverage(winner: ranking.Contender) -> list[str]:
    """Warns if a quantile's coverage is far from its aim."""
    aim = winner.runs[0].quantile
    coverage = winner.error().mean
    if aim and abs(coverage - aim) > _FAR_COVERAGE * min(aim, 1 - aim):
        return [
            f"A coverage of {coverage:.1%} is far from its aim. Small step_sizes, a small domain, "
            "a penalty, no intercept, or many equal labels can each cause that."
        ]
    return []


def _check_same_loss(comparison: ranking.Comparison) -> list[str]:
    """Warns if a sweep over models ranks losses that have different names."""
    runs = [contender.runs[0] for contender in comparison.contenders if contender.status == "ok"]
    losses = list(dict.fromkeys(run.loss for run in runs))
    if len(losses) > 1 and any("model.name" in run.overrides for run in runs):
        names = wording.join_with_and(losses)
        return [f"This ranking holds only if these are one and the same: {names}."]
    return []


def _check_grid_edges(comparison: ranking.Comparison) -> list[str]:
    """Warns of a best step size that is the smallest or the largest tried.

    A rival that is badly tuned makes the winner's lead too large, so every family counts.
    """
    at_edge: dict[str, list[str]] = {"smaller": [], "larger": []}
    for best in comparison.best_of_each:
        steps = comparison.steps_of(best.family)
        promising = _find_promising_step(best, steps)
        if len(steps) > 1 and promising is steps[0] and not _is_idle(promising):
            at_edge["smaller"].append(promising.name)
        if len(steps) > 1 and promising is steps[-1]:
            at_edge["larger"].append(promising.name)
    when = " before you compare learners" if len(comparison.best_of_each) > 1 else ""
    return [
        f"The best step size is at the edge of the grid for {'; '.join(names)}. "
        f"Try {side} step_sizes{when}."
        for side, names in at_edge.items()
        if names
    ]


def _is_idle(contender: ranking.Contender) -> bool:
    """Tells whether it loses just what its initial weights do, so that no smaller step can help."""
    ratio = contender.runs[0].loss_ratio or math.nan
    share = learning.CLEAR_LOSS_SHARE
    return not contender.has_learnt and share < ratio < 1 / share


def _find_promising_step(
    best: ranking.Contender, steps: list[ranking.Contender]
) -> ranking.Contender:
    """Returns the best step; or if that barely beats its initial weights, the least mean loss's."""
    ratio = best.runs[0].loss_ratio
    if not best.rank_by.startswith("worst") or not ratio or ratio < learning.CLEAR_LOSS_SHARE:
        return best
    finished = [step for step in steps if step.status == "ok"]
    return min(finished, key=lambda step: step.mean(ranking.without_outliers("mean_loss")))


def _check_neighbouring_steps(
    steps: list[ranking.Contender], winner: ranking.Contender
) -> list[str]:
    """Warns if a step size next to the winner's diverged."""
    index = steps.index(winner)
    lines = []
    for neighbour in steps[max(index - 1, 0) : index + 2]:
        if neighbour.status == "diverged":
            text = f"The neighbouring step size, {neighbour.step_size:.3g}, diverged"
            if len(neighbour.runs) > 1:
                text += f" on {wording.format_diverged_seeds(neighbour)} seeds"
            lines.append(f"{text}. A smaller step than the winner's is safer.")
    return lines


def _check_worst_window(run: summaries.RunSummary) -> list[str]:
    """Warns if the winner's worst window, or its regret, says little."""
    lines = []
    if run.scored.beats_ball:
        lines.append(
            "The regret is negative in every window, perhaps only because the comparator's "
            f"{run.comparator} is too small for this data. Raise regret.radius."
        )
    if _is_fitted_perfectly(run):
        lines.append(
            "Fixed weights fit the worst window perfectly, so regret equals window loss there. "
            "For a comparator that says more, set a longer window, or model.l2 for a linear model."
        )
    return lines


def _is_fitted_perfectly(run: summaries.RunSummary) -> bool:
    """Tells whether fixed weights have next to no loss in the worst window."""
    loss = run.scored.worst_loss.value
    regret = run.scored.worst_regret
    if not regret or not run.predicts or run.penalised:
        return False
    some_loss_is_proven = regret.upper < loss * (1 - 1e-9)
    if some_loss_is_proven:
        share = _PERFECT_FIT_SHARE
    else:
        share = _PERFECT_FIT_SHARE_IF_NO_LOSS_IS_PROVEN
    return loss > 0 and regret.lower >= loss * (1 - share)
