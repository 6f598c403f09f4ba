"""Mehrotra's predictor-corrector method, for problems with few weights.

It takes a dozen or two Newton steps however the features are scaled. A piecewise linear loss is a
set of linear constraints per sample, and the domain adds its own; both are eliminated, which leaves
one linear system in the weights. Smooth losses enter through their curvature, and a step is halved
while it gains much less than that predicts. See Nocedal and Wright (2006), chapters 14 and 19.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import hardware, loops, numerics
from rolling_regret.losses import base as losses
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.arrays import Index, Scalar
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

MAX_STEPS = 80
_TO_BOUNDARY = 0.99  # The share of the way to the nearest constraint that a step may go.
_MIN_FIRST_SLACK = 0.1
# Of the goal's gap. Any less only spoils the linear system, and then the gradient in a huge column
# never gets small enough for the dual bound.
_MIN_GAP = 0.01
_MAX_HALVINGS = 50
_MIN_GAIN = 0.1  # Of the fall that a step's slope predicts.


class _Pairs(NamedTuple):
    """Constraints' slacks and multipliers: both positive, with products that go to zero."""

    slack: jax.Array
    multiplier: jax.Array


class Point(NamedTuple):
    """An iterate or a direction. Either kind of constraint may be absent."""

    variables: jax.Array
    margins: _Pairs | None
    domain: _Pairs | None


class _Products(NamedTuple):
    """Slack times multiplier, or a change in that, for each constraint of either kind."""

    margins: jax.Array | None
    domain: jax.Array | None


class _State(NamedTuple):
    point: Point
    best: Best
    steps: Index


def solve(problem: Problem, goal: Goal, start: Start, max_steps: int) -> Solution:
    """Solves from the start's weights."""
    best, _ = iterate(problem, goal, jnp.asarray(start.weights), max_steps)
    return Solution(best, best.upper, start.step_size)


def iterate(
    problem: Problem, goal: Goal, start: jax.Array, max_steps: int = MAX_STEPS
) -> tuple[Best, Point]:
    """Solves in float64, from weights in the domain, until the goal is met or the steps run out."""

    def should_continue(state: _State) -> jax.Array:
        alive = (state.steps < max_steps) & jnp.isfinite(state.point.variables).all()
        return alive & ~problem.is_met(goal, state.best)

    def advance(state: _State) -> _State:
        """Takes a step, and updates the bounds."""
        point = _step(problem, state.point, _MIN_GAP * goal.gap)
        bounds = problem.bounds(weights_of(problem, point.variables), _dual(problem, point))
        return _State(point, state.best.merge(bounds), state.steps + 1)

    first = _first_point(problem, start)
    unknown = Best(start, jnp.array(jnp.inf), _dual(problem, first), jnp.array(-jnp.inf))
    state = loops.iterate_while(should_continue, advance, _State(first, unknown, steps=0))
    return state.best, state.point


def weights_of(problem: Problem, variables: jax.Array) -> jax.Array:
    """Returns the weights that the domain's variables stand for."""
    if problem.domain is None:
        return variables
    return _domain(problem).point_of(variables)


def newton_solver(
    problem: Problem, point: Point, hessian: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """Returns `gradient -> -step` in the variables, given the losses' Hessian in the weights."""
    hessian += problem.l2 * jnp.eye(len(hessian))
    if point.domain:
        for _ in range(2):  # Its rows, and then its columns.
            hessian = jax.vmap(lambda row: _to_variables(problem, point, row).ravel())(hessian).T
        hessian += _domain(problem).barrier_hessian(
            point.variables, point.domain.multiplier, point.domain.slack
        )
    scale = jax.lax.rsqrt(jnp.diag(hessian))
    balanced = hessian * jnp.outer(scale, scale) + 1e-14 * jnp.eye(len(hessian))
    factor = numerics.cholesky(balanced)

    def solve_newton(gradient: jax.Array) -> jax.Array:
        solution = numerics.solve_cholesky(factor, scale * gradient.ravel())
        return (scale * solution).reshape(gradient.shape)

    return solve_newton


def lagrangian_gradient(
    problem: Problem, point: Point, variables: jax.Array, gradient: jax.Array
) -> jax.Array:
    """Adds to the losses' gradient the penalty's, and that of the point's domain multipliers."""
    gradient += problem.l2 * weights_of(problem, variables)
    if not point.domain:
        return gradient
    _, pull_back = jax.vjp(_domain(problem).constraints, point.variables)
    (of_domain,) = pull_back(point.domain.multiplier)
    return _to_variables(problem, point, gradient) + of_domain


def _domain(problem: Problem) -> domains.Constrained:
    assert isinstance(problem.domain, domains.Constrained)
    return problem.domain


def _to_variables(problem: Problem, point: Point, gradient: jax.Array) -> jax.Array:
    """Converts a gradient in the weights to one in the domain's variables."""
    weights, pull_back = jax.vjp(lambda x: weights_of(problem, x), point.variables)
    (in_variables,) = pull_back(gradient.reshape(weights.shape))
    return in_variables


def _scores(problem: Problem, variables: jax.Array) -> jax.Array:
    return problem.rows.scores(weights_of(problem, variables))


def _dual(problem: Problem, point: Point) -> jax.Array:
    """Returns the dual point that goes with an iterate."""
    if point.margins:
        return problem.piecewise_loss.dual_of(point.margins.multiplier)
    return problem.loss.dual_at(_scores(problem, point.variables), problem.labels)


def _first_point(problem: Problem, weights: jax.Array) -> Point:
    """Gives the weights slacks and multipliers on the scale of their loss."""
    variables = weights
    if problem.domain is not None:
        variables = _domain(problem).variables_at(weights)
    point = Point(variables, margins=None, domain=None)
    scores = _scores(problem, variables)
    size = problem.weigh(jnp.abs(problem.loss.value(scores, problem.labels))).sum() + 1e-12
    if isinstance(problem.loss, PiecewiseLinear):
        margins = problem.loss.margins(scores, problem.labels)
        slack = margins.max(axis=0, keepdims=True) - margins
        slack += size / (problem.sample_weights.sum() + 1e-12)
        point = point._replace(margins=_Pairs(slack, jnp.full_like(slack, 1 / len(slack))))
    if problem.domain is not None:
        slack = jnp.maximum(-_domain(problem).constraints(variables), _MIN_FIRST_SLACK)
        size = jnp.maximum(size, jnp.abs(problem.dual_gradient(_dual(problem, point))).max() * 1e-6)
        multiplier = jnp.full_like(slack, size / max(slack.size, 10))
        point = point._replace(domain=_Pairs(slack, multiplier))
    return point


def _step(problem: Problem, point: Point, min_gap: Scalar) -> Point:
    """Takes one step: the predictor, its correction if there are constraints, and a length."""
    if point.margins:
        stiffness = point.margins.multiplier / point.margins.slack
        curvature = problem.piecewise_loss.mixed_curvature(stiffness)
    else:
        curvature = problem.loss.curvature(_scores(problem, point.variables), problem.labels)
    hessian = design.as_dense(problem.rows).hessian(problem.weigh(curvature))
    solve_newton = newton_solver(problem, point, hessian)

    change = jax.tree.map(jnp.negative, _products(problem, point))
    direction, fall = _direction(problem, point, solve_newton, change)
    if point.margins or point.domain:
        change = _correct(problem, point, direction, change, min_gap)
        direction, fall = _direction(problem, point, solve_newton, change)
    length = _max_step_length(point, direction)
    if not (point.margins or problem.loss.closed_form):
        length = _backtrack(problem, point, direction, fall, length)
    return _move(point, direction, length)


def _correct(
    problem: Problem, point: Point, predictor: Point, change: _Products, min_gap: Scalar
) -> _Products:
    """Adds centring and the predictor's second-order term to the products' wanted change."""
    gap = _duality_gap(problem, _products(problem, point))
    predicted = _move(point, predictor, _max_step_length(point, predictor))
    centring = jnp.clip((_duality_gap(problem, _products(problem, predicted)) / gap) ** 3, 1e-3, 1)
    shares = _products(problem, jax.tree.map(jnp.ones_like, point))
    if shares.margins is not None:
        # A sample's weight multiplies its products, and must not starve the rest.
        per_weight = jnp.sum(problem.sample_weights > 0) / problem.sample_weights.sum()
        shares = shares._replace(margins=shares.margins * per_weight)
    if shares.domain is not None and _domain(problem).round:
        # The ball weighs as several constraints: near its curved edge, steps would be short.
        shares = shares._replace(domain=shares.domain + (_duality_gap(problem, shares) - 1) / 20)
    target = jnp.clip(min_gap, centring * gap, gap) / _duality_gap(problem, shares)
    return jax.tree.map(
        lambda drop, share, second_order: drop + target * share - second_order,
        change,
        shares,
        _products(problem, predictor),
    )


def _products(problem: Problem, point: Point) -> _Products:
    margins = None
    if point.margins:
        margins = point.margins.slack * point.margins.multiplier
    domain = None
    if point.domain:
        domain = point.domain.slack * point.domain.multiplier
    if margins is not None:
        margins = _mask_samples(problem, margins)
    return _Products(margins, domain)


def _duality_gap(problem: Problem, products: _Products) -> Scalar:
    """Sums the products, each sample's times its weight."""
    if products.margins is not None:
        products = products._replace(margins=problem.weigh(products.margins))
    return sum(jnp.sum(values) for values in jax.tree.leaves(products))


def _mask_samples(problem: Problem, values: jax.Array) -> jax.Array:
    """Zeroes the values of the samples that are left out."""
    return jnp.where(jax.lax.broadcast_to_rank(problem.sample_weights > 0, values.ndim), values, 0)


def _direction(
    problem: Problem,
    point: Point,
    solve_newton: Callable[[jax.Array], jax.Array],
    wanted: _Products,
) -> tuple[Point, jax.Array]:
    """Returns the Newton direction that changes each product as `wanted`, and its descent."""

    def change_margins(rise: Scalar) -> _Pairs:
        """Returns the change in the margins' pairs, if the margins rise by so much."""
        assert point.margins and wanted.margins is not None
        stiffness = point.margins.multiplier / point.margins.slack
        push = wanted.margins / point.margins.slack + stiffness * rise
        level = (losses.row_sum(push) / losses.row_sum(stiffness))[None]
        return _Pairs(slack=level - rise, multiplier=push - stiffness * level)

    def change_domain(rise: Scalar) -> _Pairs:
        """Returns the change in the domain's pairs, if its constraints rise by so much."""
        assert point.domain and wanted.domain is not None
        slack = -(_domain(problem).constraints(point.variables) + point.domain.slack + rise)
        multiplier = (wanted.domain - point.domain.multiplier * slack) / point.domain.slack
        return _Pairs(slack, multiplier)

    def margins_at(variables: jax.Array) -> jax.Array:
        return problem.piecewise_loss.margins(_scores(problem, variables), problem.labels)

    # The multipliers that the step would reach if the variables stood still.
    still = Point(jnp.zeros_like(point.variables), margins=None, domain=None)
    if point.margins:
        still = still._replace(margins=change_margins(0))
    if point.domain:
        still = still._replace(domain=change_domain(0))
    aim = _move(point, still, 1)
    gradient = problem.dual_gradient(_dual(problem, aim))
    gradient = lagrangian_gradient(problem, aim, point.variables, gradient)

    change = -solve_newton(gradient)
    direction = Point(change, margins=None, domain=None)
    if point.margins:
        _, rise = jax.jvp(margins_at, (point.variables,), (change,))
        direction = direction._replace(margins=change_margins(_mask_samples(problem, rise)))
    if point.domain:
        _, rise = jax.jvp(_domain(problem).constraints, (point.variables,), (change,))
        direction = direction._replace(domain=change_domain(rise))
    return direction, -jnp.sum(gradient * change)


def _move(point: Point, direction: Point, length: Scalar) -> Point:
    return jax.tree.map(lambda x, change: x + length * change, point, direction)


def _max_step_length(point: Point, direction: Point) -> jax.Array:
    """Returns at most 1, and stops short of making any slack or multiplier negative."""
    rates = jax.tree.map(
        lambda x, change: jnp.max(-change / x),
        (point.margins, point.domain),
        (direction.margins, direction.domain),
    )
    return 1 / jnp.max(jnp.array([_TO_BOUNDARY, *jax.tree.leaves(rates)]) / _TO_BOUNDARY)


def _backtrack(
    problem: Problem, point: Point, direction: Point, fall: jax.Array, length: jax.Array
) -> jax.Array:
    """Halves the step while the losses' rise above their tangent eats most of the `fall`."""
    scores, change = jax.jvp(
        lambda variables: _scores(problem, variables), (point.variables,), (direction.variables,)
    )
    loss, slope = jax.jvp(problem.total_loss, (scores,), (change,))

    def overshoots(length: jax.Array) -> jax.Array:
        """Says whether a step of this length gains too little."""
        limit = loss + 1e-12 * (jnp.abs(loss) + 1) + length * (slope + (1 - _MIN_GAIN) * fall)
        return ~(problem.total_loss(scores + length * change) <= limit) & (
            length > 0.5**_MAX_HALVINGS
        )

    if hardware.current().sequential:
        return jax.lax.while_loop(overshoots, lambda length: length / 2, length)
    lengths = length * 0.5 ** jnp.arange(_MAX_HALVINGS + 1)
    return lengths[jax.vmap(overshoots)(lengths).argmin()]
