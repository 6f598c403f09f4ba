"""Tests of what a high cumulative sum means: a change, a spell that is over, or a lasting error."""

import jax
import numpy as np

from rolling_regret.monitoring import cusum
from rolling_regret.monitoring.events import EventKind

_MIN_CHANGE = 0.3  # In shifts.
_MIN_CHANGE_ERRORS = 3.5  # In standard errors.
_MIN_MISSED_ROWS = 10  # A slice is not absent by chance if so many rows were to be expected.


def flag_new(state: cusum.CusumState, is_time: np.ndarray) -> np.ndarray:
    """Flags the sums of the slices that had no rows at first, and not by chance.

    An hour or a weekday, as `is_time` flags them, is never new: its turn had only not come.
    """
    absent = (state.stretches.rows > 0).argmax(axis=0) * state.periods_per_stretch
    absent = np.where(state.last_zero.totals.rows == 0, state.last_zero.period, absent)
    rows_per_period = cusum.ratio(state.totals.rows, state.num_periods - absent)
    return (absent * rows_per_period >= _MIN_MISSED_ROWS) & ~is_time[:, None]


def has_changed(state: cusum.CusumState, kind: EventKind, is_new: np.ndarray) -> np.ndarray:
    """Flags the sums whose rows since the last zero were, and still are, clearly further off.

    A slice that is new is compared with all the rows before it.
    """
    has_earlier_rows = is_new | (state.last_zero.totals.rows > 0)
    since_zero = state.sum_since_zero()
    # A new slice's first few rows may come before the zero, and are no standard for the rest.
    earlier = jax.tree.map(lambda sums: np.where(is_new, 0, sums), state.last_zero.totals)
    state = state._replace(last_zero=state.last_zero._replace(totals=earlier))
    change = _change_since_zero(state, since_zero)
    recent_change = _change_since_zero(state, state.recent)

    min_change = np.array(_MIN_CHANGE)
    if kind == "number":
        min_change = min_change * (state.deviation / 2)
    error = _standard_error(state, since_zero, state.last_zero.totals)
    is_clear = change > np.maximum(min_change, _MIN_CHANGE_ERRORS * error)
    is_over = change - recent_change > np.maximum(change / 2, _standard_error(state, state.recent))
    return is_clear & ~is_over & has_earlier_rows


def restart_after_recovery(state: cusum.CusumState) -> cusum.CusumState:
    """Once the strongest alarm is clearly over, restarts it and those that only shared its rows.

    They are too faint to show that for themselves, and would take many periods to fall.
    """
    change = _change_since_zero(state, state.sum_since_zero())
    recent_change = _change_since_zero(state, state.recent)
    error = _standard_error(state, state.recent)
    is_over = state.alarms & (change - recent_change > np.maximum(change / 2, 3 * error))
    strongest = (state.evidence * state.alarms).argmax()
    if not is_over.flat[strongest]:
        return state
    return cusum.restart(state, (recent_change < 2 * error) | is_over)


def restart_after_outage(
    before: cusum.CusumState, state: cusum.CusumState, is_blank: np.ndarray
) -> cusum.CusumState:
    """Restarts the sums of the blanks that have stopped, as no later row could lower them."""
    periods = state.num_periods - state.last_zero.period
    were_common = cusum.ratio(state.sum_since_zero().rows, periods) >= _MIN_MISSED_ROWS
    have_stopped = is_blank[:, None] & (state.totals.rows == before.totals.rows)
    return cusum.restart(state, were_common & have_stopped)


def is_lasting(state: cusum.CusumState) -> np.ndarray:
    """Flags the `(slices, events)` whose error was there from the start and is not clearly over."""
    stretches = state.stretches
    every = np.arange(len(stretches.rows))
    # A slice's start is its first row, since its sums may have begun after the others.
    first = (stretches.rows > 0).argmax(axis=0)
    position = (every[:, None, None] - first) / (len(every) - first)
    first_half = position < 1 / 2
    second_half = ~first_half
    first_quarter = position < 1 / 4
    *_, last_quarter = np.array_split(every, 4)

    overall = cusum.ratio(stretches.residual.sum(axis=0), stretches.slope.sum(axis=0))
    size = np.abs(overall)
    error = _standard_error(state, state.totals)

    def effect_in(part: np.ndarray) -> np.ndarray:
        """Returns the effect in some stretches, which is positive if it has the overall sign."""
        residual = stretches.residual.sum(axis=0, where=part)
        return np.sign(overall) * cusum.ratio(residual, stretches.slope.sum(axis=0, where=part))

    was_there_early = effect_in(first_half) > 3 * error
    parts = (first_half, second_half, first_quarter)
    is_steady = np.all([effect_in(part) > size / 3 for part in parts], axis=0)
    # A quarter has twice the error of the whole; or more, if it holds a burst.
    last_effects = cusum.ratio(stretches.residual[last_quarter], stretches.slope[last_quarter])
    spread = last_effects.std(axis=0) / len(last_quarter) ** 0.5
    latest = effect_in(every[:, None, None] >= last_quarter[0])
    is_over = size / 2 - latest > np.maximum(4 * error, 3 * spread)
    return was_there_early & is_steady & ~is_over


def _change_since_zero(state: cusum.CusumState, sums: cusum.ResidualSums) -> np.ndarray:
    """Returns how much further off some rows are than those before each sum's zero, its way."""
    before = state.last_zero
    earlier = np.where(before.totals.rows == 0, before.overall_effect, before.totals.effect)
    return np.sign(cusum.SHIFTS)[:, None, None] * (sums.effect - earlier)


def _standard_error(state: cusum.CusumState, *parts: cusum.ResidualSums) -> np.ndarray:
    """Returns the standard error of one part's effect, or of the difference of two."""
    return np.sqrt(sum(part.effect_variance for part in parts) * state.dispersion)
