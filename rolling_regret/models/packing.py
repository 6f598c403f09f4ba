"""Features of any shape travel through the command as one row of floats, and are then restored."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret._core.pytrees import PyTree

_LARGEST_WHOLE = 2**24  # Beyond it, float32 skips whole numbers.


@dataclasses.dataclass(frozen=True)
class Packing:
    """One sample's structure and shapes, and the type of each leaf that is not to stay a float."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    types: tuple[np.dtype | None, ...]

    @staticmethod
    def of(features: PyTree, *, keep_types: bool) -> "Packing":
        leaves, structure = jax.tree.flatten(features)
        types = (x.dtype if keep_types and x.dtype.kind in "biu" else None for x in leaves)
        return Packing(structure, tuple(x.shape[1:] for x in leaves), tuple(types))

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_plain(self) -> bool:
        """Whether the features are such rows already."""
        alone = jax.tree_util.treedef_is_leaf(self.structure)
        return alone and len(self.shapes[0]) == 1 and self.types == (None,)

    def suits(self, features: PyTree) -> bool:
        other = Packing.of(features, keep_types=False)
        return (other.structure, other.shapes) == (self.structure, self.shapes)

    def packed(self, features: PyTree) -> chunks.Rows:
        if sparse.issparse(features):
            return features.astype(np.result_type(features.dtype, np.float32), copy=False)
        leaves = [chunks.dense(x).reshape(x.shape[0], -1) for x in jax.tree.leaves(features)]
        for leaf, kind in zip(leaves, self.types, strict=True):
            if kind is not None and max(int(leaf.max()), -int(leaf.min())) > _LARGEST_WHOLE:
                raise errors.InputError(
                    f"Features of an integer type must be at most {_LARGEST_WHOLE:,} in size."
                )
        rows = np.hstack(leaves) if leaves[1:] else leaves[0]
        return rows.astype(np.result_type(rows, np.float32), copy=False)

    def unpacked(self, row: jax.Array) -> PyTree:
        parts = jnp.split(row, np.cumsum([math.prod(x) for x in self.shapes])[:-1].tolist())
        return self.structure.unflatten(
            part.reshape(shape).astype(jax.dtypes.canonicalize_dtype(kind or part.dtype))
            for part, shape, kind in zip(parts, self.shapes, self.types, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """A `Custom` model's loss, for packed rows."""

    loss: Callable[..., Any]
    packing: Packing

    def __call__(self, params: PyTree, row: jax.Array, label: jax.Array, key: jax.Array) -> Any:
        return self.loss(params, self.packing.unpacked(row), label, key)


def on_host(features: PyTree) -> PyTree:
    """A list is an array of rows, as for `run`."""

    def array(leaf: Any) -> chunks.Rows:
        leaf = sparse.csr_array(leaf) if sparse.issparse(leaf) else chunks.as_array(leaf)
        if leaf.dtype.kind not in "biuf":
            raise errors.InputError(f"features must be numbers, not {leaf.dtype}.")
        return leaf

    return jax.tree.map(array, features, is_leaf=lambda node: type(node) is list)


def check_count(features: PyTree, count: int) -> None:
    if {leaf.shape[:1] for leaf in jax.tree.leaves(features)} != {(count,)}:
        shapes = jax.tree.map(lambda leaf: leaf.shape, features)
        raise errors.InputError(
            f"A chunk needs one label per row, but has {count} labels and features of the shape "
            f"{shapes}. A stream gives chunks, with the samples on their first axis."
        )


def copied(chunk: chunks.Chunk) -> chunks.Chunk:
    """At addresses that spare JAX a second copy."""

    def copy(leaf: chunks.Rows) -> chunks.Rows:
        if sparse.issparse(leaf):
            return leaf.copy()
        (result := chunks.aligned_empty(leaf.shape, leaf.dtype))[...] = leaf
        return result

    return jax.tree.map(copy, chunk)


@dataclasses.dataclass(frozen=True)
class BatchUnpacking:
    """The same for a `Stateful` loss, which takes a batch of rows."""

    loss: Callable[..., Any]
    packing: Any

    def __call__(
        self, params: Any, state: Any, rows: jax.Array, labels: Any, key: jax.Array
    ) -> Any:
        return self.loss(params, state, jax.vmap(self.packing.unpacked)(rows), labels, key)
