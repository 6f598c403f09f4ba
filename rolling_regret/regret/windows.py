"""Sums over every window of a sequence, and the segments in which a stream's windows are settled.

Segments lie at fixed places in the stream, so results do not depend on how it was cut or resumed.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import chunks, errors, hardware, pytrees, serialise
from rolling_regret.regret.solvers.arrays import Index

Columns: TypeAlias = dict[str, chunks.Rows]

_SERIES_PER_CALL = 8
_MAX_SHORT_LENGTH = 2**14  # Up to this, compiling costs more than a series' sums.
_MIN_STARTS = 4096  # Per segment.
_MAX_PARTS = 32  # A buffer with more is joined into one.


def window_sums(values: Any, window: int, axis: int | None = None) -> Any:
    """Sums `window` consecutive values along an axis, whose length n becomes `n - window + 1`.

    Values with more than one axis need `axis`. They are cut into blocks of `window`, and each sum
    is a suffix of one block plus a prefix of the next. Nothing is subtracted, so the error does not
    grow along the stream, and an inf or NaN touches only the windows that contain it.

    A JAX array gives a JAX array, also under jit, vmap and grad with a static `window`. Anything
    else gives a NumPy array, so float64 stays float64. Half precision is summed as float32.

    Args:
        values: An array, or anything that converts to one.
        window: The number of values in a sum.
        axis: The axis of the samples.

    >>> rr.window_sums([1.0, 2.0, 3.0, 4.0], window=2)
    array([3., 5., 7.])
    >>> rr.window_sums(jnp.ones((2, 4)), window=3, axis=1).shape
    (2, 2)
    """
    xp: Any = jnp if isinstance(values, jax.Array) else np
    values = xp.asarray(values)
    errors.check_count("window", window)
    if axis is None and values.ndim > 1:
        raise errors.InputError(
            f"Values of the shape {values.shape} need axis=, that of the samples."
        )
    axis = axis or 0
    if values.ndim and axis not in range(-values.ndim, values.ndim):
        raise errors.InputError(f"Values of the shape {values.shape} have no axis {axis!r}.")
    check_length(values.shape[axis] if values.ndim else 0, window)
    if values.dtype.itemsize < 4:
        values = values.astype(np.int32 if values.dtype.kind in "biu" else np.float32)
    values = xp.moveaxis(values, axis, 0)
    length, rest, count = len(values), values.shape[1:], len(values) // window + 1
    padding = xp.zeros((count * window - length, *rest), values.dtype)
    blocks = xp.concatenate([values, padding]).reshape(count, window, *rest)
    with np.errstate(invalid="ignore", over="ignore"):
        suffixes = xp.flip(xp.cumsum(xp.flip(blocks[:-1], 1), 1), 1)
        prefixes = xp.cumsum(xp.concatenate([xp.zeros_like(blocks[1:, :1]), blocks[1:, :-1]], 1), 1)
        sums = (suffixes + prefixes).reshape((count - 1) * window, *rest)
    return xp.moveaxis(sums[: length - window + 1], 0, axis)


def sliding_sums(values: jax.Array, window: Index) -> jax.Array:
    """Computes `window_sums` for a traced `window`. The result keeps the length of the values.

    A running total that restarts at each block gives the prefixes, and backwards the suffixes.
    Entries after the last whole window mean nothing.
    """
    length = len(values)
    indices = jnp.arange(length)
    begins = jnp.expand_dims(indices % window == 0, range(1, values.ndim))
    ends = jnp.expand_dims((indices + 1) % window == 0, range(1, values.ndim))
    both_ways = jnp.stack([values, values[::-1]], 1)
    totals = _running_totals(both_ways, restarts=jnp.stack([begins, ends[::-1]], 1))
    prefixes = totals[:, 0]
    suffixes = totals[::-1, 1]
    return suffixes + jnp.where(begins, 0, prefixes[jnp.minimum(indices + window - 1, length - 1)])


def device_window_sums(values: np.ndarray, window: int, capacity: int) -> np.ndarray:
    """Computes the `window_sums` of a host array in float64, on the device.

    The values are padded to `capacity`, so that neither their number nor the window is compiled in.
    Short series go a fixed number at a time, as compiling would cost more than all their sums.
    """
    length = len(values)
    series = math.prod(values.shape[1:])
    check_length(length, window)
    width = max(series, 1)
    if capacity <= _MAX_SHORT_LENGTH:
        width = _SERIES_PER_CALL
    calls = max(math.ceil(series / width), 1)
    padded = np.zeros((capacity, calls * width))
    padded[:length, :series] = values.reshape(length, series)
    with jax.enable_x64(True):
        sums = [_compiled_sums(x, window) for x in np.hsplit(padded, calls)]
    count = length - window + 1
    return np.hstack(sums)[:count, :series].reshape(count, *values.shape[1:])


def check_length(length: int, window: int) -> None:
    """Requires at least one whole window."""
    if length < window:
        raise errors.InputError(
            f"There are {length:,} samples, fewer than the window of {window:,}. Lower window."
        )


def check_candidates(samples: int, window: int, burn_in: int) -> None:
    """Requires a window that starts at or after the burn-in."""
    check_length(samples, window)
    if burn_in > samples - window:
        raise errors.InputError(
            f"No window starts at or after burn_in = {burn_in:,}: with {samples:,} samples the "
            f"last starts at {samples - window:,}. Lower burn_in."
        )


_compiled_sums = jax.jit(sliding_sums)


class _Total(NamedTuple):
    """The sum of consecutive values since their last restart, and whether they have one."""

    value: jax.Array
    restarts: jax.Array


def _running_totals(values: jax.Array, restarts: jax.Array) -> jax.Array:
    """Computes cumulative sums along the first axis, which begin again where `restarts` is true."""

    def add(before: _Total, after: _Total) -> _Total:
        """Joins two consecutive stretches."""
        total = jnp.where(after.restarts, 0, before.value) + after.value
        return _Total(total, before.restarts | after.restarts)

    terms = _Total(values, restarts)
    if not hardware.current().sequential:
        return jax.lax.associative_scan(add, terms).value

    def step(total: jax.Array, term: _Total) -> tuple[jax.Array, jax.Array]:
        total = add(_Total(total, term.restarts), term).value
        return total, total

    _, totals = jax.lax.scan(step, jnp.zeros_like(values[0]), terms)
    return totals


class Segment(NamedTuple):
    """The samples of the windows that start at `first` and after, as named columns."""

    first: int
    columns: Columns


class Buffer(NamedTuple):
    """The samples from `first` on, which do not make a whole segment yet, in consecutive parts."""

    first: int = 0
    parts: tuple[Columns, ...] = ()

    @property
    def num_held(self) -> int:
        """The number of samples that it holds."""
        return sum(pytrees.length(part) for part in self.parts)

    @property
    def samples(self) -> int:
        """The number of samples pushed so far."""
        return self.first + self.num_held

    def suits(self, window: int) -> bool:
        """Says whether `push` with this window could have left it."""
        starts = starts_per_segment(window)
        num_windows = self.num_held - window + 1
        keeps_overlap = num_windows >= 0 or self.first == 0
        return self.first % starts == 0 and num_windows < starts and keeps_overlap

    def held(self) -> Segment:
        """Returns the unfinished segment, which may lack a whole window."""
        return Segment(self.first, _take_rows(self.parts, 0, self.num_held))

    def to_arrays(self) -> serialise.Arrays:
        """Returns the buffer in its stored layout, with its parts joined."""
        held = {f"held.{name}": rows for name, rows in self.held().columns.items()}
        return serialise.to_arrays({"place": np.array([self.first, self.num_held])} | held)

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "Buffer") -> "Buffer":
        """Inverts `to_arrays`."""
        names = {name.split(".")[1] for name in arrays if name.startswith("held.")}
        held = {name: serialise.from_arrays(arrays, None, f"held.{name}") for name in names}
        first, *_ = serialise.from_arrays(arrays, np.zeros(2), "place")
        return Buffer(int(first), (held,) if held else ())


def starts_per_segment(window: int) -> int:
    """Returns the number of windows in a segment.

    It is at least a window's length, so that no sample is handled more than twice.
    """
    return max(_MIN_STARTS, window)


def padded_length(samples: int, longest: int) -> int:
    """Returns the length to pad a segment to, for windows up to `longest`. Few ever occur."""
    starts = max(chunks.next_power_of_two(samples - longest + 1), _MIN_STARTS)
    return longest - 1 + min(starts, starts_per_segment(longest))


def push(buffer: Buffer, window: int, **columns: chunks.Rows) -> tuple[Buffer, Iterator[Segment]]:
    """Adds samples to the buffer, and also returns the segments they complete, cut on demand."""
    parts = (*buffer.parts, columns)
    starts = starts_per_segment(window)
    length = buffer.num_held + pytrees.length(columns)
    used = max(length - window + 1, 0) // starts * starts
    segments = (
        Segment(buffer.first + begin, _take_rows(parts, begin, begin + starts + window - 1))
        for begin in range(0, used, starts)
    )
    # The caller may reuse its arrays, so what outlives this call is copied.
    if used or len(parts) > _MAX_PARTS:
        rest = _copy(_take_rows(parts, used, length))
        return Buffer(buffer.first + used, (rest,)), segments
    return Buffer(buffer.first, (*buffer.parts, _copy(columns))), segments


def _take_rows(parts: tuple[Columns, ...], begin: int, end: int) -> Columns:
    """Joins the rows from `begin` to `end` of consecutive parts."""
    if not parts:
        return {}
    pieces = []
    for part in parts:
        length = pytrees.length(part)
        if begin < length and end > 0:
            if begin <= 0 and end >= length:
                pieces.append(part)
            else:
                pieces.append(pytrees.take(part, slice(max(begin, 0), end)))
        begin -= length
        end -= length
    if not pieces:
        pieces.append(pytrees.take(parts[-1], slice(0)))
    return {name: chunks.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _copy(columns: Columns) -> Columns:
    return {name: rows.copy() for name, rows in columns.items()}
