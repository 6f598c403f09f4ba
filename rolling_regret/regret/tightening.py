"""The three aims of a search: every window, each run's worst window, or a band to plot."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import machine
from rolling_regret.regret import anchors, bounds, results, schedule
from rolling_regret.regret.search import Search, record
from rolling_regret.regret.solvers import batches, neighbours

_CURVE_BAND = 0.1  # As a share of the window's loss.
# How many solves the curve may take per segment.
_CHEAP_CURVE_SOLVES = 512
_COSTLY_CURVE_SOLVES = 48


class Method(enum.Flag):
    """The ways to tighten all of a segment's windows, from the cheapest per window on."""

    WALK = enum.auto()
    GROUPS = enum.auto()
    SINGLE_SOLVES = enum.auto()
    ALL = WALK | GROUPS | SINGLE_SOLVES


def tighten(search: Search, tolerance: bounds.Tolerance, methods: Method = Method.ALL) -> Search:
    """Brings every window of a segment within the tolerance, as far as the budget goes.

    Each method takes the windows that those before it left loose: a walk that needs only sums, then
    groups of neighbours that share a solve, then single solves. A method that does not suit the
    problem is passed over.

    The segment may be traced. Single solves are chosen on the host, so there the groups must settle
    every window.

    Args:
        search: The segment's search so far.
        tolerance: How tight each of its windows must be.
        methods: The methods to use now, for a caller that does other work between them.
    """
    if not search.budget:
        return search
    problems = search.problems
    if Method.WALK in methods and anchors.suits(problems.segment):
        search = _walk(search, tolerance)
    if Method.GROUPS in methods:
        if problems.is_traced:
            search = _scan_groups(search, tolerance)
        elif problems.suits_groups:
            search = _solve_loose_groups(search, tolerance)
    if Method.SINGLE_SOLVES in methods and not problems.is_traced:
        search = _solve_singly(search, tolerance)
    return search


def _walk(search: Search, tolerance: bounds.Tolerance) -> Search:
    """Bounds the windows by parabolas, with at most half of the budget."""
    problems = search.problems
    tolerance = tolerance.pad(problems.capacity)
    with jax.enable_x64(True), machine.one_blas_thread():
        result = anchors.walk(problems.segment, search.bounds, tolerance, search.budget // 2)
        return record(search, result)


def _solve_loose_groups(search: Search, tolerance: bounds.Tolerance) -> Search:
    """Solves each group of neighbours that has a loose window, for as long as its anchors pay."""
    segment = search.problems.segment
    count = search.problems.num_windows
    size = neighbours.group_size(segment)
    loose = tolerance.is_loose(search.optima)
    tolerance = tolerance.pad(count + size)
    thorough = False
    for first in range(0, count, size):
        group = slice(first, first + size)
        if search.solves_left > 0 and loose[group].any():
            with jax.enable_x64(True):
                result = bounds.solve_group(
                    segment,
                    search.bounds,
                    tolerance.take(group),
                    first,
                    search.solves_left,
                    thorough,
                )
            search = record(search, result)
    return search


def _scan_groups(search: Search, tolerance: bounds.Tolerance) -> Search:
    """Solves all the groups of a traced segment to the end, in one scan."""
    segment = search.problems.segment
    size = neighbours.group_size(segment)
    tolerance = tolerance.pad(search.problems.capacity)
    thorough = True

    def solve(known: bounds.Bounds, first: jax.Array) -> tuple[bounds.Bounds, jax.Array]:
        of_group = tolerance.cut(first, size)
        result = bounds.solve_group(segment, known, of_group, first, size, thorough)
        return result.bounds, result.non_convex

    firsts = jnp.arange(0, search.problems.num_windows, size)
    tight, non_convex = jax.lax.scan(solve, search.bounds, firsts)
    return search._replace(bounds=tight, non_convex=search.non_convex | non_convex.any())


def _solve_singly(search: Search, tolerance: bounds.Tolerance) -> Search:
    """Works, a window at a time, until all are within the tolerance."""

    def find_needs(optima: bounds.Bounds) -> schedule.Needs:
        gap = np.asarray(tolerance.max_gap(optima))
        # Half, so that a later change in a window's bounds rarely reopens it.
        return schedule.Needs(
            np.asarray(optima.upper) - gap, gap / 2, enough=np.full_like(gap, np.inf)
        )

    return schedule.meet_needs(search, find_needs)


def settle_worst(search: Search, known: np.ndarray, rtol: float | np.ndarray) -> Search:
    """Works until no window's regret can exceed a run's worst by more than the tolerance.

    `known` is each run's best lower bound from earlier segments. `rtol` may be one for each run.
    """
    has_candidates = np.isfinite(search.candidates).any(axis=1)
    if not has_candidates.any():
        return search
    losses = search.candidates[has_candidates]
    rtol = np.broadcast_to(rtol, known.shape)[has_candidates, None]
    known = known[has_candidates, None]
    # Half the share, as the window that ends up worst may have a smaller loss than this one.
    floors = np.where(np.isfinite(losses), rtol * results.LOSS_SHARE / 2 * abs(losses), 0)
    min_gap = np.maximum(floors, search.optima.rounding)

    def find_needs(optima: bounds.Bounds) -> schedule.Needs:
        worst = np.maximum(known, (losses - optima.upper).max(axis=1, keepdims=True))
        gaps = np.maximum(rtol * np.abs(worst), min_gap)
        lower_by_run = losses - worst - gaps
        gap = np.where(lower_by_run > optima.lower, gaps, np.inf).min(axis=0)
        lower = lower_by_run.max(axis=0)
        return schedule.Needs(lower, gap, enough=lower)

    return schedule.meet_needs(search, find_needs)


def trace_curve(search: Search, losses: np.ndarray) -> Search:
    """Narrows the band to a share of `losses`, in ever smaller groups, within an allowance."""
    extra_solves = _COSTLY_CURVE_SOLVES
    if batches.is_cheap(search.problems.segment):
        extra_solves = _CHEAP_CURVE_SOLVES
    allowance = min(search.budget, search.solves + extra_solves)
    band = _CURVE_BAND * losses + search.optima.rounding
    count = len(losses)
    window = search.window

    def select_too_wide(optima: bounds.Bounds, groups: list[slice]) -> list[slice]:
        """Keeps the groups whose median gap is wider than the band."""
        excess = optima.upper - optima.lower - band
        return [group for group in groups if np.median(excess[group]) > 0]

    widths = [max(window // (batches.TYPICAL_EXCESS * 4**level), 1) for level in range(3)]
    if 2 * count > widths[0] * (allowance - search.solves):  # These could not cover the segment.
        widths.insert(0, window)
    for width in dict.fromkeys(widths):
        groups = [slice(first, min(first + width, count)) for first in range(0, count, width)]
        groups = select_too_wide(search.optima, groups)
        affordable = (allowance - search.solves) // 2
        if len(groups) > affordable:
            groups = [groups[len(groups) * i // affordable] for i in range(affordable)]
        # Weights fitted to all of a group's samples suit all its windows.
        jobs = [schedule.job_on_union(x, window, band[x].min() / 8) for x in groups]
        search = schedule.solve_jobs(search, jobs)
        if width < window:
            groups = select_too_wide(search.optima, groups)
            jobs = [schedule.job_on_overlap(x, window, band[x].min() / 8) for x in groups]
            search = schedule.solve_jobs(search, jobs)
    return search
