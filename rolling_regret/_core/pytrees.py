"""Frozen dataclasses as pytrees, and what several parts do with pytrees.

`jax.tree_util.register_dataclass` will not do. In JAX 0.10 to 0.12 it makes the structures of two
classes equal if their fields are, so jit's cache now and then runs the code of a ball for a box.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

PyTree: TypeAlias = Any
Class = TypeVar("Class", bound=type)


def traced(*names: str) -> Callable[[Class], Class]:
    """Registers a dataclass, with these fields as its children and the others as static."""

    def register(cls: Any) -> Any:
        def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            static = tuple(item for item in vars(node).items() if item[0] not in names)
            return [getattr(node, x) for x in names], static

        def unflatten(static: tuple[Any, ...], children: Iterable[Any]) -> Any:
            node = object.__new__(cls)  # Unchecked, as JAX also passes placeholders for children.
            vars(node).update([*static, *zip(names, children, strict=True)])
            return node

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf's value is unknown, as under jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def length(samples: PyTree) -> int:
    """The number of samples in a pytree whose leaves have them on the first axis."""
    return jax.tree.leaves(samples)[0].shape[0]


def take(samples: PyTree, rows: Any) -> PyTree:
    """Those rows of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], samples)


def grouped(samples: PyTree, size: int) -> PyTree:
    """With the first axis cut into `(groups, size)`."""
    return jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), samples)


def ungrouped(groups: PyTree) -> PyTree:
    """The inverse of `grouped`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), groups)


def copy(tree: PyTree) -> PyTree:
    """A copy on the device. Weak types become strong, as a first step would make them."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), tree)


def size_in_bytes(tree: PyTree) -> int:
    """Of all the leaves, which need only a shape and a type."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_key(leaf: object) -> bool:
    """Whether it is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
