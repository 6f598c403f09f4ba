"""What the regret functions return, and each run's worst window so far."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import domains
from rolling_regret._core import serialise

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

    # Plain numbers for one run and arrays for several, which no static type can tell apart.
    lower: Any
    upper: Any
    start: Any
    converged: Any
    weights: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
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


def concatenate(parts: Sequence[Windows]) -> Windows:
    """Joins consecutive windows."""
    return Windows(
        first=parts[0].first,
        loss=np.concatenate([part.loss for part in parts], axis=-1),
        lower=np.concatenate([part.lower for part in parts], axis=-1),
        upper=np.concatenate([part.upper for part in parts], axis=-1),
    )


@serialise.stored("lower", "start", "loss", "upper", "firm_upper", "weights")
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
        """Makes the state before any window."""
        unknown = np.full(runs, -np.inf)
        return cls(
            lower=unknown,
            start=np.full(runs, -1),
            loss=np.zeros(runs),
            upper=unknown,
            firm_upper=unknown,
        )

    def update(self, windows: Windows, rounding: np.ndarray, burn_in: int) -> "WorstSoFar":
        """Takes in more windows. The first window with a NaN is the worst, for good."""
        skipped = max(burn_in - windows.first, 0)
        if skipped >= windows.loss.shape[1]:
            return self
        runs = np.arange(len(self.lower))
        worst = skipped + windows.lower[:, skipped:].argmax(axis=1)
        wins = ~(windows.lower[runs, worst] <= self.lower) & ~np.isnan(self.lower)
        firm_upper = windows.upper - rounding
        return self._replace(
            lower=np.where(wins, windows.lower[runs, worst], self.lower),
            start=np.where(wins, windows.first + worst, self.start),
            loss=np.where(wins, windows.loss[runs, worst], self.loss),
            upper=np.maximum(self.upper, windows.upper[:, skipped:].max(axis=1)),
            firm_upper=np.maximum(self.firm_upper, firm_upper[:, skipped:].max(axis=1)),
        )

    def has_converged(self, rtol: float) -> np.ndarray:
        """Says of each run whether its bounds are within the tolerance."""
        with np.errstate(invalid="ignore"):
            max_gap = rtol * np.maximum(np.abs(self.lower), LOSS_SHARE * np.abs(self.loss))
            return self.firm_upper - self.lower <= max_gap

    def verdict(self, rtol: float, single: bool) -> Worst:
        """Returns a copy in the public form, where a `single` run has plain numbers."""

        def export(values: np.ndarray) -> np.ndarray | float:
            """Returns a single run's number, or a copy of the array."""
            return values.item() if single else values.copy()

        weights = None
        if self.weights is not None:
            weights = self.weights.copy()
            if single:
                (weights,) = weights
        return Worst(
            lower=export(self.lower),
            upper=export(self.upper),
            start=export(self.start),
            converged=export(self.has_converged(rtol)),
            weights=weights,
            loss=export(self.loss),
        )
