"""Operations on many samples' scores, in the forms that XLA vectorises on a CPU."""

import functools
import math

import jax
import jax.numpy as jnp

from rolling_regret import numerics

_MOST_UNROLLED_ROWS = 4
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_SERIES_TERMS = 11  # The next is below 1e-18.


def row_sum(values: jax.Array) -> jax.Array:
    """The sum over the first axis. Long rows are added as arrays or by a product, not reduced."""
    if _unrolls(values):
        return functools.reduce(jnp.add, values)
    if values.ndim != 2:
        return values.sum(axis=0)
    return numerics.product(jnp.ones_like(values[:, 0]), values)


def row_max(values: jax.Array) -> jax.Array:
    """The maximum over the first axis, likewise."""
    return functools.reduce(jnp.maximum, values) if _unrolls(values) else values.max(axis=0)


def total(values: jax.Array) -> jax.Array:
    """The sum along a long last axis, as a product: a reduction takes one term at a time."""
    return numerics.product(values, jnp.ones(values.shape[-1], values.dtype))


def log(values: jax.Array) -> jax.Array:
    """The logarithm of positive, normal numbers, which XLA takes one at a time in float64."""
    return _series_log(values) if values.dtype == jnp.float64 else jnp.log(values)


def _unrolls(values: jax.Array) -> bool:
    return values.ndim > 1 and len(values) <= _MOST_UNROLLED_ROWS


@jax.custom_jvp
def _series_log(values: jax.Array) -> jax.Array:
    """With `x = m 2^e` and m near 1, it is `e log 2 + 2 atanh((m - 1) / (m + 1))`."""
    bits = jax.lax.bitcast_convert_type(values, jnp.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(ratio)
    for term in reversed(range(_SERIES_TERMS)):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    result = exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2) + ratio * series
    return jnp.where(jnp.isfinite(values), result, values)


_series_log.defjvps(lambda change, _, values: change / values)
