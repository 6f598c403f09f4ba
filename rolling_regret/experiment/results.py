"""`load`: a workdir's stored results, with what the rest of the library can do with them."""

import functools
import os
import pathlib
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret.data.readers import transforms
from rolling_regret.metrics import intervals
from rolling_regret.models import base as models
from rolling_regret.serving import live, pipeline
from rolling_regret.workdir import files, migrate, ranking, stored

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
        found = self._usable().pipeline
        saved = files.checkpoint_path(self.workdir, self.summary["group"])
        return _live(found, saved, self.index, config)

    @property
    def params(self) -> Any:
        """The final weights, which apply to scaled features with any intercept last.

        Those of your own model are nested dicts, which is what Flax's linen takes.
        """
        return self._predictor.params

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of the weights' rows. None for a regression."""
        return list(self._predictor.pipeline.schema.classes or ()) or None

    @property
    def columns(self) -> list[str] | None:
        """The names of the columns that `predict` takes, if the data had names."""
        schema = self._predictor.pipeline.schema
        return (
            None
            if schema.order is None
            else list(dict.fromkeys([*schema.order, *schema.series, *schema.time]))
        )

    def predict(self, rows: Any) -> np.ndarray:
        """The class or number for each raw row, scaled as at the end of the run.

        The shape is `(n,)`, or `(n, outputs)` for several targets.

        Args:
            rows: A data frame, an Arrow table, a dict of columns or a list of dicts, in which
                other columns are ignored; or an array, sparse matrix or list of rows that has
                exactly the features' columns.
        """
        return self._usable().pipeline.predictions(self.scores(rows), self._predictor.link)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Each class's probability, `(n, classes)`, for the logistic loss. See `predict`."""
        return models.probabilities(self.scores(rows), self.summary["loss"])

    def scores(self, rows: Any) -> np.ndarray:
        """What the loss is a function of, `(n, classes or outputs)`. See `predict`."""
        scores, unknown = self._usable().scores(rows)
        if unknown:
            warnings.warn(
                f"{transforms.UNKNOWN.capitalize()}, taken as none: {unknown:,}.", stacklevel=2
            )
        return scores

    def _usable(self) -> pipeline.Predictor:
        if self.summary["status"] == "diverged":
            raise errors.InputError(f"Run {self.index} diverged, so its weights cannot predict.")
        return self._predictor

    @functools.cached_property
    def _predictor(self) -> pipeline.Predictor:
        if self.summary.get("logged"):
            raise errors.InputError(
                f"Run {self.index} is the {self.learner}, of which only the predictions are known. "
                "Choose a learner among the results' runs."
            )
        return pipeline.Predictor.load(self.workdir, self.index)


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
        return ranking.as_table(self.record.runs)

    def figures(self) -> dict[str, "matplotlib.figure.Figure"]:
        """The report's figures, drawn anew, by their names in the workdir's `figures`.

        They heed `matplotlibrc` and `rcParams`, and their `savefig` embeds TrueType fonts.
        """
        from rolling_regret.report import page

        return page.all_figures(self)


def load(workdir: str | os.PathLike[str]) -> Results:
    """Opens the results that the `rolling-regret` command stored, also while it is running.

    >>> config = {"data.generator": "teacher", "data.limit": 300, "window": 100}
    >>> _ = rr.run_config(config | {"learners": "ogd", "step_sizes": 0.1}, "out")
    >>> rr.load("out").best.params.shape
    (1, 5)
    """
    return Results(**vars(stored.load(workdir, Run)))


def _live(
    found: pipeline.Pipeline, path: pathlib.Path, run: int, config: str | os.PathLike[str] | None
) -> live.Live:
    """Takes one run's whole learner out of its group's checkpoint."""
    metadata, arrays = migrate.checkpoint(path)
    if metadata.runs[run].status == "diverged":
        raise errors.InputError(f"Run {run} has diverged, so it cannot go on.")
    if "models" in found.custom:
        raise errors.InputError(
            f"Run {run} has a model of your own, whose predictions Live cannot know. To go "
            "on, run the command on more data, or give rr.Learner the run's params."
        )
    folders = {
        "learner": f"learners/{metadata.learners[run]}",
        "features": "features",
        "waiting": "training/waiting",
    }
    state: Any = {name: serialise.under(folder, arrays) for name, folder in folders.items()}
    state["unknown"] = metadata.data.counts.get(transforms.UNKNOWN, 0)
    if found.config.coverage:
        state["intervals"] = intervals.of_run(arrays, run)
    return live.Live(found, serialise.to_arrays(state), config=config, mode=files.mode_of(path))
