"""Draws each learner's worst window against its step size."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rolling_regret.report import blocks, style
from rolling_regret.report.lineup import Lineup
from rolling_regret.workdir import ranking

_MAX_RATIO_SHOWN = 100  # Times the least value. Anything above would flatten the rest.
_CAPTION = (
    "Lower is better. At the top, a cross marks a step that diverged on some seed, and a "
    "triangle one that is off the scale. Bars span the seeds and the certified interval."
)


class _Panel(NamedTuple):
    """A quantity to draw, by its bounds. They are one and the same if it is known exactly."""

    title: str
    lower: ranking.Measure
    upper: ranking.Measure


def plot(lineup: Lineup) -> blocks.Plot:
    """Draws a panel for the worst window's loss, and one for its regret if that is certified."""
    title = "Worst window loss"
    if lineup.winner.skips_start:
        title += " after the start"
    if lineup.winner.has_outliers:
        title += ", no outliers"
    loss = lineup.winner.worst_measure
    panels = [_Panel(title, loss, loss)]
    if lineup.run.scored.worst_regret:
        panels.append(_Panel("Worst window regret", ranking.regret_lower, ranking.regret_upper))

    figure, grid = style.new_column_figure(lineup.title, rows=len(panels), sharex=True)
    has_steps = any(contender.step_size is not None for contender in lineup.families)
    for axes, panel in zip(grid, panels, strict=True):
        values = [_draw_family(axes, lineup, best, panel) for best in lineup.families]
        axes.set(xscale="log", title=panel.title)
        _zoom(axes, lineup, values)
        if not has_steps:
            axes.set(xscale="linear", xticks=[])
    grid[-1].set(xlabel="step size" if has_steps else "no step size to choose")
    lineup.finish(figure)
    caption = _CAPTION + lineup.name_left_out(lineup.families)
    return blocks.Plot("step_size", "Worst window against step size", caption, figure)


def _draw_family(axes: Axes, lineup: Lineup, best: ranking.Contender, panel: _Panel) -> np.ndarray:
    """Draws a family, and returns the middle of each member's interval."""
    members = lineup.comparison.steps_of(best.family)
    look = lineup.look_of(best)
    label = look.name
    values = np.array(
        [(member.mean(panel.lower) + member.mean(panel.upper)) / 2 for member in members]
    )
    if best.step_size is None:
        if np.isfinite(values[0]):
            axes.axhline(values[0], label=label, **look.line)
            axes.update_datalim([(1, values[0])], updatex=False)
        elif best.status == "diverged":
            axes.plot([], [], "x", label=f"{label} diverged", **look.paint)
        return values

    steps = np.array([member.step_size for member in members])
    axes.plot(steps, values, marker=look.marker, ms=4, label=label, **look.line)
    low = [np.min(member.values(panel.lower)) for member in members]
    high = [np.max(member.values(panel.upper)) for member in members]
    axes.vlines(steps, low, high, **look.paint)
    diverged = steps[[member.status == "diverged" for member in members]]
    _mark_top(axes, lineup, best, diverged, "x", f"{label} diverged")
    return values


def _zoom(axes: Axes, lineup: Lineup, values_by_family: list[np.ndarray]) -> None:
    """Keeps each family's best in view, and marks the steps that are then above the axes."""
    finite = [values[np.isfinite(values)] for values in values_by_family]
    minima = [values.min() for values in finite if values.size]
    if not minima or min(minima) <= 0:
        return
    axes.set_yscale("log")
    top = max(_MAX_RATIO_SHOWN * min(minima), 2 * max(minima))
    if np.concatenate(finite).max() <= top:
        return
    axes.set_ylim(min(minima) / 1.2, top)
    for best, values in zip(lineup.families, values_by_family, strict=True):
        steps = np.array([member.step_size for member in lineup.comparison.steps_of(best.family)])
        _mark_top(axes, lineup, best, steps[values > top], "^")
    axes.plot([], [], "^", color="grey", label="off the scale")


def _mark_top(
    axes: Axes,
    lineup: Lineup,
    best: ranking.Contender,
    steps: np.ndarray,
    marker: str,
    label: str = "",
) -> None:
    """Marks some of a family's step sizes along the top of the axes."""
    if not len(steps):
        return
    height = 0.97 - 0.05 * (lineup.families.index(best) % 4)  # So that no mark hides another.
    axes.plot(
        steps,
        np.full(len(steps), height),
        marker,
        transform=axes.get_xaxis_transform(),
        label=label,
        **lineup.look_of(best).paint,
    )
    # Marks in these coordinates do not widen the axes by themselves.
    axes.update_datalim([(step, 1) for step in steps], updatey=False)
