"""Solves batches of problems on one segment's samples, and certifies the results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import hardware
from rolling_regret.regret.solvers import certificates, interior_point, posing, primal_dual, problem

# Newton's steps cost the cube of the number of weights.
_MOST_WEIGHTS_NEWTON_FIRST = 256
_MOST_WEIGHTS_NEWTON = 2500
_MOST_CHEAP_WEIGHTS = 64
# One compilation serves all jobs that exceed the window by at most a part in this many.
USUAL_EXCESS = 10
_FIRST_DUAL_STEP = 0.1
_WARM_STARTS = 16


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
        losses: Upper bounds on its losses, on the samples from `offset`.
        offset: The first sample of `losses`.
        met: Whether the job's goal was reached.
        breach: Whether the loss turned out not to be convex.
    """

    lower: Any
    weights: Any
    losses: Any
    offset: Any
    met: Any
    breach: Any


class Method(NamedTuple):
    """The interior-point method, or the primal-dual one with a limit on its steps."""

    dtype: type
    most_steps: int | None = None


_NEWTON, _QUICK, _THOROUGH = Method(np.float64), Method(np.float32, 400), Method(np.float64, 8000)


class WarmStarts(NamedTuple):
    """Each sample's latest dual point, and the latest solves' first samples, weights and steps."""

    dual: np.ndarray
    recent: tuple[tuple[int, np.ndarray, float], ...]


def methods_for(posed: posing.Posed) -> list[Method]:
    """The methods to try on a job, from the quickest on."""
    if not posed.suits_newton or posed.size > _MOST_WEIGHTS_NEWTON:
        return [_QUICK, _THOROUGH]
    return [_QUICK] * (posed.size > _MOST_WEIGHTS_NEWTON_FIRST) + [_NEWTON, _THOROUGH]


def is_cheap(posed: posing.Posed) -> bool:
    """Whether a solve takes about a millisecond."""
    return posed.suits_newton and posed.size <= _MOST_CHEAP_WEIGHTS


def batch_size(posed: posing.Posed) -> int:
    """How many jobs `solve` takes at once."""
    device = hardware.current()
    return device.cheap_solves if is_cheap(posed) else device.costly_solves


def solve(
    posed: posing.Posed, warm: WarmStarts | None, jobs: Sequence[Job], effort: int
) -> tuple[Job, Answer, WarmStarts | None]:
    """Solves up to `batch_size` jobs with the method number `effort`, in one call. Needs x64.

    Returns:
        The jobs, padded and stacked; their answers, still on the device; and new warm starts.
    """
    method, longest, length = methods_for(posed)[effort], posed.longest, len(posed.counts)
    span = min(2 * longest, length)
    usual = min(longest + longest // USUAL_EXCESS, span)
    capacity = usual if max(job.length for job in jobs) <= usual else span
    batch = _stacked([*jobs, *[jobs[0]._replace(gap=np.inf)] * (batch_size(posed) - len(jobs))])
    offsets, starts = np.minimum(batch.first, length - capacity), None
    if method.most_steps:
        warm = warm or _cold_start(posed)
        starts = _stacked([_nearest_start(warm, offset, capacity) for offset in offsets])
    plan = _Plan(method, capacity, span, hardware.current())
    answers, ends = _solve_batch(posed, (batch, offsets, starts), plan)
    if warm and ends:
        warm = _remembered(warm, jobs, offsets, jax.device_get(ends))
    return batch, answers, warm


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


def _nearest_start(warm: WarmStarts, offset: int, capacity: int) -> primal_dual.Start:
    _, weights, size = min(reversed(warm.recent), key=lambda old: abs(old[0] - offset))
    return primal_dual.Start(weights, warm.dual[:, offset : offset + capacity], size)


def _remembered(
    warm: WarmStarts, jobs: Sequence[Job], offsets: np.ndarray, ends: primal_dual.Start
) -> WarmStarts:
    dual, recent = warm.dual.copy(), warm.recent
    for job, offset, *end in zip(jobs, offsets, *ends, strict=False):
        if all(np.isfinite(part).all() for part in end):
            weights, solved, size = end
            own = solved[:, job.first - offset :][:, : job.length]
            dual[:, job.first : job.first + job.length] = own
            recent = (*recent, (job.first, weights.astype(float), float(size)))[-_WARM_STARTS:]
    return WarmStarts(dual, recent)


def _stacked(items: Sequence[Any]) -> Any:
    return type(items[0])(*(np.array(field) for field in zip(*items, strict=True)))


class _Plan(NamedTuple):
    """The static part of a solve. `capacity` rows are solved on, and `span` rows are scored."""

    method: Method
    capacity: int
    span: int
    device: hardware.Hardware


@hardware.certifying_jit("plan")
def _solve_batch(posed: posing.Posed, batch: Any, plan: _Plan) -> Any:
    return plan.device.map(lambda item: _solve(plan, posed, *item), batch)


def _solve(
    plan: _Plan, posed: posing.Posed, job: Job, offset: jax.Array, start: primal_dual.Start | None
) -> tuple[Answer, primal_dual.Start | None]:
    dtype, goal = plan.method.dtype, problem.Goal(job.gap, job.enough)
    own = posing.restricted(
        posed.cut(offset, plan.capacity, dtype)[0], job.first - offset, job.length
    )
    # Fewer samples than a window still bear a whole window's penalty, and more bear their own.
    own = dataclasses.replace(
        own, l2=(own.l2 * jnp.maximum(job.length / posed.window, 1)).astype(dtype)
    )
    if start is None:
        best, end = interior_point.solve(own, goal, posed.start())[0], None
    else:
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        best, size = primal_dual.solve(own, goal, start, plan.method.most_steps or 0)
        end = primal_dual.Start(best.weights, best.dual, size)

    exact, sizes = posed.cut(offset, plan.capacity)
    exact = posing.restricted(exact, job.first - offset, job.length)
    lower = certificates.lower_bound(exact, best.dual, sizes, exact_sums=start is None)
    around = jnp.clip(job.first - (plan.span - job.length) // 2, 0, len(posed.counts) - plan.span)
    nearby, sizes = posed.cut(around, plan.span)
    weights = certificates.feasible_weights(nearby, best.weights)
    losses = certificates.sample_losses(nearby, weights, sizes)
    losses += certificates.penalty(posed.model.l2, weights, plan.span)
    breach = certificates.breaks_convexity(exact, weights)
    return Answer(lower, weights, losses, around, own.is_met(goal, best), breach), end
