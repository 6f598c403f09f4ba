"""Follows about how large the labels are, from those that have arrived.

The paper's networks have weights of a bounded size, so they need labels of about 1. The size is a
power of two that changes only once it is far off, since each change upsets what has been learnt.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret._core import serialise
from rolling_regret.pipeline import lags, outliers

_TOLERANCE = 3  # The size may be off by this factor.


@serialise.stored("newest", "labels", "root_mean_square", "size", "has_restarted")
class LabelSize(NamedTuple):
    """The newest label's row number; how many there have been; and their size, or 0 if unknown."""

    newest: float = -1.0
    labels: int = 0
    root_mean_square: float = 0.0
    size: float = 0.0
    has_restarted: bool = False


def follow(
    state: LabelSize,
    rows: Sequence[lags.RowPast],
    clipping: outliers.ClipState,
    *,
    in_sequence: bool,
) -> tuple[LabelSize, list[float]]:
    """Gives each row's size, from the newest label that it can see and those before."""
    sizes = []
    for row in rows:
        after = state
        if row.numbers[0] >= 0 and row.numbers[0] != state.newest:
            is_opened = state.labels + 1 >= outliers.OPENING
            if is_opened and not state.has_restarted and clipping.opened_badly(row.series):
                after = LabelSize(has_restarted=True)
            after = _add_label(after, row.numbers[0], row.labels[0])
        sizes.append(after.size)
        if in_sequence:
            state = after
    return state, sizes


def _add_label(state: LabelSize, number: float, label: float) -> LabelSize:
    labels = state.labels + 1
    root_sum = math.hypot(state.root_mean_square * math.sqrt(state.labels), label)
    root_mean_square = root_sum / math.sqrt(labels)
    size = state.size
    if root_mean_square and not size / _TOLERANCE < root_mean_square < size * _TOLERANCE:
        size = 2.0 ** round(math.log2(root_mean_square))
    return LabelSize(number, labels, root_mean_square, size, state.has_restarted)
