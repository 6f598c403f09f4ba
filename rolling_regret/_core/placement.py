"""Decides where work runs: on which of this machine's devices, and on which cluster's workers."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax

from rolling_regret._core.pytrees import PyTree

Result = TypeVar("Result")

# A step on an accelerator takes some ten microseconds to launch. A CPU does this much meanwhile.
_MIN_NUMBERS_FOR_ACCELERATOR = 2**13


class DeviceAddress(NamedTuple):
    """A device's address, which unlike the device can be sent to another process."""

    platform: str
    number: int = 0


def choose(work: str, numbers: int, arrays: PyTree = None) -> DeviceAddress | None:
    """Chooses the device for work that takes one step after another.

    Args:
        work: What the log calls it.
        numbers: How many numbers each step handles.
        arrays: Its inputs. If the user has put any on a device, the work follows them.

    Returns:
        The default device if `jax.default_device` has set one. None leaves the choice to JAX.
    """
    default = default_device()
    if default:
        return default
    device = accelerator()
    if not device:
        return None
    if any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(arrays)):
        return None
    if numbers < _MIN_NUMBERS_FOR_ACCELERATOR:
        device = DeviceAddress("cpu")
    _log_once(f"{work}: {numbers:,} numbers a step, so on {device.platform}:{device.number}.")
    return device


def accelerator() -> DeviceAddress | None:
    """Returns the first accelerator, or None if there is only a CPU."""
    backend = jax.default_backend()
    if backend == "cpu":
        return None
    return DeviceAddress(backend)


def default_device() -> DeviceAddress | None:
    """Returns this thread's default device, or None if none is set."""
    device = jax.default_device.value
    if not device:
        return None
    if isinstance(device, str):
        return DeviceAddress(device)
    return DeviceAddress(device.platform, jax.local_devices(backend=device.platform).index(device))


def platform() -> str:
    """Names the kind of device that work goes to now, such as "cpu" or "gpu"."""
    default = default_device()
    if default:
        return default.platform
    return jax.default_backend()


def on(device: DeviceAddress | None) -> contextlib.AbstractContextManager[object]:
    """Makes a device the default within a `with` block. None changes nothing."""
    if device is None:
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend=device.platform)[device.number])


def bind_to_device(
    device: DeviceAddress | None, function: Callable[..., Result]
) -> Callable[..., Result]:
    """Wraps a function so that it runs with this default device, in whichever thread."""
    if device is None:
        return function

    def call(*arguments: object) -> Result:
        with on(device):
            return function(*arguments)

    return call


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("rolling_regret").info(message)


class Workers(NamedTuple):
    """A cluster's processes.

    Attributes:
        number: How many there are.
        map: Applies a function to each item of a list on them, and keeps the order.
    """

    number: int
    map: Callable[[Callable, list], Iterable]


_WORKERS: contextvars.ContextVar[Workers | None] = contextvars.ContextVar("workers", default=None)


def workers() -> Workers | None:
    """Returns the workers that this thread's work is spread over, if any."""
    return _WORKERS.get()


@contextlib.contextmanager
def spread_over(cluster: Workers) -> Iterator[None]:
    """Sends a sweep's runs and a stream's segments to the workers, within a `with` block."""
    token = _WORKERS.set(cluster)
    try:
        yield
    finally:
        _WORKERS.reset(token)
