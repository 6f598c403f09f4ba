"""Defines the losses of numbers: for a mean, a quantile or a count, experts and portfolios.

In the formulas, s is a score and y is its label.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import errors
from rolling_regret.losses import base

# Outliers have no curvature. This fraction of a parabola above them keeps Newton's steps finite.
_DAMPING = 1e-4


@dataclasses.dataclass(frozen=True)
class Squared(base.Conjugate):
    """The squared loss, `(s - y)^2 / 2`, summed over the outputs."""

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

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return jnp.ones_like(scores), jnp.ones_like(scores)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(self.dual_at(scores, labels)) + distance[None], axis=0)


@dataclasses.dataclass(frozen=True)
class Huber(base.Conjugate):
    """Huber's loss, which is squared for small residuals and linear for outliers.

    For a residual `r = y - s` it is `r^2 / 2` up to `delta`, and `delta (|r| - delta / 2)` beyond.

    Args:
        delta: The size of residual at which the loss turns linear.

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
        clipped = self.feasible(error)
        return jnp.sum(clipped * (error - clipped / 2), axis=0)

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

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        room = self.delta - jnp.abs(scores - base.per_score(label, scores))
        # The fraction of the move that is surely on the parabola, and the fraction that may be.
        return jnp.clip(room / distance, 0, 1), jnp.clip(1 + room / distance, 0, 1)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(self.dual_at(scores, labels)) + distance[None], axis=0)


@dataclasses.dataclass(frozen=True)
class Pinball(base.PiecewiseLinear):
    """The pinball loss, whose best prediction is a quantile of the labels.

    For a residual `r = y - s` it is `max(q r, (q - 1) r)`.

    Args:
        quantile: q, between 0 and 1.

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

    def dual_of(self, mixture: jax.Array) -> jax.Array:
        return (1 - self.quantile) * mixture[1] - self.quantile * mixture[0]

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


@dataclasses.dataclass(frozen=True)
class Poisson(base.Loss):
    """The Poisson loss, for counts and other labels from 0. It predicts `exp(s)`.

    It is half the deviance, `exp(s) - y s + y log y - y`.

    >>> float(rr.losses.Poisson()(jnp.zeros(1), 1.0))
    0.0
    """

    nonnegative = True
    classifies = False
    known_convex = True

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        counts = base.per_score(label, scores).astype(scores.dtype)
        return jnp.sum(jnp.exp(scores) - counts * (scores + 1) - jax.scipy.special.entr(counts))

    def predict(self, scores: jax.Array) -> jax.Array:
        return jnp.exp(scores)

    def check_labels(self, labels: np.ndarray) -> None:
        if (labels < 0).any():
            row = int(np.argwhere(labels < 0)[0, 0])
            raise errors.InputError(
                f"Poisson labels cannot be negative, but row {row} of the chunk has {labels[row]}."
            )

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        lower, upper = base.exponential_range(distance)
        return jnp.exp(scores) * lower, jnp.exp(scores) * upper

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum(jnp.exp(dual) + base.per_score(labels, dual), axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        logarithms = 1 + jnp.abs(scores) + jnp.log1p(base.per_score(labels, scores))
        return logarithms.max(axis=0) * (1 + self.slope_size(scores, labels))


@dataclasses.dataclass(frozen=True)
class Product(base.Loss):
    """The linear loss `y * s`, for the theorems' worst cases and for prediction with experts.

    It can be negative.
    """

    name = "linear"
    classifies = False
    predicts = False
    known_convex = True
    closed_form = base.ClosedForm.LINEAR
    slope_growth = (0.0, 0.0, 1.0)

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return jnp.sum(scores * base.per_score(label, scores))


@dataclasses.dataclass(frozen=True)
class LogWealth(base.Loss):
    """A portfolio's loss `-log(s)`, for features that are price ratios and weights on a `Simplex`.

    It can be negative, is infinite unless `s > 0`, and ignores the label. Weights start equal.

    >>> round(float(rr.losses.LogWealth()(jnp.array([2.0]), 0.0)), 4)
    -0.6931
    """

    name = "log_wealth"
    classifies = False
    predicts = False
    known_convex = True
    initial_total = 1.0

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(scores > 0, -jnp.log(scores), jnp.inf))

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        lower = 1 / (scores * (scores + distance))
        upper = 1 / (scores * jnp.maximum(scores - distance, 0))
        return lower, upper
