"""Describes and draws each learner's worst regret against the window's length."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rolling_regret._core import errors
from rolling_regret.metrics import regret, scores
from rolling_regret.regret.curve.results import RegretCurve
from rolling_regret.report import style, wording
from rolling_regret.report.blocks import Line, Plot
from rolling_regret.report.lineup import Lineup, Look
from rolling_regret.workdir import ranking

HEADING = "Every window length"
ReadCurve = Callable[[int], RegretCurve]  # By the run's index.

_NUM_POINTS = 600
_MAX_DEPTH = 300  # The axis ends at most this factor below the lowest curve's highest point.
_MARGIN = 1.5  # The factor that is left free above and below the curves.
_STRIP_HEIGHT = 0.02  # Of the axes, for each learner's mark of a regret of 0 or less.


class _Points(NamedTuple):
    """The lengths of a contender's curve that are drawn, with their bounds."""

    contender: ranking.Contender
    window: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def describe(comparison: ranking.Comparison) -> list[Line]:
    """Gives each learner's largest regret over root N. Without any curve, there are no lines."""
    contenders = list(filter(_has_curve, comparison.best_of_each))
    if not contenders:
        return []
    peaks = []
    for contender in contenders:
        peak = _summary_of(contender).peak
        bounds = wording.format_interval(peak.lower, peak.upper)
        peaks.append(f"{bounds} for {contender.name} (N = {peak.window:,})")
    first = _summary_of(contenders[0])
    seed = " of the first seed" if len(contenders[0].runs) > 1 else ""
    text = (
        f"In windows of N = {first.shortest:,} to {first.longest:,} samples{seed}, the largest "
        f"regret over root N was {wording.join_with_and(peaks)}, where each N is a length at which "
        "the lower bound is reached."
    )
    messages = dict.fromkeys(_summary_of(contender).message for contender in contenders)
    warnings = [Line(scores.with_config_keys(each), "warning") for each in messages if each]
    return [Line(text), *warnings]


def plot(lineup: Lineup, read_curve: ReadCurve) -> Plot:
    """Draws the curves of each learner's best step, beside root N and the theorems' bounds."""
    shown = list(filter(_has_curve, lineup.best))
    curves = [_choose_points(contender, read_curve(contender.index)) for contender in shown]
    figure, (axes,) = style.new_column_figure(lineup.title)
    axes.set(xscale="log", yscale="log", xlabel="window length N", ylabel="worst regret")
    caption = (
        "The largest regret of any window of each length, for each learner at its best step. A "
        "line is the lower bound, and its band reaches the upper. Triangles mark the largest "
        "regret over √N."
    )
    if curves:
        caption += _draw_curves(axes, lineup, curves)
    style.add_legend(figure)
    return Plot("every_length", HEADING, caption + lineup.name_left_out(shown), figure)


def _has_curve(contender: ranking.Contender) -> bool:
    summary = contender.runs[0].scored.regret_curve
    return summary is not None and math.isfinite(summary.peak.lower)


def _summary_of(contender: ranking.Contender) -> scores.CurveSummary:
    summary = contender.runs[0].scored.regret_curve
    assert summary
    return summary


def _choose_points(contender: ranking.Contender, curve: RegretCurve) -> _Points:
    """Keeps lengths that are evenly spread on a logarithmic axis, and the peak's."""
    spread = np.geomspace(curve.window[0], curve.window[-1], _NUM_POINTS).round()
    kept = np.isin(curve.window, [*spread, _summary_of(contender).peak.window])
    return _Points(contender, curve.window[kept], curve.lower[kept], curve.upper[kept])


def _draw_curves(axes: Axes, lineup: Lineup, curves: list[_Points]) -> str:
    """Draws all that the figure holds, and returns what its caption must add."""
    caption = ""
    lengths = curves[0].window
    factor = _summary_of(curves[0].contender).peak.lower
    factor = factor if factor > 0 else 1.0
    roots = factor * np.sqrt(lengths)
    bounds = [_compute_bounds(points) for points in curves]
    bottom, top = _choose_limits(curves, [roots, *bounds])
    axes.set_ylim(bottom, top)

    for points in curves:
        _draw_curve(
            axes, points, lineup.look_of(points.contender), lineup.label_of(points.contender)
        )
    axes.plot(lengths, roots, "--", color=style.GREY, lw=1, label=f"{factor:.3g} √N")
    for points, bound in zip(curves, bounds, strict=True):
        if np.isfinite(bound).any():
            label = errors.printable(f"bound for {points.contender.family}")
            paint = lineup.look_of(points.contender).paint
            axes.plot(points.window, bound, ":", lw=0.8, label=label, **paint)
    if any(np.isfinite(bound).any() for bound in bounds):
        caption += " Thin dotted lines are the theorems' bounds at those steps."

    with_none = [points for points in curves if (points.upper <= 0).any()]
    for number, points in enumerate(with_none):
        _mark_no_regret(axes, points, lineup.look_of(points.contender), number)
    if any((points.lower <= 0).any() for points in curves):
        caption += (
            " These axes cannot show 0: a line is left out where the lower bound is 0 or less, "
            "and a bar along the bottom marks the lengths at which the upper bound is too."
        )
    return caption


def _compute_bounds(points: _Points) -> np.ndarray:
    """Computes the theorem's bound at each length. It is NaN if no theorem covers the run."""
    contender = points.contender
    setting = _summary_of(contender).setting
    if setting is None or contender.step_size is None:
        return np.full(len(points.window), np.nan)
    bound = regret.BOUNDS[contender.learner]
    settings = [dataclasses.replace(setting, window=length) for length in points.window.tolist()]
    return np.array([bound(each, contender.step_size) for each in settings])


def _choose_limits(curves: list[_Points], guides: list[np.ndarray]) -> tuple[float, float]:
    """Finds a range that holds the lines, but does not follow a curve all the way down to 0."""
    lines = [np.r_[points.lower, points.upper] for points in curves] + guides
    visible = [line[np.isfinite(line) & (line > 0)] for line in lines]
    visible = [line for line in visible if len(line)]
    bottom = min(max(line.min(), line.max() / _MAX_DEPTH) for line in visible)
    return bottom / _MARGIN, max(line.max() for line in visible) * _MARGIN


def _draw_curve(axes: Axes, points: _Points, look: Look, label: str) -> None:
    bottom, top = axes.get_ylim()
    low = np.clip(points.lower, bottom, top)
    high = np.clip(points.upper, bottom, top)
    axes.fill_between(points.window, low, high, alpha=0.2, lw=0, **look.paint)
    line = np.where(points.lower > 0, points.lower, np.nan)
    axes.plot(points.window, line, label=label, **look.line)
    at_peak = points.window == _summary_of(points.contender).peak.window
    axes.plot(points.window[at_peak], line[at_peak], "v", markeredgecolor="black", **look.paint)


def _mark_no_regret(axes: Axes, points: _Points, look: Look, number: int) -> None:
    """Marks, in the `number`-th strip from the bottom, where the regret is proven not positive."""
    lengths = points.window[points.upper <= 0]
    heights = np.full(len(lengths), (number + 1) * _STRIP_HEIGHT)
    label = errors.printable(f"{points.contender.family}: 0 or less")
    transform = axes.get_xaxis_transform()
    axes.plot(lengths, heights, "s", ms=2.5, transform=transform, label=label, **look.paint)
