"""Sums over every window of a sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import errors


def window_sums(values: Any, window: int) -> Any:
    """Sums `window` consecutive values along the first axis: `(n, ...) -> (n - window + 1, ...)`.

    The values are cut into blocks of `window`, and each sum is a suffix of one block plus a prefix
    of the next. Nothing is subtracted, so the error does not grow along the stream, and an inf or
    NaN touches only the windows that contain it.

    A JAX array gives a JAX array, also under jit and vmap with a static `window`. Anything else
    gives a NumPy array, so float64 stays float64. Half precision is summed as float32.

    >>> rr.window_sums([1.0, 2.0, 3.0, 4.0], window=2)
    array([3., 5., 7.])
    """
    xp: Any = jnp if isinstance(values, jax.Array) else np
    values = xp.asarray(values)
    errors.check_count("window", window)
    length = len(values) if values.ndim else 0
    check_length(length, window)
    if values.dtype.itemsize < 4:
        values = values.astype(np.int32 if values.dtype.kind in "biu" else np.float32)
    rest, count = values.shape[1:], length // window + 1
    padding = xp.zeros((count * window - length, *rest), values.dtype)
    blocks = xp.concatenate([values, padding]).reshape(count, window, *rest)
    with np.errstate(invalid="ignore", over="ignore"):
        suffixes = xp.flip(_cumsum(xp.flip(blocks[:-1], 1)), 1)
        prefixes = _cumsum(xp.concatenate([xp.zeros_like(blocks[1:, :1]), blocks[1:, :-1]], 1))
        return (suffixes + prefixes).reshape((count - 1) * window, *rest)[: length - window + 1]


def check_length(length: int, window: int) -> None:
    """Requires at least one whole window."""
    if length < window:
        raise errors.InputError(
            f"There are {length:,} samples, fewer than the window of {window:,}. Lower window."
        )


def _cumsum(blocks: Any) -> Any:
    if isinstance(blocks, jax.Array):
        return jax.lax.associative_scan(jnp.add, blocks, axis=1)
    return np.cumsum(blocks, axis=1)
