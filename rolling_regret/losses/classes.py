"""What the losses with one score per class share."""

import math

import jax
import jax.numpy as jnp

from rolling_regret.losses import base, vectorised


class ClassLoss(base.Conjugate):
    """A loss whose dual points are distributions over the classes."""

    classifies = True
    slope_growth = (1.0, 0.0, 0.0)

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual - is_class(dual, labels).astype(dual.dtype)

    def resting_dual(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return is_class(scores, labels).astype(scores.dtype)

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(dual[0])

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.full_like(dual[0], 1 + math.log(len(dual)))

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.full_like(scores[0], 2)

    def feasible(self, dual: jax.Array) -> jax.Array:
        dual = jnp.maximum(dual, jnp.finfo(dual.dtype).tiny)
        return dual / vectorised.row_sum(dual)[None]

    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        """`diag(c) - c c^T / sum(c)`, with a diagonal in which nothing cancels."""
        shares = stiffness / vectorised.row_sum(stiffness)[None]
        pairs = stiffness[:, None] * shares[None] * (1 - base.diagonal(jnp.ones_like(stiffness)))
        return base.diagonal(vectorised.row_sum(pairs)) - pairs


def is_class(like: jax.Array, labels: jax.Array) -> jax.Array:
    """One-hot labels, in the shape of the scores."""
    return _classes(like) == jnp.asarray(labels, jnp.int32)[None]


def relative(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The scores less the label's own."""
    return scores - vectorised.row_sum(jnp.where(is_class(scores, labels), scores, 0))[None]


def lowest_argmax(values: jax.Array) -> jax.Array:
    """`jnp.argmax` as two plain reductions, which XLA fuses better."""
    attained = values == values.max(axis=0, keepdims=True)
    return jnp.where(attained, _classes(values), len(values) - 1).min(axis=0)


def _classes(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)
