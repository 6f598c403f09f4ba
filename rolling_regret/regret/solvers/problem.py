"""The comparator's problem on a range of samples, and the bounds that a trial solution gives.

minimise  sum_t c_t * loss(W z_t, y_t) + l2 / 2 * |W|^2  over W in the domain
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rolling_regret import domains, losses
from rolling_regret._core import hardware, pytrees
from rolling_regret.data.batch import Batch
from rolling_regret.losses import base
from rolling_regret.models import linear
from rolling_regret.regret.solvers import arrays, design
from rolling_regret.regret.solvers.arrays import Array, Flag, Index, Scalar


class Goal(NamedTuple):
    """A solver stops once its bounds are within `gap`, or its lower bound reaches `enough`.

    If `lower_only` matters, it may also give up once that has stalled.
    """

    gap: Scalar
    enough: Scalar = jnp.inf
    lower_only: Flag = False


class Start(NamedTuple):
    """Where a solve begins, and the dual step size that it adapts from.

    A second-order solver needs no dual point.
    """

    weights: Array
    dual: Array | None
    step_size: Scalar


class Best(NamedTuple):
    """The best weights and the best dual point so far, with the bounds that they give."""

    weights: jax.Array
    upper: jax.Array
    dual: jax.Array
    lower: jax.Array

    def merge(self, other: "Best") -> "Best":
        """Keeps the better of each bound. A NaN never wins, and never stays."""
        lowers = (other.upper < self.upper) | jnp.isnan(self.upper)
        raises = (other.lower > self.lower) | jnp.isnan(self.lower)
        return Best(
            weights=jnp.where(lowers, other.weights, self.weights),
            upper=jnp.where(lowers, other.upper, self.upper),
            dual=jnp.where(raises, other.dual, self.dual),
            lower=jnp.where(raises, other.lower, self.lower),
        )


class Solution(NamedTuple):
    """What a solver reached: its bounds, the likely optimum, and its adapted dual step size."""

    best: Best
    estimate: jax.Array
    step_size: Scalar


@pytrees.register_traced(
    "rows", "labels", "sample_weights", "l2", "domain", "linear_term", "offset"
)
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
    linear_term: Scalar = 0.0
    offset: Scalar = 0.0

    @property
    def piecewise_loss(self) -> base.PiecewiseLinear:
        """The loss, for code that is reached only if it is piecewise linear."""
        assert isinstance(self.loss, base.PiecewiseLinear)
        return self.loss

    def restrict(self, first: Index | np.ndarray, length: Index) -> "Problem":
        """Leaves out all but `length` of the samples, from `first`."""
        indices = jnp.arange(len(self.sample_weights)) - first
        inside = (indices >= 0) & (indices < length)
        return dataclasses.replace(self, sample_weights=jnp.where(inside, self.sample_weights, 0))

    def weigh(self, values: jax.Array) -> jax.Array:
        """Multiplies each sample's values, along the last axis, by its weight."""
        sample_weights = jax.lax.broadcast_to_rank(self.sample_weights, values.ndim)
        return jnp.where(sample_weights > 0, sample_weights * values, 0)

    def total(self, values: jax.Array) -> jax.Array:
        """Sums a value per sample, times its weight."""
        return base.total(self.weigh(values))

    def project(self, weights: jax.Array) -> jax.Array:
        """Moves the weights into the domain."""
        if self.domain is None:
            return weights
        return self.domain.project(weights)

    def total_loss(self, scores: jax.Array) -> jax.Array:
        """Sums the samples' losses at these scores."""
        return self.total(self.loss.value(scores, self.labels))

    def objective(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        """Returns an upper bound on the optimum, for feasible weights and their scores."""
        return self.total_loss(scores) + self.offset + self.weights_term(weights, self.linear_term)

    def dual_gradient(self, dual: jax.Array) -> jax.Array:
        """Returns the gradient in the weights of the dual point's linear bound."""
        slopes = self.weigh(self.loss.slope(dual, self.labels))
        return self.rows.correlate(slopes) + self.linear_term

    def weights_term(self, weights: jax.Array, gradient: Scalar) -> jax.Array:
        """Returns the part of a dual point's bound that depends on the weights."""
        return jnp.sum(weights * (gradient + self.l2 / 2 * weights))

    def dual_objective(self, dual: jax.Array, gradient: jax.Array) -> jax.Array:
        """Returns a lower bound on the optimum, from a feasible dual and its `dual_gradient`."""
        response = domains.best_response(self.domain, gradient, self.l2)
        total = self.total(self.loss.dual_value(dual, self.labels)) + self.offset
        return total + self.weights_term(response, gradient)

    def bounds(self, weights: jax.Array, dual: jax.Array) -> Best:
        """Returns the bounds of any weights and dual point, once they are made feasible."""
        weights = self.project(weights)
        dual = self.loss.feasible(dual)
        upper = self.objective(weights, self.rows.scores(weights))
        return Best(weights, upper, dual, self.dual_objective(dual, self.dual_gradient(dual)))

    def is_met(self, goal: Goal, best: Best) -> jax.Array:
        """Says whether the bounds reach the goal."""
        lower = best.lower
        if self.loss.nonnegative:
            lower = jnp.maximum(lower, 0)
        return (best.upper - lower <= goal.gap) | (lower >= goal.enough)


@pytrees.register_traced(
    "model", "domain", "window", "rows", "labels", "sample_weights", "row_sizes"
)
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
    window: Index
    longest: int
    rows: design.DenseRows | design.SparseRows
    labels: jax.Array
    sample_weights: jax.Array
    row_sizes: jax.Array

    @property
    def capacity(self) -> int:
        """The number of rows, with the padding."""
        return len(self.sample_weights)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights, without any features that the segment never uses."""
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

    def initial_weights(self) -> jax.Array:
        """Returns the model's initial weights, moved into the domain."""
        weights = jnp.full(self.shape, self.model.score_loss.initial_total / self.shape[1])
        if self.domain is None:
            return weights
        return self.domain.project(weights)

    def cut(
        self,
        offset: Index | np.ndarray,
        length: int,
        dtype: DTypeLike = np.float64,
        *,
        lazily: bool = False,
    ) -> tuple[Problem, jax.Array]:
        """Returns the problem on `length` rows from `offset`, and the bounds on those rows' norms.

        It has a window's penalty. Rows that are cut `lazily` serve only for the two products, but
        are never copied whole.
        """
        labels = jax.lax.dynamic_slice_in_dim(self.labels, offset, length, axis=-1)
        sample_weights = jax.lax.dynamic_slice_in_dim(self.sample_weights, offset, length)
        row_sizes = jax.lax.dynamic_slice_in_dim(self.row_sizes, offset, length)
        if not self.model.classifies:
            labels = labels.astype(dtype)
        numbers = {
            "sample_weights": sample_weights,
            "l2": self.window * self.model.l2,
            "domain": self.domain,
            "linear_term": 0.0,
            "offset": 0.0,
        }
        in_dtype = jax.tree.map(lambda x: jnp.asarray(x, dtype), numbers)
        rows: design.Design
        if lazily and isinstance(self.rows, design.DenseRows) and hardware.current().sequential:
            rows = design.LazyRows(self.rows.matrix, offset, length)
        else:
            rows = self.rows.cut(offset, length, dtype)
        return Problem(self.model.score_loss, rows, labels, **in_dtype), row_sizes


def segment_data(
    model: linear.Linear,
    domain: domains.Domain | None,
    batch: Batch,
    window: int,
    longest: int,
    capacity: int,
) -> SegmentData:
    """Puts rows on the device, padded to `capacity`. Dense ones may be traced. Needs x64."""
    xp = arrays.array_module(batch)
    features = batch.features

    def to_device(values: Array) -> jax.Array:
        """Pads the values, and moves the samples to the last axis."""
        return jnp.asarray(arrays.pad(values, capacity).T)

    # A product is quicker than a sum along rows. The factor covers its rounding in float32.
    row_sizes = (abs(features) @ xp.ones(features.shape[1], features.dtype)).astype(np.float64)
    row_sizes *= 1 + max(1e-3, features.shape[1] * 2.0**-22)
    sample_weights = xp.ones(batch.size) if batch.weights is None else batch.weights
    return SegmentData(
        model=model,
        domain=domain,
        window=window,
        longest=longest,
        rows=design.to_device(features, capacity, longest),
        labels=to_device(batch.labels),
        sample_weights=to_device(sample_weights),
        row_sizes=to_device(row_sizes),
    )
