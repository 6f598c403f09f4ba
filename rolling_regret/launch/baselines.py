"""Predictors that ignore the features. A learner that cannot beat them has learnt nothing."""

import numpy as np

from rolling_regret.results import files

NAMES = ("last_label", "running_guess")


class Baselines:
    """Repeats the last known label; and guesses the majority class, or the mean, so far."""

    def __init__(self, num_classes: int | None, delay: int) -> None:
        self._classifies = num_classes is not None
        self._counts = np.zeros(num_classes or 1, np.int64)
        self._total = np.zeros(1)
        # Guesses that are made but not yet due, as their labels have not arrived.
        self._waiting = np.zeros((len(NAMES), delay + 1))

    def update(self, labels: np.ndarray) -> np.ndarray:
        """Each baseline's prediction for each sample, made before its label was known."""
        after = self._majority(labels) if self._classifies else self._mean(labels)
        guesses = np.hstack([self._waiting, [labels, after]])
        self._waiting = guesses[:, len(labels) :]
        return guesses[:, : len(labels)]

    def _mean(self, labels: np.ndarray) -> np.ndarray:
        totals = np.cumsum(np.append(self._total, labels))[1:]
        counts = self._counts + 1 + np.arange(len(labels))
        self._total, self._counts = totals[-1:], counts[-1:]
        return totals / counts

    def _majority(self, labels: np.ndarray) -> np.ndarray:
        """The class that was first to reach the highest count."""
        order = np.argsort(labels, kind="stable")
        earlier = np.empty(len(labels), np.int64)
        earlier[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
        counts = np.append(self._counts.max(), self._counts[labels] + earlier + 1)
        record = counts[1:] > np.maximum.accumulate(counts)[:-1]
        latest = np.maximum.accumulate(record * np.arange(1, len(labels) + 1))
        self._counts = self._counts + np.bincount(labels, minlength=len(self._counts))
        return np.append(self._waiting[1, -1], labels)[latest]

    def to_arrays(self) -> files.Arrays:
        return {"counts": self._counts, "total": self._total, "waiting": self._waiting}

    def restore(self, arrays: files.Arrays) -> None:
        self._counts, self._total, self._waiting = map(arrays.__getitem__, self.to_arrays())
