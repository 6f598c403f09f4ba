"""Decides which problems to solve within one segment.

A solve on the samples that a group of neighbouring windows has in common bounds all their optima
from below, and its weights bound the optima of every window nearby from above. So the search goes
in rounds. It works out how high each window's lower bound needs to be, takes the window that seems
nearest to failing that, and solves the widest group around it that its slack can pay for. If that
is not enough, the window's next group is at most half as wide. Most windows are thereby shown not
to be the worst, unsolved.

A group is a slice of the segment's windows.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rolling_regret._core import hardware
from rolling_regret.regret.bounds import Bounds
from rolling_regret.regret.search import Search, record_batch
from rolling_regret.regret.solvers import batches, lanes

_CAUTION = 0.8  # The share of a window's guessed slack that its group may use up.
_STALLED = 0.9  # A solve that leaves this share of a gap has failed.
_MIN_SHRINK = 1 / 256  # A first-order solve is not asked to close a gap to less than this share.


class Needs(NamedTuple):
    """What a search must prove, with a value per window.

    Attributes:
        lower: The lower bound that settles the window.
        gap: How tight a solve on it must be.
        enough: A lower bound at which such a solve may stop.
    """

    lower: np.ndarray
    gap: np.ndarray
    enough: np.ndarray


def meet_needs(search: Search, find_needs: Callable[[Bounds], Needs]) -> Search:
    """Solves in rounds, until the needs are met or the budget or the solvers run out."""
    while search.solves_left > 0:
        before = search.optima
        needs = find_needs(before)
        jobs = _plan_round(search, before, needs)
        if not jobs:
            break
        effort = int(search.failures[_windows_of(jobs[0], search.window)].min())
        with lanes.solve(search.problems.segment, search.warm, sorted(jobs), effort) as answers:
            for batch in answers:
                search = record_batch(search, batch)
                search = _record_attempts(search, batch, before, needs)
    return search


def solve_jobs(search: Search, jobs: list[batches.Job]) -> Search:
    """Gives each job, in the stream's order, to the quickest solver."""
    with lanes.solve(search.problems.segment, search.warm, jobs, effort=0) as answers:
        for batch in answers:
            search = record_batch(search, batch)
    return search


def job_on_overlap(group: slice, window: int, gap: float, enough: float = np.inf) -> batches.Job:
    """Makes the job on the samples that all of a group's windows hold."""
    return batches.Job(group.stop - 1, window - (_width(group) - 1), gap, enough)


def job_on_union(group: slice, window: int, gap: float) -> batches.Job:
    """Makes the job on the samples that any of a group's windows holds."""
    return batches.Job(group.start, window + (_width(group) - 1), gap, np.inf)


def _windows_of(job: batches.Job, window: int) -> slice:
    """Finds the windows that hold all of a job's samples."""
    return slice(job.first + job.length - window, job.first + 1)


def _width(group: slice) -> int:
    return group.stop - group.start


def _plan_round(search: Search, optima: Bounds, needs: Needs) -> list[batches.Job]:
    """Chooses a batch for each lane, of jobs that call for the same solver."""
    unsettled = needs.lower > np.asarray(optima.lower)
    if not unsettled.any():
        return []
    segment = search.problems.segment
    unsettled &= search.failures < len(batches.solvers_for(segment))
    room = min(batches.batch_size(segment) * hardware.current().lanes, search.solves_left)
    return list(itertools.islice(_jobs_by_urgency(search, optima, needs, unsettled), room))


def _jobs_by_urgency(
    search: Search, optima: Bounds, needs: Needs, unsettled: np.ndarray
) -> Iterator[batches.Job]:
    """Yields jobs, first for groups that are far apart, as a solve may settle its neighbours.

    In lockstep an empty slot in a batch costs as much as a job. So there, the groups between
    those follow, and then the narrower ones that would be next if all of them fell short.
    """
    segment = search.problems.segment
    window = search.window
    min_group_width = search.min_group_width.copy()
    guess = np.clip(optima.guess, optima.lower, optima.upper)
    # The least slack comes first: such a window may raise the worst regret, which settles others.
    slack = np.where(unsettled, guess - needs.lower, np.inf)
    effort = search.failures[slack.argmin()]
    can_repeat = unsettled & (search.failures == effort)

    def choose_width(index: int, per_sample: float) -> int:
        """Returns the widest group that this window's slack can pay for."""
        if not segment.model.score_loss.nonnegative:  # Samples left out could lower the optimum.
            return 1
        affordable = window
        if per_sample > 0:
            affordable = 1 + _CAUTION * slack[index] / per_sample
        return max(int(min(affordable, min_group_width[index] // 2)), 1)

    def choose_gap(index: int, group: slice, per_sample: float) -> float:
        """Returns how tightly to solve the group around this window."""
        # Leaving out samples costs a wide group more accuracy than a loose solve does.
        left_out = (_width(group) - 1) * max(per_sample, 0)
        open_gap = float(optima.upper[index] - optima.lower[index])
        gap = max(min(needs.gap[index], open_gap) / 2, left_out / 10)
        # The tolerance grows with the worst regret so far, so at first it is needlessly strict.
        if effort == 0 and not batches.converges_fast(segment) and open_gap < np.inf:
            gap = max(gap, open_gap * _MIN_SHRINK)
        return gap

    spacings = [window // 8]
    if not hardware.current().sequential:
        spacings += [0] * window.bit_length()
    for spacing in spacings:
        while True:
            tightest = int(slack.argmin())
            if not slack[tightest] < np.inf or search.failures[tightest] != effort:
                break
            per_sample = guess[tightest] / window  # What leaving a sample out takes off the bound.
            width = choose_width(tightest, per_sample)
            group = _group_around(tightest, width, unsettled & (search.failures >= effort))
            gap = choose_gap(tightest, group, per_sample)
            yield job_on_overlap(group, window, gap, needs.enough[group].max())
            slack[max(group.start - spacing, 0) : group.stop + spacing] = np.inf
            unsettled[group] = False
            min_group_width[group] = _width(group)
            if _width(group) == 1:
                can_repeat[group] = False
        unsettled = can_repeat & unsettled
        if not unsettled.any():
            unsettled = can_repeat.copy()
        slack = np.where(unsettled, guess - needs.lower, np.inf)


def _group_around(member: int, width: int, unsettled: np.ndarray) -> slice:
    """Finds up to `width` neighbours that include `member`, placed to settle the most windows."""
    begin = max(member - width + 1, 0)
    nearby = begin + np.flatnonzero(unsettled[begin : member + width])
    firsts = nearby[nearby <= member]
    ends = np.searchsorted(nearby, firsts + width)
    best = int(np.argmax(ends - np.arange(len(firsts))))
    return slice(int(firsts[best]), int(nearby[ends[best] - 1]) + 1)


def _record_attempts(
    search: Search, batch: batches.SolvedBatch, before: Bounds, needs: Needs
) -> Search:
    """Records each group's width, and the failures of windows that were solved alone."""
    min_group_width = search.min_group_width.copy()
    failures = search.failures.copy()
    after = search.optima
    for job, goal_met in zip(batch.jobs, np.asarray(batch.answers.goal_met), strict=False):
        group = _windows_of(job, search.window)
        min_group_width[group] = np.minimum(min_group_width[group], _width(group))
        index = group.start
        if _width(group) == 1 and after.lower[index] < needs.lower[index]:
            gap = after.upper[index] - after.lower[index]
            old_gap = before.upper[index] - before.lower[index]
            if gap > _STALLED * old_gap or not goal_met:
                failures[index] += 1
    return search._replace(min_group_width=min_group_width, failures=failures)
