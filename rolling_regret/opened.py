"""`load`: a workdir's stored results, with what the rest of the library can do with them."""

import os
from typing import TYPE_CHECKING

from rolling_regret._core import errors
from rolling_regret.results import ranking, stored, table
from rolling_regret.serving import handover, live

if TYPE_CHECKING:
    import matplotlib.figure
    import pyarrow


class Run(stored.StoredRun):
    """One run of a workdir. `summary` is its entry in `summary.json`, at `index`."""

    def live(self, config: str | os.PathLike[str] | None = None) -> live.Live:
        """Its whole learner as last saved, to predict and to go on learning.

        Args:
            config: The config file, if the learner or the loss is its own. Code is never stored.
        """
        return live.Live(*handover.of(self, self._usable()), config=config)


class Results(stored.Results):
    """The content of `config.json` and `summary.json`, and the runs in the summary's order."""

    runs: list[Run]  # type: ignore[assignment]

    @property
    def best(self) -> Run:
        """The run with the least worst window loss.

        Seeds are ranked by their mean, and the first is returned. If the sweep varies the problem
        (data, loss, window or burn-in), this is the best on the first that has a result.
        """
        for comparison in ranking.comparisons(self.record.runs):
            if comparison.winner:
                return self.runs[comparison.winner.index]
        raise errors.InputError(f"Every run in {self.workdir} diverged or has no window yet.")

    def table(self) -> "pyarrow.Table":
        """The report's ranking: a row for each learner and setting, with its seeds together.

        Each measure is their mean, and `NAME_std` their sample standard deviation. Both are null
        if any seed has diverged, and the row is then ranked last. `seeds` and `diverged` count
        them. Each swept key has a column.
        """
        return table.of(self.record.runs)

    def figures(self) -> dict[str, "matplotlib.figure.Figure"]:
        """The report's figures, drawn anew, by their names in the workdir's `figures`.

        They heed `matplotlibrc` and `rcParams`, and their `savefig` embeds TrueType fonts.
        """
        from rolling_regret.report import page

        return page.all_figures(self)


def load(workdir: str | os.PathLike[str]) -> Results:
    """Opens the results that the `rolling-regret` command stored, also while it is running."""
    return Results(**vars(stored.load(workdir, Run)))
