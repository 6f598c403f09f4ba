"""What is stored of some data is no more widely readable than that data."""

import os
import pathlib
from collections.abc import Iterable

from rolling_regret._core import errors
from rolling_regret.data.readers import inputs

PRIVATE, PUBLIC = 0o600, 0o666
_GROUP, _OTHERS = 0o060, 0o006


def widest_mode(paths: Iterable[str], workdir: pathlib.Path) -> int:
    """For a workdir's files. Of a pipe or a data frame nothing is known, so they are private."""
    mode, own = PUBLIC, workdir.resolve()
    group = next(x for x in (own, *own.parents) if x.exists()).stat().st_gid
    try:
        found = [file for path in paths for file in inputs.find(path)]
    except errors.InputError:  # Reading it will say so.
        return PRIVATE
    for file in found:
        if file.once or file.is_frame:
            return PRIVATE
        real = pathlib.Path(file.path).resolve()
        mode &= _readers(real.stat(), group, 0o4)
        for folder in set(real.parents) - {own, *own.parents}:  # The others guard the workdir too.
            mode &= _readers(folder.stat(), group, 0o1)
    return mode


def _readers(found: os.stat_result, group: int, permission: int) -> int:
    """Those who have that permission, as a mode for a file of this `group`."""
    others = bool(found.st_mode & permission)
    members = bool(found.st_mode & permission << 3) and (others or found.st_gid == group)
    return PRIVATE | _GROUP * members | _OTHERS * others
