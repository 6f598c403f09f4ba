"""Solves batches of problems on one segment's samples, and certifies the results.

The jobs are cut into lanes of neighbours, and each solve starts from those before it in its lane.
The number of lanes is fixed, so the answers do not depend on the cores, or on which lane is ahead.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware, placement
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import (
    certificates,
    coordinate,
    interior_point,
    primal_dual,
    problem,
)
from rolling_regret.regret.solvers.problem import Start

# Newton's steps cost the cube of the number of weights.
_MOST_WEIGHTS_NEWTON_FIRST = 256
_MOST_WEIGHTS_NEWTON = 2500
_MOST_CHEAP_WEIGHTS = 64
# One compilation serves all jobs that exceed the window by at most a part in this many.
USUAL_EXCESS = 10
_FIRST_DUAL_STEP = 0.1
WARM_STARTS = 16


class Job(NamedTuple):
    """A problem on `length` samples from `first`, with a `problem.Goal`. Padding has no `gap`."""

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
        met: Whether the job's goal was reached.
        estimate: The likely optimum on the job's samples.
        breach: Whether the loss turned out not to be convex.
    """

    lower: Any
    weights: Any
    losses: Any
    offset: Any
    met: Any
    estimate: Any
    breach: Any


class Solver(NamedTuple):
    """A way to solve a job.

    Attributes:
        solve: `(problem, goal, start, most_steps) -> solution`, in this `dtype`.
        second_order: It needs no warm start, and is exact enough to be certified by exact sums.
        fused: Its loop is one CPU kernel.
    """

    solve: Callable[[problem.Problem, problem.Goal, Start, int], problem.Solution]
    dtype: type
    most_steps: int
    second_order: bool = False
    fused: bool = False


NEWTON = Solver(interior_point.solve, np.float64, interior_point.MOST_STEPS, second_order=True)
COORDINATE = Solver(coordinate.solve, np.float32, 72, fused=True)
QUICK_PRIMAL_DUAL = Solver(primal_dual.solve, np.float32, 2400)
THOROUGH_PRIMAL_DUAL = Solver(primal_dual.solve, np.float64, 8000)


class WarmStarts(NamedTuple):
    """Each sample's latest dual point, and the latest solves' first samples, weights and steps."""

    dual: np.ndarray
    recent: tuple[tuple[int, np.ndarray, float], ...]


class Solved(NamedTuple):
    """Jobs; the same, padded and stacked; their answers, still on the device; new warm starts."""

    jobs: Sequence[Job]
    padded: Job
    answers: Answer
    warm: WarmStarts | None


def solvers_for(segment: problem.SegmentData) -> list[Solver]:
    """The solvers to try on a job, from the quickest on."""
    newton = [NEWTON] * (segment.suits_newton and segment.size <= _MOST_WEIGHTS_NEWTON)
    if newton and segment.size <= _MOST_WEIGHTS_NEWTON_FIRST:
        return [*newton, THOROUGH_PRIMAL_DUAL]
    by_samples = segment.suits_newton and segment.domain is None and hardware.current().fuses()
    by_samples &= segment.model.penalised and isinstance(segment.model.score_loss, PiecewiseLinear)
    quick = [COORDINATE] * by_samples + [QUICK_PRIMAL_DUAL]
    return [*quick, *newton, THOROUGH_PRIMAL_DUAL]


def converges_fast(segment: problem.SegmentData) -> bool:
    """Whether another digit costs the first solver next to nothing."""
    return solvers_for(segment)[0].second_order


def is_cheap(segment: problem.SegmentData) -> bool:
    """Whether a solve takes about a millisecond."""
    return segment.suits_newton and segment.size <= _MOST_CHEAP_WEIGHTS


def batch_size(segment: problem.SegmentData) -> int:
    """How many jobs `solve` takes at once."""
    device = hardware.current()
    return device.cheap_solves if is_cheap(segment) else device.costly_solves


def solve(
    segment: problem.SegmentData, warm: WarmStarts | None, jobs: Sequence[Job], effort: int
) -> Solved:
    """Solves up to `batch_size` jobs with the solver number `effort`, in one call. Needs x64."""
    solver = solvers_for(segment)[effort]
    longest = segment.longest
    length = len(segment.sample_weights)
    span = min(2 * longest, length)
    usual = min(longest + longest // USUAL_EXCESS, span)
    capacity = usual if max(job.length for job in jobs) <= usual else span
    batch = _stacked([*jobs, *[jobs[0]._replace(gap=np.inf)] * (batch_size(segment) - len(jobs))])
    offsets, starts = np.minimum(batch.first, length - capacity), None
    if not solver.second_order:
        warm = warm or _cold_start(segment)
        starts = _stacked([_nearest_start(warm, offset, capacity) for offset in offsets])
    shape = _Sizes(capacity, span, hardware.current())
    propose = _with_fusion if solver.fused else _with_libraries
    proposals = propose(segment, (batch, offsets, starts), solver, shape)
    answers = _certified(segment, (batch, offsets, proposals), solver.second_order, shape)
    if warm and starts:
        warm = _remembered(warm, jobs, offsets, jax.device_get(proposals.end))
    return Solved(jobs, batch, answers, warm)


def _cold_start(segment: problem.SegmentData) -> WarmStarts:
    weights, dual = jax.device_get(_first_point(segment))
    return WarmStarts(dual, ((-dual.shape[1], weights, _FIRST_DUAL_STEP),))


@jax.jit
def _first_point(segment: problem.SegmentData) -> tuple[jax.Array, jax.Array]:
    """The initial weights, and the flattest dual point that is known."""
    loss, weights = segment.model.score_loss, segment.start()
    return weights, loss.resting_dual(
        segment.cut(0, len(segment.sample_weights))[0].rows.scores(weights), segment.labels
    )


def _nearest_start(warm: WarmStarts, offset: int, capacity: int) -> Start:
    _, weights, size = min(reversed(warm.recent), key=lambda old: abs(old[0] - offset))
    return Start(weights, warm.dual[:, offset : offset + capacity], size)


def _remembered(
    warm: WarmStarts, jobs: Sequence[Job], offsets: np.ndarray, ends: Start
) -> WarmStarts:
    dual, recent = warm.dual.copy(), warm.recent
    for job, offset, *end in zip(jobs, offsets, *ends, strict=False):
        if all(np.isfinite(part).all() for part in end):
            weights, solved, size = end
            own = solved[:, job.first - offset :][:, : job.length]
            dual[:, job.first : job.first + job.length] = own
            recent = (*recent, (job.first, weights.astype(float), float(size)))[-WARM_STARTS:]
    return WarmStarts(dual, recent)


def _stacked(items: Sequence[Any]) -> Any:
    return type(items[0])(*(np.array(field) for field in zip(*items, strict=True)))


class _Sizes(NamedTuple):
    """The static part of a solve. `capacity` rows are solved on, and `span` rows are scored."""

    capacity: int
    span: int
    device: hardware.Hardware


class _Proposal(NamedTuple):
    """A solver's weights and dual point, yet to be certified. The rest is as in `Answer`."""

    end: Start
    met: Any
    estimate: Any
    has_weights: Any


def _proposed(segment: problem.SegmentData, batch: Any, solver: Solver, shape: _Sizes) -> _Proposal:
    dtype = solver.dtype

    def propose(item: tuple[Job, jax.Array, Any]) -> _Proposal:
        job, offset, start = item
        own, _ = segment.cut(offset, shape.capacity, dtype)
        own = problem.restricted(own, job.first - offset, job.length)
        # Fewer samples than a window still bear a whole window's penalty, and more bear their own.
        l2 = own.l2 * jnp.maximum(job.length / segment.window, 1).astype(dtype)
        own = dataclasses.replace(own, l2=l2)
        goal = problem.Goal(job.gap, job.enough, lower_only=job.length < segment.window)
        start = start or Start(segment.start(), None, jnp.zeros(()))
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        best, estimate, size = solver.solve(own, goal, start, solver.most_steps)
        end = jax.tree.map(lambda x: x.astype(jnp.float64), Start(best.weights, best.dual, size))
        return _Proposal(end, own.is_met(goal, best), estimate, jnp.isfinite(best.upper))

    return shape.device.map(propose, batch)


_with_libraries = hardware.certifying_jit("solver", "shape")(_proposed)
_with_fusion = hardware.fusing_jit("solver", "shape")(_proposed)


@hardware.certifying_jit("exact_sums", "shape")
def _certified(segment: problem.SegmentData, batch: Any, exact_sums: bool, shape: _Sizes) -> Answer:
    def certify(item: tuple[Job, jax.Array, _Proposal]) -> Answer:
        job, offset, (end, met, estimate, has_weights) = item
        own, sizes = segment.cut(offset, shape.capacity, lazily=not exact_sums)
        own = problem.restricted(own, job.first - offset, job.length)
        lower = certificates.lower_bound(own, end.dual, sizes, exact_sums=exact_sums)
        centred = job.first - (shape.span - job.length) // 2
        around = jnp.clip(centred, 0, len(segment.sample_weights) - shape.span)
        nearby, sizes = segment.cut(around, shape.span, lazily=not exact_sums)
        weights = certificates.feasible_weights(nearby, end.weights)
        losses = jax.lax.cond(
            has_weights,
            lambda: certificates.sample_losses(nearby, weights, sizes, exact_sums=exact_sums),
            lambda: jnp.full_like(sizes, jnp.inf),
        )
        losses += certificates.penalty(segment.model.l2, weights, shape.span)
        return Answer(
            lower,
            weights,
            losses,
            around,
            met,
            estimate,
            certificates.breaks_promises(own, weights),
        )

    return shape.device.map(certify, batch)


@contextlib.contextmanager
def solving(
    segment: problem.SegmentData, warm: WarmStarts | None, jobs: Sequence[Job], effort: int
) -> Iterator[Iterator[Solved]]:
    """Batches of the jobs, which are in the stream's order. The last has the warm starts of all.

    Leaving the context drops those not begun.
    """
    size = batch_size(segment)
    calls = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    lanes = [x for x in np.array_split(range(len(calls)), hardware.current().lanes) if len(x)]
    latest, firsts = [warm] * len(lanes), [calls[lane[0]][0].first for lane in lanes]

    device = placement.here()

    def solve_in(place: int, call: int) -> Solved:
        with jax.enable_x64(True), placement.on(device):
            found = solve(segment, latest[place], calls[call], effort)
        latest[place] = found.warm
        jax.block_until_ready(found.answers)
        return found._replace(warm=None)

    def in_turn(waiting: collections.deque[futures.Future]) -> Iterator[Solved]:
        while waiting:
            found = waiting.popleft().result()
            yield found if waiting else found._replace(warm=_joined(warm, latest, firsts))

    if len(lanes) == 1:
        yield (solve_in(0, call)._replace(warm=latest[0]) for call in range(len(calls)))
        return
    with contextlib.ExitStack() as stack:
        threads = [futures.ThreadPoolExecutor(1) for _ in lanes]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)
        submitted = (
            threads[place].submit(solve_in, place, call)
            for turn in itertools.zip_longest(*lanes)
            for place, call in enumerate(turn)
            if call is not None
        )
        yield in_turn(collections.deque(submitted))


def _joined(
    before: WarmStarts | None,
    lanes: Sequence[WarmStarts | None],
    firsts: Sequence[int],
) -> WarmStarts | None:
    """Each lane's warm starts, from its first sample on."""
    known = [(warm, first) for warm, first in zip(lanes, firsts, strict=True) if warm]
    if not known:
        return None
    dual = known[0][0].dual.copy()
    for warm, first in known[1:]:
        dual[:, first:] = warm.dual[:, first:]
    share = WARM_STARTS // len(known)
    parts = [before.recent if before else (), *(warm.recent[-share:] for warm, _ in known)]
    recent = {id(start): start for part in parts for start in part}
    return WarmStarts(dual, tuple(recent.values())[-WARM_STARTS:])
