"""The squared loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Squared(base.Conjugate):
    """`(s - y)^2 / 2`, summed over the outputs."""

    closed_form = base.ClosedForm.LEAST_SQUARES
    slope_growth = (0.0, 1.0, 1.0)
    # Labels far from zero make the loss of zero weights huge, so this is near precision squared.
    negligible = 1e-24

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(self.dual_at(scores, labels)).sum(axis=0) / 2

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores - base.per_score(labels, scores)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.sum(dual * (dual / 2 + base.per_score(labels, dual)), axis=0)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return (dual + size * self.dual_at(scores, labels)) / (1 + size)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(self.dual_at(scores, labels)) + distance[None], axis=0)
