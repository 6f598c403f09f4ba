"""How far each series usually moves, so that one model suits large and small ones alike.

A row's other features count in proportion to that, as its lags do by their nature. Otherwise a
promotion would add as much to a kiosk's sales as to a supermarket's.
"""

from typing import NamedTuple

import numpy as np

_MEMORY = 64  # In rows of one series.
_WILD = 10


class Sizes(NamedTuple):
    """By series, in order: the rows so far, and their fading mean move. `largest` is of any."""

    series: np.ndarray = np.zeros(0)
    counts: np.ndarray = np.zeros(0)
    means: np.ndarray = np.zeros(0)
    largest: float = 0.0


def shares(sizes: Sizes, series: np.ndarray) -> np.ndarray:
    """Each row's series' size over the largest; 0 for a series that is new."""
    sizes = _including(sizes, series)
    return sizes.means[sizes.series.searchsorted(series)] / (sizes.largest or 1)


def update(sizes: Sizes, series: np.ndarray, lagged: np.ndarray) -> tuple[Sizes, np.ndarray]:
    """The sizes after rows with these lags' labels, newest first; and the `shares` before each."""
    sizes, moves = _including(sizes, series), abs(lagged[:, 1:] - lagged[:, :1]).mean(axis=1)
    own, places = np.unique(sizes.series.searchsorted(series), return_inverse=True)
    counts, means, largest = sizes.counts[own].tolist(), sizes.means[own].tolist(), sizes.largest
    before = []
    for place, move in zip(places.tolist(), moves.tolist(), strict=True):
        before.append((mean := means[place]) / (largest or 1))
        if move > 0 or (mean and move == 0):  # A series' first rows have no move to show.
            counts[place] += 1
            means[place] += (min(move, _WILD * mean or move) - mean) / min(counts[place], _MEMORY)
            largest = max(largest, means[place])
    sizes.counts[own], sizes.means[own] = counts, means
    return sizes._replace(largest=largest), np.array(before)


def _including(sizes: Sizes, series: np.ndarray) -> Sizes:
    """A copy that has all of these series."""
    every = np.union1d(sizes.series, series)
    counts, means = columns = np.zeros((2, len(every)))
    columns[:, every.searchsorted(sizes.series)] = sizes.counts, sizes.means
    return Sizes(every, counts, means, sizes.largest)
