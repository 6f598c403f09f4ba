"""The report as one list of sections, which `page.py` and `terminal.py` each render."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import matplotlib.figure

from rolling_regret._core import errors
from rolling_regret.metrics import monitor_records
from rolling_regret.report import (
    audits,
    doubts,
    figures,
    findings,
    intervals,
    thinning,
    verdicts,
    window_length,
    wording,
)
from rolling_regret.workdir import ranking, records

_CADENCES = (
    "What the same periods would have cost with a linear correction on top of the logged "
    "predictions. Retraining the model itself may gain more or less."
)
_PERIODS = (
    "“Recoverable” is the loss that the challenger avoided, ± one standard error. Samples after "
    "the last whole period have no verdict yet."
)
_RANKING = "Ranked by {}. “From” is the window's first sample, by its time or counted from 0."


class Line(NamedTuple):
    text: str
    style: Literal["answer", "advice", "body", "warning", "small"] = "body"


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    style: Literal["ranked", "narrow", "wide", "facts"] = "wide"


class Image(NamedTuple):
    """`name` is its file's, in the workdir's `figures`."""

    name: str
    drawn: matplotlib.figure.Figure


class Section(NamedTuple):
    heading: str
    blocks: Sequence[Line | Table | Image]


class Details(NamedTuple):
    """What the figures are drawn from, by run. `suffix` keeps problems' files apart."""

    curves: dict[int, thinning.Curve]
    periods: dict[int, thinning.Curve]
    suffix: str = ""


def of(
    comparison: ranking.Comparison, summary: records.Summary, details: Details | None = None
) -> Iterator[Section]:
    """One problem's sections. Without `details`, only those that the summary is enough for."""
    data = findings.data_of(comparison, summary)
    opening, answer = _opening(comparison, data), findings.answer(comparison, data)
    caveats = [Line(text, "answer") for text in doubts.caveats(comparison, data)]
    lines = [
        Line(text, "advice" if place else "answer")
        for paragraph in opening or [answer[:1]]
        for place, text in enumerate(paragraph)
    ]
    is_audit = any(x.runs[0].audit for x in comparison.contenders)  # Its verdict comes first.
    lines = lines + caveats if is_audit else caveats + lines
    lines += [Line(data.label_note)] if data and data.label_note else []
    warnings = doubts.warnings(comparison, data) + (data.warnings if data and details else [])
    yield Section("", lines + [Line(text, "warning") for text in warnings])
    if data:
        yield from _audits(comparison, data, details)
    if opening:
        yield Section("The worst window, and its certified regret", list(map(Line, answer)))
    if data and details and comparison.winner:
        drawn = figures.Painter(comparison, data, details.curves).all()
        yield from (_pictured(figure, details.suffix) for figure in drawn)
        shown = [x for x in comparison.contenders if x.runs[0].audit] or [comparison.winner]
        if shown[0].status == "ok" and shown[0].runs[0].scored.intervals:
            yield _pictured(
                intervals.figure(shown[0], details.curves[shown[0].index], data), details.suffix
            )
    table = Table(*findings.table(comparison, bool(data and data.classes)), "ranked")
    ranked = _RANKING.format(
        comparison.contenders[0].runs[0].rank_by.replace("worst_loss", "worst window loss")
    )
    yield Section(f"All runs{_tuning(comparison)}", [Line(ranked, "small"), table])
    if data and details:
        known = Table([], list(map(list, facts(data).items())), "facts")
        yield Section("The data", [known, *(Line(note, "small") for note in data.remarks)])


def across(comparisons: list[ranking.Comparison], summary: records.Summary) -> Iterator[Section]:
    """The figures that span several problems."""
    series = ranking.window_series(comparisons)
    for place, (name, members) in enumerate(series.items()):
        if figure := window_length.figure(name, members, summary):
            yield _pictured(figure, f"-{place + 1}" if len(series) > 1 else "")


def facts(data: records.DataDescription) -> dict[str, str]:
    """What was understood of a group's data."""
    classes = data.classes
    kind = f"{len(classes):,} classes: {errors.listing(classes, 12)}" if classes else "a number"
    kind = f"{data.outputs} numbers" if data.outputs else kind
    rows = f"{data.rows:,} rows" if data.rows else "rows as they come"
    return {
        "data": f"{data.short_name} ({data.format}), {rows}, {data.features:,} features",
        "target": data.target if data.target == records.NO_TARGET else f"{data.target}, {kind}",
        "loss": "; ".join(data.loss),
        "scaling": data.scale,
        "comparator": "; ".join(data.comparator),
    }


def _tuning(comparison: ranking.Comparison) -> str:
    first = comparison.contenders[0]
    if len(comparison.families) == len(comparison.contenders):
        return ""
    if first.tuning is None:
        return " (steps are chosen on the data that they are judged on)"
    where = (
        f"the first {first.runs[0].tune_until:,} samples"
        if first.runs[0].tune_until
        else "other seeds"
    )
    return f" (the chosen steps first, chosen on {where})"


def _pictured(figure: figures.Figure, suffix: str) -> Section:
    image = Image(figure.name + suffix, figure.drawn)
    return Section(figure.heading, [Line(figure.caption, "small"), image])


def _audits(
    comparison: ranking.Comparison, data: records.DataDescription, details: Details | None
) -> Iterator[Section]:
    audited = [(x, audit) for x in comparison.contenders if (audit := x.runs[0].audit)]
    for place, (each, audit) in enumerate(audited):
        run, periods = each.runs[0], details and details.periods.get(each.index)
        if details and periods:
            suffix = details.suffix + f"-{place + 1}" * bool(place)
            for number, finding in enumerate((x for x in audit.findings or () if x.course), 1):
                yield _pictured(verdicts.figure(finding, number, data), suffix)
            yield _pictured(audits.figure(each, periods, data), suffix)
        cadences = Table(*audits.cadence_table(run, audit, data), "narrow")
        yield Section(f"Refitting the {each.family}", [Line(_CADENCES, "small"), cadences])
        if periods:
            table, count = Table(*audits.period_table(run, periods, data)), len(periods["start"])
            part = f"The latest {len(table.rows)} of {count:,}; periods.parquet has them all. "
            yield Section(
                "The periods", [Line(part * (len(table.rows) < count) + _PERIODS, "small"), table]
            )


def _opening(
    comparison: ranking.Comparison, data: records.DataDescription | None
) -> list[list[str]]:
    """One for each audited model; or else one for the winner, if there is one."""
    if data is None:
        return []
    audited = [
        [
            verdicts.verdict(f"The {each.family}", audit),
            *verdicts.lines(audit),
            verdicts.advice(each.runs[0], audit, data),
            _overview(each, "It", data, audit.worst),
            *intervals.lines(each, data),
        ]
        for each in comparison.contenders
        if each.status == "ok" and (audit := each.runs[0].audit)
    ]
    if audited or not (winner := comparison.winner):
        return audited
    best = "safest" if winner.runs[0].rank_by.startswith("worst") else "best"
    name = f"The {best} run, {winner.name}," if comparison.contenders[1:] else winner.name
    advice = (
        "Read the warnings before you rely on it"
        if doubts.warnings(comparison, data) or doubts.caveats(comparison, data)
        else ""
    )
    advice = advice or "Choose it if bad spells are what you must avoid"
    if winner.runs[0].predicts:
        advice += (
            "; only an audit of logged predictions (data.logged) tells if the loss was recoverable"
        )
    return [[_overview(winner, name, data, None), *intervals.lines(winner, data), f"{advice}."]]


def _overview(
    contender: ranking.Contender,
    name: str,
    data: records.DataDescription,
    period: monitor_records.Period | None,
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
        where = wording.stretch(worst.start, run.window, worst.span)
        then = f"a loss of {wording.number(worst.value)}"
        then = unit.phrase(worst.value, run.window) if run.mean_is and not run.weighted else then
    seed = f" on seed {run.seed}" if contender.runs[1:] else ""
    overall = f"had {wording.joined(measures)} overall{seed}, and " if measures else ""
    worst_was = "its worst period was" if period else "was at its worst"
    return f"{name} {overall}{worst_was} {where}, with {then}."
