"""The box."""

import jax
import jax.numpy as jnp

from rolling_regret import numerics
from rolling_regret.domains import base
from rolling_regret.pytrees import PyTree


class Box(base.NormBall):
    """All weights between `-radius` and `radius`.

    >>> rr.Box(1.0).project(jnp.array([3.0, -0.5])).tolist()
    [1.0, -0.5]
    """

    order = jnp.inf

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        del weights  # Coordinates are independent, so their weights do not matter.
        return jax.tree.map(lambda x: jnp.clip(x, -self.radius, self.radius).astype(x.dtype), point)

    def norm(self, point: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(point))

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        return -slope / numerics.above_zero(jnp.maximum(l2, jnp.abs(slope) / self.radius))

    def constraints(self, variables: jax.Array) -> jax.Array:
        return jnp.stack([variables, -variables]) / self.radius - 1

    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        return jnp.diag((multipliers / slacks).sum(axis=0).ravel()) / self.radius**2
