"""Chunks: features, labels and perhaps weights, a row per sample; and ways to cut and join them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import errors

Rows: TypeAlias = Any  # A NumPy array or a SciPy CSR array.
Chunk: TypeAlias = tuple[Any, ...]  # `(features, labels)`, or `(features, labels, weights)`.
Data: TypeAlias = Chunk | Iterable[Chunk]

_ALIGNMENT = 64  # JAX on a CPU uses a buffer with this alignment in place, without a copy.


class Row(NamedTuple):
    """One sample's features, with the columns that they are in if they are sparse."""

    columns: np.ndarray | None
    values: np.ndarray

    def dense(self, width: int) -> np.ndarray:
        if self.columns is None:
            return self.values
        values = np.zeros(width)
        values[self.columns] = self.values
        return values


def stacked(rows: Sequence[Row], width: int) -> Rows:
    """At least one row, as a matrix."""
    if any(row.columns is None for row in rows):
        return np.array([row.dense(width) for row in rows])
    columns, values = map(np.concatenate, zip(*rows, strict=True))
    ends = np.cumsum([0, *(len(row.values) for row in rows)])
    return sparse.csr_array((values, columns, ends), (len(rows), width)).sorted_indices()


def row_of(rows: Rows, place: int) -> Row:
    if not sparse.issparse(rows):
        return Row(None, rows[place])
    entries = slice(*rows.indptr[place : place + 2])
    return Row(rows.indices[entries], rows.data[entries])


def iterate(data: Data) -> Iterator[Any]:
    """The chunks of `data`, which is one chunk or an iterable of them."""
    if isinstance(data, tuple | list) and len(data) in (2, 3) and not all(map(_is_chunk, data)):
        return iter([data])
    if hasattr(data, "shape") or not isinstance(data, Iterable):
        raise errors.InputError("data must be (features, labels), or an iterable of such pairs.")
    return iter(data)


def _is_chunk(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) in (2, 3) and not np.isscalar(item[0])


def parts(chunk: Any) -> tuple[Any, Any, Any]:
    """The chunk's features, labels and sample weights, as they are. The weights may be None."""
    if not _is_chunk(chunk):
        raise errors.InputError(
            "A chunk must be a pair of arrays, (features, labels), or (features, labels, weights)."
        )
    return chunk[0], chunk[1], chunk[2] if len(chunk) == 3 else None


def of(features: Any, labels: Any, weights: Any) -> Chunk:
    """The inverse of `parts`."""
    return (features, labels) if weights is None else (features, labels, weights)


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`; but a frame's mixed floats, flags and gaps become floats, and not objects."""
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "__arrow_c_stream__"):
        with contextlib.suppress(TypeError, ValueError):
            is_pandas = hasattr(values, "iloc")  # Whose own kind of gap is no number.
            return values.to_numpy(float, na_value=np.nan) if is_pandas else array.astype(float)
    return array


def checked(chunk: Any) -> Chunk:
    """The chunk as host arrays, with as many labels and weights as rows."""
    features, labels, weights = parts(chunk)
    labels = as_array(labels)
    if sparse.issparse(features):
        features = sparse.csr_array(features)
        if not features.has_canonical_format:
            features = features.copy()
            features.sum_duplicates()
    else:
        features = as_array(features)
    if features.dtype.kind in "OUS":
        raise errors.InputError(f"features must be numbers, not {features.dtype}.")
    if not labels.ndim or features.shape[:1] != labels.shape[:1]:
        raise errors.InputError(
            f"A chunk needs one label per row, but its features have the shape {features.shape} "
            f"and its labels {labels.shape}."
        )
    return of(features, labels, checked_weights(weights, len(labels)))


def checked_weights(weights: Any, count: int) -> np.ndarray | None:
    """Sample weights in float64, if there are any."""
    if weights is None:
        return None
    weights = as_array(weights)
    if weights.shape != (count,) or weights.dtype.kind not in "biuf":
        raise errors.InputError(
            f"Sample weights must be {count} numbers, not {weights.dtype} of shape {weights.shape}."
        )
    if (wrong := ~((weights >= 0) & (weights < np.inf))).any():
        raise errors.InputError(
            f"Sample weights must be finite and at least 0, but row {int(wrong.argmax())} of the "
            f"chunk has {weights[wrong][0]}."
        )
    return weights.astype(np.float64, copy=False)


def check_finite(chunk: Chunk, first: int) -> None:
    """Refuses a sample with inf or NaN, by its place in a stream where the chunk is at `first`."""
    for kind, part in zip(("feature", "label"), chunk, strict=False):
        if not np.isfinite(part.data if sparse.issparse(part) else part).all():
            entries = sparse.coo_array(part.reshape(part.shape[0], -1))
            row = first + entries.row[~np.isfinite(entries.data)].min()
            raise errors.InputError(f"Sample {row:,} (from 0) has a {kind} that is inf or NaN.")


def dense(rows: Rows) -> np.ndarray:
    """The rows as a NumPy array."""
    return rows.toarray() if sparse.issparse(rows) else rows


def without_empty_columns(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Sparse rows in the columns that they use, padded to a power of two; and those columns."""
    used, columns = np.unique(rows.indices, return_inverse=True)
    shape = (rows.shape[0], next_power_of_two(len(used)))
    return sparse.csr_array((rows.data, columns, rows.indptr), shape=shape), used


def concatenate(pieces: Sequence[Rows]) -> Rows:
    """Joins rows, which stay sparse if any part is."""
    if len(pieces) == 1:
        return pieces[0]
    if any(sparse.issparse(part) for part in pieces):
        return sparse.vstack([sparse.csr_array(part) for part in pieces], format="csr")
    return np.concatenate(pieces)


def rows_times(rows: Rows, factors: np.ndarray) -> Rows:
    """Each row times its own factor, in the rows' type."""
    factors = factors.astype(rows.dtype)
    if not sparse.issparse(rows):
        return rows * factors[:, None]
    values = rows.data * factors.repeat(np.diff(rows.indptr))
    return sparse.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def sliced(chunk: Chunk, rows: slice | np.ndarray) -> Chunk:
    """Those samples of a chunk."""
    return tuple(part[rows] for part in chunk)


def joined(several: Iterable[Chunk]) -> Chunk:
    """Consecutive chunks as one."""
    return tuple(map(concatenate, zip(*several, strict=True)))


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty`, at an address that spares JAX a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def padded(rows: np.ndarray, length: int) -> np.ndarray:
    """The rows, followed by zeros up to `length`."""
    if len(rows) == length:
        return rows
    result = aligned_empty((length, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows
    result[len(rows) :] = 0
    return result


def next_power_of_two(count: int) -> int:
    """Sizes are rounded up to these, so that few shapes are ever compiled."""
    return 1 << max(int(count) - 1, 0).bit_length()


def to_arrays(name: str, rows: Rows) -> dict[str, np.ndarray]:
    """Dense or sparse rows as plain named arrays, for storage."""
    if not sparse.issparse(rows):
        return {name: rows}
    pieces = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    pieces["shape"] = np.array(rows.shape)
    return {f"{name}.{part}": values for part, values in pieces.items()}


def from_arrays(name: str, arrays: dict[str, np.ndarray]) -> Rows:
    """The inverse of `to_arrays`."""
    if name in arrays:
        return arrays[name]
    data, indices, indptr, shape = (
        arrays[f"{name}.{part}"] for part in ("data", "indices", "indptr", "shape")
    )
    return sparse.csr_array((data, indices, indptr), shape=tuple(shape))
