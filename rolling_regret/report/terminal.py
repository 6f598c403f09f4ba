"""The report on a terminal. Text from the data is never taken as markup or control codes."""

from rich import box, console, table, text

from rolling_regret._core import errors
from rolling_regret.report import audits, findings, opening
from rolling_regret.results import ranking, records, stored

_WIDTH_IN_A_FILE = 200


def plain(line: str, style: str = "") -> text.Text:
    return text.Text(errors.printable(line), style)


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


def description(data: records.DataDescription) -> list[str]:
    return [f"{name:11}{fact}" for name, fact in facts(data).items()] + data.notes


def show(results: stored.Results) -> None:
    """Prints each comparison's table, answer and warnings."""
    out = console.Console()
    out = out if out.is_terminal else console.Console(width=_WIDTH_IN_A_FILE)
    for comparison in ranking.comparisons(results.record.runs):
        data = findings.data_of(comparison, results.record)
        if comparison.name:
            out.print(plain(""), plain(comparison.name, "bold"), sep="\n")
        out.print("", _grid(*findings.table(comparison, bool(data and data.classes))), "")
        for each in comparison.contenders:
            if data and (audit := each.runs[0].audit):
                out.print(plain(f"The {each.family}:"), soft_wrap=True)
                out.print(_grid(*audits.cadence_table(each.runs[0], audit, data)), "")
        for paragraph in opening.paragraphs(comparison, data):
            out.print(plain(" ".join(paragraph), "bold"), "", sep="\n", soft_wrap=True)
        for line in findings.answer(comparison, data):
            out.print(plain(line), soft_wrap=True)
        for line in findings.warnings(comparison, data):
            out.print(plain(f"Warning: {line}", "yellow"), soft_wrap=True)
    for line in findings.status(results.record):
        out.print(plain(line, "yellow"), soft_wrap=True)


def _grid(headings: list[str], rows: list[list[str]]) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        grid.add_column(
            plain(heading.strip()), justify="right" if place else "left", overflow="fold"
        )
    for place, row in enumerate(rows):
        grid.add_row(*map(plain, row), style=None if place else "bold")
    return grid
