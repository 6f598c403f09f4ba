"""The hinge and logistic losses of two classes, as functions of the difference of their scores.

The best two rows of weights in a norm ball are opposites, so the solvers need only one. A label is
0 or 1, and a dual point is the share of the wrong class.
"""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base, vectorised


class _Binary(base.Conjugate):
    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return _towards_wrong(dual, labels)

    def feasible(self, dual: jax.Array) -> jax.Array:
        return jnp.clip(dual, 0, 1)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(dual[0])


@dataclasses.dataclass(frozen=True)
class BinaryHinge(_Binary, base.PiecewiseLinear):
    """`max(0, 1 + wrong - right)`."""

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.stack([jnp.zeros_like(scores), 1 + _towards_wrong(scores, labels)])

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.maximum(1 + _towards_wrong(scores, labels), 0)[0]

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return (_towards_wrong(scores, labels) > -1).astype(scores.dtype)

    def dual_of(self, shares: jax.Array) -> jax.Array:
        return shares[1]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual[0]

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.feasible(dual + size * (1 + _towards_wrong(scores, labels)))

    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        return (stiffness[0] * stiffness[1] / (stiffness[0] + stiffness[1]))[None]


@dataclasses.dataclass(frozen=True)
class BinaryLogistic(_Binary):
    """`log(1 + exp(wrong - right))`."""

    relaxation = 1.0

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        lead = _towards_wrong(scores, labels)[0]
        positive = lead > 0  # Not `maximum` and `abs`, whose derivatives at 0 would not add up.
        tail = vectorised.log(1 + jnp.exp(jnp.where(positive, -lead, lead)))
        return jnp.where(positive, lead, 0) + tail

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(_towards_wrong(scores, labels))

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -(dual * _log(dual) + (1 - dual) * _log(1 - dual))[0]

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # Relative entropy is at least four times the Euclidean distance, so the step is that long.
        logits = _log(dual) - _log(1 - dual) + 4 * size * _towards_wrong(scores, labels)
        return jax.nn.sigmoid(logits / (1 + 4 * size))


def _towards_wrong(values: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.where(base.per_score(labels, values) > 0, -values, values)


def _log(shares: jax.Array) -> jax.Array:
    return vectorised.log(jnp.maximum(shares, 1e-30))
