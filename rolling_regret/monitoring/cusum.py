"""Cumulative sums of the gain from a shifted prediction, in every slice, a period at a time.

If a prediction is right given the past, the exponential of a row's gain has a mean of at most one.
So a sum that stays high says that the model is wrong there, and its last zero says since when.
These are pure functions from state to state, whose size does not grow. The method is in
docs/monitor_method.md.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import pytrees, serialise
from rolling_regret.monitoring.events import EventKind
from rolling_regret.monitoring.slices import ALL_ROWS

# In log odds, in the logarithm of a count, or in halves of a number's standard deviation.
SHIFTS = np.array([0.25, 0.5, 1, 2, -0.25, -0.5, -1, -2])
PERIODS_PER_FALSE_ALARM = 10_000
BURST_SHARE = 0.3  # The most that one period adds, as a share of the threshold.

_LOGS_PER_FALSE_BIAS = 100  # Of right models, of which one may reach the lasting threshold.
_FADING = 0.6  # What each period leaves of the recent sums.
_CEILING = 1.5  # A sum stops at so many thresholds, so that a recovery soon shows.
_VARIANCE_PERIODS = 16  # The residuals' variance is the mean of so many periods'.
_MAX_STRETCHES = 48
_ROWS_AT_ONCE = 4096  # Limits the memory of the flags of slices by rows.


@serialise.stored("rows", "predicted", "residual", "slope", "variance", "squares")
class ResidualSums(NamedTuple):
    """Sums over some rows of each slice, for each event.

    Attributes:
        rows: Their number.
        residual: Of what was observed less what was `predicted`.
        slope: Of the predictions' derivatives in a shift.
        variance: Of the residuals' variances, as the model has them.
        squares: Of the residuals' squares, about their period's mean.
    """

    rows: np.ndarray
    predicted: np.ndarray
    residual: np.ndarray
    slope: np.ndarray
    variance: np.ndarray
    squares: np.ndarray

    @property
    def effect(self) -> np.ndarray:
        """About the shift that these rows call for; for numbers, in the label's units."""
        return ratio(self.residual, self.slope)

    @property
    def effect_variance(self) -> np.ndarray:
        """The variance of `effect` if the rows are independent."""
        return ratio(np.maximum(self.variance, self.squares), self.slope**2)


@serialise.stored("rows", "predicted", "residual", "slope")
class Stretches(NamedTuple):
    """Those sums over equal runs of periods, on a first axis. Runs merge as they grow many."""

    rows: np.ndarray
    predicted: np.ndarray
    residual: np.ndarray
    slope: np.ndarray


@serialise.stored("latest", "squared_jumps", "num_jumps")
class Burstiness(NamedTuple):
    """How much each slice's standardised residual has jumped from one period to the next."""

    latest: np.ndarray
    squared_jumps: np.ndarray
    num_jumps: np.ndarray


@serialise.stored("period", "totals", "overall_effect")
class LastZero(NamedTuple):
    """When each cumulative sum was last zero.

    Attributes:
        period: The number of periods up to then.
        totals: Its slice's sums up to then.
        overall_effect: The effect in all rows up to then.
    """

    period: np.ndarray
    totals: ResidualSums
    overall_effect: np.ndarray


@serialise.stored(
    "num_periods",
    "totals",
    "recent",
    "stretches",
    "burstiness",
    "variances",
    "has_negative_labels",
    "cusums",
    "evidence",
    "lasting",
    "last_zero",
    "zero_times",
    "stretch_times",
)
class CusumState(NamedTuple):
    """The sums after some periods. Arrays end in `(slices, events)`.

    Attributes:
        totals: Over all the periods, and `recent` the same with old periods fading.
        variances: `(periods, events)`: of the residuals in each of the latest periods.
        cusums: `(shifts, slices, events)`: the limited gains since the sum's last zero.
        evidence: The same gains with no limits.
        lasting: The limited gains from the start, with no floor.
        zero_times: The time of the first row after each sum's last zero. NaN without times.
        stretch_times: The time of each stretch's first row.
    """

    num_periods: int
    totals: ResidualSums
    recent: ResidualSums
    stretches: Stretches
    burstiness: Burstiness
    variances: np.ndarray
    has_negative_labels: bool
    cusums: np.ndarray
    evidence: np.ndarray
    lasting: np.ndarray
    last_zero: LastZero
    zero_times: np.ndarray
    stretch_times: np.ndarray

    @property
    def threshold(self) -> float:
        """The level at which a sum is an alarm. It allows for how many sums there are."""
        return math.log(max(self.cusums.size, 1) * PERIODS_PER_FALSE_ALARM)

    @property
    def lasting_threshold(self) -> float:
        """The level that any of the `lasting` sums ever reaches with a chance of 1 in 100."""
        return math.log(max(self.cusums.size, 1) * _LOGS_PER_FALSE_BIAS)

    @property
    def alarms(self) -> np.ndarray:
        """Whether each sum has reached the threshold."""
        return self.cusums >= self.threshold

    @property
    def periods_per_stretch(self) -> int:
        """The length of each of the `stretches`."""
        return _periods_per_stretch(self.num_periods)

    @property
    def dispersion(self) -> np.ndarray:
        """How much more the periods vary than independent rows would, as bursts make them."""
        bursts = self.burstiness
        return np.maximum(bursts.squared_jumps / np.maximum(2 * bursts.num_jumps, 1), 1)

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation of each event's residuals, lately."""
        return np.sqrt(self.variances.sum(axis=0) / max(len(self.variances), 1))

    def sum_since_zero(self) -> ResidualSums:
        """Returns the sums over the rows since each cumulative sum's last zero."""
        return jax.tree.map(np.subtract, self.totals, self.last_zero.totals)


def init(num_slices: int, num_events: int) -> CusumState:
    """Returns the state before any period."""
    per_slice = np.zeros((num_slices, num_events))
    per_shift = np.zeros((len(SHIFTS), num_slices, num_events))
    no_stretches = np.zeros((0, num_slices, num_events))

    def fill_sums(zeros: np.ndarray) -> ResidualSums:
        """Returns the sums over no rows, in this shape."""
        return ResidualSums._make(zeros for _ in ResidualSums._fields)

    return CusumState(
        num_periods=0,
        totals=fill_sums(per_slice),
        recent=fill_sums(per_slice),
        stretches=Stretches._make(no_stretches for _ in Stretches._fields),
        burstiness=Burstiness(np.full_like(per_slice, np.nan), per_slice, per_slice),
        variances=np.zeros((0, num_events)),
        has_negative_labels=False,
        cusums=per_shift,
        evidence=per_shift,
        lasting=per_shift,
        last_zero=LastZero(per_shift, fill_sums(per_shift), per_shift),
        zero_times=per_shift,
        stretch_times=np.zeros(0),
    )


def update(
    state: CusumState,
    kind: EventKind,
    members: np.ndarray,
    predicted: np.ndarray,
    observed: np.ndarray,
    time: float = math.nan,
) -> CusumState:
    """Adds one period.

    Args:
        state: After the periods before it.
        kind: Of the events.
        members: `(slices, rows)`: which rows are in each slice.
        predicted: `(rows, events)`.
        observed: `(rows, events)`.
        time: That of the period's first row.
    """
    if len(observed):
        variances = np.vstack([state.variances, (observed - predicted).var(axis=0)])
        state = state._replace(
            variances=variances[-_VARIANCE_PERIODS:],
            has_negative_labels=bool(state.has_negative_labels or (observed < 0).any()),
        )
    sums, gains = _sum_by_slice(members, *_row_terms(state, kind, predicted, observed))
    totals = jax.tree.map(np.add, state.totals, sums)

    # Counts and numbers may be noisier in a slice than the model's own variance says.
    noise = np.maximum(ratio(totals.squares, totals.variance), 1)
    if kind == "share":
        noise = np.ones_like(noise)
    if kind == "number":
        gains = gains - (SHIFTS**2 / 8)[:, None, None] * sums.rows * noise
        gains = gains / state.dispersion
    else:
        gains = gains / (state.dispersion * noise)

    limited_gains = np.minimum(gains, BURST_SHARE * state.threshold)
    cusums = np.clip(state.cusums + limited_gains, 0, _CEILING * state.threshold)
    state = state._replace(
        num_periods=state.num_periods + 1,
        totals=totals,
        recent=jax.tree.map(lambda old, new: _FADING * old + new, state.recent, sums),
        stretches=_update_stretches(state.stretches, state.num_periods, sums),
        burstiness=_update_burstiness(state.burstiness, sums, noise),
        cusums=cusums,
        evidence=state.evidence + gains,
        lasting=state.lasting + limited_gains,
        zero_times=np.where(state.last_zero.period == state.num_periods, time, state.zero_times),
        stretch_times=_update_stretch_times(state, time),
    )
    return restart(state, cusums == 0)


def restart(state: CusumState, which: np.ndarray) -> CusumState:
    """Sets the flagged sums to zero. That can only make an alarm less likely."""
    now = LastZero(np.array(state.num_periods), state.totals, state.totals.effect[ALL_ROWS])
    return state._replace(
        cusums=np.where(which, 0, state.cusums),
        evidence=np.where(which, 0, state.evidence),
        last_zero=jax.tree.map(lambda new, old: np.where(which, new, old), now, state.last_zero),
    )


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides, and gives 0 where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _row_terms(
    state: CusumState, kind: EventKind, predicted: np.ndarray, observed: np.ndarray
) -> tuple[ResidualSums, np.ndarray]:
    """Returns what each row adds to the sums, and its `(shifts, rows, events)` gains."""
    residual = observed - predicted
    ones = np.ones_like(predicted)
    shifts = SHIFTS[:, None, None]
    if kind == "share":
        variance = predicted * (1 - predicted)
        slope = variance
        gains = shifts * observed - np.log1p(predicted * np.expm1(shifts))
    elif kind == "count":
        variance = predicted
        slope = predicted
        gains = shifts * observed - predicted * np.expm1(shifts)
    else:
        variance = _number_variance(state, predicted, observed)
        slope = ones
        # Catoni's (2012) function lets no single value raise an alarm.
        moves = shifts / 2 * ratio(residual, np.sqrt(variance))
        gains = np.sign(moves) * np.log1p(abs(moves) + moves**2 / 2)
    return ResidualSums(ones, predicted, residual, slope, variance, residual**2), gains


def _number_variance(state: CusumState, predicted: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Estimates each row's variance, which a predicted number does not imply."""
    # The mean of the latest periods lags behind noise that is rising.
    variance = np.vstack([state.deviation**2, state.variances[-1:]]).max(axis=0)
    if not state.has_negative_labels:
        # Amounts vary more where they are expected to be large, long before rare ones show it.
        mean_square = np.sum(predicted**2, axis=0) / max(len(predicted), 1)
        variance = variance * np.maximum(ratio(predicted**2, mean_square), 1)
    rounding = 1e-12 * (predicted**2 + observed**2)
    return np.maximum(variance, rounding)


def _sum_by_slice(
    members: np.ndarray, terms: ResidualSums, gains: np.ndarray
) -> tuple[ResidualSums, np.ndarray]:
    """Sums the rows' terms and gains over each slice."""
    stacked = np.array([*terms, *gains])  # So that one matrix product serves for all.
    result = np.zeros((len(stacked), len(members), gains.shape[-1]))
    for first in range(0, members.shape[1], _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        flags = members[:, rows].astype(np.float64)
        result += np.tensordot(flags, stacked[:, rows], (1, 1)).swapaxes(0, 1)
    term_sums, gain_sums = np.split(result, [len(terms)])
    sums = ResidualSums._make(term_sums)
    squares_about_mean = sums.squares - sums.residual**2 / np.maximum(sums.rows, 1)
    return sums._replace(squares=squares_about_mean), gain_sums


def _update_burstiness(before: Burstiness, sums: ResidualSums, noise: np.ndarray) -> Burstiness:
    """Adds a period's jump, in the slices that have rows in it and have had some before."""
    residual = ratio(sums.residual, np.sqrt(sums.variance * noise))
    residual = np.where(sums.rows > 0, residual, np.nan)
    squared_jump = (residual - before.latest) ** 2
    return Burstiness(
        latest=np.where(np.isnan(residual), before.latest, residual),
        squared_jumps=before.squared_jumps + np.nan_to_num(squared_jump),
        num_jumps=before.num_jumps + ~np.isnan(squared_jump),
    )


def _periods_per_stretch(num_periods: int) -> int:
    """Returns the least power of two with which `_MAX_STRETCHES` cover the periods."""
    return 1 << ((max(num_periods, 1) - 1) // _MAX_STRETCHES).bit_length()


def _update_stretch_times(before: CusumState, time: float) -> np.ndarray:
    """Drops the times of the stretches that a period merges, and adds that of one it begins."""
    length = _periods_per_stretch(before.num_periods + 1)
    times = before.stretch_times[:: length // before.periods_per_stretch]
    if before.num_periods % length:
        return times
    return np.append(times, time)


def _update_stretches(stretches: Stretches, earlier_periods: int, sums: ResidualSums) -> Stretches:
    """Adds a period to the last stretch, or begins a new one with it."""
    length = _periods_per_stretch(earlier_periods + 1)
    if length > _periods_per_stretch(earlier_periods):
        stretches = jax.tree.map(lambda runs: runs[::2] + runs[1::2], stretches)
    last = Stretches(sums.rows, sums.predicted, sums.residual, sums.slope)
    if earlier_periods % length:
        last = jax.tree.map(lambda runs, period: runs[-1] + period, stretches, last)
        stretches = pytrees.take(stretches, slice(-1))
    return jax.tree.map(lambda runs, run: np.concatenate([runs, run[None]]), stretches, last)
