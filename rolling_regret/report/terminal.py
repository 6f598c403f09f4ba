"""Prints the report on a terminal. Text from the data is never taken as markup or control codes."""

import rich.box
import rich.console
import rich.table
import rich.text

from rolling_regret._core import errors
from rolling_regret.report import blocks, findings, sections, tables
from rolling_regret.workdir import ranking, summaries

_WIDTH_IN_A_FILE = 200
# Lines of any other style, such as captions, are only for the page.
_RICH_STYLES = {"answer": "bold", "advice": "bold", "body": "", "warning": "yellow"}


def show(summary: summaries.Summary) -> None:
    """Prints the report. Each problem's tables come first, so that its answer stays on screen."""
    console = rich.console.Console()
    if not console.is_terminal:
        console = rich.console.Console(width=_WIDTH_IN_A_FILE)
    for comparison in ranking.compare_runs(summary.runs):
        if comparison.name:
            console.print("", escape(comparison.name, "bold"), sep="\n")
        problem_sections = list(sections.make_problem_sections(comparison, summary))
        for section in reversed(problem_sections):
            _print_tables(console, section)
        for section in problem_sections:
            _print_lines(console, section)
    for line in findings.describe_status(summary):
        console.print(escape(line, "yellow"), soft_wrap=True)


def escape(line: str, style: str = "") -> rich.text.Text:
    """Makes text that rich prints as it is, with any control characters spelt out."""
    return rich.text.Text(errors.printable(line), style)


def describe_data(data: summaries.DataDescription) -> list[str]:
    """Returns the lines that say what was understood of a group's data."""
    facts = [f"{heading:11}{fact}" for heading, fact in tables.list_facts(data).items()]
    return facts + data.notes


def _print_tables(console: rich.console.Console, section: blocks.ReportSection) -> None:
    for block in section.blocks:
        if isinstance(block, blocks.Table):
            console.print("", escape(f"{section.heading}:"), _to_rich_table(block), sep="\n")


def _print_lines(console: rich.console.Console, section: blocks.ReportSection) -> None:
    lines = [
        block
        for block in section.blocks
        if isinstance(block, blocks.Line) and block.style in _RICH_STYLES
    ]
    if lines:
        console.print()
    for line in lines:
        prefix = summaries.WARNING if line.style == "warning" else ""
        console.print(escape(prefix + line.text, _RICH_STYLES[line.style]), soft_wrap=True)


def _to_rich_table(table: blocks.Table) -> rich.table.Table:
    result = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for index, heading in enumerate(table.headings):
        result.add_column(
            escape(heading.strip()), justify="left" if index == 0 else "right", overflow="fold"
        )
    for index, row in enumerate(table.rows):
        is_winner = table.style == "ranked" and index == 0
        result.add_row(*map(escape, row), style="bold" if is_winner else None)
    return result
