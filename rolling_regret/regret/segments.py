"""Regroups chunks into segments: the samples of a fixed range of window starts.

Segments lie at fixed places in the stream, so results do not depend on how it was cut or resumed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rolling_regret import chunks

_LEAST_STARTS = 4096


class Segment(NamedTuple):
    """The samples of the windows that start at `first` and after, as named columns."""

    first: int
    columns: dict[str, chunks.Rows]


def starts_per_segment(window: int) -> int:
    """At least a window, so that no sample is handled more than twice."""
    return max(_LEAST_STARTS, window)


class Segmenter:
    """Holds the samples that are not yet part of a whole segment."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.starts = starts_per_segment(window)
        self.first = 0
        self._held = 0
        self._parts: dict[str, list[chunks.Rows]] = {}

    @property
    def samples(self) -> int:
        """The number of samples pushed so far."""
        return self.first + self._held

    def push(self, **columns: chunks.Rows) -> Iterator[Segment]:
        """Adds samples, and yields the segments that they complete."""
        length = next(iter(columns.values())).shape[0]
        taken = 0
        while taken < length:
            count = min(length - taken, self.starts + self.window - 1 - self._held)
            self._held += count
            whole = self._held == self.starts + self.window - 1
            for name, rows in columns.items():
                part = rows[taken : taken + count]
                # The caller may reuse its buffer, so what outlives this call is copied.
                self._parts.setdefault(name, []).append(part if whole else part.copy())
            taken += count
            if whole:
                segment = Segment(self.first, self._joined())
                self._parts = {
                    name: [rows[self.starts :].copy()] for name, rows in segment.columns.items()
                }
                self.first += self.starts
                self._held -= self.starts
                yield segment

    def held(self) -> Segment:
        """The unfinished segment, which may lack a whole window. It stays, to be completed."""
        return Segment(self.first, self._joined())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The state, for a checkpoint."""
        arrays = {"place": np.array([self.first, self._held])}
        for name, rows in self._joined().items():
            arrays |= chunks.to_arrays(f"held.{name}", rows)
        return arrays

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """The inverse of `to_arrays`."""
        self.first, self._held = map(int, arrays["place"])
        names = {name.split(".")[1] for name in arrays if name.startswith("held.")}
        self._parts = {name: [chunks.from_arrays(f"held.{name}", arrays)] for name in names}

    def _joined(self) -> dict[str, chunks.Rows]:
        self._parts = {name: [chunks.concatenate(parts)] for name, parts in self._parts.items()}
        return {name: parts[0] for name, parts in self._parts.items()}
