"""The comparator's problem on a range of samples, and the bounds that a trial solution gives.

minimise  sum_t c_t * loss(W z_t, y_t) + l2 / 2 * |W|^2  over W in the domain
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains, losses
from rolling_regret._core import chunks, hardware, pytrees
from rolling_regret.losses import base
from rolling_regret.models import linear
from rolling_regret.regret.solvers import design


class Goal(NamedTuple):
    """A solver stops once its bounds are within `gap`, or its lower bound reaches `enough`.

    If `lower_only` matters, it may also give up once that has stalled.
    """

    gap: Any
    enough: Any = jnp.inf
    lower_only: Any = False


class Start(NamedTuple):
    """Where a solve begins, and the dual step size that it adapts from."""

    weights: Any
    dual: Any
    size: Any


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


class Solution(NamedTuple):
    """What a solver reached: its bounds, the likely optimum, and its adapted dual step size."""

    best: Best
    estimate: jax.Array
    size: Any


@pytrees.traced("rows", "labels", "sample_weights", "l2", "domain", "linear_term", "offset")
@dataclasses.dataclass(frozen=True)
class Problem:
    """A problem on some of a fixed number of rows.

    Attributes:
        labels: With the samples on the last axis.
        sample_weights: Each sample's weight, and 0 for the rows that are left out.
        l2: The whole penalty.
        linear_term: `<linear_term, W> + offset` stands for further samples.
    """

    loss: losses.Loss
    rows: design.Design
    labels: jax.Array
    sample_weights: jax.Array
    l2: jax.Array
    domain: domains.Domain | None
    linear_term: Any = 0.0
    offset: Any = 0.0

    def weighted(self, values: jax.Array) -> jax.Array:
        """Each sample's values, along the last axis, times its weight."""
        sample_weights = jax.lax.broadcast_to_rank(self.sample_weights, values.ndim)
        return jnp.where(sample_weights > 0, sample_weights * values, 0)

    def total(self, values: jax.Array) -> jax.Array:
        """The sum of a value per sample, times its weight."""
        return base.total(self.weighted(values))

    def project(self, weights: jax.Array) -> jax.Array:
        return weights if self.domain is None else self.domain.project(weights)

    def total_loss(self, scores: jax.Array) -> jax.Array:
        return self.total(self.loss.value(scores, self.labels))

    def objective(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        """An upper bound on the optimum, for feasible weights and their scores."""
        return self.total_loss(scores) + self.offset + self.linearised(weights, self.linear_term)

    def dual_gradient(self, dual: jax.Array) -> jax.Array:
        """The gradient, with respect to the weights, of the dual point's linear bound."""
        return (
            self.rows.correlate(self.weighted(self.loss.slope(dual, self.labels)))
            + self.linear_term
        )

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


@pytrees.traced("model", "domain", "window", "rows", "labels", "sample_weights", "row_sizes")
@dataclasses.dataclass(frozen=True)
class SegmentData:
    """All the windows' problems. Only `longest`, not the window itself, is compiled in.

    Attributes:
        labels: With the samples on the last axis.
        sample_weights: The samples' weights, and 0 for padding.
        row_sizes: Bounds on the rows' L1 norms.
    """

    model: linear.Linear
    domain: domains.Domain | None
    window: Any
    longest: int
    rows: design.Design
    labels: jax.Array
    sample_weights: jax.Array
    row_sizes: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weights, without any features that the segment never uses."""
        return self.model.shape[0], self.rows.shape[1]

    @property
    def suits_newton(self) -> bool:
        """Whether the interior-point method can work on it, given the time."""
        constrained = self.domain is None or isinstance(self.domain, domains.Constrained)
        return constrained and isinstance(self.rows, design.DenseRows)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    def start(self) -> jax.Array:
        """The model's initial weights, moved into the domain."""
        weights = jnp.full(self.shape, self.model.score_loss.initial_total / self.shape[1])
        return weights if self.domain is None else self.domain.project(weights)

    def cut(
        self, offset: Any, length: int, dtype: Any = np.float64, *, lazily: bool = False
    ) -> tuple[Problem, Any]:
        """The problem on `length` rows from `offset`, with a window's penalty; and their sizes.

        Rows that are cut `lazily` serve only for the two products, but are never copied whole.
        """
        labels, sample_weights, sizes = (
            jax.lax.dynamic_slice_in_dim(values, offset, length, axis=-1)
            for values in (self.labels, self.sample_weights, self.row_sizes)
        )
        labels = labels if self.model.classifies else labels.astype(dtype)
        rest = (sample_weights, self.window * self.model.l2, self.domain, 0.0, 0.0)
        rest = jax.tree.map(lambda x: jnp.asarray(x, dtype), rest)
        rows: design.Design = self.rows.cut(offset, length, dtype)
        if lazily and isinstance(self.rows, design.DenseRows) and hardware.current().sequential:
            rows = design.LazyRows(self.rows.matrix, offset, length)
        return Problem(self.model.score_loss, rows, labels, *rest), sizes


def restricted(whole: Problem, first: Any, length: Any) -> Problem:
    """The problem on `length` of its samples from `first`."""
    places = jnp.arange(len(whole.sample_weights)) - first
    inside = (places >= 0) & (places < length)
    return dataclasses.replace(whole, sample_weights=jnp.where(inside, whole.sample_weights, 0))


def segment_data(
    model: linear.Linear,
    domain: domains.Domain | None,
    chunk: chunks.Chunk,
    window: int,
    longest: int,
    length: int,
) -> SegmentData:
    """The chunk, padded to `length`. It may be traced, if it is dense. Needs x64."""
    features, labels, weights = chunks.parts(chunk)
    xp: Any = jnp if pytrees.is_traced(chunk) else np

    def padded(values: Any) -> jax.Array:
        return jnp.asarray(design.padded(values, length).T)

    # A product is quicker than a sum along rows. The factor covers its rounding in float32.
    row_sizes = (abs(features) @ xp.ones(features.shape[1], features.dtype)).astype(np.float64)
    row_sizes *= 1 + max(1e-3, features.shape[1] * 2.0**-22)
    sample_weights = xp.ones(len(labels)) if weights is None else weights
    rows = design.on_device(features, length, longest)
    return SegmentData(
        model, domain, window, longest, rows, *map(padded, (labels, sample_weights, row_sizes))
    )
