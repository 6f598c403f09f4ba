"""What all the figures of one comparison share: who is shown, how, and on which axis."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from rolling_regret._core import errors
from rolling_regret.report import style, thinning, wording
from rolling_regret.workdir import ranking, summaries

_OWN_WIDTH = 2.4


class Look(NamedTuple):
    """How a learner is drawn: so that it can be told from its neighbours without colour too."""

    name: str
    colour: str
    dashes: str
    marker: str
    width: float | None

    @staticmethod
    def of(name: str, number: int, is_own: bool) -> "Look":
        """Chooses the look of a figure's `number`-th learner. The user's own is bold and black."""
        colours = style.choose_colours()
        return Look(
            name=errors.printable(wording.mark_own(name, is_own)),
            colour=style.OWN_COLOUR if is_own else colours[number % len(colours)],
            dashes=list(style.DASHES)[number % len(style.DASHES)],
            marker=style.MARKERS[number % len(style.MARKERS)],
            width=_OWN_WIDTH if is_own else None,
        )

    @property
    def paint(self) -> dict[str, Any]:
        """Matplotlib's arguments for anything that belongs to the learner."""
        return {"color": self.colour, "gid": self.name}

    @property
    def line(self) -> dict[str, Any]:
        """Those for its main line."""
        return self.paint | {"linestyle": self.dashes, "linewidth": self.width}


class Lineup:
    """The contenders to draw, of a comparison that has a winner.

    Attributes:
        best: The best step size of each family that has a result, the winner first.
        families: One contender of each family: `best`, then those that diverged.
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
        self.best = comparison.best_of_each
        self.winner = self.best[0]
        self.run = self.winner.runs[0]

        leaders = {contender.family: contender for contender in reversed(comparison.contenders)}
        diverged = [leader for leader in leaders.values() if leader.status == "diverged"]
        self.families = [*self.best, *diverged]
        # Looks follow the sweep's order, so a learner keeps its own whoever wins.
        in_order = sorted(self.families, key=lambda each: self._first_index(each.family))
        self._looks = {
            each.family: Look.of(each.family, number, each.is_own)
            for number, each in enumerate(in_order)
        }

        # A window that the sweep varies is in the comparison's name already.
        window = "" if "window" in self.run.overrides else f"window {self.run.window:,}"
        self.title = " · ".join(filter(None, (data.label, self.run.loss, window, comparison.label)))

    def look_of(self, contender: ranking.Contender) -> Look:
        """Returns the look of a contender's family."""
        return self._looks[contender.family]

    def label_of(self, contender: ranking.Contender) -> str:
        """Returns a contender's entry in a legend."""
        return errors.printable(wording.mark_own(contender.name, contender.is_own))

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

    def draw_column(self, axes: Axes, contender: ranking.Contender, column: str) -> None:
        """Draws a column of a contender's curve."""
        curve = self.curve_of(contender)
        axes.plot(
            self.locate(axes, curve["start"]),
            curve[column],
            marker="o" if len(curve["start"]) == 1 else "",
            label=self.label_of(contender),
            **self.look_of(contender).line,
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
            if "pending" in statuses:
                return "with no result yet"
            return "having diverged"
        return "having no such measure"

    def _first_index(self, family: str) -> int:
        return min(contender.index for contender in self.comparison.steps_of(family))
