"""Solves single lengths, and bounds the lengths between them. It takes any convex loss.

Above: a window cut in two has no more regret than its parts, since each may choose its own weights.
Below: the weights that beat the learner in one window also give a bound when that grows or shrinks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data.batch import Batch
from rolling_regret.regret import bounds, segments, streaming, windows
from rolling_regret.regret.curve.results import CurveBounds
from rolling_regret.regret.solvers import problem

_EPS = 2.0**-52
_FIRST_SHARED_LIMIT = 256  # All lengths up to this share one compilation.
_SHARED_RANGE = 8  # So do those within each further factor of this.


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The single lengths of one stream.

    Attributes:
        options: What to certify, for any window.
        batch: The stream's rows.
    """

    options: streaming.Options
    batch: Batch

    @functools.cached_property
    def initial_losses(self) -> np.ndarray:
        """Each sample's loss at the initial weights."""
        losses = self._bound_losses(np.asarray(self._segment.initial_weights()))
        if not np.isfinite(losses).all():
            raise segments.make_overflow_error(self.options.comparator.model)
        return losses

    def begin(self, curve: CurveBounds) -> None:
        """Takes the bounds that need no solve. Needs x64."""
        for run in range(len(curve.losses)):
            _stretch_window(curve, run, 0, 0, self.initial_losses)
        if self.options.comparator.model.score_loss.nonnegative:
            for length in self._powers_of_two:
                most = windows.window_sums(curve.losses, length, axis=1).max(axis=1)
                largest = np.abs(curve.losses).max(axis=1)
                curve.upper[:, length] = most + _EPS * length**2 * largest
        _join_windows(curve, self._powers_of_two)

    def climb(
        self, curve: CurveBounds, budget: int, max_lengths: float, report: Callable[[float], None]
    ) -> int:
        """Solves loose lengths, evenly spread on a logarithmic scale, and returns the solves."""
        logs = np.log(np.maximum(curve.lengths, 1))
        distances = np.where(curve.lengths >= curve.shortest, np.inf, 0)
        solved: list[int] = []
        solves = 0
        while solves < budget and len(solved) < max_lengths:
            is_loose = ~curve.converged().all(axis=0) & (distances > 0)
            if not is_loose.any():
                break
            report(len(solved) / min(max_lengths, len(solved) + is_loose.sum()))
            length = int(np.where(is_loose, distances, 0).argmax())
            # A loss that can be negative has no bound on what lies between, until one sample has.
            if solved and np.isinf(curve.upper[:, is_loose]).any() and 1 not in solved:
                length = 1
            solves += self._solve(curve, length, budget - solves)
            solved.append(length)
            distances = np.minimum(distances, np.abs(logs - math.log(length)))
        _join_windows(curve, sorted({*solved, *self._powers_of_two}))
        return solves

    def _solve(self, curve: CurveBounds, length: int, budget: int) -> int:
        """Certifies the worst window of one length, and returns the solves, at least 1."""
        limit = _FIRST_SHARED_LIMIT
        while limit < length:
            limit *= _SHARED_RANGE
        longest = min(limit, max(chunks.next_power_of_two(curve.samples), _FIRST_SHARED_LIMIT))
        options = dataclasses.replace(
            self.options,
            window=length,
            padded_window=longest + 1,
            max_solves=min(budget, self.options.budget),
        )
        state = streaming.TrackerState()
        state, _ = streaming.update(options, state, curve.losses, self.batch.chunk)
        found = streaming.result(options, state)
        worst = found.worst
        assert worst.weights is not None
        curve.upper[:, length] = np.minimum(curve.upper[:, length], worst.upper)
        for run, start in enumerate(worst.start.tolist()):
            curve.attain(run, np.array([length]), worst.start[[run]], worst.lower[[run]])
            losses = self._bound_losses(worst.weights[run] * options.comparator.gain)
            _stretch_window(curve, run, start, start + length, losses)
        _join_windows(curve, [length])
        return max(found.solves, 1)

    @property
    def _powers_of_two(self) -> list[int]:
        return [2**power for power in range(self.batch.size.bit_length())]

    @functools.cached_property
    def _segment(self) -> problem.SegmentData:
        comparator = self.options.comparator
        capacity = max(chunks.next_power_of_two(self.batch.size), _FIRST_SHARED_LIMIT)
        return problem.segment_data(
            comparator.model, comparator.domain, self.batch, 1, capacity, capacity
        )

    def _bound_losses(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(bounds.bound_sample_losses(self._segment, weights))[: self.batch.size]


def _stretch_window(curve: CurveBounds, run: int, start: int, end: int, theirs: np.ndarray) -> None:
    """Attains every length with fixed weights' losses, from one end of a window or the other."""
    ours = curve.losses[run]
    lengths = curve.lengths[1:]
    forwards = np.r_[start : curve.samples, np.arange(start)[::-1]]
    backwards = np.r_[np.arange(end)[::-1], end : curve.samples]
    for order in (forwards, backwards):
        sizes = np.cumsum(np.abs(ours[order]) + np.abs(theirs[order]))
        lower = np.cumsum((ours - theirs)[order]) - _EPS * (lengths + 2) * sizes
        curve.attain(run, lengths, np.minimum.accumulate(order), lower)


def _join_windows(curve: CurveBounds, lengths: list[int]) -> None:
    """Bounds each longer window by its two parts, of which one has one of these lengths."""
    upper = curve.upper
    for length in lengths:
        part = upper[:, length, None]
        rest = upper[:, 1 : upper.shape[1] - length]
        joined = part + rest + _EPS * (np.abs(part) + np.abs(rest))
        upper[:, length + 1 :] = np.minimum(upper[:, length + 1 :], joined)
