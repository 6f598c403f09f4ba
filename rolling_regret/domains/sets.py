"""The box, the Euclidean ball, the simplex and the L1 ball."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret._core import numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.domains import base

_MOST_NEWTON_STEPS = 60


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
@jax.jit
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


@jax.jit  # Or each eager call would compile its loop again.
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


class L1Ball(base.NormBall):
    """All weights whose magnitudes sum to at most `radius`.

    >>> rr.L1Ball(1.0).project(jnp.array([1.0, -0.5, 0.0])).tolist()
    [0.75, -0.25, 0.0]
    """

    order = 1

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        values, rates, restored = flattened(point, weights)
        on_surface = jnp.sign(values) * onto_simplex(jnp.abs(values), rates, self.radius)
        return restored(jnp.where(self.norm(values) > self.radius, on_surface, values))

    def norm(self, point: jax.Array) -> jax.Array:
        return jnp.abs(point).sum()

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        sizes, divisor = jnp.abs(slope), numerics.above_zero(l2)
        on_surface = Simplex(self.radius).best_response(-sizes, l2)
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
