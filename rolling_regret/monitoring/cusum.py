"""Cumulative sums of the gain from a shifted prediction, in every segment, a period at a time.

If a prediction is right given the past, the exponential of a row's gain has a mean of at most one.
So a sum that stays high says that the model is wrong there, and its last zero says since when.
These are pure functions from state to state, whose size does not grow. docs/audit.md has the
method.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rolling_regret.monitoring.slices import Segments

Kind: TypeAlias = Literal["share", "count", "number"]

# In log odds, in the logarithm of a count, or in halves of a number's standard deviation.
SHIFTS = np.array([0.25, 0.5, 1, 2, -0.25, -0.5, -1, -2])
PERIODS_PER_FALSE_ALARM = 10_000
BURST_SHARE = 0.3  # The most that one period adds, as a share of the threshold.
_FADING = 0.6
_CEILING = 1.5  # A sum stops at so many thresholds, so that a recovery soon shows.
_SCALES, _MOST_STRETCHES, _ROWS_AT_ONCE = 16, 48, 4096
# What is summed: rows, predictions, residuals, their slopes in a shift, and their variances as the
# model has them and as they are.
ROWS, PREDICTED, RESIDUAL, SLOPE, EXPECTED, SQUARES = range(_SUMS := 6)


class MonitorState(NamedTuple):
    """Arrays end in `(segments, events)`. An event is a class, or an output.

    Attributes:
        totals: The sums so far, and `recent` the same with old periods fading.
        latest: The last period's standardised residual.
        jumps: The squared changes of that between periods, and their number.
        scales: The latest periods' variances, `(periods, events)`; and whether any label was
            negative.
        cusums: For each shift: the sum since its last zero, and `evidence` that with no limits.
        since: The periods before that zero, and `before` the totals then.
        overall: The mean residual of all rows by then, in units of a shift.
        lasting: Each shift's sum from the start.
        stretches: The first four sums over equal runs of periods, which merge as they grow many.
    """

    periods: int
    totals: np.ndarray
    recent: np.ndarray
    latest: np.ndarray
    jumps: np.ndarray
    scales: np.ndarray
    signed: bool
    cusums: np.ndarray
    evidence: np.ndarray
    since: np.ndarray
    before: np.ndarray
    overall: np.ndarray
    lasting: np.ndarray
    stretches: np.ndarray

    @property
    def threshold(self) -> float:
        """It allows for how many sums there are."""
        return math.log(max(self.cusums.size, 1) * PERIODS_PER_FALSE_ALARM)

    @property
    def lasting_threshold(self) -> float:
        """The chance that any of the sums from the start ever reaches this is 1 in 100."""
        return math.log(max(self.cusums.size, 1) * 100)

    @property
    def stretch(self) -> int:
        """The periods in each of the `stretches`."""
        return 1 << ((max(self.periods, 1) - 1) // _MOST_STRETCHES).bit_length()

    @property
    def dispersion(self) -> np.ndarray:
        """How much more the periods vary than independent rows would, as bursts make them."""
        return np.maximum(self.jumps[0] / np.maximum(2 * self.jumps[1], 1), 1)


def init(segments: int = 0, events: int = 0) -> MonitorState:
    def zeros(*leading: int) -> np.ndarray:
        return np.zeros((*leading, segments, events))

    return MonitorState(
        periods=0,
        totals=zeros(_SUMS),
        recent=zeros(_SUMS),
        latest=zeros() + np.nan,
        jumps=zeros(2),
        scales=np.zeros((0, events)),
        signed=False,
        cusums=(each := zeros(len(SHIFTS))),
        evidence=each,
        since=each,
        before=zeros(_SUMS, len(SHIFTS)),
        overall=each,
        lasting=each,
        stretches=zeros(0, EXPECTED),
    )


def update(
    state: MonitorState,
    kind: Kind,
    segments: Segments,
    table: np.ndarray,
    predicted: np.ndarray,
    observed: np.ndarray,
) -> MonitorState:
    """After a period's rows. `predicted` and `observed` are `(rows, events)`."""
    if len(table):
        scales = np.vstack([state.scales, (observed - predicted).var(axis=0)])[-_SCALES:]
        state = state._replace(scales=scales, signed=bool(state.signed or (observed < 0).any()))
    terms = _terms(state, kind, predicted, observed)
    sums = np.zeros((len(terms), *state.latest.shape))
    for first in range(0, len(table), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        members = segments.members(table[rows]).astype(np.float64)
        sums += np.tensordot(members, terms[:, rows], (1, 1)).swapaxes(0, 1)
    sums, gains = sums[:_SUMS], sums[_SUMS:]
    sums[SQUARES] -= sums[RESIDUAL] ** 2 / np.maximum(sums[ROWS], 1)
    totals = state.totals + sums

    # Counts and numbers may be noisier in a segment than the model's own variance says.
    noise = 1 if kind == "share" else np.maximum(ratio(totals[SQUARES], totals[EXPECTED]), 1)
    if kind == "number":
        gains -= (SHIFTS**2 / 8)[:, None, None] * sums[ROWS] * noise
    gains /= state.dispersion * (noise if kind == "count" else 1)
    residual = np.where(
        sums[ROWS] > 0, ratio(sums[RESIDUAL], np.sqrt(sums[EXPECTED] * noise)), np.nan
    )
    jump = (residual - state.latest) ** 2

    limited = np.minimum(gains, BURST_SHARE * state.threshold)
    cusums = np.clip(state.cusums + limited, 0, _CEILING * state.threshold)
    state = state._replace(
        periods=state.periods + 1,
        totals=totals,
        recent=_FADING * state.recent + sums,
        latest=np.where(np.isnan(residual), state.latest, residual),
        jumps=state.jumps + np.array([np.nan_to_num(jump), ~np.isnan(jump)]),
        cusums=cusums,
        evidence=state.evidence + gains,
        lasting=state.lasting + limited,
        stretches=_stretches(state, sums[:EXPECTED]),
    )
    return restarted(state, cusums == 0)


def restarted(state: MonitorState, which: np.ndarray) -> MonitorState:
    """With these sums at zero. That can only make an alarm less likely."""
    return state._replace(
        cusums=np.where(which, 0, state.cusums),
        evidence=np.where(which, 0, state.evidence),
        since=np.where(which, state.periods, state.since),
        before=np.where(which, state.totals[:, None], state.before),
        overall=np.where(which, effect(state.totals)[0], state.overall),
    )


def effect(sums: np.ndarray) -> np.ndarray:
    """About the shift that these rows call for; for numbers, in the label's units."""
    return ratio(sums[RESIDUAL], sums[SLOPE])


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 where there is nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.inf)


def deviation(state: MonitorState) -> np.ndarray:
    """Of each event's residuals, lately."""
    return np.sqrt(state.scales.sum(axis=0) / max(len(state.scales), 1))


def _terms(
    state: MonitorState, kind: Kind, predicted: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """What each row adds to the sums, and then its gain from each shift."""
    residual, ones, shifts = observed - predicted, np.ones_like(predicted), SHIFTS[:, None, None]
    if kind == "share":
        slope = variance = predicted * (1 - predicted)
        gains = shifts * observed - np.log1p(predicted * np.expm1(shifts))
    elif kind == "count":
        slope = variance = predicted
        gains = shifts * observed - predicted * np.expm1(shifts)
    else:
        # Amounts vary more where they are expected to be large, long before rare ones show it.
        size = ratio(predicted**2, np.sum(predicted**2, axis=0) / max(len(predicted), 1))
        slope, variance = ones, deviation(state) ** 2 * np.maximum(size * (not state.signed), 1)
        variance = np.maximum(variance, 1e-12 * (predicted**2 + observed**2))
        # Catoni's (2012) function lets no single value raise an alarm.
        moves = shifts / 2 * ratio(residual, np.sqrt(variance))
        gains = np.sign(moves) * np.log1p(abs(moves) + moves**2 / 2)
    return np.array([ones, predicted, residual, slope, variance, residual**2, *gains])


def _stretches(state: MonitorState, sums: np.ndarray) -> np.ndarray:
    stretches, size = state.stretches, state._replace(periods=state.periods + 1).stretch
    if size > state.stretch:
        stretches = stretches[::2] + stretches[1::2]
    if state.periods % size:
        stretches, sums = stretches[:-1], stretches[-1] + sums
    return np.concatenate([stretches, sums[None]])
