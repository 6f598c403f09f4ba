"""A Kalman filter's covariance of a table of weights, in three forms of falling cost.

Each form takes one sample's evidence: features z, and the curvature C of its loss in the scores.
That adds `C (x) z z^T` to the inverse of the covariance.
"""

import abc

import jax
import jax.numpy as jnp

from rolling_regret._core import numerics

_MAX_FULL_WEIGHTS = 128
_MAX_SHARED_FEATURES = 256
# An update subtracts, and its rounding could leave a direction of negative variance. Adding this
# many units in the last place to the diagonal outweighs that.
_GUARD_ULPS = 16


class Form(abc.ABC):
    """How a covariance is stored and used, for weights of the shape `(rows, features)`."""

    @abc.abstractmethod
    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns unit variances, and no correlations."""

    @abc.abstractmethod
    def multiply(self, covariance: jax.Array, table: jax.Array) -> jax.Array:
        """Applies the covariance to an array of the weights' shape."""

    @abc.abstractmethod
    def diagonal_bound(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Returns variances that, without any correlations, are at least the covariance."""

    @abc.abstractmethod
    def observe(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the covariance after a sample, and a factor that keeps the step Newton's.

        `direction` is the unit vector along the loss's gradient in the scores.
        """

    @abc.abstractmethod
    def add_drift(
        self, covariance: jax.Array, drift: jax.Array, max_variances: jax.Array
    ) -> jax.Array:
        """Adds `drift` to each variance, up to its feature's maximum."""


class Shared(Form):
    """One matrix for all the rows. That is exact for one row, two classes, or least squares."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        _, num_features = shape
        return jnp.eye(num_features)

    def multiply(self, covariance: jax.Array, table: jax.Array) -> jax.Array:
        if len(table) < 3:
            return jnp.stack([numerics.product(covariance, row) for row in table])
        return numerics.product(table, covariance)

    def diagonal_bound(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(jnp.abs(covariance).sum(axis=0), shape)

    def observe(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        directional, typical = _summarise_curvature(curvature, direction)
        posterior, variance = _downdate(covariance, features, typical)
        return posterior, (1 + typical * variance) / (1 + directional * variance)

    def add_drift(
        self, covariance: jax.Array, drift: jax.Array, max_variances: jax.Array
    ) -> jax.Array:
        return _add_drift_to_matrix(covariance, drift, max_variances)


class Full(Form):
    """A matrix of every weight with every other."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        num_rows, num_features = shape
        return jnp.eye(num_rows * num_features)

    def multiply(self, covariance: jax.Array, table: jax.Array) -> jax.Array:
        return numerics.product(covariance, table.ravel()).reshape(table.shape)

    def diagonal_bound(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.abs(covariance).sum(axis=0).reshape(shape)

    def observe(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def observe_column(
            index: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            """Splits a term of rank one off the curvature, by one step of Cholesky's method."""
            covariance, remainder = carry
            pivot = remainder[index, index]
            is_significant = pivot > 1e-5 * curvature[index, index] + 1e-12
            column = jnp.where(is_significant, remainder[index] / numerics.above_zero(pivot), 0)
            covariance, _ = _downdate(covariance, jnp.outer(column, features).ravel(), pivot)
            return covariance, remainder - pivot * jnp.outer(column, column)

        posterior, _ = jax.lax.fori_loop(0, len(curvature), observe_column, (covariance, curvature))
        return posterior, jnp.ones((), covariance.dtype)

    def add_drift(
        self, covariance: jax.Array, drift: jax.Array, max_variances: jax.Array
    ) -> jax.Array:
        num_rows = len(covariance) // len(max_variances)
        return _add_drift_to_matrix(covariance, drift, jnp.tile(max_variances, num_rows))


class Diagonal(Form):
    """A variance for each feature, shared by all the rows."""

    def identity(self, shape: tuple[int, ...]) -> jax.Array:
        _, num_features = shape
        return jnp.ones(num_features)

    def multiply(self, covariance: jax.Array, table: jax.Array) -> jax.Array:
        return covariance[None] * table

    def diagonal_bound(self, covariance: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(covariance, shape)

    def observe(
        self, covariance: jax.Array, features: jax.Array, curvature: jax.Array, direction: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        directional, typical = _summarise_curvature(curvature, direction)
        # What each feature adds to the score's variance, and what all the others add.
        contributions = covariance * features * features
        others = jnp.maximum(contributions.sum() - contributions, 0)
        posterior = covariance * (1 + typical * others) / (1 + typical * (others + contributions))
        return posterior, 1 / (1 + directional * jnp.sum(posterior * features * features))

    def add_drift(
        self, covariance: jax.Array, drift: jax.Array, max_variances: jax.Array
    ) -> jax.Array:
        return jnp.minimum(covariance + drift, max_variances)


def choose_form(shape: tuple[int, ...]) -> Form:
    """Returns the best form that is affordable for weights of this shape."""
    num_rows, num_features = shape
    if num_rows > 2 and num_rows * num_features <= _MAX_FULL_WEIGHTS:
        return Full()
    if num_features <= _MAX_SHARED_FEATURES:
        return Shared()
    return Diagonal()


def _summarise_curvature(curvature: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the curvature along the direction, and the one number that stands for all rows."""
    directional = numerics.quadratic_form(curvature, direction)
    if len(curvature) < 3:
        return directional, directional
    # With many classes, a sample tells of only a few directions among them.
    return directional, jnp.trace(curvature) / len(curvature)


def _add_drift_to_matrix(
    covariance: jax.Array, drift: jax.Array, max_variances: jax.Array
) -> jax.Array:
    is_diagonal = jnp.eye(len(covariance), dtype=bool)
    variances = jnp.where(is_diagonal, covariance, 0).sum(axis=0)
    grown = variances * (1 + _GUARD_ULPS * jnp.finfo(variances.dtype).eps) + drift
    # Scaling a row and its column alike keeps the matrix positive.
    shrink = numerics.sqrt(jnp.minimum(max_variances / grown, 1))
    return jnp.where(is_diagonal, grown[None], covariance) * (shrink[:, None] * shrink[None])


def _downdate(
    covariance: jax.Array, vector: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds `weight * vector vector^T` to the inverse, by Sherman and Morrison's formula.

    Returns:
        The new covariance, and the old one's variance along the vector.
    """
    gain = numerics.product(covariance, vector)
    variance = jnp.maximum(jnp.sum(gain * vector), 0)
    gain *= numerics.sqrt(jnp.maximum(weight, 0) / (1 + jnp.abs(weight) * variance))
    return covariance - jnp.outer(gain, gain), variance
