"""The report on a terminal. Text from the data is never taken as markup or control codes."""

from rich import box, console, table, text

from rolling_regret._core import errors
from rolling_regret.report import findings, sections
from rolling_regret.workdir import ranking, records

_WIDTH_IN_A_FILE = 200
_STYLES = {"answer": "bold", "advice": "bold", "body": "", "warning": "yellow"}


def plain(line: str, style: str = "") -> text.Text:
    return text.Text(errors.printable(line), style)


def description(data: records.DataDescription) -> list[str]:
    return [f"{name:11}{fact}" for name, fact in sections.facts(data).items()] + data.notes


def show(summary: records.Summary) -> None:
    """Prints each problem's tables first, so that its answer stays on the screen."""
    out = console.Console()
    out = out if out.is_terminal else console.Console(width=_WIDTH_IN_A_FILE)
    for comparison in ranking.comparisons(summary.runs):
        if comparison.name:
            out.print("", plain(comparison.name, "bold"), sep="\n")
        found = list(sections.of(comparison, summary))
        for heading, blocks in reversed(found):
            for grid in (x for x in blocks if isinstance(x, sections.Table)):
                out.print("", plain(f"{heading}:"), _grid(grid), sep="\n")
        for _, blocks in found:
            if lines := [x for x in blocks if isinstance(x, sections.Line) and x.style in _STYLES]:
                out.print()
            for line, style in lines:
                out.print(
                    plain("Warning: " * (style == "warning") + line, _STYLES[style]), soft_wrap=True
                )
    for line in findings.status(summary):
        out.print(plain(line, "yellow"), soft_wrap=True)


def _grid(given: sections.Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(given.headings):
        grid.add_column(
            plain(heading.strip()), justify="right" if place else "left", overflow="fold"
        )
    for place, row in enumerate(given.rows):
        grid.add_row(
            *map(plain, row), style="bold" if given.style == "ranked" and not place else None
        )
    return grid
