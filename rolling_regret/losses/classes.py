"""What the losses with one score per class share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret.losses import base


class ClassLoss(base.Loss):
    """A loss whose dual points are distributions over the classes."""

    classifies = True
    slope_growth = (1.0, 0.0, 0.0)

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual - is_class(dual, labels).astype(dual.dtype)

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return super().slope_size(dual, labels) + 1

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.full_like(scores[0], 2)

    def feasible(self, dual: jax.Array) -> jax.Array:
        dual = jnp.maximum(dual, jnp.finfo(dual.dtype).tiny)
        return dual / dual.sum(axis=0, keepdims=True)

    def hessian(self, curvature: jax.Array, grams: base.Grams) -> jax.Array:
        """`sum_t (diag(c) - c c^T / sum(c)) (x) z z^T`, pair by pair so that nothing cancels."""
        classes = len(curvature)
        first, second = np.array(list(itertools.combinations(range(classes), 2))).T
        differences = np.eye(classes)[first] - np.eye(classes)[second]
        pairs = grams(curvature[first] * curvature[second] / curvature.sum(axis=0, keepdims=True))
        pattern = differences[:, :, None] * differences[:, None, :]
        blocks = jnp.einsum("pkl,pij->kilj", pattern, pairs, precision="highest")
        return blocks.reshape(classes * pairs.shape[1], -1)

    def predict(self, scores: jax.Array) -> jax.Array:
        return lowest_argmax(scores)


def is_class(like: jax.Array, labels: jax.Array) -> jax.Array:
    """One-hot labels, in the shape of the scores."""
    return _classes(like) == jnp.asarray(labels, jnp.int32)[None]


def relative(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The scores less the label's own."""
    return scores - jnp.where(is_class(scores, labels), scores, 0).sum(axis=0, keepdims=True)


def lowest_argmax(values: jax.Array) -> jax.Array:
    """`jnp.argmax` as two plain reductions, which XLA fuses better."""
    attained = values == values.max(axis=0, keepdims=True)
    return jnp.where(attained, _classes(values), len(values) - 1).min(axis=0)


def _classes(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)
