"""The report's figures for one comparison."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes

from rolling_regret._core import errors
from rolling_regret.metrics import scores
from rolling_regret.report import findings, style, thinning
from rolling_regret.workdir import ranking, records

_MOST_FAMILIES = _MOST_METRICS = 8
_TIGHT_SHARE = 0.25
_WORST_SHOWN = 100  # Times the winner's loss. Anything above would flatten the rest.


class Figure(NamedTuple):
    """A matplotlib figure, with its file name and the page's words for it."""

    name: str
    heading: str
    caption: str
    drawn: matplotlib.figure.Figure


class Painter:
    """Draws a comparison that has a winner. With several seeds, curves are the first seed's."""

    def __init__(
        self,
        comparison: ranking.Comparison,
        data: records.DataDescription,
        curves: dict[int, thinning.Curve],
    ) -> None:
        self._comparison, self._curves = comparison, curves
        self._classifies = bool(data.classes)
        self._spacing = data.spacing
        self._best = comparison.best_of_each[:_MOST_FAMILIES]
        self._winner = self._best[0]
        self._run = self._winner.runs[0]
        # Colours follow the sweep's order, so a learner keeps its own whoever wins.
        families = {each.family: each for each in reversed(comparison.contenders)}
        lost = [x for x in families.values() if x.status == "diverged"]
        self._families = [*self._best, *lost][:_MOST_FAMILIES]
        ordered = sorted(self._families, key=lambda x: self._first_index(x.family))
        self._colours = {
            x.family: colour for x, colour in zip(ordered, style.colours(), strict=False)
        }
        facts = (
            data.name,
            self._run.loss,
            "" if "window" in self._run.overrides else f"window {self._run.window:,}",
            comparison.name,
        )
        self._title = " · ".join(filter(None, facts))

    def all(self) -> Iterator[Figure]:
        yield self._split()
        yield from self._metrics()
        if not all(each.runs[0].logged for each in self._families):
            yield self._by_step_size()
        if self._run.predicts:
            yield self._error()
        yield self._running_max()
        if stepping := [each for each in self._best if np.isfinite(self._steps(each)[1]).any()]:
            yield self._effective_step(stepping)

    def _split(self) -> Figure:
        certified = bool(self._run.scored.worst_regret)
        drawn, axes = style.new_figure(self._title, 1 + certified, sharex=True)
        top, curve = axes[0], self._curve(self._winner)
        start, loss = self._x(top, curve["start"]), curve["window_loss"]
        colour = self._colour(self._winner)
        if (curve["count"] > 1).any():
            top.plot(start, curve["peak"], color=colour, lw=0.5, alpha=0.6, label="nearby peak")
        self._line(top, self._winner, "window_loss", "window loss" if certified else "")
        worst = self._run.scored.worst_loss
        top.plot(self._x(top, worst.start), worst.value, "v", color="black", label="worst window")
        for rival in () if certified else self._best[1:]:
            self._line(top, rival, "window_loss")
        if certified:
            self._draw_optimum(
                top, start, loss - curve["regret_upper"], loss - curve["regret_lower"], loss
            )
            self._draw_regret(axes[1])
        title = style.shortened(_label(self._winner)) if certified else ""
        top.set(title=title, ylabel="loss per window")
        caption = "Each learner's loss in each window, at its best step size."
        if certified:
            caption = (
                "The winner's loss in each window."
                " The dark band holds the least loss that any fixed weights had there, and the rest"
                " is regret. Those weights are chosen in hindsight and fit the noise too, so more"
                " noise also raises regret, and a stale model may still beat them. Below is the"
                " certified regret of each learner at its best step."
            )
        shown = [x for x in self._best if x.runs[0].scored.worst_regret or not certified]
        return self._finished("regret", "Window loss and regret", caption, drawn, shown)

    def _draw_optimum(
        self, axes: Axes, start: np.ndarray, low: np.ndarray, high: np.ndarray, loss: np.ndarray
    ) -> None:
        low, high, tight, partial = _band(low, high, loss)
        label = "best fixed weights in hindsight" + (
            " (dots: solved windows)" if partial else " (certified)"
        )
        high = high if tight.any() else np.minimum(high, loss.max() + 0.2 * np.abs(loss).max())
        if not partial:
            colour, floor = self._colour(self._winner), np.minimum(high, loss)
            axes.fill_between(start, floor, loss, color=colour, alpha=0.12, lw=0, label="regret")
        axes.fill_between(start, low, high, color="#444444", alpha=0.55, lw=1, label=label)
        if partial or len(start) == 1:
            axes.plot(start, (low + high) / 2, ".", color="#222222", ms=3)
        if not (np.fmin(low, loss) < 0).any():
            axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])

    def _draw_regret(self, axes: Axes) -> None:
        for each in self._best:
            if not (worst := each.runs[0].scored.worst_regret):
                continue
            curve, colour = self._curve(each), self._colour(each)
            start, loss = self._x(axes, curve["start"]), curve["window_loss"]
            low, high, _, partial = _band(curve["regret_lower"], curve["regret_upper"], loss)
            if partial:
                axes.plot(start, (low + high) / 2, ".", color=colour, ms=3)
            axes.fill_between(start, low, high, color=colour, alpha=0.5, lw=1, label=_label(each))
            axes.plot(
                self._x(axes, worst.start), worst.lower, "v", color=colour, markeredgecolor="black"
            )
        axes.axhline(0, color=style.GREY, lw=0.6)
        axes.set(title="Certified regret; triangles mark the worst", ylabel="regret per window")

    def _by_step_size(self) -> Figure:
        certified = bool(self._run.scored.worst_regret)
        drawn, axes = style.new_figure(self._title, 1, 1 + certified)
        stepped = any(each.step_size is not None for each in self._families)
        measures = [
            ("Worst window loss", ranking.worst_loss, ranking.worst_loss),
            ("Worst window regret", ranking.regret_lower, ranking.regret_upper),
        ]
        for panel, (title, lower, upper) in zip(axes, measures, strict=False):
            shown = [self._draw_steps(panel, best, lower, upper) for best in self._families]
            panel.set(xscale="log", xlabel="step size", title=title)
            self._zoom(panel, shown)
            if not stepped:
                panel.set(xscale="linear", xticks=[], xlabel="no step size to choose")
        caption = (
            "Lower is better. At the top, a cross marks a step that diverged on some seed, and a "
            "triangle one that is off the scale. Bars span the seeds and the certified interval."
        )
        heading = "Worst window against step size"
        return self._finished("step_size", heading, caption, drawn, self._families)

    def _zoom(self, axes: Axes, shown: list[np.ndarray]) -> None:
        """Keeps each family's best in view, and marks the steps that are then above it."""
        finite = [values[np.isfinite(values)] for values in shown if np.isfinite(values).any()]
        if not finite or (least := min(map(np.min, finite))) <= 0:
            return
        axes.set_yscale("log")
        top = max(_WORST_SHOWN * least, 2 * max(map(np.min, finite)))
        if max(map(np.max, finite)) > top:
            axes.set_ylim(least / 1.2, top)
            for best, values in zip(self._families, shown, strict=True):
                steps = np.array([x.step_size for x in self._comparison.steps_of(best.family)])
                self._mark_top(axes, best, steps[values > top], "^")

    def _mark_top(
        self, axes: Axes, best: ranking.Contender, steps: np.ndarray, marker: str, label: str = ""
    ) -> None:
        if len(steps):
            height = 0.97 - 0.05 * self._families.index(best)  # So that no mark hides another.
            top, colour = axes.get_xaxis_transform(), self._colour(best)
            axes.plot(steps, [height] * len(steps), marker, transform=top, c=colour, label=label)
            # Marks in these coordinates do not widen the axes by themselves.
            axes.update_datalim([(step, 1) for step in steps], updatey=False)

    def _draw_steps(
        self, axes: Axes, best: ranking.Contender, lower: ranking.Measure, upper: ranking.Measure
    ) -> np.ndarray:
        """Draws a family, and returns the middle of each member's interval."""
        members, colour = self._comparison.steps_of(best.family), self._colour(best)
        values = np.array([(x.mean(lower) + x.mean(upper)) / 2 for x in members])
        label = errors.printable(best.family)
        if best.step_size is None:
            if np.isfinite(values[0]):
                axes.axhline(values[0], color=colour, ls="--", label=label)
                axes.update_datalim([(1, values[0])], updatex=False)
            elif best.status == "diverged":
                axes.plot([], [], "x", color=colour, label=f"{label} diverged")
            return values
        steps = np.array([each.step_size for each in members])
        axes.plot(steps, values, "o-", color=colour, ms=4, label=label)
        low = [np.min(each.values(lower)) for each in members]
        high = [np.max(each.values(upper)) for each in members]
        axes.vlines(steps, low, high, color=colour)
        lost = steps[[each.status == "diverged" for each in members]]
        self._mark_top(axes, best, lost, "x", f"{label} diverged")
        return values

    def _error(self) -> Figure:
        drawn, (axes,) = style.new_figure(self._title)
        curve = self._curve(self._winner)
        names = findings.baseline_names(self._run, self._classifies)
        for (key, name), dashes in zip(names.items(), ("--", ":", "-."), strict=False):
            axes.plot(
                self._x(axes, curve["start"]),
                curve[f"{key}_error"],
                dashes,
                color=style.GREY,
                lw=1,
                label=name,
            )
        for each in self._best:
            self._line(axes, each, "error")
        name = findings.error_name(self._run, self._classifies)
        axes.set(ylabel=f"{name} per window")
        caption = "Each learner at its best step size, beside baselines that ignore the features."
        if quantile := self._run.quantile:
            axes.axhline(quantile, ls="--", color=style.GREY, lw=1, label=f"aim: {quantile:g}")
            caption = (
                "The share of labels at or below the prediction, for each learner at its best "
                "step size. Nearer to the dashed line is better."
            )
        elif axes.dataLim.y0 >= 0:
            axes.set_ylim(bottom=0)
        return self._finished("error", f"Rolling {name}", caption, drawn, self._best)

    def _metrics(self) -> Iterator[Figure]:
        names = list(dict.fromkeys(name for each in self._best for name in each.metric_names))
        stems = [re.sub(r"\W", "_", name.lower(), flags=re.ASCII)[:40] for name in names]
        for place, name in enumerate(names[:_MOST_METRICS]):
            drawn, (axes,) = style.new_figure(self._title)
            shown = [each for each in self._best if name in each.metric_names]
            for each in shown:
                self._line(axes, each, scores.metric_column(name))
            axes.set(ylabel=style.shortened(errors.printable(f"{name} per window")))
            caption = "The model's own metric, averaged over each window, at each best step size."
            if place == _MOST_METRICS - 1 and names[_MOST_METRICS:]:
                caption += " The table has the other metrics."
            stem = stems[place] + f"_{place}" * (stems.count(stems[place]) > 1)
            yield self._finished(f"metric_{stem}", f"Window {name}", caption, drawn, shown)

    def _running_max(self) -> Figure:
        drawn, (axes,) = style.new_figure(self._title)
        limit = _WORST_SHOWN / 10 * self._winner.worst_loss
        for each in self._comparison.contenders:
            if (
                each.family in self._colours
                and each.worst_loss <= abs(limit)
                and each not in self._best
            ):
                curve = self._curve(each)
                axes.plot(
                    self._x(axes, curve["start"]),
                    curve["running_max"],
                    color=self._colour(each),
                    lw=0.6,
                    alpha=0.35,
                )
        for each in self._best:
            self._line(axes, each, "running_max")
            # The stored windows may end before the worst one, or even within the burn-in.
            run = each.runs[0]
            last = self._x(axes, run.samples - run.window), run.scored.worst_loss.value
            axes.plot(*last, ".", color=self._colour(each))
        positive = 0 < axes.dataLim.y0 < math.inf
        axes.set(ylabel="worst window loss so far", yscale="log" if positive else "linear")
        caption = "The quantity that the paper plots. Thin lines are the other step sizes that "
        caption += "came within ten times the winner's loss."
        return self._finished("running_max", "The worst window so far", caption, drawn, self._best)

    def _effective_step(self, shown: list[ranking.Contender]) -> Figure:
        drawn, (axes,) = style.new_figure(self._title)
        for each in shown:
            samples, steps = self._steps(each)
            axes.plot(self._x(axes, samples), steps, ".-", c=self._colour(each), label=_label(each))
        axes.set(yscale="log", ylabel="effective step size")
        axes.set(
            **{"xlabel": "date"} if self._spacing else {"xscale": "log", "xlabel": "samples seen"}
        )
        caption = (
            "The step size over the root of the second moment, for the median weight that has "
            "had a gradient. If it keeps falling, the learner is losing its ability to adapt."
        )
        return self._finished("effective_step", "Effective step size", caption, drawn, shown)

    def _finished(
        self,
        name: str,
        heading: str,
        caption: str,
        drawn: matplotlib.figure.Figure,
        shown: list[ranking.Contender],
    ) -> Figure:
        if len(self._winner.runs) > 1 and name != "step_size":
            caption += " Curves are those of the first seed."
        if not drawn.axes[-1].get_xlabel():
            drawn.axes[-1].set_xlabel(
                f"{'start' if self._spacing else 'first sample'} of the window"
            )
        style.add_legend(drawn)
        return Figure(name, heading, caption + self._left_out(shown), drawn)

    def _left_out(self, shown: list[ranking.Contender]) -> str:
        """Sentences that name each family that a figure lacks, by cause."""
        causes: dict[str, list[str]] = {}
        for family in self._comparison.families:
            if all(each.family != family for each in shown):
                statuses = {each.status for each in self._comparison.steps_of(family)}
                if "ok" not in statuses:
                    cause = "with no result yet" if "pending" in statuses else "having diverged"
                elif family in self._colours:
                    cause = "having no such measure"
                else:
                    cause = f"ranking below the best {_MOST_FAMILIES}"
                causes.setdefault(cause, []).append(family)
        return "".join(f" Left out, {cause}: {'; '.join(x)}." for cause, x in causes.items())

    def _line(self, axes: Axes, each: ranking.Contender, column: str, label: str = "") -> None:
        curve = self._curve(each)
        marker = "o" if len(curve["start"]) == 1 else ""
        colour, label = self._colour(each), label or _label(each)
        axes.plot(
            self._x(axes, curve["start"]), curve[column], color=colour, marker=marker, label=label
        )

    def _x(self, axes: Axes, samples: Any) -> Any:
        """Where samples are on the axes. Between the stored windows, their times are estimated."""
        if not self._spacing:
            return samples
        curve = self._curve(self._winner)
        beyond = np.maximum(np.subtract(samples, curve["start"][-1]), 0) * self._spacing
        return style.dated(axes, np.interp(samples, curve["start"], curve["time"]) + beyond)

    def _curve(self, contender: ranking.Contender) -> thinning.Curve:
        return self._curves[contender.index]

    def _colour(self, contender: ranking.Contender) -> str:
        return self._colours[contender.family]

    def _first_index(self, family: str) -> int:
        return min(each.index for each in self._comparison.steps_of(family))

    def _steps(self, contender: ranking.Contender) -> tuple[list[int], list[float]]:
        steps = contender.runs[0].effective_step or records.EffectiveStep([], [])
        return steps.samples, [value or math.nan for value in steps.values]


def _band(
    low: np.ndarray, high: np.ndarray, loss: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """The bounds to draw, where they are tight, and whether the rest is left as gaps."""
    tight = high - low <= _TIGHT_SHARE * np.abs(loss) + 1e-9 * np.abs(loss).max()
    partial = bool(2 <= tight.sum() < 0.9 * len(tight))
    if partial:
        low, high = (np.where(tight, values, np.nan) for values in (low, high))
    return low, high, tight, partial


def _label(contender: ranking.Contender) -> str:
    return errors.printable(contender.name)
