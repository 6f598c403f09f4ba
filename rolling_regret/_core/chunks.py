"""Checks, cuts and joins chunks of samples on the host.

A chunk is `(features, labels)` or `(features, labels, weights)`, with one row per sample. It is
what the public functions take and what the scan reads. Its features may be dense or sparse.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from rolling_regret._core import errors

Rows: TypeAlias = Any  # A NumPy array or a SciPy CSR array. SciPy has no type hints.
Chunk: TypeAlias = tuple[Any, ...]  # `(features, labels)`, or `(features, labels, weights)`.
Data: TypeAlias = Chunk | Iterable[Chunk]

_ALIGNMENT = 64  # JAX on a CPU uses a buffer with this alignment in place, without a copy.


class Row(NamedTuple):
    """One sample's features.

    Attributes:
        columns: The column of each value if the row is sparse, and None if it is dense.
        values: The features, or only the nonzero ones.
    """

    columns: np.ndarray | None
    values: np.ndarray

    def dense(self, width: int) -> np.ndarray:
        """Returns the row as a dense vector of `width` features."""
        if self.columns is None:
            return self.values
        values = np.zeros(width)
        values[self.columns] = self.values
        return values


def stack_rows(rows: Sequence[Row], width: int) -> Rows:
    """Stacks one or more rows into a matrix, which is sparse if they all are."""
    sparse_columns = [row.columns for row in rows if row.columns is not None]
    if len(sparse_columns) < len(rows):
        return np.array([row.dense(width) for row in rows])
    columns = np.concatenate(sparse_columns)
    values = np.concatenate([row.values for row in rows])
    boundaries = np.cumsum([0, *(len(row.values) for row in rows)])
    return sparse.csr_array((values, columns, boundaries), (len(rows), width)).sorted_indices()


def row_of(rows: Rows, index: int) -> Row:
    """Returns one row of a dense or sparse matrix, without a copy."""
    if not sparse.issparse(rows):
        return Row(None, rows[index])
    entries = slice(rows.indptr[index], rows.indptr[index + 1])
    return Row(rows.indices[entries], rows.data[entries])


def iterate(data: Data) -> Iterator[Chunk]:
    """Iterates over the chunks of `data`, which is one chunk or an iterable of them."""
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not all(map(_is_chunk, data)):
        return iter([tuple(data)])
    if hasattr(data, "shape") or not isinstance(data, Iterable):
        raise errors.InputError("data must be (features, labels), or an iterable of such pairs.")
    return iter(data)


def _is_chunk(item: object) -> TypeGuard[Chunk]:
    return isinstance(item, tuple | list) and len(item) in (2, 3) and not np.isscalar(item[0])


class ChunkParts(NamedTuple):
    """A chunk's parts by name. Each is an array, or a pytree of arrays for a `Custom` model."""

    features: Rows
    labels: Rows
    weights: Rows  # None if the samples have no weights.


def parts(chunk: object) -> ChunkParts:
    """Splits a chunk into its features, labels and sample weights, and converts none of them."""
    if not _is_chunk(chunk):
        raise errors.InputError(
            "A chunk must be a pair of arrays, (features, labels), or (features, labels, weights)."
        )
    if len(chunk) == 2:
        features, labels = chunk
        return ChunkParts(features, labels, weights=None)
    return ChunkParts(*chunk)


def of(features: object, labels: object, weights: object) -> Chunk:
    """Makes a chunk from its parts. Weights of None are left out."""
    if weights is None:
        return features, labels
    return features, labels, weights


def as_array(values: Any) -> np.ndarray:
    """Converts to a NumPy array. A frame of mixed floats, flags and gaps becomes floats."""
    array = np.asarray(values)
    is_mixed_frame = array.dtype == object and hasattr(values, "__arrow_c_stream__")
    if not is_mixed_frame:
        return array
    with contextlib.suppress(TypeError, ValueError):  # Text stays as it is, to be refused later.
        if hasattr(values, "iloc"):  # pandas has its own kind of gap, which is no number.
            return values.to_numpy(float, na_value=np.nan)
        return array.astype(float)
    return array


def as_rows(features: object) -> Rows:
    """Converts features to a NumPy array or a canonical CSR array, and requires numbers."""
    if sparse.issparse(features):
        rows = sparse.csr_array(features)
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
    else:
        rows = as_array(features)
    if rows.dtype.kind in "OUS":
        raise errors.InputError(f"features must be numbers, not {rows.dtype}.")
    return rows


def validate(chunk: object) -> ChunkParts:
    """Converts a chunk to host arrays, and requires as many labels and weights as rows."""
    features, labels, weights = parts(chunk)
    labels = as_array(labels)
    features = as_rows(features)
    if not labels.ndim or features.shape[:1] != labels.shape[:1]:
        raise errors.InputError(
            f"A chunk needs one label per row, but its features have the shape {features.shape} "
            f"and its labels {labels.shape}."
        )
    return ChunkParts(features, labels, validate_weights(weights, len(labels)))


def validate_weights(weights: object, count: int) -> np.ndarray | None:
    """Converts sample weights to float64, and requires `count` finite ones. None stays None."""
    if weights is None:
        return None
    array = as_array(weights)
    if array.shape != (count,) or array.dtype.kind not in "biuf":
        raise errors.InputError(
            f"Sample weights must be {count} numbers, not {array.dtype} of shape {array.shape}."
        )
    is_valid = (array >= 0) & (array < np.inf)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise errors.InputError(
            f"Sample weights must be finite and at least 0, but row {row} of the "
            f"chunk has {array[row]}."
        )
    return array.astype(np.float64, copy=False)


def check_finite(chunk: Chunk, first: int) -> None:
    """Refuses a chunk with a feature or a label that is inf or NaN.

    Args:
        chunk: Host arrays.
        first: The index in the stream of the chunk's first sample, for the message.
    """
    for kind, part in zip(("feature", "label"), chunk, strict=False):
        values = part.data if sparse.issparse(part) else part
        if not np.isfinite(values).all():
            entries = sparse.coo_array(part.reshape(part.shape[0], -1))
            row = first + entries.row[~np.isfinite(entries.data)].min()
            raise errors.InputError(f"Sample {row:,} (from 0) has a {kind} that is inf or NaN.")


def dense(rows: Rows) -> np.ndarray:
    """Returns dense or sparse rows as a NumPy array."""
    if sparse.issparse(rows):
        return rows.toarray()
    return rows


def drop_empty_columns(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Drops the columns that no sparse row uses.

    Returns:
        The narrower rows, whose width is padded to a power of two; and the columns that were kept.
    """
    used, columns = np.unique(rows.indices, return_inverse=True)
    shape = (rows.shape[0], next_power_of_two(len(used)))
    return sparse.csr_array((rows.data, columns, rows.indptr), shape=shape), used


def concatenate(pieces: Sequence[Rows]) -> Rows:
    """Joins rows. The result is sparse if any piece is."""
    if len(pieces) == 1:
        return pieces[0]
    if any(sparse.issparse(piece) for piece in pieces):
        return sparse.vstack([sparse.csr_array(piece) for piece in pieces], format="csr")
    return np.concatenate(pieces)


def scale_rows(rows: Rows, factors: np.ndarray) -> Rows:
    """Multiplies each row by its own factor, and keeps the rows' dtype."""
    factors = factors.astype(rows.dtype)
    if not sparse.issparse(rows):
        return rows * factors[:, None]
    values = rows.data * factors.repeat(np.diff(rows.indptr))
    return sparse.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def take(chunk: Chunk, rows: slice | np.ndarray) -> Chunk:
    """Selects some samples of a chunk."""
    return tuple(part[rows] for part in chunk)


def join(several: Iterable[Chunk]) -> Chunk:
    """Joins consecutive chunks into one."""
    return tuple(concatenate(pieces) for pieces in zip(*several, strict=True))


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocates like `np.empty`, at an address that spares JAX a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def pad_rows(rows: np.ndarray, length: int) -> np.ndarray:
    """Appends rows of zeros until there are `length` rows."""
    if len(rows) == length:
        return rows
    result = aligned_empty((length, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    result[len(rows) :] = 0
    return result


def next_power_of_two(count: int) -> int:
    """Rounds a size up to a power of two, so that few shapes are ever compiled."""
    return 1 << max(int(count) - 1, 0).bit_length()


def to_arrays(name: str, rows: Rows) -> dict[str, np.ndarray]:
    """Converts dense or sparse rows to plain named arrays, for storage."""
    if not sparse.issparse(rows):
        return {name: rows}
    return {
        f"{name}.data": rows.data,
        f"{name}.indices": rows.indices,
        f"{name}.indptr": rows.indptr,
        f"{name}.shape": np.array(rows.shape),
    }


def from_arrays(name: str, arrays: dict[str, np.ndarray]) -> Rows:
    """Restores the rows that `to_arrays` stored under a name."""
    if name in arrays:
        return arrays[name]
    return sparse.csr_array(
        (arrays[f"{name}.data"], arrays[f"{name}.indices"], arrays[f"{name}.indptr"]),
        shape=tuple(arrays[f"{name}.shape"]),
    )
