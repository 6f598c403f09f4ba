"""A workdir, opened for reading."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.metrics import scores
from rolling_regret.workdir import curves, files, migrate, records


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """One run of a workdir. `summary` is its entry in `summary.json`, at `index`."""

    workdir: pathlib.Path
    index: int
    summary: dict[str, Any] = dataclasses.field(repr=False)
    learner: str
    step_size: float | None

    def curve(self) -> dict[str, np.ndarray]:
        """This run's columns of `curves.parquet`."""
        due = _due_starts(self, files.read_json(self.workdir / files.CONFIG))
        return self._rows(files.CURVES, due, scores.CURVE_COLUMNS)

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
    summary = migrate.summary(path / files.SUMMARY)
    runs = [
        run_type(path, index, run, run["learner"], run["step_size"])
        for index, run in enumerate(summary["runs"])
    ]
    return Results(path, files.read_json(path / files.CONFIG), summary, runs)
