"""Stores each run's regret curve in a file of its own. Its summary has what is not an array."""

import pathlib

import numpy as np

from rolling_regret import domains
from rolling_regret.metrics import scores
from rolling_regret.metrics.base import Series
from rolling_regret.regret.curve.results import RegretCurve
from rolling_regret.workdir import files, summaries

_TYPES = {"lower": np.float64, "upper": np.float64, "start": np.int64, "converged": np.bool_}


def write(workdir: pathlib.Path, series: Series, max_mode: int) -> None:
    """Replaces the curves of the series' runs."""
    for row, run in enumerate(series.runs):
        arrays = {name: series.columns[name][row].astype(kind) for name, kind in _TYPES.items()}
        path = files.regret_curve_path(workdir, run)
        files.write_arrays(path, {}, arrays | {"window": series.starts}, max_mode)


def read(workdir: pathlib.Path, run: int, summary: scores.CurveSummary) -> RegretCurve:
    """Reads one run's curve."""
    _, arrays = files.read_arrays(files.regret_curve_path(workdir, run))
    domain = None
    if summary.domain and summary.radius:
        domain = domains.DOMAINS[summary.domain](summary.radius)
    return RegretCurve(**arrays, domain=domain, solves=summary.solves, message=summary.message)


def find_stored(
    workdir: pathlib.Path, saved: summaries.CheckpointMetadata
) -> dict[int, scores.CurveSummary]:
    """Gives the summaries of a checkpoint's curves by run; or none, if a file of theirs is gone."""
    stored = {
        run: outcome.scores.regret_curve
        for run, outcome in saved.runs.items()
        if outcome.scores and outcome.scores.regret_curve
    }
    if all(files.regret_curve_path(workdir, run).exists() for run in stored):
        return stored
    return {}
