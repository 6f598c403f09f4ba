"""Prints the answer at a glance: the verdict, one table and the next step. The page has the rest.

Text from the data is never taken as markup or control codes.
"""

import itertools
import textwrap

import rich.cells
import rich.console
import rich.text

from rolling_regret._core import errors
from rolling_regret.report import blocks, glance, tables
from rolling_regret.workdir import summaries

WIDTH = 100
MAX_LINES = 19  # The command adds one, with the page's path.
_MIN_TABLE_ROWS = 3
_MAX_LINES_EACH = 3
_MAX_CELL_WIDTH = 34
_RICH_STYLES = {"answer": "bold", "warning": "yellow", "small": "dim"}


def show(summary: summaries.Summary) -> None:
    """Prints the answer."""
    console = rich.console.Console()
    width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    for line in _lay_out(glance.summarise(summary), width):
        console.print(escape(line.text, _RICH_STYLES.get(line.style, "")), soft_wrap=True)


def escape(line: str, style: str = "") -> rich.text.Text:
    """Makes text that rich prints as it is, with any control characters spelt out."""
    return rich.text.Text(errors.printable(line), style)


def describe_data(data: summaries.DataDescription) -> list[str]:
    """Returns the lines that say what was understood of a group's data."""
    facts = [f"{heading:11}{fact}" for heading, fact in tables.list_facts(data).items()]
    return facts + data.notes


def _lay_out(answer: glance.Glance, width: int) -> list[blocks.Line]:
    """Fits the answer into `MAX_LINES`. Warnings come before the table's later rows."""
    table = _format_table(answer.table, width) if answer.table else []
    ending = _wrap(blocks.Line(answer.next_step), width)
    room = MAX_LINES - len(ending) - min(len(table), 1 + _MIN_TABLE_ROWS) - 4

    opening: list[blocks.Line] = []
    remarks: list[blocks.Line] = []
    left_out = 0
    for lines, place in ((answer.verdict, opening), (answer.remarks, remarks)):
        for line in lines:
            wrapped = _wrap(line, width)
            if left_out or len(opening) + len(remarks) + len(wrapped) > room:
                left_out += 1
            else:
                place += wrapped
    if left_out:
        notes = "1 more note is" if left_out == 1 else f"{left_out} more notes are"
        remarks.append(blocks.Line(f"{notes} on the page.", "warning"))

    rows_left = MAX_LINES - len(opening) - len(remarks) - len(ending) - 2
    if len(table) > rows_left:
        table = _cut_table(table, answer.kept_row, rows_left)
    gap = [blocks.Line("")]
    return opening + gap + (table + gap if table else []) + remarks + ending


def _cut_table(table: list[blocks.Line], kept_row: int, room: int) -> list[blocks.Line]:
    """Keeps the heading, the first rows, and the row that must be seen."""
    heading, *rows = table
    kept = rows[: room - 2]
    if kept_row >= len(kept):
        kept[-1] = rows[kept_row]
    return [heading, *kept, blocks.Line(f"and {len(rows) - len(kept)} more", "small")]


def _wrap(line: blocks.Line, width: int) -> list[blocks.Line]:
    prefix = summaries.WARNING if line.style == "warning" else ""
    text = errors.printable(prefix + line.text)
    width = width * len(text) // max(rich.cells.cell_len(text), 1) or width  # For wide letters.
    parts = textwrap.wrap(
        text, width, max_lines=_MAX_LINES_EACH, placeholder=" …", break_on_hyphens=False
    )
    return [line._replace(text=part) for part in parts]


def _format_table(table: blocks.Table, width: int) -> list[blocks.Line]:
    """Aligns as many columns as fit, from the left."""
    columns = [
        [_shorten(errors.printable(cell)) for cell in column]
        for column in zip(table.headings, *table.rows, strict=True)
    ]
    widths = [max(map(rich.cells.cell_len, column)) for column in columns]
    count = sum(end <= width + 2 for end in itertools.accumulate(each + 2 for each in widths))
    lines = []
    for number, cells in enumerate(zip(*columns[: max(count, 1)], strict=True)):
        gaps = [
            " " * (each - rich.cells.cell_len(x)) for x, each in zip(cells, widths, strict=False)
        ]
        rest = (gap + cell for gap, cell in zip(gaps[1:], cells[1:], strict=True))
        text = "  ".join([cells[0] + gaps[0], *rest]).rstrip()
        lines.append(blocks.Line(text, "body" if number else "small"))
    return lines


def _shorten(cell: str) -> str:
    if len(cell) <= _MAX_CELL_WIDTH:
        return cell
    half = _MAX_CELL_WIDTH // 2 - 1
    return f"{cell[:half]}…{cell[-half:]}"
