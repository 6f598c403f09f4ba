"""`load`: a workdir's stored results, with what the rest of the library can do with them."""

import os

from rolling_regret import errors
from rolling_regret.results import ranking, stored
from rolling_regret.serving import handover, live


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


def load(workdir: str | os.PathLike[str]) -> Results:
    """Opens the results that the `rolling-regret` command stored, also while it is running."""
    return Results(**vars(stored.load(workdir, Run)))
