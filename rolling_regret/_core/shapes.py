"""Checks the shapes of a user's arrays, where broadcasting would otherwise hide a mistake.

chex defines absl flags when it is imported, so that import waits until the first check.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree


def check(name: str, array: PyTree, expected: tuple[int | None, ...]) -> None:
    """Requires one array of the expected shape, in which None is any size."""
    import chex

    wanted = str(expected).replace("None", "n")
    with _raise_as_input_error(f"{name} must have the shape {wanted}, not {_shapes_of(array)}."):
        chex.assert_shape(_abstract(array), expected)


def check_alike(name: str, tree: PyTree, like: PyTree) -> None:
    """Requires a pytree with the structure and the shapes of `like`."""
    import chex

    message = f"{name} must have the shapes {_shapes_of(like)}, not {_shapes_of(tree)}."
    with _raise_as_input_error(message):
        chex.assert_trees_all_equal_shapes(_abstract(tree), _abstract(like))


def check_samples(name: str, tree: PyTree) -> None:
    """Requires the same number of samples on the first axis of every leaf."""
    import chex

    leaves = jax.tree.leaves(_abstract(tree))
    message = f"{name} needs one label per row, but its shapes are {_shapes_of(tree)}."
    with _raise_as_input_error(message):
        chex.assert_scalar_positive(min((leaf.ndim for leaf in leaves), default=0))
        chex.assert_tree_shape_prefix(leaves, leaves[0].shape[:1])


@contextlib.contextmanager
def _raise_as_input_error(message: str) -> Iterator[None]:
    """Turns a failed chex assertion into an `InputError` with this message."""
    try:
        yield
    except (AssertionError, AttributeError, ValueError) as error:
        raise errors.InputError(message) from error


def _abstract(tree: PyTree) -> PyTree:
    """Replaces each leaf by a bare shape, so that chex also takes Python's numbers."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.float32), tree)


def _shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)
