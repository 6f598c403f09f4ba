"""The rows that lags may still ask for, kept so that a batch or a single row is cheap to add."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise

# The columns of a history's timestamps. They share one matrix so that an event appends to one
# array. Within a series, none of them ever decreases.
CLOCK = 0  # The row's time.
LOCAL = 1  # Its time on the local clock.
DUE = 2  # The time from which its label's delay counts.
NUMBER = 3  # Its number among its series' rows.
SERIES = 4


class SeriesRows(NamedTuple):
    """One series' labels and timestamps."""

    labels: np.ndarray
    timestamps: np.ndarray


class Singles(NamedTuple):
    """What lets a single row join a history at the cost of its own series, and not of all.

    Attributes:
        series: The series of each of the history's own rows, to search in.
        changed: The series that have had single rows. These replace the history's own rows of them.
        latest: The stream's latest `CLOCK`, `LOCAL` and `DUE`.
        due: The sorted `DUE` of the latest rows, among them all whose labels have not arrived.
    """

    series: np.ndarray
    changed: Mapping[float, SeriesRows]
    latest: list[float]
    due: np.ndarray


@serialise.stored("labels", "disordered", "previous", "leaps", "singles", timestamps="marks")
class History(NamedTuple):
    """The rows that a lag may still ask for, sorted by series and then in order.

    Attributes:
        labels: Their labels, with NaN for one that is not known yet. None before the first row.
        timestamps: `(rows, 5)`, with the columns `CLOCK` to `SERIES`.
        disordered: How many times were out of order, and have been moved to the clock's.
        previous: The last row's time, as it was given.
        leaps: How many times in a row have been far ahead of the clock, and are not believed yet.
        singles: The rows that have come singly since. A batch, or saving, first `merge`s them.
    """

    labels: np.ndarray | None = None
    timestamps: np.ndarray | None = None
    disordered: int = 0
    previous: float | None = None
    leaps: int | None = None
    singles: Singles | None = None


class RowKey(NamedTuple):
    """What identifies a row in the history."""

    series: float
    number: float


def open_for_singles(history: History) -> History:
    """Prepares a history that has rows for `get_rows` and `append_row`."""
    timestamps = history.timestamps
    if history.singles or timestamps is None:
        return history
    latest = timestamps[:, :NUMBER].max(axis=0).tolist()
    singles = Singles(timestamps[:, SERIES].copy(), {}, latest, np.sort(timestamps[:, DUE]))
    return history._replace(singles=singles)


def merge(history: History) -> History:
    """Returns the same history with all its rows in `labels` and `timestamps`."""
    singles = history.singles
    if not singles:
        return history
    assert history.labels is not None and history.timestamps is not None
    unchanged = ~np.isin(singles.series, list(singles.changed))
    parts = [SeriesRows(history.labels[unchanged], history.timestamps[unchanged])]
    parts += singles.changed.values()
    labels = np.concatenate([part.labels for part in parts])
    timestamps = np.concatenate([part.timestamps for part in parts])
    order = np.argsort(timestamps[:, SERIES], kind="stable")
    return history._replace(labels=labels[order], timestamps=timestamps[order], singles=None)


def get_rows(history: History, series: float) -> SeriesRows:
    """Gives one series' rows, of which there may be none, from a history that is open."""
    singles = history.singles
    assert singles and history.labels is not None and history.timestamps is not None
    if series in singles.changed:
        return singles.changed[series]
    own = slice(singles.series.searchsorted(series), singles.series.searchsorted(series, "right"))
    return SeriesRows(history.labels[own], history.timestamps[own])


class NewRow(NamedTuple):
    """A single row that is yet to join a history.

    Attributes:
        timestamps: Its own.
        time: Its time as given, which is behind that of its timestamps if it came late.
        earlier: Its series' rows that are still needed.
        due: What `Singles.due` is with it.
    """

    timestamps: list[float]
    time: float | None
    earlier: SeriesRows
    due: np.ndarray


def append_row(history: History, row: NewRow, label: float | np.ndarray) -> History:
    """Adds one row to a history that is open."""
    singles = history.singles
    assert singles
    own = SeriesRows(
        np.concatenate((row.earlier.labels, np.asarray((label,)))),
        np.concatenate((row.earlier.timestamps, (row.timestamps,))),
    )
    changed = {**singles.changed, row.timestamps[SERIES]: own}
    singles = Singles(singles.series, changed, row.timestamps[:NUMBER], row.due)
    if row.time is None:
        return history._replace(singles=singles)
    disordered = history.disordered + (row.time < row.timestamps[CLOCK])
    return History(history.labels, history.timestamps, disordered, row.time, None, singles)


def set_label(history: History, key: RowKey, label: float | np.ndarray) -> History:
    """Fills in the label of a row that was added without one."""
    history = open_for_singles(history)
    if not history.singles:
        return history
    rows = get_rows(history, key.series)
    labels = rows.labels.copy()
    labels[rows.timestamps[:, NUMBER] == key.number] = label
    changed = {**history.singles.changed, key.series: SeriesRows(labels, rows.timestamps)}
    return history._replace(singles=history.singles._replace(changed=changed))


def forget_row(history: History, key: RowKey) -> History:
    """Drops a row whose label will never come."""
    history = merge(history)
    timestamps = history.timestamps
    if history.labels is None or timestamps is None:
        return history
    others = (timestamps[:, SERIES] != key.series) | (timestamps[:, NUMBER] != key.number)
    if not others.any():  # The clock is read from the last row.
        return history
    return history._replace(labels=history.labels[others], timestamps=timestamps[others])


def count_series(history: History) -> int:
    """Counts the series that have had a row. Each one's first came in a batch."""
    if history.timestamps is None:
        return 0
    return len(np.unique(history.timestamps[:, SERIES]))
