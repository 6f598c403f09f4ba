"""What was known when each sample came: which labels had arrived, and the ones of a while ago.

A length is a number of samples, or a duration such as "24h". With a delay of 24h, a label arrives
just in time for a sample that is 24 hours later than its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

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
    disordered: int = 0


class Past(NamedTuple):
    """What was known at each of n samples.

    Attributes:
        outstanding: `(n + 1,)`: how many earlier labels had not arrived; and last, how many still
            have not.
        labels: `(n, lags[, outputs])`: the label of so long before, or the newest that had arrived
            if that one had not. NaN if the stream was not yet so old.
    """

    clock: np.ndarray | None
    outstanding: np.ndarray
    labels: np.ndarray


class Lookback:
    """Finds the newest label that has arrived, and the label of each lag."""

    def __init__(self, delay: Length, lags: Sequence[Length]) -> None:
        lengths = [delay if isinstance(delay, str) else delay + 1, *lags]
        self._steps = np.array([1 if isinstance(x, str) else x for x in lengths])
        self._spans = np.array([durations.seconds(x) if isinstance(x, str) else 0 for x in lengths])
        self._timed = bool(self._spans.any())

    def recall(self, history: History, place: Any, now: Any) -> tuple[np.ndarray, np.ndarray]:
        """For the sample at a place in the history and a time: numbers, or `(n, 1)` arrays.

        Returns:
            The places of the newest arrived label and of each lag's; and the lags' labels.
        """
        assert history.labels is not None
        places = place - self._steps
        if self._timed and history.clock is not None:
            places = np.minimum(places, history.clock.searchsorted(now - self._spans, "right") - 1)
        places = np.minimum(places, places[..., :1])
        labels = history.labels.take(places[..., 1:], axis=0, mode="clip")
        labels[places[..., 1:] < 0] = np.nan
        return places, labels

    def update(
        self, history: History, labels: np.ndarray, times: np.ndarray | None
    ) -> tuple[History, Past]:
        """The history after some more samples, at least one, and what was known at each."""
        known, clock, now = _joined(history.labels, labels.astype(np.float64)), None, None
        own, disordered = np.arange(len(known) - len(labels), len(known) + 1), history.disordered
        if times is not None:
            clock = np.maximum.accumulate(_joined(history.clock, times))
            now = clock.take(own[:, None], mode="clip")
            disordered += int(np.sum(times < clock[own[0] :]))
        whole = History(known, clock, disordered)
        places, lagged = self.recall(whole, own[:, None], now)
        past = Past(None if clock is None else clock[own[0] :], own - 1 - places[:, 0], lagged[:-1])
        kept = slice(max(places[-1].min(), 0), None)
        return History(
            known[kept].copy(), None if clock is None else clock[kept].copy(), disordered
        ), past


def appended(history: History, oldest: int, label: Any, time: float | None) -> History:
    """With one more sample, and without those before the `oldest` that `recall` gave for it."""
    assert history.labels is not None
    kept, (_, clock, disordered) = slice(max(oldest, 0), None), history
    if clock is None or time is None:
        clock = None
    else:
        disordered += bool(time < clock[-1])
        clock = np.concatenate((clock[kept], (max(time, clock[-1]),)))
    return History(np.concatenate((history.labels[kept], (label,))), clock, disordered)


def usual_delay(delay: Length, spacing: float | None) -> int:
    """A delay in samples, also if it is by the clock."""
    if not isinstance(delay, str):
        return delay
    assert spacing
    return max(durations.samples(delay, spacing) - 1, 0)


def _joined(old: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    return new if old is None else np.concatenate([old, new])
