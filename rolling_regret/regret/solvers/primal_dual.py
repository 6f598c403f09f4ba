"""A preconditioned primal-dual method (linearised ADMM), for problems with many weights.

A step costs two products with the feature rows, so they may be sparse, and nothing of size
features x features is formed for wide data. The weights move in a metric `M >= Z^T Z`: exact for
narrow data, otherwise the leading eigenvectors plus a multiple of the identity.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import numerics
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

_STEPS_PER_CHECK = 16
_WIDEST_EXACT_METRIC = 256
_DENSE_RANK = 12
_SPARSE_RANK = 4


class _Metric(NamedTuple):
    """`values` along the rows of `basis`, and `rest` across them. `rest` may be a diagonal."""

    basis: jax.Array
    values: jax.Array
    rest: jax.Array

    def split(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        along = numerics.product(weights, self.basis.T)
        return along, weights - numerics.product(along, self.basis)

    def power(self, weights: jax.Array, exponent: float) -> jax.Array:
        along, across = self.split(weights)
        along *= self.values[None] ** exponent
        return numerics.product(along, self.basis) + across * self.rest**exponent


class _Iterate(NamedTuple):
    weights: jax.Array
    scores: jax.Array
    dual: jax.Array
    gradient: jax.Array


def solve(problem: Problem, goal: Goal, start: Start, most_steps: int) -> Solution:
    """From the start's weights, dual point and step size."""
    metric = _metric(problem)

    def step(carry: tuple[_Iterate, _Iterate], size: jax.Array) -> tuple[_Iterate, _Iterate]:
        old, _ = carry
        weights = _weights_step(problem, metric, old, size)
        scores = problem.rows.scores(weights)
        dual = problem.loss.dual_step(old.dual, 2 * scores - old.scores, problem.labels, size)
        new = _Iterate(weights, scores, dual, problem.dual_gradient(dual))
        return jax.tree.map(lambda x, y: x + problem.loss.relaxation * (y - x), old, new), new

    def unfinished(carry: tuple[_Iterate, Best, jax.Array, int]) -> jax.Array:
        _, best, _, steps = carry
        return ~problem.is_met(goal, best) & (steps < most_steps)

    def stretch(carry: tuple[_Iterate, Best, jax.Array, int]) -> tuple[Any, ...]:
        relaxed, best, size, steps = carry
        relaxed, feasible = jax.lax.fori_loop(
            0, _STEPS_PER_CHECK, lambda _, pair: step(pair, size), (relaxed, relaxed)
        )
        found, imbalance = _assess(problem, feasible)
        # The changes fade, so that the method settles.
        size *= jnp.clip(imbalance**0.25, 0.5, 2) ** jnp.asarray(100 / (100 + steps), size.dtype)
        return relaxed, best.improved(found), size, steps + _STEPS_PER_CHECK

    weights, dual = problem.project(start.weights), problem.loss.feasible(start.dual)
    first = _Iterate(weights, problem.rows.scores(weights), dual, problem.dual_gradient(dual))
    carry = (first, _assess(problem, first)[0], start.size, jnp.int32(0))
    _, best, size, _ = jax.lax.while_loop(unfinished, stretch, carry)  # type: ignore[arg-type]
    return Solution(best, best.upper, size)


def _weights_step(problem: Problem, metric: _Metric, old: _Iterate, size: jax.Array) -> jax.Array:
    """Minimises `<gradient, W> + l2/2 |W|^2 + size/2 |W - old|_M^2` over the domain."""
    stiffness = (size * metric.values[None] + problem.l2, size * metric.rest + problem.l2)
    gradient = old.gradient + problem.l2 * old.weights
    if problem.domain and not problem.domain.round:
        return problem.domain.project(
            old.weights - gradient / stiffness[1], jnp.broadcast_to(stiffness[1], gradient.shape)
        )
    (along, across), (slope_along, slope_across) = metric.split(old.weights), metric.split(gradient)
    along, across = along - slope_along / stiffness[0], across - slope_across / stiffness[1]
    if problem.domain is not None:
        length = jnp.linalg.norm(across)
        along, shortened = problem.domain.project((along, length), stiffness)
        across *= shortened / numerics.above_zero(length)
    return numerics.product(along, metric.basis) + across


def _assess(problem: Problem, point: _Iterate) -> tuple[Best, jax.Array]:
    """The point's bounds, and the ratio of the gap's part in the losses to that in the weights."""
    upper = problem.objective(point.weights, point.scores)
    lower = problem.dual_objective(point.dual, point.gradient)
    response = domains.best_response(problem.domain, point.gradient, problem.l2)
    in_weights = problem.linearised(point.weights, point.gradient)
    in_weights -= problem.linearised(response, point.gradient)
    floor = 1e-6 * jnp.abs(upper - lower) + 1e-30
    imbalance = jnp.maximum(upper - lower - in_weights, floor) / jnp.maximum(in_weights, floor)
    best = Best(point.weights, upper, point.dual, lower)
    if isinstance(problem.domain, domains.NormBall):
        # Weights that already separate classes lose their last loss by growing.
        growth = jnp.minimum(problem.domain.radius / problem.domain.norm(point.weights), 2)
        weights = growth * point.weights
        upper = problem.objective(weights, growth * point.scores)
        best = best.improved(best._replace(weights=weights, upper=upper))
    return best, jnp.nan_to_num(imbalance, nan=1)


def _metric(problem: Problem) -> _Metric:
    rows, dtype = problem.rows, problem.l2.dtype
    width, dense = rows.shape[1], isinstance(rows, design.DenseRows)

    def gram(vectors: jax.Array) -> jax.Array:
        return rows.correlate(problem.weighted(rows.scores(vectors)))

    def floored(values: jax.Array) -> jax.Array:
        return jnp.maximum(values, 10 * jnp.finfo(dtype).eps * values.max() + 1e-30)

    def random(count: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (count, width), dtype)

    if problem.domain and not problem.domain.round:
        diagonal = floored(rows.squared().correlate(problem.sample_weights[None]))
        metric = _Metric(jnp.zeros((0, width), dtype), jnp.zeros(0, dtype), diagonal)
    elif dense and width <= _WIDEST_EXACT_METRIC:
        values, vectors = jnp.linalg.eigh(gram(jnp.eye(width, dtype=dtype)))
        return _Metric(vectors.T, floored(values), floored(values).max())
    else:
        basis = gram(random(min(_DENSE_RANK if dense else _SPARSE_RANK, width)))
        basis = jnp.linalg.qr(gram(jnp.linalg.qr(basis.T)[0].T).T)[0].T
        projected = rows.scores(basis)
        values, rotation = jnp.linalg.eigh(
            numerics.product(problem.weighted(projected), projected.T)
        )
        metric = _Metric(
            numerics.product(rotation.T, basis), floored(values), floored(values).min()
        )

    def power_step(_: int, vectors: jax.Array) -> jax.Array:
        vectors /= jnp.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30
        return metric.power(gram(metric.power(vectors, -0.5)), -0.5)

    # The method converges once 4/3 M >= Z^T Z, which leaves room for this estimate to be low.
    excess = jnp.linalg.norm(jax.lax.fori_loop(0, 6, power_step, random(2)), axis=1).max()
    excess = 1.15 * jnp.maximum(excess, 1)
    return _Metric(metric.basis, excess * metric.values, excess * metric.rest)
