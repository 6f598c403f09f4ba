"""A preconditioned primal-dual method (linearised ADMM), for problems with many weights.

A step costs two products with the feature rows, so they may be sparse, and nothing of size
features x features is formed for wide data. The weights move in a metric `M >= Z^T Z`: exact for
narrow data, otherwise the leading eigenvectors plus a multiple of the identity.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import numerics
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

_STEPS_PER_CHECK = 16
_MAX_WIDTH_EXACT_METRIC = 256
# How many leading eigenvectors the metric of wider data has.
_DENSE_RANK = 12
_SPARSE_RANK = 4


class _Metric(NamedTuple):
    """`values` along the rows of `basis`, and `rest` across them. `rest` may be a diagonal."""

    basis: jax.Array
    values: jax.Array
    rest: jax.Array

    def split(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the weights' coordinates along the basis, and their part across it."""
        along = numerics.product(weights, self.basis.T)
        return along, weights - numerics.product(along, self.basis)

    def power(self, weights: jax.Array, exponent: float) -> jax.Array:
        """Multiplies the weights by a power of the metric."""
        along, across = self.split(weights)
        along *= self.values[None] ** exponent
        return numerics.product(along, self.basis) + across * self.rest**exponent


class _Iterate(NamedTuple):
    """Weights with their scores, and a dual point with its gradient."""

    weights: jax.Array
    scores: jax.Array
    dual: jax.Array
    gradient: jax.Array


class _State(NamedTuple):
    iterate: _Iterate
    best: Best
    step_size: jax.Array
    steps: jax.Array


def solve(problem: Problem, goal: Goal, start: Start, max_steps: int) -> Solution:
    """Solves from the start's weights, dual point and step size."""
    metric = _estimate_metric(problem)

    def step(old: _Iterate, size: jax.Array) -> tuple[_Iterate, _Iterate]:
        """Returns the over-relaxed iterate to go on from, and the plain one, which is feasible."""
        weights = _step_weights(problem, metric, old, size)
        scores = problem.rows.scores(weights)
        dual = problem.loss.dual_step(old.dual, 2 * scores - old.scores, problem.labels, size)
        new = _Iterate(weights, scores, dual, problem.dual_gradient(dual))
        return jax.tree.map(lambda x, y: x + problem.loss.relaxation * (y - x), old, new), new

    def should_continue(state: _State) -> jax.Array:
        return ~problem.is_met(goal, state.best) & (state.steps < max_steps)

    def advance(state: _State) -> _State:
        """Takes some steps, updates the bounds, and adapts the step size."""

        def repeat(_: int, iterates: tuple[_Iterate, _Iterate]) -> tuple[_Iterate, _Iterate]:
            relaxed, _feasible = iterates
            return step(relaxed, state.step_size)

        iterates = (state.iterate, state.iterate)
        relaxed, feasible = jax.lax.fori_loop(0, _STEPS_PER_CHECK, repeat, iterates)
        bounds, imbalance = _assess(problem, feasible)
        factor = jnp.clip(imbalance**0.25, 0.5, 2)
        # The changes fade, so that the method settles.
        fade = jnp.asarray(100 / (100 + state.steps), state.step_size.dtype)
        step_size = state.step_size * factor**fade
        return _State(relaxed, state.best.merge(bounds), step_size, state.steps + _STEPS_PER_CHECK)

    weights = problem.project(jnp.asarray(start.weights))
    dual = problem.loss.feasible(jnp.asarray(start.dual))
    first = _Iterate(weights, problem.rows.scores(weights), dual, problem.dual_gradient(dual))
    best, _ = _assess(problem, first)
    state = _State(first, best, jnp.asarray(start.step_size), steps=jnp.int32(0))
    state = jax.lax.while_loop(should_continue, advance, state)
    return Solution(state.best, state.best.upper, state.step_size)


def _step_weights(problem: Problem, metric: _Metric, old: _Iterate, size: jax.Array) -> jax.Array:
    """Minimises `<gradient, W> + l2/2 |W|^2 + size/2 |W - old|_M^2` over the domain."""
    stiffness_along = size * metric.values[None] + problem.l2
    stiffness_across = size * metric.rest + problem.l2
    gradient = old.gradient + problem.l2 * old.weights
    if problem.domain and not problem.domain.round:  # Then the metric is diagonal.
        free = old.weights - gradient / stiffness_across
        return problem.domain.project(free, jnp.broadcast_to(stiffness_across, gradient.shape))
    along, across = metric.split(old.weights)
    slope_along, slope_across = metric.split(gradient)
    along -= slope_along / stiffness_along
    across -= slope_across / stiffness_across
    if problem.domain is not None:
        length = jnp.linalg.norm(across)
        stiffness = (stiffness_along, stiffness_across)
        along, new_length = problem.domain.project((along, length), stiffness)
        across *= new_length / numerics.above_zero(length)
    return numerics.product(along, metric.basis) + across


def _assess(problem: Problem, point: _Iterate) -> tuple[Best, jax.Array]:
    """Returns the point's bounds, and the gap's part in the losses over its part in the weights."""
    upper = problem.objective(point.weights, point.scores)
    lower = problem.dual_objective(point.dual, point.gradient)
    response = domains.best_response(problem.domain, point.gradient, problem.l2)
    in_weights = problem.weights_term(point.weights, point.gradient)
    in_weights -= problem.weights_term(response, point.gradient)
    floor = 1e-6 * jnp.abs(upper - lower) + 1e-30
    imbalance = jnp.maximum(upper - lower - in_weights, floor) / jnp.maximum(in_weights, floor)
    best = Best(point.weights, upper, point.dual, lower)
    if isinstance(problem.domain, domains.NormBall):
        # Weights that already separate classes lose their last loss by growing.
        growth = jnp.minimum(problem.domain.radius / problem.domain.norm(point.weights), 2)
        weights = growth * point.weights
        upper = problem.objective(weights, growth * point.scores)
        best = best.merge(best._replace(weights=weights, upper=upper))
    return best, jnp.nan_to_num(imbalance, nan=1)


def _estimate_metric(problem: Problem) -> _Metric:
    """Finds a metric that is about `Z^T Z` or more, and that suits the domain's projection."""
    rows = problem.rows
    assert not isinstance(rows, design.LazyRows)
    dtype = problem.l2.dtype
    width = rows.shape[1]
    dense = isinstance(rows, design.DenseRows)

    def gram(vectors: jax.Array) -> jax.Array:
        """Multiplies by the weighted `Z^T Z`."""
        return rows.correlate(problem.weigh(rows.scores(vectors)))

    def floor(values: jax.Array) -> jax.Array:
        """Raises the values that are mere rounding beside the largest."""
        return jnp.maximum(values, 10 * jnp.finfo(dtype).eps * values.max() + 1e-30)

    def orthonormalise(vectors: jax.Array) -> jax.Array:
        return numerics.orthonormal_factor(vectors.T).T

    def random(count: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (count, width), dtype)

    if problem.domain and not problem.domain.round:
        diagonal = floor(rows.square().correlate(problem.sample_weights[None]))
        metric = _Metric(jnp.zeros((0, width), dtype), jnp.zeros(0, dtype), diagonal)
    elif dense and width <= _MAX_WIDTH_EXACT_METRIC:
        values, vectors = numerics.eigh(gram(jnp.eye(width, dtype=dtype)))
        return _Metric(vectors.T, floor(values), floor(values).max())
    else:
        rank = _DENSE_RANK if dense else _SPARSE_RANK
        basis = gram(random(min(rank, width)))
        basis = orthonormalise(gram(orthonormalise(basis)))
        projected = rows.scores(basis)
        small_gram = numerics.product(problem.weigh(projected), projected.T)
        values, rotation = numerics.eigh(small_gram)
        basis = numerics.product(rotation.T, basis)
        metric = _Metric(basis, floor(values), floor(values).min())

    def power_step(_: int, vectors: jax.Array) -> jax.Array:
        """Takes a step of the power method on `Z^T Z`, in the metric."""
        vectors /= jnp.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30
        return metric.power(gram(metric.power(vectors, -0.5)), -0.5)

    # The method converges once 4/3 M >= Z^T Z, which leaves room for this estimate to be low.
    excess = jnp.linalg.norm(jax.lax.fori_loop(0, 6, power_step, random(2)), axis=1).max()
    excess = 1.15 * jnp.maximum(excess, 1)
    return _Metric(metric.basis, excess * metric.values, excess * metric.rest)
