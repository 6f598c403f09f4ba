"""Solves batches of problems on one segment's samples, and certifies the results."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import hardware
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import (
    certificates,
    coordinate,
    interior_point,
    posing,
    primal_dual,
    problem,
)
from rolling_regret.regret.solvers.primal_dual import Start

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
            if the method found only a dual point.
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


class Method(enum.Enum):
    """The ways to solve a job."""

    NEWTON = enum.auto()
    COORDINATE = enum.auto()
    QUICK_PRIMAL_DUAL = enum.auto()
    THOROUGH_PRIMAL_DUAL = enum.auto()


# The type to work in, and the most steps.
_EFFORTS = {
    Method.NEWTON: (np.float64, interior_point.MOST_STEPS),
    Method.COORDINATE: (np.float32, 72),
    Method.QUICK_PRIMAL_DUAL: (np.float32, 2400),
    Method.THOROUGH_PRIMAL_DUAL: (np.float64, 8000),
}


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


def methods_for(posed: posing.Posed) -> list[Method]:
    """The methods to try on a job, from the quickest on."""
    newton = [Method.NEWTON] * (posed.suits_newton and posed.size <= _MOST_WEIGHTS_NEWTON)
    if newton and posed.size <= _MOST_WEIGHTS_NEWTON_FIRST:
        return [*newton, Method.THOROUGH_PRIMAL_DUAL]
    by_samples = posed.suits_newton and posed.domain is None and hardware.current().fuses()
    by_samples &= posed.model.penalised and isinstance(posed.model.score_loss, PiecewiseLinear)
    quick = [Method.COORDINATE] * by_samples + [Method.QUICK_PRIMAL_DUAL]
    return [*quick, *newton, Method.THOROUGH_PRIMAL_DUAL]


def converges_fast(posed: posing.Posed) -> bool:
    """Whether another digit costs the first method next to nothing."""
    return methods_for(posed)[0] is Method.NEWTON


def is_cheap(posed: posing.Posed) -> bool:
    """Whether a solve takes about a millisecond."""
    return posed.suits_newton and posed.size <= _MOST_CHEAP_WEIGHTS


def batch_size(posed: posing.Posed) -> int:
    """How many jobs `solve` takes at once."""
    device = hardware.current()
    return device.cheap_solves if is_cheap(posed) else device.costly_solves


def solve(posed: posing.Posed, warm: WarmStarts | None, jobs: Sequence[Job], effort: int) -> Solved:
    """Solves up to `batch_size` jobs with the method number `effort`, in one call. Needs x64."""
    method, longest, length = methods_for(posed)[effort], posed.longest, len(posed.counts)
    span = min(2 * longest, length)
    usual = min(longest + longest // USUAL_EXCESS, span)
    capacity = usual if max(job.length for job in jobs) <= usual else span
    batch = _stacked([*jobs, *[jobs[0]._replace(gap=np.inf)] * (batch_size(posed) - len(jobs))])
    offsets, starts = np.minimum(batch.first, length - capacity), None
    if method is not Method.NEWTON:
        warm = warm or _cold_start(posed)
        starts = _stacked([_nearest_start(warm, offset, capacity) for offset in offsets])
    plan = _Plan(capacity, span, hardware.current())
    propose = _with_fusion if method is Method.COORDINATE else _with_libraries
    proposals = propose(posed, (batch, offsets, starts), method, plan)
    answers = _certified(posed, (batch, offsets, proposals), method is Method.NEWTON, plan)
    if warm and starts:
        warm = _remembered(warm, jobs, offsets, jax.device_get(proposals.end))
    return Solved(jobs, batch, answers, warm)


def _cold_start(posed: posing.Posed) -> WarmStarts:
    weights, dual = jax.device_get(_first_point(posed))
    return WarmStarts(dual, ((-dual.shape[1], weights, _FIRST_DUAL_STEP),))


@jax.jit
def _first_point(posed: posing.Posed) -> tuple[jax.Array, jax.Array]:
    """The initial weights, and the flattest dual point that is known."""
    loss, weights = posed.model.score_loss, posed.start()
    return weights, loss.resting_dual(
        posed.cut(0, len(posed.counts))[0].rows.scores(weights), posed.labels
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


class _Plan(NamedTuple):
    """The static part of a solve. `capacity` rows are solved on, and `span` rows are scored."""

    capacity: int
    span: int
    device: hardware.Hardware


class _Proposal(NamedTuple):
    """A method's weights and dual point, yet to be certified. The rest is as in `Answer`."""

    end: Start
    met: Any
    estimate: Any
    has_weights: Any


def _proposed(posed: posing.Posed, batch: Any, method: Method, plan: _Plan) -> _Proposal:
    dtype, most_steps = _EFFORTS[method]

    def propose(item: tuple[Job, jax.Array, Any]) -> _Proposal:
        job, offset, start = item
        own, _ = posed.cut(offset, plan.capacity, dtype)
        own = posing.restricted(own, job.first - offset, job.length)
        # Fewer samples than a window still bear a whole window's penalty, and more bear their own.
        l2 = own.l2 * jnp.maximum(job.length / posed.window, 1).astype(dtype)
        own, goal = dataclasses.replace(own, l2=l2), problem.Goal(job.gap, job.enough)
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        if method is Method.NEWTON:
            best, size = (
                interior_point.solve(own, goal, posed.start(), most_steps)[0],
                jnp.zeros(()),
            )
        elif method is Method.COORDINATE:
            lower_only, size = job.length < posed.window, start.size
            best, estimate = coordinate.solve(own, goal, start.dual, most_steps, lower_only)
        else:
            best, size = primal_dual.solve(own, goal, start, most_steps)
        estimate = estimate if method is Method.COORDINATE else best.upper
        end = jax.tree.map(lambda x: x.astype(jnp.float64), Start(best.weights, best.dual, size))
        return _Proposal(end, own.is_met(goal, best), estimate, jnp.isfinite(best.upper))

    return plan.device.map(propose, batch)


_with_libraries = hardware.certifying_jit("method", "plan")(_proposed)
_with_fusion = hardware.fusing_jit("method", "plan")(_proposed)


@hardware.certifying_jit("exact_sums", "plan")
def _certified(posed: posing.Posed, batch: Any, exact_sums: bool, plan: _Plan) -> Answer:
    def certify(item: tuple[Job, jax.Array, _Proposal]) -> Answer:
        job, offset, (end, met, estimate, has_weights) = item
        own, sizes = posed.cut(offset, plan.capacity, lazily=not exact_sums)
        own = posing.restricted(own, job.first - offset, job.length)
        lower = certificates.lower_bound(own, end.dual, sizes, exact_sums=exact_sums)
        centred = job.first - (plan.span - job.length) // 2
        around = jnp.clip(centred, 0, len(posed.counts) - plan.span)
        nearby, sizes = posed.cut(around, plan.span, lazily=not exact_sums)
        weights = certificates.feasible_weights(nearby, end.weights)
        losses = jax.lax.cond(
            has_weights,
            lambda: certificates.sample_losses(nearby, weights, sizes, exact_sums=exact_sums),
            lambda: jnp.full_like(sizes, jnp.inf),
        )
        losses += certificates.penalty(posed.model.l2, weights, plan.span)
        return Answer(
            lower,
            weights,
            losses,
            around,
            met,
            estimate,
            certificates.breaks_convexity(own, weights),
        )

    return plan.device.map(certify, batch)
