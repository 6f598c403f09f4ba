"""Packs features of any structure into one row of floats, and restores them for a user's model.

The command scales, stores and batches plain rows, so this is how pytrees travel through it.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret._core.pytrees import PyTree

_MAX_EXACT_INTEGER = 2**24  # Beyond it, float32 skips whole numbers.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The layout of one sample's features in a row.

    Attributes:
        structure: The features' pytree structure.
        shapes: The shape of each leaf, for one sample.
        types: The dtype that each leaf is restored to, or None if it stays a float.
    """

    structure: PyTree
    shapes: tuple[tuple[int, ...], ...]
    types: tuple[np.dtype | None, ...]

    @staticmethod
    def of(features: PyTree, *, keep_types: bool) -> "Packing":
        """Finds the layout of a chunk's features.

        Args:
            features: Host arrays, with the samples on their first axis.
            keep_types: Whether integers and flags are restored as such.
        """
        leaves, structure = jax.tree.flatten(features)
        shapes = tuple(leaf.shape[1:] for leaf in leaves)
        types: list[np.dtype | None] = []
        for leaf in leaves:
            is_kept = keep_types and leaf.dtype.kind in "biu"
            types.append(leaf.dtype if is_kept else None)
        return Packing(structure, shapes, tuple(types))

    @property
    def width(self) -> int:
        """The length of a packed row."""
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def is_plain(self) -> bool:
        """Whether the features are rows of floats already."""
        is_one_array = jax.tree_util.treedef_is_leaf(self.structure)
        return is_one_array and len(self.shapes[0]) == 1 and self.types == (None,)

    def suits(self, features: PyTree) -> bool:
        """Tells whether a chunk's features have this structure and these shapes."""
        other = Packing.of(features, keep_types=False)
        return other.structure == self.structure and other.shapes == self.shapes

    def pack(self, features: PyTree) -> chunks.Rows:
        """Packs a chunk's features into rows of floats."""
        if sparse.issparse(features):
            return features.astype(np.result_type(features.dtype, np.float32), copy=False)
        leaves = [chunks.dense(x).reshape(x.shape[0], -1) for x in jax.tree.leaves(features)]
        for leaf, dtype in zip(leaves, self.types, strict=True):
            if dtype is not None:
                _check_exact_in_float32(leaf)
        rows = leaves[0] if len(leaves) == 1 else np.hstack(leaves)
        return rows.astype(np.result_type(rows, np.float32), copy=False)

    def unpack(self, row: jax.Array) -> PyTree:
        """Restores one sample's features from its row."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        pieces = jnp.split(row, ends[:-1].tolist())
        leaves = [
            piece.reshape(shape).astype(jax.dtypes.canonicalize_dtype(dtype or piece.dtype))
            for piece, shape, dtype in zip(pieces, self.shapes, self.types, strict=True)
        ]
        return self.structure.unflatten(leaves)


def _check_exact_in_float32(integers: np.ndarray) -> None:
    if max(int(integers.max()), -int(integers.min())) > _MAX_EXACT_INTEGER:
        raise errors.InputError(
            f"Features of an integer type must be at most {_MAX_EXACT_INTEGER:,} in size."
        )


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """Adapts a `Custom` model's loss to take a packed row."""

    loss: Callable[..., PyTree]
    packing: Packing

    def __call__(self, params: PyTree, row: jax.Array, label: jax.Array, key: jax.Array) -> PyTree:
        return self.loss(params, self.packing.unpack(row), label, key)


@dataclasses.dataclass(frozen=True)
class BatchUnpacking:
    """Adapts a `Stateful` model's loss to take a batch of packed rows."""

    loss: Callable[..., PyTree]
    packing: Packing

    def __call__(
        self, params: PyTree, state: PyTree, rows: jax.Array, labels: jax.Array, key: jax.Array
    ) -> PyTree:
        return self.loss(params, state, jax.vmap(self.packing.unpack)(rows), labels, key)


def on_host(features: PyTree) -> PyTree:
    """Converts each leaf to a host array of numbers. A list is one array, as for `run`."""

    def convert(leaf: object) -> chunks.Rows:
        rows = sparse.csr_array(leaf) if sparse.issparse(leaf) else chunks.as_array(leaf)
        if rows.dtype.kind not in "biuf":
            raise errors.InputError(f"features must be numbers, not {rows.dtype}.")
        return rows

    return jax.tree.map(convert, features, is_leaf=lambda node: type(node) is list)


def check_count(features: PyTree, count: int) -> None:
    """Requires every leaf of the features to have `count` rows, one for each label."""
    if {leaf.shape[:1] for leaf in jax.tree.leaves(features)} != {(count,)}:
        shapes = jax.tree.map(lambda leaf: leaf.shape, features)
        raise errors.InputError(
            f"A chunk needs one label per row, but has {count} labels and features of the shape "
            f"{shapes}. A stream gives chunks, with the samples on their first axis."
        )


def copy_aligned(chunk: PyTree) -> PyTree:
    """Copies a chunk's arrays, to addresses that spare JAX a second copy."""

    def copy(leaf: chunks.Rows) -> chunks.Rows:
        if sparse.issparse(leaf):
            return leaf.copy()
        result = chunks.aligned_empty(leaf.shape, leaf.dtype)
        result[...] = leaf
        return result

    return jax.tree.map(copy, chunk)
