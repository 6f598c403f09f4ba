"""The Euclidean ball."""

import functools

import jax
import jax.numpy as jnp
import optax

from rolling_regret import numerics
from rolling_regret.domains import base
from rolling_regret.pytrees import PyTree

_MOST_NEWTON_STEPS = 60


class Ball(base.NormBall):
    """All weights whose Euclidean norm is at most `radius`.

    >>> rr.Ball(5.0).project(jnp.array([6.0, 8.0])).tolist()
    [3.0, 4.0]
    """

    order, round = 2, True

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), point)
        if weights is not None:
            weights = base.relative(weights)
            wide = _shrunk(wide, weights, _multiplier(wide, weights, self.radius))
        factor = self.radius / jnp.maximum(numerics.scaled_norm(wide), self.radius)
        return jax.tree.map(lambda x, like: (x * factor).astype(like.dtype), wide, point)

    def norm(self, point: jax.Array) -> jax.Array:
        return numerics.scaled_norm(point)

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        return -slope / numerics.above_zero(jnp.maximum(l2, self.norm(slope) / self.radius))

    def constraints(self, variables: jax.Array) -> jax.Array:
        return jnp.sum(jnp.square(variables / self.radius)) - 1

    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        normal = 2 * variables.ravel() / self.radius**2
        bending = 2 * multipliers / self.radius**2 * jnp.eye(variables.size)
        return multipliers / slacks * jnp.outer(normal, normal) + bending

    def reach(self, size: int) -> float:
        return self.radius


def _shrunk(point: PyTree, weights: PyTree, multiplier: jax.Array) -> PyTree:
    """The weighted projection onto some ball around zero. A larger multiplier, a smaller ball."""
    return jax.tree.map(lambda x, a: x * (a / (a + multiplier)), point, weights)


def _newton_step(point: PyTree, weights: PyTree, radius: float, multiplier: jax.Array) -> jax.Array:
    """Towards the root of `1 / |shrunk| - 1 / radius`. That is concave, so it never overshoots."""
    shrunk = _shrunk(point, weights, multiplier)
    norm = numerics.above_zero(numerics.scaled_norm(shrunk))
    rates = jax.tree.map(lambda w, a: (w / norm) ** 2 / (a + multiplier), shrunk, weights)
    return (norm / radius - 1) / jax.lax.stop_gradient(numerics.above_zero(optax.tree.sum(rates)))


@jax.custom_jvp
def _multiplier(point: PyTree, weights: PyTree, radius: float) -> jax.Array:
    """The least Lagrange multiplier, from 0, that shrinks the point into the ball."""

    def outside(carry: tuple[jax.Array, ...]) -> jax.Array:
        _, norm, steps = carry
        return (norm > radius * (1 + 4 * jnp.finfo(norm.dtype).eps)) & (steps < _MOST_NEWTON_STEPS)

    def improve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        multiplier, _, steps = carry
        multiplier += _newton_step(point, weights, radius, multiplier)
        return multiplier, numerics.scaled_norm(_shrunk(point, weights, multiplier)), steps + 1

    norm = numerics.scaled_norm(point)
    first: tuple[jax.Array, ...] = (jnp.zeros_like(norm), norm, jnp.int32(0))
    return jax.lax.while_loop(outside, improve, first)[0]


@_multiplier.defjvp
def _multiplier_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """By the implicit function theorem, a root moves as one more Newton step from it does."""
    root = _multiplier(*primals)
    _, change = jax.jvp(functools.partial(_newton_step, multiplier=root), primals, tangents)
    return root, jnp.where(root > 0, change, 0)
