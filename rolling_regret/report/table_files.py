"""Writes the comparison's tables as LaTeX and CSV, in which a user's text stays text."""

import csv
import io
import math

from rolling_regret._core import errors
from rolling_regret.report.comparison import PaperTable

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the end of a row, LaTeX would take these for its options.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)
_FORMULA_SIGNS = ("=", "+", "-", "@")  # A spreadsheet runs a cell that begins with one.
_MAX_NARROW_COLUMNS = 4


def to_latex(paper: PaperTable) -> str:
    """Writes a floating table that needs no package. A wide one spans both of a page's columns."""
    headings = paper.table.headings
    is_wide = len(headings) > _MAX_NARROW_COLUMNS
    kind = "table*" if is_wide else "table"
    titles = [_escape(heading) for heading in headings]
    if is_wide:  # Headings are broken into lines, or they would set the columns' widths.
        titles = [_stack_words(heading) for heading in headings]
    rows = [
        [
            rf"\textbf{{{_escape(cell)}}}" if (row, column) in paper.bold else _escape(cell)
            for column, cell in enumerate(cells)
        ]
        for row, cells in enumerate(paper.table.rows)
    ]
    lines = [
        rf"\begin{{{kind}}}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}" if is_wide else r"\centering\small",
        rf"\caption{{{_escape(paper.caption)}}}",
        rf"\label{{tab:{paper.name}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(headings) - 1)}}}",
        r"\hline",
        " & ".join(titles) + r" \\",
        r"\hline",
        *(" & ".join(cells) + r" \\" for cells in rows),
        r"\hline",
        r"\end{tabular}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"


def to_csv(paper: PaperTable) -> str:
    """Writes a line for each learner and stream. A number that is not known is left empty."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(paper.records[0]), lineterminator="\n")
    writer.writeheader()
    for record in paper.records:
        writer.writerow({name: _to_cell(value) for name, value in record.items()})
    return text.getvalue()


def _escape(text: str) -> str:
    return errors.printable(text).translate(_LATEX)


def _stack_words(heading: str) -> str:
    words = heading.replace("_", "_ ").split()
    return r"\shortstack[r]{" + r"\\".join(map(_escape, words)) + "}"


def _to_cell(value: object) -> object:
    if isinstance(value, str):
        text = errors.printable(value)
        if text.lstrip().startswith(_FORMULA_SIGNS):
            return f"'{text}"
        return text
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
