"""The losses with one score per class, the hinge and the logistic, and their two-class forms.

The best two rows of weights in a norm ball are opposites, so the solvers need only one. A label is
0 or 1, and a dual point is the share of the wrong class.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from rolling_regret.losses import base

_LIKELY_SHARE = 0.01  # Of an equal one.
_SAMPLES_PER_STRAGGLER = 8


class ClassLoss(base.Conjugate):
    """A loss whose dual points are distributions over the classes."""

    classifies = True
    slope_growth = (1.0, 0.0, 0.0)

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual - is_class(dual, labels).astype(dual.dtype)

    def resting_dual(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return is_class(scores, labels).astype(scores.dtype)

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
        """`diag(c) - c c^T / sum(c)`, with a diagonal in which nothing cancels."""
        shares = stiffness / base.row_sum(stiffness)[None]
        pairs = stiffness[:, None] * shares[None] * (1 - base.diagonal(jnp.ones_like(stiffness)))
        return base.diagonal(base.row_sum(pairs)) - pairs


def is_class(like: jax.Array, labels: jax.Array) -> jax.Array:
    """One-hot labels, in the shape of the scores."""
    return _classes(like) == jnp.asarray(labels, jnp.int32)[None]


def relative(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The scores less the label's own."""
    return scores - base.row_sum(jnp.where(is_class(scores, labels), scores, 0))[None]


def lowest_argmax(values: jax.Array) -> jax.Array:
    """`jnp.argmax` as two plain reductions, which XLA fuses better."""
    attained = values == values.max(axis=0, keepdims=True)
    return jnp.where(attained, _classes(values), len(values) - 1).min(axis=0)


def _classes(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)


class _Binary(base.Conjugate):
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
    """`max(0, 1 + wrong - right)`."""

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.stack([jnp.zeros_like(scores), 1 + _towards_wrong(scores, labels)])

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.maximum(1 + _towards_wrong(scores, labels), 0)[0]

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return (_towards_wrong(scores, labels) > -1).astype(scores.dtype)

    def dual_of(self, shares: jax.Array) -> jax.Array:
        return shares[1]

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
    """`log(1 + exp(wrong - right))`."""

    relaxation = 1.0

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        lead = _towards_wrong(scores, labels)[0]
        positive = lead > 0  # Not `maximum` and `abs`, whose derivatives at 0 would not add up.
        tail = base.vector_log(1 + jnp.exp(jnp.where(positive, -lead, lead)))
        return jnp.where(positive, lead, 0) + tail

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(_towards_wrong(scores, labels))

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -(dual * _log(dual) + (1 - dual) * _log(1 - dual))[0]

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # Relative entropy is at least four times the Euclidean distance, so the step is that long.
        logits = _log(dual) - _log(1 - dual) + 4 * size * _towards_wrong(scores, labels)
        return jax.nn.sigmoid(logits / (1 + 4 * size))

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        odds = jnp.exp(-jnp.abs(scores))
        return (odds / (1 + odds) ** 2)[None]

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        (here,), (least, greatest) = self.curvature(scores, label), base.exponential_range(distance)
        return here * least, jnp.fmin(here * greatest, 1 / 4)


def _towards_wrong(values: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.where(base.per_score(labels, values) > 0, -values, values)


def _log(shares: jax.Array) -> jax.Array:
    return base.vector_log(jnp.maximum(shares, 1e-30))


@dataclasses.dataclass(frozen=True)
class Hinge(ClassLoss, base.PiecewiseLinear):
    """Crammer and Singer's `max_k 1[k != y] + s_k - s_y`. Ties go to the lowest k."""

    often_flat = True

    def of_difference(self) -> base.Loss:
        return BinaryHinge()

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.where(is_class(scores, labels), 0, 1 + relative(scores, labels))

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _max_with_lowest_subgradient(self.margins(scores, labels))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        largest = lowest_argmax(self.margins(scores, labels))
        return is_class(scores, largest).astype(scores.dtype)

    def dual_of(self, shares: jax.Array) -> jax.Array:
        return shares

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return base.row_sum(jnp.where(is_class(dual, labels), 0, dual))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return _onto_simplex(
            dual + size * self.margins(scores, labels), dual > _LIKELY_SHARE / len(dual)
        )


@jax.custom_jvp
def _max_with_lowest_subgradient(values: jax.Array) -> jax.Array:
    return base.row_max(values)


@_max_with_lowest_subgradient.defjvp
def _max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (values,), (change,) = primals, tangents
    chosen = is_class(values, lowest_argmax(values))
    return _max_with_lowest_subgradient(values), jnp.where(chosen, change, 0).sum(axis=0)


def _onto_simplex(points: jax.Array, likely: jax.Array) -> jax.Array:
    """Michelot's projection: raise a threshold until the entries above it sum to one.

    The threshold at which any of the entries sum to one is too low, if anything. So it starts from
    those that are `likely` to stay positive, and usually has next to nothing left to do.
    """

    def threshold_of(kept: jax.Array) -> jax.Array:
        total, count = (base.row_sum(jnp.where(kept, x, 0)) for x in (points, one))
        return (total - 1) / count

    def raised(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        threshold, _ = carry
        better = threshold_of(points > threshold[None])
        return jnp.fmax(better, threshold), jnp.sum(better > threshold) > stragglers

    # Among many samples, the last few may fall a little short: a solver's next step mends them.
    stragglers = points[0].size // _SAMPLES_PER_STRAGGLER
    one = jnp.ones((), points.dtype)
    start = (threshold_of(likely), jnp.array(True))
    threshold, _ = jax.lax.while_loop(lambda carry: carry[1], raised, start)
    return jnp.maximum(points - threshold[None], 0)


@dataclasses.dataclass(frozen=True)
class Logistic(ClassLoss):
    """`logsumexp(s) - s_y`."""

    relaxation = 1.0  # The step takes logarithms, so the dual must stay positive.

    def of_difference(self) -> base.Loss:
        return BinaryLogistic()

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        margins = relative(scores, labels)
        largest = jax.lax.stop_gradient(base.row_max(margins))
        shift = jnp.where(jnp.isfinite(largest), largest, 0)
        return shift + base.vector_log(base.row_sum(jnp.exp(margins - shift[None])))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.softmax(scores, axis=0)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        least = jnp.finfo(dual.dtype).tiny
        return -base.row_sum(dual * base.vector_log(jnp.maximum(dual, least)))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # In relative entropy the step has a closed form. That distance is at least twice the
        # Euclidean one on the simplex, so the step may be twice as long.
        logits = jnp.log(jnp.maximum(dual, 1e-30)) + 2 * size * scores
        return jax.nn.softmax(logits / (1 + 2 * size), axis=0)

    def value_size(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.ones_like(scores[0])

    def curvature(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return self.mixed_curvature(self.dual_at(scores, labels))

    def curvature_range(
        self, scores: jax.Array, label: jax.Array, distance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Matrices, since this is no sum. Two scores can move apart by twice the distance."""
        here = self.curvature(scores, label)
        least, greatest = base.exponential_range(2 * distance)
        # Böhning's bound holds everywhere.
        most = (jnp.eye(len(scores), dtype=scores.dtype) - 1 / len(scores)) / 2
        return here * least, jnp.where(
            jnp.trace(here) * greatest < jnp.trace(most), here * greatest, most
        )
