"""Keeps the command's compiled code for its next launch. The library never calls this."""

import contextlib
import functools
import glob
import os
import pathlib
import platform
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 2**27


def enable() -> None:
    """Uses the user's cache folder, unless JAX was given one. Without it, only time is lost."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = pathlib.Path(home, "rolling_regret", "compiled")
    options = jax.config.values
    if options["jax_compilation_cache_dir"] or not options["jax_enable_compilation_cache"]:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private(folder):
            trim(folder, MOST_BYTES)
            warnings.showwarning = functools.partial(_mend, folder, warnings.showwarning)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            # Code for one processor can crash another, and machines may share a home folder.
            compilation_cache.set_cache_dir(str(folder / platform.node()))
            compilation_cache.reset_cache()  # A config file may have compiled something already.


def _mend(
    folder: pathlib.Path, show: Callable[..., None], message: Warning | str, *rest: Any
) -> None:
    """JAX warns of a damaged entry and compiles as usual, but replaces only one that is gone."""
    found = re.match(r"Error (reading|writing) persistent compilation .*?'(.*?)'", str(message))
    if not found:
        return show(message, *rest)
    for path in folder.glob(f"*/{glob.escape(found[2])}-*") if found[1] == "reading" else ():
        path.unlink(missing_ok=True)


def is_private(folder: pathlib.Path) -> bool:
    """Whoever can write there can run code as this user."""
    found = folder.stat()
    return os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)


def trim(folder: pathlib.Path, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago.

    JAX's own limit reads every entry's age at each write, and stops working after a kill.
    """
    entries = []
    for path in folder.rglob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another launch may be trimming too.
            entries.append(((found := path.stat()).st_atime, found.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            path.unlink(missing_ok=True)
