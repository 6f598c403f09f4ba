"""Finds the cores and the memory that this process may take, and tells when they ran out."""

import contextlib
import errno
import functools
import importlib
import math
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import threadpoolctl

from rolling_regret._core import errors

# Threads' stacks and the allocator's arenas take addresses, but next to no memory.
_RESERVED_BYTES = 5e8
_RESERVED_BYTES_PER_CORE = 2e8
# XLA, Python, Arrow and the dynamic loader have no exception type for these, so only text tells.
_SIGNS_OF_EXHAUSTION = (
    "RESOURCE_EXHAUSTED",
    "Out of memory",
    "std::bad_alloc",
    "can't start new thread",
    "Failed to launch worker thread",
    "failed to map segment",
)


class _MemoryUse(NamedTuple):
    """The bytes that this process holds, as each kind of limit counts them."""

    mapped: int
    resident: int
    writable: int


def usable_cores() -> int:
    """Counts the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_bytes(root: pathlib.Path = pathlib.Path("/")) -> float:
    """Measures how much more memory this process may take.

    That is the smallest room under the machine's memory, the cgroups' limits, `ulimit -v` and
    `ulimit -d`.

    Args:
        root: The folder that holds `proc` and `sys`.
    """
    if sys.platform == "win32":
        return math.inf
    import resource

    import pyarrow

    pyarrow.allocate_buffer(1)  # Its allocator's first call maps a gigabyte, which must be counted.
    page_size = os.sysconf("SC_PAGE_SIZE")
    use = _read_memory_use(root, page_size)
    physical = os.sysconf("SC_PHYS_PAGES") * page_size
    room: float = min([physical, *_read_cgroup_limits(root)]) - use.resident
    reserved = _RESERVED_BYTES + _RESERVED_BYTES_PER_CORE * usable_cores()
    used_by_limit = {resource.RLIMIT_AS: use.mapped + reserved, resource.RLIMIT_DATA: use.writable}
    for kind, used in used_by_limit.items():
        soft_limit, _ = resource.getrlimit(kind)
        if soft_limit != resource.RLIM_INFINITY:
            room = min(room, soft_limit - used)
    return max(room, 0)


def ran_out(error: BaseException | None) -> bool:
    """Tells whether an exception, or one that caused it, means no more memory or threads."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    may_quote_user = isinstance(error, errors.InputError)
    if not may_quote_user and any(sign in str(error) for sign in _SIGNS_OF_EXHAUSTION):
        return True
    return ran_out(error.__cause__)


def _read_memory_use(root: pathlib.Path, page_size: int) -> _MemoryUse:
    pages = _read_text(root / "proc/self/statm").split()
    if not pages:
        return _MemoryUse(0, 0, 0)
    size, resident, _, _, _, data, _ = (int(count) * page_size for count in pages)
    return _MemoryUse(mapped=size, resident=resident, writable=data)


def _read_cgroup_limits(root: pathlib.Path) -> Iterator[int]:
    """Yields the memory limits of the process's cgroup and of all above it.

    A container sees its own cgroup as the top one.
    """
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            top = root / "sys/fs/cgroup"
            name = "memory.max"
        elif "memory" in controllers.split(","):
            top = root / "sys/fs/cgroup/memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = pathlib.Path(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            limit = _read_text(top / folder / name).strip()
            if limit.isdecimal():
                yield int(limit)


def _read_text(path: pathlib.Path) -> str:
    """Reads a file, or returns "" where the system has none."""
    try:
        return path.read_text()
    except OSError:
        return ""


def one_blas_thread() -> contextlib.AbstractContextManager[object]:
    """Limits BLAS to one thread within a `with` block.

    Its threads spin while they wait, which starves them and all else on a busy machine.
    """
    return _find_thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _find_thread_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX uses its BLAS, and only what is loaded is found.
    return threadpoolctl.ThreadpoolController()
