"""The cumulative sums that watch the size of a model's errors, a period at a time.

They run on the events of `error_sizes`. One set watches all rows and the slices of one column.
The other watches only the rows in an outage, where a column is blank far more often than it was.
It allows less, since there is a cause at hand.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.monitoring import cusum, error_sizes
from rolling_regret.monitoring.events import Events
from rolling_regret.monitoring.slices import ALL_ROWS, Slices

_REFERENCE_PERIODS = 3  # The first periods only teach the reference.
_DOUBTFUL = 0.15  # The reference learns no rows whose sum is above this share of the threshold.
# A column's share of blanks may double, but rise by no more than the first, and then by the second.
_MAX_RISE_OF_BLANKS = 0.25
_SLACK_OF_BLANKS = 0.05


@serialise.stored("slices", "is_blank", "reference", "sizes", "outages")
class ErrorState(NamedTuple):
    """The reference and both sets of sums.

    Attributes:
        slices: Those of both sets, among which `is_blank` flags the missing values of a column.
    """

    slices: Slices
    is_blank: np.ndarray
    reference: error_sizes.Reference
    sizes: cusum.CusumState
    outages: cusum.CusumState

    @property
    def is_degraded(self) -> bool:
        """Whether any sum is an alarm."""
        return bool(self.sizes.alarms.any() or self.outages.alarms.any())


class Predictions(NamedTuple):
    """Some rows' `(rows, outputs)` labels, and their predicted numbers or their classes' scores."""

    values: np.ndarray
    labels: np.ndarray


def init(events: Events, slices: Slices, is_blank: np.ndarray) -> ErrorState:
    """Begins the sums in those of the detector's slices that suit the events."""
    # A ranking within a narrow slice says little, so classes are ranked among all rows.
    is_watched = slices.within == ALL_ROWS
    if events.classifies:
        is_watched = is_blank | (np.arange(slices.size) == ALL_ROWS)
    watched = slices.select(is_watched)
    num_outputs = 0 if events.classifies else len(events.error_names)
    sums = cusum.init(watched.size, len(events.error_names))
    reference = error_sizes.init(watched.size, num_outputs)
    return ErrorState(watched, is_blank[is_watched], reference, sizes=sums, outages=sums)


def update(
    events: Events, state: ErrorState, in_band: np.ndarray, rows: Predictions, time: float
) -> ErrorState:
    """Adds one period, which begins at `time`. `in_band` says which rows each band has."""
    members = state.slices.members(in_band)
    is_out = _flag_outages(state, members)
    # Rows are held to the usual errors of their other slices, if this one is new or in question.
    is_reference = ~(is_out | (state.is_blank & ~error_sizes.has_size(state.reference)))

    def add_period(
        sums: cusum.CusumState, tolerance: error_sizes.Tolerance, chosen: np.ndarray
    ) -> cusum.CusumState:
        """Judges the chosen rows, and adds them to a set of sums."""
        chosen = np.flatnonzero(chosen & (sums.num_periods >= _REFERENCE_PERIODS))
        values = rows.values[chosen]
        labels = rows.labels[chosen]
        if events.classifies:
            trials = error_sizes.judge_classes(state.reference, tolerance, values, labels)
        else:
            known = members[:, chosen] & is_reference[:, None]
            trials = error_sizes.judge_numbers(state.reference, tolerance, known, values, labels)
        judged = members[:, chosen[trials.is_judged]]
        after = cusum.update(sums, "share", judged, trials.limit, trials.observed, time)
        return _restart_within_limits(sums, after)

    sizes = add_period(state.sizes, error_sizes.ORDINARY, members[ALL_ROWS])
    outages = add_period(state.outages, error_sizes.IN_OUTAGE, members[is_out].any(axis=0))
    state = state._replace(
        sizes=cusum.restart(sizes, state.is_blank[:, None]),
        outages=cusum.restart(outages, ~is_out[:, None]),
    )
    return state._replace(reference=_learn(events, state, members, rows))


def _flag_outages(state: ErrorState, members: np.ndarray) -> np.ndarray:
    """Flags the slices of blanks that hold far more of this period's rows than they used to."""
    rows = state.reference.rows
    usual = cusum.ratio(rows, rows[ALL_ROWS])
    limit = usual + np.minimum(usual, _MAX_RISE_OF_BLANKS) + _SLACK_OF_BLANKS
    return state.is_blank & (members.sum(axis=1) > limit * members.shape[1])


def _restart_within_limits(before: cusum.CusumState, after: cusum.CusumState) -> cusum.CusumState:
    """Restarts the sums whose latest errors are within the limit, and those that seek fewer."""
    has_excess = after.totals.residual > before.totals.residual
    has_had_excess = (after.recent.residual > 0) & (after.recent.rows >= 1)
    seeks_fewer = cusum.SHIFTS[:, None, None] < 0
    return cusum.restart(after, seeks_fewer | ~(has_excess | has_had_excess))


def _learn(
    events: Events, state: ErrorState, members: np.ndarray, rows: Predictions
) -> error_sizes.Reference:
    """Adds the rows that are in no doubt to the reference, so that a fault never becomes usual."""
    highest = np.maximum(state.sizes.cusums, state.outages.cusums).max(axis=(0, 2))
    is_sound = ~members[highest > _DOUBTFUL * state.sizes.threshold].any(axis=0)
    reference = state.reference
    members = members[:, is_sound]
    reference = reference._replace(rows=reference.rows + members.sum(axis=1))
    if events.classifies:
        return error_sizes.learn_classes(reference, rows.values[is_sound], rows.labels[is_sound])
    return error_sizes.learn_numbers(
        reference, members, rows.values[is_sound], rows.labels[is_sound]
    )
