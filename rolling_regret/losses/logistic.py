"""The multiclass logistic loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base, binary, classes, vectorised


@dataclasses.dataclass(frozen=True)
class Logistic(classes.ClassLoss):
    """`logsumexp(s) - s_y`."""

    relaxation = 1.0  # The step takes logarithms, so the dual must stay positive.

    def of_difference(self) -> base.Loss:
        return binary.BinaryLogistic()

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        relative = classes.relative(scores, labels)
        largest = jax.lax.stop_gradient(vectorised.row_max(relative))
        shift = jnp.where(jnp.isfinite(largest), largest, 0)
        return shift + vectorised.log(vectorised.row_sum(jnp.exp(relative - shift[None])))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.softmax(scores, axis=0)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        least = jnp.finfo(dual.dtype).tiny
        return -vectorised.row_sum(dual * vectorised.log(jnp.maximum(dual, least)))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # In relative entropy the step has a closed form. That distance is at least twice the
        # Euclidean one on the simplex, so the step may be twice as long.
        logits = jnp.log(jnp.maximum(dual, 1e-30)) + 2 * size * scores
        return jax.nn.softmax(logits / (1 + 2 * size), axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.mixed_curvature(self.dual_at(scores, labels))
