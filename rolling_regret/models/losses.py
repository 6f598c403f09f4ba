"""Convex losses of a linear model's scores, each with its dual.

Scores have the class on the first axis: `(rows,)` for one sample, `(rows, samples)` for many.
For every feasible dual point and all scores,

    value(scores) >= sum(slope(dual) * scores) + dual_value(dual),

with equality at `dual_at(scores)`. That inequality is what certifies regret.
"""

import abc

import jax
import jax.numpy as jnp


class Loss(abc.ABC):
    """A convex loss. The methods' defaults suit one whose dual point is its slope."""

    classifies = False
    # Over-relaxation that the dual step tolerates.
    relaxation = 1.7

    @abc.abstractmethod
    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The loss of each sample."""

    @abc.abstractmethod
    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The dual point whose bound touches the loss at `scores`."""

    @abc.abstractmethod
    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """Minus the convex conjugate."""

    @abc.abstractmethod
    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        """A proximal step from `dual` that raises the bound at `scores`."""

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        """The gradient of the dual point's bound with respect to the scores."""
        del labels
        return dual

    def feasible(self, dual: jax.Array) -> jax.Array:
        """A feasible dual point near any finite array."""
        return dual

    def gradient(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """A subgradient with respect to the scores."""
        return self.slope(self.dual_at(scores, labels), labels)

    def predict(self, scores: jax.Array) -> jax.Array:
        """The predicted number, or class."""
        return scores[0]


class ClassLoss(Loss):
    """A loss with one score per class, whose dual points are distributions over the classes."""

    classifies = True

    def slope(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return dual - _is_class(dual, labels).astype(dual.dtype)

    def feasible(self, dual: jax.Array) -> jax.Array:
        dual = jnp.maximum(dual, jnp.finfo(dual.dtype).tiny)
        return dual / dual.sum(axis=0, keepdims=True)

    def predict(self, scores: jax.Array) -> jax.Array:
        return _lowest_argmax(scores)


class Hinge(ClassLoss):
    """Crammer and Singer's `max_k 1[k != y] + s_k - s_y`. Ties go to the lowest k."""

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        """The terms of the maximum."""
        return jnp.where(_is_class(scores, labels), 0, 1 + _relative(scores, labels))

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _max_with_lowest_subgradient(self.margins(scores, labels))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _is_class(scores, _lowest_argmax(self.margins(scores, labels))).astype(scores.dtype)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.where(_is_class(dual, labels), 0, dual).sum(axis=0)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return _onto_simplex(dual + size * self.margins(scores, labels))


class Logistic(ClassLoss):
    """`logsumexp(s) - s_y`."""

    relaxation = 1.0  # The step takes logarithms, so the dual must stay positive.

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(_relative(scores, labels), axis=0)

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.softmax(scores, axis=0)

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.scipy.special.entr(dual).sum(axis=0)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        # In relative entropy the step has a closed form. That distance is at least twice the
        # Euclidean one on the simplex, so the step may be twice as long.
        logits = jnp.log(jnp.maximum(dual, 1e-30)) + 2 * size * scores
        return jax.nn.softmax(logits / (1 + 2 * size), axis=0)


class Squared(Loss):
    """`(s - y)^2 / 2`."""

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(scores[0] - labels) / 2

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores - labels[None]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return -dual[0] * (dual[0] / 2 + labels)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return (dual + size * self.dual_at(scores, labels)) / (1 + size)


class Product(Loss):
    """`y * s`: the linear losses of the theorems' worst cases. They can be negative."""

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores[0] * labels

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return labels[None]

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros_like(labels)

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return self.dual_at(scores, labels)


LOSSES: dict[str, Loss] = {
    "hinge": Hinge(),
    "logistic": Logistic(),
    "squared": Squared(),
    "linear": Product(),
}


def _classes(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, 0)


def _is_class(like: jax.Array, labels: jax.Array) -> jax.Array:
    return _classes(like) == jnp.asarray(labels, jnp.int32)[None]


def _relative(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return scores - jnp.where(_is_class(scores, labels), scores, 0).sum(axis=0, keepdims=True)


def _lowest_argmax(values: jax.Array) -> jax.Array:
    """`jnp.argmax` as two plain reductions, which XLA fuses better."""
    attained = values == values.max(axis=0, keepdims=True)
    return jnp.where(attained, _classes(values), len(values) - 1).min(axis=0)


@jax.custom_jvp
def _max_with_lowest_subgradient(values: jax.Array) -> jax.Array:
    return values.max(axis=0)


@_max_with_lowest_subgradient.defjvp
def _max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (values,), (change,) = primals, tangents
    chosen = _is_class(values, _lowest_argmax(values))
    return values.max(axis=0), jnp.where(chosen, change, 0).sum(axis=0)


def _onto_simplex(points: jax.Array) -> jax.Array:
    """Michelot's projection: raise a threshold until the entries above it sum to one."""
    points -= points.max(axis=0, keepdims=True)

    def raised(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        threshold, _ = carry
        above = points > threshold
        total = jnp.where(above, points, 0).sum(axis=0, keepdims=True)
        better = (total - 1) / above.astype(points.dtype).sum(axis=0, keepdims=True)
        return jnp.maximum(better, threshold), jnp.any(better > threshold)

    start = (-jnp.ones_like(points[:1]), jnp.array(True))
    threshold, _ = jax.lax.while_loop(lambda carry: carry[1], raised, start)
    return jnp.maximum(points - threshold, 0)
