"""The multiclass hinge loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base, classes, vectorised


@dataclasses.dataclass(frozen=True)
class Hinge(classes.ClassLoss, base.PiecewiseLinear):
    """Crammer and Singer's `max_k 1[k != y] + s_k - s_y`. Ties go to the lowest k."""

    often_flat = True

    def margins(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.where(classes.is_class(scores, labels), 0, 1 + classes.relative(scores, labels))

    def value(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return _max_with_lowest_subgradient(self.margins(scores, labels))

    def dual_at(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        largest = classes.lowest_argmax(self.margins(scores, labels))
        return classes.is_class(scores, largest).astype(scores.dtype)

    def dual_of(self, shares: jax.Array) -> jax.Array:
        return shares

    def dual_value(self, dual: jax.Array, labels: jax.Array) -> jax.Array:
        return vectorised.row_sum(jnp.where(classes.is_class(dual, labels), 0, dual))

    def dual_step(
        self, dual: jax.Array, scores: jax.Array, labels: jax.Array, size: jax.Array
    ) -> jax.Array:
        return _onto_simplex(dual + size * self.margins(scores, labels))


@jax.custom_jvp
def _max_with_lowest_subgradient(values: jax.Array) -> jax.Array:
    return vectorised.row_max(values)


@_max_with_lowest_subgradient.defjvp
def _max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (values,), (change,) = primals, tangents
    chosen = classes.is_class(values, classes.lowest_argmax(values))
    return _max_with_lowest_subgradient(values), jnp.where(chosen, change, 0).sum(axis=0)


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
