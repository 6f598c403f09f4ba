"""What was known when each sample came: which labels had arrived, and the ones of a while ago.

A length is a number of samples, or a duration such as "24h". With a delay of 24h, a label arrives
just in time for a sample that is 24 hours later than its own.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import durations

Length: TypeAlias = int | str


class History(NamedTuple):
    """The latest samples, as far back as may still be asked for. None before the first.

    Attributes:
        clock: Their times, each raised to the latest one so far.
        disordered: How many times have been raised.
    """

    labels: np.ndarray | None = None
    clock: np.ndarray | None = None
    disordered: np.ndarray | None = None


class Past(NamedTuple):
    """What was known at each of n samples.

    Attributes:
        outstanding: `(n + 1,)`: how many earlier labels had not arrived; and last, how many still
            have not.
        labels: For each lag, the label of so long before, or the newest that had arrived if that
            one had not. NaN if the stream was not yet so old.
    """

    clock: np.ndarray | None
    outstanding: np.ndarray
    labels: list[np.ndarray]


def update(
    history: History,
    labels: np.ndarray,
    times: np.ndarray | None,
    delay: Length,
    lags: Sequence[Length],
) -> tuple[History, Past]:
    """The history after some more samples, at least one, and what was known at each."""
    known = _joined(history.labels, labels.astype(np.float64))
    rows, clock, disordered = np.arange(len(known) - len(labels), len(known) + 1), None, None
    if times is not None:
        clock = np.maximum.accumulate(_joined(history.clock, times))
        before = 0 if history.disordered is None else history.disordered
        disordered = np.asarray(before + np.sum(times < clock[rows[0] :]))

    def newest(length: Length) -> np.ndarray:
        """The newest sample that is so much older than each one, and than the next to come."""
        if not isinstance(length, str):
            return rows - length
        assert clock is not None
        now = clock[np.minimum(rows, len(clock) - 1)]
        return np.searchsorted(clock, now - durations.seconds(length), side="right") - 1

    arrived = newest(delay if isinstance(delay, str) else delay + 1)
    wanted = [np.minimum(newest(lag), arrived) for lag in lags]
    none = np.full((1, *known.shape[1:]), np.nan)
    found = [np.concatenate([known, none])[np.maximum(x[:-1], -1)] for x in wanted]
    kept = slice(max(min(x[-1] for x in (arrived, *wanted)), 0), None)
    after = History(known[kept].copy(), None if clock is None else clock[kept].copy(), disordered)
    return after, Past(None if clock is None else clock[rows[0] :], rows - 1 - arrived, found)


def usual_delay(delay: Length, spacing: float | None) -> int:
    """A delay in samples, also if it is by the clock."""
    if not isinstance(delay, str):
        return delay
    assert spacing
    return max(durations.samples(delay, spacing) - 1, 0)


def _joined(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    return new if old is None else np.concatenate([old, new])
