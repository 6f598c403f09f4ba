"""The comparator's problem on a range of samples, and the bounds that a trial solution gives.

minimise  sum_t loss(W z_t, y_t) + l2 / 2 * |W|^2  over W in the domain
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains, losses, pytrees
from rolling_regret.regret.solvers import design

_EPS = 2.0**-52


class Goal(NamedTuple):
    """A solver stops once its bounds are within `gap`, or its lower bound reaches `enough`."""

    gap: jax.Array
    enough: jax.Array


class Best(NamedTuple):
    """The best weights and the best dual point so far, with the bounds that they give."""

    weights: jax.Array
    upper: jax.Array
    dual: jax.Array
    lower: jax.Array

    def improved(self, other: "Best") -> "Best":
        """The better of each. A NaN never wins."""
        lowers, raises = other.upper < self.upper, other.lower > self.lower
        return Best(*map(jnp.where, (lowers, lowers, raises, raises), other, self))

    def meets(self, goal: Goal) -> jax.Array:
        lower = jnp.maximum(self.lower, 0)  # No loss that needs a solver is ever negative.
        return (self.upper - lower <= goal.gap) | (lower >= goal.enough)


@pytrees.traced("rows", "labels", "included", "l2", "domain")
@dataclasses.dataclass(frozen=True)
class Problem:
    """`included` picks the samples from rows of a fixed number. `l2` is the whole penalty."""

    loss: losses.Loss
    rows: design.Design
    labels: jax.Array
    included: jax.Array
    l2: jax.Array
    domain: domains.Domain | None

    def masked(self, values: jax.Array) -> jax.Array:
        """Zero for the samples, along the last axis, that are not included."""
        return jnp.where(jax.lax.broadcast_to_rank(self.included, values.ndim), values, 0)

    def project(self, weights: jax.Array) -> jax.Array:
        return weights if self.domain is None else self.domain.project(weights)

    def objective(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        """An upper bound on the optimum, for feasible weights and their scores."""
        total = self.masked(self.loss.value(scores, self.labels)).sum()
        return total + self.l2 / 2 * jnp.sum(weights * weights)

    def dual_gradient(self, dual: jax.Array) -> jax.Array:
        """The gradient, with respect to the weights, of the dual point's linear bound."""
        return self.rows.correlate(self.masked(self.loss.slope(dual, self.labels)))

    def linearised(self, weights: jax.Array, gradient: jax.Array) -> jax.Array:
        """The part of a dual point's bound on the objective that depends on the weights."""
        return jnp.sum(weights * (gradient + self.l2 / 2 * weights))

    def dual_objective(self, dual: jax.Array, gradient: jax.Array) -> jax.Array:
        """A lower bound on the optimum, for a feasible dual point and its `dual_gradient`."""
        response = domains.best_response(self.domain, gradient, self.l2)
        total = self.masked(self.loss.dual_value(dual, self.labels)).sum()
        return total + self.linearised(response, gradient)

    def bounds(self, weights: jax.Array, dual: jax.Array) -> Best:
        """The bounds of any weights and any dual point, once they are made feasible."""
        weights, dual = self.project(weights), self.loss.feasible(dual)
        upper = self.objective(weights, self.rows.scores(weights))
        return Best(weights, upper, dual, self.dual_objective(dual, self.dual_gradient(dual)))


def certified_optimum(problem: Problem, dual: jax.Array, row_sizes: jax.Array) -> jax.Array:
    """A float64 lower bound on the optimum, less an allowance for its own rounding.

    `row_sizes` are the rows' L1 norms.
    """
    loss, labels = problem.loss, problem.labels
    dual = loss.feasible(dual.astype(jnp.float64))
    gradient = problem.dual_gradient(dual)
    value = problem.dual_objective(dual, gradient)
    rounding = _EPS * (len(labels) + len(dual) + 8)
    slopes = loss.slope_size(dual, labels)
    gradient_error = rounding * problem.masked(slopes * row_sizes).sum()
    reach = (jnp.abs(gradient).max() + gradient_error) / problem.l2
    if problem.domain is not None:
        reach = jnp.fmin(reach, problem.domain.radius)
    size = problem.masked(jnp.abs(loss.dual_value(dual, labels))).sum() + jnp.abs(value)
    return jnp.nan_to_num(value - gradient_error * reach - rounding * size, nan=-jnp.inf)


def certified_losses(problem: Problem, weights: jax.Array, row_sizes: jax.Array) -> jax.Array:
    """Float64 upper bounds on every row's `f_t(W)`, where the problem's `l2` is one sample's."""
    weights = weights.astype(jnp.float64)
    rounding = _EPS * (weights.size + 8)
    weights = problem.project(weights) * (1 - rounding)
    scores = problem.rows.scores(weights)
    values = problem.loss.value(scores, problem.labels) + problem.l2 / 2 * jnp.sum(weights**2)
    error = rounding * row_sizes * jnp.abs(weights).max()
    slopes = problem.loss.steepest(scores, problem.labels, error)
    # A window's sum of these is rounded once per term.
    values = (values + slopes * error) * (1 + _EPS * len(values))
    return jnp.where(jnp.isnan(values), jnp.inf, values)
