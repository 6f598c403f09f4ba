"""Wild labels and weights, each of which would otherwise spoil a learner, a ranking or a baseline.

A value is wild if it is many times as large as any before it. It is then taken as the nearest one
so far. But what keeps coming is no accident: the third within 10,000 samples is taken as it is,
and widens the range.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LABEL_FACTOR, WEIGHT_FACTOR = 10, 100
_STRIKES, _MEMORY = 3, 10_000


class Range(NamedTuple):
    """Of one column so far. There have been `strikes` wild values `since` that sample."""

    low: float = math.inf
    high: float = -math.inf
    strikes: float = 0
    since: float = -_MEMORY
    clipped: float = 0


def step(seen: Range, value: float, position: int, factor: float) -> tuple[Range, float]:
    """The range after a value, and what the value is taken as."""
    low, high, strikes, since, clipped = seen
    if low <= value <= high:
        return seen, value
    if 0 < factor * max(high, -low) < abs(value):
        strikes, since = (strikes + 1, since) if position - since < _MEMORY else (1, position)
        if strikes < _STRIKES:
            return Range(low, high, strikes, since, clipped + 1), min(max(value, low), high)
        strikes, since = Range()[2:4]
    return Range(min(low, value), max(high, value), strikes, since, clipped), value


def update(
    ranges: Sequence[Range], labels: np.ndarray, weights: np.ndarray | None, first: int
) -> tuple[list[Range], np.ndarray, np.ndarray | None]:
    """For the samples from `first` on. `ranges` are as in `first_ranges`."""
    ranges = list(ranges)
    labels = labels.copy()
    weights = None if weights is None else weights.copy()
    columns = [(x, LABEL_FACTOR) for x in labels.reshape(len(labels), -1).T[: len(ranges) - 1]]
    columns += [] if weights is None else [(weights, WEIGHT_FACTOR)]
    for place, (values, factor) in enumerate(columns):
        low, high = ranges[place][:2]
        for row in np.flatnonzero(
            (values < np.float64(low)) | (values > np.float64(high))
        ).tolist():
            ranges[place], values[row] = step(
                ranges[place], float(values[row]), first + row, factor
            )
    return ranges, labels, weights
