"""Sums over every window of a sequence."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import errors, hardware

_SERIES_PER_CALL, _LONGEST_SHORT = 8, 2**14


def window_sums(values: Any, window: int, axis: int = 0) -> Any:
    """Sums `window` consecutive values along an axis, whose length n becomes `n - window + 1`.

    The values are cut into blocks of `window`, and each sum is a suffix of one block plus a prefix
    of the next. Nothing is subtracted, so the error does not grow along the stream, and an inf or
    NaN touches only the windows that contain it.

    A JAX array gives a JAX array, also under jit, vmap and grad with a static `window`. Anything
    else gives a NumPy array, so float64 stays float64. Half precision is summed as float32.

    >>> rr.window_sums([1.0, 2.0, 3.0, 4.0], window=2)
    array([3., 5., 7.])
    >>> rr.window_sums(jnp.ones((2, 4)), window=3, axis=1).shape
    (2, 2)
    """
    xp: Any = jnp if isinstance(values, jax.Array) else np
    values = xp.asarray(values)
    errors.check_count("window", window)
    if values.ndim and axis not in range(-values.ndim, values.ndim):
        raise errors.InputError(f"Values of the shape {values.shape} have no axis {axis!r}.")
    check_length(values.shape[axis] if values.ndim else 0, window)
    if values.dtype.itemsize < 4:
        values = values.astype(np.int32 if values.dtype.kind in "biu" else np.float32)
    values = xp.moveaxis(values, axis, 0)
    length, rest, count = len(values), values.shape[1:], len(values) // window + 1
    padding = xp.zeros((count * window - length, *rest), values.dtype)
    blocks = xp.concatenate([values, padding]).reshape(count, window, *rest)
    with np.errstate(invalid="ignore", over="ignore"):
        suffixes = xp.flip(xp.cumsum(xp.flip(blocks[:-1], 1), 1), 1)
        prefixes = xp.cumsum(xp.concatenate([xp.zeros_like(blocks[1:, :1]), blocks[1:, :-1]], 1), 1)
        sums = (suffixes + prefixes).reshape((count - 1) * window, *rest)
    return xp.moveaxis(sums[: length - window + 1], 0, axis)


def sliding_sums(values: jax.Array, window: Any) -> jax.Array:
    """`window_sums` for a traced `window`. The result keeps the length of the values.

    A running total that restarts at each block gives the prefixes, and backwards the suffixes.
    Entries after the last whole window mean nothing.
    """
    length, places = len(values), jnp.arange(len(values))
    begins = jnp.expand_dims(places % window == 0, range(1, values.ndim))
    ends = jnp.expand_dims((places + 1) % window == 0, range(1, values.ndim))
    both = jnp.stack([values, values[::-1]], 1), jnp.stack([begins, ends[::-1]], 1)
    totals = _running_totals(*both)
    prefixes, suffixes = totals[:, 0], totals[::-1, 1]
    return suffixes + jnp.where(begins, 0, prefixes[jnp.minimum(places + window - 1, length - 1)])


def device_window_sums(values: np.ndarray, window: int, capacity: int) -> np.ndarray:
    """The `window_sums` of a host array, in float64, worked out on the device.

    The values are padded to `capacity`, so that neither their number nor the window is compiled in.
    Short series go a fixed number at a time, as compiling would cost more than all their sums.
    """
    length, series = len(values), math.prod(values.shape[1:])
    check_length(length, window)
    width = _SERIES_PER_CALL if capacity <= _LONGEST_SHORT else max(series, 1)
    calls = max(math.ceil(series / width), 1)
    padded = np.zeros((capacity, calls * width))
    padded[:length, :series] = values.reshape(length, series)
    with jax.enable_x64(True):
        sums = [_compiled_sums(x, window) for x in np.hsplit(padded, calls)]
    count = length - window + 1
    return np.hstack(sums)[:count, :series].reshape(count, *values.shape[1:])


def check_length(length: int, window: int) -> None:
    """Requires at least one whole window."""
    if length < window:
        raise errors.InputError(
            f"There are {length:,} samples, fewer than the window of {window:,}. Lower window."
        )


def check_candidates(samples: int, window: int, burn_in: int) -> None:
    """Requires a window that starts at or after the burn-in."""
    check_length(samples, window)
    if burn_in > samples - window:
        raise errors.InputError(
            f"No window starts at or after burn_in = {burn_in:,}: with {samples:,} samples the "
            f"last starts at {samples - window:,}. Lower burn_in."
        )


_compiled_sums = jax.jit(sliding_sums)


def _running_totals(values: jax.Array, restarts: jax.Array) -> jax.Array:
    """Cumulative sums along the first axis, which begin again wherever `restarts` is true."""

    def add(before: tuple[jax.Array, ...], after: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return jnp.where(after[1], 0, before[0]) + after[0], before[1] | after[1]

    if not hardware.current().sequential:
        return jax.lax.associative_scan(add, (values, restarts))[0]

    def step(total: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, _ = add((total, row[1]), row)
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(values[0]), (values, restarts))[1]
