"""A workdir, opened for reading."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.models import base as models
from rolling_regret.results import curves, files, predictor, records


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """One run of a workdir. `summary` is its entry in `summary.json`, at `index`."""

    workdir: pathlib.Path
    index: int
    summary: dict[str, Any] = dataclasses.field(repr=False)
    learner: str
    step_size: float | None

    @property
    def params(self) -> Any:
        """The final weights, which apply to scaled features with any intercept last.

        Those of your own model are nested dicts, which is what Flax's linen takes.
        """
        return self._predictor.params

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of the weights' rows. None for a regression."""
        return self._predictor.classes

    @property
    def columns(self) -> list[str] | None:
        """The names of the columns that `predict` takes, if the data had names."""
        layout = self._predictor.columns
        return layout.order and list(dict.fromkeys([*layout.order, *layout.time]))

    def predict(self, rows: Any) -> np.ndarray:
        """The class or number for each raw row, scaled as at the end of the run.

        The shape is `(n,)`, or `(n, outputs)` for several targets.

        Args:
            rows: A data frame, an Arrow table, a dict of columns or a list of dicts, in which
                other columns are ignored; or an array, sparse matrix or list of rows that has
                exactly the features' columns.
        """
        return self._usable().predict(rows)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """Each class's probability, `(n, classes)`, for the logistic loss. See `predict`."""
        return models.probabilities(self.scores(rows), self.summary["loss"])

    def scores(self, rows: Any) -> np.ndarray:
        """What the loss is a function of, `(n, classes or outputs)`. See `predict`."""
        return self._usable().scores(rows)

    def _usable(self) -> predictor.Predictor:
        if self.summary["status"] == "diverged":
            raise errors.InputError(f"Run {self.index} diverged, so its weights cannot predict.")
        return self._predictor

    def curve(self) -> dict[str, np.ndarray]:
        """This run's columns of `curves.parquet`."""
        due = _due_starts(self, files.read_json(self.workdir / files.CONFIG))
        return self._rows(files.CURVES, due, curves.COLUMNS)

    def periods(self) -> dict[str, np.ndarray]:
        """A logged model's audit: its columns of `periods.parquet`."""
        if not self.summary.get("logged"):
            raise errors.InputError(f"Run {self.index} is a learner. Only data.logged is audited.")
        window = self.summary["window"]
        due = curves.due_starts(self.summary["samples"], window, 0, window)
        found = self._rows(files.PERIODS, due, ("loss", "recoverable", "standard_error", "stale"))
        return found | {"stale": found["stale"] > 0}

    def _rows(self, folder: str, due: range, least: Sequence[str]) -> dict[str, np.ndarray]:
        tables = curves.parts(self.workdir, folder)
        parts = list(filter(len, (x.filter(np.asarray(x["run"]) == self.index) for x in tables)))
        names = parts[0].column_names[1:] if parts else ("start", *least)
        rows = {name: np.concatenate([part[name] for part in parts] or [[]]) for name in names}
        count = int(np.sum(rows["start"] < due.stop))
        curves.check_count(self.workdir / folder, self.index, count, due)
        return rows

    @functools.cached_property
    def _predictor(self) -> predictor.Predictor:
        if self.summary.get("logged"):
            raise errors.InputError(
                f"Run {self.index} is the {self.learner}, of which only the predictions are known. "
                "Choose a learner among the results' runs."
            )
        return predictor.Predictor.load(files.model_path(self.workdir, self.index))


@dataclasses.dataclass(frozen=True)
class Results:
    """The content of `config.json` and `summary.json`, and the runs in the summary's order."""

    workdir: pathlib.Path
    config: dict[str, Any] = dataclasses.field(repr=False)
    summary: dict[str, Any] = dataclasses.field(repr=False)
    runs: list[StoredRun] = dataclasses.field(repr=False)

    @functools.cached_property
    def record(self) -> records.Summary:
        """`summary` as a typed record."""
        return files.parsed(records.Summary, self.summary, self.workdir / files.SUMMARY)

    def check_curves(self) -> None:
        """Raises an `InputError` if a part of `curves.parquet` is damaged or missing."""
        curves.check(self.workdir, {run.index: _due_starts(run, self.config) for run in self.runs})


def _due_starts(run: StoredRun, config: dict[str, Any]) -> range:
    samples, window, burn_in = (run.summary[key] for key in ("samples", "window", "burn_in"))
    return curves.due_starts(samples, window, burn_in, config["runs"][run.index]["stride"])


def load(workdir: str | os.PathLike[str], run_type: type[StoredRun] = StoredRun) -> Results:
    """What is stored, with runs of that type."""
    path = pathlib.Path(workdir).expanduser().resolve()
    summary = files.read_json(path / files.SUMMARY)
    runs = [
        run_type(path, index, run, run["learner"], run["step_size"])
        for index, run in enumerate(summary["runs"])
    ]
    return Results(path, files.read_json(path / files.CONFIG), summary, runs)
