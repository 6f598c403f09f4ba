"""Mehrotra's predictor-corrector method, for problems with few weights.

It takes a dozen or two Newton steps however the features are scaled. The hinge is a set of linear
constraints per sample, and the domain adds its own; both are eliminated, which leaves one linear
system in the weights. Smooth losses enter through their curvature and a backtracking search.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret.losses.base import Grams
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.problem import Best, Goal, Problem

_MOST_STEPS = 80
_TO_BOUNDARY = 0.99


class _Pairs(NamedTuple):
    """Constraints' slacks and multipliers: both positive, with products that go to zero."""

    slack: jax.Array
    multiplier: jax.Array


class _Point(NamedTuple):
    """An iterate or a direction. Either kind of constraint may be absent."""

    weights: jax.Array
    margins: _Pairs | None
    domain: _Pairs | None


def solve(problem: Problem, goal: Goal, shape: tuple[int, int]) -> Best:
    """Solves from zero weights, in float64, until the goal is met or the steps run out."""
    grams = _grams(problem)

    def bounds(point: _Point) -> Best:
        return problem.bounds(point.weights, _dual(problem, point))

    def unfinished(carry: tuple[_Point, Best, int]) -> jax.Array:
        point, best, steps = carry
        return ~best.meets(goal) & (steps < _MOST_STEPS) & jnp.isfinite(point.weights).all()

    def step(carry: tuple[_Point, Best, int]) -> tuple[_Point, Best, int]:
        point, best, steps = carry
        point = _step(problem, grams, point)
        return point, best.improved(bounds(point)), steps + 1

    start = _start(problem, shape)
    return jax.lax.while_loop(unfinished, step, (start, bounds(start), 0))[1]


def _start(problem: Problem, shape: tuple[int, int]) -> _Point:
    weights = jnp.zeros(shape)
    scores = problem.rows.scores(weights)
    margins = domain = None
    if problem.loss.piecewise_linear:
        slack = 2 - problem.loss.margins(scores, problem.labels)
        margins = _Pairs(slack, jnp.full_like(slack, 1 / len(slack)))
    if problem.domain is not None:
        slack = -problem.domain.constraints(weights)
        size = problem.objective(weights, scores) / max(slack.size, 10)
        domain = _Pairs(slack, jnp.full_like(slack, size + 1e-12))
    return _Point(weights, margins, domain)


def _dual(problem: Problem, point: _Point) -> jax.Array:
    if point.margins is not None:
        return point.margins.multiplier
    return problem.loss.dual_at(problem.rows.scores(point.weights), problem.labels)


def _grams(problem: Problem) -> Grams:
    """The function `c -> [Z^T diag(c_i) Z]`, for a stack of sample weights."""
    assert isinstance(problem.rows, design.DenseRows)
    columns = problem.rows.matrix.T

    def gram(weights: jax.Array) -> jax.Array:
        return design.matmul(columns * weights[None], problem.rows.matrix)  # type: ignore

    return lambda stack: jax.lax.map(gram, problem.masked(stack), batch_size=16)


def _newton_solver(
    problem: Problem, grams: Grams, point: _Point
) -> Callable[[jax.Array], jax.Array]:
    if point.margins is not None:
        curvature = point.margins.multiplier / point.margins.slack
    else:
        curvature = problem.loss.curvature(problem.rows.scores(point.weights), problem.labels)
    hessian = problem.loss.hessian(curvature, grams)
    identity = jnp.eye(len(hessian))
    hessian += problem.l2 * identity
    if problem.domain and point.domain:
        slack, multiplier = point.domain
        hessian += problem.domain.barrier_hessian(point.weights, multiplier, slack)
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    factor = jnp.linalg.cholesky(hessian * jnp.outer(scale, scale) + 1e-14 * identity)
    return lambda right: (
        scale * jax.scipy.linalg.cho_solve((factor, True), scale * right.ravel())
    ).reshape(right.shape)


def _direction(
    problem: Problem, point: _Point, dual: jax.Array, solve_newton: Any, wanted: list[Any]
) -> _Point:
    """The Newton direction in which each product of a pair changes by its entry of `wanted`."""

    def margin_change(score_change: Any) -> _Pairs:
        slack, multiplier = point.margins  # type: ignore[misc]
        stiffness = multiplier / slack
        push = wanted[0] / slack + stiffness * score_change
        level = push.sum(axis=0, keepdims=True) / stiffness.sum(axis=0, keepdims=True)
        return _Pairs(level - score_change, push - stiffness * level)

    def domain_change(constraint_change: Any) -> _Pairs:
        slack, multiplier = point.domain  # type: ignore[misc]
        change = -(constraints + slack + constraint_change)
        return _Pairs(change, (wanted[1] - multiplier * change) / slack)

    gradient = problem.l2 * point.weights
    gradient += problem.dual_gradient(dual + margin_change(0).multiplier if point.margins else dual)
    if problem.domain and point.domain:
        constraints, along = jax.linearize(problem.domain.constraints, point.weights)
        multiplier = point.domain.multiplier + domain_change(0).multiplier
        gradient += jax.linear_transpose(along, point.weights)(multiplier)[0]
    change = -solve_newton(gradient)
    return _Point(
        change,
        margin_change(problem.masked(problem.rows.scores(change))) if point.margins else None,
        domain_change(along(change)) if point.domain else None,
    )


def _step(problem: Problem, grams: Grams, point: _Point) -> _Point:
    dual = _dual(problem, point)
    solve_newton = _newton_solver(problem, grams, point)

    def products(point: _Point) -> list[Any]:
        margins, domain = (pairs.slack * pairs.multiplier if pairs else None for pairs in point[1:])
        return [None if margins is None else problem.masked(margins), domain]

    def total(point: _Point) -> Any:
        return sum(part.sum() for part in jax.tree.leaves(products(point)))

    wanted = jax.tree.map(jnp.negative, products(point))
    direction = _direction(problem, point, dual, solve_newton, wanted)
    target = 0.0
    if point.margins or point.domain:
        predicted = _moved(point, direction, _longest_step(point, direction))
        ones = jax.tree.map(jnp.ones_like, point)
        centring = jnp.clip((total(predicted) / total(point)) ** 3, 1e-3, 1)
        # The ball weighs as several constraints: near its curved edge, steps would be short.
        shares = products(ones)
        if problem.domain and problem.domain.round:
            shares[1] += (total(ones) - 1) / 20
        target = centring * total(point) / sum(x.sum() for x in jax.tree.leaves(shares))
        wanted = jax.tree.map(
            lambda drop, share, second_order: drop + target * share - second_order,
            wanted,
            shares,
            products(direction),
        )
        direction = _direction(problem, point, dual, solve_newton, wanted)
    length = _longest_step(point, direction)
    if not (problem.loss.piecewise_linear or problem.loss.quadratic):
        length = _backtracked(problem, point, direction, length)
    return _moved(point, direction, length)


def _moved(point: _Point, direction: _Point, length: jax.Array) -> _Point:
    return jax.tree.map(lambda x, change: x + length * change, point, direction)


def _longest_step(point: _Point, direction: _Point) -> jax.Array:
    """At most 1, and short of making any slack or multiplier negative."""
    rates = jax.tree.map(lambda x, change: jnp.max(-change / x), point[1:], direction[1:])
    return 1 / jnp.max(jnp.array([_TO_BOUNDARY, *jax.tree.leaves(rates)]) / _TO_BOUNDARY)


def _backtracked(
    problem: Problem, point: _Point, direction: _Point, length: jax.Array
) -> jax.Array:
    """Halves the step while the loss exceeds its quadratic model by more than the curvature term.

    The logistic loss is nearly flat far from the boundary, where a full Newton step overshoots.
    """
    scores, change = problem.rows.scores(point.weights), problem.rows.scores(direction.weights)

    def loss(length: jax.Array) -> jax.Array:
        return problem.masked(problem.loss.value(scores + length * change, problem.labels)).sum()

    zero = jnp.zeros_like(length)
    now, (slope, curvature) = loss(zero), jax.jvp(jax.grad(loss), (zero,), (zero + 1,))

    def overshoots(length: jax.Array) -> jax.Array:
        model = now * (1 + 1e-12) + length * (slope + length * curvature) + 1e-12
        return (loss(length) > model) & (length > 1e-6)

    return jax.lax.while_loop(overshoots, lambda length: length / 2, length)
