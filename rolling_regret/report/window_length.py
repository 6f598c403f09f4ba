"""The figure of worst regret against window length, across the comparisons of a sweep."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rolling_regret._core import errors
from rolling_regret.report import figures, findings, style
from rolling_regret.workdir import ranking, records

_CAPTION = (
    "Each learner's worst regret over windows of N samples, at the step size whose upper bound is "
    "least for that N. Bars are the certified intervals, averaged over any seeds. The dashed line "
    "only shows the slope of root N, and is no bound. The theorems bound the regret of OGD and "
    "ConvgAdam by a multiple of root N, given a bounded set, bounded gradients and a step size "
    "in proportion to one over root N. On a given stream it may grow faster or slower below that."
)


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
        return (self.lower + self.upper) / 2 if math.isfinite(self.upper) else self.lower


def figure(
    name: str, series: Sequence[ranking.Comparison], summary: records.Summary
) -> figures.Figure | None:
    """For comparisons of one problem, by rising window. None if no run has a certified regret."""
    contenders = sorted((x for each in series for x in each.contenders), key=lambda x: x.index)
    methods = dict.fromkeys(each.method for each in contenders)
    points = {method: [_best(each, method) for each in series] for method in methods}
    certified = [x for x in methods if any(math.isfinite(y.lower) for y in points[x])]
    if not certified:
        return None
    shown = dict(zip(certified, style.colours(), strict=False))
    data = next(filter(None, (findings.data_of(each, summary) for each in series)))
    loss = next(filter(None, (x.runs[0].loss for x in contenders)), "")
    drawn, (axes,) = style.new_figure(" · ".join(filter(None, (data.name, loss, name))))
    windows = np.array([each.window for each in series])
    axes.set(xscale="log", yscale="log", xlabel="window length N", ylabel="worst regret")
    for place, (method, colour) in enumerate(shown.items()):
        _draw(axes, errors.printable(method), points[method], colour, place)
    _draw_root(axes, windows, [point for method in shown for point in points[method]])
    axes.set_xlim(windows[0] / 1.3, windows[-1] * 1.3)
    style.add_legend(drawn)
    caption = _CAPTION + _unseen({method: points[method] for method in shown})
    if len({each.settings(without=["window"]) for each in series}) > 1:
        caption += " Other settings change with the window: see the list above."
    if left_out := [method for method in methods if method not in shown]:
        cause = "having no certified regret" + " or no colour left" * (len(certified) > len(shown))
        caption += f" Left out, {cause}: {'; '.join(left_out)}."
    return figures.Figure("window_length", "Worst regret against window length", caption, drawn)


def _best(comparison: ranking.Comparison, method: str) -> _Point:
    own = (x for x in comparison.contenders if x.method == method and x.status == "ok")
    bounds = [(x.mean(ranking.regret_lower), x.mean(ranking.regret_upper)) for x in own]
    # A stored infinity comes back as NaN.
    points = [
        _Point(comparison.window, lower, math.inf if math.isnan(upper) else upper)
        for lower, upper in bounds
        if math.isfinite(lower)
    ]
    return min(points, key=lambda x: (x.upper, x.lower), default=_Point(comparison.window))


def _draw(axes: Axes, label: str, points: list[_Point], colour: str, place: int) -> None:
    windows, lower, upper = np.array(points).T
    heights = np.array([point.height for point in points])
    axes.plot(windows, heights, "o-", color=colour, ms=4, label=label)
    bounded = np.isfinite(upper)
    whole = (lower > 0) & bounded
    axes.vlines(windows[whole], lower[whole], upper[whole], color=colour)
    axes.plot(windows[~bounded], heights[~bounded], "^", color=colour)
    if (below := windows[lower <= 0]).size:
        floor = np.full(len(below), 0.03 + 0.05 * place)  # So that no mark hides another.
        axes.plot(below, floor, "v", color=colour, transform=axes.get_xaxis_transform())


def _draw_root(axes: Axes, windows: np.ndarray, points: list[_Point]) -> None:
    """Through the lowest point of the shortest window that has any."""
    seen = sorted((x.window, x.height) for x in points if x.height > 0)
    window, height = seen[0] if seen else (windows[0], 1.0)
    line = height * np.sqrt(windows / window)
    axes.plot(windows, line, "--", color=style.GREY, lw=1, label="slope of root N", zorder=1)


def _unseen(points: dict[str, list[_Point]]) -> str:
    """Sentences that give each regret which the axes cannot show in full."""
    causes: dict[str, list[str]] = {}
    for method, own in points.items():
        for point in own:
            if math.isnan(point.lower):
                cause = "Not drawn"
            elif point.lower <= 0:
                cause = "Not certainly positive, so marked by a triangle at the bottom"
            elif point.upper == math.inf:
                cause = "With no upper bound, so drawn as a triangle at the lower"
            else:
                continue
            value = findings.interval(point.lower, point.upper) or "no result"
            causes.setdefault(cause, []).append(f"{method} at {point.window:,} ({value})")
    return "".join(f" {cause}: {'; '.join(found)}." for cause, found in causes.items())
