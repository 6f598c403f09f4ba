"""The one clock: which labels had arrived when each row came, and the labels of a while ago.

A length is a number of rows, or a duration such as "24h". With a delay of 24h, a label arrives
just in time for a row that is 24 hours later than its own. Lags stay within a series.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import durations, errors
from rolling_regret.data import leaps as leaps_lib
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import history as histories
from rolling_regret.pipeline.history import (
    CLOCK,
    DUE,
    LOCAL,
    NUMBER,
    SERIES,
    History,
    NewRow,
    SeriesRows,
)

Length: TypeAlias = int | str

_CALENDAR_SLACK = 0.4  # Of a step of a day or more, since months and local days differ in length.
_MOMENT = 1e-3  # Seconds.


class Past(NamedTuple):
    """What was known at each of n rows.

    Attributes:
        clock: Their local times, if they have dates.
        outstanding: `(n + 1,)`: how many earlier labels had not arrived; and last, how many still
            have not.
        labels: `(n, lags[, outputs])`: the label of so long before, or the newest that had arrived
            if that one had not. NaN if the series was not yet so old.
        leaps: `(n,)`: whether the time is so far ahead that it may be mistyped.
        numbers: `(n,)`: each row's number in its series; and likewise `series` and `times`.
        lag_numbers: `(n, lags)`: the number of each lag's row, or -1 if the series was not so old.
    """

    clock: np.ndarray | None
    outstanding: np.ndarray
    labels: np.ndarray
    leaps: np.ndarray
    numbers: np.ndarray
    series: np.ndarray
    times: np.ndarray
    lag_numbers: np.ndarray

    def split(self, count: int) -> list["RowPast"]:
        """Gives each row's own past, with only the last `count` lags."""
        labels = self.labels[:, -count:].tolist()
        numbers = self.lag_numbers[:, -count:].tolist()
        return list(map(RowPast, self.series.tolist(), self.times.tolist(), labels, numbers))


class RowPast(NamedTuple):
    """One row's series and time, and its lags' labels and row numbers, as in `Past`."""

    series: float
    time: float
    labels: list[float]
    numbers: list[float]


class Recalled(NamedTuple):
    """Where a history has the newest label that had arrived, and each lag; and those rows."""

    newest: np.ndarray
    indices: np.ndarray
    labels: np.ndarray
    numbers: np.ndarray


class Placed(NamedTuple):
    """A single row's place in the stream.

    Attributes:
        row: What adds it to the history.
        recalled: Its lags.
        outstanding: How many earlier labels have not arrived as it is scored.
        outstanding_after: How many have not once it has been, with its own.
    """

    row: NewRow
    recalled: Recalled
    outstanding: int
    outstanding_after: int


class _Search(NamedTuple):
    """The lags that are measured on one column of the timestamps."""

    column: int
    in_months: bool
    lengths: np.ndarray


class Lookback:
    """Finds the newest label that has arrived, and the label of each lag.

    Attributes:
        delay_rows: The labels' delay if it is counted in the stream's rows, and otherwise 0.
    """

    def __init__(self, schema: Schema, delay: Length, lags: Sequence[Length]) -> None:
        self._schema = schema
        self._has_series = bool(schema.series)
        self._fills_young_lags = schema.automatic
        step = schema.step or 0

        self._slack = 0.0
        if schema.regular and schema.dated and step > 0.9 * durations.DAY:
            self._slack = _CALENDAR_SLACK * step
        self._leap = leaps_lib.choose_limit(step)

        self.delay_rows = 0
        self._delay_seconds = 0.0
        if isinstance(delay, str):
            self._delay_seconds = durations.seconds(delay) - self._slack
        elif not schema.series:
            self.delay_rows = delay
        elif delay:  # So many of the series' own rows.
            self._delay_seconds = (delay + 1 / 2) * step
        if schema.together:
            self._delay_seconds = max(self._delay_seconds, _MOMENT)

        kinds = [_kind_of(lag) for lag in lags]
        self._searches = []
        for kind in sorted(set(kinds)):
            lengths = [_length_of(lag) for lag in lags if _kind_of(lag) == kind]
            self._searches.append(_Search(*kind, np.array(lengths)))
        self._lag_order = np.argsort(sorted(range(len(lags)), key=kinds.__getitem__))

    def update(self, history: History, batch: Batch) -> tuple[History, Past]:
        """Adds at least one row to the history, and says what was known at each."""
        history = histories.merge(history)
        new, ahead, leaps = self._stamp(history, batch)
        labels = _append(history.labels, batch.labels.astype(np.float64))
        timestamps = _append(history.timestamps, new)

        ends = np.arange(len(labels) - batch.size, len(labels) + 1)
        arrived = ends - self.delay_rows
        if self._delay_seconds:
            now = np.append(new[:, CLOCK], new[-1, CLOCK])
            due = np.sort(timestamps[:, DUE])
            arrived = np.minimum(arrived, due.searchsorted(now - self._delay_seconds, "right"))

        indices = ends[:-1]
        if self._has_series:
            order = np.argsort(timestamps[:, SERIES], kind="stable")
            labels = labels[order]
            timestamps = timestamps[order]
            indices = np.argsort(order)[indices]
        recalled = self.recall(labels, timestamps, indices[:, None], new.T[..., None])

        needed = self._find_needed(labels, timestamps)
        after = History(
            labels[needed],
            timestamps[needed],
            history.disordered + int(np.count_nonzero(ahead)),
            history.previous if batch.time is None else batch.time[-1],
            leaps or None,
        )
        is_dated = batch.time is not None and self._schema.dated
        clock = new[:, LOCAL] if is_dated else None
        past = Past(
            clock=clock,
            outstanding=ends - arrived,
            labels=recalled.labels,
            leaps=ahead > 0,
            numbers=new[:, NUMBER],
            series=new[:, SERIES],
            times=new[:, CLOCK],
            lag_numbers=recalled.numbers,
        )
        return after, past

    def recall(
        self,
        labels: np.ndarray,
        timestamps: np.ndarray,
        index: int | np.ndarray,
        own: Sequence[float] | np.ndarray,
    ) -> Recalled:
        """Looks up the lags of one row or of many.

        Args:
            labels: A history's labels; for one row, only those of its own series.
            timestamps: Its timestamps.
            index: Where the row is in the history, or would be. `(n, 1)` for many rows.
            own: The row's timestamps. `(5, n, 1)` for many rows.
        """
        among_series = self._has_series and not isinstance(index, int)

        def find_latest(column: int, limit: float | np.ndarray) -> np.ndarray:
            if not among_series:
                return timestamps[:, column].searchsorted(limit, "right") - 1
            # Complex numbers sort by their real part first.
            keys = timestamps[:, SERIES] + 1j * timestamps[:, column]
            return keys.searchsorted(own[SERIES] + 1j * limit, "right") - 1

        def find_lags(search: _Search) -> np.ndarray:
            if search.in_months:
                then = durations.months_before(own[search.column], search.lengths)
            else:
                then = own[search.column] - search.lengths
            return find_latest(
                search.column, then if search.column == NUMBER else then + self._slack
            )

        newest = np.subtract(index, 1 + self.delay_rows)
        if self._delay_seconds:
            newest = np.minimum(newest, find_latest(DUE, own[CLOCK] - self._delay_seconds))
        found = [find_lags(search) for search in self._searches] or [newest + self._lag_order]
        indices = np.minimum(np.concatenate(found, axis=-1)[..., self._lag_order], newest)

        if np.isnan(labels.sum()):  # An earlier label stands in for one that is not known yet.
            is_known = ~np.isnan(labels.reshape(len(labels), -1)[:, 0])
            latest_known = np.maximum.accumulate(np.where(is_known, np.arange(len(labels)), -1))
            indices = np.where(indices < 0, -1, latest_known.take(indices, mode="clip"))

        first = timestamps[:, SERIES].searchsorted(own[SERIES]) if among_series else 0
        taken = indices
        if self._fills_young_lags:  # Lags that nobody asked for must not be missing for a season.
            taken = np.where(indices < first, indices.max(-1, keepdims=True, initial=-1), indices)
        lagged = labels.take(taken, axis=0, mode="clip")
        lagged[taken < first] = np.nan
        numbers = np.where(indices < first, -1, timestamps[:, NUMBER].take(indices, mode="clip"))
        return Recalled(newest, indices, lagged, numbers)

    def check_is_next(self, history: History, times: np.ndarray) -> None:
        """Refuses rows of a series' past, whose lags are forgotten."""
        if history.timestamps is None or not self._schema.is_series:
            return
        latest = history.timestamps[:, CLOCK].max()
        if history.singles:
            latest = history.singles.latest[CLOCK]
        if times.min() < latest - (self._schema.step or 0):
            raise errors.InputError(
                "Some rows are from before the last that was learnt, and the labels that their "
                "lags need are no longer kept. Predict only later rows."
            )

    def place_row(
        self, history: History, series: float, time: float | None, offset: float
    ) -> Placed | None:
        """Does what `update` does for one row, or returns None if that row needs more care."""
        if not history.singles:
            return None
        rows = histories.get_rows(history, series)
        stamps = self._stamp_row(history, time, offset)
        if stamps is None or not len(rows.labels):
            return None
        own = [*stamps, rows.timestamps.item(-1, NUMBER) + 1, series]
        recalled = self.recall(rows.labels, rows.timestamps, len(rows.labels), own)

        due = history.singles.due
        outstanding = outstanding_after = self.delay_rows
        if self._delay_seconds:
            limit = own[CLOCK] - self._delay_seconds
            due = due[due.searchsorted(limit, "right") :]
            outstanding = max(self.delay_rows, len(due))
            outstanding_after = max(self.delay_rows, len(due) + (own[DUE] > limit))
            due = np.concatenate((due, (own[DUE],)))
        oldest = max(min(recalled.indices.tolist(), default=int(recalled.newest)), 0)
        earlier = SeriesRows(rows.labels[oldest:], rows.timestamps[oldest:])
        return Placed(NewRow(own, time, earlier, due), recalled, outstanding, outstanding_after)

    def _stamp_row(self, history: History, time: float | None, offset: float) -> list[float] | None:
        """Gives a row's `CLOCK`, `LOCAL` and `DUE`, or None if its time is doubtful."""
        assert history.singles
        latest = history.singles.latest
        if time is None:
            time = latest[CLOCK] + _MOMENT
            offset = latest[LOCAL] - latest[CLOCK]
        elif history.leaps or time > latest[CLOCK] + self._leap:
            return None
        if self._has_series and time < latest[CLOCK]:  # A batch may have to refuse it.
            return None
        clock = max(latest[CLOCK], time)
        return [clock, max(latest[LOCAL], clock + offset), max(latest[DUE], clock)]

    def _stamp(self, history: History, batch: Batch) -> tuple[np.ndarray, np.ndarray, int]:
        """Gives the rows' timestamps, how far each time is ahead of the clock, and the `leaps`."""
        is_first = history.timestamps is None
        if history.timestamps is None:
            latest = np.full(SERIES, -np.inf)
        else:
            latest = history.timestamps.max(axis=0)
        given = batch.time
        if given is None:
            given = (0 if is_first else latest[CLOCK]) + _MOMENT * np.arange(1, batch.size + 1)

        now = latest[CLOCK]
        if is_first:
            now = given[0] if self._schema.start is None else self._schema.start
        likely, leaps = self._doubt_leaps(given, now, history)

        def never_decrease(column: int, values: np.ndarray) -> np.ndarray:
            return np.maximum(np.maximum.accumulate(values), latest[column])

        clock = never_decrease(CLOCK, likely)
        local = clock if batch.utc_offset is None else clock + batch.utc_offset
        due = clock
        if batch.label_time is not None:
            due = np.maximum(clock, batch.label_time - self._delay_seconds)
        rows = np.ones(batch.size) if batch.skipped is None else 1 + batch.skipped
        series = batch.series_or_zeros
        columns = [
            clock,
            never_decrease(LOCAL, local),
            never_decrease(DUE, due),
            _number_rows(history.timestamps, series, rows),
            series,
        ]
        return np.column_stack(columns), given - clock, leaps

    def _doubt_leaps(
        self, given: np.ndarray, now: float, history: History
    ) -> tuple[np.ndarray, int]:
        """Takes times far ahead as the next step, so that a few mistyped dates do no harm."""
        is_stepped = self._schema.regular and not self._has_series
        return leaps_lib.doubt(
            given,
            now=now,
            previous=history.previous,
            count=history.leaps or 0,
            limit=self._leap,
            step=(self._schema.step or 0) if is_stepped else 0,
        )

    def _find_needed(self, labels: np.ndarray, timestamps: np.ndarray) -> np.ndarray:
        """Flags the rows that each series' next row may still ask for."""
        lasts = np.flatnonzero(np.diff(timestamps[:, SERIES], append=np.inf))
        following = timestamps[lasts]
        following[:, NUMBER] += 1
        recalled = self.recall(labels, timestamps, lasts[:, None] + 1, following.T[..., None])
        oldest = np.hstack([recalled.newest, recalled.indices]).min(axis=1)
        return np.arange(len(timestamps)) >= np.repeat(oldest, np.diff(lasts, prepend=-1))


def _number_rows(timestamps: np.ndarray | None, series: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Numbers new rows within their series, each of which goes on from its last number."""
    numbers = _cumsum_within(series, rows)
    if timestamps is None:
        return numbers
    last = timestamps[timestamps[:, SERIES].searchsorted(series, "right") - 1]
    return numbers + np.where(last[:, SERIES] == series, last[:, NUMBER], 0)


def _cumsum_within(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sums positive values cumulatively within each series."""
    order = np.argsort(series, kind="stable")
    totals = np.cumsum(values[order])
    is_first = np.diff(series[order], prepend=np.nan) != 0
    before_series = np.maximum.accumulate(np.where(is_first, totals - values[order], 0))
    result = np.empty_like(totals)
    result[order] = totals - before_series
    return result


def _kind_of(lag: Length) -> tuple[int, bool]:
    """Gives the column of the timestamps that a lag is measured on, and whether in months."""
    if not isinstance(lag, str):
        return NUMBER, False
    column = LOCAL if durations.follows_local_clock(lag) else CLOCK
    return column, bool(durations.months(lag))


def _length_of(lag: Length) -> float:
    if not isinstance(lag, str):
        return lag
    return durations.months(lag) or durations.seconds(lag)


def _append(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    if old is None:
        return new
    return np.concatenate([old, new])
