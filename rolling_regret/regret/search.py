"""Decides which problems to solve within one segment. This choice is all that the host does.

All runs share one pair of bounds on each window's optimum. A solve on the samples that a group of
neighbouring windows has in common bounds all their optima from below, and its weights bound the
optima of every window nearby from above. So the search goes in rounds. It works out how high each
window's lower bound needs to be, takes the window that seems nearest to failing that, and solves
the widest group around it that its slack can pay for. If that is not enough, the window's next
group is at most half as wide. Most windows are thereby shown not to be the worst, unsolved.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret._core import hardware, machine
from rolling_regret.regret import anchors, results
from rolling_regret.regret import bounds as bounds_lib
from rolling_regret.regret.problems import Problems
from rolling_regret.regret.solvers import batches, neighbours

_CALLBACK: contextvars.ContextVar[Callable[[int], None]] = contextvars.ContextVar(
    "callback", default=lambda solves: None
)
_CAUTION = 0.8  # The share of a window's guessed slack that its group may use up.
_STALLED = 0.9  # A solve that leaves this share of a gap has failed.
_LEAST_SHRINK = 1 / 256  # The most that a first-order solve is asked to close a gap.
_CURVE_BAND = 0.1
_CURVE_SOLVES = {True: 512, False: 128}  # Per segment, by whether solves are cheap.


@contextlib.contextmanager
def watched(callback: Callable[[int], None]) -> Iterator[None]:
    """Calls back after each batch of solves in this thread, with the number in that segment so far.

    The callback may raise. A tracker is then as it was before the call that was abandoned.
    """
    token = _CALLBACK.set(callback)
    try:
        yield
    finally:
        _CALLBACK.reset(token)


def _report_progress(solves: int) -> None:
    """Tells the watcher, if there is one."""
    _CALLBACK.get()(solves)


class Search(NamedTuple):
    """A search in progress. Each function here takes one and gives the next.

    Attributes:
        problems: The segment's problems.
        budget: The most solves.
        candidates: Window losses, `(runs, windows)`; -inf for windows that cannot be the worst.
        bounds: What is known of the optima, on the device.
        witnesses: Per run, the weights behind its largest regret so far. None before any solve.
        narrowest: Per window, the fewest windows in a group that it was solved in.
        failures: Per window, how many solvers failed on it alone.
        warm: What earlier solves leave for later ones to start from.
        solves: The number so far.
    """

    problems: Problems
    budget: int
    candidates: np.ndarray
    bounds: bounds_lib.Bounds
    witnesses: tuple[np.ndarray | None, ...]
    narrowest: np.ndarray
    failures: np.ndarray
    warm: batches.WarmStarts | None = None
    solves: int = 0

    @property
    def window(self) -> int:
        return self.problems.window

    @property
    def optima(self) -> bounds_lib.Bounds:
        """The bounds of the segment's own windows, on the host."""
        return bounds_lib.on_host(self.bounds, len(self.failures))


class _Needs(NamedTuple):
    """Per window: the lower bound that settles it, a solve's gap, and a bound to stop it at."""

    lower: np.ndarray
    tolerance: np.ndarray
    enough: np.ndarray


def start(
    problems: Problems, candidates: np.ndarray, budget: int, known: bounds_lib.Bounds | None = None
) -> Search:
    """The search before its first solve. A closed form leaves it nothing to spend."""
    runs, count = candidates.shape
    return Search(
        problems,
        0 if problems.comparator.closed_form else budget,
        candidates,
        known or problems.first_bounds(),
        (None,) * runs,
        np.full(count, problems.window + 1),
        np.zeros(count, int),
    )


def settle_worst(search: Search, known: np.ndarray, rtol: float) -> Search:
    """Works until no window's regret can exceed a run's worst by more than the tolerance.

    `known` is each run's best lower bound from earlier segments.
    """
    counted = np.isfinite(search.candidates).any(axis=1)
    if not counted.any():
        return search
    losses, known = search.candidates[counted], known[counted, None]
    # Half the share, as the window that ends up worst may have a smaller loss than this one.
    least = np.maximum(
        np.where(np.isfinite(losses), rtol * results.LOSS_SHARE / 2 * abs(losses), 0),
        search.optima.rounding,
    )

    def needs(optima: bounds_lib.Bounds) -> _Needs:
        largest = np.maximum(known, (losses - optima.upper).max(axis=1, keepdims=True))
        tolerance = np.maximum(rtol * np.abs(largest), least)
        lower = losses - largest - tolerance
        tolerance = np.where(lower > optima.lower, tolerance, np.inf).min(axis=0)
        return _Needs(highest := lower.max(axis=0), tolerance, enough=highest)

    return _until_met(search, needs)


def sweep(search: Search, tolerance: bounds_lib.Tolerance) -> Search:
    """Brings all windows within the tolerance from sums alone, if the loss allows that."""
    if not (search.budget and anchors.suits(search.problems.segment)):
        return search
    wanted = tolerance.padded(search.problems.capacity)
    with jax.enable_x64(True), machine.one_blas_thread():
        found = anchors.walk(search.problems.segment, search.bounds, wanted, search.budget // 2)
        return _after(search, found.bounds, found.weights, int(found.solves), found.breach)


def score_witnesses(search: Search) -> Search:
    """Takes each witness's own loss, which a parabola overstates, so that anyone can check it."""
    if not (search.solves and anchors.suits(search.problems.segment)):
        return search
    for weights in (x for x in search.witnesses if x is not None):
        with jax.enable_x64(True):
            exact = bounds_lib.at_weights(search.problems.segment, weights)
        known = jax.device_get(search.bounds)
        upper = np.fmin(known.upper, exact.upper)
        found = known._replace(upper=upper, source=np.where(upper < known.upper, 0, -1))
        search = _after(search, found, weights[None], 0, False)
    return search


def solve_groups(search: Search, tolerance: bounds_lib.Tolerance) -> Search:
    """Brings loose windows within the tolerance, a group of neighbours at a time, if that pays."""
    if not (search.budget and search.problems.solves_groups):
        return search
    segment, count = search.problems.segment, len(search.failures)
    size, optima = neighbours.group_size(segment), search.optima
    loose = optima.upper - optima.lower > tolerance.allowed(optima)
    losses, floors, rtol = tolerance.padded(count + size)
    for first in range(0, count, size):
        group = slice(first, first + size)
        if search.solves < search.budget and loose[group].any():
            own = bounds_lib.Tolerance(losses[:, group], floors[:, group], rtol)
            with jax.enable_x64(True):
                found = bounds_lib.solve_group(
                    segment, search.bounds, own, first, search.budget - search.solves, False
                )
            search = _after(search, found.bounds, found.weights, int(found.solves), found.breach)
    return search


def settle_all(search: Search, tolerance: bounds_lib.Tolerance) -> Search:
    """Works, a window at a time, until all are within the tolerance."""

    def needs(optima: bounds_lib.Bounds) -> _Needs:
        gap = tolerance.allowed(optima)
        # Half, so that a later change in a window's bounds rarely reopens it.
        return _Needs(optima.upper - gap, gap / 2, enough=np.full_like(gap, np.inf))

    return _until_met(search, needs)


def trace_curve(search: Search, losses: np.ndarray) -> Search:
    """Narrows the band to a share of `losses`, in ever smaller groups, within an allowance."""
    allowance = min(
        search.budget, search.solves + _CURVE_SOLVES[batches.is_cheap(search.problems.segment)]
    )
    band, count, window = _CURVE_BAND * losses + search.optima.rounding, len(losses), search.window

    def too_wide(search: Search, groups: list[slice]) -> list[slice]:
        excess = search.optima.upper - search.optima.lower - band
        return [group for group in groups if np.median(excess[group]) > 0]

    widths = [max(window // (batches.USUAL_EXCESS * 4**level), 1) for level in range(3)]
    if 2 * count > widths[0] * (allowance - search.solves):  # These could not cover the segment.
        widths.insert(0, window)
    for width in dict.fromkeys(widths):
        groups = too_wide(search, [slice(a, min(a + width, count)) for a in range(0, count, width)])
        affordable = (allowance - search.solves) // 2
        if len(groups) > affordable:
            groups = [groups[len(groups) * i // affordable] for i in range(affordable)]
        # Weights fitted to all of a group's samples suit all its windows.
        search = _solve_all(search, [_on_union(x, window, band[x].min() / 8) for x in groups])
        if width < window:
            groups = too_wide(search, groups)
            search = _solve_all(search, [_on_shared(x, window, band[x].min() / 8) for x in groups])
    return search


def _until_met(search: Search, needs_of: Callable[[bounds_lib.Bounds], _Needs]) -> Search:
    while search.solves < search.budget:
        before = search.optima
        needs = needs_of(before)
        if not (jobs := _next_round(search, before, needs)):
            break
        effort = int(search.failures[_group_of(jobs[0], search.window)].min())
        with batches.solving(
            search.problems.segment, search.warm, sorted(jobs), effort
        ) as answered:
            for solved in answered:
                search = _with_attempts(_including(search, solved), solved, before, needs)
    return search


def _next_round(search: Search, optima: bounds_lib.Bounds, needs: _Needs) -> list[batches.Job]:
    """A batch for each lane, of jobs that call for the same solver."""
    unsettled = needs.lower > optima.lower
    if not unsettled.any():
        return []
    segment = search.problems.segment
    unsettled &= search.failures < len(batches.solvers_for(segment))
    room = min(
        batches.batch_size(segment) * hardware.current().lanes, search.budget - search.solves
    )
    return list(itertools.islice(_by_urgency(search, optima, needs, unsettled), room))


def _by_urgency(
    search: Search, optima: bounds_lib.Bounds, needs: _Needs, unsettled: np.ndarray
) -> Iterator[batches.Job]:
    """First, groups that are far apart, as a solve may settle its neighbours.

    In lockstep an empty place in a batch costs as much as a job. So there, the groups between
    those follow, and then the narrower ones that would be next if all of them fell short.
    """
    segment, window, narrowest = search.problems.segment, search.window, search.narrowest.copy()
    guess = np.clip(optima.guess, optima.lower, optima.upper)
    # The least slack comes first: such a window may raise the worst regret, which settles others.
    slack = np.where(unsettled, guess - needs.lower, np.inf)
    effort = search.failures[slack.argmin()]
    lockstep, again = not hardware.current().sequential, unsettled & (search.failures == effort)
    for apart in (window // 8, *[0] * (window.bit_length() * lockstep)):
        while slack[tightest := int(slack.argmin())] < np.inf:
            if search.failures[tightest] != effort:
                break
            per_sample = guess[tightest] / window  # What leaving a sample out takes off the bound.
            affordable = 1 + _CAUTION * slack[tightest] / per_sample if per_sample > 0 else window
            width = max(int(min(affordable, narrowest[tightest] // 2)), 1)
            if (
                not segment.model.score_loss.nonnegative
            ):  # Samples left out could lower the optimum.
                width = 1
            group = _group_around(tightest, width, unsettled & (search.failures >= effort))
            # Leaving out samples costs a wide group more accuracy than a loose solve does.
            left_out = (group.stop - group.start - 1) * max(per_sample, 0)
            open_gap = optima.upper[tightest] - optima.lower[tightest]
            gap = max(min(needs.tolerance[tightest], open_gap) / 2, left_out / 10)
            # The tolerance grows with the worst regret so far, so at first it is needlessly strict.
            if effort == 0 and not batches.converges_fast(segment):
                gap = max(gap, open_gap * _LEAST_SHRINK if open_gap < np.inf else 0)
            yield _on_shared(group, window, gap, needs.enough[group].max())
            slack[max(group.start - apart, 0) : group.stop + apart] = np.inf
            unsettled[group], narrowest[group] = False, group.stop - group.start
            again[group] &= group.stop - group.start > 1
        unsettled = again & unsettled if (again & unsettled).any() else again.copy()
        slack = np.where(unsettled, guess - needs.lower, np.inf)


def _group_around(member: int, width: int, unsettled: np.ndarray) -> slice:
    """Up to `width` neighbours that include `member`, placed to settle the most windows."""
    begin = max(member - width + 1, 0)
    near = begin + np.flatnonzero(unsettled[begin : member + width])
    firsts = near[near <= member]
    ends = np.searchsorted(near, firsts + width)
    best = int(np.argmax(ends - np.arange(len(firsts))))
    return slice(int(firsts[best]), int(near[ends[best] - 1]) + 1)


def _with_attempts(
    search: Search, solved: batches.Solved, before: bounds_lib.Bounds, needs: _Needs
) -> Search:
    """Records each group's width, and the failures of windows that were solved alone."""
    narrowest, failures, now = search.narrowest.copy(), search.failures.copy(), search.optima
    for job, goal_met in zip(solved.jobs, np.asarray(solved.answers.met), strict=False):
        group = _group_of(job, search.window)
        width, first = group.stop - group.start, group.start
        narrowest[group] = np.minimum(narrowest[group], width)
        if width == 1 and now.lower[first] < needs.lower[first]:
            gap, old_gap = (x.upper[first] - x.lower[first] for x in (now, before))
            failures[first] += gap > _STALLED * old_gap or not goal_met
    return search._replace(narrowest=narrowest, failures=failures)


def _on_shared(group: slice, window: int, gap: float, enough: float = np.inf) -> batches.Job:
    """The job on the samples that all of a group's windows hold."""
    return batches.Job(group.stop - 1, window - (group.stop - 1 - group.start), gap, enough)


def _group_of(job: batches.Job, window: int) -> slice:
    """The windows that hold all of a job's samples."""
    return slice(job.first + job.length - window, job.first + 1)


def _on_union(group: slice, window: int, gap: float) -> batches.Job:
    """The job on the samples that any of a group's windows holds."""
    return batches.Job(group.start, window + (group.stop - 1 - group.start), gap, np.inf)


def _solve_all(search: Search, jobs: list[batches.Job]) -> Search:
    with batches.solving(search.problems.segment, search.warm, jobs, effort=0) as answered:
        return functools.reduce(_including, answered, search)


def _including(search: Search, solved: batches.Solved) -> Search:
    jobs, padded, answers, warm = solved
    with jax.enable_x64(True):
        bounds = bounds_lib.merge_bounds(search.bounds, padded, answers, search.window)
    return _after(search._replace(warm=warm), bounds, answers.weights, len(jobs), answers.breach)


def _after(
    search: Search, bounds: bounds_lib.Bounds, weights: Any, solves: int, breach: Any
) -> Search:
    """With the result of a call to the device. A run's worst window changes only to new weights."""
    if np.asarray(breach).any():
        raise search.problems.not_convex()
    search = search._replace(bounds=bounds, solves=search.solves + solves)
    _report_progress(search.solves)
    optima = search.optima
    sources = optima.source[(search.candidates - optima.upper).argmax(axis=1)]
    pairs = zip(search.witnesses, sources, strict=True)
    return search._replace(
        witnesses=tuple(x if i < 0 else np.asarray(weights)[i] for x, i in pairs)
    )
