"""Redraws a crowded figure with a small panel for each learner, as print has no click to hide."""

import math

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rolling_regret.report import charts, style, wording
from rolling_regret.report.charts import Chart, Trace

MAX_TOGETHER = 4  # So many learners can be told apart by their dashes alone.
_COLUMNS = 3
_INCHES_PER_ROW = 0.85
_MAX_TITLE_LENGTH = 17
_SHADE = "#e8e8e8"
_PALE = (0.75, 0.75, 0.75, 1.0)


def for_print(figure: Figure) -> Figure:
    """Returns the figure, or if it has many learners the panels of its last chart that does."""
    crowded = [chart for chart in charts.read(figure) if len(chart.learners) > MAX_TOGETHER]
    if not crowded:
        return figure
    chart = crowded[-1]
    learners = chart.learners
    rows = math.ceil(len(learners) / _COLUMNS)
    title = f"{figure.get_suptitle()}\n{chart.title}".strip()
    result, grid = style.new_column_figure(title, rows, _COLUMNS, sharex=True, sharey=True)
    result.set_figheight(1 + _INCHES_PER_ROW * rows)
    _set_scales(grid[0], chart)
    for axes, learner in zip(grid, learners, strict=False):
        _draw_panel(axes, chart, learner)
    for index in range(len(learners), len(grid)):
        grid[index].set_visible(False)
        grid[index - _COLUMNS].tick_params(labelbottom=True)
    result.supxlabel(f"{chart.x.label}\npale: {style.shorten(learners[0], 40)}", fontsize="small")
    result.supylabel(chart.y.label, fontsize="small")
    return result


def _set_scales(axes: Axes, chart: Chart) -> None:
    """Sets the scales that all panels share, with as few ticks as a small panel has room for."""
    axes.set(
        xscale="log" if chart.x.kind == "log" else "linear",
        yscale="log" if chart.y.kind == "log" else "linear",
        xlim=chart.x.limits,
        ylim=chart.y.limits,
    )
    for axis, scale in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        axis.set_minor_locator(ticker.NullLocator())
        if scale.kind == "date":
            locator = dates.AutoDateLocator(minticks=1, maxticks=3)
            axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
            continue
        ticks = ticker.MaxNLocator(2).tick_values(*scale.limits)
        if scale.kind == "log" and scale.limits[1] > 20 * scale.limits[0]:
            low, high = np.log10(scale.limits)
            powers = np.arange(math.ceil(low), high)
            ticks = (10 ** powers[:: math.ceil(len(powers) / 2)]).tolist()
        axis.set_major_locator(ticker.FixedLocator(list(ticks)))


def _draw_panel(axes: Axes, chart: Chart, learner: str) -> None:
    """Draws one learner, over the first learner's lines in pale, and whatever belongs to none."""
    for trace in chart.traces:
        is_leader = trace.learner == chart.learners[0] and trace.label and trace.dashes
        if trace.learner is None or trace.learner == learner:
            _draw_trace(axes, trace)
        elif is_leader:
            _draw_trace(axes, trace._replace(colour=_PALE, marker="", width=1), zorder=1)
    is_own = learner.endswith(wording.OWN_SUFFIX)
    title = style.shorten(learner, _MAX_TITLE_LENGTH)
    axes.set_title(title, fontsize="small", fontweight="bold" if is_own else "normal", pad=2)
    axes.tick_params(labelsize="small")
    if is_own:
        axes.set_facecolor(_SHADE)


def _draw_trace(axes: Axes, trace: Trace, zorder: int = 2) -> None:
    x, y = trace.points.T
    if trace.kind == "area":
        for part in np.split(trace.points, np.flatnonzero(np.isnan(x))):
            axes.fill(*part[~np.isnan(part[:, 0])].T, color=trace.colour, lw=trace.width)
        return
    dashes = "-" if trace.learner else trace.dashes  # Alone in its panel, it needs no dashes.
    axes.plot(
        x,
        y,
        color=trace.colour,
        lw=min(trace.width, 1.4),
        ls=dashes if trace.dashes else "",
        marker=trace.marker,
        ms=0.6 * trace.marker_size,
        zorder=zorder,
    )
