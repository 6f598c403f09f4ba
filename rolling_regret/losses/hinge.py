"""The multiclass hinge loss."""

import dataclasses

import jax
import jax.numpy as jnp

from rolling_regret.losses import base, binary, classes, vectorised

_LIKELY_SHARE = 0.01  # Of an equal one.
_SAMPLES_PER_STRAGGLER = 8


@dataclasses.dataclass(frozen=True)
class Hinge(classes.ClassLoss, base.PiecewiseLinear):
    """Crammer and Singer's `max_k 1[k != y] + s_k - s_y`. Ties go to the lowest k."""

    often_flat = True

    def of_difference(self) -> base.Loss:
        return binary.BinaryHinge()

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
        return _onto_simplex(
            dual + size * self.margins(scores, labels), dual > _LIKELY_SHARE / len(dual)
        )


@jax.custom_jvp
def _max_with_lowest_subgradient(values: jax.Array) -> jax.Array:
    return vectorised.row_max(values)


@_max_with_lowest_subgradient.defjvp
def _max_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (values,), (change,) = primals, tangents
    chosen = classes.is_class(values, classes.lowest_argmax(values))
    return _max_with_lowest_subgradient(values), jnp.where(chosen, change, 0).sum(axis=0)


def _onto_simplex(points: jax.Array, likely: jax.Array) -> jax.Array:
    """Michelot's projection: raise a threshold until the entries above it sum to one.

    The threshold at which any of the entries sum to one is too low, if anything. So it starts from
    those that are `likely` to stay positive, and usually has next to nothing left to do.
    """

    def threshold_of(kept: jax.Array) -> jax.Array:
        total, count = (vectorised.row_sum(jnp.where(kept, x, 0)) for x in (points, one))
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
