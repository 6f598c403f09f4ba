"""`load`: a workdir's stored results, with what the rest of the library can do with them."""

import contextlib
import functools
import os
import pathlib
import threading
import warnings
from typing import TYPE_CHECKING

import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.readers import batching
from rolling_regret.metrics import intervals
from rolling_regret.models import base as models
from rolling_regret.pipeline.learner import Scorer
from rolling_regret.pipeline.state import PipelineState
from rolling_regret.serving import live as live_lib
from rolling_regret.serving.predictor import Predictor, predict_from_scores
from rolling_regret.workdir import files, migrate, ranking, ranking_table, reader

if TYPE_CHECKING:
    import matplotlib.figure
    import pyarrow


# A learner that looks ahead to due labels keeps its preview, so threads take turns.
_LOOKING_AHEAD = threading.Lock()


class Run(reader.StoredRun):
    """One run of a workdir. `summary` is its entry in `summary.json`, at `index`."""

    def live(self, config: str | os.PathLike[str] | None = None) -> live_lib.Live:
        """Restores its whole learner as last saved, to predict and to go on learning.

        Args:
            config: The config file, if the learner or the loss is its own. Code is never stored.
        """
        self._check_not_diverged()
        spec = self._predictor.spec
        if "models" in spec.custom:
            raise errors.InputError(
                f"Run {self.index} has a model of your own, whose predictions Live cannot know. To "
                "go on, run the command on more data, or give rr.Learner the run's params."
            )
        arrays = self._read_live_state()
        return live_lib.Live(spec, arrays, config=config, mode=files.mode_of(self._checkpoint))

    @property
    def params(self) -> PyTree:
        """The final weights, which apply to scaled features with any intercept last.

        Those of your own model are nested dicts, which is what Flax's linen takes.
        """
        return self._predictor.params

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of the weights' rows. None for a regression."""
        return list(self._predictor.spec.schema.classes or ()) or None

    @property
    def columns(self) -> list[str] | None:
        """The names of the columns that `predict` takes, if the data had names."""
        schema = self._predictor.spec.schema
        if schema.order is None:
            return None
        return list(dict.fromkeys([*schema.order, *schema.series, *schema.time]))

    def predict(self, rows: object) -> np.ndarray:
        """Predicts the class or the number of each raw row, as the run would have next.

        The shape is `(n,)`, or `(n, outputs)` for several targets.

        Args:
            rows: A data frame, an Arrow table, a dict of columns or a list of dicts, in which
                other columns are ignored; or an array, sparse matrix or list of rows that has
                exactly the features' columns.
        """
        scores = self.scores(rows)
        return predict_from_scores(scores, self._predictor.spec.schema, self._predictor.link)

    def predict_proba(self, rows: object) -> np.ndarray:
        """Gives each class's probability, `(n, classes)`, for the logistic loss. See `predict`."""
        return models.class_probabilities(self.scores(rows), self._predictor.has_probabilities)

    def scores(self, rows: object) -> np.ndarray:
        """Computes what the loss is a function of, `(n, classes or outputs)`. See `predict`."""
        self._check_not_diverged()
        with _LOOKING_AHEAD if self._predictor.awaits_labels else contextlib.nullcontext():
            scores, doubts = self._predictor.scores(rows, self._state)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        return scores

    def _check_not_diverged(self) -> None:
        if self.summary["status"] == "diverged":
            raise errors.InputError(f"Run {self.index} diverged, so its weights cannot predict.")

    @property
    def _checkpoint(self) -> pathlib.Path:
        return files.checkpoint_path(self.workdir, self.summary["group"])

    @functools.cached_property
    def _state(self) -> PipelineState[Scorer]:
        """The model file's state; or the checkpoint's, if a row's time can make its labels due.

        Learning those takes the optimizer's code, which a config file's own learner does not bring.
        """
        predictor = self._predictor
        if predictor.awaits_labels and not predictor.spec.custom and self._checkpoint.exists():
            return live_lib.restore_state(predictor.spec, self._read_live_state())
        return predictor.state

    def _read_live_state(self) -> serialise.Arrays:
        """Takes this run's part out of its group's checkpoint, as a `Live` stores it."""
        metadata, arrays = migrate.read_checkpoint(self._checkpoint)
        if metadata.runs[self.index].status == "diverged":
            raise errors.InputError(f"Run {self.index} has diverged, so it cannot go on.")
        state = {
            "pipeline": serialise.under("pipeline", arrays),
            "learner": serialise.under(f"learners/{metadata.learners[self.index]}", arrays),
            "unknown": metadata.data.counts.get(batching.UNKNOWN, 0),
        }
        if self._predictor.spec.config.coverage:
            state["intervals"] = intervals.select_run(
                serialise.under("metrics", arrays), len(metadata.runs), self.index, metadata.samples
            )
        return serialise.to_arrays(state)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        if self.summary.get("logged"):
            raise errors.InputError(
                f"Run {self.index} is the {self.learner}, of which only the predictions are known. "
                "Choose a learner among the results' runs."
            )
        return Predictor.load(self.workdir, self.index)


class Results(reader.StoredResults):
    """The content of `config.json` and `summary.json`, and the runs in the summary's order."""

    runs: list[Run]  # type: ignore[assignment]

    @property
    def best(self) -> Run:
        """The run that the report ranks first: by default, that with the least worst window loss.

        Where the worst window is only the start, the windows after it decide.
        Seeds are ranked by their mean, and the first is returned. If the sweep varies the problem
        (data, loss, window or burn-in), this is the best on the first that has a result.
        """
        for comparison in ranking.compare_runs(self.record.runs):
            if comparison.winner:
                return self.runs[comparison.winner.index]
        raise errors.InputError(f"Every run in {self.workdir} diverged or has no window yet.")

    def table(self) -> "pyarrow.Table":
        """Gives the report's ranking: a row for each learner and setting, with its seeds together.

        Each measure is their mean, and `NAME_std` their sample standard deviation. Both are null
        if any seed has diverged, and the row is then ranked last. `seeds` and `diverged` count
        them. Each swept key has a column.
        """
        return ranking_table.as_table(self.record.runs)

    def to_latex(self) -> str:
        """Gives the comparison as a LaTeX table, like the workdir's `tables/comparison.tex`.

        It has a row for each learner at its chosen step and a column for each stream, with the
        mean and its 95% interval over the seeds, and the mean rank.
        """
        from rolling_regret.report import comparison, table_files

        tables = comparison.make_tables(ranking.compare_runs(self.record.runs))
        return table_files.to_latex(next(tables))

    def figures(self) -> dict[str, "matplotlib.figure.Figure"]:
        """Draws the report's figures anew, by their names in the workdir's `figures`.

        They heed `matplotlibrc` and `rcParams`, and their `savefig` embeds TrueType fonts.
        """
        from rolling_regret.report import page

        return page.all_figures(self)


def load(workdir: str | os.PathLike[str]) -> Results:
    """Opens the results that the `rolling-regret` command stored, also while it is running.

    Args:
        workdir: The command's folder.

    >>> config = {"data.generator": "teacher", "data.limit": 300, "window": 100}
    >>> _ = rr.run_config(config | {"learners": "ogd", "step_sizes": 0.1}, "out")
    >>> rr.load("out").best.params.shape
    (1, 5)
    """
    return Results(**vars(reader.load(workdir, Run)))
