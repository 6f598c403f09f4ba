"""A logged model's verdict, its findings and what to do, in words and figures."""

import numpy as np

from rolling_regret.metrics import monitor_records
from rolling_regret.report import audits, figures, style, wording
from rolling_regret.workdir import records

_CLEARLY = 0.25  # Of what the best cadence saves, which a single refit must fall short by.


def verdict(name: str, audit: monitor_records.AuditTotals) -> str:
    """The first sentence."""
    if audit.verdict in ("undecided", None):
        return f"{name} is undecided: {audit.cause or monitor_records.UNWATCHED}."
    if not audit.findings:
        return f"{name} is fine: no segment of the data shows it to be wrong now."
    how = "has changed" if audit.verdict == "degraded" else "has been off in the same way"
    first = audit.findings[0]
    return f"{name} is {audit.verdict}: it {how} {place(first)}, {_since(first)}."


def lines(audit: monitor_records.AuditTotals) -> list[str]:
    """One for each finding, and one on a recovery."""
    found = [
        f"{x.kind.capitalize()} {place(x)}, {_since(x)}: {_size(x)}." for x in audit.findings or ()
    ]
    if audit.degraded_until is not None:
        found.append(
            f"It was degraded until about sample {audit.degraded_until:,}, and is not now."
        )
    return found


def advice(
    run: records.RunSummary, audit: monitor_records.AuditTotals, data: records.DataDescription
) -> str:
    if audit.verdict == "miscalibrated":
        return (
            "Correct it once, there, and keep watching: this error is not one that came with age."
        )
    if any(x.kind == "suspected" for x in audit.findings or ()):
        return "Look for a change in the data's source around that date."
    if audit.verdict != "degraded":
        return (
            "Nothing here calls for retraining yet, though other features or models may do better."
        )
    text = "Look for a change in the data's source around then, and retrain on what came since."
    saved = {cadence: audit.loss - loss for cadence, loss in audit.refitted.items()}
    best, rarest = max(saved.values(), default=0), saved.get(max(saved, default=0), 0)
    # One change is no reason for a schedule.
    if best <= 0 or rarest > (1 - _CLEARLY) * best or audit.stale < audit.periods / 2:
        return text
    unit, cadence = wording.unit_of(run, data), max(x for x in saved if saved[x] >= 0.9 * best)
    return (
        f"{text} On this log, a correction refitted {audits.every(cadence, run, data)} would "
        f"have given {unit.phrase(audit.refitted[cadence], audit.weight)}, against "
        f"{unit.text(audit.loss, audit.weight)}."
    )


def place(finding: monitor_records.Finding) -> str:
    conditions = [_condition(x) for x in (finding, finding.within) if x and x.column]
    return f"where {' and '.join(conditions)}" if conditions else "over all rows"


def figure(
    finding: monitor_records.Finding, number: int, data: records.DataDescription
) -> figures.Figure:
    course = finding.course
    assert course
    drawn, (axes,) = style.new_figure(f"{data.name} · {place(finding)}")
    x = np.array(course.start, float)
    axes.set(xlabel="sample", ylabel=style.shortened(finding.measure))
    if data.spacing:
        x = style.dated(axes, np.array(course.time))
    blue, orange, *_ = style.colours()
    for values, colour, label in (
        (course.predicted, blue, "predicted"),
        (course.observed, orange, "observed"),
    ):
        axes.plot(x, np.array(values, float), ".-", color=colour, label=label)
    if finding.kind != "miscalibrated":
        since = np.interp(finding.since, course.start, x)
        axes.axvline(since, ls="--", color=style.GREY, lw=1, label=_since(finding))
    style.add_legend(drawn)
    heading = f"{finding.kind.capitalize()} {place(finding)}"
    caption = f"{_since(finding).capitalize()}, {_size(finding)}. A point is a stretch of the log."
    return figures.Figure(f"finding_{number}", heading, caption, drawn)


def _condition(condition: monitor_records.Condition) -> str:
    name = (
        condition.column
        if condition.column == monitor_records.PREDICTION
        else repr(condition.column)
    )
    if condition.range is None:
        return f"{name} is {condition.value!r}"
    ends = zip(("over", "at most"), condition.range, strict=True)
    return f"{name} is {' and '.join(f'{word} {x:.6g}' for word, x in ends if x is not None)}"


def _since(finding: monitor_records.Finding) -> str:
    if finding.kind == "miscalibrated":
        return "from the start"
    return f"since {finding.date or f'sample {finding.since:,}'}"


def _size(finding: monitor_records.Finding) -> str:
    show = "{:.1%}".format if finding.measure.startswith("the share") else wording.number
    other = "predicted" if finding.course else "with last period's linear correction"
    return (
        f"{finding.measure} was {show(finding.observed)} in {finding.rows:,} rows, against "
        f"{show(finding.predicted)} {other}"
    )
