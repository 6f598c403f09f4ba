"""Moving averages of the gradient and of its square, as Adam and its relatives keep them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import errors, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers.base import Scalar


def check_decay(name: str, decay: Scalar) -> None:
    """Requires `0 <= decay < 1`, also of a known value that `inject_hyperparams` has rounded."""
    errors.check_number(name, decay, below=1)
    if not isinstance(decay, jax.Array) or pytrees.is_traced(decay):
        return
    if np.max(np.asarray(decay)) >= 1:
        raise errors.InputError(
            f"{name} must be below 1, but is {decay} in {decay.dtype}. If it was rounded by "
            "inject_hyperparams, pass that hyperparam_dtype=jnp.float32."
        )


def zeros_like(params: PyTree) -> PyTree:
    """Returns zeros in float32 or wider, since squared gradients leave float16's range at once."""

    def wide_zeros(leaf: jax.Array) -> jax.Array:
        return jnp.zeros_like(leaf, jnp.promote_types(jnp.result_type(leaf), jnp.float32))

    return jax.tree.map(wide_zeros, params)


def update_first_moment(m: jax.Array, gradient: jax.Array, decay: Scalar) -> jax.Array:
    """Returns `decay * m + (1 - decay) * gradient`."""
    return _update_average(m, _cap(gradient, m.dtype), decay)


def update_second_moment(v: jax.Array, gradient: jax.Array, decay: Scalar) -> jax.Array:
    """Returns `decay * v + (1 - decay) * gradient^2`."""
    return _update_average(v, jnp.square(_cap(gradient, v.dtype)), decay)


def normalise(m: jax.Array, vhat: jax.Array) -> jax.Array:
    """Returns `m / sqrt(vhat)`, or 0 where `vhat` is 0, as when a tiny square underflows.

    With the `where` inside the root, derivatives with respect to hyperparameters stay finite.
    """
    return m * jax.lax.rsqrt(jnp.where(vhat == 0, jnp.inf, vhat))


def _update_average(average: jax.Array, value: jax.Array, decay: Scalar) -> jax.Array:
    dtype = average.dtype
    return jnp.asarray(decay, dtype) * average + jnp.asarray(1 - decay, dtype) * value


def _cap(gradient: jax.Array, dtype: np.dtype) -> jax.Array:
    """Caps the gradient so that its square is finite. An infinite maximum would never heal."""
    limit = math.sqrt(float(jnp.finfo(dtype).max)) / 2
    return jnp.clip(jnp.asarray(gradient, dtype), -limit, limit)
