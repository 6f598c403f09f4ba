"""Solves batches of problems on one segment's samples, and certifies the results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, domains, hardware, losses
from rolling_regret.models import linear
from rolling_regret.regret import segments
from rolling_regret.regret.solvers import design, interior_point, primal_dual, problem

# Newton's steps cost the cube of the number of weights.
_MOST_WEIGHTS_NEWTON_FIRST = 256
_MOST_WEIGHTS_NEWTON = 1500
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
        losses: Upper bounds on one comparator's losses, on the samples from `offset`.
        offset: The first sample of `losses`.
        met: Whether the job's goal was reached.
    """

    lower: Any
    losses: Any
    offset: Any
    met: Any


class _Method(NamedTuple):
    """The interior-point method, or the primal-dual one with a limit on its steps."""

    dtype: type
    most_steps: int | None = None


class _Samples(NamedTuple):
    rows: design.Design
    labels: jax.Array
    row_sizes: jax.Array


class Solver(NamedTuple):
    """One segment on the device, with the methods to try on a job, from the quickest on."""

    model: linear.Linear
    domain: domains.Domain | None
    window: int
    samples: _Samples
    methods: list[_Method]
    device: hardware.Hardware

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights, without the features that the segment never uses."""
        return self.model.shape[0], self.samples.rows.shape[1]

    @property
    def cheap(self) -> bool:
        """Whether a solve takes about a millisecond."""
        return self.methods[0].most_steps is None and math.prod(self.shape) <= 64

    @property
    def batch(self) -> int:
        """How many jobs `solve` takes at once."""
        return self.device.cheap_solves if self.cheap else self.device.costly_solves


class WarmStarts(NamedTuple):
    """Each sample's latest dual point, and the latest solves' first samples, weights and steps."""

    dual: np.ndarray
    recent: tuple[tuple[int, np.ndarray, float], ...]


def solver_for(
    model: linear.Linear, domain: domains.Domain | None, chunk: chunks.Chunk, window: int
) -> Solver:
    """Puts a segment's samples on the device."""
    features, labels = chunk
    length = segments.capacity(len(labels), window)
    row_sizes = np.asarray(abs(features).sum(axis=1), np.float64) * (1 + 1e-3)
    with jax.enable_x64(True):
        rows = design.on_device(features, length, window)
        samples = _Samples(
            rows, *(jnp.asarray(chunks.padded(x, length)) for x in (labels, row_sizes))
        )
    methods = _methods(rows, (model.shape[0], rows.shape[1]))
    return Solver(model, domain, window, samples, methods, hardware.current())


def solve(
    solver: Solver, warm: WarmStarts | None, jobs: Sequence[Job], effort: int
) -> tuple[Job, Answer, WarmStarts | None]:
    """Solves up to `solver.batch` jobs with the method number `effort`, in one call. Needs x64.

    Returns:
        The jobs, padded and stacked; their answers, still on the device; and new warm starts.
    """
    method, window, length = solver.methods[effort], solver.window, len(solver.samples.labels)
    span = min(2 * window, length)
    usual = min(window + window // USUAL_EXCESS, span)
    capacity = usual if max(job.length for job in jobs) <= usual else span
    batch = _stacked([*jobs, *[jobs[0]._replace(gap=np.inf)] * (solver.batch - len(jobs))])
    offsets, starts = np.minimum(batch.first, length - capacity), None
    if method.most_steps:
        warm = warm or _cold_start(solver)
        starts = _stacked([_nearest_start(warm, offset, capacity) for offset in offsets])
    plan = _Plan(
        solver.model.score_loss, solver.shape, method, window, capacity, span, solver.device
    )
    comparator = (float(solver.model.l2), solver.domain)
    answers, ends = _solve_batch(solver.samples, comparator, (batch, offsets, starts), plan)
    if warm and ends:
        warm = _remembered(warm, jobs, offsets, jax.device_get(ends))
    return batch, answers, warm


def _cold_start(solver: Solver) -> WarmStarts:
    """Zero weights, and the dual point whose slope is zero."""
    labels = np.asarray(solver.samples.labels)
    dual = np.zeros((solver.shape[0], len(labels)))
    if solver.model.score_loss.classifies:
        dual[labels, np.arange(len(labels))] = 1
    return WarmStarts(dual, ((-len(labels), np.zeros(solver.shape), _FIRST_DUAL_STEP),))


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
            dual[:, job.first : job.first + job.length] = solved[:, job.first - offset :][
                :, : job.length
            ]
            recent = (*recent, (job.first, weights, float(size)))[-_WARM_STARTS:]
    return WarmStarts(dual, recent)


def _methods(rows: design.Design, shape: tuple[int, int]) -> list[_Method]:
    newton, quick, thorough = (
        _Method(np.float64),
        _Method(np.float32, 400),
        _Method(np.float64, 8000),
    )
    weights = shape[0] * shape[1]
    # Newton's method needs one Gram matrix for each pair of classes.
    if isinstance(rows, design.SparseRows) or weights > _MOST_WEIGHTS_NEWTON or shape[0] > 40:
        return [quick, thorough]
    return (
        [newton, thorough] if weights <= _MOST_WEIGHTS_NEWTON_FIRST else [quick, newton, thorough]
    )


def _stacked(items: Sequence[Any]) -> Any:
    return type(items[0])(*(np.array(field) for field in zip(*items, strict=True)))


class _Plan(NamedTuple):
    """The static part of a solve. `capacity` rows are solved on, and `span` rows are scored."""

    loss: losses.Loss
    shape: tuple[int, int]
    method: _Method
    window: int
    capacity: int
    span: int
    device: hardware.Hardware


@hardware.certifying_jit("plan")
def _solve_batch(samples: _Samples, comparator: Any, batch: Any, plan: _Plan) -> Any:
    def solve(item: Any) -> Any:
        return _solve(plan, samples, *comparator, *item)

    return plan.device.map(solve, batch)


def _solve(
    plan: _Plan,
    samples: _Samples,
    l2: jax.Array,
    domain: domains.Domain | None,
    job: Job,
    offset: jax.Array,
    start: primal_dual.Start | None,
) -> tuple[Answer, primal_dual.Start | None]:
    def cut(values: jax.Array, offset: jax.Array, length: int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(values, offset, length)

    def posed(offset: jax.Array, length: int, l2: jax.Array, dtype: type) -> problem.Problem:
        places = offset + jnp.arange(length) - job.first
        labels = cut(samples.labels, offset, length)
        return problem.Problem(
            plan.loss,
            samples.rows.cut(offset, length, dtype),
            labels if plan.loss.classifies else labels.astype(dtype),
            (places >= 0) & (places < job.length),
            *jax.tree.map(lambda x: jnp.asarray(x, dtype), (l2, domain)),
        )

    # Fewer samples than a window still bear a whole window's penalty.
    penalty, dtype = l2 * jnp.maximum(job.length, plan.window), plan.method.dtype
    posed_job = posed(offset, plan.capacity, penalty, dtype)
    goal = problem.Goal(jnp.asarray(job.gap), jnp.asarray(job.enough))
    if start is None:
        best, end = interior_point.solve(posed_job, goal, plan.shape), None
    else:
        start = jax.tree.map(lambda x: x.astype(dtype), start)
        best, size = primal_dual.solve(posed_job, goal, start, plan.method.most_steps or 0)
        end = primal_dual.Start(best.weights, best.dual, size)

    lower = problem.certified_optimum(
        posed(offset, plan.capacity, l2 * plan.window, np.float64),
        best.dual,
        cut(samples.row_sizes, offset, plan.capacity),
    )
    around = jnp.clip(job.first - (plan.span - job.length) // 2, 0, len(samples.labels) - plan.span)
    bounds = problem.certified_losses(
        posed(around, plan.span, l2, np.float64),
        best.weights,
        cut(samples.row_sizes, around, plan.span),
    )
    return Answer(lower, bounds, around, best.meets(goal)), end
