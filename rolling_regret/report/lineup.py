"""What all the figures of one comparison share: who is shown, in which colour, on which axis."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rolling_regret._core import errors
from rolling_regret.report import style, thinning
from rolling_regret.workdir import ranking, summaries

_MAX_FAMILIES = len(style.COLOURS)


class Lineup:
    """The contenders to draw, of a comparison that has a winner.

    Attributes:
        best: The best step size of each family that is shown and has a result, the winner first.
        families: One contender of each family that has a colour: `best`, then those that diverged.
        run: The winner's first run.
        title: That of every figure.
    """

    def __init__(
        self,
        comparison: ranking.Comparison,
        data: summaries.DataDescription,
        curves: dict[int, thinning.Curve],
    ) -> None:
        self.comparison = comparison
        self.data = data
        self._curves = curves
        self.best = comparison.best_of_each[:_MAX_FAMILIES]
        self.winner = self.best[0]
        self.run = self.winner.runs[0]

        leaders = {contender.family: contender for contender in reversed(comparison.contenders)}
        diverged = [leader for leader in leaders.values() if leader.status == "diverged"]
        self.families = [*self.best, *diverged][:_MAX_FAMILIES]
        # Colours follow the sweep's order, so a learner keeps its own whoever wins.
        names = sorted((contender.family for contender in self.families), key=self._first_index)
        self._colours = dict(zip(names, style.choose_colours(), strict=False))

        # A window that the sweep varies is in the comparison's name already.
        window = "" if "window" in self.run.overrides else f"window {self.run.window:,}"
        self.title = " · ".join(filter(None, (data.name, self.run.loss, window, comparison.name)))

    def has_colour(self, family: str) -> bool:
        """Tells whether a family is among those that are drawn."""
        return family in self._colours

    def colour_of(self, contender: ranking.Contender) -> str:
        """Returns the colour of a contender's family."""
        return self._colours[contender.family]

    def curve_of(self, contender: ranking.Contender) -> thinning.Curve:
        """Returns the curve of a contender's first seed."""
        return self._curves[contender.index]

    def locate(self, axes: Axes, samples: ArrayLike) -> np.ndarray:
        """Returns where samples lie along the axes, which get dates if the stream has times.

        Between and beyond the stored windows, the times are estimated.
        """
        if not self.data.spacing:
            return np.asarray(samples)
        curve = self.curve_of(self.winner)
        times = np.interp(np.asarray(samples), curve["start"], curve["time"])
        samples_beyond = np.maximum(np.subtract(samples, curve["start"][-1]), 0)
        return style.use_date_axis(axes, times + samples_beyond * self.data.spacing)

    def draw_column(
        self, axes: Axes, contender: ranking.Contender, column: str, label: str = ""
    ) -> None:
        """Draws a column of a contender's curve, by default under the contender's name."""
        curve = self.curve_of(contender)
        axes.plot(
            self.locate(axes, curve["start"]),
            curve[column],
            color=self.colour_of(contender),
            marker="o" if len(curve["start"]) == 1 else "",
            label=label or errors.printable(contender.name),
        )

    def finish(self, figure: Figure) -> None:
        """Adds the legend, and labels the bottom axis as the windows' unless it has a label."""
        bottom = figure.axes[-1]
        if not bottom.get_xlabel():
            what = "start" if self.data.spacing else "first sample"
            bottom.set_xlabel(f"{what} of the window")
        style.add_legend(figure)

    def name_left_out(self, shown: list[ranking.Contender]) -> str:
        """Returns sentences for a caption that name each family that a figure lacks, by cause."""
        shown_families = {contender.family for contender in shown}
        by_cause: dict[str, list[str]] = {}
        for family in self.comparison.families:
            if family not in shown_families:
                by_cause.setdefault(self._explain_absence(family), []).append(family)
        return "".join(
            f" Left out, {cause}: {'; '.join(families)}." for cause, families in by_cause.items()
        )

    def _explain_absence(self, family: str) -> str:
        statuses = {contender.status for contender in self.comparison.steps_of(family)}
        if "ok" not in statuses:
            return "with no result yet" if "pending" in statuses else "having diverged"
        if self.has_colour(family):
            return "having no such measure"
        return f"ranking below the best {_MAX_FAMILIES}"

    def _first_index(self, family: str) -> int:
        return min(contender.index for contender in self.comparison.steps_of(family))
