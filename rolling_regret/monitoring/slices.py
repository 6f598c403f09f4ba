"""The parts of the data where a model is watched: bands, categories, and pairs of halves."""

import itertools
from typing import NamedTuple

import numpy as np

_BINS, _JOINED = 16, (1, 2, 4)
_MOST_PAIRED = 24
LARGEST = float(np.finfo(np.float64).max)  # A missing value is taken as infinite.


class Segments(NamedTuple):
    """Each is the rows that meet two conditions. The first of each kind is that of all rows.

    Attributes:
        conditions: Rows of a column, a low and a high: `low < value <= high`.
        pairs: Each segment's conditions.
    """

    conditions: np.ndarray
    pairs: np.ndarray

    def members(self, table: np.ndarray) -> np.ndarray:
        """`(segments, rows)` flags."""
        columns, lows, highs = self.conditions.T
        values = np.where(np.isnan(table), np.inf, table).T.copy()[columns.astype(int)]
        meets = (values > lows[:, None]) & (values <= highs[:, None])
        return meets[self.pairs[:, 0]] & meets[self.pairs[:, 1]]


def of(table: np.ndarray, is_indicator: np.ndarray, *, paired: bool) -> Segments:
    """From some first rows, whose quantiles are the bands' edges."""
    conditions, halves = [(0, -np.inf, np.inf)], []
    for column, values in enumerate(table.T):
        present = values[~np.isnan(values)]
        if is_indicator[column] or not len(present):
            conditions += [(column, 0.5, 1.5)] * int(is_indicator[column])
            continue
        inner = np.quantile(present, np.arange(1, _BINS) / _BINS, method="lower")
        edges = [-np.inf, *np.unique(inner).tolist(), LARGEST]
        bands = {
            (column, edges[first], edges[min(first + size, len(edges) - 1)])
            for size in _JOINED
            for first in range(0, len(edges) - 1, max(size // 2, 1))
        }
        conditions += [*sorted(bands - {(column, -np.inf, LARGEST)}), (column, LARGEST, np.inf)]
        if (median := inner[_BINS // 2 - 1]) < present.max() and column < table.shape[1] - 1:
            halves.append([(column, -np.inf, median), (column, median, LARGEST)])
    pairs = [(place, 0) for place in range(len(conditions))]
    halves = halves[: _MOST_PAIRED * paired]
    places = len(conditions) + np.arange(2 * len(halves)).reshape(-1, 2)
    pairs += [x for both in itertools.combinations(places, 2) for x in itertools.product(*both)]
    return Segments(np.array([*conditions, *itertools.chain(*halves)]), np.array(pairs))
