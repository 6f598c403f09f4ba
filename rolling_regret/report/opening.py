"""Writes the paragraphs that open a report, for a reader who reads no further."""

import math

from rolling_regret.metrics import monitor_records, scores
from rolling_regret.report import doubts, intervals, verdicts, wording
from rolling_regret.workdir import ranking, summaries

_MAX_METRICS = 2  # Of a model's own. The rest are told further down.


def write_paragraphs(
    comparison: ranking.Comparison, data: summaries.DataDescription
) -> list[list[str]]:
    """Writes one for each audited model; or else one for the winner, if there is one.

    A paragraph is a list of sentences, of which the first is its answer.
    """
    paragraphs = []
    for contender in comparison.contenders:
        audit = contender.runs[0].audit
        if audit and contender.status == "ok":
            paragraphs.append(_introduce_audit(contender, audit, data))
    if comparison.winner and not paragraphs:
        paragraphs.append(_introduce_winner(comparison, comparison.winner, data))
    return paragraphs


def _introduce_audit(
    contender: ranking.Contender,
    audit: monitor_records.AuditTotals,
    data: summaries.DataDescription,
) -> list[str]:
    run = contender.runs[0]
    where = wording.format_window(audit.worst.start, run.window, audit.worst.span)
    loss = wording.loss_unit(run, data).describe(audit.worst.loss, audit.worst.weight)
    return [
        verdicts.state_verdict(f"The {contender.family}", audit),
        *verdicts.describe_findings(audit),
        verdicts.advise(run, audit, data),
        _summarise("It", contender, data, worst=f"its worst period was {where}, with {loss}"),
        *_describe_intervals_and_series(run, data),
    ]


def _introduce_winner(
    comparison: ranking.Comparison, winner: ranking.Contender, data: summaries.DataDescription
) -> list[str]:
    run = winner.runs[0]
    subject = winner.name
    if len(comparison.contenders) > 1:
        virtue = "safest" if winner.rank_by.startswith("worst") else "best"
        subject = f"The {virtue} run, {winner.name},"

    worst = winner.worst_window(run)
    where = wording.format_window(worst.start, run.window, worst.span)
    if winner.skips_start:
        where = f"after the start {where}"
    if run.mean_is and not run.weighted:
        loss = wording.loss_unit(run, data).describe(worst.value, run.window)
    else:
        loss = f"a loss of {wording.format_number(worst.value)}"

    if doubts.find_warnings(comparison, data) or doubts.find_caveats(comparison, data):
        advice = "Read the warnings before you rely on it"
    else:
        advice = "Choose it if bad spells are what you must avoid"
    if run.predicts:
        advice += (
            "; only an audit of logged predictions (data.logged) tells if the loss was recoverable"
        )
    return [
        _summarise(subject, winner, data, worst=f"was at its worst {where}, with {loss}"),
        *([run.scored.explanation.text] if run.scored.explanation else []),
        *_describe_intervals_and_series(run, data),
        f"{advice}.",
    ]


def _summarise(
    subject: str, contender: ranking.Contender, data: summaries.DataDescription, worst: str
) -> str:
    """Makes a sentence of the first seed's overall measures and a clause on its worst stretch."""
    run = contender.runs[0]
    measures = _list_measures(run, data)
    if not measures:
        return f"{subject} {worst}."
    seed = f" on seed {run.seed}" if len(contender.runs) > 1 else ""
    return f"{subject} had {wording.join_with_and(measures)} overall{seed}, and {worst}."


def _list_measures(run: summaries.RunSummary, data: summaries.DataDescription) -> list[str]:
    """Lists a run's most familiar measures over the whole stream, as in "an RMSE of 1.250"."""
    result = run.scored
    error = result.error.mean
    measures = []
    has_squared_error = run.predicts and not data.classes and not run.measure
    if has_squared_error and not run.mean_is and math.isfinite(error):
        measures.append(f"an RMSE of {wording.format_number(math.sqrt(error))}")
    if run.mean_is or not data.classes:
        measures.append(wording.loss_unit(run, data).describe(result.mean_loss, result.mean_weight))
    if data.classes and math.isfinite(error):
        measures.append(f"an error rate of {error:.1%}")
    metrics = [
        f"a mean {name} of {wording.format_number(metric.mean)}"
        for name, metric in (result.metrics or {}).items()
        if math.isfinite(metric.mean)
    ]
    measures += metrics[:_MAX_METRICS]
    if result.auc is not None:
        measures.append(f"an AUC of {result.auc:.3f}")
    return measures


def _describe_intervals_and_series(
    run: summaries.RunSummary, data: summaries.DataDescription
) -> list[str]:
    lines = []
    if run.scored.intervals:
        lines.append(intervals.describe(run.scored.intervals, run.window))
    if run.scored.worst_series:
        lines.append(_name_worst_series(run.scored.worst_series, wording.loss_unit(run, data)))
    return lines


def _name_worst_series(worst: list[scores.SeriesLoss], unit: wording.LossUnit) -> str:
    measure = "RMSE beside that of their own last value"
    names = [
        f"{series.name!r} ({series.over_last_value:,.2f} times)"
        for series in worst
        if series.over_last_value is not None
    ]
    if not names:
        measure = unit.name
        names = [f"{series.name!r} ({unit.format(series.mean_loss, 1)})" for series in worst]
    return f"By {measure}, the series that fared worst: {wording.join_with_and(names)}."
