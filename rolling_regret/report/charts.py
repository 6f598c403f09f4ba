"""Reads what a figure shows as plain data, so that it can be shown in other ways too.

A figure is described once, with Matplotlib. From its chart, `interactive.py` makes the page's
version, and `panels.py` one with a panel for each learner.
"""

from typing import Literal, NamedTuple

import numpy as np
from matplotlib import collections, colors, dates
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rolling_regret.report import style


class Trace(NamedTuple):
    """A line, some markers, or an area.

    Attributes:
        points: `(n, 2)`, with a row of NaN between the parts.
        learner: The learner that it belongs to, if any.
        label: Its entry in the legend, or "".
        dashes: A key of `style.DASHES`, or None if its points are not joined.
        marker: Matplotlib's sign for it, or "".
    """

    kind: Literal["line", "area"]
    points: np.ndarray
    learner: str | None
    label: str
    colour: tuple[float, float, float, float]
    width: float = 0.0
    dashes: str | None = None
    marker: str = ""
    marker_size: float = 0.0


class Scale(NamedTuple):
    """One axis. Dates are in days since Matplotlib's epoch, and `names` are those of 0, 1, 2..."""

    label: str
    kind: Literal["linear", "log", "date"]
    limits: tuple[float, float]
    names: list[str] | None = None


class Chart(NamedTuple):
    """One pair of axes, and all that is drawn on them."""

    title: str
    x: Scale
    y: Scale
    traces: list[Trace]

    @property
    def learners(self) -> list[str]:
        """The learners that it shows, in order."""
        return list(dict.fromkeys(trace.learner for trace in self.traces if trace.learner))


def read(figure: Figure) -> list[Chart]:
    """Reads each of a figure's axes."""
    return [_read_axes(axes) for axes in figure.axes]


def _read_axes(axes: Axes) -> Chart:
    x = Scale(axes.get_xlabel(), "log" if axes.get_xscale() == "log" else "linear", axes.get_xlim())
    y = Scale(axes.get_ylabel(), "log" if axes.get_yscale() == "log" else "linear", axes.get_ylim())
    if isinstance(axes.xaxis.get_major_formatter(), dates.ConciseDateFormatter):
        x = x._replace(kind="date")
    if style.has_names(axes.yaxis):
        y = y._replace(names=[label.get_text() for label in axes.get_yticklabels()])
    traces = [*map(_read_collection, axes.collections), *(_read_line(axes, x) for x in axes.lines)]
    return Chart(axes.get_title(loc="left"), x, y, traces)


def _read_line(axes: Axes, line: Line2D) -> Trace:
    points = np.asarray(line.get_xydata(), float)
    if line.get_transform() != axes.transData and len(points):  # It is placed by the frame.
        points = (line.get_transform() - axes.transData).transform(points)
    marker = str(line.get_marker())
    return Trace(
        kind="line",
        points=points,
        learner=line.get_gid(),
        label=_read_label(line),
        colour=colors.to_rgba(line.get_color(), line.get_alpha()),
        width=line.get_linewidth(),
        dashes=line.get_linestyle() if line.get_linestyle() in style.DASHES else None,  # type: ignore[arg-type]
        marker="" if marker == "None" else marker,
        marker_size=line.get_markersize(),
    )


def _read_collection(shapes: collections.Collection) -> Trace:
    gap = np.full((1, 2), np.nan)
    parts = [part for path in shapes.get_paths() for part in (np.asarray(path.vertices), gap)]
    points = np.concatenate(parts or [gap])
    colour = tuple(np.asarray(shapes.get_edgecolor())[0].tolist())
    width = float(np.max(shapes.get_linewidth()))
    trace = Trace("area", points, shapes.get_gid(), _read_label(shapes), colour, width)
    if isinstance(shapes, collections.LineCollection):
        return trace._replace(kind="line", dashes="-")
    return trace


def _read_label(artist: Artist) -> str:
    label = str(artist.get_label())
    if label.startswith("_child"):
        return ""
    return label
