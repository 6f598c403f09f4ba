"""Adam's moving averages, as ConvgAdam and DnnAdam keep them: no bias correction, no epsilon."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def first(m: jax.Array, gradient: jax.Array, decay: Any) -> jax.Array:
    """`decay * m + (1 - decay) * g`."""
    return _average(m, _squarable(gradient, m), decay)


def second(v: jax.Array, gradient: jax.Array, decay: Any) -> jax.Array:
    """`decay * v + (1 - decay) * g^2`."""
    return _average(v, jnp.square(_squarable(gradient, v)), decay)


def normalised(m: jax.Array, vhat: jax.Array) -> jax.Array:
    """`m / sqrt(vhat)`, or 0 where `vhat` is 0, as it is when a tiny gradient's square underflows.

    With the `where` inside the root, derivatives with respect to hyperparameters stay finite.
    """
    return m * jax.lax.rsqrt(jnp.where(vhat == 0, jnp.inf, vhat))


def _average(moment: jax.Array, value: jax.Array, decay: Any) -> jax.Array:
    return jnp.asarray(decay, moment.dtype) * moment + jnp.asarray(1 - decay, moment.dtype) * value


def _squarable(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """The gradient, capped so that its square is finite. An infinite maximum would never heal."""
    cap = math.sqrt(float(jnp.finfo(like.dtype).max)) / 2
    return jnp.clip(jnp.asarray(gradient, like.dtype), -cap, cap)
