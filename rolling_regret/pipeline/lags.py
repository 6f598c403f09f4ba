"""The one clock: which labels had arrived when each sample came, and the ones of a while ago.

A length is a number of rows, or a duration such as "24h". With a delay of 24h, a label arrives
just in time for a sample that is 24 hours later than its own. Lags stay within a series.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import durations, errors
from rolling_regret.data.schema import Schema

Length: TypeAlias = int | str

# A sample's marks: its time, that on its local clock, that from which its label's delay counts, its
# row's number in its series, and that series. None but the last ever falls within a series.
CLOCK, LOCAL, DUE, NUMBER, SERIES = range(5)
_NEAREST = 0.4  # Of a step of a day or more: months and local days differ in length.
_LEAP_STEPS, _LEAST_LEAP = 100, 7 * durations.DAY
_MOMENT = 1e-3


class Times(NamedTuple):
    """When some samples came. Each is `(n,)`, or one number for all.

    Attributes:
        instant: Unix seconds, to which `offset` is added for the local clock.
        known: When the label became known.
        series: A number that stands for its series.
        skipped: The rows without a label that came just before it in its series.
    """

    instant: Any = None
    offset: Any = 0.0
    known: Any = -np.inf
    series: Any = 0.0
    skipped: Any = 0.0


class History(NamedTuple):
    """The samples that may still be asked for, by series and then in order. None before the first.

    Attributes:
        labels: NaN for one that has not been given yet.
        disordered: How many times were out of order, and have been moved to the clock's.
        previous: The last sample's time, as it was given.
    """

    labels: np.ndarray | None = None
    marks: np.ndarray | None = None
    disordered: int = 0
    previous: Any = None


class Past(NamedTuple):
    """What was known at each of n samples.

    Attributes:
        clock: Their local times, if they have dates.
        outstanding: `(n + 1,)`: how many earlier labels had not arrived; and last, how many still
            have not.
        labels: `(n, lags[, outputs])`: the label of so long before, or the newest that had arrived
            if that one had not. NaN if the series was not yet so old.
        leaps: `(n, 1)`: whether the time is so far ahead that it may be wild.
    """

    clock: np.ndarray | None
    outstanding: np.ndarray
    labels: np.ndarray
    leaps: np.ndarray


class Lookback:
    """Finds the newest label that has arrived, and the label of each lag."""

    def __init__(self, schema: Schema, delay: Length, lags: Sequence[Length]) -> None:
        self._schema, step = schema, schema.step or 0
        self._slack = (
            _NEAREST * step * (schema.regular and schema.dated and step > 0.9 * durations.DAY)
        )
        self._leap = max(_LEAP_STEPS * step, _LEAST_LEAP) if step else np.inf
        self._rows, self._wait = 0 if isinstance(delay, str) or schema.series else delay, 0.0
        if isinstance(delay, str):
            self._wait = durations.seconds(delay) - self._slack
        elif schema.series:  # So many of its own rows.
            self._wait = (delay + 1 / 2) * step * bool(delay)
        self._wait = max(self._wait, _MOMENT * schema.together)
        kinds = [_kind(lag) for lag in lags]
        self._searches = [
            (*kind, np.array([_size(x) for x, own in zip(lags, kinds, strict=True) if own == kind]))
            for kind in sorted(set(kinds))
        ]
        self._order = np.argsort(sorted(range(len(lags)), key=kinds.__getitem__))

    def recall(self, history: History, place: Any, own: Any) -> tuple[Any, Any, np.ndarray]:
        """For the sample at a place in the history, with these marks: numbers, or `(n, 1)` arrays.

        Returns:
            The place of the newest label that had arrived, each lag's place, and the lags' labels.
        """
        known, marks = history[:2]
        assert known is not None and marks is not None

        def latest(column: int, limit: Any) -> Any:
            if not self._schema.series:
                return marks[:, column].searchsorted(limit, "right") - 1
            # Complex numbers sort by their real part first.
            keys = marks[:, SERIES] + 1j * marks[:, column]
            return keys.searchsorted(own[SERIES] + 1j * limit, "right") - 1

        def found(column: int, in_months: bool, sizes: np.ndarray) -> Any:
            then = durations.months_before(own[column], sizes) if in_months else own[column] - sizes
            return latest(column, then if column == NUMBER else then + self._slack)

        arrived = place - 1 - self._rows
        arrived = (
            np.minimum(arrived, latest(DUE, own[CLOCK] - self._wait)) if self._wait else arrived
        )
        first = marks[:, SERIES].searchsorted(own[SERIES]) if self._schema.series else 0
        each = [found(*search) for search in self._searches] or [arrived + self._order]
        places = np.minimum(np.concatenate(each, axis=-1)[..., self._order], arrived)
        if np.isnan(known.sum()):  # An earlier label stands in for one that is not given yet.
            given = ~np.isnan(known.reshape(len(known), -1)[:, 0])
            newest = np.maximum.accumulate(np.where(given, np.arange(len(known)), -1))
            places = np.where(places < 0, -1, newest.take(places, mode="clip"))
        taken = places
        if self._schema.automatic:  # Lags that nobody asked for must not be missing for a season.
            taken = np.where(places < first, places.max(axis=-1, keepdims=True, initial=-1), places)
        labels = known.take(taken, axis=0, mode="clip")
        labels[taken < first] = np.nan
        return arrived, places, labels

    def update(self, history: History, labels: np.ndarray, times: Times) -> tuple[History, Past]:
        """The history after some more samples, at least one, and what was known at each."""
        new, ahead = self._marks(history, times, count := len(labels))
        known = _joined(history.labels, labels.astype(np.float64))
        marks = _joined(history.marks, new)
        places = np.arange(len(known) - count, len(known) + 1)
        arrived = places - self._rows
        if self._wait:
            now = np.append(new[:, CLOCK], new[-1, CLOCK])
            arrived = np.minimum(
                arrived, np.sort(marks[:, DUE]).searchsorted(now - self._wait, "right")
            )
        outstanding, own = places - arrived, places[:-1]
        if self._schema.series:
            order = np.argsort(marks[:, SERIES], kind="stable")
            known, marks, own = known[order], marks[order], np.argsort(order)[own]
        whole = History(known, marks)
        *_, lagged = self.recall(whole, own[:, None], new.T[..., None])
        kept = self._needed(whole)
        previous = history.previous if times.instant is None else times.instant[-1]
        moved = int(np.count_nonzero(ahead))
        after = History(known[kept], marks[kept], history.disordered + moved, previous)
        is_dated = times.instant is not None and self._schema.dated
        clock = new[:, LOCAL] if is_dated else None
        return after, Past(clock, outstanding, lagged, ahead[:, None] > 0)

    def check_is_next(self, history: History, times: Times) -> None:
        """Refuses rows of a series' past, whose lags are forgotten."""
        if history.marks is None or not (self._schema.automatic or self._schema.series):
            return
        latest = history.marks[:, CLOCK].max()
        if times.instant.min() < latest - (self._schema.step or 0):
            raise errors.InputError(
                "Some rows are from before the last that was learnt, and the labels that their "
                "lags need are no longer kept. Predict only later rows."
            )

    def following(self, history: History, time: float | None, offset: float) -> list[float] | None:
        """One next sample's marks. None if it takes the care of `update`."""
        if history.marks is None or self._schema.together:
            return None
        clock, local, due, number, _ = history.marks[-1].tolist()
        if time is None:
            time, offset = clock + _MOMENT, local - clock
        elif time > min(clock, history.previous or clock) + self._leap:
            return None
        clock = max(clock, time)
        return [clock, max(local, clock + offset), max(due, clock), number + 1, 0.0]

    def _marks(self, history: History, times: Times, count: int) -> tuple[np.ndarray, Any]:
        """Those of the next samples, and how far their given times are ahead of the clock."""
        before = np.full(SERIES, -np.inf) if history.marks is None else history.marks.max(axis=0)
        if (given := times.instant) is None:
            given = (0 if history.marks is None else before[CLOCK]) + _MOMENT * np.arange(
                1, count + 1
            )
        start = (
            given[0]
            if history.marks is not None or self._schema.start is None
            else self._schema.start
        )
        # A leap counts only once a second row confirms it, so one wild date harms nothing.
        earlier = np.append(start if history.previous is None else history.previous, given[:-1])
        step = (self._schema.step or 0) * (self._schema.regular and not self._schema.series)
        likely = np.where(given - earlier > self._leap, earlier + step, given)

        def rising(column: int, values: np.ndarray) -> np.ndarray:
            return np.maximum(np.maximum.accumulate(values), before[column])

        clock = rising(CLOCK, likely)
        series = np.broadcast_to(times.series, count)
        marks = [
            clock,
            rising(LOCAL, clock + times.offset),
            rising(DUE, np.maximum(clock, times.known - self._wait)),
            _numbers(history.marks, series, np.ones(count) + times.skipped),
            series,
        ]
        return np.column_stack(marks), given - clock

    def _needed(self, whole: History) -> np.ndarray:
        """Which samples each series' next one may still ask for."""
        marks = whole.marks
        assert marks is not None
        ends = np.flatnonzero(np.diff(marks[:, SERIES], append=np.inf))
        following = marks[ends] + (np.arange(marks.shape[1]) == NUMBER)
        arrived, places, _ = self.recall(whole, ends[:, None] + 1, following.T[..., None])
        oldest = np.hstack([arrived, places]).min(axis=1)
        return np.arange(len(marks)) >= np.repeat(oldest, np.diff(ends, prepend=-1))


def appended(
    history: History, oldest: int, label: Any, marks: list[float], time: float | None
) -> History:
    """With one more sample, and without those before the `oldest` that `recall` gave for it."""
    known, before, disordered, previous = history
    assert known is not None and before is not None
    kept = slice(max(oldest, 0), None)
    both = np.concatenate((known[kept], (label,))), np.concatenate((before[kept], (marks,)))
    if time is None:
        return History(*both, disordered, previous)
    return History(*both, disordered + (time < marks[CLOCK]), time)


def newest_of(history: History, series: float) -> tuple[float, float]:
    """What `labelled` knows a series' newest sample by."""
    if history.marks is None:
        return series, 0.0
    return series, history.marks[history.marks[:, SERIES].searchsorted(series, "right") - 1, NUMBER]


def labelled(history: History, sample: Sequence[float], label: Any) -> History:
    """With the label that a sample lacked. None, if it will never come, forgets the sample."""
    known, marks, *rest = history
    if known is None or marks is None:
        return history
    own = (marks[:, SERIES] == sample[0]) & (marks[:, NUMBER] == sample[1])
    if label is None:
        return history if own.all() else History(known[~own], marks[~own], *rest)
    (known := known.copy())[own] = label
    return History(known, marks, *rest)


def _totals_within(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The running total of values from 0, within each series."""
    order = np.argsort(series, kind="stable")
    totals, is_first = np.cumsum(values[order]), np.diff(series[order], prepend=np.nan) != 0
    result = np.empty_like(totals)
    result[order] = totals - np.maximum.accumulate(np.where(is_first, totals - values[order], 0))
    return result


def _numbers(marks: np.ndarray | None, series: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each series goes on from its last number."""
    if marks is None:
        return _totals_within(series, rows)
    last = marks[marks[:, SERIES].searchsorted(series, "right") - 1]
    return _totals_within(series, rows) + np.where(last[:, SERIES] == series, last[:, NUMBER], 0)


def _kind(lag: Length) -> tuple[int, bool]:
    """The mark that it is measured on, and whether in months."""
    if not isinstance(lag, str):
        return NUMBER, False
    return LOCAL if durations.is_of_the_calendar(lag) else CLOCK, bool(durations.months(lag))


def _size(lag: Length) -> float:
    return (durations.months(lag) or durations.seconds(lag)) if isinstance(lag, str) else lag


def _joined(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    return new if old is None else np.concatenate([old, new])
