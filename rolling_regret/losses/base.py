"""Defines what the scan and the certificates need of a loss.

Scores have their row (the class, or the output) on the first axis: `(rows,)` for one sample, and
`(rows, samples)` for many. Labels have the samples last, too. A dual point has the shape of the
scores, and stands for a plane below the loss. For every feasible dual point and all scores,

    value(scores) >= sum(slope(dual) * scores) + dual_value(dual),

with equality at `dual_at(scores)`. That inequality is what certifies regret. Every tangent of a
convex function is such a plane, so by default a dual point is just the scores where it touches.
"""

import abc
import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import numerics

_UNKNOWN_ROUNDINGS = 64  # How many roundings a loss is allowed if it does not count its own.
_MAX_UNROLLED_ROWS = 4
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD  # sqrt(1/2) as a float64.
_MANTISSA_BITS = 52
_SERIES_TERMS = 11  # The next term is below 1e-18.


class ClosedForm(enum.Enum):
    """The ways in which all windows' optima can follow from window sums, without a solver."""

    LINEAR = enum.auto()
    LEAST_SQUARES = enum.auto()


class Loss(abc.ABC):
    """A convex loss of a linear model's scores. A subclass needs only `__call__`.

    JAX differentiates it for the certificate, so it should have two derivatives. Convexity is your
    promise: it is checked at the points that the solvers visit, and a violation is refused. Make it
    a frozen dataclass, so that equal losses share a compilation.

    It may also define `curvature_range(scores, label, distance)`, which gives the least and the
    greatest curvature within that distance of the scores. All windows then need only sums.

    Attributes:
        nonnegative: Set this if the loss is never negative. The search then needs far fewer solves.

    >>> class LogCosh(rr.Loss):
    ...     nonnegative = True
    ...     def __call__(self, scores, label):
    ...         return jnp.logaddexp(scores[0] - label, label - scores[0]) - jnp.log(2.0)
    >>> round(float(rr.Linear(LogCosh(), 1)(jnp.zeros((1, 1)), jnp.ones(1), 1.0)), 4)
    0.4338
    """

    nonnegative: ClassVar[bool] = False
    # Whether the labels are class numbers, with a score for each class. None is either.
    classifies: ClassVar[bool | None] = None
    # Whether `predict` estimates the label, so that errors and baselines mean something.
    predicts: ClassVar[bool] = True
    known_convex: ClassVar[bool] = False
    closed_form: ClassVar[ClosedForm | None] = None
    # The gradient is exactly zero on many samples, so their steps can be put off.
    often_flat: ClassVar[bool] = False
    # The over-relaxation that `dual_step` tolerates.
    relaxation: ClassVar[float] = 1.0
    # A gap below this fraction of the initial weights' loss is as good as none.
    negligible: ClassVar[float] = 1e-9
    # The sum of the initial weights, which are all equal.
    initial_total: ClassVar[float] = 0.0

    @abc.abstractmethod
    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        """Computes the loss of one sample, a scalar.

        Args:
            scores: The model's scores, of the shape `(rows,)`.
            label: The sample's label.
        """

    @property
    def name(self) -> str:
        """The name by which a config chooses this loss."""
        return type(self).__name__.lower()

    @property
    def slope_growth(self) -> tuple[float, float, float] | None:
        """`(a, b, c)` such that no slope exceeds `a + b |score| + c |label|`, if there are any."""
        return None

    def of_difference(self) -> "Loss | None":
        """Returns this loss for two classes as one of `scores[1] - scores[0]`, if that is known."""
        return None

    def describe(self) -> str:
        """Describes the loss and its settings, for a report."""
        return self.name

    def check_labels(self, labels: np.ndarray) -> None:
        """Raises `InputError` for labels that the loss is not defined for."""
        del labels

    def predict(self, scores: jax.Array) -> jax.Array:
        """Converts scores to the numbers that they predict: by default, `prediction = scores`."""
        return scores

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes the loss of each sample."""
        if scores.ndim > 1:
            return jax.vmap(self.value, -1)(scores, labels)
        return jnp.asarray(self(scores, labels), scores.dtype)

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Finds the dual point whose plane touches the loss at `scores`."""
        return scores

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes the gradient of a dual point's plane with respect to the scores."""
        return jax.grad(lambda scores: self.value(scores, labels).sum())(dual)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes a dual point's plane at zero scores, which is minus the convex conjugate."""
        return self.value(dual, labels) - jnp.sum(self.slope(dual, labels) * dual, axis=0)

    def feasible(self, dual: jax.Array) -> jax.Array:
        """Moves any finite array to a feasible dual point near it."""
        return dual

    def resting_dual(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Chooses a first dual point: the flat one if it is known, or else that at the scores."""
        return self.dual_at(scores, labels)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        """Takes a proximal step of this `size` from `dual` that raises its plane at `scores`.

        In the conjugate's Bregman distance, that moves a tangent's point part of the way there.
        """
        halfway = (dual + scores) / 2
        trace_here = jnp.trace(self.curvature(dual, labels))
        trace_halfway = jnp.trace(self.curvature(halfway, labels))
        trace = jnp.fmax(trace_here, trace_halfway)
        fraction = size / (size + jnp.fmax(trace, jnp.nanmean(trace)))
        moved = dual + fraction[None] * (scores - dual)
        return jnp.where(jnp.isfinite(self.value(moved, labels))[None], moved, dual)

    def gradient(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes a subgradient with respect to the scores."""
        return self.slope(self.dual_at(scores, labels), labels)

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Computes the Hessian in the scores, `(rows, rows)` or `(rows, rows, samples)`."""
        if scores.ndim > 1:
            return jax.vmap(self.curvature, -1, -1)(scores, labels)
        return jax.jacfwd(self.gradient)(scores, labels)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        """Bounds each sample's gradient in L1 norm, within a tiny `distance` of the scores."""
        above = jnp.abs(self.gradient(scores + distance[None], labels))
        below = jnp.abs(self.gradient(scores - distance[None], labels))
        return 2 * jnp.maximum(above, below).sum(axis=0)

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Gives the magnitude that each sample's rounding error in `slope` is relative to."""
        slope, change = jax.jvp(lambda x: self.slope(x, labels), (dual,), (1 + jnp.abs(dual),))
        return _UNKNOWN_ROUNDINGS * (jnp.abs(slope) + jnp.abs(change)).sum(axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Gives the magnitude that each sample's rounding error in `value` is relative to."""
        spread = jnp.abs(scores).sum(axis=0) * self.slope_size(scores, labels)
        return _UNKNOWN_ROUNDINGS * (1 + jnp.abs(self.value(scores, labels))) + spread

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Gives the magnitude that each sample's rounding error in `dual_value` is relative to."""
        return self.value_size(dual, labels)


@runtime_checkable
class Curved(Protocol):
    """A loss with this method has all its windows certified from sums, which is far quicker."""

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Bounds the second derivative from below and above, within `distance` of each score.

        Bounds on averages will do: over any move u that far, the slope must change by at least
        `lower |u|`, and the loss rise above its tangent by at most `upper u^2 / 2`.

        Args:
            scores: One sample's scores. The loss must be a sum over them.
            label: The sample's label.
            distance: How far each score may move.

        Returns:
            `(lower, upper)`, each of the shape of the scores.
        """


def exponential_range(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes `curvature_range` as multiples of a curvature that changes at most e-fold per unit.

    The bounds are just outside `(1 - e^-d) / d` and `2 (e^d - 1 - d) / d^2`, in forms in which
    nothing cancels.
    """
    lower = 1 / (1 + distance * (1 / 2 + jnp.minimum(distance / 12, 1 / 2)))
    upper = (2 + jnp.exp(distance)) / 3
    return lower, upper


@dataclasses.dataclass(frozen=True)
class Function(Loss):
    """A user's function of the scores and the label, as a loss."""

    function: Callable[[jax.Array, jax.Array], jax.Array]

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return self.function(scores, label)

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "<lambda>")
        if name == "<lambda>":
            return "custom"
        return name


class Conjugate(Loss):
    """A loss whose conjugate is known. Unless it says otherwise, a dual point is its own slope."""

    nonnegative = True
    classifies: ClassVar[bool | None] = False
    known_convex = True
    relaxation = 1.7

    def __call__(self, scores: jax.Array, label: jax.Array) -> jax.Array:
        return self.value(scores, label)

    @abc.abstractmethod
    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array: ...

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual

    def resting_dual(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros_like(scores)

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros_like(dual[0])

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros_like(scores[0])

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum(jnp.abs(dual) * (jnp.abs(dual) + jnp.abs(per_score(labels, dual))), axis=0)


class PiecewiseLinear(Conjugate):
    """A sum of terms, each the largest of some linear `margins`. A dual point is a mix of those."""

    @abc.abstractmethod
    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """Evaluates the linear functions, along a new first axis or in place of the rows."""

    @abc.abstractmethod
    def dual_of(self, mixture: jax.Array) -> jax.Array:
        """Returns the dual point that mixes the margins with these weights."""

    @abc.abstractmethod
    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        """Computes `curvature` if each weight grows by `stiffness` times its centred margin."""


def per_score(labels: jax.Array, scores: jax.Array) -> jax.Array:
    """Gives numeric labels the rank of the scores. A single output's lack the first axis."""
    return jax.lax.broadcast_to_rank(jnp.asarray(labels), scores.ndim)


def diagonal(values: jax.Array) -> jax.Array:
    """Builds the `curvature` of a loss that is a sum over its scores, from each score's own."""
    identity = jnp.eye(len(values), dtype=values.dtype)
    return identity.reshape(identity.shape + (1,) * (values.ndim - 1)) * values[None]


def row_sum(values: jax.Array) -> jax.Array:
    """Sums over the first axis, by adding rows or by a product. XLA reduces long rows slowly."""
    if _has_few_rows(values):
        return functools.reduce(jnp.add, values)
    if values.ndim != 2:
        return values.sum(axis=0)
    return numerics.product(jnp.ones_like(values[:, 0]), values)


def row_max(values: jax.Array) -> jax.Array:
    """Takes the maximum over the first axis, row by row if there are few."""
    if _has_few_rows(values):
        return functools.reduce(jnp.maximum, values)
    return values.max(axis=0)


def total(values: jax.Array) -> jax.Array:
    """Sums along a long last axis by a product, since a reduction takes one term at a time."""
    return numerics.product(values, jnp.ones(values.shape[-1], values.dtype))


def vector_log(values: jax.Array) -> jax.Array:
    """Takes the logarithm of positive, normal numbers, in a form that XLA vectorises.

    XLA's own takes float64 numbers one at a time.
    """
    if values.dtype == jnp.float64:
        return _series_log(values)
    return jnp.log(values)


def _has_few_rows(values: jax.Array) -> bool:
    return values.ndim > 1 and len(values) <= _MAX_UNROLLED_ROWS


@jax.custom_jvp
def _series_log(values: jax.Array) -> jax.Array:
    """Computes `log(m 2^e) = e log 2 + 2 atanh((m - 1) / (m + 1))`, with m near 1."""
    bits = jax.lax.bitcast_convert_type(values, jnp.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = jnp.zeros_like(ratio)
    for term in reversed(range(_SERIES_TERMS)):
        series = series * (ratio * ratio) + 2 / (2 * term + 1)
    result = exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2) + ratio * series
    return jnp.where(jnp.isfinite(values), result, values)


_series_log.defjvps(lambda tangent, _, values: tangent / values)
