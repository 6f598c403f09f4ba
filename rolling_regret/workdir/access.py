"""File modes that make what is stored of some data no more widely readable than that data."""

import os
import pathlib
import stat
from collections.abc import Iterable

from rolling_regret._core import errors
from rolling_regret.data.readers import inputs

PRIVATE = 0o600
PUBLIC = 0o666
_GROUP_ACCESS = 0o060
_OTHERS_ACCESS = 0o006


def max_file_mode(paths: Iterable[str], workdir: pathlib.Path) -> int:
    """Returns the most permissive mode that a workdir's files may have, given the data's paths.

    Nothing is known of who may read a pipe or a data frame, so what comes of them is private.
    """
    workdir = workdir.resolve()
    workdir_folders = [workdir, *workdir.parents]
    nearest_existing = next(folder for folder in workdir_folders if folder.exists())
    group_id = nearest_existing.stat().st_gid
    try:
        data_files = [file for path in paths for file in inputs.find(path)]
    except errors.InputError:  # Reading the data will report it.
        return PRIVATE

    mode = PUBLIC
    for file in data_files:
        if file.once or file.is_frame:
            return PRIVATE
        path = pathlib.Path(file.path).resolve()
        mode &= _allowed_mode(path.stat(), group_id, stat.S_IRGRP, stat.S_IROTH)
        # A folder that holds the workdir too guards both alike.
        for folder in set(path.parents) - set(workdir_folders):
            mode &= _allowed_mode(folder.stat(), group_id, stat.S_IXGRP, stat.S_IXOTH)
    return mode


def _allowed_mode(status: os.stat_result, group_id: int, group_bit: int, others_bit: int) -> int:
    """Returns a mode, for a file of that group, that admits those who have a permission bit."""
    admits_others = bool(status.st_mode & others_bit)
    admits_group = bool(status.st_mode & group_bit)
    mode = PRIVATE
    if admits_group and (admits_others or status.st_gid == group_id):
        mode |= _GROUP_ACCESS
    if admits_others:
        mode |= _OTHERS_ACCESS
    return mode
