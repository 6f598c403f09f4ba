"""Makes the table that ranks a comparison's contenders, and the one that describes its data."""

import math

from rolling_regret._core import errors
from rolling_regret.metrics.scores import Scores
from rolling_regret.report import blocks, wording
from rolling_regret.workdir import ranking, summaries

_MAX_CLASSES_SHOWN = 12


def make_ranking_table(comparison: ranking.Comparison, classifies: bool) -> blocks.Table:
    """Makes a row for each contender, and leaves out the columns that are empty."""
    rows = [_format_row(contender, classifies) for contender in comparison.contenders]
    passed_over = {contender.index for contender in comparison.passed_over}
    for contender, row in zip(comparison.contenders, rows, strict=True):
        row["note"] = "has not learnt" if contender.index in passed_over else ""
    # The fullest rows set the order of the columns.
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    headings = [name for name in names if any(row.get(name) for row in rows)]
    cells = [[row.get(name, "") for name in headings] for row in rows]
    return blocks.Table(headings, cells, "ranked")


def _format_row(contender: ranking.Contender, classifies: bool) -> dict[str, str]:
    """Returns a contender's cells by heading. Spaces around a heading tell it from a namesake."""
    cells = {"learner": wording.mark_own(contender.family, contender.is_own), "step size": ""}
    if contender.step_size is not None:
        cells["step size"] = f"{contender.step_size:.3g}"
    if contender.status != "ok":
        cells["worst loss"] = _explain_no_result(contender)
        return cells

    if contender.ranks_without_outliers:
        cells["without outliers"] = wording.format_spread(contender.values(contender.ranked))
    if contender.skips_start:
        cells["after the start"] = wording.format_spread(contender.values(ranking.after_start))
    cells |= _format_worst_windows(contender)
    cells |= _format_means(contender, classifies)
    for name in contender.metric_names:
        cells[f"  {name}"] = wording.format_spread(contender.values(ranking.metric(name)))
        ends = [
            wording.format_number(contender.mean(ranking.metric(name, end)))
            for end in ("lowest", "highest")
        ]
        cells[f"  {name} by window "] = " to ".join(end for end in ends if end)
    return cells


def _explain_no_result(contender: ranking.Contender) -> str:
    if contender.status == "pending":
        return "pending"
    if len(contender.runs) > 1:
        return f"{wording.format_diverged_seeds(contender)} diverged"
    run = contender.runs[0]
    return f"diverged at {run.diverged_on or format(run.diverged_at, ',')}"


def _format_worst_windows(contender: ranking.Contender) -> dict[str, str]:
    cells = {
        "worst loss": wording.format_spread(contender.values(ranking.worst_loss)),
        "from": "",
        "worst regret": wording.format_regret(contender),
        "from ": "",
        "expected regret": "",
        "bound": wording.format_number(contender.mean(_theoretical_bound)),
    }
    regrets = [run.scored.worst_regret for run in contender.runs]
    if any(regret and not regret.converged for regret in regrets):
        cells["worst regret"] += " (not tight)"
    if len(contender.runs) == 1:  # Each seed has worst windows of its own.
        scores = contender.runs[0].scored
        cells["from"] = wording.format_start(scores.worst_loss.start, scores.worst_loss.span)
        regret = scores.worst_regret
        if regret:
            cells["from "] = wording.format_start(regret.start, regret.span)
    expected = contender.expected_regret
    if expected:
        cells["expected regret"] = wording.format_interval(expected.lower, expected.upper)
    return cells


def _theoretical_bound(scores: Scores) -> float:
    if scores.bound is None:
        return math.nan
    return scores.bound


def _format_means(contender: ranking.Contender, classifies: bool) -> dict[str, str]:
    run = contender.runs[0]
    error_heading = "coverage" if run.quantile else "error"
    cells = {
        "mean loss": wording.format_spread(contender.values(ranking.mean_loss)),
        error_heading: "",
        "AUC": "",
    }
    if run.predicts:
        cells[error_heading] = wording.format_error(contender.error().mean, run, classifies)
    if run.scored.auc is not None:
        cells["AUC"] = f"{contender.mean(lambda scores: scores.auc or 0):.3f}"
    return cells


def list_facts(data: summaries.DataDescription) -> dict[str, str]:
    """Returns what was understood of a group's data, by heading."""
    rows = f"{data.rows:,} rows" if data.rows else "rows as they come"
    return {
        "data": f"{data.short_name} ({data.format}), {rows}, {data.features:,} features",
        "target": _describe_target(data),
        "loss": "; ".join(data.loss),
        "scaling": data.scale,
        "comparator": "; ".join(data.comparator),
    }


def _describe_target(data: summaries.DataDescription) -> str:
    if data.target == summaries.NO_TARGET:
        return data.target
    if data.outputs:
        return f"{data.target}, {data.outputs} numbers"
    if data.classes:
        names = errors.listing(data.classes, _MAX_CLASSES_SHOWN)
        return f"{data.target}, {len(data.classes):,} classes: {names}"
    return f"{data.target}, a number"
