"""What the regret functions return, and each run's worst window so far."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import domains

# Regret near zero is resolved relative to this share of the window's loss.
LOSS_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Worst:
    """The largest regret of any window. With several runs, each field has an entry per run.

    Attributes:
        lower: The largest regret is at least this.
        upper: The largest regret is at most this.
        start: The first sample, from 0, of a window whose regret is at least `lower`.
        converged: Whether `upper - lower <= rtol * max(|lower|, |window loss| / 100)`.
        weights: The comparator that attains `lower` in the window from `start`, `(rows, features)`.
            For a `Network` it is `w2^T w1`. None from `comparator_regret`.
        loss: The learner's loss in the window from `start`.
    """

    lower: Any
    upper: Any
    start: Any
    converged: Any
    weights: Any = dataclasses.field(default=None, compare=False, repr=False)
    loss: Any = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Consecutive windows along the last axis, with `lower <= regret <= upper` in each.

    Attributes:
        first: The start of the first of them.
        loss: The learner's total loss.
        lower: A lower bound on the regret, which can be negative.
        upper: An upper bound on the regret.
    """

    first: int
    loss: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclasses.dataclass(frozen=True)
class Regret(Windows):
    """`Windows`, and the verdict on the whole stream.

    Attributes:
        worst: The worst window, among those that start at or after the burn-in.
        domain: The set that the comparator ranged over. None is all weights.
        solves: How many convex problems were solved.
        message: Why the result is looser than asked for, and what to change. Otherwise None.
    """

    worst: Worst
    domain: domains.Domain | None
    solves: int
    message: str | None


def concatenated(parts: Sequence[Windows]) -> Windows:
    """Consecutive windows as one."""
    fields = zip(*((part.loss, part.lower, part.upper) for part in parts), strict=True)
    return Windows(parts[0].first, *(np.concatenate(field, axis=-1) for field in fields))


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

    def including(self, more: Windows, rounding: np.ndarray, burn_in: int) -> "WorstSoFar":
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

    def verdict(self, rtol: float, single: bool) -> Worst:
        """The public form. A single run has plain numbers."""
        with np.errstate(invalid="ignore"):
            allowed = rtol * np.maximum(np.abs(self.lower), LOSS_SHARE * np.abs(self.loss))
            converged = self.firm_upper - self.lower <= allowed
        fields = (self.lower, self.upper, self.start, converged, self.loss)
        weights = (
            self.weights if self.weights is None else self.weights[0 if single else ...].copy()
        )
        *plain, loss = (field.item() if single else field.copy() for field in fields)
        return dataclasses.replace(Worst(*plain), weights=weights, loss=loss)
