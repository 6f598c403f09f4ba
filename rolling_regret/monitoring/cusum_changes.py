"""Tests of what a high cumulative sum means: a change, a spell that is over, or a lasting error."""

import numpy as np

from rolling_regret.monitoring import cusum
from rolling_regret.monitoring.events import EventKind

_MIN_CHANGE = 0.3  # In shifts.
_MIN_CHANGE_ERRORS = 3.5  # In standard errors.


def has_changed(state: cusum.CusumState, kind: EventKind) -> np.ndarray:
    """Flags the sums whose rows since the last zero were, and still are, clearly further off."""
    since_zero = state.sum_since_zero()
    change = _change_since_zero(state, since_zero)
    recent_change = _change_since_zero(state, state.recent)

    min_change = np.array(_MIN_CHANGE)
    if kind == "number":
        min_change = min_change * (state.deviation / 2)
    error = _standard_error(state, since_zero, state.last_zero.totals)
    is_clear = change > np.maximum(min_change, _MIN_CHANGE_ERRORS * error)
    is_over = change - recent_change > np.maximum(change / 2, _standard_error(state, state.recent))
    has_earlier_periods = state.last_zero.period > 0
    return is_clear & ~is_over & has_earlier_periods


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


def is_lasting(state: cusum.CusumState) -> np.ndarray:
    """Flags the `(slices, events)` whose error was there from the start and is not clearly over."""
    stretches = state.stretches
    every = np.arange(len(stretches.rows))
    first_half, second_half = np.array_split(every, 2)
    first_quarter, _, _, last_quarter = np.array_split(every, 4)

    overall = cusum.ratio(stretches.residual.sum(axis=0), stretches.slope.sum(axis=0))
    size = np.abs(overall)
    error = _standard_error(state, state.totals)

    def effect_in(part: np.ndarray) -> np.ndarray:
        """Returns the effect in some stretches, which is positive if it has the overall sign."""
        residual = stretches.residual[part].sum(axis=0)
        return np.sign(overall) * cusum.ratio(residual, stretches.slope[part].sum(axis=0))

    was_there_early = effect_in(first_half) > 3 * error
    parts = (first_half, second_half, first_quarter)
    is_steady = np.all([effect_in(part) > size / 3 for part in parts], axis=0)
    # A quarter has twice the error of the whole; or more, if it holds a burst.
    last_effects = cusum.ratio(stretches.residual[last_quarter], stretches.slope[last_quarter])
    spread = last_effects.std(axis=0) / len(last_quarter) ** 0.5
    is_over = size / 2 - effect_in(last_quarter) > np.maximum(4 * error, 3 * spread)
    return was_there_early & is_steady & ~is_over


def _change_since_zero(state: cusum.CusumState, sums: cusum.ResidualSums) -> np.ndarray:
    """Returns how much further off some rows are than those before each sum's zero, its way."""
    before = state.last_zero
    # A slice that is new is compared with all the rows before it.
    earlier = np.where(before.totals.rows == 0, before.overall_effect, before.totals.effect)
    return np.sign(cusum.SHIFTS)[:, None, None] * (sums.effect - earlier)


def _standard_error(state: cusum.CusumState, *parts: cusum.ResidualSums) -> np.ndarray:
    """Returns the standard error of one part's effect, or of the difference of two."""
    return np.sqrt(sum(part.effect_variance for part in parts) * state.dispersion)
