"""The cores and the memory that this process may take, and how to tell that it ran out."""

import contextlib
import errno
import functools
import importlib
import math
import os
import pathlib
import sys
from collections.abc import Iterator

import threadpoolctl

from rolling_regret._core import errors

# Threads' stacks and the allocator's arenas take addresses, but next to no memory.
_RESERVED_BYTES, _RESERVED_BYTES_PER_CORE = 5e8, 2e8
# These come with no exception of their own: from XLA, Python, Arrow and the dynamic loader.
_SIGNS_OF_EXHAUSTION = (
    "RESOURCE_EXHAUSTED",
    "Out of memory",
    "std::bad_alloc",
    "can't start new thread",
    "Failed to launch worker thread",
    "failed to map segment",
)


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_bytes(root: pathlib.Path = pathlib.Path("/")) -> float:
    """The least room under the machine's memory, the cgroups' limits, and `ulimit -v` and `-d`."""
    if sys.platform == "win32":
        return math.inf
    import resource

    import pyarrow

    pyarrow.allocate_buffer(1)  # Its allocator's first call maps a gigabyte, which must be counted.
    page = os.sysconf("SC_PAGE_SIZE")
    pages = _text(root / "proc/self/statm").split() or ["0"] * 7
    mapped, resident, _, _, _, writable, _ = (int(count) * page for count in pages)
    room: float = min([os.sysconf("SC_PHYS_PAGES") * page, *_cgroup_limits(root)]) - resident
    reserved = _RESERVED_BYTES + _RESERVED_BYTES_PER_CORE * usable_cores()
    for kind, used in ((resource.RLIMIT_AS, mapped + reserved), (resource.RLIMIT_DATA, writable)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - used)
    return max(room, 0)


def ran_out(error: BaseException | None) -> bool:
    """Whether an exception, or one that caused it, tells of no more memory or threads."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # An InputError may quote the user's own text.
    text = "" if isinstance(error, errors.InputError) else str(error)
    return any(sign in text for sign in _SIGNS_OF_EXHAUSTION) or ran_out(error.__cause__)


def _cgroup_limits(root: pathlib.Path) -> Iterator[int]:
    """Those of the process's cgroup and of all above it. A container sees its own as the top."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            top, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            top, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = pathlib.Path(path.lstrip("/"))
        limits = (_text(top / folder / name).strip() for folder in (own, *own.parents))
        yield from (int(limit) for limit in limits if limit.isdecimal())


def _text(path: pathlib.Path) -> str:
    """Empty where the system has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """BLAS threads spin while they wait, which starves them and all else on a busy machine."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX uses its BLAS, and only what is loaded is found.
    return threadpoolctl.ThreadpoolController()
