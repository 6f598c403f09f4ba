"""The state of a search for one segment's optima, and how the device's answers enter it.

All runs share one pair of bounds on each window's optimum. `tightening` says how tight those must
be, and `schedule` chooses the problems to solve. That choice is all that the host does.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret.regret import anchors, segments
from rolling_regret.regret import bounds as bounds_lib
from rolling_regret.regret.solvers import batches, warm_starts

_CALLBACK: contextvars.ContextVar[Callable[[int], None]] = contextvars.ContextVar(
    "callback", default=lambda solves: None
)


@contextlib.contextmanager
def watch_solves(callback: Callable[[int], None]) -> Iterator[None]:
    """Calls back after each batch of solves in this thread, with the number in that segment so far.

    The callback may raise. A tracker is then as it was before the call that was abandoned.
    """
    token = _CALLBACK.set(callback)
    try:
        yield
    finally:
        _CALLBACK.reset(token)


def report_progress(solves: int) -> None:
    """Tells the watcher, if there is one."""
    _CALLBACK.get()(solves)


class Search(NamedTuple):
    """A search in progress. The functions that advance it take one and return the next.

    Attributes:
        problems: The segment's problems.
        budget: The maximum number of solves.
        candidates: Window losses, `(runs, windows)`; -inf for windows that cannot be the worst.
        bounds: What is known of the optima, on the device.
        witnesses: Per run, the weights behind its largest regret so far. None before any solve.
        min_group_width: Per window, the fewest windows in a group that it was solved in.
        failures: Per window, how many solvers failed on it alone.
        warm: What earlier solves leave for later ones to start from.
        solves: The number of solves so far. A traced search does not count them.
        non_convex: Whether a traced search saw the loss violate convexity. Any other raises.
    """

    problems: segments.SegmentProblems
    budget: int
    candidates: np.ndarray
    bounds: bounds_lib.Bounds
    witnesses: tuple[np.ndarray | None, ...]
    min_group_width: np.ndarray
    failures: np.ndarray
    warm: warm_starts.WarmStarts | None = None
    solves: int = 0
    non_convex: jax.Array | bool = False

    @property
    def window(self) -> int:
        """The number of samples in a window."""
        return self.problems.window

    @property
    def solves_left(self) -> int:
        """What remains of the budget."""
        return self.budget - self.solves

    @property
    def optima(self) -> bounds_lib.Bounds:
        """The bounds of the segment's own windows, on the host."""
        return bounds_lib.to_host(self.bounds, self.problems.num_windows)


def start(
    problems: segments.SegmentProblems,
    budget: int,
    candidates: np.ndarray | None = None,
    known: bounds_lib.Bounds | None = None,
) -> Search:
    """Begins a search. A closed form leaves it nothing to spend.

    Args:
        problems: The segment's problems.
        budget: The maximum number of solves.
        candidates: As in `Search`. By default there are no runs.
        known: Bounds from earlier work on this segment.
    """
    count = problems.num_windows
    if candidates is None:
        candidates = np.zeros((0, count))
    if problems.comparator.closed_form:
        budget = 0
    return Search(
        problems=problems,
        budget=budget,
        candidates=candidates,
        bounds=known or problems.first_bounds(),
        witnesses=(None,) * len(candidates),
        min_group_width=np.full(count, problems.window + 1),
        failures=np.zeros(count, int),
    )


def record(search: Search, result: bounds_lib.Tightening) -> Search:
    """Takes the result of a call to the device into the search."""
    if search.problems.is_traced:
        non_convex = search.non_convex | result.non_convex
        return search._replace(bounds=result.bounds, non_convex=non_convex)
    if np.asarray(result.non_convex).any():
        raise search.problems.convexity_error()
    search = search._replace(bounds=result.bounds, solves=search.solves + int(result.solves))
    report_progress(search.solves)

    # A run's worst window can only move to one whose upper bound the new weights attain.
    optima = search.optima
    worst_windows = (search.candidates - optima.upper).argmax(axis=1)
    witnesses = list(search.witnesses)
    for run, source in enumerate(optima.source[worst_windows].tolist()):
        if source != bounds_lib.EARLIER:
            witnesses[run] = np.asarray(result.weights)[source]
    return search._replace(witnesses=tuple(witnesses))


def record_batch(search: Search, batch: batches.SolvedBatch) -> Search:
    """Takes what a batch of solves proves about every window into the search."""
    answers = batch.answers
    with jax.enable_x64(True):
        bounds = bounds_lib.merge_bounds(search.bounds, batch.stacked_jobs, answers, search.window)
    result = bounds_lib.Tightening(bounds, answers.weights, len(batch.jobs), answers.non_convex)
    return record(search._replace(warm=batch.warm), result)


def score_witnesses(search: Search) -> Search:
    """Takes each witness's own loss, which a parabola overstates, so that anyone can check it."""
    if not (search.solves and anchors.suits(search.problems.segment)):
        return search
    for weights in search.witnesses:
        if weights is None:
            continue
        with jax.enable_x64(True):
            exact = bounds_lib.at_weights(search.problems.segment, weights)
        known = jax.device_get(search.bounds)
        upper = np.fmin(known.upper, exact.upper)
        source = np.where(upper < known.upper, 0, bounds_lib.EARLIER)
        bounds = known._replace(upper=upper, source=source)
        result = bounds_lib.Tightening(bounds, weights[None], solves=0, non_convex=False)
        search = record(search, result)
    return search
