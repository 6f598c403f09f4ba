"""What first-order solves leave behind, for later solves on the same segment to start from."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret.regret.solvers import problem
from rolling_regret.regret.solvers.problem import Start

_FIRST_STEP_SIZE = 0.1
_MAX_RECENT = 16


class _RecentSolve(NamedTuple):
    """A solve's first sample, and the weights and the dual step size that it ended with."""

    first: int
    weights: np.ndarray
    step_size: float


class WarmStarts(NamedTuple):
    """Each sample's latest dual point, and the latest solves, from the oldest on."""

    dual: np.ndarray
    recent: tuple[_RecentSolve, ...]

    def nearest(self, offset: int, length: int) -> Start:
        """Returns the start for a solve on `length` rows from `offset`."""
        solve = min(reversed(self.recent), key=lambda solve: abs(solve.first - offset))
        return Start(solve.weights, self.dual[:, offset : offset + length], solve.step_size)

    def remember(self, samples: slice, offset: int, end: Start) -> "WarmStarts":
        """Adds the end of a solve on these samples, whose dual point begins at row `offset`."""
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(end)):
            return self
        dual = self.dual.copy()
        dual[:, samples] = np.asarray(end.dual)[:, samples.start - offset : samples.stop - offset]
        latest = _RecentSolve(samples.start, np.array(end.weights, float), float(end.step_size))
        return WarmStarts(dual, (*self.recent, latest)[-_MAX_RECENT:])


def init(segment: problem.SegmentData) -> WarmStarts:
    """Makes the starts before any solve."""
    weights, dual = jax.device_get(_first_point(segment))
    # It lies far before the segment, so that any real solve is nearer.
    return WarmStarts(dual, (_RecentSolve(-dual.shape[1], weights, _FIRST_STEP_SIZE),))


@jax.jit
def _first_point(segment: problem.SegmentData) -> tuple[jax.Array, jax.Array]:
    """Returns the initial weights, and the flattest dual point that is known."""
    weights = segment.initial_weights()
    whole, _ = segment.cut(0, segment.capacity)
    return weights, whole.loss.resting_dual(whole.rows.scores(weights), segment.labels)


def merge(
    before: WarmStarts | None, lanes: Sequence[WarmStarts | None], firsts: Sequence[int]
) -> WarmStarts | None:
    """Joins the warm starts of lanes that began from `before`, each from its first sample on."""
    known = [(warm, first) for warm, first in zip(lanes, firsts, strict=True) if warm]
    if not known:
        return None
    (earliest, _), *later = known
    dual = earliest.dual.copy()
    for warm, first in later:
        dual[:, first:] = warm.dual[:, first:]
    solves: list[_RecentSolve] = []
    if before:
        solves += before.recent
    for warm, _ in known:
        solves += warm.recent[-(_MAX_RECENT // len(known)) :]
    distinct = {id(solve): solve for solve in solves}
    return WarmStarts(dual, tuple(distinct.values())[-_MAX_RECENT:])
