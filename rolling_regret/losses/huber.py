"""Huber's loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret import errors
from rolling_regret.losses import base

# Outliers have no curvature. This share of a parabola above them keeps Newton's steps finite.
_DAMPING = 1e-4


@dataclasses.dataclass(frozen=True)
class Huber(base.Conjugate):
    """`r^2 / 2` for a residual `r = y - s` up to `delta`, and `delta (|r| - delta / 2)` beyond.

    >>> float(rr.losses.Huber(1.0)(jnp.zeros(1), 3.0))
    2.5
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        errors.check_number("delta", self.delta, positive=True)
        object.__setattr__(self, "delta", float(self.delta))

    @property
    def slope_growth(self) -> tuple[float, float, float]:
        return self.delta, 0.0, 0.0

    def describe(self) -> str:
        return f"huber at {self.delta:g}"

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        error = scores - base.per_score(labels, scores)
        inner = self.feasible(error)
        return jnp.sum(inner * (error - inner / 2), axis=0)

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.feasible(scores - base.per_score(labels, scores))

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.sum(dual * (dual / 2 + base.per_score(labels, dual)), axis=0)

    def feasible(self, dual: jax.Array) -> jax.Array:
        return jnp.clip(dual, -self.delta, self.delta)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.feasible((dual + size * (scores - base.per_score(labels, scores))) / (1 + size))

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        excess = jnp.abs(scores - base.per_score(labels, scores)) / self.delta
        return base.diagonal(jnp.where(excess <= 1, 1, _DAMPING / jnp.maximum(excess, 1)))

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(self.dual_at(scores, labels)) + distance[None], axis=0)
