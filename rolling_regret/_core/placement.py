"""Where work runs: on which of this machine's devices, and on which of a cluster's workers."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from rolling_regret._core.pytrees import PyTree

# A step on an accelerator takes some ten microseconds to launch. A CPU does this much meanwhile.
_LEAST_NUMBERS = 2**13


class Place(NamedTuple):
    """A device, in a form that can be sent to another process."""

    platform: str
    number: int = 0

    @staticmethod
    def of(device: Any) -> "Place":
        return Place(device.platform, jax.local_devices(backend=device.platform).index(device))


def choose(work: str, numbers: int, arrays: PyTree = None) -> Place | None:
    """The device for work that takes one step after another, each on so many numbers.

    `jax.default_device` overrules it, as do `arrays` that were put on a device. None leaves the
    choice to JAX.
    """
    if (given := here()) or not (fast := accelerator()):
        return given
    if any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(arrays)):
        return None
    place = fast if numbers >= _LEAST_NUMBERS else Place("cpu")
    _log_once(f"{work}: {numbers:,} numbers a step, so on {place.platform}:{place.number}.")
    return place


def accelerator() -> Place | None:
    """The first, if there is one."""
    return None if jax.default_backend() == "cpu" else Place(jax.default_backend())


def here() -> Place | None:
    """The default device, if one is set. Another thread does not see it."""
    device = jax.default_device.value
    return device and (Place(device) if isinstance(device, str) else Place.of(device))


def platform() -> str:
    """The kind of device that work goes to now."""
    return place.platform if (place := here()) else jax.default_backend()


def on(place: Place | None) -> contextlib.AbstractContextManager[object]:
    """Makes it the default device."""
    if place is None:
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend=place.platform)[place.number])


def bound(place: Place | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with that default device whenever it is called."""

    def call(*arguments: Any) -> Any:
        with on(place):
            return function(*arguments)

    return call if place else function


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("rolling_regret").info(message)


class Workers(NamedTuple):
    """Other processes: how many, and a `map` that runs on them and keeps the order."""

    number: int
    map: Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]


_WORKERS: contextvars.ContextVar[Workers | None] = contextvars.ContextVar("workers", default=None)


def workers() -> Workers | None:
    """Those that this thread's work is spread over."""
    return _WORKERS.get()


@contextlib.contextmanager
def spread_over(others: Workers) -> Iterator[None]:
    """Within this, a sweep's runs and a stream's segments go to the workers."""
    token = _WORKERS.set(others)
    try:
        yield
    finally:
        _WORKERS.reset(token)
