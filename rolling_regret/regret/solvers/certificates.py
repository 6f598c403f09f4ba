"""A trial solution's bounds in float64, widened by a bound on their own rounding error."""

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret.losses import base as losses
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.problem import Problem

_EPS = 2.0**-52
_CONVEXITY_PROBES = (0.0, 0.5, 2.0, -1.0)  # Multiples of the scores.


def lower_bound(
    problem: Problem, dual: jax.Array, row_sizes: jax.Array, *, exact_sums: bool = False
) -> jax.Array:
    """Returns a lower bound on the optimum.

    Args:
        problem: The problem.
        dual: Any dual point.
        row_sizes: Bounds on the rows' L1 norms.
        exact_sums: Costs a pass over all the products, and keeps huge columns from widening it.
    """
    loss = problem.loss
    labels = problem.labels
    rows = problem.rows
    dual = loss.feasible(dual.astype(jnp.float64))
    slopes = problem.weigh(loss.slope(dual, labels))
    # The relative rounding of a sum over the samples, of the gradient, and within one sample.
    of_sum = _EPS * (dual.shape[1] + 8)
    if exact_sums and isinstance(rows, design.DenseRows):
        gradient = rows.correlate_exactly(slopes)
        of_products = _EPS * (2 + of_sum * dual.shape[1])
    else:
        gradient = rows.correlate(slopes)
        of_products = of_sum
    of_sample = _EPS * (len(dual) + 2)
    value = problem.dual_objective(dual, gradient)

    errors = of_products * losses.row_sum(jnp.abs(slopes))
    errors += of_sample * problem.weigh(loss.slope_size(dual, labels))
    gradient_error = losses.total(jnp.where(errors > 0, errors * row_sizes, 0))
    gradient_error += _EPS * (gradient.size + 8) * jnp.abs(gradient).sum()
    value_errors = of_sum * jnp.abs(loss.dual_value(dual, labels))
    value_errors += of_sample * loss.dual_size(dual, labels)
    error = gradient_error * reach(problem, jnp.abs(gradient).max() + gradient_error)
    error += problem.total(value_errors) + of_sum * jnp.abs(value)
    return jnp.where(jnp.isfinite(value - error), value - error, -jnp.inf)


def reach(problem: Problem, steepest: jax.Array) -> jax.Array:
    """Bounds each weight of the best response to a gradient with entries up to `steepest`."""
    free = steepest / problem.l2
    if problem.domain is None:
        return free
    return jnp.fmin(
        jnp.where(domains.holds_zero(problem.domain), free, jnp.inf), problem.domain.radius
    )


def feasible_weights(problem: Problem, weights: jax.Array) -> jax.Array:
    """Moves weights into the domain; or to within rounding of it, if it has no inside."""
    weights = problem.project(weights.astype(problem.l2.dtype))
    rounding = float(jnp.finfo(weights.dtype).eps) * (weights.size + 8)
    return weights * (1 - domains.holds_zero(problem.domain) * rounding)


def sample_losses(
    problem: Problem, weights: jax.Array, row_sizes: jax.Array, *, exact_sums: bool = False
) -> jax.Array:
    """Returns upper bounds on each sample's weighted loss at `feasible_weights`.

    They are without the penalty, and leave room for the rounding of any sum of them. `exact_sums`
    is as in `lower_bound`.
    """
    loss = problem.loss
    labels = problem.labels
    scores = problem.rows.scores(weights)
    values = loss.value(scores, labels)
    terms = row_sizes * jnp.abs(weights).max()
    if exact_sums and isinstance(problem.rows, design.DenseRows):
        # Weights that are only within rounding of their domain may be off in any column.
        magnitudes = design.DenseRows(jnp.abs(problem.rows.matrix))
        by_column = magnitudes.scores(jnp.abs(weights)).sum(axis=0)
        terms = jnp.where(domains.holds_zero(problem.domain), jnp.fmin(by_column, terms), terms)
    distance = 2 * _EPS * (weights.size + 8) * terms
    errors = loss.steepest(scores, labels, distance) * distance
    errors += _EPS * (len(values) + 8) * jnp.abs(values)
    errors += _EPS * (len(scores) + 2) * loss.value_size(scores, labels)
    return problem.weigh(jnp.where(jnp.isnan(values + errors), jnp.inf, values + errors))


def penalty(l2: jax.Array | float, weights: jax.Array, terms: int) -> jax.Array:
    """Returns an upper bound on `l2 / 2 * |W|^2` that survives a sum of so many terms."""
    value = l2 / 2 * jnp.sum(weights * weights) * (1 + _EPS * (4 * weights.size + terms + 32))
    return jnp.where(jnp.isnan(value), jnp.inf, value)


def violates_convexity(problem: Problem, weights: jax.Array) -> jax.Array:
    """Says whether, near the weights' scores, the loss is below a tangent or off its parabolas."""
    loss = problem.loss
    labels = problem.labels
    scores = problem.rows.scores(weights)
    if loss.known_convex:
        return jnp.array(False)
    points = jnp.stack([scores * x for x in (1.0, *_CONVEXITY_PROBES)] + [scores + 1, scores - 1])
    values = jax.vmap(loss.value, (0, None))(points, labels)
    slopes = jax.vmap(loss.gradient, (0, None))(points, labels)
    sizes = jax.vmap(loss.value_size, (0, None))(points, labels)

    # By how much the tangent at each point lies above the loss at each other point.
    rises = jnp.sum(slopes[:, None] * (points[None] - points[:, None]), axis=2)
    excess = values[:, None] + rises - values[None]
    margin = 1e-6 * (sizes[:, None] + sizes[None] + jnp.abs(rises))
    violation = (excess > margin).any(axis=(0, 1))
    violation |= loss.nonnegative & (values < -1e-6 * sizes).any(0)
    if isinstance(loss, losses.Curved):
        # The last two points are one away from the first.
        ranges = jax.vmap(loss.curvature_range, -1, -1)(scores, labels, jnp.ones_like(scores[0]))
        min_rise, max_rise = (x.reshape(-1, x.shape[-1]).sum(axis=0)[None] / 2 for x in ranges)
        above = -excess[0, -2:]
        slack = margin[0, -2:]
        violation |= ((above < min_rise - slack) | (above > max_rise + slack)).any(axis=0)
    return jnp.any(violation & (problem.sample_weights > 0))
