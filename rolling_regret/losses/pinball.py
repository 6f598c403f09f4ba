"""The pinball loss, for quantiles."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret import errors
from rolling_regret.losses import base


@dataclasses.dataclass(frozen=True)
class Pinball(base.PiecewiseLinear):
    """`max(q r, (q - 1) r)` of the residual `r = y - s`. It is least at the quantile q.

    >>> round(float(rr.losses.Pinball(0.9)(jnp.zeros(1), 2.0)), 6)
    1.8
    """

    quantile: float = 0.5
    slope_growth = (1.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        errors.check_number("quantile", self.quantile, positive=True, below=1)
        object.__setattr__(self, "quantile", float(self.quantile))

    def describe(self) -> str:
        return f"pinball at {self.quantile:g}"

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        residual = base.per_score(labels, scores) - scores
        return jnp.stack([self.quantile * residual, (self.quantile - 1) * residual])

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        error = scores - base.per_score(labels, scores)
        return jnp.sum(self.dual_at(scores, labels) * error, axis=0)

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        error = scores - base.per_score(labels, scores)
        return self.feasible(jnp.sign(error))

    def dual_of(self, shares: jax.Array) -> jax.Array:
        return (1 - self.quantile) * shares[1] - self.quantile * shares[0]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.sum(dual * base.per_score(labels, dual), axis=0)

    def feasible(self, dual: jax.Array) -> jax.Array:
        return jnp.clip(dual, -self.quantile, 1 - self.quantile)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.feasible(dual + size * (scores - base.per_score(labels, scores)))

    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        return base.diagonal(stiffness[0] * stiffness[1] / stiffness.sum(axis=0))

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.full_like(scores[0], len(scores))
