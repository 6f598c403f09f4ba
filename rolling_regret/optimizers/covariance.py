"""A Kalman filter's covariance of a table of weights, in three forms of falling cost.

Each form takes one sample's evidence: features z, and the curvature C of its loss in the scores.
That adds `C (x) z z^T` to the inverse of the covariance.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret._core import numerics

_MOST_FULL, _MOST_SHARED = 128, 256
# An update subtracts, and its rounding could leave a direction of negative variance. Adding this
# many units in the last place to the diagonal outweighs that.
_GUARD = 16


class Form(abc.ABC):
    """How a covariance is stored and used, for weights of the shape `(rows, features)`."""

    @abc.abstractmethod
    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        """Unit variances, and no correlations."""

    @abc.abstractmethod
    def times(self, covariance: jax.Array, gradient: jax.Array) -> jax.Array:
        """The covariance applied to an array of the weights' shape."""

    @abc.abstractmethod
    def spread(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Variances that, without any correlations, are at least the covariance."""

    @abc.abstractmethod
    def observed(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The covariance after a sample, and a factor for the step, which keeps it Newton's.

        `direction` is the unit vector along the loss's gradient in the scores.
        """

    @abc.abstractmethod
    def drifted(self, covariance: jax.Array, drift: jax.Array, most: jax.Array) -> jax.Array:
        """With more variance for each feature, up to its `most`."""


@dataclasses.dataclass(frozen=True)
class Shared(Form):
    """One matrix for all the rows. That is exact for one row, two classes, or least squares."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.eye(shape[1])

    def times(self, covariance: jax.Array, gradient: jax.Array) -> jax.Array:
        return (
            jnp.stack([numerics.product(covariance, row) for row in gradient])
            if len(gradient) < 3
            else gradient @ covariance
        )

    def spread(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(jnp.abs(covariance).sum(axis=0), shape)

    def observed(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        along, usual = _curvatures(curvature, direction)
        after, variance = _downdated(covariance, features, usual)
        return after, (1 + usual * variance) / (1 + along * variance)

    def drifted(self, covariance: jax.Array, drift: jax.Array, most: jax.Array) -> jax.Array:
        diagonal = jnp.eye(len(covariance), dtype=bool)
        variances = jnp.where(diagonal, covariance, 0).sum(axis=0)
        grown = variances * (1 + _GUARD * jnp.finfo(variances.dtype).eps) + drift
        # Scaling a row and its column alike keeps the matrix positive.
        shrink = numerics.sqrt(jnp.minimum(most / grown, 1))
        return jnp.where(diagonal, grown[None], covariance) * (shrink[:, None] * shrink[None])


@dataclasses.dataclass(frozen=True)
class Full(Shared):
    """Every weight with every other."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.eye(shape[0] * shape[1])

    def times(self, covariance: jax.Array, gradient: jax.Array) -> jax.Array:
        return numerics.product(covariance, gradient.ravel()).reshape(gradient.shape)

    def spread(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.abs(covariance).sum(axis=0).reshape(shape)

    def observed(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def by_column(row: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            """One step of Cholesky's method splits a term of rank one off the curvature."""
            covariance, rest = carry
            pivot = rest[row, row]
            counts = pivot > 1e-5 * curvature[row, row] + 1e-12
            column = jnp.where(counts, rest[row] / numerics.above_zero(pivot), 0)
            evidence = jnp.outer(column, features).ravel()
            return _downdated(covariance, evidence, pivot)[0], rest - pivot * jnp.outer(
                column, column
            )

        after, _ = jax.lax.fori_loop(0, len(curvature), by_column, (covariance, curvature))
        return after, jnp.ones((), covariance.dtype)

    def drifted(self, covariance: jax.Array, drift: jax.Array, most: jax.Array) -> jax.Array:
        return super().drifted(covariance, drift, jnp.tile(most, len(covariance) // len(most)))


@dataclasses.dataclass(frozen=True)
class Diagonal(Form):
    """A variance for each feature, shared by all the rows."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        return jnp.ones(shape[1])

    def times(self, covariance: jax.Array, gradient: jax.Array) -> jax.Array:
        return covariance[None] * gradient

    def spread(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(covariance, shape)

    def observed(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        along, usual = _curvatures(curvature, direction)
        parts = covariance * features * features
        rest = jnp.maximum(parts.sum() - parts, 0)
        after = covariance * (1 + usual * rest) / (1 + usual * (rest + parts))
        return after, 1 / (1 + along * jnp.sum(after * features * features))

    def drifted(self, covariance: jax.Array, drift: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.minimum(covariance + drift, most)


def form_for(shape: tuple[int, ...]) -> Form:
    """The best form that is affordable."""
    rows, features = shape
    if rows > 2 and rows * features <= _MOST_FULL:
        return Full()
    return Shared() if features <= _MOST_SHARED else Diagonal()


def _curvatures(curvature: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """That along the direction, and the one number that stands for all the rows'."""
    along = direction @ curvature @ direction
    # With many classes, a sample tells of only a few directions among them.
    return along, along if len(curvature) < 3 else jnp.trace(curvature) / len(curvature)


def _downdated(
    covariance: jax.Array, evidence: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sherman and Morrison's formula; and the variance along the evidence, from before."""
    gain = numerics.product(covariance, evidence)
    variance = jnp.maximum(jnp.sum(gain * evidence), 0)
    gain *= numerics.sqrt(jnp.maximum(weight, 0) / (1 + jnp.abs(weight) * variance))
    return covariance - jnp.outer(gain, gain), variance
