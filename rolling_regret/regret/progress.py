"""Lets a caller follow a search for the regret, and abandon it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_CALLBACK: contextvars.ContextVar[Callable[[int], None]] = contextvars.ContextVar(
    "callback", default=lambda solves: None
)


@contextlib.contextmanager
def watched(callback: Callable[[int], None]) -> Iterator[None]:
    """Calls back after each batch of solves in this thread, with the number in that segment so far.

    The callback may raise. A tracker is then as it was before the call that was abandoned.
    """
    token = _CALLBACK.set(callback)
    try:
        yield
    finally:
        _CALLBACK.reset(token)


def report(solves: int) -> None:
    """Tells the watcher, if there is one."""
    _CALLBACK.get()(solves)
