"""Chooses what a reader sees at a glance: the verdict, one table, what to heed, and what to do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret.report import comparison as comparison_lib
from rolling_regret.report import doubts, every_length, findings, intervals, verdicts, wording
from rolling_regret.report.blocks import Line, Table
from rolling_regret.workdir import across_streams, ranking, summaries

_MAX_WARNINGS = 2
_USE_THE_WINNER = "Next: rr.load(workdir).best has the winner's predict() and live()."
_USE_THE_TABLES = "Next: tables/ has this as LaTeX and CSV, and figures/ has the figures as PDF."


class Glance(NamedTuple):
    """An answer's parts. Each list has its most important lines first.

    Attributes:
        kept_row: The table's row that must be shown, however few are.
    """

    verdict: list[Line]
    table: Table | None
    remarks: list[Line]
    next_step: str
    kept_row: int = 0


def summarise(summary: summaries.Summary) -> Glance:
    """Sums up a workdir's results."""
    comparisons = ranking.compare_runs(summary.runs)
    has_audit = any(run.audit for run in summary.runs)
    if has_audit:
        answer = _summarise_audits(comparisons, summary)
    elif len(comparisons) > 1:
        answer = _summarise_problems(comparisons)
    else:
        answer = _summarise_learners(comparisons[0], summary)

    caveats: list[str] = []
    warnings: list[str] = []
    notes: list[str | None] = []
    for comparison in comparisons:
        data = findings.data_of(comparison, summary)
        prefix = f"{comparison.label}: " if len(comparisons) > 1 else ""
        caveats += [prefix + text for text in doubts.find_caveats(comparison, data)]
        warnings += [prefix + text for text in doubts.find_warnings(comparison, data)]
        notes.append(findings.describe_outliers(comparison, summary))
        if data:
            notes.append(data.label_note)
    status = findings.describe_status(summary)
    unfinished = [] if summary.complete else [status.pop(0)]
    # An audit's verdict comes before all else. Any other is worthless if it has a caveat.
    objections = [*unfinished, *caveats]
    verdict = answer.verdict
    remarks = []
    if len(comparisons) == 1 and not has_audit:
        verdict = [Line(text, "answer") for text in objections] + verdict
    else:
        remarks = [Line(text, "warning") for text in objections]
    if len(comparisons) > 1 and len(warnings) > _MAX_WARNINGS:  # They would crowd out the table.
        warnings = [f"The page has {len(warnings)} warnings about single problems."]
    remarks += [Line(text, "warning") for text in warnings]
    remarks += [*answer.remarks, *(Line(text) for text in dict.fromkeys([*notes, *status]) if text)]
    return answer._replace(verdict=verdict, remarks=remarks)


def _summarise_learners(comparison: ranking.Comparison, summary: summaries.Summary) -> Glance:
    data = findings.data_of(comparison, summary)
    chosen = comparison.first_of_each
    winner = comparison.winner
    if winner is None or data is None:
        headline, *_ = findings.describe_answer(comparison, data)
        return Glance([Line(headline, "answer")], _tabulate(chosen, data), [], "")
    run = winner.runs[0]
    verdict = [Line(_state_winner(comparison, winner), "answer")]
    if run.scored.explanation:
        verdict.append(Line(run.scored.explanation.text))
    verdict.append(Line(_explain_columns(winner), "small"))
    passed_over = findings.describe_passed_over(comparison)
    remarks = [Line(passed_over)] if passed_over else []
    remarks += every_length.describe(comparison)
    if run.scored.intervals:
        remarks.append(Line(intervals.describe(run.scored.intervals, run.window)))
    suggestions = findings.suggest_next_run(comparison, data)
    usual = _USE_THE_WINNER if run.predicts and len(winner.runs) == 1 else _USE_THE_TABLES
    own = next((index for index, contender in enumerate(chosen) if contender.is_own), 0)
    next_step = f"Next: {suggestions[0]}" if suggestions else usual
    return Glance(verdict, _tabulate(chosen, data), remarks, next_step, own)


def _state_winner(comparison: ranking.Comparison, winner: ranking.Contender) -> str:
    """Names the winner, its lead and its worst window. The table has the figures."""
    run = winner.runs[0]
    text = winner.name
    if len(comparison.contenders) > 1:
        text += f" wins, by the {wording.name_ranking(winner)}"
        rivals = comparison.best_of_each[1:2]
        if rivals and 0 < winner.measure < rivals[0].measure:
            text += f": {1 - winner.measure / rivals[0].measure:.1%} below {rivals[0].family}"
        text += ". It"
    worst = winner.worst_window(run)
    seed = f" on seed {run.seed}" if len(winner.runs) > 1 else ""
    where = wording.format_window(worst.start, run.window, worst.span)
    return f"{text} was at its worst{seed} {where}."


def _explain_columns(winner: ranking.Contender) -> str:
    """Says what the table's figures cover."""
    run = winner.runs[0]
    text = f"A window's loss is the sum over {run.window:,} samples"
    if winner.has_outliers:
        text += ", outliers aside"
    text += "."
    if winner.skips_start and run.scored.worst_regret:
        text += " Regret includes the start."
    if len(winner.runs) > 1:
        text += f" ± is the standard deviation of {len(winner.runs)} seeds."
    return text


def _tabulate(
    contenders: Sequence[ranking.Contender], data: summaries.DataDescription | None
) -> Table:
    rows = [_format_row(contender, data) for contender in contenders]
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    headings = [name for name in names if any(row.get(name) for row in rows)]
    return Table(headings, [[row.get(name, "") for name in headings] for row in rows])


def _format_row(
    contender: ranking.Contender, data: summaries.DataDescription | None
) -> dict[str, str]:
    step = f"{contender.step_size:.3g}" if contender.step_size else ""
    cells = {"learner": wording.mark_own(contender.family, contender.is_own), "step": step}
    if contender.status != "ok" or data is None:
        return cells | {"worst window": contender.status}
    run = contender.runs[0]
    cells["worst window"] = wording.format_spread(contender.values(contender.worst_measure))
    if contender.skips_start:
        cells["with the start"] = wording.format_number(
            contender.mean(ranking.without_outliers("worst_loss"))
        )
    cells["worst regret"] = wording.format_regret(contender)
    unit = wording.loss_unit(run, data)
    means = contender.values(lambda scores: unit.convert(scores.mean_loss, scores.mean_weight))
    cells[unit.name] = wording.format_number(math.fsum(means) / len(means))
    if run.predicts and (data.classes or run.quantile):
        error = wording.format_error(contender.error().mean, run, bool(data.classes))
        cells["coverage" if run.quantile else "error"] = error
    for name in contender.metric_names:
        cells[f" {name}"] = wording.format_number(contender.mean(ranking.metric(name)))
    return cells


def _summarise_problems(comparisons: Sequence[ranking.Comparison]) -> Glance:
    standings = across_streams.tabulate(comparisons)
    rows = []
    for row in standings.rows:
        ranks = [cell.rank for cell in row.cells.values()]
        failures = sum(cell.contender.status == "diverged" for cell in row.cells.values())
        name = wording.mark_own(row.learner, row.is_own)
        rows.append(
            [name, f"{row.mean_rank:.1f}", f"{min(ranks):g}", f"{max(ranks):g}", str(failures)]
        )
    table = Table(["learner", "mean rank", "best", "worst", "diverged on"], rows)
    verdict = [Line(comparison_lib.state_verdict(standings), "answer")]
    if not any(comparison.winner for comparison in comparisons):
        verdict = [Line(findings.describe_answer(comparisons[0], None)[0], "answer")]
    elif any(cell.contender.step_size for cell in standings.cells):
        verdict.append(Line(wording.explain_choice_of_steps(standings.cells[0].contender)))
    return Glance(verdict, table, [], _USE_THE_TABLES, standings.rows.index(standings.reference))


def _summarise_audits(
    comparisons: Sequence[ranking.Comparison], summary: summaries.Summary
) -> Glance:
    """Gives every logged model's verdict, and then the findings and the advice of the gravest."""
    audited = [
        (comparison, contender, contender.runs[0].audit)
        for comparison in comparisons
        for contender in comparison.contenders
        if contender.runs[0].audit
    ]
    audited.sort(key=lambda entry: verdicts.gravity(entry[-1]))
    verdict = [
        Line(verdicts.state_verdict(f"The {contender.family}", audit), "answer")
        for _, contender, audit in audited
    ]
    comparison, contender, audit = audited[0]
    data = findings.data_of(comparison, summary)
    assert audit and data
    verdict += map(Line, verdicts.describe_findings(audit))
    advice = f"Next: {verdicts.advise(contender.runs[0], audit, data)}"
    chosen = comparison.first_of_each
    own = next((index for index, each in enumerate(chosen) if each is contender), 0)
    return Glance(verdict, _tabulate(chosen, data), [], advice, own)
