"""How far each series usually moves. That is its unit, so one model suits large and small alike.

Otherwise the largest series alone would decide the weights, and a promotion would add as much to a
kiosk's sales as to a supermarket's.
"""

from typing import Any, NamedTuple

import numpy as np

_MEMORY, _LEAST_MOVES = 64, 3  # In rows of one series.
_WILD, _MOST_UNITS = 10, 30


class Sizes(NamedTuple):
    """By series, in order: the moves so far, and their fading mean."""

    series: np.ndarray = np.zeros(0)
    counts: np.ndarray = np.zeros(0)
    means: np.ndarray = np.zeros(0)


def units(sizes: Sizes, series: np.ndarray) -> np.ndarray:
    """That of each row's series; 0 for one that has hardly moved yet."""
    sizes = _including(sizes, series)
    return (sizes.means * (sizes.counts >= _LEAST_MOVES))[sizes.series.searchsorted(series)]


def update(sizes: Sizes, series: np.ndarray, lagged: np.ndarray) -> tuple[Sizes, np.ndarray]:
    """The sizes after rows with these lags' labels, newest first; and the `units` before each."""
    sizes, moves = _including(sizes, series), abs(lagged[:, 1:] - lagged[:, :1]).mean(axis=1)
    own, places = np.unique(sizes.series.searchsorted(series), return_inverse=True)
    counts, means, before = sizes.counts[own].tolist(), sizes.means[own].tolist(), []
    for place, move in zip(places.tolist(), moves.tolist(), strict=True):
        before.append((mean := means[place]) * (counts[place] >= _LEAST_MOVES))
        if move > 0 or (mean and move == 0):  # A series' first rows have no move to show.
            counts[place] += 1
            means[place] += (min(move, _WILD * mean or move) - mean) / min(counts[place], _MEMORY)
    sizes.counts[own], sizes.means[own] = counts, means
    return sizes, np.array(before)


def in_units(changes: Any, unit: Any) -> np.ndarray:
    """Limited, as a series that has been still may wake. They are 0 where there is no unit."""
    return np.clip(changes / np.where(unit > 0, unit, np.inf), -_MOST_UNITS, _MOST_UNITS)


def _including(sizes: Sizes, series: np.ndarray) -> Sizes:
    """A copy that has all of these series."""
    every = np.union1d(sizes.series, series)
    counts, means = columns = np.zeros((2, len(every)))
    columns[:, every.searchsorted(sizes.series)] = sizes.counts, sizes.means
    return Sizes(every, counts, means)
