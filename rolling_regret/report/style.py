"""The look that all figures share, wherever `matplotlibrc` does not ask for another."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates, figure, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends import backend_agg

from rolling_regret._core import errors

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
GREY = "#777777"
_TEXT_STAYS_TEXT: Any = {"text.parse_math": False, "text.usetex": False}
_NO_LAYOUT: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
_SETTINGS: Any = {
    "pdf.fonttype": 42,  # TrueType, as publishers require.
    "ps.fonttype": 42,
    "font.size": 9.5,
    "axes.titlesize": "medium",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "lines.linewidth": 1.5,
    "savefig.dpi": 120,
}
_LONGEST_TEXT = 110
logging.getLogger("fontTools.subset").setLevel(logging.WARNING)  # absl would show each glyph.


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Figures must be drawn and saved inside this."""
    ours = {key: value for key, value in _SETTINGS.items() if not _is_set(key)}
    with matplotlib.rc_context(ours | _TEXT_STAYS_TEXT), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _is_set(key: Any) -> bool:
    return bool(matplotlib.rcParams[key] != matplotlib.rcParamsDefault[key])


def colours() -> list[Any]:
    """As many as `COLOURS`."""
    own = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color")
    cycle = itertools.cycle(own if own and _is_set("axes.prop_cycle") else COLOURS)
    return list(itertools.islice(cycle, len(COLOURS)))


class _Figure(figure.Figure):
    """Fonts are embedded, and ticks are made, only when it is saved."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with applied():
            super().savefig(*args, **kwargs)


def new_figure(
    title: str, rows: int = 1, columns: int = 1, *, sharex: bool = False, sharey: bool = False
) -> tuple[figure.Figure, list[Axes]]:
    """A figure, and its axes row by row."""
    width, height = matplotlib.rcParams["figure.figsize"] if _is_set("figure.figsize") else (9, 3.6)
    result = _Figure((width, height / 4 * (1 + 3 * rows)), layout="constrained")
    title = shortened(errors.printable(title))
    result.suptitle(title, x=0.01, ha="left", fontsize="medium", color=GREY)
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
    letters = int(127 * drawn.get_figwidth() / matplotlib.rcParams["font.size"])
    columns = max(1, min(len(entries), letters // (8 + max(map(len, entries), default=0))))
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


def finished(drawn: figure.Figure) -> figure.Figure:
    """With its ticks, which depend on all that was drawn."""
    for axes in drawn.axes:
        if not has_dates(axes.xaxis):
            plain_numbers(axes.xaxis)
        plain_numbers(axes.yaxis)
    return drawn


def rendered(drawn: figure.Figure, kind: str) -> bytes:
    """The figure as "png" or "pdf"."""
    buffer = io.BytesIO()
    if drawn.get_layout_engine():
        _lay_out(finished(drawn))
    drawn.savefig(buffer, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None)
    return buffer.getvalue()


def _lay_out(drawn: Any) -> None:
    """Once and for all, as a figure with any layout engine is drawn twice for each file."""
    with applied(), matplotlib.rc_context(_NO_LAYOUT):
        for label in drawn.findobj(lambda artist: hasattr(artist, "set_fontfeatures")):
            label.set_fontfeatures(["-liga"])  # For one ligature, a PDF embeds its font again.
        backend_agg.FigureCanvasAgg(drawn)  # It remembers the size of each text.
        if (dpi := matplotlib.rcParams["savefig.dpi"]) != "figure":
            drawn.set_dpi(dpi)
        drawn.get_layout_engine().execute(drawn)
        drawn.set_layout_engine(None)
