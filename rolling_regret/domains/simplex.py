"""The simplex, and the projection that the L1 ball shares with it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import flatten_util

from rolling_regret import numerics
from rolling_regret.domains import base
from rolling_regret.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Simplex(base.Constrained):
    """All weights that are not negative and sum to `radius`: by default, distributions.

    >>> rr.Simplex().project(jnp.array([1.0, 0.5, -2.0])).tolist()
    [0.75, 0.25, 0.0]
    """

    radius: float = 1.0

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        values, rates, restored = flattened(point, weights)
        return restored(onto_simplex(values, rates, self.radius))

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        vertex = jax.nn.one_hot(slope.argmin(), slope.size, dtype=slope.dtype).reshape(slope.shape)
        inner = self.project((slope.min() - slope) / numerics.above_zero(l2))
        return jnp.where(l2 > 0, inner, self.radius * vertex)

    def describe(self) -> str:
        return "simplex" + ("" if self.radius == 1 else f" of sum {self.radius:g}")

    def variables_at(self, point: jax.Array) -> jax.Array:
        return jnp.zeros_like(point)

    def point_of(self, variables: jax.Array) -> jax.Array:
        return variables - variables.mean() + self.radius / variables.size

    def constraints(self, variables: jax.Array) -> jax.Array:
        return -self.point_of(variables) * variables.size / self.radius

    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        stiffness = (multipliers / slacks).ravel() * (variables.size / self.radius) ** 2
        centred = jnp.diag(stiffness) - (stiffness[None] + stiffness[:, None]) / variables.size
        # Adding a constant to all the variables changes nothing, so any stiffness may resist it.
        return centred + 2 * stiffness.mean() / variables.size


def flattened(point: PyTree, weights: PyTree | None) -> tuple[jax.Array, jax.Array, PyTree]:
    """The point as a vector, how readily each entry moves, and the way back to a pytree."""
    values, unravel = flatten_util.ravel_pytree(point)
    wide = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    rates = jnp.ones_like(wide)
    if weights is not None:
        spread = jax.tree.map(lambda a, x: jnp.broadcast_to(a, jnp.shape(x)), weights, point)
        rates = 1 / flatten_util.ravel_pytree(base.relative(spread))[0].astype(wide.dtype)
    narrow = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else wide.dtype
    return wide, rates, lambda result: unravel(result.astype(narrow))


def onto_simplex(values: jax.Array, rates: jax.Array, total: jax.Array | float) -> jax.Array:
    """`max(values - threshold * rates, 0)`, with the threshold at which that sums to `total`.

    Michelot's method finds which entries stay positive: set the threshold as if all that are left
    did, drop those that do not, and repeat. The result is then a smooth function of those.
    """

    def shifted(kept: jax.Array, values: jax.Array, rates: jax.Array, total: PyTree) -> jax.Array:
        excess = jnp.where(kept, values, 0).sum() - total
        return values - excess * (rates / numerics.above_zero(jnp.where(kept, rates, 0).sum()))

    def drop(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        moved = shifted(carry[0], *fixed)
        kept = carry[0] & ((moved > 0) | (moved == moved.max(where=carry[0], initial=-jnp.inf)))
        return kept, (kept != carry[0]).any()

    fixed = jax.lax.stop_gradient((values, rates, total))
    first = jnp.ones(values.shape, bool), jnp.array(True)
    kept, _ = jax.lax.while_loop(lambda carry: carry[1], drop, first)
    # A far point's result is lost in its rounding, so a second pass mends the sum.
    for _ in range(2):
        values = jnp.where(kept, jnp.maximum(shifted(kept, values, rates, total), 0), 0)
    return jnp.where(jnp.isnan(fixed[0]).any(), jnp.nan, values * (total / values.sum()))
