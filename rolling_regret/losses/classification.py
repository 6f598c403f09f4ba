"""Defines the hinge and the logistic loss, with one score per class, and their two-class forms.

For two classes, the best two rows of weights in a norm ball are opposites, so the solvers need only
one score. A label is then 0 or 1, and a dual point is the probability of the wrong class.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret._core import loops
from rolling_regret.losses import base

# A class is likely to stay in a dual point's support if it has this fraction of a uniform weight.
_LIKELY_FRACTION = 0.01
# A projection onto the simplex may leave one in so many samples unfinished.
_SAMPLES_PER_STRAGGLER = 8
_MIN_PROBABILITY = 1e-30  # It keeps logarithms finite.


class ClassLoss(base.Conjugate):
    """A loss whose dual points are distributions over the classes."""

    classifies = True
    slope_growth = (1.0, 0.0, 0.0)

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual - _one_hot(dual, labels).astype(dual.dtype)

    def resting_dual(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _one_hot(scores, labels).astype(scores.dtype)

    def slope_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(dual[0])

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.full_like(dual[0], 1 + math.log(len(dual)))

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.full_like(scores[0], 2)

    def feasible(self, dual: jax.Array) -> jax.Array:
        dual = jnp.maximum(dual, jnp.finfo(dual.dtype).tiny)
        return dual / base.row_sum(dual)[None]

    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        """Computes `diag(c) - c c^T / sum(c)`, with a diagonal in which nothing cancels."""
        fractions = stiffness / base.row_sum(stiffness)[None]
        outer = stiffness[:, None] * fractions[None]
        off_diagonal = outer * (1 - base.diagonal(jnp.ones_like(stiffness)))
        return base.diagonal(base.row_sum(off_diagonal)) - off_diagonal


def _one_hot(like: jax.Array, labels: jax.Array) -> jax.Array:
    """Encodes labels one-hot, as booleans in the shape of `like`."""
    return _class_numbers(like) == jnp.asarray(labels, jnp.int32)[None]


def _relative_to_label(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Subtracts the score of each sample's true class from all of its scores."""
    return scores - base.row_sum(jnp.where(_one_hot(scores, labels), scores, 0))[None]


def lowest_argmax(values: jax.Array) -> jax.Array:
    """Computes `jnp.argmax(values, 0)` by two plain reductions, which XLA fuses better."""
    is_largest = values == values.max(axis=0, keepdims=True)
    return jnp.where(is_largest, _class_numbers(values), len(values) - 1).min(axis=0)


def _class_numbers(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)


class _Binary(base.Conjugate):
    """A two-class loss of one score: the second class's less the first's."""

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return _towards_wrong(dual, labels)

    def feasible(self, dual: jax.Array) -> jax.Array:
        return jnp.clip(dual, 0, 1)

    def steepest(self, scores: jax.Array, labels: jax.Array, distance: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def dual_size(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(dual[0])


@dataclasses.dataclass(frozen=True)
class BinaryHinge(_Binary, base.PiecewiseLinear):
    """The hinge loss for two classes: `max(0, 1 + wrong - right)`, of the classes' scores."""

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.stack([jnp.zeros_like(scores), 1 + _towards_wrong(scores, labels)])

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.maximum(1 + _towards_wrong(scores, labels), 0)[0]

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return (_towards_wrong(scores, labels) > -1).astype(scores.dtype)

    def dual_of(self, mixture: jax.Array) -> jax.Array:
        return mixture[1]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual[0]

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.feasible(dual + size * (1 + _towards_wrong(scores, labels)))

    def mixed_curvature(self, stiffness: jax.Array) -> jax.Array:
        return (stiffness[0] * stiffness[1] / (stiffness[0] + stiffness[1]))[None]


@dataclasses.dataclass(frozen=True)
class BinaryLogistic(_Binary):
    """The logistic loss for two classes: `log(1 + exp(wrong - right))`, of their scores."""

    relaxation = 1.0

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        lead = _towards_wrong(scores, labels)[0]
        positive = lead > 0  # Not `maximum` and `abs`, whose derivatives at 0 would not add up.
        tail = base.vector_log(1 + jnp.exp(jnp.where(positive, -lead, lead)))
        return jnp.where(positive, lead, 0) + tail

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(_towards_wrong(scores, labels))

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -(dual * _safe_log(dual) + (1 - dual) * _safe_log(1 - dual))[0]

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # Relative entropy is at least four times the Euclidean distance, so the step is that long.
        logits = _safe_log(dual) - _safe_log(1 - dual) + 4 * size * _towards_wrong(scores, labels)
        return jax.nn.sigmoid(logits / (1 + 4 * size))

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        odds = jnp.exp(-jnp.abs(scores))
        return (odds / (1 + odds) ** 2)[None]

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        (curvature,) = self.curvature(scores, label)
        lower, upper = base.exponential_range(distance)
        return curvature * lower, jnp.fmin(curvature * upper, 1 / 4)


def _towards_wrong(values: jax.Array, labels: jax.Array) -> jax.Array:
    """Flips the sign where the label is 1, so that a score becomes the wrong class's lead."""
    return jnp.where(base.per_score(labels, values) > 0, -values, values)


def _safe_log(probabilities: jax.Array) -> jax.Array:
    return base.vector_log(jnp.maximum(probabilities, _MIN_PROBABILITY))


@dataclasses.dataclass(frozen=True)
class Hinge(ClassLoss, base.PiecewiseLinear):
    """Crammer and Singer's hinge loss: `max_k 1[k != y] + s_k - s_y`. Ties go to the lowest k."""

    often_flat = True

    def of_difference(self) -> base.Loss:
        return BinaryHinge()

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.where(_one_hot(scores, labels), 0, 1 + _relative_to_label(scores, labels))

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _max_with_lowest_subgradient(self.margins(scores, labels))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        largest = lowest_argmax(self.margins(scores, labels))
        return _one_hot(scores, largest).astype(scores.dtype)

    def dual_of(self, mixture: jax.Array) -> jax.Array:
        return mixture

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return base.row_sum(jnp.where(_one_hot(dual, labels), 0, dual))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        moved = dual + size * self.margins(scores, labels)
        return _project_onto_simplex(moved, likely=dual > _LIKELY_FRACTION / len(dual))


@jax.custom_jvp
def _max_with_lowest_subgradient(values: jax.Array) -> jax.Array:
    """Takes the maximum over the first axis, with the derivative of the first entry at a tie."""
    return base.row_max(values)


@_max_with_lowest_subgradient.defjvp
def _max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (values,) = primals
    (tangent,) = tangents
    chosen = _one_hot(values, lowest_argmax(values))
    return _max_with_lowest_subgradient(values), jnp.where(chosen, tangent, 0).sum(axis=0)


class _ThresholdSearch(NamedTuple):
    """The state of Michelot's projection."""

    threshold: jax.Array
    is_rising: jax.Array


def _project_onto_simplex(points: jax.Array, likely: jax.Array) -> jax.Array:
    """Projects each column by Michelot's method: a threshold rises until what is above sums to 1.

    The threshold at which any subset of the entries sums to 1 is never too high. So it starts from
    those that are `likely` to stay positive, and usually has next to nothing left to do.
    """
    # Among many samples, the last few may fall a little short: a solver's next step mends them.
    max_stragglers = points[0].size // _SAMPLES_PER_STRAGGLER
    one = jnp.ones((), points.dtype)

    def threshold_for(kept: jax.Array) -> jax.Array:
        total = base.row_sum(jnp.where(kept, points, 0))
        count = base.row_sum(jnp.where(kept, one, 0))
        return (total - 1) / count

    def raise_threshold(search: _ThresholdSearch) -> _ThresholdSearch:
        proposal = threshold_for(points > search.threshold[None])
        return _ThresholdSearch(
            threshold=jnp.fmax(proposal, search.threshold),
            is_rising=jnp.sum(proposal > search.threshold) > max_stragglers,
        )

    search = _ThresholdSearch(threshold_for(likely), is_rising=jnp.array(True))
    search = loops.repeat_while(
        lambda search: search.is_rising, raise_threshold, search, len(points)
    )
    return jnp.maximum(points - search.threshold[None], 0)


@dataclasses.dataclass(frozen=True)
class Logistic(ClassLoss):
    """The logistic loss, or softmax cross-entropy: `logsumexp(s) - s_y`."""

    relaxation = 1.0  # The step takes logarithms, so the dual must stay positive.

    def of_difference(self) -> base.Loss:
        return BinaryLogistic()

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        margins = _relative_to_label(scores, labels)
        largest = jax.lax.stop_gradient(base.row_max(margins))
        shift = jnp.where(jnp.isfinite(largest), largest, 0)
        return shift + base.vector_log(base.row_sum(jnp.exp(margins - shift[None])))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.softmax(scores, axis=0)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        tiny = jnp.finfo(dual.dtype).tiny
        return -base.row_sum(dual * base.vector_log(jnp.maximum(dual, tiny)))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # In relative entropy the step has a closed form. That distance is at least twice the
        # Euclidean one on the simplex, so the step may be twice as long.
        logits = jnp.log(jnp.maximum(dual, _MIN_PROBABILITY)) + 2 * size * scores
        return jax.nn.softmax(logits / (1 + 2 * size), axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.mixed_curvature(self.dual_at(scores, labels))

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Bounds the Hessian by matrices, since this loss is no sum over its scores."""
        hessian = self.curvature(scores, label)
        # Two scores can move apart by twice the distance.
        lower, upper = base.exponential_range(2 * distance)
        # Böhning's bound holds everywhere.
        global_bound = (jnp.eye(len(scores), dtype=scores.dtype) - 1 / len(scores)) / 2
        lower_bound = hessian * lower
        is_tighter = jnp.trace(hessian) * upper < jnp.trace(global_bound)
        return lower_bound, jnp.where(is_tighter, hessian * upper, global_bound)
