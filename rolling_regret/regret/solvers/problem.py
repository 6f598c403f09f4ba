"""The comparator's problem on a range of samples, and the bounds that a trial solution gives.

minimise  sum_t count_t * loss(W z_t, y_t) + l2 / 2 * |W|^2  over W in the domain
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains, losses, pytrees
from rolling_regret.losses import vectorised
from rolling_regret.regret.solvers import design


class Goal(NamedTuple):
    """A solver stops once its bounds are within `gap`, or its lower bound reaches `enough`."""

    gap: Any
    enough: Any = jnp.inf


class Best(NamedTuple):
    """The best weights and the best dual point so far, with the bounds that they give."""

    weights: jax.Array
    upper: jax.Array
    dual: jax.Array
    lower: jax.Array

    def improved(self, other: "Best") -> "Best":
        """The better of each. A NaN never wins, and never stays."""
        lowers = (other.upper < self.upper) | jnp.isnan(self.upper)
        raises = (other.lower > self.lower) | jnp.isnan(self.lower)
        return Best(*map(jnp.where, (lowers, lowers, raises, raises), other, self))


@pytrees.traced("rows", "labels", "counts", "l2", "domain", "tilt", "offset")
@dataclasses.dataclass(frozen=True)
class Problem:
    """A problem on some of a fixed number of rows.

    Attributes:
        labels: With the samples on the last axis.
        counts: Each sample's weight, and 0 for the rows that are left out.
        l2: The whole penalty.
        tilt: With `offset`, a linear term `<tilt, W> + offset` that stands for further samples.
    """

    loss: losses.Loss
    rows: design.Design
    labels: jax.Array
    counts: jax.Array
    l2: jax.Array
    domain: domains.Domain | None
    tilt: Any = 0.0
    offset: Any = 0.0

    def counted(self, values: jax.Array) -> jax.Array:
        """Each sample's values, along the last axis, times its count."""
        counts = jax.lax.broadcast_to_rank(self.counts, values.ndim)
        return jnp.where(counts > 0, counts * values, 0)

    def total(self, values: jax.Array) -> jax.Array:
        """The sum of a value per sample, times its count."""
        return vectorised.total(self.counted(values))

    def project(self, weights: jax.Array) -> jax.Array:
        return weights if self.domain is None else self.domain.project(weights)

    def total_loss(self, scores: jax.Array) -> jax.Array:
        return self.total(self.loss.value(scores, self.labels))

    def objective(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        """An upper bound on the optimum, for feasible weights and their scores."""
        return self.total_loss(scores) + self.offset + self.linearised(weights, self.tilt)

    def dual_gradient(self, dual: jax.Array) -> jax.Array:
        """The gradient, with respect to the weights, of the dual point's linear bound."""
        return self.rows.correlate(self.counted(self.loss.slope(dual, self.labels))) + self.tilt

    def linearised(self, weights: jax.Array, gradient: jax.Array) -> jax.Array:
        """The part of a dual point's bound on the objective that depends on the weights."""
        return jnp.sum(weights * (gradient + self.l2 / 2 * weights))

    def dual_objective(self, dual: jax.Array, gradient: jax.Array) -> jax.Array:
        """A lower bound on the optimum, for a feasible dual point and its `dual_gradient`."""
        response = domains.best_response(self.domain, gradient, self.l2)
        total = self.total(self.loss.dual_value(dual, self.labels)) + self.offset
        return total + self.linearised(response, gradient)

    def bounds(self, weights: jax.Array, dual: jax.Array) -> Best:
        """The bounds of any weights and any dual point, once they are made feasible."""
        weights, dual = self.project(weights), self.loss.feasible(dual)
        upper = self.objective(weights, self.rows.scores(weights))
        return Best(weights, upper, dual, self.dual_objective(dual, self.dual_gradient(dual)))

    def is_met(self, goal: Goal, best: Best) -> jax.Array:
        lower = jnp.maximum(best.lower, 0) if self.loss.nonnegative else best.lower
        return (best.upper - lower <= goal.gap) | (lower >= goal.enough)
