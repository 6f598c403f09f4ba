"""What the scan and the certificates need of a loss.

Scores have their row (the class) on the first axis: `(rows,)` for one sample, `(rows, samples)`
for many. A dual point has the same shape, and stands for a plane below the loss. For every feasible
dual point and all scores,

    value(scores) >= sum(slope(dual) * scores) + dual_value(dual),

with equality at `dual_at(scores)`. That inequality is what certifies regret.
"""

import abc
import enum
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp

# `(stack, samples) -> (stack, features, features)`: each `sum_t c_t z_t z_t^T`.
Grams: TypeAlias = Callable[[jax.Array], jax.Array]


class ClosedForm(enum.Enum):
    """The ways in which all windows' optima can follow from window sums, without a search."""

    LINEAR = enum.auto()
    LEAST_SQUARES = enum.auto()


class Loss(abc.ABC):
    """A convex loss of the scores. The defaults suit one whose dual point is its slope.

    Attributes:
        classifies: There is a score per class, and the labels are class numbers.
        closed_form: How the optima follow without a search, if they do.
        piecewise_linear: The loss is the largest of `margins`, and the dual point weighs them.
        often_flat: The gradient is exactly zero on many samples, so their steps can be put off.
        quadratic: A full Newton step never overshoots.
        relaxation: The over-relaxation that `dual_step` tolerates.
        negligible: A gap below this share of the loss of zero weights is as good as none.
        slope_growth: `(a, b, c)` such that no slope exceeds `a + b |score| + c |label|`.
    """

    classifies: ClassVar[bool] = False
    closed_form: ClassVar[ClosedForm | None] = None
    piecewise_linear: ClassVar[bool] = False
    often_flat: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False
    relaxation: ClassVar[float] = 1.7
    negligible: ClassVar[float] = 1e-9
    slope_growth: ClassVar[tuple[float, float, float]]

    @abc.abstractmethod
    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The loss of each sample."""

    @abc.abstractmethod
    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The dual point whose plane touches the loss at `scores`."""

    @abc.abstractmethod
    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """The plane's height at zero scores: minus the convex conjugate."""

    @abc.abstractmethod
    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        """A proximal step from `dual` that raises its plane at `scores`."""

    @abc.abstractmethod
    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        """A bound on the L1 norm of the gradient within `distance` of the scores, per sample."""

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """The gradient of the dual point's plane with respect to the scores."""
        return dual

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Per sample, the size of the numbers that `slope` is rounded relative to."""
        return jnp.abs(self.slope(dual, labels)).sum(axis=0)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """A feasible dual point near any finite array."""
        return dual

    def gradient(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """A subgradient with respect to the scores."""
        return self.slope(self.dual_at(scores, labels), labels)

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The numbers, one per score, from which `hessian` is built."""
        return jnp.zeros_like(scores)

    def hessian(self, curvature: jax.Array, grams: Grams) -> jax.Array:
        """The Hessian of the total loss in the flattened weights."""
        return grams(curvature)[0]

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The linear functions of which a piecewise linear loss is the largest."""
        raise NotImplementedError

    def predict(self, scores: jax.Array) -> jax.Array:
        """The predicted number, or class."""
        return scores[0]
