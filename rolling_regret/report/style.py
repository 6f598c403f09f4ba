"""The look that all figures share. Text is never parsed as mathematics."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates, figure, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from rolling_regret.report import terminal

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
GREY = "#777777"
_SETTINGS: Any = {
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.linewidth": 1.5,
    "savefig.dpi": 120,
}
_LONGEST_TEXT = 110


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Figures must be drawn and saved inside this."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def new_figure(
    title: str, rows: int = 1, columns: int = 1, *, sharex: bool = False, sharey: bool = False
) -> tuple[figure.Figure, list[Axes]]:
    """A figure, and its axes row by row."""
    result = figure.Figure((9, 0.9 + 2.7 * rows), layout="constrained")
    title = shortened(terminal.printable(title))
    result.suptitle(title, x=0.01, ha="left", fontsize=9.5, color=GREY)
    grid = list(result.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for axes in grid:  # Few enough that positions in the millions do not touch.
        axes.locator_params(axis="x", nbins=8 // columns)
    return result, grid


def add_legend(drawn: figure.Figure) -> None:
    """One legend for all the axes, beneath them."""
    entries: dict[str, Artist] = {}
    for axes in drawn.axes:
        # Not matplotlib's own list, which drops a user's name that begins with an underscore.
        named = {str(x.get_label()): x for x in (*axes.lines, *axes.collections)}
        entries |= {
            label: x for label, x in named.items() if label and not label.startswith("_child")
        }
    columns = max(1, min(len(entries), 120 // (8 + max(map(len, entries), default=0))))
    labels = [f" {shortened(label)}" for label in entries]
    # The legend gets room of its own, so that a long one cannot squeeze the axes away.
    drawn.set_figheight(drawn.get_figheight() + 0.2 * ((len(entries) - 1) // columns))
    drawn.legend(entries.values(), labels, loc="outside lower left", ncols=columns)


def shortened(text: str) -> str:
    """Without its middle, if it would be wider than a figure."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"


def dated(axes: Axes, seconds: np.ndarray) -> np.ndarray:
    """Gives the axes dates along the bottom, and returns where these Unix times are on it."""
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    axes.set_xlabel("")
    return dates.date2num(np.datetime64(0, "s")) + seconds / 86_400


def has_dates(axis: Axis) -> bool:
    return isinstance(axis.get_major_formatter(), dates.ConciseDateFormatter)


def plain_numbers(axis: Axis) -> None:
    """Ticks as plain text, also on a logarithmic axis, whose default is mathematics."""

    def text(value: float, position: int | None = None) -> str:
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"

    axis.set_major_formatter(ticker.FuncFormatter(text))
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        multiples = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else None
        locator = ticker.LogLocator(subs=multiples) if multiples else ticker.MaxNLocator(6)
        axis.set_major_locator(locator)
        axis.set_minor_formatter(ticker.NullFormatter())


def rendered(drawn: figure.Figure, kind: str) -> bytes:
    """The figure as "png" or "pdf"."""
    for axes in drawn.axes:
        if not has_dates(axes.xaxis):
            plain_numbers(axes.xaxis)
        plain_numbers(axes.yaxis)
    buffer = io.BytesIO()
    drawn.savefig(buffer, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None)
    drawn.set_layout_engine("none")  # The layout is settled, and is most of the cost.
    return buffer.getvalue()
