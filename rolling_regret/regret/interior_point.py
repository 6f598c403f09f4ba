"""Mehrotra's predictor-corrector method, for problems with few weights.

It takes a dozen or two Newton steps however the features are scaled. The hinge is a set of linear
constraints per sample, and the domain adds its own; both are eliminated, which leaves one linear
system in the weights. Smooth losses enter through their curvature and a backtracking search.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains
from rolling_regret.models import losses
from rolling_regret.regret import design
from rolling_regret.regret.problem import Best, Goal, Problem

_MOST_STEPS = 80
_TO_BOUNDARY = 0.99


class _Pairs(NamedTuple):
    """Constraints' slacks and multipliers: both positive, with products that go to zero."""

    slack: jax.Array
    multiplier: jax.Array


class _Point(NamedTuple):
    """An iterate or a direction. Either kind of constraint may be absent."""

    weights: jax.Array
    hinge: _Pairs | None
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
    hinge = domain = None
    if isinstance(problem.loss, losses.Hinge):
        slack = 2 - problem.loss.margins(scores, problem.labels)
        hinge = _Pairs(slack, jnp.full_like(slack, 1 / len(slack)))
    if problem.domain is not None:
        slack = -_constraints(problem.domain, weights)
        size = problem.objective(weights, scores) / max(slack.size, 10)
        domain = _Pairs(slack, jnp.full_like(slack, size + 1e-12))
    return _Point(weights, hinge, domain)


def _dual(problem: Problem, point: _Point) -> jax.Array:
    if point.hinge is not None:
        return point.hinge.multiplier
    return problem.loss.dual_at(problem.rows.scores(point.weights), problem.labels)


def _constraints(domain: Any, weights: jax.Array) -> jax.Array:
    """The domain as values that must be at most zero. They are -1 at its centre."""
    unit = weights / domain.radius
    if isinstance(domain, domains.Box):
        return jnp.stack([unit, -unit]) - 1
    return jnp.sum(unit * unit) - 1


def _domain_curvature(domain: Any, weights: jax.Array, pairs: _Pairs) -> jax.Array:
    stiffness = pairs.multiplier / pairs.slack
    if isinstance(domain, domains.Box):
        return jnp.diag(stiffness.sum(axis=0).ravel()) / domain.radius**2
    normal = 2 * weights.ravel() / domain.radius**2
    bending = 2 * pairs.multiplier / domain.radius**2 * jnp.eye(weights.size)
    return stiffness * jnp.outer(normal, normal) + bending


def _grams(problem: Problem) -> Any:
    """The function `c -> [Z^T diag(c_i) Z]`, for a stack of sample weights."""
    assert isinstance(problem.rows, design.DenseRows)
    columns = problem.rows.matrix.T

    def gram(weights: jax.Array) -> jax.Array:
        return design.matmul(columns * weights[None], problem.rows.matrix)  # type: ignore

    return lambda stack: jax.lax.map(gram, problem.masked(stack), batch_size=16)


def _loss_curvature(grams: Any, stiffness: jax.Array) -> jax.Array:
    """`sum_t (diag(c) - c c^T / sum(c)) (x) z z^T`, built pair by pair so that nothing cancels."""
    classes = len(stiffness)
    first, second = np.array(list(itertools.combinations(range(classes), 2))).T
    differences = np.eye(classes)[first] - np.eye(classes)[second]
    per_pair = grams(stiffness[first] * stiffness[second] / stiffness.sum(axis=0, keepdims=True))
    pattern = differences[:, :, None] * differences[:, None, :]
    blocks = jnp.einsum("pkl,pij->kilj", pattern, per_pair, precision="highest")
    return blocks.reshape(classes * per_pair.shape[1], -1)


def _newton_solver(problem: Problem, grams: Any, point: _Point, dual: jax.Array) -> Any:
    if point.hinge is not None:
        hessian = _loss_curvature(grams, dual / point.hinge.slack)
    elif problem.loss.classifies:
        hessian = _loss_curvature(grams, dual)
    else:
        hessian = grams(jnp.ones_like(dual))[0]
    identity = jnp.eye(len(hessian))
    hessian += problem.l2 * identity
    if point.domain is not None:
        hessian += _domain_curvature(problem.domain, point.weights, point.domain)
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    factor = jnp.linalg.cholesky(hessian * jnp.outer(scale, scale) + 1e-14 * identity)
    return lambda right: (
        scale * jax.scipy.linalg.cho_solve((factor, True), scale * right.ravel())
    ).reshape(right.shape)


def _direction(
    problem: Problem, point: _Point, dual: jax.Array, solve_newton: Any, wanted: list[Any]
) -> _Point:
    """The Newton direction in which each product of a pair changes by its entry of `wanted`."""

    def hinge_change(score_change: Any) -> _Pairs:
        slack, multiplier = point.hinge  # type: ignore[misc]
        stiffness = multiplier / slack
        push = wanted[0] / slack + stiffness * score_change
        level = push.sum(axis=0, keepdims=True) / stiffness.sum(axis=0, keepdims=True)
        return _Pairs(level - score_change, push - stiffness * level)

    def domain_change(constraint_change: Any) -> _Pairs:
        slack, multiplier = point.domain  # type: ignore[misc]
        change = -(constraints + slack + constraint_change)
        return _Pairs(change, (wanted[1] - multiplier * change) / slack)

    gradient = problem.l2 * point.weights
    gradient += problem.pull(dual + hinge_change(0).multiplier if point.hinge else dual)
    if point.domain:
        constraints, along = jax.linearize(lambda w: _constraints(problem.domain, w), point.weights)
        multiplier = point.domain.multiplier + domain_change(0).multiplier
        gradient += jax.linear_transpose(along, point.weights)(multiplier)[0]
    change = -solve_newton(gradient)
    return _Point(
        change,
        hinge_change(problem.masked(problem.rows.scores(change))) if point.hinge else None,
        domain_change(along(change)) if point.domain else None,
    )


def _step(problem: Problem, grams: Any, point: _Point) -> _Point:
    dual = _dual(problem, point)
    solve_newton = _newton_solver(problem, grams, point, dual)

    def products(point: _Point) -> list[Any]:
        hinge, domain = (pairs.slack * pairs.multiplier if pairs else None for pairs in point[1:])
        return [None if hinge is None else problem.masked(hinge), domain]

    def total(point: _Point) -> Any:
        return sum(part.sum() for part in jax.tree.leaves(products(point)))

    wanted = jax.tree.map(jnp.negative, products(point))
    direction = _direction(problem, point, dual, solve_newton, wanted)
    target = 0.0
    if point.hinge or point.domain:
        predicted = _moved(point, direction, _longest_step(point, direction))
        ones = jax.tree.map(jnp.ones_like, point)
        centring = jnp.clip((total(predicted) / total(point)) ** 3, 1e-3, 1)
        # The ball weighs as several constraints: near its curved edge, steps would be short.
        shares = products(ones)
        if isinstance(problem.domain, domains.Ball):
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
    if isinstance(problem.loss, losses.Logistic):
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
