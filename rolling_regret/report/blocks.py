"""What a report is made of: sections of lines, tables and images, which know no medium."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import matplotlib.figure


class Line(NamedTuple):
    """A paragraph of plain text."""

    text: str
    style: Literal["answer", "advice", "body", "warning", "small"] = "body"


class Table(NamedTuple):
    """Rows of formatted cells. In one that is "ranked", the first row stands out.

    So does each cell whose row and column are in `bold`.
    """

    headings: list[str]
    rows: list[list[str]]
    style: Literal["ranked", "narrow", "wide", "facts"] = "wide"
    bold: frozenset[tuple[int, int]] = frozenset()


class Image(NamedTuple):
    """A figure. `name` is the stem of its files, in the workdir's `figures`."""

    name: str
    figure: matplotlib.figure.Figure


class ReportSection(NamedTuple):
    """A heading, which may be empty, and what stands under it."""

    heading: str
    blocks: Sequence[Line | Table | Image]


class Plot(NamedTuple):
    """A figure, with the stem of its files and the page's words for it."""

    name: str
    heading: str
    caption: str
    figure: matplotlib.figure.Figure

    def to_section(self, suffix: str) -> ReportSection:
        """Makes a section of it. The suffix keeps its files apart from those of its kind."""
        image = Image(self.name + suffix, self.figure)
        return ReportSection(self.heading, [Line(self.caption, "small"), image])
