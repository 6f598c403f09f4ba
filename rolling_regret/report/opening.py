"""The report's first sentences, in the label's units: when it was worst, and what to do."""

import math

from rolling_regret.report import audits, findings, wording
from rolling_regret.results import ranking, records


def paragraphs(
    comparison: ranking.Comparison, data: records.DataDescription | None
) -> list[list[str]]:
    """One for each audited model; or else one for the winner, if there is one."""
    if data is None:
        return []
    audited = [
        [
            _overview(each, f"The {each.family}", data, audit.worst),
            audits.finding(each.runs[0], audit, wording.unit_of(each.runs[0], data)),
            audits.advice(each.runs[0], audit, data),
        ]
        for each in comparison.contenders
        if each.status == "ok" and (audit := each.runs[0].audit)
    ]
    if audited or not (winner := comparison.winner):
        return audited
    name = f"The safest run, {winner.name}," if comparison.contenders[1:] else winner.name
    advice = (
        "Read the warnings before you rely on it" if findings.warnings(comparison, data) else ""
    )
    advice = advice or "Choose it if bad spells are what you must avoid"
    if winner.runs[0].predicts:
        advice += (
            "; only an audit of logged predictions (data.logged) tells if the loss was recoverable"
        )
    return [[_overview(winner, name, data, None), f"{advice}."]]


def _overview(
    contender: ranking.Contender,
    name: str,
    data: records.DataDescription,
    period: records.Period | None,
) -> str:
    """With an audit, the worst is one of its periods; otherwise any window."""
    run = contender.runs[0]
    unit, scores = wording.unit_of(run, data), run.scored
    worst, measures = scores.worst_loss, []
    if run.mean_is or not data.classes:
        measures.append(unit.phrase(scores.mean_loss, scores.mean_weight))
    if data.classes and math.isfinite(scores.error.mean):
        measures.append(f"an error rate of {scores.error.mean:.1%}")
    elif run.predicts and not (run.mean_is or run.measure) and math.isfinite(scores.error.mean):
        measures.insert(0, f"an RMSE of {wording.number(math.sqrt(scores.error.mean))}")
    metrics = [x for x in (scores.metrics or {}).items() if math.isfinite(x[1].mean)][:2]
    measures += [f"a mean {name} of {wording.number(metric.mean)}" for name, metric in metrics]
    measures += [] if scores.auc is None else [f"an AUC of {scores.auc:.3f}"]
    if period:
        where = wording.stretch(period.start, run.window, period.span)
        then = unit.phrase(period.loss, period.weight)
    else:
        where, then = (
            wording.stretch(worst.start, run.window, worst.span),
            f"a loss of {wording.number(worst.value)}",
        )
        then = unit.phrase(worst.value, run.window) if run.mean_is and not run.weighted else then
    seed = f" on seed {run.seed}" if contender.runs[1:] else ""
    overall = f"had {wording.joined(measures)} overall{seed}, and " if measures else ""
    return f"{name} {overall}was at its worst {where}, with {then}."
