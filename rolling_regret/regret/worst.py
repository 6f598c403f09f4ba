"""Each run's worst window so far: all that one segment hands to the next."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rolling_regret.regret import outcome

# Regret near zero is resolved relative to this share of the window's loss.
LOSS_SHARE = 0.01


class WorstSoFar(NamedTuple):
    """Per run: bounds on the largest regret, and the start and loss of its window.

    `firm_upper` is the upper bound without the part that is only rounding. `weights`, if they are
    kept, attain `lower`.
    """

    lower: np.ndarray
    start: np.ndarray
    loss: np.ndarray
    upper: np.ndarray
    firm_upper: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def empty(cls, runs: int) -> "WorstSoFar":
        none = np.full(runs, -np.inf)
        return cls(none, np.full(runs, -1), np.zeros(runs), none, none)

    def including(self, more: outcome.Windows, rounding: np.ndarray, burn_in: int) -> "WorstSoFar":
        """With more windows. The first window with a NaN is the worst, for good."""
        skipped = max(burn_in - more.first, 0)
        if skipped >= more.loss.shape[1]:
            return self
        runs, place = np.arange(len(self.lower)), skipped + more.lower[:, skipped:].argmax(axis=1)
        wins = ~(more.lower[runs, place] <= self.lower) & ~np.isnan(self.lower)
        return WorstSoFar(
            np.where(wins, more.lower[runs, place], self.lower),
            np.where(wins, more.first + place, self.start),
            np.where(wins, more.loss[runs, place], self.loss),
            np.maximum(self.upper, more.upper[:, skipped:].max(axis=1)),
            np.maximum(self.firm_upper, (more.upper - rounding)[:, skipped:].max(axis=1)),
            self.weights,
        )

    def verdict(self, rtol: float, single: bool) -> outcome.Worst:
        """The public form. A single run has plain numbers."""
        with np.errstate(invalid="ignore"):
            allowed = rtol * np.maximum(np.abs(self.lower), LOSS_SHARE * np.abs(self.loss))
            converged = self.firm_upper - self.lower <= allowed
        fields = (self.lower, self.upper, self.start, converged, self.loss)
        weights = (
            self.weights if self.weights is None else self.weights[0 if single else ...].copy()
        )
        *plain, loss = (field.item() if single else field.copy() for field in fields)
        return dataclasses.replace(outcome.Worst(*plain), weights=weights, loss=loss)
