"""Shape checks at the public doors, where broadcasting would otherwise hide a mistake.

chex defines absl flags when it is imported, so that waits until the first check.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree


def check(name: str, array: PyTree, expected: tuple[int | None, ...]) -> None:
    """Requires one array of that shape, in which None is any size."""
    import chex

    wanted = str(expected).replace("None", "n")
    with _explained(f"{name} must have the shape {wanted}, not {_described(array)}."):
        chex.assert_shape(_outline(array), expected)


def check_alike(name: str, tree: PyTree, like: PyTree) -> None:
    """Requires the structure and the shapes of `like`."""
    import chex

    with _explained(f"{name} must have the shapes {_described(like)}, not {_described(tree)}."):
        chex.assert_trees_all_equal_shapes(_outline(tree), _outline(like))


def check_samples(name: str, tree: PyTree) -> None:
    """Requires the same number of samples on the first axis of every leaf."""
    import chex

    leaves = jax.tree.leaves(_outline(tree))
    with _explained(f"{name} needs one label per row, but its shapes are {_described(tree)}."):
        chex.assert_scalar_positive(min((leaf.ndim for leaf in leaves), default=0))
        chex.assert_tree_shape_prefix(leaves, leaves[0].shape[:1])


@contextlib.contextmanager
def _explained(message: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, AttributeError, ValueError) as error:
        raise errors.InputError(message) from error


def _outline(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.float32), tree)


def _described(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)
