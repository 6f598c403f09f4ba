"""Replaces arithmetic whose plain form is slow, can hang, or has a derivative of NaN at zero."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rolling_regret._core import placement
from rolling_regret._core.pytrees import PyTree

Result = TypeVar("Result")


@jax.custom_jvp
def sqrt(value: jax.Array) -> jax.Array:
    """Takes the square root, with a slope of 0 at 0."""
    return jnp.sqrt(value)


def _sqrt_jvp(tangent: jax.Array, root: jax.Array, value: jax.Array) -> jax.Array:
    del value
    return tangent * jnp.where(root > 0, 0.5 / above_zero(root), 0)


sqrt.defjvps(_sqrt_jvp)


def above_zero(value: jax.Array) -> jax.Array:
    """Makes a safe divisor: the value where it is positive, and 1 elsewhere."""
    return jnp.where(value > 0, value, 1)


def norm(tree: PyTree) -> jax.Array:
    """Computes the Euclidean norm over all leaves."""
    return sqrt(optax.tree.norm(tree, squared=True))


def scaled_norm(tree: PyTree) -> jax.Array:
    """Computes the Euclidean norm, also where its square would overflow or underflow."""
    largest = optax.tree.max(jax.tree.map(jnp.abs, tree))
    scale = jax.lax.stop_gradient(above_zero(largest))
    return scale * norm(jax.tree.map(lambda leaf: leaf / scale, tree))


def precision() -> str | None:
    """Returns the `precision` argument that gives products the full precision of their arrays.

    A CPU gives that anyway. Asked for it, jaxlib 0.12.2 adds one term at a time, ten times slower.
    """
    if placement.platform() == "cpu":
        return None
    return "highest"


def product(left: ArrayLike, right: ArrayLike) -> jax.Array:
    """Multiplies matrices at the full precision of their dtype, on any device."""
    return jnp.matmul(left, right, precision=precision())


def quadratic_form(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Computes `vector^T matrix vector` at full precision."""
    return product(product(vector, matrix), vector)


def lapack(function: Callable[..., Result]) -> Callable[..., Result]:
    """Makes a factorisation or a solve take one matrix at a time on a CPU, even under `vmap`.

    Given a batch, jaxlib 0.10 queues its parts in XLA's thread pool, and waits in a thread of that
    same pool. As many such calls at once as there are cores never return.
    """

    def call(*matrices: jax.Array) -> Result:
        if placement.platform() != "cpu":
            return function(*matrices)
        return jax.custom_batching.sequential_vmap(function)(*matrices)

    return call


@lapack
def cholesky(matrix: jax.Array) -> jax.Array:
    """Computes the lower Cholesky factor from a matrix's lower triangle."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


@lapack
def solve_cholesky(factor: jax.Array, right_side: jax.Array) -> jax.Array:
    """Solves a linear system, given its matrix's lower Cholesky factor."""
    return jax.scipy.linalg.cho_solve((factor, True), right_side)


@lapack
def invert(matrix: jax.Array) -> jax.Array:
    """Computes the inverse of a matrix."""
    return jnp.linalg.inv(matrix)


@lapack
def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes a symmetric matrix's eigenvalues, and its eigenvectors as columns."""
    return jnp.linalg.eigh(matrix)


@lapack
def orthonormal_factor(matrix: jax.Array) -> jax.Array:
    """Computes Q of the reduced QR factorisation."""
    return jnp.linalg.qr(matrix).Q


@lapack
def triangular_factor(matrix: jax.Array) -> jax.Array:
    """Computes R of the reduced QR factorisation."""
    return jnp.linalg.qr(matrix, mode="r")


@lapack
def svd(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes the reduced singular value decomposition."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left, values, right


@lapack
def singular_values(matrix: jax.Array) -> jax.Array:
    """Computes the singular values, largest first."""
    return jnp.linalg.svdvals(matrix)
