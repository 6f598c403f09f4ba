"""Regroups chunks into segments: the samples of a fixed range of window starts.

Segments lie at fixed places in the stream, so results do not depend on how it was cut or resumed.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from rolling_regret import chunks, pytrees, serialise

Columns: TypeAlias = dict[str, chunks.Rows]

_LEAST_STARTS = 4096
_MOST_PARTS = 32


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


def capacity(samples: int, longest: int) -> int:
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
