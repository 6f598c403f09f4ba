"""The squared loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Squared(base.Loss):
    """`(s - y)^2 / 2`."""

    closed_form = base.ClosedForm.LEAST_SQUARES
    quadratic = True
    slope_growth = (0.0, 1.0, 1.0)
    # Labels far from zero make the loss of zero weights huge, so this is near precision squared.
    negligible = 1e-24

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(scores[0] - labels) / 2

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores - labels[None]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -dual[0] * (dual[0] / 2 + labels)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return (dual + size * self.dual_at(scores, labels)) / (1 + size)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.abs(scores[0] - labels) + distance

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores)
