"""Draws a comparison's curves along the stream: loss, regret, error, metrics and step size."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rolling_regret._core import errors
from rolling_regret.metrics import scores
from rolling_regret.report import step_sizes, style, thinning, wording
from rolling_regret.report.blocks import Plot
from rolling_regret.report.lineup import Lineup
from rolling_regret.workdir import ranking, summaries

_MAX_METRICS = 8
_MAX_STEM_LENGTH = 40  # Of a metric's name, in its figure's file name.
_MAX_LOSS_RATIO = 10  # Times the winner's worst loss. A step size that did worse is not drawn.
_TIGHT_SHARE = 0.25  # Bounds are tight if they differ by at most this share of the window's loss.
_MOSTLY_TIGHT = 0.9  # With this share of tight windows, a band is drawn through all of them.


def plot_comparison(
    comparison: ranking.Comparison,
    data: summaries.DataDescription,
    curves: dict[int, thinning.Curve],
) -> Iterator[Plot]:
    """Draws the figures of a comparison that has a winner, one at a time."""
    lineup = Lineup(comparison, data, curves)
    yield _plot_loss_and_regret(lineup)
    yield from _plot_metrics(lineup)
    if not all(contender.runs[0].logged for contender in lineup.families):
        yield step_sizes.plot(lineup)
    if lineup.run.predicts:
        yield _plot_error(lineup)
    yield _plot_running_max(lineup)
    with_steps = [best for best in lineup.best if np.isfinite(_effective_steps(best).values).any()]
    if with_steps:
        yield _plot_effective_step(lineup, with_steps)


def _finish(lineup: Lineup, plot: Plot, shown: list[ranking.Contender]) -> Plot:
    """Completes a figure, and has its caption say which seeds and learners it lacks."""
    caption = plot.caption
    if len(lineup.winner.runs) > 1:
        caption += " Curves are those of the first seed."
        plot.figure.axes[0].plot([], [], " ", label=f"seed {lineup.run.seed} only")
    lineup.finish(plot.figure)
    return plot._replace(caption=caption + lineup.name_left_out(shown))


def _plot_loss_and_regret(lineup: Lineup) -> Plot:
    """Draws the winner's loss above everyone's regret; or, with no regret, everyone's loss."""
    if lineup.run.scored.worst_regret:
        figure, (top, bottom) = style.new_column_figure(lineup.title, rows=2, sharex=True)
        shown = [best for best in lineup.best if best.runs[0].scored.worst_regret]
        _draw_winner_loss(top, lineup)
        _draw_optimum(top, lineup)
        top.set(title=style.shorten(lineup.label_of(lineup.winner), 45))
        _draw_regrets(bottom, lineup, shown)
        caption = (
            "The winner's loss in each window. The dark band holds the least loss that any fixed "
            "weights had there, and the rest is regret. Those weights are chosen in hindsight and "
            "fit the noise too, so more noise also raises regret, and a stale model may still "
            "beat them. Below is the certified regret of each learner at its best step: a line is "
            "the lower bound, and its band reaches the upper."
        )
    else:
        figure, (top,) = style.new_column_figure(lineup.title, sharex=True)
        shown = lineup.best
        _draw_winner_loss(top, lineup)
        for rival in lineup.best[1:]:
            lineup.draw_column(top, rival, "window_loss")
        caption = "Each learner's loss in each window, at its best step size."
    top.set(ylabel="loss per window")
    return _finish(lineup, Plot("regret", "Window loss and regret", caption, figure), shown)


def _draw_winner_loss(axes: Axes, lineup: Lineup) -> None:
    curve = lineup.curve_of(lineup.winner)
    if (curve["count"] > 1).any():  # Thinning has merged some windows.
        x = lineup.locate(axes, curve["start"])
        colour = lineup.look_of(lineup.winner).colour
        axes.plot(x, curve["peak"], color=colour, lw=0.5, alpha=0.6, label="nearby peak")
    lineup.draw_column(axes, lineup.winner, "window_loss")
    worst = lineup.winner.worst_window(lineup.run)
    marked = "worst after the start" if lineup.winner.skips_start else "worst window"
    x = lineup.locate(axes, worst.start)
    axes.plot(x, worst.value, "v", color="black", label=marked)


class _Band(NamedTuple):
    """Bounds to draw. If it `has_gaps`, they are NaN wherever they are not tight."""

    low: np.ndarray
    high: np.ndarray
    is_tight: np.ndarray
    has_gaps: bool


def _make_band(low: np.ndarray, high: np.ndarray, loss: np.ndarray) -> _Band:
    """Leaves gaps for the loose bounds, if there are many and some tight ones remain."""
    is_tight = high - low <= _TIGHT_SHARE * np.abs(loss) + 1e-9 * np.abs(loss).max()
    has_gaps = bool(2 <= is_tight.sum() < _MOSTLY_TIGHT * len(is_tight))
    if has_gaps:
        low = np.where(is_tight, low, np.nan)
        high = np.where(is_tight, high, np.nan)
    return _Band(low, high, is_tight, has_gaps)


def _draw_optimum(axes: Axes, lineup: Lineup) -> None:
    """Draws the bounds on the best fixed weights' loss, and shades the winner's regret above."""
    curve = lineup.curve_of(lineup.winner)
    x = lineup.locate(axes, curve["start"])
    loss = curve["window_loss"]
    band = _make_band(loss - curve["regret_upper"], loss - curve["regret_lower"], loss)
    high = band.high
    if not band.is_tight.any():  # Loose bounds must not set the scale.
        high = np.minimum(high, loss.max() + 0.2 * np.abs(loss).max())

    if band.has_gaps:
        label = "best fixed, where solved"
    else:
        label = "best fixed weights"
        colour = lineup.look_of(lineup.winner).colour
        floor = np.minimum(high, loss)
        axes.fill_between(x, floor, loss, color=colour, alpha=0.12, lw=0, label="regret")
    axes.fill_between(x, band.low, high, color="#444444", alpha=0.55, lw=1, label=label)
    if band.has_gaps or len(x) == 1:
        axes.plot(x, (band.low + high) / 2, ".", color="#222222", ms=3)
    if not (np.fmin(band.low, loss) < 0).any():
        _, top = axes.get_ylim()
        axes.set_ylim(bottom=-0.02 * top)


def _draw_regrets(axes: Axes, lineup: Lineup, contenders: list[ranking.Contender]) -> None:
    for contender in contenders:
        worst = contender.runs[0].scored.worst_regret
        assert worst
        curve = lineup.curve_of(contender)
        look = lineup.look_of(contender)
        x = lineup.locate(axes, curve["start"])
        band = _make_band(curve["regret_lower"], curve["regret_upper"], curve["window_loss"])
        known = np.isfinite(band.low)
        label = lineup.label_of(contender)
        marker = "." if band.has_gaps or len(x) == 1 else ""
        axes.plot(x[known], band.low[known], marker=marker, ms=3, label=label, **look.line)
        axes.fill_between(x, band.low, band.high, alpha=0.25, lw=0, **look.paint)
        worst_x = lineup.locate(axes, worst.start)
        axes.plot(worst_x, worst.lower, "v", markeredgecolor="black", **look.paint)
    axes.axhline(0, color=style.GREY, lw=0.6)
    axes.set(title="Certified regret; triangles mark the worst", ylabel="regret per window")


def _plot_metrics(lineup: Lineup) -> Iterator[Plot]:
    """Draws a figure for each of the models' own metrics, up to a limit."""
    names = list(dict.fromkeys(name for best in lineup.best for name in best.metric_names))
    stems = [re.sub(r"\W", "_", name.lower(), flags=re.ASCII)[:_MAX_STEM_LENGTH] for name in names]
    for index, name in enumerate(names[:_MAX_METRICS]):
        figure, (axes,) = style.new_column_figure(lineup.title)
        shown = [best for best in lineup.best if name in best.metric_names]
        for contender in shown:
            lineup.draw_column(axes, contender, scores.metric_column(name))
        axes.set(ylabel=style.shorten(errors.printable(f"{name} per window")))

        caption = "The model's own metric, averaged over each window, at each best step size."
        if index == _MAX_METRICS - 1 and len(names) > _MAX_METRICS:
            caption += " The table has the other metrics."
        stem = stems[index]
        if stems.count(stem) > 1:
            stem += f"_{index}"
        yield _finish(lineup, Plot(f"metric_{stem}", f"Window {name}", caption, figure), shown)


def _plot_error(lineup: Lineup) -> Plot:
    """Draws each learner's error per window, beside the baselines' or the aim of a coverage."""
    figure, (axes,) = style.new_column_figure(lineup.title)
    classifies = bool(lineup.data.classes)
    curve = lineup.curve_of(lineup.winner)
    baselines = wording.baseline_names(lineup.run, classifies)
    for (key, label), dashes in zip(baselines.items(), ("--", ":", "-."), strict=False):
        x = lineup.locate(axes, curve["start"])
        axes.plot(x, curve[f"{key}_error"], dashes, color=style.GREY, lw=0.7, label=label)
    for contender in lineup.best:
        lineup.draw_column(axes, contender, "error")
    name = wording.error_name(lineup.run, classifies)
    axes.set(ylabel=f"{name} per window")

    quantile = lineup.run.quantile
    if quantile:
        axes.axhline(quantile, ls="--", color=style.GREY, lw=1, label=f"aim: {quantile:g}")
        caption = (
            "The share of labels at or below the prediction, for each learner at its best "
            "step size. Nearer to the dashed line is better."
        )
    else:
        if axes.dataLim.y0 >= 0:
            axes.set_ylim(bottom=0)
        caption = "Each learner at its best step size, beside baselines that ignore the features."
    return _finish(lineup, Plot("error", f"Rolling {name}", caption, figure), lineup.best)


def _plot_running_max(lineup: Lineup) -> Plot:
    """Draws the worst window loss so far, with thin lines for the other step sizes."""
    figure, (axes,) = style.new_column_figure(lineup.title)
    max_loss = abs(_MAX_LOSS_RATIO * lineup.winner.worst_loss)
    for contender in lineup.comparison.contenders:
        if contender.worst_loss <= max_loss and contender not in lineup.best:
            curve = lineup.curve_of(contender)
            x = lineup.locate(axes, curve["start"])
            paint = lineup.look_of(contender).paint
            axes.plot(x, curve["running_max"], lw=0.6, alpha=0.35, **paint)
    for contender in lineup.best:
        lineup.draw_column(axes, contender, "running_max")
        # The stored windows may end before the worst one, or even within the burn-in.
        run = contender.runs[0]
        last_x = lineup.locate(axes, run.samples - run.window)
        axes.plot(last_x, run.scored.worst_loss.value, ".", **lineup.look_of(contender).paint)
    if len(lineup.comparison.contenders) > len(lineup.best):
        axes.plot([], [], color="grey", lw=0.6, alpha=0.5, label="other steps")
    is_positive = 0 < axes.dataLim.y0 < math.inf
    axes.set(ylabel="worst window loss so far", yscale="log" if is_positive else "linear")

    caption = (
        "The quantity that the paper plots. Thin lines are the other step sizes that came within "
        "ten times the winner's loss."
    )
    plot = Plot("running_max", "The worst window so far", caption, figure)
    return _finish(lineup, plot, lineup.best)


def _plot_effective_step(lineup: Lineup, shown: list[ranking.Contender]) -> Plot:
    figure, (axes,) = style.new_column_figure(lineup.title)
    for contender in shown:
        steps = _effective_steps(contender)
        x = lineup.locate(axes, steps.samples)
        label = lineup.label_of(contender)
        axes.plot(x, steps.values, marker=".", label=label, **lineup.look_of(contender).line)
    axes.set(yscale="log", ylabel="effective step size")
    if lineup.data.spacing:
        axes.set(xlabel="date")
    else:
        axes.set(xscale="log", xlabel="samples seen")

    caption = (
        "The step size over the root of the second moment, for the median weight that has "
        "had a gradient. If it keeps falling, the learner is losing its ability to adapt."
    )
    return _finish(lineup, Plot("effective_step", "Effective step size", caption, figure), shown)


def _effective_steps(contender: ranking.Contender) -> summaries.EffectiveStep:
    """Returns the first seed's steps, with NaN for a 0, which a logarithmic axis cannot show."""
    steps = contender.runs[0].effective_step
    if steps is None:
        return summaries.EffectiveStep([], [])
    return summaries.EffectiveStep(steps.samples, [value or math.nan for value in steps.values])
