"""Starts again in a workdir that cannot go on, and keeps its results until the new are whole."""

import contextlib
import pathlib
import shutil
from collections.abc import Iterator

from rolling_regret.workdir import files

_STAGING_FOLDER = ".next"


@contextlib.contextmanager
def stage(workdir: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a folder for a new run, whose results replace the workdir's unless the block raises."""
    staging = workdir / _STAGING_FOLDER
    with files.lock(workdir):
        shutil.rmtree(staging, ignore_errors=True)
        try:
            yield staging
            files.take_over(workdir, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
