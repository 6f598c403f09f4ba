"""Solves a batch of problems on one segment's samples in one call, and certifies the results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware, loops, pytrees
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import (
    certificates,
    coordinate,
    interior_point,
    primal_dual,
    problem,
    warm_starts,
)
from rolling_regret.regret.solvers.problem import Start

_Record = TypeVar("_Record", bound=tuple)

# Newton's steps cost the cube of the number of weights.
_MAX_WEIGHTS_NEWTON_FIRST = 256
_MAX_WEIGHTS_NEWTON = 2500
_MAX_CHEAP_WEIGHTS = 64
# One compilation serves all jobs that exceed the window by at most a part in this many.
TYPICAL_EXCESS = 10


class Job(NamedTuple):
    """A problem on `length` samples from `first`, with a `problem.Goal`.

    A job that only pads a batch has an infinite `gap`.
    """

    first: int
    length: int
    gap: float
    enough: float


class Answer(NamedTuple):
    """What a solve proves.

    Attributes:
        lower: A lower bound on the optimum of every window that holds all the job's samples.
        weights: A comparator.
        losses: Upper bounds on its losses, on the samples from `offset`. They are infinite
            if the solver found only a dual point.
        offset: The first sample of `losses`.
        goal_met: Whether the job's goal was reached.
        estimate: The likely optimum on the job's samples.
        non_convex: Whether the loss turned out not to be convex.
    """

    lower: jax.Array
    weights: jax.Array
    losses: jax.Array
    offset: jax.Array
    goal_met: jax.Array
    estimate: jax.Array
    non_convex: jax.Array


class Solver(NamedTuple):
    """A way to solve a job.

    Attributes:
        solve: `(problem, goal, start, max_steps) -> solution`.
        dtype: The precision that it works in.
        max_steps: Its limit.
        second_order: It needs no warm start, and is exact enough to be certified by exact sums.
        fused: Its loop is one CPU kernel.
    """

    solve: Callable[[problem.Problem, problem.Goal, Start, int], problem.Solution]
    dtype: type
    max_steps: int
    second_order: bool = False
    fused: bool = False


NEWTON = Solver(interior_point.solve, np.float64, interior_point.MAX_STEPS, second_order=True)
COORDINATE = Solver(coordinate.solve, np.float32, max_steps=72, fused=True)
QUICK_PRIMAL_DUAL = Solver(primal_dual.solve, np.float32, max_steps=2400)
THOROUGH_PRIMAL_DUAL = Solver(primal_dual.solve, np.float64, max_steps=8000)


class SolvedBatch(NamedTuple):
    """The result of `solve`.

    Attributes:
        jobs: The jobs.
        stacked_jobs: The same with padding, as a `Job` of arrays.
        answers: Their answers, stacked alike and still on the device.
        warm: The new warm starts.
    """

    jobs: Sequence[Job]
    stacked_jobs: Job
    answers: Answer
    warm: warm_starts.WarmStarts | None


class _Sizes(NamedTuple):
    """The static part of a solve. `capacity` rows are solved on, and `span` rows are scored."""

    capacity: int
    span: int
    device: hardware.Hardware


class _Task(NamedTuple):
    """A job, the first of the rows that are cut for it, and any warm start."""

    job: Job
    offset: np.ndarray
    start: Start | None


class _Proposal(NamedTuple):
    """A solver's weights and dual point, yet to be certified. The rest is as in `Answer`."""

    end: Start
    goal_met: jax.Array
    estimate: jax.Array
    has_weights: jax.Array


def solvers_for(segment: problem.SegmentData) -> list[Solver]:
    """Lists the solvers to try on a job, from the quickest on."""
    if segment.suits_newton and segment.size <= _MAX_WEIGHTS_NEWTON_FIRST:
        return [NEWTON, THOROUGH_PRIMAL_DUAL]
    solvers = [QUICK_PRIMAL_DUAL]
    if _suits_coordinate_ascent(segment):
        solvers.insert(0, COORDINATE)
    if segment.suits_newton and segment.size <= _MAX_WEIGHTS_NEWTON:
        solvers.append(NEWTON)
    return [*solvers, THOROUGH_PRIMAL_DUAL]


def _suits_coordinate_ascent(segment: problem.SegmentData) -> bool:
    return (
        segment.suits_newton
        and segment.domain is None
        and hardware.current().fuses()
        and segment.model.penalised
        and isinstance(segment.model.score_loss, PiecewiseLinear)
    )


def converges_fast(segment: problem.SegmentData) -> bool:
    """Says whether another digit costs the first solver next to nothing."""
    return solvers_for(segment)[0].second_order


def is_cheap(segment: problem.SegmentData) -> bool:
    """Says whether a solve takes about a millisecond."""
    return segment.suits_newton and segment.size <= _MAX_CHEAP_WEIGHTS


def batch_size(segment: problem.SegmentData) -> int:
    """Returns how many jobs `solve` takes at once."""
    device = hardware.current()
    if is_cheap(segment):
        return device.cheap_solves
    return device.costly_solves


def solve(
    segment: problem.SegmentData,
    warm: warm_starts.WarmStarts | None,
    jobs: Sequence[Job],
    effort: int,
) -> SolvedBatch:
    """Solves up to `batch_size` jobs with the solver number `effort`, in one call. Needs x64."""
    solver = solvers_for(segment)[effort]
    sizes = _choose_sizes(segment, jobs)
    padding = [jobs[0]._replace(gap=np.inf)] * (batch_size(segment) - len(jobs))
    stacked_jobs = _stack([*jobs, *padding])
    offsets = np.minimum(stacked_jobs.first, segment.capacity - sizes.capacity)
    tasks = _Task(stacked_jobs, offsets, start=None)

    starts = None
    if not solver.second_order:
        warm = warm or warm_starts.init(segment)
        starts = _stack([warm.nearest(offset, sizes.capacity) for offset in offsets])
    propose = _with_fusion if solver.fused else _with_libraries
    proposals = propose(segment, tasks._replace(start=starts), solver, sizes)
    answers = _certify(segment, tasks, proposals, solver.second_order, sizes)

    if warm and starts:
        ends = jax.device_get(proposals.end)
        for index, job in enumerate(jobs):
            samples = slice(job.first, job.first + job.length)
            warm = warm.remember(samples, offsets[index], pytrees.take(ends, index))
    return SolvedBatch(jobs, stacked_jobs, answers, warm)


def _choose_sizes(segment: problem.SegmentData, jobs: Sequence[Job]) -> _Sizes:
    """Chooses the smaller of two compiled sizes, if all the jobs fit in it."""
    span = min(2 * segment.longest, segment.capacity)
    capacity = min(segment.longest + segment.longest // TYPICAL_EXCESS, span)
    if any(job.length > capacity for job in jobs):
        capacity = span
    return _Sizes(capacity, span, hardware.current())


def _stack(records: Sequence[_Record]) -> _Record:
    """Turns several records into one record of arrays."""
    return jax.tree.map(lambda *values: np.array(values), *records)


def _propose(
    segment: problem.SegmentData, tasks: _Task, solver: Solver, shape: _Sizes
) -> _Proposal:
    """Runs the solver on each task."""
    dtype = solver.dtype

    def propose(task: _Task) -> _Proposal:
        """Solves one job."""
        job = task.job
        whole, _ = segment.cut(task.offset, shape.capacity, dtype)
        of_job = whole.restrict(job.first - task.offset, job.length)
        # Fewer samples than a window still bear a whole window's penalty, and more bear their own.
        l2 = of_job.l2 * jnp.maximum(job.length / segment.window, 1).astype(dtype)
        of_job = dataclasses.replace(of_job, l2=l2)
        goal = problem.Goal(job.gap, job.enough, lower_only=job.length < segment.window)
        start = task.start or Start(segment.initial_weights(), dual=None, step_size=jnp.zeros(()))
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        solution = solver.solve(of_job, goal, start, solver.max_steps)
        best = solution.best
        end = Start(best.weights, best.dual, solution.step_size)
        return _Proposal(
            end=jax.tree.map(lambda x: x.astype(jnp.float64), end),
            goal_met=of_job.is_met(goal, best),
            estimate=solution.estimate,
            has_weights=jnp.isfinite(best.upper),
        )

    return shape.device.map(propose, tasks)


_with_libraries = hardware.certifying_jit("solver", "shape")(_propose)
_with_fusion = hardware.fusing_jit("solver", "shape")(_propose)


@hardware.certifying_jit("exact_sums", "shape")
def _certify(
    segment: problem.SegmentData,
    tasks: _Task,
    proposals: _Proposal,
    exact_sums: bool,
    shape: _Sizes,
) -> Answer:
    """Turns each proposal into bounds that hold whatever the solver's precision."""

    def certify(pair: tuple[_Task, _Proposal]) -> Answer:
        """Certifies one job's proposal."""
        task, proposal = pair
        job = task.job
        whole, row_sizes = segment.cut(task.offset, shape.capacity, lazily=not exact_sums)
        of_job = whole.restrict(job.first - task.offset, job.length)
        dual = jnp.asarray(proposal.end.dual)
        lower = certificates.lower_bound(of_job, dual, row_sizes, exact_sums=exact_sums)

        # The weights are scored on the samples around the job too, for the windows nearby.
        centred = job.first - (shape.span - job.length) // 2
        offset = jnp.clip(centred, 0, segment.capacity - shape.span)
        nearby, row_sizes = segment.cut(offset, shape.span, lazily=not exact_sums)
        weights = certificates.feasible_weights(nearby, jnp.asarray(proposal.end.weights))
        losses = loops.choose(
            proposal.has_weights,
            lambda: certificates.sample_losses(nearby, weights, row_sizes, exact_sums=exact_sums),
            lambda: jnp.full_like(row_sizes, jnp.inf),
        )
        losses += certificates.penalty(segment.model.l2, weights, shape.span)
        return Answer(
            lower=lower,
            weights=weights,
            losses=losses,
            offset=offset,
            goal_met=proposal.goal_met,
            estimate=proposal.estimate,
            non_convex=certificates.violates_convexity(of_job, weights),
        )

    return shape.device.map(certify, (tasks, proposals))
