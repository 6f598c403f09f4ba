"""Draws worst regret against window length, across the comparisons of a sweep."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rolling_regret.report import blocks, findings, style, wording
from rolling_regret.report.lineup import Look
from rolling_regret.workdir import ranking, summaries

_CAPTION = (
    "Each learner's worst regret over windows of N samples, at the step size whose upper bound is "
    "least for that N. Bars are the certified intervals, averaged over any seeds. The dashed line "
    "only shows the slope of root N, and is no bound. The theorems bound the regret of OGD and "
    "ConvgAdam by a multiple of root N, given a bounded set, bounded gradients and a step size "
    "in proportion to one over root N. On a given stream it may grow faster or slower below that."
)
_MARGIN = 1.3  # The axis reaches this factor beyond the shortest and the longest window.


class _Point(NamedTuple):
    """A learner's certified worst regret at one window. Both bounds are NaN if it has none."""

    window: int
    lower: float = math.nan
    upper: float = math.nan

    @property
    def height(self) -> float:
        """Where a logarithmic axis can show it, or NaN."""
        if not self.lower > 0:
            return math.nan
        if not math.isfinite(self.upper):
            return self.lower
        return (self.lower + self.upper) / 2


def plot(
    name: str, series: Sequence[ranking.Comparison], summary: summaries.Summary
) -> blocks.Plot | None:
    """Draws comparisons of one problem, by rising window. None if no run has a certified regret."""
    contenders = [contender for comparison in series for contender in comparison.contenders]
    contenders.sort(key=lambda contender: contender.index)
    methods = list(dict.fromkeys(contender.method for contender in contenders))
    certified = {}
    for method in methods:
        points = [_find_best_point(comparison, method) for comparison in series]
        if any(math.isfinite(point.lower) for point in points):
            certified[method] = points
    if not certified:
        return None
    own = {contender.method for contender in contenders if contender.is_own}

    data = next(filter(None, (findings.data_of(comparison, summary) for comparison in series)))
    loss = next(filter(None, (contender.runs[0].loss for contender in contenders)), "")
    figure, (axes,) = style.new_column_figure(" · ".join(filter(None, (data.label, loss, name))))
    axes.set(xscale="log", yscale="log", xlabel="window length N", ylabel="worst regret")
    for index, (method, points) in enumerate(certified.items()):
        _draw_method(axes, points, Look.of(method, index, method in own), index)
    windows = np.array([comparison.window for comparison in series])
    _draw_root_slope(axes, windows, [point for points in certified.values() for point in points])
    axes.set_xlim(windows[0] / _MARGIN, windows[-1] * _MARGIN)
    style.add_legend(figure)

    caption = _CAPTION + _describe_hidden_points(certified)
    if len({comparison.settings(without=["window"]) for comparison in series}) > 1:
        caption += " Other settings change with the window: see the list above."
    left_out = [method for method in methods if method not in certified]
    if left_out:
        caption += f" Left out, having no certified regret: {'; '.join(left_out)}."
    return blocks.Plot("window_length", "Worst regret against window length", caption, figure)


def _find_best_point(comparison: ranking.Comparison, method: str) -> _Point:
    """Returns a method's regret at the step size whose upper bound is least."""
    points = []
    for contender in comparison.contenders:
        if contender.method != method or contender.status != "ok":
            continue
        lower = contender.mean(ranking.regret_lower)
        upper = contender.mean(ranking.regret_upper)
        if math.isnan(upper):  # A stored infinity comes back as NaN.
            upper = math.inf
        if math.isfinite(lower):
            points.append(_Point(comparison.window, lower, upper))
    no_result = _Point(comparison.window)
    return min(points, key=lambda point: (point.upper, point.lower), default=no_result)


def _draw_method(axes: Axes, points: list[_Point], look: Look, index: int) -> None:
    windows = np.array([point.window for point in points], float)
    lower = np.array([point.lower for point in points])
    upper = np.array([point.upper for point in points])
    heights = np.array([point.height for point in points])
    axes.plot(windows, heights, marker=look.marker, ms=4, label=look.name, **look.line)

    has_upper = np.isfinite(upper)
    has_bar = (lower > 0) & has_upper
    axes.vlines(windows[has_bar], lower[has_bar], upper[has_bar], **look.paint)
    axes.plot(windows[~has_upper], heights[~has_upper], "^", **look.paint)
    below_axis = windows[lower <= 0]
    if below_axis.size:
        floor = np.full(
            len(below_axis), 0.03 + 0.05 * (index % 4)
        )  # So that no mark hides another.
        axes.plot(below_axis, floor, "v", transform=axes.get_xaxis_transform(), **look.paint)


def _draw_root_slope(axes: Axes, windows: np.ndarray, points: list[_Point]) -> None:
    """Draws root N through the lowest point of the shortest window that has any."""
    visible = [(point.window, point.height) for point in points if point.height > 0]
    window, height = min(visible, default=(windows[0], 1.0))
    line = height * np.sqrt(windows / window)
    axes.plot(windows, line, "--", color=style.GREY, lw=1, label="slope of root N", zorder=1)


def _describe_hidden_points(points_by_method: dict[str, list[_Point]]) -> str:
    """Gives in sentences each regret that the axes cannot show in full."""
    by_cause: dict[str, list[str]] = {}
    for method, points in points_by_method.items():
        for point in points:
            if math.isnan(point.lower):
                cause = "Not drawn"
            elif point.lower <= 0:
                cause = "Not certainly positive, so marked by a triangle at the bottom"
            elif point.upper == math.inf:
                cause = "With no upper bound, so drawn as a triangle at the lower"
            else:
                continue
            value = wording.format_interval(point.lower, point.upper) or "no result"
            by_cause.setdefault(cause, []).append(f"{method} at {point.window:,} ({value})")
    return "".join(f" {cause}: {'; '.join(entries)}." for cause, entries in by_cause.items())
