"""Mehrotra's predictor-corrector method, for problems with few weights.

It takes a dozen or two Newton steps however the features are scaled. A piecewise linear loss is a
set of linear constraints per sample, and the domain adds its own; both are eliminated, which leaves
one linear system in the weights. Smooth losses enter through their curvature, and a step is halved
while it gains much less than that predicts. See Nocedal and Wright (2006), chapters 14 and 19.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret.losses import base as losses
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

MOST_STEPS = 80
_TO_BOUNDARY = 0.99
_LEAST_FIRST_SLACK = 0.1
# Of the goal's gap. Any less only spoils the linear system, and then the gradient in a huge column
# never gets small enough for the dual bound.
_LEAST_GAP = 0.01
_LEAST_GAIN = 0.1  # Of the fall that a step's slope predicts.


class _Pairs(NamedTuple):
    """Constraints' slacks and multipliers: both positive, with products that go to zero."""

    slack: jax.Array
    multiplier: jax.Array


class Point(NamedTuple):
    """An iterate or a direction. Either kind of constraint may be absent."""

    variables: jax.Array
    margins: _Pairs | None
    domain: _Pairs | None


def solve(problem: Problem, goal: Goal, start: Start, most_steps: int) -> Solution:
    """From the start's weights."""
    best, _ = iterate(problem, goal, start.weights, most_steps)
    return Solution(best, best.upper, start.size)


def iterate(
    problem: Problem, goal: Goal, start: jax.Array, most_steps: int = MOST_STEPS
) -> tuple[Best, Point]:
    """Solves in float64, from weights in the domain, until the goal is met or the steps run out."""

    def bounds(point: Point) -> Best:
        return problem.bounds(weights_of(problem, point.variables), _dual(problem, point))

    def unfinished(carry: tuple[Point, Best, int]) -> jax.Array:
        point, best, steps = carry
        alive = (steps < most_steps) & jnp.isfinite(point.variables).all()
        return alive & ~problem.is_met(goal, best)

    def step(carry: tuple[Point, Best, int]) -> tuple[Point, Best, int]:
        point, best, steps = carry
        point = _step(problem, point, _LEAST_GAP * goal.gap)
        return point, best.improved(bounds(point)), steps + 1

    first = _start(problem, start)
    unknown = Best(start, jnp.array(jnp.inf), _dual(problem, first), jnp.array(-jnp.inf))
    point, best, _ = jax.lax.while_loop(unfinished, step, (first, unknown, 0))
    return best, point


def weights_of(problem: Problem, variables: jax.Array) -> jax.Array:
    """The weights that the domain's variables stand for."""
    domain: Any = problem.domain
    return variables if domain is None else domain.point_of(variables)


def newton_solver(
    problem: Problem, point: Point, hessian: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """`gradient -> -step` in the variables, given the losses' Hessian in the weights."""
    domain: Any = problem.domain
    hessian += problem.l2 * jnp.eye(len(hessian))
    if point.domain:
        for _ in range(2):
            hessian = jax.vmap(lambda row: _in_variables(problem, point, row).ravel())(hessian).T
        hessian += domain.barrier_hessian(point.variables, *point.domain[::-1])
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    balanced = hessian * jnp.outer(scale, scale) + 1e-14 * jnp.eye(len(hessian))
    factor = jax.lax.linalg.cholesky(balanced, symmetrize_input=False)
    return lambda right: (
        scale * jax.scipy.linalg.cho_solve((factor, True), scale * right.ravel())
    ).reshape(right.shape)


def lagrangian_gradient(
    problem: Problem, point: Point, variables: jax.Array, gradient: jax.Array
) -> jax.Array:
    """The losses' gradient, plus the penalty's and that of the point's domain multipliers."""
    gradient += problem.l2 * weights_of(problem, variables)
    if not point.domain:
        return gradient
    domain: Any = problem.domain
    (of_domain,) = jax.vjp(domain.constraints, point.variables)[1](point.domain.multiplier)
    return _in_variables(problem, point, gradient) + of_domain


def _in_variables(problem: Problem, point: Point, gradient: jax.Array) -> jax.Array:
    weights, pull_back = jax.vjp(lambda x: weights_of(problem, x), point.variables)
    return pull_back(gradient.reshape(weights.shape))[0]


def _scores(problem: Problem, point: Point) -> jax.Array:
    return problem.rows.scores(weights_of(problem, point.variables))


def _start(problem: Problem, weights: jax.Array) -> Point:
    domain: Any = problem.domain
    point = Point(weights if domain is None else domain.variables_at(weights), None, None)
    scores = _scores(problem, point)
    size = problem.weighted(jnp.abs(problem.loss.value(scores, problem.labels))).sum() + 1e-12
    if isinstance(problem.loss, PiecewiseLinear):
        margins = problem.loss.margins(scores, problem.labels)
        slack = (
            margins.max(axis=0, keepdims=True)
            - margins
            + size / (problem.sample_weights.sum() + 1e-12)
        )
        point = point._replace(margins=_Pairs(slack, jnp.full_like(slack, 1 / len(slack))))
    if domain is not None:
        slack = jnp.maximum(-domain.constraints(point.variables), _LEAST_FIRST_SLACK)
        size = jnp.maximum(size, jnp.abs(problem.dual_gradient(_dual(problem, point))).max() * 1e-6)
        multiplier = jnp.full_like(slack, size / max(slack.size, 10))
        point = point._replace(domain=_Pairs(slack, multiplier))
    return point


def _dual(problem: Problem, point: Point) -> jax.Array:
    loss: Any = problem.loss
    if point.margins:
        return loss.dual_of(point.margins.multiplier)
    return loss.dual_at(_scores(problem, point), problem.labels)


def _direction(
    problem: Problem, point: Point, solve_newton: Callable[..., jax.Array], wanted: list[Any]
) -> tuple[Point, jax.Array]:
    """The Newton direction that changes each pair's product as `wanted`, and its descent."""
    loss: Any = problem.loss
    domain: Any = problem.domain

    def margins_change(rise: Any) -> _Pairs:
        slack, multiplier = point.margins  # type: ignore[misc]
        stiffness = multiplier / slack
        push = wanted[0] / slack + stiffness * rise
        level = (losses.row_sum(push) / losses.row_sum(stiffness))[None]
        return _Pairs(level - rise, push - stiffness * level)

    def domain_change(rise: Any) -> _Pairs:
        slack, multiplier = point.domain  # type: ignore[misc]
        change = -(domain.constraints(point.variables) + slack + rise)
        return _Pairs(change, (wanted[1] - multiplier * change) / slack)

    def rise_of(function: Callable[..., jax.Array]) -> jax.Array:
        return jax.jvp(function, (point.variables,), (change,))[1]

    def margins(variables: jax.Array) -> jax.Array:
        return loss.margins(_scores(problem, point._replace(variables=variables)), problem.labels)

    # The multipliers that the step would reach if the variables stood still.
    still = Point(
        jnp.zeros_like(point.variables),
        margins_change(0) if point.margins else None,
        domain_change(0) if point.domain else None,
    )
    aimed = _moved(point, still, 1)
    gradient = problem.dual_gradient(_dual(problem, aimed))
    gradient = lagrangian_gradient(problem, aimed, point.variables, gradient)
    change = -solve_newton(gradient)
    direction = Point(
        change,
        margins_change(jnp.where(_is_counted(problem, point), rise_of(margins), 0))
        if point.margins
        else None,
        domain_change(rise_of(domain.constraints)) if point.domain else None,
    )
    return direction, -jnp.sum(gradient * change)


def _is_counted(problem: Problem, point: Any) -> jax.Array:
    return jax.lax.broadcast_to_rank(problem.sample_weights > 0, point.margins.slack.ndim)


def _step(problem: Problem, point: Point, least_gap: jax.Array) -> Point:
    loss: Any = problem.loss
    rows: Any = problem.rows
    if point.margins:
        curvature = loss.mixed_curvature(point.margins.multiplier / point.margins.slack)
    else:
        curvature = loss.curvature(_scores(problem, point), problem.labels)
    solve_newton = newton_solver(problem, point, rows.hessian(problem.weighted(curvature)))

    def products(of: Point) -> list[Any]:
        margins, domain = (pairs.slack * pairs.multiplier if pairs else None for pairs in of[1:])
        return [
            margins if margins is None else jnp.where(_is_counted(problem, of), margins, 0),
            domain,
        ]

    def total(products: list[Any]) -> Any:
        margins, domain = products
        return sum(map(jnp.sum, jax.tree.leaves([jax.tree.map(problem.weighted, margins), domain])))

    wanted = jax.tree.map(jnp.negative, products(point))
    direction, fall = _direction(problem, point, solve_newton, wanted)
    if point.margins or point.domain:
        gap = total(products(point))
        predicted = _moved(point, direction, _longest_step(point, direction))
        centring = jnp.clip((total(products(predicted)) / gap) ** 3, 1e-3, 1)
        shares = products(jax.tree.map(jnp.ones_like, point))
        if point.margins:
            # A sample's weight multiplies its products, and must not starve the rest.
            shares[0] *= jnp.sum(problem.sample_weights > 0) / problem.sample_weights.sum()
        if problem.domain and problem.domain.round:
            # The ball weighs as several constraints: near its curved edge, steps would be short.
            shares[1] += (total(shares) - 1) / 20
        target = jnp.clip(least_gap, centring * gap, gap) / total(shares)
        wanted = jax.tree.map(
            lambda drop, share, second_order: drop + target * share - second_order,
            wanted,
            shares,
            products(direction),
        )
        direction, fall = _direction(problem, point, solve_newton, wanted)
    length = _longest_step(point, direction)
    if not (point.margins or loss.closed_form):
        length = _backtracked(problem, point, direction, fall, length)
    return _moved(point, direction, length)


def _moved(point: Point, direction: Point, length: Any) -> Point:
    return jax.tree.map(lambda x, change: x + length * change, point, direction)


def _longest_step(point: Point, direction: Point) -> jax.Array:
    """At most 1, and short of making any slack or multiplier negative."""
    rates = jax.tree.map(lambda x, change: jnp.max(-change / x), point[1:], direction[1:])
    return 1 / jnp.max(jnp.array([_TO_BOUNDARY, *jax.tree.leaves(rates)]) / _TO_BOUNDARY)


def _backtracked(
    problem: Problem, point: Point, direction: Point, fall: jax.Array, length: jax.Array
) -> jax.Array:
    """Halves the step while the losses' rise above their tangent eats most of the `fall`."""
    scores, change = jax.jvp(
        lambda x: _scores(problem, point._replace(variables=x)),
        (point.variables,),
        (direction.variables,),
    )
    now, slope = jax.jvp(problem.total_loss, (scores,), (change,))

    def overshoots(length: jax.Array) -> jax.Array:
        most = now + 1e-12 * (jnp.abs(now) + 1) + length * (slope + (1 - _LEAST_GAIN) * fall)
        return ~(problem.total_loss(scores + length * change) <= most) & (length > 1e-15)

    return jax.lax.while_loop(overshoots, lambda length: length / 2, length)
