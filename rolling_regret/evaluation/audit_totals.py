"""What a summary keeps of an audit's periods, however many there are."""

from typing import NamedTuple

import numpy as np

from rolling_regret.evaluation import auditing
from rolling_regret.results import records

_NAMES = ("start", *auditing.COLUMNS)


class Totals(NamedTuple):
    """Each array is a row of a period's start and its `auditing.COLUMNS`, NaN if there is none."""

    periods: int
    sums: np.ndarray
    worst: np.ndarray
    latest: np.ndarray
    first_stale: np.ndarray


def init() -> Totals:
    return Totals(0, np.zeros(len(_NAMES)), *np.full((3, len(_NAMES)), np.nan))


def update(totals: Totals, periods: auditing.Periods, burn_in: int) -> Totals:
    """With those of the periods that start after the burn-in."""
    for row in _rows(periods)[periods["start"] >= burn_in]:
        new, worst = _period(row), _period(totals.worst if totals.periods else row)
        is_worst = not totals.periods or new.loss * worst.weight > worst.loss * new.weight
        is_first = new.stale and np.isnan(totals.first_stale[0])
        totals = Totals(
            totals.periods + 1,
            totals.sums + row,
            row if is_worst or not worst.weight else totals.worst,
            row,
            row if is_first else totals.first_stale,
        )
    return totals


def record(totals: Totals) -> records.AuditTotals | None:
    """None before the first period."""
    if not totals.periods:
        return None
    sums = dict(zip(_NAMES, totals.sums.tolist(), strict=True))
    cadences = zip(auditing.CADENCES, auditing.REFITS, strict=True)
    return records.AuditTotals(
        periods=totals.periods,
        stale=round(sums["stale"]),
        weight=sums["weight"],
        loss=sums["loss"],
        recoverable=sums["recoverable"],
        refitted={cadence: sums[name] for cadence, name in cadences if cadence < totals.periods},
        worst=_period(totals.worst),
        latest=_period(totals.latest),
        first_stale=None if np.isnan(totals.first_stale[0]) else _period(totals.first_stale),
    )


def as_records(periods: auditing.Periods) -> list[records.Period]:
    return list(map(_period, _rows(periods)))


def _rows(periods: auditing.Periods) -> np.ndarray:
    return np.column_stack([periods[name] for name in _NAMES])


def _period(row: np.ndarray) -> records.Period:
    found = dict(zip(_NAMES, row.tolist(), strict=True))
    return records.Period(
        start=round(found["start"]),
        span=records.Span.of(found["time"], found["end_time"]),
        stale=bool(found["stale"]),
        **{name: found[name] for name in ("weight", "loss", "recoverable", "standard_error")},
    )
