"""Starts again in a workdir that cannot go on, and keeps its results until the new are whole."""

import pathlib
import shutil
from typing import Any

from rolling_regret._core import errors
from rolling_regret.experiment import launcher, plan, results
from rolling_regret.workdir import files

_STAGING_FOLDER = ".next"


def launch(
    fresh: plan.Plan, planned: plan.Plan, workdir: pathlib.Path, **options: Any
) -> launcher.Launch:
    """Resumes the workdir if that works, and otherwise replaces its results by those of a new run.

    Args:
        fresh: The plan with today's defaults, for a new run.
        planned: The plan with the defaults that the workdir was begun with, to resume it.
        options: For `launcher.launch`.
    """
    if any(run.config.data.path == "-" for run in planned.runs):
        raise errors.InputError("--overwrite may read the data twice, which a pipe does not allow.")
    try:
        return launcher.launch(planned, workdir, **options)
    except errors.InputError:
        if not (workdir / files.SUMMARY).exists():  # No stored results were in the way.
            raise

    staging = workdir / _STAGING_FOLDER
    with files.lock(workdir):
        shutil.rmtree(staging, ignore_errors=True)
        try:
            if launcher.launch(fresh, staging, **options).interrupted:
                raise KeyboardInterrupt
            files.take_over(workdir, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return launcher.Launch(results.load(workdir), interrupted=False)
