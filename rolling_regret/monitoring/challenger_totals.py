"""Running totals of the challenger's periods, and the drift that they may show.

A period's gain is lasting if the correction from the period before would have had it too. A streak
of lasting gains, where there were hardly any before, is the challenger's finding.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.metrics.monitor_records import AuditTotals, Finding, Period
from rolling_regret.metrics.span import Span
from rolling_regret.monitoring.challenger import CADENCES, AuditPeriod

_DEGRADED_STREAK = 4  # In periods. A shorter one may be a burst.
_SUSPECTED_STREAK = 2
_MIN_PERIODS_BEFORE = 4  # With fewer, nothing says how the model did before the streak.
_MAX_EARLIER_SHARE = 0.1  # Of the periods before the streak, that may have had a lasting gain.
_EVERY_PERIOD = CADENCES.index(1)

# Fills a state's place until there is a period, so that the stored structure never changes.
_NO_PERIOD = AuditPeriod(
    start=0,
    loss=0.0,
    weight=0.0,
    recoverable=0.0,
    standard_error=np.nan,
    stale=False,
    time=np.nan,
    end_time=np.nan,
    refit_losses=np.zeros(len(CADENCES)),
)


@serialise.stored("weight", "loss", "recoverable", "refit_losses")
class LossSums(NamedTuple):
    """The sums of these fields over some periods."""

    weight: float = 0.0
    loss: float = 0.0
    recoverable: float = 0.0
    refit_losses: np.ndarray = np.zeros(len(CADENCES))

    def add(self, period: AuditPeriod) -> "LossSums":
        """Returns the sums with one more period."""
        return LossSums(
            weight=self.weight + period.weight,
            loss=self.loss + period.loss,
            recoverable=self.recoverable + period.recoverable,
            refit_losses=self.refit_losses + period.refit_losses,
        )


@serialise.stored("length", "earlier_periods", "first", "sums")
class Streak(NamedTuple):
    """The latest run of periods with a lasting gain, and how many earlier periods had one."""

    length: int = 0
    earlier_periods: int = 0
    first: AuditPeriod = _NO_PERIOD
    sums: LossSums = LossSums()


@serialise.stored("num_periods", "num_stale", "sums", "worst", "latest", "first_stale", "streak")
class RunningTotals(NamedTuple):
    """The periods so far, together. `worst` is the one with the largest mean loss."""

    num_periods: int = 0
    num_stale: int = 0
    sums: LossSums = LossSums()
    worst: AuditPeriod = _NO_PERIOD
    latest: AuditPeriod = _NO_PERIOD
    first_stale: AuditPeriod = _NO_PERIOD
    streak: Streak = Streak()


def update(totals: RunningTotals, period: AuditPeriod) -> RunningTotals:
    """Returns the totals with one more period."""
    worst = totals.worst
    if worst.weight == 0 or period.loss * worst.weight > worst.loss * period.weight:
        worst = period
    if period.stale:
        if totals.num_stale == 0:
            totals = totals._replace(first_stale=period)
        totals = totals._replace(num_stale=totals.num_stale + 1)
    return totals._replace(
        num_periods=totals.num_periods + 1,
        sums=totals.sums.add(period),
        worst=worst,
        latest=period,
        streak=_update_streak(totals.streak, period),
    )


def find_drift(totals: RunningTotals, window: int) -> Finding | None:
    """Returns a finding over all rows if a correction has lately lasted, as few did before."""
    streak = totals.streak
    periods_before = totals.num_periods - streak.length
    if streak.length < _SUSPECTED_STREAK or periods_before < _MIN_PERIODS_BEFORE:
        return None
    if streak.earlier_periods > _MAX_EARLIER_SHARE * periods_before:
        return None
    gain_before = totals.sums.recoverable - streak.sums.recoverable
    if streak.sums.recoverable / streak.length < 2 * gain_before / periods_before:
        return None  # A bias that was always there.
    span = Span.of(streak.first.time, streak.first.end_time)
    return Finding(
        column=None,
        kind="degraded" if streak.length >= _DEGRADED_STREAK else "suspected",
        since=streak.first.start,
        date=span.first if span else None,
        measure="the mean loss",
        rows=streak.length * window,
        predicted=float(streak.sums.refit_losses[_EVERY_PERIOD]) / streak.sums.weight,
        observed=streak.sums.loss / streak.sums.weight,
    )


def summarise(totals: RunningTotals) -> AuditTotals:
    """Returns the record of at least one period, which has no verdict yet."""
    refitted = {
        cadence: loss
        for cadence, loss in zip(CADENCES, totals.sums.refit_losses.tolist(), strict=True)
        if cadence < totals.num_periods
    }
    first_stale = None
    if totals.num_stale:
        first_stale = _describe_period(totals.first_stale)
    return AuditTotals(
        periods=totals.num_periods,
        stale=totals.num_stale,
        weight=totals.sums.weight,
        loss=totals.sums.loss,
        recoverable=totals.sums.recoverable,
        refitted=refitted,
        worst=_describe_period(totals.worst),
        latest=_describe_period(totals.latest),
        first_stale=first_stale,
    )


def _update_streak(streak: Streak, period: AuditPeriod) -> Streak:
    """Extends the streak if the period's gain is lasting, and ends it if not."""
    held_gain = period.loss - period.refit_losses[_EVERY_PERIOD]
    is_lasting = period.stale and held_gain > period.recoverable / 2
    if not is_lasting:
        return Streak(earlier_periods=streak.earlier_periods + streak.length)
    if streak.length == 0:
        streak = streak._replace(first=period)
    return streak._replace(length=streak.length + 1, sums=streak.sums.add(period))


def _describe_period(period: AuditPeriod) -> Period:
    return Period(
        start=period.start,
        span=Span.of(period.time, period.end_time),
        weight=period.weight,
        loss=period.loss,
        recoverable=period.recoverable,
        standard_error=period.standard_error,
        stale=period.stale,
    )
