"""Keeps the command's compiled code for its next launch. The library never calls this."""

import contextlib
import functools
import glob
import os
import pathlib
import platform
import re
import stat
import warnings
from collections.abc import Callable

import jax
from jax.experimental.compilation_cache import compilation_cache

MAX_BYTES = 2**27
# JAX's warning has no class of its own, and only its text names the entry.
_CACHE_WARNING = re.compile(
    r"Error (?P<action>reading|writing) persistent compilation .*?'(?P<entry>.*?)'"
)


def enable() -> None:
    """Turns on JAX's compilation cache in the user's cache folder, unless JAX was given one.

    If that folder cannot be used, only time is lost.
    """
    options = jax.config.values
    if options["jax_compilation_cache_dir"] or not options["jax_enable_compilation_cache"]:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = pathlib.Path(home, "rolling_regret", "compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(folder):
            return
        trim(folder, MAX_BYTES)
        warnings.showwarning = functools.partial(_handle_warning, folder, warnings.showwarning)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Code for one processor can crash another, and machines may share a home folder.
        compilation_cache.set_cache_dir(str(folder / platform.node()))
        compilation_cache.reset_cache()  # A config file may have compiled something already.


def _handle_warning(
    folder: pathlib.Path, show: Callable[..., None], message: Warning | str, *details: object
) -> None:
    """Deletes a damaged entry instead of warning about it, and shows all other warnings.

    JAX compiles as usual after a damaged entry, but replaces only one that is gone.
    """
    match = _CACHE_WARNING.match(str(message))
    if not match:
        show(message, *details)
    elif match["action"] == "reading":
        for path in folder.glob(f"*/{glob.escape(match['entry'])}-*"):
            path.unlink(missing_ok=True)


def is_private(folder: pathlib.Path) -> bool:
    """Tells whether only this user can write to a folder. Whoever can, can run code as them."""
    if os.name != "posix":
        return True
    status = folder.stat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not others_can_write


def trim(folder: pathlib.Path, max_bytes: int) -> None:
    """Deletes the entries that were used longest ago, until the rest fit in `max_bytes`.

    JAX's own limit reads every entry's age at each write, and stops working after a kill.
    """
    entries = []
    for path in folder.rglob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another launch may be trimming too.
            status = path.stat()
            entries.append((status.st_atime, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)
