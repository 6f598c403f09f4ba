"""Measures how far each series usually moves, so that one model suits large and small alike.

Otherwise the largest series alone would decide the weights, and a promotion would add as much to a
kiosk's sales as to a supermarket's.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise

_MEMORY = 64  # Rows of one series.
_MIN_MOVES = 3
_OUTLIER_FACTOR = 10


@serialise.stored("series", "counts", "means")
class SeriesScales(NamedTuple):
    """For each series, in sorted order: the number of its moves so far, and their fading mean."""

    series: np.ndarray = np.zeros(0)
    counts: np.ndarray = np.zeros(0)
    means: np.ndarray = np.zeros(0)


def current(state: SeriesScales, series: np.ndarray) -> np.ndarray:
    """Gives the scale of each row's series, which is 0 for one that has hardly moved yet."""
    state = _add_series(state, series)
    scales = np.where(state.counts >= _MIN_MOVES, state.means, 0)
    return scales[state.series.searchsorted(series)]


def update(
    state: SeriesScales, series: np.ndarray, lagged: np.ndarray
) -> tuple[SeriesScales, np.ndarray]:
    """Learns from rows with these lagged labels, newest first, and gives the scale before each."""
    state = _add_series(state, series)
    moves = abs(lagged[:, 1:] - lagged[:, :1]).mean(axis=1)
    present, indices = np.unique(state.series.searchsorted(series), return_inverse=True)
    counts = state.counts[present].tolist()
    means = state.means[present].tolist()
    scales = []
    for index, move in zip(indices.tolist(), moves.tolist(), strict=True):
        mean = means[index]
        scales.append(mean if counts[index] >= _MIN_MOVES else 0.0)
        if move > 0 or (mean and move == 0):  # A series' first rows have no move to show.
            counts[index] += 1
            move = min(move, _OUTLIER_FACTOR * mean or move)
            means[index] += (move - mean) / min(counts[index], _MEMORY)
    state.counts[present] = counts
    state.means[present] = means
    return state, np.array(scales)


def _add_series(state: SeriesScales, series: np.ndarray) -> SeriesScales:
    """Returns a copy that has all of these series."""
    every = np.union1d(state.series, series)
    after = SeriesScales(every, np.zeros(len(every)), np.zeros(len(every)))
    known = every.searchsorted(state.series)
    after.counts[known] = state.counts
    after.means[known] = state.means
    return after
