"""Branch and bound on the plane of windows' starts and ends.

The plane is cut into square boxes, whose width halves at each level. A quarter of a box is settled
once none of its windows can beat the worst of its length by more than the tolerance.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret.regret import bounds
from rolling_regret.regret.curve import halves, tiles
from rolling_regret.regret.curve.results import HUGE, CurveBounds
from rolling_regret.regret.segments import SegmentProblems

_EPS = 2.0**-52
_MIN_CORE_WIDTHS = 2  # A box whose core is shorter than so many widths is split unseen.
_MIN_BOXES = 64  # So is a level with fewer, which would leave its batches mostly empty.
_LONG_CORE_WIDTHS = 64  # Splitting a box whose core is this long hardly changes that core.
_GAP_SHARE = 1 / 8  # Of the tolerance, for an anchor that is not quite its core's optimum.
_SLAB_NUMBERS = 2**21  # The entries of the arrays that are worked on at once.


class _Level(NamedTuple):
    """Open boxes. Each core runs from the sample `first` to before `end`, on the boxes' grid."""

    first: np.ndarray
    end: np.ndarray
    anchors: np.ndarray

    @property
    def samples(self) -> np.ndarray:
        """The cores' lengths. They are 0 or less for a box on the plane's diagonal."""
        return self.end - self.first


class _Slab(NamedTuple):
    """Some boxes of a level, with bounds on their optima."""

    boxes: _Level
    optima: halves.BoxBounds


@dataclasses.dataclass(frozen=True)
class BoxSearch:
    """The search through one stream's windows.

    Attributes:
        problems: The stream, as one segment with a window of one sample.
        curve: The bounds, which the search narrows.
        report: Is told which share of the levels is done.
    """

    problems: SegmentProblems
    curve: CurveBounds
    report: Callable[[float], None]

    def run(self, budget: int) -> int:
        """Settles all windows, or as many as `budget` solves do. Returns the solves. Needs x64."""
        curve = self.curve
        width = chunks.next_power_of_two(curve.samples + 1)
        levels = width.bit_length()
        initial = np.asarray(self.problems.segment.initial_weights(), np.float64)
        level = _Level(np.array([0, width]), np.array([0, 0]), np.stack([initial] * 2))
        upper = np.full_like(curve.upper, -np.inf)
        solves = 0
        while True:
            level = pytrees.take(level, np.argsort(level.samples, kind="stable"))
            # This level and the next have at most five times this one's boxes.
            is_last = width == 1 or solves + 5 * len(level.first) > budget
            is_due = (level.samples >= _MIN_CORE_WIDTHS * width) | (width == 1)
            is_due &= is_last or len(level.first) >= _MIN_BOXES
            due = pytrees.take(level, is_due)
            solves += len(due.first)
            due, is_open = self._settle(due, width, upper, is_last)
            self.report(1 - (width.bit_length() - 1) / levels)
            if is_last:
                break
            unseen = _borrow_anchors(pytrees.take(level, ~is_due), due)
            is_open = np.concatenate([np.ones((len(unseen.first), 2, 2), bool), is_open])
            width //= 2
            level = self._split(
                _Level(*map(np.concatenate, zip(unseen, due, strict=True))), is_open, width
            )
        if not is_due.all():
            upper[:, : level.samples[~is_due].max() + 2 * width - 1] = np.inf
        wanted = slice(curve.shortest, None)
        upper += 8 * _EPS * np.abs(np.where(np.isfinite(upper), upper, 0))
        upper[upper > HUGE / 4] = np.inf
        curve.upper[:, wanted] = np.minimum(curve.upper, upper)[:, wanted]
        return solves

    @functools.cached_property
    def _initial_losses(self) -> np.ndarray:
        segment = self.problems.segment
        return np.asarray(bounds.bound_sample_losses(segment, segment.initial_weights()))

    def _split(self, boxes: _Level, is_open: np.ndarray, width: int) -> _Level:
        """Makes boxes of this width from the open quarters that hold a window that is wanted."""
        parent, far_left, far_right = np.nonzero(is_open)
        first = boxes.first[parent] - width * far_left
        end = boxes.end[parent] + width * far_right
        longest = np.minimum(end + width - 1, self.curve.samples) - np.maximum(first - width + 1, 0)
        exists = (first >= 0) & (end <= self.curve.samples) & (longest >= self.curve.shortest)
        return pytrees.take(_Level(first, end, boxes.anchors[parent]), exists)

    def _settle(
        self, boxes: _Level, width: int, upper: np.ndarray, is_last: bool
    ) -> tuple[_Level, np.ndarray]:
        """Bounds the boxes, and raises `upper` to their settled quarters' bounds.

        Returns:
            The boxes with their new anchors, and which of their quarters are still open.
        """
        curve = self.curve
        if not len(boxes.first):
            return boxes, np.zeros((0, 2, 2), bool)
        slabs = self._bound_optima(boxes, width)
        # All lower bounds come first, as each one may settle any box.
        limits = self._find_limits(width)
        for slab in slabs:
            for run, own_limits in enumerate(limits):
                self._attain(run, slab, own_limits)
        limits = self._find_limits(width)
        gaps = curve.wanted_gaps().min(axis=0)
        is_open = [self._judge(slab, limits, gaps, upper, is_last) for slab in slabs]
        anchors = np.concatenate([slab.optima.anchors for slab in slabs])
        return boxes._replace(anchors=anchors), np.concatenate(is_open)

    def _bound_optima(self, boxes: _Level, width: int) -> list[_Slab]:
        segment = self.problems.segment
        gaps = _GAP_SHARE * self.curve.wanted_gaps().min(axis=0)
        count = max(_SLAB_NUMBERS // max(segment.size**2, 2 * width, min(width, 32) ** 2), 1)
        slabs = []
        for first in range(0, len(boxes.first), count):
            part = pytrees.take(boxes, slice(first, first + count))
            initial = _sum_cores(self._initial_losses, part, width)
            posed = halves.Boxes(
                part.first, part.samples, part.anchors, initial, gaps[part.samples]
            )
            optima = halves.bound_boxes(segment, posed, width)
            if optima.non_convex:
                raise self.problems.convexity_error()
            slabs.append(_Slab(part, optima))
        return slabs

    def _find_limits(self, width: int) -> np.ndarray:
        """Returns the regret up to which a window of each length is of no more interest."""
        curve = self.curve
        limits = curve.lower + curve.wanted_gaps() * (1 - 1e-6)
        limits[:, : curve.shortest] = 4 * HUGE
        return np.pad(limits, ((0, 0), (0, 2 * width)), constant_values=4 * HUGE)

    def _attain(self, run: int, slab: _Slab, limits: np.ndarray) -> None:
        """Raises a run's lower bounds to the regret against the boxes' anchors."""
        boxes = slab.boxes
        terms = self._subtract_optima(run, boxes, slab.optima.upper, rounding=-1)
        picks = tiles.pick_windows(terms, self._find_tilts(boxes, terms.shape[-1], limits))
        exists = picks.sums > -HUGE / 4
        lengths = boxes.samples[:, None] + picks.left + picks.right
        starts = boxes.first[:, None] - picks.left
        self.curve.attain(run, lengths[exists], starts[exists], picks.sums[exists])

    def _judge(
        self, slab: _Slab, limits: np.ndarray, gaps: np.ndarray, upper: np.ndarray, is_last: bool
    ) -> np.ndarray:
        """Says which quarters are open for any run, and raises `upper` to the others' bounds."""
        boxes = slab.boxes
        width = slab.optima.lower.shape[-1]
        # Where even a long core's own optimum is in doubt, narrower boxes would be no tighter.
        doubt = (slab.optima.upper - slab.optima.lower)[:, :, 0].sum(axis=1)
        is_final = (boxes.samples >= _LONG_CORE_WIDTHS * width) & ~(doubt <= gaps[boxes.samples])
        is_final |= is_last
        lengths = boxes.samples[:, None] + np.arange(2 * width)
        exists = lengths[:, :-1] <= self.curve.samples
        is_open = np.zeros((len(lengths), 2, 2), bool)
        for run, own_limits in enumerate(limits):
            terms = self._subtract_optima(run, boxes, slab.optima.lower, rounding=1)
            tilts = self._find_tilts(boxes, width, own_limits)
            verdict = tiles.judge_boxes(terms, tilts, own_limits[lengths], is_final)
            np.maximum.at(upper[run], lengths[:, :-1][exists], verdict.bounds[exists])
            is_open |= verdict.is_open
        return is_open

    def _subtract_optima(
        self, run: int, boxes: _Level, optima: np.ndarray, rounding: int
    ) -> np.ndarray:
        """Gives the terms of a run's regret, rounded up or down, or -inf where no window is."""
        losses = self.curve.losses[run]
        width = optima.shape[-1]
        further = np.arange(width)
        rows = np.stack([boxes.first[:, None] - further, boxes.end[:, None] - 1 + further], axis=1)
        terms = losses.take(rows, mode="clip")
        sizes = np.abs(terms)
        terms[:, :, 0] = _sum_cores(losses, boxes, width)[:, None] / 2
        sizes[:, :, 0] = _sum_cores(np.abs(losses), boxes, width)[:, None] / 2
        optima = np.clip(optima, -HUGE, HUGE)
        share = rounding * _EPS * (boxes.samples[:, None, None] + 2 * width + 8)
        regrets = np.cumsum(terms, -1) - optima + share * (np.cumsum(sizes, -1) + np.abs(optima))
        return np.where((rows >= 0) & (rows < len(losses)), regrets, -np.inf)

    def _find_tilts(self, boxes: _Level, width: int, limits: np.ndarray) -> np.ndarray:
        """Returns the limits' slope across each box's lengths, or 0 where they are unknown."""
        shortest = self.curve.shortest
        low = np.clip(boxes.samples, shortest, self.curve.samples)
        high = np.clip(boxes.samples + 2 * width - 2, shortest, self.curve.samples)
        is_known = np.minimum(limits[low], limits[high]) > -HUGE / 4
        return np.where(is_known, (limits[high] - limits[low]) / np.maximum(high - low, 1), 0)


def _sum_cores(values: np.ndarray, boxes: _Level, width: int) -> np.ndarray:
    """Sums the values in each core, from whole blocks of `width`. Nothing is subtracted."""
    blocks = np.append(values[: len(values) // width * width].reshape(-1, width).sum(axis=1), 0)
    # `reduceat` also sums between the cores. In descending order there is nothing between them.
    order = np.argsort(-boxes.first)
    edges = np.column_stack([boxes.first, boxes.end])[order] // width
    totals = np.empty(len(order))
    totals[order] = np.add.reduceat(blocks, edges.ravel())[::2]
    return totals


def _borrow_anchors(unseen: _Level, seen: _Level) -> _Level:
    """Gives each box that is split unseen the anchor of the shortest core that starts with it."""
    firsts, shortest = np.unique(seen.first, return_index=True)
    if not len(firsts):
        return unseen
    nearest = np.searchsorted(firsts, unseen.first).clip(max=len(firsts) - 1)
    return unseen._replace(anchors=seen.anchors[shortest[nearest]])
