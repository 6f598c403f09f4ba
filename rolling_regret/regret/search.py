"""Decides which problems to solve within one segment.

All runs share one pair of bounds on each window's optimum. A solve on the samples that a group of
neighbouring windows has in common bounds all their optima from below, and its weights bound the
optima of every window nearby from above. Most windows are thereby shown not to be the worst.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from rolling_regret.regret import solver, windows

# Regret near zero is resolved relative to this share of the window's loss.
LOSS_SHARE = 0.01
_CAUTION = 0.8  # The share of a window's guessed slack that its group may use up.
_CURVE_BAND = 0.1
_CURVE_SOLVES = {True: 512, False: 128}  # Per segment, by whether solves are cheap.


@dataclasses.dataclass
class Optima:
    """Bounds on each window's optimum, and the difference that counts as rounding."""

    lower: np.ndarray
    upper: np.ndarray
    rounding: np.ndarray


class Search:
    """Tightens a segment's `Optima` in place, within a budget of solves."""

    def __init__(
        self, optima: Optima, make_solver: Callable[[], solver.Solver], window: int, budget: int
    ) -> None:
        self.optima = optima
        self.solves = 0
        self._make_solver, self._window, self._budget = make_solver, window, budget
        self._made: solver.Solver | None = None
        # The narrowest group that each window was solved in, and how often it failed alone.
        self._width = np.full(len(optima.lower), window + 1)
        self._failures = np.zeros(len(optima.lower), int)
        # A guess at each optimum sets the groups' widths. It comes from the most similar solve,
        # which differed by so many samples.
        self._guess = optima.upper.copy()
        self._distance = np.full(len(optima.lower), np.inf)

    @property
    def _solver(self) -> solver.Solver:
        """Made on demand: on a long stream, most segments need no solve."""
        self._made = self._made or self._make_solver()
        return self._made

    def settle_worst(self, losses: np.ndarray, known: np.ndarray, rtol: float) -> None:
        """Works until no window's regret can exceed a run's worst by more than the tolerance.

        Args:
            losses: Window losses, `(runs, windows)`; -inf for windows that are not candidates.
            known: Each run's best lower bound from earlier segments.
            rtol: The relative tolerance.
        """
        optima = self.optima
        counted = np.isfinite(losses).any(axis=1)
        if not counted.any():
            return
        losses, known = losses[counted], known[counted, None]
        # Half the share, as the window that ends up worst may have a smaller loss than this one.
        least = np.maximum(rtol * LOSS_SHARE / 2 * losses, optima.rounding)
        while True:
            worst = np.maximum(known, (losses - optima.upper).max(axis=1, keepdims=True))
            tolerance = np.maximum(rtol * np.abs(worst), least)
            needed = losses - worst - tolerance
            tolerance = np.where(needed > optima.lower, tolerance, np.inf).min(axis=0)
            needed = needed.max(axis=0)
            if not self._advance(needed, tolerance, enough=needed):
                return

    def settle_all(self, losses: np.ndarray, rtol: float) -> None:
        """Works until every window's regret is within the tolerance, for every run."""
        never = np.full(losses.shape[1], np.inf)
        while True:
            tolerance = allowed_gap(losses, losses - self.optima.upper, self.optima.rounding, rtol)
            tolerance = np.where(np.isfinite(losses), tolerance, np.inf).min(axis=0)
            # Half, so that a later change in a window's lower bound rarely reopens it.
            if not self._advance(self.optima.upper - tolerance, tolerance / 2, enough=never):
                return

    def trace_curve(self, losses: np.ndarray) -> None:
        """Narrows the band to a share of `losses`, in ever smaller groups, within an allowance."""
        allowance = min(self._budget, self.solves + _CURVE_SOLVES[self._solver.cheap])
        band, count = _CURVE_BAND * losses + self.optima.rounding, len(losses)

        def too_wide(groups: list[slice]) -> list[slice]:
            excess = self.optima.upper - self.optima.lower - band
            return [group for group in groups if np.median(excess[group]) > 0]

        widths = [max(self._window // (solver.USUAL_EXCESS * 4**level), 1) for level in range(3)]
        if 2 * count > widths[0] * (allowance - self.solves):  # These could not cover the segment.
            widths.insert(0, self._window)
        for width in dict.fromkeys(widths):
            groups = too_wide([slice(a, min(a + width, count)) for a in range(0, count, width)])
            affordable = (allowance - self.solves) // 2
            if len(groups) > affordable:
                groups = [groups[len(groups) * i // affordable] for i in range(affordable)]
            # Weights fitted to all of a group's samples suit all its windows.
            self._solve_all(
                [self._job(group, band[group].min() / 8, union=True) for group in groups]
            )
            if width < self._window:
                self._solve_all([self._job(g, band[g].min() / 8) for g in too_wide(groups)])

    def _advance(self, needed: np.ndarray, tolerance: np.ndarray, enough: np.ndarray) -> bool:
        """Solves a batch for windows whose lower bound falls short of `needed`, if any."""
        optima = self.optima
        unsettled = needed > optima.lower
        if not unsettled.any() or self.solves >= self._budget:
            return False
        unsettled &= self._failures < self._solver.efforts
        guess = np.clip(self._guess, optima.lower, optima.upper)
        # The tightest spots come first: they may raise the worst regret, which settles others.
        urgency = np.where(unsettled, needed - guess, -np.inf)
        groups: list[slice] = []
        jobs: list[solver.Job] = []
        effort, apart = 0, self._window // 8
        while len(jobs) < min(self._solver.batch, self._budget - self.solves):
            top = int(urgency.argmax())
            if urgency[top] == -np.inf or (jobs and self._failures[top] != effort):
                break
            effort, rate = int(self._failures[top]), guess[top] / self._window
            affordable = 1 - _CAUTION * urgency[top] / rate if rate else self._window
            group = self._group_around(top, affordable, unsettled)
            # Leaving out samples costs a wide group more accuracy than a loose solve does.
            lost = (group.stop - group.start - 1) * rate
            gap = max(min(tolerance[top], optima.upper[top] - optima.lower[top]) / 2, lost / 10)
            jobs.append(self._job(group, gap, enough[group].max()))
            groups.append(group)
            urgency[max(group.start - apart, 0) : group.stop + apart] = -np.inf
            unsettled[group] = False
        if not jobs:
            return False
        before = optima.upper - optima.lower
        for group, answer in zip(groups, self._solve(jobs, effort), strict=True):
            width, first = group.stop - group.start, group.start
            self._width[group] = np.minimum(self._width[group], width)
            stalled = optima.upper[first] - optima.lower[first] > 0.9 * before[first]
            if width == 1 and optima.lower[first] < needed[first]:
                self._failures[first] += stalled or not answer.met
        return True

    def _group_around(self, top: int, affordable: float, unsettled: np.ndarray) -> slice:
        """A group that is narrower than `top`'s last, placed to settle the most windows."""
        width = max(int(min(affordable, self._width[top] // 2)), 1)
        begin = max(top - width + 1, 0)
        near = begin + np.flatnonzero(unsettled[begin : top + width])
        firsts = near[near <= top]
        ends = np.searchsorted(near, firsts + width)
        best = int(np.argmax(ends - np.arange(len(firsts))))
        return slice(int(firsts[best]), int(near[ends[best] - 1]) + 1)

    def _job(
        self, group: slice, gap: float, enough: float = np.inf, *, union: bool = False
    ) -> solver.Job:
        """The job on the samples that all of a group's windows hold, or that any does."""
        spread = group.stop - 1 - group.start
        if union:
            return solver.Job(group.start, self._window + spread, gap, enough)
        return solver.Job(group.stop - 1, self._window - spread, gap, enough)

    def _solve_all(self, jobs: list[solver.Job]) -> None:
        for first in range(0, len(jobs), self._solver.batch):
            self._solve(jobs[first : first + self._solver.batch], effort=0)

    def _solve(self, jobs: list[solver.Job], effort: int) -> list[solver.Answer]:
        answers = self._solver.solve(jobs, effort)
        self.solves += len(jobs)
        for job, answer in zip(jobs, answers, strict=True):
            holders = self.optima.lower[
                max(job.first + job.length - self._window, 0) : job.first + 1
            ]
            np.maximum(holders, answer.lower, out=holders)
            self._learn_from_weights(job, answer)
        return answers

    def _learn_from_weights(self, job: solver.Job, answer: solver.Answer) -> None:
        """Lowers the upper bounds nearby, and revises the guesses."""
        fitted = slice(job.first - answer.offset, job.first - answer.offset + job.length)
        with np.errstate(all="ignore"):
            # Refitted weights would do about as well on the other samples as on the fitted ones.
            likely = answer.losses * np.fmin(answer.losses[fitted].mean() / answer.losses.mean(), 1)
        likely[fitted] = answer.losses[fitted]
        count = min(len(likely) - self._window + 1, len(self._guess) - answer.offset)
        near = slice(answer.offset, answer.offset + count)
        totals, guess = (
            windows.window_sums(x, self._window)[:count] for x in (answer.losses, likely)
        )
        np.minimum(self.optima.upper[near], totals, out=self.optima.upper[near])
        starts = np.arange(near.start, near.stop)
        distance = abs(starts - job.first) + abs(starts + self._window - job.first - job.length)
        closer = (distance <= self._distance[near]) & np.isfinite(guess)
        np.copyto(self._guess[near], guess, where=closer)
        np.copyto(self._distance[near], distance, where=closer)


def allowed_gap(
    loss: np.ndarray, regret: np.ndarray, rounding: np.ndarray, rtol: float
) -> np.ndarray:
    """The widest interval that counts as converged."""
    return np.maximum(rtol * np.maximum(np.abs(regret), LOSS_SHARE * loss), rounding)
