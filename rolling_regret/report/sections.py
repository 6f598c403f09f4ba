"""Arranges the report as one list of sections, which `page.py` renders."""

from collections.abc import Iterator
from typing import NamedTuple

from rolling_regret.report import (
    audits,
    doubts,
    every_length,
    figures,
    findings,
    intervals,
    opening,
    tables,
    thinning,
    verdicts,
    window_length,
    wording,
)
from rolling_regret.report import comparison as comparison_lib
from rolling_regret.report.blocks import Line, ReportSection, Table
from rolling_regret.report.lineup import Lineup
from rolling_regret.workdir import across_streams, ranking, summaries, window_series

_CADENCES_CAPTION = (
    "What the same periods would have cost with a linear correction on top of the logged "
    "predictions. Retraining the model itself may gain more or less."
)
_PERIODS_CAPTION = (
    "“Recoverable” is the loss that the challenger avoided, ± one standard error. Samples after "
    "the last whole period have no verdict yet."
)


class Details(NamedTuple):
    """What the figures are drawn from, by run. `suffix` keeps problems' files apart."""

    curves: dict[int, thinning.Curve]
    periods: dict[int, thinning.Curve]
    suffix: str = ""
    read_regret_curve: every_length.ReadCurve | None = None


def make_problem_sections(
    comparison: ranking.Comparison, summary: summaries.Summary, details: Details | None = None
) -> Iterator[ReportSection]:
    """Yields one problem's sections. Without `details`, only those that need just the summary."""
    data = findings.data_of(comparison, summary)
    answer = findings.describe_answer(comparison, data)
    paragraphs = opening.write_paragraphs(comparison, data) if data else []

    lines = _arrange_opening(comparison, summary, paragraphs or [answer[:1]])
    if data:
        lines += [Line(text, "warning") for text in data.warnings]
    yield ReportSection("", lines)
    if data:
        yield from _make_audit_sections(comparison, data, details)
    if paragraphs:
        lines = [Line(text) for text in answer]
        yield ReportSection("The worst window, and its certified regret", lines)
    if data and details:
        yield from _make_figure_sections(comparison, data, details)
    if data:
        yield from _make_length_sections(comparison, data, details)
    yield _make_ranking_section(comparison, classifies=bool(data and data.classes))
    if data:
        facts = [[heading, fact] for heading, fact in tables.list_facts(data).items()]
        remarks = [Line(remark, "small") for remark in data.remarks]
        yield ReportSection("The data", [Table([], facts, "facts"), *remarks])


def make_sweep_sections(
    comparisons: list[ranking.Comparison], summary: summaries.Summary
) -> Iterator[ReportSection]:
    """Yields the tables and the figures that span several problems or seeds."""
    if len(comparisons) > 1 or len(comparisons[0].contenders[0].runs) > 1:
        yield from (table.to_section() for table in comparison_lib.make_tables(comparisons))
    standings = across_streams.tabulate(comparisons)
    if len(comparisons) > 1 and len(standings.rows) > 1:
        yield comparison_lib.plot_ranks(standings).to_section("")
    series = window_series.find_series(comparisons)
    for number, (name, members) in enumerate(series.items(), 1):
        plot = window_length.plot(name, members, summary)
        if plot:
            yield plot.to_section(f"-{number}" if len(series) > 1 else "")


def _arrange_opening(
    comparison: ranking.Comparison, summary: summaries.Summary, paragraphs: list[list[str]]
) -> list[Line]:
    """Puts the opening paragraphs together with the caveats, the notes and the warnings."""
    data = findings.data_of(comparison, summary)
    caveats = [Line(text, "answer") for text in doubts.find_caveats(comparison, data)]
    lines = []
    for first, *rest in paragraphs:
        lines.append(Line(first, "answer"))
        lines += [Line(text, "advice") for text in rest]
    # An audit's verdict comes before all else.
    is_audit = any(contender.runs[0].audit for contender in comparison.contenders)
    lines = lines + caveats if is_audit else caveats + lines

    outliers = findings.describe_outliers(comparison, summary)
    if outliers:
        lines.append(Line(outliers))
    passed_over = findings.describe_passed_over(comparison)
    if passed_over:
        lines.append(Line(passed_over))
    if data and data.label_note:
        lines.append(Line(data.label_note))
    return lines + [Line(text, "warning") for text in doubts.find_warnings(comparison, data)]


def _make_audit_sections(
    comparison: ranking.Comparison, data: summaries.DataDescription, details: Details | None
) -> Iterator[ReportSection]:
    audited = [contender for contender in comparison.contenders if contender.runs[0].audit]
    for model_number, contender in enumerate(audited, 1):
        run = contender.runs[0]
        assert run.audit
        periods = details.periods.get(contender.index) if details else None
        if details and periods:
            suffix = details.suffix
            if model_number > 1:
                suffix += f"-{model_number}"
            drawable = [finding for finding in run.audit.findings or () if finding.course]
            for number, finding in enumerate(drawable, 1):
                yield verdicts.plot_finding(finding, number, data).to_section(suffix)
            yield audits.plot_periods(contender, periods, data).to_section(suffix)

        table = audits.make_cadence_table(run, run.audit, data)
        heading = f"Refitting the {contender.family}"
        yield ReportSection(heading, [Line(_CADENCES_CAPTION, "small"), table])
        if periods:
            yield _make_periods_section(run, periods, data)


def _make_periods_section(
    run: summaries.RunSummary, periods: thinning.Curve, data: summaries.DataDescription
) -> ReportSection:
    table = audits.make_period_table(run, periods, data)
    shown = len(table.rows)
    total = len(periods["start"])
    caption = _PERIODS_CAPTION
    if shown < total:
        caption = f"The latest {shown} of {total:,}; periods.parquet has them all. {caption}"
    return ReportSection("The periods", [Line(caption, "small"), table])


def _make_figure_sections(
    comparison: ranking.Comparison, data: summaries.DataDescription, details: Details
) -> Iterator[ReportSection]:
    if comparison.winner is None:
        return
    for plot in figures.plot_comparison(comparison, data, details.curves):
        yield plot.to_section(details.suffix)
    # The intervals shown are a logged model's, or else the winner's.
    audited = (contender for contender in comparison.contenders if contender.runs[0].audit)
    shown = next(audited, comparison.winner)
    if shown.status == "ok" and shown.runs[0].scored.intervals:
        yield intervals.plot(shown, details.curves[shown.index], data).to_section(details.suffix)


def _make_length_sections(
    comparison: ranking.Comparison, data: summaries.DataDescription, details: Details | None
) -> Iterator[ReportSection]:
    lines = every_length.describe(comparison)
    if not lines:
        return
    section = ReportSection(every_length.HEADING, [])
    if details and details.read_regret_curve:
        lineup = Lineup(comparison, data, details.curves)
        section = every_length.plot(lineup, details.read_regret_curve).to_section(details.suffix)
    yield section._replace(blocks=[*lines, *section.blocks])


def _make_ranking_section(comparison: ranking.Comparison, classifies: bool) -> ReportSection:
    first = comparison.contenders[0]
    caption = (
        f"Ranked by the {wording.name_ranking(first)}. “From” is the window's first sample, by its "
        "time or counted from 0."
    )
    if len(comparison.contenders) > len(comparison.families):
        caption += f" {wording.explain_choice_of_steps(first)}"
    if first.tuning is not None:
        caption += " The chosen steps come first."
    table = tables.make_ranking_table(comparison, classifies)
    return ReportSection("All runs", [Line(caption, "small"), table])
