"""Tells the monitor's verdict on a logged model, its findings, and what to do about them."""

import calendar

import numpy as np

from rolling_regret.metrics import monitor_records
from rolling_regret.metrics.monitor_records import AuditTotals, Finding, RowCondition
from rolling_regret.report import audits, blocks, style, wording
from rolling_regret.workdir import summaries

# Shares of what the best cadence of refits saves.
_CLEAR_SHORTFALL = 0.25  # A schedule is advised only if the rarest refits fall short by this much.
_NEARLY_BEST = 0.9  # The rarest cadence that saves this much is advised.


def state_verdict(name: str, audit: AuditTotals) -> str:
    """Gives the verdict on the named model in one sentence."""
    if audit.verdict == "undecided":
        return f"{name} is undecided: {audit.cause}."
    if not audit.findings and audit.waiting and audit.latest.span:
        return (
            f"{name} is fine up to {audit.latest.span.last}: no slice of the data shows it to be "
            f"wrong. {audit.waiting:,} later rows wait for late labels."
        )
    if not audit.findings:
        return f"{name} is fine: no slice of the data shows it to be wrong now."
    how = "has changed" if audit.verdict == "degraded" else "has been off in the same way"
    first = audit.findings[0]
    if first.is_limit:
        how = "has made larger errors"
    return f"{name} is {audit.verdict}: it {how} {_say_where(first)}, {_say_since(first)}."


def gravity(audit: AuditTotals | None) -> int:
    """Orders audits, from 0 for the gravest verdict."""
    order = monitor_records.GRAVEST_FIRST
    if audit and audit.verdict:
        return order.index(audit.verdict)
    return len(order)


def describe_findings(audit: AuditTotals) -> list[str]:
    """Gives a sentence for each finding, and one on any recovery."""
    lines = [
        f"{_make_heading(finding)}, {_say_since(finding)}: {_say_how_much(finding)}."
        for finding in audit.findings or ()
    ]
    if audit.degraded_until is not None:
        lines.append(
            f"It was degraded until about sample {audit.degraded_until:,}, and is not now."
        )
    return lines


def advise(run: summaries.RunSummary, audit: AuditTotals, data: summaries.DataDescription) -> str:
    """Says what to do about the verdict."""
    if audit.verdict == "miscalibrated":
        return (
            "Correct it once, there, and keep watching: this error is not one that came with age."
        )
    if any(finding.kind == "suspected" for finding in audit.findings or ()):
        return "Look for a change in the data's source around that date."
    if audit.verdict != "degraded" and audit.unchecked == monitor_records.MOSTLY_WAITING:
        return "Run it again once the log has grown, or more labels have come."
    if audit.verdict != "degraded" and audit.unchecked:
        return "Restore that feed: until then, nothing shows whether the model is still right."
    if audit.verdict != "degraded":
        return (
            "Nothing here calls for retraining yet, though other features or models may do better."
        )
    for finding in audit.findings or ():
        if finding.kind == "degraded" and finding.value == monitor_records.MISSING:
            return f"Find out why {finding.column!r} went blank around then, and restore it."
    text = "Look for a change in the data's source around then, and retrain on what came since."
    cadence = _choose_cadence(audit)
    if cadence is None:
        return text
    unit = wording.loss_unit(run, data)
    return (
        f"{text} On this log, a correction refitted {audits.format_cadence(cadence, run, data)} "
        f"would have given {unit.describe(audit.refitted[cadence], audit.weight)}, against "
        f"{unit.format(audit.loss, audit.weight)}."
    )


def _choose_cadence(audit: AuditTotals) -> int | None:
    """Returns the number of periods between refits to advise. One change calls for no schedule."""
    savings = {cadence: audit.loss - loss for cadence, loss in audit.refitted.items()}
    best = max(savings.values(), default=0)
    if best <= 0 or audit.stale < audit.periods / 2:
        return None
    rarest = max(savings)
    if savings[rarest] > (1 - _CLEAR_SHORTFALL) * best:
        return None
    return max(cadence for cadence, saving in savings.items() if saving >= _NEARLY_BEST * best)


def plot_finding(finding: Finding, number: int, data: summaries.DataDescription) -> blocks.Plot:
    """Draws what was predicted and observed in a finding's rows. It must have a `course`."""
    course = finding.course
    assert course
    figure, (axes,) = style.new_column_figure(f"{data.label} · {_say_where(finding)}")
    axes.set(xlabel="sample", ylabel=style.shorten(finding.measure))
    x = np.array(course.start, float)
    if data.spacing:
        x = style.use_date_axis(axes, np.array(course.time))

    blue, orange, *_ = style.choose_colours()
    expected = "allowed" if finding.is_limit else "predicted"
    axes.plot(x, np.array(course.predicted, float), ".--", color=blue, label=expected)
    axes.plot(x, np.array(course.observed, float), ".-", color=orange, label="observed")
    if finding.kind != "miscalibrated":
        since = np.interp(finding.since, course.start, x)
        axes.axvline(since, ls=":", color=style.GREY, lw=1, label=_say_since(finding))
    style.add_legend(figure)

    caption = (
        f"{_say_since(finding).capitalize()}, {_say_how_much(finding)}. "
        "A point is a stretch of the log."
    )
    return blocks.Plot(f"finding_{number}", _make_heading(finding), caption, figure)


def _make_heading(finding: Finding) -> str:
    return f"{finding.kind.capitalize()} {_say_where(finding)}"


def _say_where(finding: Finding) -> str:
    conditions = [
        _format_condition(condition)
        for condition in (finding, finding.within)
        if condition and condition.column
    ]
    if not conditions:
        return "over all rows"
    return f"where {' and '.join(conditions)}"


def _format_condition(condition: RowCondition) -> str:
    name = repr(condition.column)
    if condition.column == monitor_records.PREDICTION:
        name = monitor_records.PREDICTION
    if condition.column == monitor_records.PART_OF_TIME.format("hour"):
        return f"the hour is {condition.value:0>2}:00"
    if condition.column == monitor_records.PART_OF_TIME.format("weekday"):
        return f"the day is {calendar.day_name[int(str(condition.value))]}"
    if condition.value == monitor_records.MISSING:
        return f"{name} is blank"
    if condition.range is None:
        return f"{name} is {condition.value!r}"
    low, high = condition.range
    limits = []
    if low is not None:
        limits.append(f"over {low:.6g}")
    if high is not None:
        limits.append(f"at most {high:.6g}")
    return f"{name} is {' and '.join(limits)}"


def _say_since(finding: Finding) -> str:
    if finding.kind == "miscalibrated":
        return "from the start"
    if finding.date:
        return f"since {finding.date}"
    return f"since sample {finding.since:,}"


def _say_how_much(finding: Finding) -> str:
    def format_value(value: float) -> str:
        # A stored finding has only its measure's name to tell a fraction by.
        if finding.measure.startswith("the share"):
            return f"{value:.1%}"
        return wording.format_number(value)

    source = "predicted" if finding.course else "with last period's linear correction"
    if finding.is_limit:
        source = "allowed"
    return (
        f"{finding.measure} was {format_value(finding.observed)} in {finding.rows:,} rows, "
        f"against {format_value(finding.predicted)} {source}"
    )
