"""The linear loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Product(base.Loss):
    """`y * s`: the linear losses of the theorems' worst cases. They can be negative."""

    closed_form = base.ClosedForm.LINEAR
    quadratic = True
    slope_growth = (0.0, 0.0, 1.0)

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores[0] * labels

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return labels[None]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros_like(labels)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.dual_at(scores, labels)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.abs(labels)
