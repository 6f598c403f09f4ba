"""A segment's feature rows on the device, dense or sparse, behind the same two products."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from rolling_regret import chunks, pytrees

# Rows that are this narrow, or this full, are quicker as a dense matrix and not much larger.
_WIDEST_ALWAYS_DENSE = 256
_DENSE_SHARE = 0.05

matmul = functools.partial(jnp.matmul, precision="highest")


@pytrees.traced("matrix")
@dataclasses.dataclass(frozen=True)
class DenseRows:
    """A matrix Z with a row per sample."""

    matrix: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def cut(self, offset: jax.Array, length: int, dtype: Any) -> "DenseRows":
        """`length` rows from `offset`."""
        return DenseRows(jax.lax.dynamic_slice_in_dim(self.matrix, offset, length).astype(dtype))

    def squared(self) -> "DenseRows":
        return DenseRows(jnp.square(self.matrix))

    def scores(self, weights: jax.Array) -> jax.Array:
        """`W Z^T`: `(k, features) -> (k, samples)`."""
        return jnp.einsum("kd,nd->kn", weights, self.matrix, precision="highest")

    def correlate(self, slopes: jax.Array) -> jax.Array:
        """`A Z`: `(k, samples) -> (k, features)`."""
        return matmul(slopes, self.matrix)


@pytrees.traced("rows", "columns", "values")
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """The same as its entries, in order of rows. Padding has the value zero."""

    rows: jax.Array
    columns: jax.Array
    values: jax.Array
    shape: tuple[int, int]
    most_per_window: tuple[int, int]  # A number of rows, and the most entries that so many hold.

    def cut(self, offset: jax.Array, length: int, dtype: Any) -> "SparseRows":
        window, most = self.most_per_window
        count = min(most * -(-length // window), len(self.values))
        begin = jnp.searchsorted(self.rows, offset)
        rows, columns, values = (
            jax.lax.dynamic_slice_in_dim(entries, begin, count)
            for entries in (self.rows - offset, self.columns, self.values)
        )
        values = jnp.where((rows >= 0) & (rows < length), values, 0).astype(dtype)
        shape = (length, self.shape[1])
        return SparseRows(jnp.clip(rows, 0, length - 1), columns, values, shape, (length, count))

    def squared(self) -> "SparseRows":
        return dataclasses.replace(self, values=jnp.square(self.values))

    def scores(self, weights: jax.Array) -> jax.Array:
        terms = weights.T[self.columns] * self.values[:, None]
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True).T

    def correlate(self, slopes: jax.Array) -> jax.Array:
        terms = slopes.T[self.rows] * self.values[:, None]
        return jax.ops.segment_sum(terms, self.columns, self.shape[1]).T


Design: TypeAlias = DenseRows | SparseRows


def on_device(features: chunks.Rows, length: int, window: int) -> Design:
    """The rows, padded to `length`. Sparse rows keep only the columns that they use."""
    if sparse.issparse(features):
        count, width = features.shape
        if width > _WIDEST_ALWAYS_DENSE and features.nnz < _DENSE_SHARE * count * width:
            return _sparse_on_device(features, length, window)
    return DenseRows(jnp.asarray(chunks.padded(chunks.dense(features), length)))


def _sparse_on_device(features: Any, length: int, window: int) -> SparseRows:
    features = chunks.without_empty_columns(features)
    size = chunks.next_power_of_two(features.nnz)
    rows = np.full(size, length - 1, np.int32)
    rows[: features.nnz] = np.repeat(np.arange(features.shape[0]), np.diff(features.indptr))
    most = np.max(features.indptr[window:] - features.indptr[:-window])
    return SparseRows(
        jnp.asarray(rows),
        jnp.asarray(chunks.padded(features.indices.astype(np.int32), size)),
        jnp.asarray(chunks.padded(features.data, size)),
        shape=(length, features.shape[1]),
        most_per_window=(window, chunks.next_power_of_two(most)),
    )
