"""Opens a workdir for reading: its config, its summary and each run's curves."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Sequence

import numpy as np

from rolling_regret._core import codec, errors
from rolling_regret.metrics import scores
from rolling_regret.regret.curve.results import RegretCurve
from rolling_regret.workdir import curves, files, migrate, regret_curves, summaries

_PERIOD_COLUMNS = ("loss", "recoverable", "standard_error", "stale")


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """One run of a workdir. `summary` is its entry in `summary.json`, at `index`."""

    workdir: pathlib.Path
    index: int
    summary: codec.Json = dataclasses.field(repr=False)
    learner: str
    step_size: float | None

    def curve(self) -> dict[str, np.ndarray]:
        """Reads this run's columns of `curves.parquet`, which have a row for each stored window."""
        config = files.read_json(self.workdir / files.CONFIG)
        return self._read_columns(files.CURVES, _due_starts(self, config), scores.CURVE_COLUMNS)

    def periods(self) -> dict[str, np.ndarray]:
        """Reads a logged model's audit: its columns of `periods.parquet`."""
        if not self.summary.get("logged"):
            raise errors.InputError(f"Run {self.index} is a learner. Only data.logged is audited.")
        window = self.summary["window"]
        due = curves.due_starts(self.summary["samples"], window, burn_in=0, stride=window)
        columns = self._read_columns(files.PERIODS, due, _PERIOD_COLUMNS)
        columns["stale"] = columns["stale"] > 0
        return columns

    def regret_curve(self) -> RegretCurve:
        """Reads the worst regret of every window length, which `regret.every_length` stored."""
        content = self.summary.get("regret_curve")
        if content is None:
            cause = "That needs regret.every_length, and a run that has reached its stream's end."
            if self.summary["status"] == "diverged":
                cause = "It diverged."
            raise errors.InputError(f"Run {self.index} has no regret curve. {cause}")
        summary = files.parse_record(scores.CurveSummary, content, self.workdir / files.SUMMARY)
        return regret_curves.read(self.workdir, self.index, summary)

    def explain(self) -> scores.Explanation:
        """Says why the worst window was bad: the start, drift, noise, outliers, or nothing.

        If the worst window is only the start, and a later one has a cause, it explains that one.
        """
        content = self.summary.get("explanation")
        if content is None:
            raise errors.InputError(
                f"Run {self.index} has no explanation. That needs a learner that predicts the "
                "label and has not diverged, regret.enabled, and a workdir begun with 0.4 or later."
            )
        return files.parse_record(scores.Explanation, content, self.workdir / files.SUMMARY)

    def _read_columns(
        self, folder: str, due: range, names_if_empty: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Joins this run's rows of every part, and requires all those that are due."""
        tables = []
        for part in curves.read_parts(self.workdir, folder):
            table = part.filter(np.asarray(part["run"]) == self.index)
            if len(table):
                tables.append(table)
        if tables:
            names = [name for name in tables[0].column_names if name != "run"]
            columns = {name: np.concatenate([table[name] for table in tables]) for name in names}
        else:
            columns = {name: np.zeros(0) for name in ("start", *names_if_empty)}
        count = int(np.sum(columns["start"] < due.stop))
        curves.check_count(self.workdir / folder, self.index, count, due)
        return columns


@dataclasses.dataclass(frozen=True)
class StoredResults:
    """The content of `config.json` and `summary.json`, and the runs in the summary's order."""

    workdir: pathlib.Path
    config: codec.Json = dataclasses.field(repr=False)
    summary: codec.Json = dataclasses.field(repr=False)
    runs: list[StoredRun] = dataclasses.field(repr=False)

    @functools.cached_property
    def record(self) -> summaries.Summary:
        """The `summary` as a typed record."""
        return files.parse_record(summaries.Summary, self.summary, self.workdir / files.SUMMARY)

    def check_curves(self) -> None:
        """Raises an `InputError` if a part of `curves.parquet` is damaged or missing."""
        curves.check(self.workdir, {run.index: _due_starts(run, self.config) for run in self.runs})


def load(workdir: str | os.PathLike[str], run_type: type[StoredRun] = StoredRun) -> StoredResults:
    """Reads a workdir's config and summary, and makes a `run_type` of each run."""
    path = pathlib.Path(workdir).expanduser().resolve()
    summary = migrate.read_summary(path / files.SUMMARY)
    runs = [
        run_type(path, index, run, run["learner"], run["step_size"])
        for index, run in enumerate(summary["runs"])
    ]
    return StoredResults(path, files.read_json(path / files.CONFIG), summary, runs)


def _due_starts(run: StoredRun, config: codec.Json) -> range:
    return curves.due_starts(
        samples=run.summary["samples"],
        window=run.summary["window"],
        burn_in=run.summary["burn_in"],
        stride=config["runs"][run.index]["stride"],
    )
