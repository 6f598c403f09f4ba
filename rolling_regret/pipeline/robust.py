"""The robust scale: each feature's typical range is mapped into [-1, 1], and the rest is clipped.

The stream is cut into blocks of 256 rows. After each, a feature's range in the block is measured,
without its most extreme twentieth on either side, so that rare outliers count for nothing. The
typical range widens at once to hold the block's, and narrows towards it slowly, or at once if it is
far too wide. The first block is also measured while it fills. Between those fixed places the
ranges stand still, so it does not matter where chunks end.

A zero always stays zero, and only a range that lies far from zero is centred. Indicators thus stay
0 and 1, sparse rows stay sparse, and dense rows give the same values as sparse ones.

The statistics are the two ends of each feature's typical range, and then its centre and its spread.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks

BLOCK = 256
_BOUND = 2.0
_TRIMMED_SHARE = 0.05
_FORGETTING = 1 / 32  # Of the way to a block's range, which is a half-life of 5,600 rows.
_FAR_TOO_WIDE = 50  # Above 1 / _FORGETTING, which a steady trend reaches.
_MIN_TO_TRIM = 3


class Ranges(NamedTuple):
    """For the `columns` that have any value but 0: how many they have, and their trimmed range."""

    columns: np.ndarray
    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray


def trimmed_ranges(rows: chunks.Rows) -> Ranges:
    """Measures each column's range without its extremes. Missing values are NaN.

    Zeros are counted apart, so that the few other values of a sparse column are not all trimmed.
    The range holds 0 if there are more zeros than would be trimmed.
    """
    entries = sparse.coo_array(rows.astype(np.float64))
    absent = np.isnan(entries.data)
    kept = ~absent & (entries.data != 0)
    indices = entries.col[kept]
    values = entries.data[kept]
    values = values[np.lexsort((values, indices))]
    columns, counts = np.unique(indices, return_counts=True)
    firsts = np.cumsum(counts) - counts
    trimmed = np.where(counts < _MIN_TO_TRIM, 0, np.ceil(_TRIMMED_SHARE * counts)).astype(int)
    low = values[firsts + trimmed]
    high = values[firsts + counts - 1 - trimmed]
    gaps = np.sort(entries.col[absent])
    missing = np.searchsorted(gaps, columns, "right") - np.searchsorted(gaps, columns)
    holds_zero = rows.shape[0] - counts - missing > trimmed
    low = np.where(holds_zero, np.minimum(low, 0), low)
    high = np.where(holds_zero, np.maximum(high, 0), high)
    return Ranges(columns, counts, low, high)


def next_refresh(position: int) -> int:
    """Gives the first position after `position` at which the ranges are measured."""
    return min(chunks.next_power_of_two(position + 1), position - position % BLOCK + BLOCK)


def is_refresh(position: int) -> bool:
    """Whether the ranges are measured after so many rows."""
    is_power_of_two = position & (position - 1) == 0
    return is_power_of_two or position % BLOCK == 0


def refresh(statistics: np.ndarray, block: chunks.Rows, position: int) -> None:
    """Updates `statistics` in place, from the block that ends after `position` samples."""
    measured = trimmed_ranges(block)
    columns = measured.columns
    recent = np.array([measured.low, measured.high])
    if position <= BLOCK:
        recent[0, (recent == 1).all(axis=0)] = 0  # An indicator that has been on so far.
        statistics[:, columns] = statistics_of(recent)
        return
    typical, (centre, spread) = np.split(statistics[:, columns], 2)
    # Too few values to tell an outlier by: they can widen the range only step by step.
    reach = np.where((measured.counts < _MIN_TO_TRIM) & (spread > 0), _BOUND * spread, np.inf)
    recent = np.clip(recent, centre - reach, centre + reach)
    width = recent[1] - recent[0]
    # A constant stretch says nothing of how far a feature moves.
    typical = typical + np.where(width > 0, _FORGETTING, 0) * (recent - typical)
    low = np.minimum(typical[0], recent[0])
    high = np.maximum(typical[1], recent[1])
    outdated = (width > 0) & (high - low > _FAR_TOO_WIDE * width)
    statistics[:, columns] = statistics_of(np.where(outdated, recent, [low, high]))


def apply(statistics: Sequence[np.ndarray] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scales values. For a feature that has not moved yet, any move counts as one."""
    _, _, centre, spread = statistics
    moves = (values - centre) * (values != 0)
    reach = _BOUND * spread
    bounded = np.minimum(np.maximum(moves, -reach), reach)
    return np.divide(bounded, spread, out=np.sign(moves), where=spread > 0)


def find_clipped(statistics: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Tells which values `apply` clips."""
    _, _, centre, spread = statistics
    reach = np.where(spread > 0, _BOUND * spread, np.inf)
    return (np.abs(values - centre) > reach) & (values != 0)


def statistics_of(ranges: np.ndarray) -> np.ndarray:
    """Adds a centre and a spread to ranges. The centre glides from 0 to the middle of a far one."""
    low, high = ranges
    middle = (low + high) / 2
    gap = np.abs(np.clip(0, low, high))
    centre = np.sign(middle) * np.clip(2 * gap - (high - low), 0, np.abs(middle))
    return np.array([low, high, centre, np.maximum(high - centre, centre - low)])
