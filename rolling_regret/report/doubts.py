"""Reasons to doubt a comparison's answer, each with what to do about it."""

from rolling_regret.report import wording
from rolling_regret.report.findings import baseline_names, error_name, error_text, share_of_seeds
from rolling_regret.workdir import ranking, records

_SEPARABLE_SHARE = 1e-3
_NEAR_TIE = 0.05  # Of a baseline's error. Its first few guesses alone can cost that much.
_FAR_COVERAGE = 0.5  # Of the share of labels on the quantile's rarer side.


def warnings(comparison: ranking.Comparison, data: records.DataDescription | None) -> list[str]:
    """Reasons to doubt the answer, each with what to do about it."""
    scores = [run.scores for each in comparison.contenders for run in each.runs if run.scores]
    of_data = [data.label_warning, *(data.column_warnings or ())] if data else []
    lines = list(dict.fromkeys(filter(None, [*of_data, *(x.regret_warning for x in scores)])))
    winner = comparison.winner
    if winner is None or (data and data.label_warning):  # Such losses support no other advice.
        return lines
    run = winner.runs[0]
    lines += _baseline_warnings(winner, bool(data and data.classes))
    lines += _coverage_warnings(winner)
    lines += _loss_warnings(comparison)
    lines += _edge_warnings(comparison)
    lines += _neighbour_warnings(comparison.steps_of(winner.family), winner)
    if (
        not (run.burn_in or run.logged)
        and run.scored.worst_loss.start < run.window / 2 < run.samples / 4
    ):
        lines.append(
            "The worst window is only the cold start. To judge the stream after it, set burn_in, "
            f"such as --config.burn_in={run.window}."
        )
    if run.scored.beats_ball:
        lines.append(
            f"The regret is negative in every window, perhaps only because the comparator's "
            f"{run.comparator} is too small for this data. Raise regret.radius."
        )
    if _is_separable(run):
        lines.append(
            "Fixed weights fit the worst window perfectly, so regret equals window loss there. "
            "For a comparator that says more, set a longer window, or model.l2 for a linear model."
        )
    return lines


def caveats(comparison: ranking.Comparison, data: records.DataDescription | None) -> list[str]:
    """What makes the whole result worthless, and so must come before it."""
    if not data or not (winner := comparison.winner):
        return []
    run, lines = winner.runs[0], [data.leak] if data.leak else []
    names, classifies = baseline_names(run, bool(data.classes)), bool(data.classes)
    best = min(names, key=lambda name: winner.error(name).mean, default=None)
    if best and winner.error(best).mean <= winner.error().mean:
        ours, theirs = (error_text(winner.error(x).mean, run, classifies) for x in (None, best))
        lines.append(
            f"{'It' if run.logged else 'The winner'} does not beat a naive baseline: its "
            f"{error_name(run, classifies)} is {ours}, and {names[best]} gets {theirs}."
        )
    return lines


def _baseline_warnings(winner: ranking.Contender, classifies: bool) -> list[str]:
    run = winner.runs[0]
    own, measure, lines = winner.error(), error_name(run, classifies), []
    for key, name in baseline_names(run, classifies).items():
        baseline = winner.error(key)
        verdict = f"is better: {name} has a lower {measure}"
        where, theirs, ours = "over the whole stream", baseline.mean, own.mean
        if theirs > ours >= (1 - _NEAR_TIE) * theirs:
            verdict = f"is about as good: {name} has much the same {measure}"
        elif ours < theirs and baseline.worst < own.worst:
            where, theirs, ours = "in its worst window", baseline.worst, own.worst
        else:  # A better one is among the caveats.
            continue
        lines.append(
            f"A trivial baseline {verdict} {where}, "
            f"{error_text(theirs, run, classifies)} against {error_text(ours, run, classifies)}."
        )
    return lines


def _coverage_warnings(winner: ranking.Contender) -> list[str]:
    aim, coverage = winner.runs[0].quantile, winner.error().mean
    if not (aim and abs(coverage - aim) > _FAR_COVERAGE * min(aim, 1 - aim)):
        return []
    return [
        f"A coverage of {coverage:.1%} is far from its aim. Small step_sizes, a small domain, a "
        "penalty, no intercept, or many equal labels can each cause that."
    ]


def _loss_warnings(comparison: ranking.Comparison) -> list[str]:
    runs = [each.runs[0] for each in comparison.contenders if each.status == "ok"]
    losses = list(dict.fromkeys(run.loss for run in runs))
    if not (losses[1:] and any("model.name" in run.overrides for run in runs)):
        return []
    return [f"This ranking holds only if these are one and the same: {wording.joined(losses)}."]


def _edge_warnings(comparison: ranking.Comparison) -> list[str]:
    """A rival that is badly tuned makes the winner's lead too large, so every family counts."""
    grids = [(best, comparison.steps_of(best.family)) for best in comparison.best_of_each]
    lines = []
    for side, end in (("smaller", 0), ("larger", -1)):
        if names := [best.name for best, steps in grids if len(steps) > 1 and steps[end] is best]:
            lines.append(
                f"The best step size is at the edge of the grid for {'; '.join(names)}. "
                f"Try {side} step_sizes" + (" before you compare learners." if grids[1:] else ".")
            )
    return lines


def _neighbour_warnings(steps: list[ranking.Contender], winner: ranking.Contender) -> list[str]:
    place = steps.index(winner)
    return [
        f"The neighbouring step size, {neighbour.step_size:.3g}, diverged"
        + (f" on {share_of_seeds(neighbour)} seeds" if len(neighbour.runs) > 1 else "")
        + ". A smaller step than the winner's is safer."
        for neighbour in steps[max(place - 1, 0) : place + 2]
        if neighbour.status == "diverged"
    ]


def _is_separable(run: records.RunSummary) -> bool:
    loss, regret = run.scored.worst_loss.value, run.scored.worst_regret
    if not regret or not run.predicts or run.penalised:
        return False
    share = _SEPARABLE_SHARE if regret.upper < loss * (1 - 1e-9) else 0.01
    return loss > 0 and regret.lower >= loss * (1 - share)
