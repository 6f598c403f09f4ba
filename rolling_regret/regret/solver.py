"""Solves batches of problems on one segment's samples, and certifies the results."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, domains
from rolling_regret.models import linear, losses
from rolling_regret.regret import design, interior_point, primal_dual, problem, segments

# Newton's steps cost the cube of the number of weights.
_MOST_WEIGHTS_NEWTON_FIRST = 256
_MOST_WEIGHTS_NEWTON = 1500
# One compilation serves all jobs that exceed the window by at most a part in this many.
USUAL_EXCESS = 10
_FIRST_DUAL_STEP = 0.1
_WARM_STARTS = 16


class Job(NamedTuple):
    """A problem on `length` samples from `first`, with a `problem.Goal`."""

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


class Solver:
    """One segment on the device, with the warm starts that its solves leave each other.

    Attributes:
        efforts: How many methods there are to try on a job, each more dogged than the last.
        cheap: Whether a solve takes about a millisecond.
        batch: How many jobs `solve` takes at once.
    """

    def __init__(
        self, model: linear.Linear, domain: domains.Domain | None, chunk: chunks.Chunk, window: int
    ) -> None:
        features, labels = chunk
        self._model, self._domain, self._window = model, domain, window
        starts = len(labels) - window + 1
        most = segments.starts_per_segment(window)
        length = window - 1 + min(most, max(chunks.next_power_of_two(starts), 4096))
        row_sizes = np.asarray(abs(features).sum(axis=1), np.float64) * (1 + 1e-3)
        with jax.enable_x64(True):
            rows = design.on_device(features, length, window)
            extras = (jnp.asarray(chunks.padded(x, length)) for x in (labels, row_sizes))
            self._samples = _Samples(rows, *extras)
        self._shape = (model.shape[0], rows.shape[1])
        self._methods = _methods(rows, self._shape)
        self.efforts = len(self._methods)
        self.cheap = self._methods[0].most_steps is None and math.prod(self._shape) <= 64
        self.batch = (4 if self.cheap else 1) if jax.default_backend() == "cpu" else 32
        self._dual = np.zeros((self._shape[0], length))
        if model.score_loss.classifies:
            self._dual[chunks.padded(labels, length), np.arange(length)] = 1
        self._recent: collections.deque[tuple[int, np.ndarray, float]] = collections.deque(
            [(-length, np.zeros(self._shape), _FIRST_DUAL_STEP)], _WARM_STARTS
        )

    def solve(self, jobs: Sequence[Job], effort: int = 0) -> list[Answer]:
        """Solves up to `batch` jobs in one call to the device."""
        method, length = self._methods[effort], self._dual.shape[1]
        span = min(2 * self._window, length)
        usual = min(self._window + self._window // USUAL_EXCESS, span)
        capacity = usual if max(job.length for job in jobs) <= usual else span
        padded = [*jobs, *[jobs[0]._replace(gap=np.inf)] * (self.batch - len(jobs))]
        offsets = [min(job.first, length - capacity) for job in padded]
        starts = None
        if method.most_steps:
            starts = _stacked([self._start(offset, capacity) for offset in offsets])
        with jax.enable_x64(True):
            outputs = _solve_batch(
                self._samples,
                (float(self._model.l2), self._domain),
                (_stacked(padded), np.array(offsets), starts),
                _Plan(self._model.score_loss, self._shape, method, self._window, capacity, span),
            )
            answers, ends = jax.device_get(outputs)
        for index, job in enumerate(jobs if ends else ()):
            self._remember(job, offsets[index], primal_dual.Start(*(x[index] for x in ends)))
        return [Answer(*(field[index] for field in answers)) for index in range(len(jobs))]

    def _start(self, offset: int, capacity: int) -> primal_dual.Start:
        _, weights, size = min(reversed(self._recent), key=lambda old: abs(old[0] - offset))
        return primal_dual.Start(weights, self._dual[:, offset : offset + capacity], size)

    def _remember(self, job: Job, offset: int, end: primal_dual.Start) -> None:
        if all(np.isfinite(part).all() for part in end):
            solved = end.dual[:, job.first - offset :][:, : job.length]
            self._dual[:, job.first : job.first + job.length] = solved
            self._recent.append((job.first, end.weights, float(end.size)))


def _methods(rows: design.Design, shape: tuple[int, int]) -> list[_Method]:
    newton, quick, dogged = _Method(np.float64), _Method(np.float32, 400), _Method(np.float64, 8000)
    weights = shape[0] * shape[1]
    # Newton's method needs one Gram matrix for each pair of classes.
    if isinstance(rows, design.SparseRows) or weights > _MOST_WEIGHTS_NEWTON or shape[0] > 40:
        return [quick, dogged]
    return [newton, dogged] if weights <= _MOST_WEIGHTS_NEWTON_FIRST else [quick, newton, dogged]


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


@functools.partial(jax.jit, static_argnames="plan")
def _solve_batch(samples: _Samples, comparator: Any, batch: Any, plan: _Plan) -> Any:
    def solve(item: Any) -> Any:
        return _solve(plan, samples, *comparator, *item)

    # A CPU gains nothing from lockstep, in which every job waits for the slowest.
    return jax.lax.map(solve, batch) if jax.default_backend() == "cpu" else jax.vmap(solve)(batch)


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
