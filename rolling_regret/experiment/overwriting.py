"""Starts again in a workdir that cannot go on, and keeps its results until the new are whole."""

import pathlib
import shutil
from typing import Any

from rolling_regret._core import errors
from rolling_regret.experiment import launcher, plan, results
from rolling_regret.workdir import files

_NEXT = ".next"


def launch(
    fresh: plan.Plan, planned: plan.Plan, workdir: pathlib.Path, **options: Any
) -> launcher.Launch:
    """As `launcher.launch` of the `planned`; or else of the `fresh` one, with today's defaults."""
    if any(run.config.data.path == "-" for run in planned.runs):
        raise errors.InputError("--overwrite may read the data twice, which a pipe does not allow.")
    try:
        return launcher.launch(planned, workdir, **options)
    except errors.InputError:
        if not (workdir / files.SUMMARY).exists():
            raise
    with files.locked(workdir):
        shutil.rmtree(staged := workdir / _NEXT, ignore_errors=True)
        try:
            if launcher.launch(fresh, staged, **options).interrupted:
                raise KeyboardInterrupt
            files.take_over(workdir, staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    return launcher.Launch(results.load(workdir), False)
