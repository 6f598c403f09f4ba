"""The look that all figures share, wherever `matplotlibrc` does not ask for another."""

import contextlib
import io
import itertools
import logging
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends import backend_agg
from matplotlib.figure import Figure

from rolling_regret._core import errors

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933")
OWN_COLOUR = "#000000"  # Of the user's own learners.
# Matplotlib's and Plotly's names. With markers, they tell lines apart without colour.
DASHES = {"-": "solid", "--": "dash", "-.": "dashdot", ":": "dot"}
MARKERS = "osDP"
GREY = "#777777"

# Matplotlib types these keys as literals, for which not every version has a name.
_DEFAULT_SETTINGS: dict[Any, object] = {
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
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.2,
    "legend.fontsize": "small",
    "lines.linewidth": 1.5,
    "savefig.dpi": 150,
}
_DEFAULT_INCHES = (9, 3.6)
# Shrunk to a column of 3.3 inches, such a figure's smallest text is still over 6 points.
_COLUMN_INCHES = (4.2, 2.9)
_MAX_TEXT_LENGTH = 110
_TITLE_LETTERS_PER_INCH = 12.5
_NAMED = "names"
_SECONDS_PER_DAY = 86_400
# To lay out a legend: the letters of a 1-point font in an inch, the width of an entry's symbol in
# letters, and a row's height in inches.
_LETTERS_PER_INCH = 140
_SYMBOL_LETTERS = 6
_LEGEND_ROW_INCHES = 0.2

logging.getLogger("fontTools.subset").setLevel(logging.WARNING)  # absl would show each glyph.


@contextlib.contextmanager
def apply() -> Iterator[None]:
    """Applies the style. Figures must be drawn and saved inside this."""
    settings = {key: value for key, value in _DEFAULT_SETTINGS.items() if not _user_has_set(key)}
    # Names from the data are never read as mathematics or TeX.
    settings["text.parse_math"] = False
    settings["text.usetex"] = False
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _user_has_set(key: Any) -> bool:
    return bool(matplotlib.rcParams[key] != matplotlib.rcParamsDefault[key])


def choose_colours() -> list[str]:
    """Returns `COLOURS`, or as many from the user's own cycle."""
    user_colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color")
    if user_colours and _user_has_set("axes.prop_cycle"):
        return list(itertools.islice(itertools.cycle(user_colours), len(COLOURS)))
    return list(COLOURS)


class _StyledFigure(Figure):
    """A figure that is saved in the style, as only then are fonts embedded and ticks made."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Saves it as `Figure.savefig` does."""
        with apply():
            super().savefig(*args, **kwargs)


def new_column_figure(
    title: str, rows: int = 1, columns: int = 1, *, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Does what `new_figure` does, for one column of a paper."""
    return new_figure(title, rows, columns, sharex=sharex, sharey=sharey, inches=_COLUMN_INCHES)


def new_figure(
    title: str,
    rows: int = 1,
    columns: int = 1,
    *,
    sharex: bool = False,
    sharey: bool = False,
    inches: tuple[float, float] = _DEFAULT_INCHES,
) -> tuple[Figure, list[Axes]]:
    """Makes a figure as wide as a page, and returns it with its axes, row by row."""
    width, height = inches
    if _user_has_set("figure.figsize"):
        width, height = matplotlib.rcParams["figure.figsize"]
    # A quarter of the height is for the title and the legend, and each row takes the rest again.
    figure = _StyledFigure((width, height / 4 * (1 + 3 * rows)), layout="constrained")
    lines = [shorten(errors.printable(line)) for line in title.split("\n")]
    letters = int(_TITLE_LETTERS_PER_INCH * width)
    title = "\n".join(textwrap.fill(line, letters) for line in lines)
    figure.suptitle(title, x=0.01, ha="left", fontsize="medium", color=GREY)
    grid = list(figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for axes in grid:  # Few enough ticks that positions in the millions do not touch.
        axes.locator_params(axis="x", nbins=max(int(width) // columns, 2))
    return figure, grid


def add_legend(figure: Figure) -> None:
    """Adds one legend for all the axes, beneath them."""
    # Matplotlib's own list of entries would drop a user's name that begins with an underscore.
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        for artist in (*axes.lines, *axes.collections):
            label = str(artist.get_label())
            if label and not label.startswith("_child"):
                entries[label] = artist

    letters_per_row = int(
        _LETTERS_PER_INCH * figure.get_figwidth() / matplotlib.rcParams["font.size"]
    )
    letters_per_entry = _SYMBOL_LETTERS + max(map(len, entries), default=0)
    columns = max(1, min(len(entries), letters_per_row // letters_per_entry))
    # The legend gets room of its own, so that a long one cannot squeeze the axes away.
    extra_rows = (len(entries) - 1) // columns
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * extra_rows)
    labels = [f" {shorten(label, letters_per_row - _SYMBOL_LETTERS)}" for label in entries]
    figure.legend(entries.values(), labels, loc="outside lower left", ncols=columns)


def shorten(text: str, length: int = _MAX_TEXT_LENGTH) -> str:
    """Cuts out the middle of a text that has more than so many letters."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def has_names(axis: Axis) -> bool:
    """Tells whether an axis has been given names in place of numbers."""
    return axis.get_gid() == _NAMED


def name_rows(axes: Axes, names: list[str]) -> None:
    """Puts names in place of the numbers 0, 1, 2... on the vertical axis, from the top down."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.yaxis.set_gid(_NAMED)


def use_date_axis(axes: Axes, seconds: np.ndarray) -> np.ndarray:
    """Gives the axes dates along the bottom, and returns where these Unix times are on it."""
    locator = dates.AutoDateLocator(minticks=2, maxticks=6)
    axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    axes.set_xlabel("")
    return dates.date2num(np.datetime64(0, "s")) + seconds / _SECONDS_PER_DAY


def format_ticks(figure: Figure) -> None:
    """Gives every axis but one of dates plain numbers. The ticks depend on all that was drawn."""
    for axes in figure.axes:
        if not isinstance(axes.xaxis.get_major_formatter(), dates.ConciseDateFormatter):
            _use_plain_numbers(axes.xaxis)
        if not has_names(axes.yaxis):
            _use_plain_numbers(axes.yaxis)


def _use_plain_numbers(axis: Axis) -> None:
    """Labels ticks in plain text, also on a logarithmic axis, whose default is mathematics."""
    axis.set_major_formatter(ticker.FuncFormatter(_format_tick))
    if axis.get_scale() != "log" or isinstance(axis.get_major_locator(), ticker.FixedLocator):
        return
    low, high = axis.get_view_interval()
    axis.set_minor_locator(ticker.NullLocator())  # They are most of what drawing costs.
    if high > 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1,), numticks=7))
    elif high > 6 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(ticker.MaxNLocator(5))


def _format_tick(value: float, position: int | None = None) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def render(figure: Figure, file_format: str) -> bytes:
    """Renders the figure as "png" or "pdf". The same figure always gives the same bytes."""
    _freeze_layout(figure)
    metadata = {"CreationDate": None} if file_format == "pdf" else None
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


def _freeze_layout(figure: Figure) -> None:
    """Lays a figure out once and for all. With a layout engine, it is drawn twice for each file."""
    engine = figure.get_layout_engine()
    if engine is None:
        return
    format_ticks(figure)
    with (
        apply(),
        matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}),
    ):
        for artist in figure.findobj():
            if hasattr(artist, "set_fontfeatures"):  # Texts have it, in newer versions.
                artist.set_fontfeatures(["-liga"])  # For one ligature, a PDF embeds its font again.
        backend_agg.FigureCanvasAgg(figure)  # It remembers the size of each text.
        dpi = matplotlib.rcParams["savefig.dpi"]
        if dpi != "figure":
            figure.set_dpi(dpi)
        engine.execute(figure)
        figure.set_layout_engine(None)
