"""The loss of a portfolio."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class LogWealth(base.Loss):
    """`-log(s)`, where the features are price ratios and the weights lie on a `Simplex`.

    It can be negative, is infinite unless `s > 0`, and ignores the label. Weights start equal.

    >>> round(float(rr.losses.LogWealth()(jnp.array([2.0]), 0.0)), 4)
    -0.6931
    """

    name = "log_wealth"
    classifies = False
    predicts = False
    known_convex = True
    initial_total = 1.0

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(scores > 0, -jnp.log(scores), jnp.inf))
