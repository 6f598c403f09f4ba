"""A segment's feature rows on the device, dense or sparse, behind the same two products."""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from scipy import sparse

from rolling_regret._core import chunks, hardware, numerics, pytrees
from rolling_regret.regret.solvers import arrays
from rolling_regret.regret.solvers.arrays import Index

# Rows that are this narrow, or this full, are quicker as a dense matrix and not much larger.
_MAX_WIDTH_ALWAYS_DENSE = 256
_DENSE_SHARE = 0.05
_MAX_WIDTH_BY_COLUMN = 12  # For `ThinRows`.
_MAX_OUTER_NUMBERS = 2**23  # The entries of all `z z^T` that may be held at once.
_BLOCK_NUMBERS = 2**16  # A block of `LazyRows`, which stays in the cache.


@pytrees.register_traced("matrix")
@dataclasses.dataclass(frozen=True)
class DenseRows:
    """A matrix Z with a row per sample."""

    matrix: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of samples, and of features."""
        return self.matrix.shape

    def cut(self, offset: Index | np.ndarray, length: int, dtype: DTypeLike) -> "DenseRows":
        """Takes `length` rows from `offset`."""
        return DenseRows(jax.lax.dynamic_slice_in_dim(self.matrix, offset, length).astype(dtype))

    def square(self) -> "DenseRows":
        """Squares each entry."""
        return DenseRows(jnp.square(self.matrix))

    def scores(self, weights: jax.Array) -> jax.Array:
        """Computes `W Z^T`: `(k, features) -> (k, samples)`."""
        return jnp.einsum("kd,nd->kn", weights, self.matrix, precision=numerics.precision())

    def correlate(self, slopes: jax.Array) -> jax.Array:
        """Computes `A Z`: `(k, samples) -> (k, features)`."""
        return numerics.product(slopes, self.matrix)

    def correlate_exactly(self, slopes: jax.Array) -> jax.Array:
        """Computes `correlate`, rounded as one product is, however many samples there are.

        Each term is split into a multiple of a common unit, whose sums are exact, and a tiny rest.
        """
        terms = slopes[:, None] * self.matrix.T[None]
        _, exponent = jnp.frexp(jnp.abs(terms).sum(axis=-1, keepdims=True))
        unit = jnp.ldexp(1.0, jnp.maximum(exponent - 50, -1000))
        coarse = jnp.round(terms / unit) * unit
        return coarse.sum(axis=-1) + (terms - coarse).sum(axis=-1)

    def hessian(self, curvature: jax.Array) -> jax.Array:
        """Computes `sum_t C_t (x) z_t z_t^T`: `(k, k, samples) -> (k * features, k * features)`."""
        rows = len(curvature)
        count, width = self.shape
        pairs = _triangle(rows)
        if 8 * len(pairs.rows) >= width and count * width**2 <= _MAX_OUTER_NUMBERS:
            return squares(self.matrix).hessian(curvature)  # A loop computes the squares only once.
        grams = jax.lax.map(
            lambda c: numerics.product(self.matrix.T * c[None], self.matrix),
            curvature[pairs.rows, pairs.columns],
            batch_size=4,
        )
        return grams[pairs.index_of].swapaxes(1, 2).reshape(rows * width, -1)


class Squares(NamedTuple):
    """The distinct entries of each row's `z z^T`, as a column: any sum of those is one product."""

    entries: jax.Array

    def cut(self, offset: jax.Array, length: int) -> "Squares":
        """Takes those of `length` rows from `offset`."""
        return Squares(jax.lax.dynamic_slice_in_dim(self.entries, offset, length, axis=1))

    def hessian(self, curvature: jax.Array) -> jax.Array:
        """Computes the same as `DenseRows.hessian`."""
        pairs = _triangle(len(curvature))
        width = math.isqrt(2 * len(self.entries))
        distinct = curvature[pairs.rows, pairs.columns]
        grams = jnp.einsum("pn,en->pe", distinct, self.entries, precision=numerics.precision())
        grams = grams[:, _triangle(width).index_of][pairs.index_of]
        return grams.swapaxes(1, 2).reshape(len(curvature) * width, -1)

    def quadratic_forms(self, symmetric: jax.Array) -> jax.Array:
        """Computes `z^T A z` for each row."""
        pairs = _triangle(len(symmetric))
        multiplicity = jnp.where(pairs.rows == pairs.columns, 1, 2)
        return numerics.product(multiplicity * symmetric[pairs.rows, pairs.columns], self.entries)


def squares(matrix: jax.Array) -> Squares:
    """Computes `z z^T` for each of a matrix's rows."""
    pairs = _triangle(matrix.shape[1])
    return Squares(matrix.T[pairs.rows] * matrix.T[pairs.columns])


@pytrees.register_traced("rows", "columns", "values")
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """The matrix Z as its entries, in order of rows. Padding has the value zero."""

    rows: jax.Array
    columns: jax.Array
    values: jax.Array
    shape: tuple[int, int]
    max_per_window: tuple[int, int]  # A number of rows, and the most entries that so many hold.

    def cut(self, offset: Index | np.ndarray, length: int, dtype: DTypeLike) -> "SparseRows":
        """Takes `length` rows from `offset`."""
        window, max_entries = self.max_per_window
        count = min(max_entries * math.ceil(length / window), len(self.values))
        begin = jnp.searchsorted(self.rows, offset)
        rows = jax.lax.dynamic_slice_in_dim(self.rows - offset, begin, count)
        columns = jax.lax.dynamic_slice_in_dim(self.columns, begin, count)
        values = jax.lax.dynamic_slice_in_dim(self.values, begin, count)
        values = jnp.where((rows >= 0) & (rows < length), values, 0).astype(dtype)
        shape = (length, self.shape[1])
        return SparseRows(jnp.clip(rows, 0, length - 1), columns, values, shape, (length, count))

    def square(self) -> "SparseRows":
        """Squares each entry."""
        return dataclasses.replace(self, values=jnp.square(self.values))

    def scores(self, weights: jax.Array) -> jax.Array:
        """Computes `W Z^T`."""
        terms = weights.T[self.columns] * self.values[:, None]
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True).T

    def correlate(self, slopes: jax.Array) -> jax.Array:
        """Computes `A Z`."""
        terms = slopes.T[self.rows] * self.values[:, None]
        return jax.ops.segment_sum(terms, self.columns, self.shape[1]).T


@pytrees.register_traced("matrix", "columns")
@dataclasses.dataclass(frozen=True)
class ThinRows(DenseRows):
    """Dense rows that are also held by column, as a library's call costs more than the product."""

    columns: tuple[jax.Array, ...]

    def scores(self, weights: jax.Array) -> jax.Array:
        first, *rest = (weights[:, j, None] * column[None] for j, column in enumerate(self.columns))
        return sum(rest, first)

    def correlate(self, slopes: jax.Array) -> jax.Array:
        return jnp.stack([numerics.product(slopes, column) for column in self.columns], axis=1)


def for_small_products(rows: DenseRows) -> DenseRows:
    """Returns the rows in the form that is quickest for many small products."""
    if rows.shape[1] > _MAX_WIDTH_BY_COLUMN or not hardware.current().sequential:
        return rows
    return ThinRows(rows.matrix, jax.lax.optimization_barrier(tuple(rows.matrix.T)))


@pytrees.register_traced("matrix", "offset")
@dataclasses.dataclass(frozen=True)
class LazyRows:
    """`length` dense rows from `offset`, widened to float64 a block at a time, within the cache."""

    matrix: jax.Array
    offset: Index | np.ndarray
    length: int

    def scores(self, weights: jax.Array) -> jax.Array:
        """Computes `W Z^T`."""
        firsts, size = self._blocks()
        parts = jax.lax.map(lambda first: self._block(first, size).scores(weights).T, firsts)
        last = self.length - (len(firsts) - 1) * size
        return jnp.concatenate([parts[:-1].reshape(-1, len(weights)), parts[-1, -last:]]).T

    def correlate(self, slopes: jax.Array) -> jax.Array:
        """Computes `A Z`."""
        firsts, size = self._blocks()

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            """Adds one block's product, without the rows of the block before."""
            first = firsts[index]
            of_block = jax.lax.dynamic_slice_in_dim(slopes, first, size, axis=1)
            is_new = first + jnp.arange(size)[None] >= index * size
            return total + self._block(first, size).correlate(jnp.where(is_new, of_block, 0))

        zeros = jnp.zeros((len(slopes), self.matrix.shape[1]))
        return jax.lax.fori_loop(0, len(firsts), add, zeros)

    def _blocks(self) -> tuple[jax.Array, int]:
        """Returns the blocks' first rows, and their size. The last overlaps the one before."""
        size = min(max(_BLOCK_NUMBERS // self.matrix.shape[1], 1), self.length)
        return jnp.minimum(jnp.arange(0, self.length, size), self.length - size), size

    def _block(self, first: jax.Array, size: int) -> DenseRows:
        return DenseRows(self.matrix).cut(self.offset + first, size, jnp.float64)


Design: TypeAlias = DenseRows | SparseRows | LazyRows


def as_dense(rows: Design) -> DenseRows:
    """Returns the rows, for a solver that is only ever given dense ones."""
    assert isinstance(rows, DenseRows)
    return rows


def to_device(features: chunks.Rows, length: int, longest: int) -> DenseRows | SparseRows:
    """Puts the rows on the device, padded to `length`, for windows of up to `longest` of them."""
    if not sparse.issparse(features):
        return DenseRows(jnp.asarray(arrays.pad(features, length)))
    size = chunks.next_power_of_two(features.nnz)
    window = min(longest, features.shape[0])
    rows = np.full(size, length - 1, np.int32)
    rows[: features.nnz] = np.repeat(np.arange(features.shape[0]), np.diff(features.indptr))
    max_entries = np.max(features.indptr[window:] - features.indptr[:-window])
    return SparseRows(
        jnp.asarray(rows),
        jnp.asarray(chunks.pad_rows(features.indices.astype(np.int32), size)),
        jnp.asarray(chunks.pad_rows(features.data, size)),
        shape=(length, features.shape[1]),
        max_per_window=(longest, chunks.next_power_of_two(max_entries)),
    )


def stays_sparse(features: chunks.Rows) -> bool:
    """Says whether the rows are too wide and too empty to be made dense."""
    count, width = features.shape
    empty = sparse.issparse(features) and features.nnz < _DENSE_SHARE * count * width
    return empty and width > _MAX_WIDTH_ALWAYS_DENSE


class _Triangle(NamedTuple):
    """Where a symmetric matrix's distinct entries are, and each entry's index among them."""

    rows: np.ndarray
    columns: np.ndarray
    index_of: np.ndarray


def _triangle(size: int) -> _Triangle:
    rows, columns = np.triu_indices(size)
    index_of = np.zeros((size, size), np.int32)
    index_of[rows, columns] = np.arange(len(rows))
    index_of[columns, rows] = np.arange(len(rows))
    return _Triangle(rows, columns, index_of)
