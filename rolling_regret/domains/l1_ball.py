"""The L1 ball."""

import jax
import jax.numpy as jnp

from rolling_regret import numerics
from rolling_regret.domains import base, simplex
from rolling_regret.pytrees import PyTree


class L1Ball(base.NormBall):
    """All weights whose magnitudes sum to at most `radius`.

    >>> rr.L1Ball(1.0).project(jnp.array([1.0, -0.5, 0.0])).tolist()
    [0.75, -0.25, 0.0]
    """

    order = 1

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        values, rates, restored = simplex.flattened(point, weights)
        on_surface = jnp.sign(values) * simplex.onto_simplex(jnp.abs(values), rates, self.radius)
        return restored(jnp.where(self.norm(values) > self.radius, on_surface, values))

    def norm(self, point: jax.Array) -> jax.Array:
        return jnp.abs(point).sum()

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        sizes, divisor = jnp.abs(slope), numerics.above_zero(l2)
        on_surface = simplex.Simplex(self.radius).best_response(-sizes, l2)
        inside = (l2 > 0) & (sizes.sum() <= self.radius * l2)
        return jnp.where(inside, -slope / divisor, -jnp.sign(slope) * on_surface)

    def reach(self, size: int) -> float:
        return self.radius

    def describe(self) -> str:
        return f"L1 ball of radius {self.radius:g}"

    def variables_at(self, point: jax.Array) -> jax.Array:
        """The positive and the negative part, each with some room."""
        room = self.radius / (4 * point.size)
        return jnp.stack([jnp.maximum(point, 0), jnp.maximum(-point, 0)]) + room

    def point_of(self, variables: jax.Array) -> jax.Array:
        return variables[0] - variables[1]

    def constraints(self, variables: jax.Array) -> jax.Array:
        shares = variables.ravel() / self.radius
        return 2 * jnp.append(-shares * shares.size, shares.sum() - 1)

    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        stiffness = multipliers / slacks * (2 / self.radius) ** 2
        return jnp.diag(stiffness[:-1]) * variables.size**2 + stiffness[-1]
