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

_SERIES_PER_CALL, _LONGEST_SHORT = 8, 2**14
Columns: TypeAlias = dict[str, chunks.Rows]

_LEAST_STARTS = 4096
_MOST_PARTS = 32


def window_sums(values: Any, window: int, axis: int | None = None) -> Any:
    """Sums `window` consecutive values along an axis, whose length n becomes `n - window + 1`.

    Values with more than one axis need `axis`. They are cut into blocks of `window`, and each sum
    is a suffix of one block plus a prefix of the next. Nothing is subtracted, so the error does not
    grow along the stream, and an inf or NaN touches only the windows that contain it.

    A JAX array gives a JAX array, also under jit, vmap and grad with a static `window`. Anything
    else gives a NumPy array, so float64 stays float64. Half precision is summed as float32.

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


def sliding_sums(values: jax.Array, window: Any) -> jax.Array:
    """`window_sums` for a traced `window`. The result keeps the length of the values.

    A running total that restarts at each block gives the prefixes, and backwards the suffixes.
    Entries after the last whole window mean nothing.
    """
    length, places = len(values), jnp.arange(len(values))
    begins = jnp.expand_dims(places % window == 0, range(1, values.ndim))
    ends = jnp.expand_dims((places + 1) % window == 0, range(1, values.ndim))
    both = jnp.stack([values, values[::-1]], 1), jnp.stack([begins, ends[::-1]], 1)
    totals = _running_totals(*both)
    prefixes, suffixes = totals[:, 0], totals[::-1, 1]
    return suffixes + jnp.where(begins, 0, prefixes[jnp.minimum(places + window - 1, length - 1)])


def device_window_sums(values: np.ndarray, window: int, capacity: int) -> np.ndarray:
    """The `window_sums` of a host array, in float64, worked out on the device.

    The values are padded to `capacity`, so that neither their number nor the window is compiled in.
    Short series go a fixed number at a time, as compiling would cost more than all their sums.
    """
    length, series = len(values), math.prod(values.shape[1:])
    check_length(length, window)
    width = _SERIES_PER_CALL if capacity <= _LONGEST_SHORT else max(series, 1)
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


def _running_totals(values: jax.Array, restarts: jax.Array) -> jax.Array:
    """Cumulative sums along the first axis, which begin again wherever `restarts` is true."""

    def add(before: tuple[jax.Array, ...], after: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return jnp.where(after[1], 0, before[0]) + after[0], before[1] | after[1]

    if not hardware.current().sequential:
        return jax.lax.associative_scan(add, (values, restarts))[0]

    def step(total: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total, _ = add((total, row[1]), row)
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(values[0]), (values, restarts))[1]


class Segment(NamedTuple):
    """The samples of the windows that start at `first` and after, as named columns."""

    first: int
    columns: Columns


class Buffer(NamedTuple):
    """The samples from `first` on, which do not make a whole segment yet, in consecutive parts."""

    first: int = 0
    parts: tuple[Columns, ...] = ()

    @property
    def samples(self) -> int:
        """The number of samples pushed so far."""
        return self.first + sum(map(pytrees.length, self.parts))

    def suits(self, window: int) -> bool:
        """Whether `push` with this window could have left it."""
        starts, extra = starts_per_segment(window), self.samples - self.first - window + 1
        return self.first % starts == 0 and extra < starts and (extra >= 0 or not self.first)

    def held(self) -> Segment:
        """The unfinished segment, which may lack a whole window."""
        return Segment(self.first, _rows(self.parts, 0, self.samples - self.first))

    def to_arrays(self) -> serialise.Arrays:
        held = {f"held.{name}": rows for name, rows in self.held().columns.items()}
        place = np.array([self.first, self.samples - self.first])
        return serialise.to_arrays({"place": place} | held)

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "Buffer") -> "Buffer":
        names = {name.split(".")[1] for name in arrays if name.startswith("held.")}
        held = {name: serialise.from_arrays(arrays, None, f"held.{name}") for name in names}
        place = serialise.from_arrays(arrays, np.zeros(2), "place")
        return Buffer(int(place[0]), (held,) if held else ())


def starts_per_segment(window: int) -> int:
    """At least a window, so that no sample is handled more than twice."""
    return max(_LEAST_STARTS, window)


def padded_length(samples: int, longest: int) -> int:
    """The length to pad a segment to, for windows up to `longest`. Few are ever compiled."""
    starts = max(chunks.next_power_of_two(samples - longest + 1), _LEAST_STARTS)
    return longest - 1 + min(starts, starts_per_segment(longest))


def push(buffer: Buffer, window: int, **columns: chunks.Rows) -> tuple[Buffer, Iterator[Segment]]:
    """The buffer with more samples, and the segments that they complete, each cut on demand."""
    parts, starts = (*buffer.parts, columns), starts_per_segment(window)
    length = buffer.samples - buffer.first + pytrees.length(columns)
    used = max(length - window + 1, 0) // starts * starts
    segments = (
        Segment(buffer.first + begin, _rows(parts, begin, begin + starts + window - 1))
        for begin in range(0, used, starts)
    )
    # The caller may reuse its arrays, so what outlives this call is copied.
    if used or len(parts) > _MOST_PARTS:
        return Buffer(buffer.first + used, (_copied(_rows(parts, used, length)),)), segments
    return Buffer(buffer.first, (*buffer.parts, _copied(columns))), segments


def _rows(parts: tuple[Columns, ...], begin: int, end: int) -> Columns:
    pieces = []
    for part in parts:
        length = pytrees.length(part)
        if begin < length and end > 0:
            whole = begin <= 0 and end >= length
            pieces.append(part if whole else pytrees.take(part, slice(max(begin, 0), end)))
        begin, end = begin - length, end - length
    pieces = pieces or [pytrees.take(part, slice(0)) for part in parts[-1:]]
    names = pieces[0] if pieces else ()
    return {name: chunks.concatenate([piece[name] for piece in pieces]) for name in names}


def _copied(columns: Columns) -> Columns:
    return {name: rows.copy() for name, rows in columns.items()}
