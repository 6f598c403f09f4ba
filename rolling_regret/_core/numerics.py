"""Arithmetic whose plain form is slow, can hang, or has a derivative of NaN at zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rolling_regret._core import placement
from rolling_regret._core.pytrees import PyTree


@jax.custom_jvp
def sqrt(value: jax.Array) -> jax.Array:
    """The square root, whose slope at 0 is taken to be 0."""
    return jnp.sqrt(value)


sqrt.defjvps(lambda change, root, _: change * jnp.where(root > 0, 0.5 / above_zero(root), 0))


def above_zero(value: jax.Array) -> jax.Array:
    """A divisor: the value where it is positive, and 1 elsewhere."""
    return jnp.where(value > 0, value, 1)


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm over all leaves."""
    return sqrt(optax.tree.norm(tree, squared=True))


def scaled_norm(tree: PyTree) -> jax.Array:
    """`norm`, also where its square would overflow or underflow."""
    unit = jax.lax.stop_gradient(above_zero(optax.tree.max(jax.tree.map(jnp.abs, tree))))
    return unit * norm(jax.tree.map(lambda leaf: leaf / unit, tree))


def precision() -> str | None:
    """What gives products the full precision of their arrays.

    A CPU gives that anyway. Asked for it, jaxlib 0.12.2 adds one term at a time, ten times slower.
    """
    return None if placement.platform() == "cpu" else "highest"


def lapack(function: Callable[..., Any]) -> Callable[..., Any]:
    """A factorisation or solve that takes one matrix at a time on a CPU, even under `vmap`.

    Given a batch, jaxlib 0.10 queues its parts in XLA's thread pool, and waits in a thread of that
    same pool. As many such calls at once as there are cores never return.
    """

    def call(*matrices: jax.Array) -> Any:
        if placement.platform() != "cpu":
            return function(*matrices)
        return jax.custom_batching.sequential_vmap(function)(*matrices)

    return call


@lapack
def cholesky(matrix: jax.Array) -> jax.Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def product(left: ArrayLike, right: ArrayLike) -> jax.Array:
    return jnp.matmul(left, right, precision=precision())
