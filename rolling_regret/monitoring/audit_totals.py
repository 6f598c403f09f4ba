"""The challenger as a metric: each logged model's periods, and their totals."""

from typing import Any, NamedTuple

import numpy as np

from rolling_regret._core import durations
from rolling_regret.metrics import base, monitor_records
from rolling_regret.metrics import scores as scores_lib
from rolling_regret.monitoring.auditing import (
    CADENCES,
    COLUMNS,
    REFITS,
    Periods,
    init,
    setup_of,
    update,
)

_LEAST_STREAK, _MOST_EARLIER = 4, 0.1
_NAMES = ("start", *COLUMNS)


def metric(scope: base.Scope) -> base.Metric | None:
    """The audit of each logged model, whose outputs' `aux` are its scores."""
    delay = durations.delay_in_rows(scope.config.data.label_delay, scope.schema.spacing)
    setups = {
        i: setup_of(x.model, scope.window, delay) for i, x in enumerate(scope.runs) if x.logged
    }
    none = Totals(0, np.zeros(len(_NAMES)), *np.full((3, len(_NAMES)), np.nan))

    def update_all(states: list[Any], samples: base.Samples) -> tuple[list[Any], list[base.Series]]:
        after, series, (batch, outputs, clock, outstanding, *_) = [], [], samples
        chunk = batch.chunk
        for (place, setup), (state, totals) in zip(setups.items(), states, strict=True):
            state, periods = update(setup, state, outputs[place].aux, chunk, outstanding, clock)
            after.append((state, _including(totals, periods, int(scope.config.burn_in))))
            columns = {x: periods[x][None] for x in COLUMNS if clock is not None or "time" not in x}
            run = (scope.runs[place].index,)
            series.append(base.Series(run, scope.window, periods["start"], columns, "periods"))
        return after, series

    def result(states: list[Any], _: base.Effort) -> tuple[list[base.Fields], list[base.Series]]:
        totals = dict(zip(setups, (_record(x, scope.window) for _, x in states), strict=True))
        return [{"audit": totals.get(place)} for place in range(len(scope.runs))], []

    return (
        base.Metric(lambda: [(init(x), none) for x in setups.values()], update_all, result)
        if setups
        else None
    )


class Totals(NamedTuple):
    """Each array is a row of a period's start and its `COLUMNS`, NaN if there is none.

    A gain is lasting if last period's correction would have had it too. `streak` has the number of
    the latest periods with one, the number of earlier ones, their first row, and their sums.
    """

    periods: int
    sums: np.ndarray
    worst: np.ndarray
    latest: np.ndarray
    first_stale: np.ndarray
    streak: np.ndarray | None = None


def _including(totals: Totals, periods: Periods, burn_in: int) -> Totals:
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
            _streak(totals.streak, row),
        )
    return totals


def _streak(before: np.ndarray | None, row: np.ndarray) -> np.ndarray:
    length, earlier, first, sums = np.zeros((4, len(row))) if before is None else before
    own = dict(zip(_NAMES, row, strict=True))
    if own["stale"] and own["loss"] - own[REFITS[0]] > own["recoverable"] / 2:
        return np.array([length + 1, earlier, first if length[0] else row, sums + row])
    return np.array([0 * length, earlier + length, first, np.zeros(len(row))])


def _drift(totals: Totals, window: int) -> list[monitor_records.Finding]:
    """The challenger's finding: a correction has lately lasted, as hardly any did before."""
    if totals.streak is None:
        return []
    (length, *_), (earlier, *_), first, sums = totals.streak
    before = totals.periods - length
    if length < _LEAST_STREAK / 2 or before < _LEAST_STREAK or earlier > _MOST_EARLIER * before:
        return []
    start, own = _period(first), dict(zip(_NAMES, sums.tolist(), strict=True))
    gained_before = totals.sums[_NAMES.index("recoverable")] - own["recoverable"]
    if own["recoverable"] / length < 2 * gained_before / before:  # A bias that was always there.
        return []
    return [
        monitor_records.Finding(
            None,
            kind="degraded" if length >= _LEAST_STREAK else "suspected",
            since=start.start,
            date=start.span.first if start.span else None,
            measure="the mean loss",
            rows=int(length) * window,
            predicted=own[REFITS[0]] / own["weight"],
            observed=own["loss"] / own["weight"],
        )
    ]


def _record(totals: Totals, window: int) -> monitor_records.AuditTotals | None:
    """None before the first period."""
    if not totals.periods:
        return None
    sums = dict(zip(_NAMES, totals.sums.tolist(), strict=True))
    cadences = zip(CADENCES, REFITS, strict=True)
    return monitor_records.AuditTotals(
        periods=totals.periods,
        stale=round(sums["stale"]),
        weight=sums["weight"],
        loss=sums["loss"],
        recoverable=sums["recoverable"],
        refitted={cadence: sums[name] for cadence, name in cadences if cadence < totals.periods},
        worst=_period(totals.worst),
        latest=_period(totals.latest),
        first_stale=None if np.isnan(totals.first_stale[0]) else _period(totals.first_stale),
        verdict="undecided",
        findings=_drift(totals, window),
        cause=monitor_records.UNWATCHED,
    )


def periods_of(series: base.Series) -> list[monitor_records.Period]:
    """Those that an update of the `metric` has ended."""
    columns = {x: series.columns.get(x, [np.full(len(series.starts), np.nan)])[0] for x in COLUMNS}
    return list(map(_period, _rows({"start": series.starts} | columns)))


def _rows(periods: Periods) -> np.ndarray:
    return np.column_stack([periods[name] for name in _NAMES])


def _period(row: np.ndarray) -> monitor_records.Period:
    found = dict(zip(_NAMES, row.tolist(), strict=True))
    return monitor_records.Period(
        start=round(found["start"]),
        span=scores_lib.Span.of(found["time"], found["end_time"]),
        stale=bool(found["stale"]),
        **{name: found[name] for name in ("weight", "loss", "recoverable", "standard_error")},
    )
