"""The linear loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Product(base.Loss):
    """`y * s`, which can be negative: the theorems' worst cases, and prediction with experts."""

    name = "linear"
    classifies = False
    predicts = False
    known_convex = True
    closed_form = base.ClosedForm.LINEAR
    slope_growth = (0.0, 0.0, 1.0)

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return jnp.sum(scores * base.per_score(label, scores))
