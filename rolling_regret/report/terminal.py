"""The report on a terminal. Text from the data is never taken as markup or control codes."""

import re

from rich import box, console, table, text

from rolling_regret import errors
from rolling_regret.report import findings
from rolling_regret.results import ranking, records, stored

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_WIDTH_IN_A_FILE = 200


def printable(line: str) -> str:
    """With control characters spelt out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line)


def plain(line: str, style: str = "") -> text.Text:
    return text.Text(printable(line), style)


def facts(data: records.DataDescription) -> dict[str, str]:
    """What was understood of a group's data."""
    classes = data.classes
    kind = f"{len(classes):,} classes: {errors.listing(classes, 12)}" if classes else "a number"
    rows = f"{data.rows:,} rows" if data.rows else "rows as they come"
    return {
        "data": f"{data.short_name} ({data.format}), {rows}, {data.features:,} features",
        "target": f"{data.target}, {kind}",
        "loss": "; ".join(data.loss),
        "scaling": data.scale,
        "comparator": "; ".join(data.comparator),
    }


def description(data: records.DataDescription) -> list[str]:
    return [f"{name:11}{fact}" for name, fact in facts(data).items()] + data.notes


def show(results: stored.Results) -> None:
    """Prints each comparison's table, answer and warnings."""
    out = console.Console()
    out = out if out.is_terminal else console.Console(width=_WIDTH_IN_A_FILE)
    for comparison in ranking.comparisons(results.record.runs):
        data = findings.data_of(comparison, results.record)
        classifies = bool(data and data.classes)
        headings, rows = findings.table(comparison, classifies)
        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for place, heading in enumerate(headings):
            grid.add_column(heading.strip(), justify="right" if place else "left", overflow="fold")
        for place, row in enumerate(rows):
            grid.add_row(*map(plain, row), style=None if place else "bold")
        if comparison.name:
            out.print(plain(""), plain(comparison.name, "bold"), sep="\n")
        out.print("", grid, "")
        for line in findings.answer(comparison, classifies):
            out.print(plain(line), soft_wrap=True)
        for line in findings.warnings(comparison, classifies):
            out.print(plain(f"Warning: {line}", "yellow"), soft_wrap=True)
    for line in findings.status(results.record):
        out.print(plain(line, "yellow"), soft_wrap=True)
