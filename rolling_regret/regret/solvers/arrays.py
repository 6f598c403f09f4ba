"""Types and helpers for values that are known on the host in one call and traced in another."""

from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import chunks, pytrees

Array: TypeAlias = jax.Array | np.ndarray
Index: TypeAlias = jax.Array | int  # Also a count.
Scalar: TypeAlias = jax.Array | float
Flag: TypeAlias = jax.Array | bool


def array_module(tree: pytrees.PyTree) -> ModuleType:
    """Returns `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if pytrees.is_traced(tree) else np


def pad(values: Array, length: int) -> Array:
    """Appends rows of zeros, up to `length`."""
    if not pytrees.is_traced(values):
        return chunks.pad_rows(np.asarray(values), length)
    return jnp.pad(values, [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1))
