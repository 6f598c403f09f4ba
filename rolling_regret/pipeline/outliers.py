"""Clips outlying labels and weights, any one of which would otherwise spoil a learner.

A value is an outlier if it is many times as large as any before it. It is then learnt as the
nearest value so far. But what keeps coming is no accident: the third outlier within 10,000 rows is
learnt as it is, and widens the range.
"""

import math
from typing import NamedTuple

import numpy as np

LABEL_FACTOR = 10
WEIGHT_FACTOR = 100
_STRIKES = 3
_MEMORY = 10_000  # Rows.


class Range(NamedTuple):
    """The range of one column so far.

    Attributes:
        strikes: The number of outliers `since` that row.
        clipped: The number of values that have been clipped.
    """

    low: float = math.inf
    high: float = -math.inf
    strikes: float = 0
    since: float = -_MEMORY
    clipped: float = 0


def clip_value(seen: Range, value: float, position: int, factor: float) -> tuple[Range, float]:
    """Returns the range after the value at this position, and what the value is learnt as."""
    if seen.low <= value <= seen.high:
        return seen, value
    if 0 < factor * max(seen.high, -seen.low) < abs(value):
        if position - seen.since >= _MEMORY:
            seen = seen._replace(strikes=0, since=position)
        if seen.strikes + 1 < _STRIKES:
            after = seen._replace(strikes=seen.strikes + 1, clipped=seen.clipped + 1)
            return after, min(max(value, seen.low), seen.high)
        seen = Range(seen.low, seen.high, clipped=seen.clipped)
    return seen._replace(low=min(seen.low, value), high=max(seen.high, value)), value


def clip_column(
    seen: Range, values: np.ndarray, first: int, factor: float
) -> tuple[Range, np.ndarray]:
    """Applies `clip_value` to each of the values, whose positions start at `first`."""
    values = values.copy()
    outside = (values < np.float64(seen.low)) | (values > np.float64(seen.high))
    for row in np.flatnonzero(outside).tolist():
        seen, values[row] = clip_value(seen, float(values[row]), first + row, factor)
    return seen, values
