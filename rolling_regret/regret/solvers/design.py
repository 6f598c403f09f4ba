"""A segment's feature rows on the device, dense or sparse, behind the same two products."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, hardware, numerics, pytrees

# Rows that are this narrow, or this full, are quicker as a dense matrix and not much larger.
_WIDEST_ALWAYS_DENSE = 256
_DENSE_SHARE = 0.05
_WIDEST_BY_COLUMN = 12
_MOST_OUTER_NUMBERS, _BLOCK_NUMBERS = 2**23, 2**16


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
        return jnp.einsum("kd,nd->kn", weights, self.matrix, precision=numerics.precision())

    def correlate(self, slopes: jax.Array) -> jax.Array:
        """`A Z`: `(k, samples) -> (k, features)`."""
        return numerics.product(slopes, self.matrix)

    def correlate_exactly(self, slopes: jax.Array) -> jax.Array:
        """`correlate`, rounded as one product is, however many samples there are.

        Each term is split into a multiple of a common unit, whose sums are exact, and a tiny rest.
        """
        terms = slopes[:, None] * self.matrix.T[None]
        _, exponent = jnp.frexp(jnp.abs(terms).sum(axis=-1, keepdims=True))
        unit = jnp.ldexp(1.0, jnp.maximum(exponent - 50, -1000))
        coarse = jnp.round(terms / unit) * unit
        return coarse.sum(axis=-1) + (terms - coarse).sum(axis=-1)

    def hessian(self, curvature: jax.Array) -> jax.Array:
        """`sum_t C_t (x) z_t z_t^T`: `(k, k, samples) -> (k * features, k * features)`."""
        rows, (count, width) = len(curvature), self.shape
        pairs, pair_of = _triangle(rows)
        if 8 * len(pairs[0]) >= width and count * width**2 <= _MOST_OUTER_NUMBERS:
            return squares(self.matrix).hessian(curvature)  # A loop computes the squares only once.
        grams = jax.lax.map(
            lambda c: numerics.product(self.matrix.T * c[None], self.matrix),
            curvature[pairs],
            batch_size=4,
        )
        return grams[pair_of].swapaxes(1, 2).reshape(rows * width, -1)


class Squares(NamedTuple):
    """The distinct entries of each row's `z z^T`, as a column: any sum of those is one product."""

    entries: jax.Array

    def cut(self, offset: jax.Array, length: int) -> "Squares":
        return Squares(jax.lax.dynamic_slice_in_dim(self.entries, offset, length, axis=1))

    def hessian(self, curvature: jax.Array) -> jax.Array:
        """As `DenseRows.hessian`."""
        (pairs, pair_of), width = _triangle(len(curvature)), math.isqrt(2 * len(self.entries))
        grams = jnp.einsum(
            "pn,en->pe", curvature[pairs], self.entries, precision=numerics.precision()
        )
        grams = grams[:, _triangle(width)[1]][pair_of]
        return grams.swapaxes(1, 2).reshape(len(curvature) * width, -1)

    def forms(self, symmetric: jax.Array) -> jax.Array:
        """`z^T A z` for each row."""
        (left, right), _ = _triangle(len(symmetric))
        return numerics.product(
            jnp.where(left == right, 1, 2) * symmetric[left, right], self.entries
        )


def squares(matrix: jax.Array) -> Squares:
    """The squares of a matrix's rows."""
    (left, right), _ = _triangle(matrix.shape[1])
    return Squares(matrix.T[left] * matrix.T[right])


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


@pytrees.traced("matrix", "columns")
@dataclasses.dataclass(frozen=True)
class ThinRows(DenseRows):
    """Also column by column, since a library's call costs more than so thin a product."""

    columns: tuple[jax.Array, ...]

    def scores(self, weights: jax.Array) -> jax.Array:
        first, *rest = (weights[:, j, None] * column[None] for j, column in enumerate(self.columns))
        return sum(rest, first)

    def correlate(self, slopes: jax.Array) -> jax.Array:
        return jnp.stack([numerics.product(slopes, column) for column in self.columns], axis=1)


def thinned(rows: DenseRows) -> DenseRows:
    """The rows in the form that is quickest for many small products."""
    if rows.shape[1] > _WIDEST_BY_COLUMN or not hardware.current().sequential:
        return rows
    return ThinRows(rows.matrix, jax.lax.optimization_barrier(tuple(rows.matrix.T)))


@pytrees.traced("matrix", "offset")
@dataclasses.dataclass(frozen=True)
class LazyRows:
    """`length` dense rows from `offset`, widened to float64 a block at a time, within the cache."""

    matrix: jax.Array
    offset: jax.Array
    length: int

    def scores(self, weights: jax.Array) -> jax.Array:
        firsts, size = self._blocks()
        parts = jax.lax.map(lambda first: self._block(first, size).scores(weights).T, firsts)
        last = self.length - (len(firsts) - 1) * size
        return jnp.concatenate([parts[:-1].reshape(-1, len(weights)), parts[-1, -last:]]).T

    def correlate(self, slopes: jax.Array) -> jax.Array:
        firsts, size = self._blocks()

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            first = firsts[index]
            own = jax.lax.dynamic_slice_in_dim(slopes, first, size, axis=1)
            is_new = first + jnp.arange(size)[None] >= index * size
            return total + self._block(first, size).correlate(jnp.where(is_new, own, 0))

        return jax.lax.fori_loop(
            0, len(firsts), add, jnp.zeros((len(slopes), self.matrix.shape[1]))
        )

    def _blocks(self) -> tuple[jax.Array, int]:
        """Their first rows, and their size. The last overlaps the one before."""
        size = min(max(_BLOCK_NUMBERS // self.matrix.shape[1], 1), self.length)
        return jnp.minimum(jnp.arange(0, self.length, size), self.length - size), size

    def _block(self, first: jax.Array, size: int) -> DenseRows:
        return DenseRows(self.matrix).cut(self.offset + first, size, jnp.float64)


Design: TypeAlias = Any  # DenseRows, SparseRows or LazyRows.


def padded(values: Any, length: int) -> Any:
    """`chunks.padded`, also for values that are traced."""
    if not pytrees.is_traced(values):
        return chunks.padded(values, length)
    return jnp.pad(values, [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1))


def on_device(features: chunks.Rows, length: int, longest: int) -> Design:
    """The rows, padded to `length`, for windows of up to `longest` of them."""
    if not sparse.issparse(features):
        return DenseRows(jnp.asarray(padded(features, length)))
    size, window = chunks.next_power_of_two(features.nnz), min(longest, features.shape[0])
    rows = np.full(size, length - 1, np.int32)
    rows[: features.nnz] = np.repeat(np.arange(features.shape[0]), np.diff(features.indptr))
    most = np.max(features.indptr[window:] - features.indptr[:-window])
    return SparseRows(
        jnp.asarray(rows),
        jnp.asarray(chunks.padded(features.indices.astype(np.int32), size)),
        jnp.asarray(chunks.padded(features.data, size)),
        shape=(length, features.shape[1]),
        most_per_window=(longest, chunks.next_power_of_two(most)),
    )


def stays_sparse(features: chunks.Rows) -> bool:
    """Whether the rows are too wide and too empty to be made dense."""
    count, width = features.shape
    empty = sparse.issparse(features) and features.nnz < _DENSE_SHARE * count * width
    return empty and width > _WIDEST_ALWAYS_DENSE


def _triangle(size: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The indices of a symmetric matrix's distinct entries, and each entry's place among them."""
    upper, places = np.triu_indices(size), np.zeros((size, size), np.int32)
    places[upper] = places[upper[::-1]] = np.arange(len(upper[0]))
    return upper, places
