"""The regret curve, and what is known of it while it is being found."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import domains
from rolling_regret.regret.results import LOSS_SHARE

# Stands for infinity where sums of opposite infinities would otherwise be NaN.
HUGE = 1e200


class Peak(NamedTuple):
    """The largest regret over the root of its window's length. Several runs have an entry each.

    Attributes:
        lower: It is at least this.
        upper: It is at most this.
        window: The length of a window that attains `lower`.
        start: That window's first sample.
    """

    # Plain numbers for one run and arrays for several, which no static type can tell apart.
    lower: Any
    upper: Any
    window: Any
    start: Any


@dataclasses.dataclass(frozen=True)
class RegretCurve:
    """For each window length, `lower <= the largest regret of any window that long <= upper`.

    The lengths are on the last axis. With several runs, each has a row.

    Attributes:
        window: The lengths, from the shortest to the whole stream.
        lower: The window from `start` has at least this regret.
        upper: No window has more regret than this.
        start: The first sample, from 0, of that window.
        converged: Whether `upper - lower <= rtol * max(|lower|, |that window's loss| / 100)`.
        domain: The set that the comparator ranged over. None is all weights.
        solves: How many convex problems were solved.
        message: Why some intervals are wider than asked for, and what to change. Otherwise None.
    """

    window: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray
    converged: np.ndarray
    domain: domains.Domain | None
    solves: int
    message: str | None

    def peak(self) -> Peak:
        """Finds the least c such that no window of any of these lengths N has more than c √N."""
        roots = np.sqrt(self.window)
        ratios = self.lower / roots
        index = ratios.argmax(axis=-1)
        start = np.take_along_axis(self.start, index[..., None], axis=-1)[..., 0]
        peak = Peak(ratios.max(-1), (self.upper / roots).max(-1), self.window[index], start)
        if self.lower.ndim > 1:
            return peak
        return Peak._make(value.item() for value in peak)


class CurveBounds:
    """The best bounds so far. Each array has a row for each run, and is indexed by the length.

    Args:
        losses: The learners' finite losses, `(runs, samples)`.
        shortest: The shortest length that is wanted.
        rtol: How tight the bounds are to be.
        negligible: A gap of so much per sample counts as none.
    """

    def __init__(self, losses: np.ndarray, shortest: int, rtol: float, negligible: float) -> None:
        runs, self.samples = losses.shape
        self.losses = losses
        self.shortest = shortest
        self.rtol = rtol
        self.lengths = np.arange(self.samples + 1)
        self.lower = np.full((runs, self.samples + 1), -HUGE)
        self.upper = np.full((runs, self.samples + 1), np.inf)
        self.start = np.zeros((runs, self.samples + 1), np.int64)
        self._totals = np.pad(np.cumsum(losses, axis=1), ((0, 0), (1, 0)))
        self._negligible = negligible * self.lengths

    def attain(self, run: int, lengths: np.ndarray, starts: np.ndarray, lower: np.ndarray) -> None:
        """Takes in windows whose regret is at least `lower`."""
        better = lower > self.lower[run, lengths]
        lengths = lengths[better]
        lower = lower[better]
        np.maximum.at(self.lower[run], lengths, lower)
        best = lower == self.lower[run, lengths]
        self.start[run, lengths[best]] = starts[better][best]

    def allowed_gaps(self) -> np.ndarray:
        """Returns the widest interval that counts as converged."""
        return self._scale_gaps(self._worst_losses())

    def wanted_gaps(self) -> np.ndarray:
        """Returns gaps to aim for, which hold though a window of less loss may become the worst."""
        usual = np.abs(self._totals[:, -1:]) / self.samples * self.lengths
        return self._scale_gaps(np.minimum(self._worst_losses(), usual))

    def converged(self) -> np.ndarray:
        """Says of each run and length whether its interval is narrow enough."""
        return self.upper - self.lower <= self.allowed_gaps()

    def _worst_losses(self) -> np.ndarray:
        before = np.take_along_axis(self._totals, self.start, axis=1)
        return np.abs(np.take_along_axis(self._totals, self.start + self.lengths, axis=1) - before)

    def _scale_gaps(self, losses: np.ndarray) -> np.ndarray:
        regrets = np.where(self.lower > -HUGE, np.abs(self.lower), 0)
        return np.maximum(self.rtol * np.maximum(regrets, LOSS_SHARE * losses), self._negligible)
