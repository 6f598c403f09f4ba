"""Registers frozen dataclasses as pytrees, and works on pytrees of samples.

`jax.tree_util.register_dataclass` will not do. In JAX 0.10 to 0.12 it makes the structures of two
classes equal if their fields are, so jit's cache now and then runs the code of a ball for a box.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any
Class = TypeVar("Class", bound=type)
_StaticFields: TypeAlias = tuple[tuple[str, object], ...]


def register_traced(*names: str) -> Callable[[Class], Class]:
    """Registers a dataclass as a pytree, with these fields as children and the others static."""

    def register(cls: Class) -> Class:
        def flatten(node: object) -> tuple[list[PyTree], _StaticFields]:
            children = [getattr(node, name) for name in names]
            static = tuple((name, value) for name, value in vars(node).items() if name not in names)
            return children, static

        def unflatten(static: _StaticFields, children: Iterable[PyTree]) -> object:
            # No `__init__`, whose checks would refuse the placeholders that JAX also passes.
            node: object = object.__new__(cls)
            vars(node).update(static)
            vars(node).update(zip(names, children, strict=True))
            return node

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


def is_traced(tree: PyTree) -> bool:
    """Tells whether any leaf's value is unknown, as under jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_leaf(node: object) -> bool:
    """Tells whether JAX takes an object for a leaf, and not for a container or None."""
    return jax.tree_util.all_leaves([node])


def is_key(leaf: object) -> bool:
    """Tells whether a leaf is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def length(samples: PyTree) -> int:
    """Counts the samples in a pytree whose leaves have them on the first axis."""
    return jax.tree.leaves(samples)[0].shape[0]


def take(samples: PyTree, rows: object) -> PyTree:
    """Indexes the first axis of every leaf, with an index, a slice, a mask or an index array."""
    return jax.tree.map(lambda leaf: leaf[rows], samples)


def split_into_groups(samples: PyTree, size: int) -> PyTree:
    """Splits the first axis of every leaf into `(groups, size)`."""
    return jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), samples)


def merge_groups(groups: PyTree) -> PyTree:
    """Merges the first two axes of every leaf."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), groups)


def copy(tree: PyTree) -> PyTree:
    """Copies a pytree onto the device. Weak types become strong, as a step would make them."""
    return _copy_leaves(tree)


@jax.jit  # One program for the whole tree, and not one for each shape of leaf.
def _copy_leaves(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), tree)


def size_in_bytes(tree: PyTree) -> int:
    """Adds up the bytes of all leaves, which need only a shape and a dtype."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
