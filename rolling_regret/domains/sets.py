"""Defines the box, the Euclidean ball, the simplex and the L1 ball."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret._core import hardware, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.domains import base

_MAX_NEWTON_STEPS = 60
# Norms with weights from 1e-12 to 1 have needed 11. With too few, the point is still in the ball.
_ENOUGH_NEWTON_STEPS = 12


class Box(base.NormBall):
    """All weights between `-radius` and `radius`.

    Args:
        radius: The largest magnitude of a weight.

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

    Args:
        radius: The largest norm, over all leaves together.

    >>> rr.Ball(5.0).project(jnp.array([6.0, 8.0])).tolist()
    [3.0, 4.0]
    """

    order = 2
    round = True

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), point)
        if weights is not None:
            weights = base.normalise_weights(weights)
            wide = _shrink(wide, weights, _find_multiplier(wide, weights, self.radius))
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
        curvature = 2 * multipliers / self.radius**2 * jnp.eye(variables.size)
        return multipliers / slacks * jnp.outer(normal, normal) + curvature

    def reach(self, size: int) -> float:
        return self.radius


def _shrink(point: PyTree, weights: PyTree, multiplier: jax.Array) -> PyTree:
    """Projects onto some ball around zero. The larger the multiplier, the smaller the ball."""
    return jax.tree.map(lambda x, a: x * (a / (a + multiplier)), point, weights)


def _newton_step(point: PyTree, weights: PyTree, radius: float, multiplier: jax.Array) -> jax.Array:
    """Computes Newton's step for the multiplier towards the root of `1 / |shrunk| - 1 / radius`.

    That function is concave, so the step never overshoots.
    """
    shrunk = _shrink(point, weights, multiplier)
    norm = numerics.above_zero(numerics.scaled_norm(shrunk))
    rates = jax.tree.map(lambda w, a: (w / norm) ** 2 / (a + multiplier), shrunk, weights)
    return (norm / radius - 1) / jax.lax.stop_gradient(numerics.above_zero(optax.tree.sum(rates)))


class _MultiplierSearch(NamedTuple):
    """The state of Newton's method, with the norm of the point that its multiplier gives."""

    multiplier: jax.Array
    norm: jax.Array
    steps: jax.Array


@jax.custom_jvp
@jax.jit
def _find_multiplier(point: PyTree, weights: PyTree, radius: float) -> jax.Array:
    """Finds the smallest Lagrange multiplier, from 0, that shrinks the point into the ball."""
    if not hardware.current().sequential:
        return _take_fixed_newton_steps(point, weights, radius)

    def should_continue(search: _MultiplierSearch) -> jax.Array:
        is_outside = search.norm > radius * (1 + 4 * jnp.finfo(search.norm.dtype).eps)
        return is_outside & (search.steps < _MAX_NEWTON_STEPS)

    def improve(search: _MultiplierSearch) -> _MultiplierSearch:
        multiplier = search.multiplier + _newton_step(point, weights, radius, search.multiplier)
        norm = numerics.scaled_norm(_shrink(point, weights, multiplier))
        return _MultiplierSearch(multiplier, norm, search.steps + 1)

    norm = numerics.scaled_norm(point)
    search = _MultiplierSearch(jnp.zeros_like(norm), norm, jnp.int32(0))
    return jax.lax.while_loop(should_continue, improve, search).multiplier


def _take_fixed_newton_steps(point: PyTree, weights: PyTree, radius: float) -> jax.Array:
    """Finds that multiplier with no condition for a host to read, and one sum for each step."""
    flat = _flatten(point, weights)
    sizes = jnp.abs(flat.values) / radius
    # With less, one entry alone would be outside. From here on, no square can overflow.
    multiplier = jnp.max((sizes - 1) / flat.rates, initial=0)
    for _ in range(_ENOUGH_NEWTON_STEPS):
        shrinkage = 1 / (1 + multiplier * flat.rates)
        squares = jnp.square(sizes * shrinkage)
        total, slope = jnp.stack([squares, squares * shrinkage * flat.rates]).sum(axis=1)
        multiplier += jnp.maximum(jnp.sqrt(total) - 1, 0) * total / numerics.above_zero(slope)
    return multiplier


@_find_multiplier.defjvp
def _find_multiplier_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Differentiates one more Newton step, which by the implicit function theorem moves alike."""
    root = _find_multiplier(*primals)
    _, tangent = jax.jvp(functools.partial(_newton_step, multiplier=root), primals, tangents)
    return root, jnp.where(root > 0, tangent, 0)


@dataclasses.dataclass(frozen=True)
class Simplex(base.Constrained):
    """All weights that are not negative and sum to `radius`: by default, distributions.

    Args:
        radius: The sum of the weights.

    >>> rr.Simplex().project(jnp.array([1.0, 0.5, -2.0])).tolist()
    [0.75, 0.25, 0.0]
    """

    radius: float = 1.0

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        flat = _flatten(point, weights)
        return flat.unflatten(_project_onto_simplex(flat.values, flat.rates, self.radius))

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        vertex = jax.nn.one_hot(slope.argmin(), slope.size, dtype=slope.dtype).reshape(slope.shape)
        inner = self.project((slope.min() - slope) / numerics.above_zero(l2))
        return jnp.where(l2 > 0, inner, self.radius * vertex)

    def describe(self) -> str:
        if self.radius == 1:
            return "simplex"
        return f"simplex of sum {self.radius:g}"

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


class _FlatPoint(NamedTuple):
    """A pytree as one vector, in at least float32.

    Attributes:
        values: Its entries.
        rates: How readily each entry moves in a projection: the inverse of its weight.
        unflatten: Turns such a vector back into a pytree.
    """

    values: jax.Array
    rates: jax.Array
    unflatten: Callable[[jax.Array], PyTree]


def _flatten(point: PyTree, weights: PyTree | None) -> _FlatPoint:
    raveled, unravel = flatten_util.ravel_pytree(point)
    values = raveled.astype(jnp.promote_types(raveled.dtype, jnp.float32))
    rates = jnp.ones_like(values)
    if weights is not None:
        weights = jax.tree.map(lambda a, x: jnp.broadcast_to(a, jnp.shape(x)), weights, point)
        flat_weights, _ = flatten_util.ravel_pytree(base.normalise_weights(weights))
        rates = 1 / flat_weights.astype(values.dtype)
    is_float = jnp.issubdtype(raveled.dtype, jnp.floating)
    result_dtype = raveled.dtype if is_float else values.dtype
    return _FlatPoint(values, rates, lambda result: unravel(result.astype(result_dtype)))


class _SupportSearch(NamedTuple):
    """The state of Michelot's method: the entries that may stay positive."""

    kept: jax.Array
    has_changed: jax.Array


@jax.jit  # Or each eager call would compile its loop again.
def _project_onto_simplex(
    values: jax.Array, rates: jax.Array, total: jax.Array | float
) -> jax.Array:
    """Computes `max(values - threshold * rates, 0)`, with the threshold that makes the sum `total`.

    Once it is known which entries stay positive, the result is a smooth function of those.
    """
    fixed_values, fixed_rates, fixed_total = jax.lax.stop_gradient(
        (values, rates, jnp.asarray(total))
    )
    find_support = _drop_until_positive if hardware.current().sequential else _keep_largest
    kept = find_support(fixed_values, fixed_rates, fixed_total)
    # A far point's result is lost in its rounding, so a second pass mends the sum.
    for _ in range(2):
        values = jnp.where(kept, jnp.maximum(_shift_to_total(kept, values, rates, total), 0), 0)
    return jnp.where(jnp.isnan(fixed_values).any(), jnp.nan, values * (total / values.sum()))


def _drop_until_positive(values: jax.Array, rates: jax.Array, total: jax.Array) -> jax.Array:
    """Finds the entries that stay positive by Michelot's method, which needs no sort.

    It sets the threshold as if all that are left did, drops those that do not, and repeats.
    """

    def drop_negative(search: _SupportSearch) -> _SupportSearch:
        moved = _shift_to_total(search.kept, values, rates, total)
        is_positive = moved > 0
        is_largest = moved == moved.max(where=search.kept, initial=-jnp.inf)
        kept = search.kept & (is_positive | is_largest)
        return _SupportSearch(kept, has_changed=(kept != search.kept).any())

    search = _SupportSearch(jnp.ones(values.shape, bool), has_changed=jnp.array(True))
    return jax.lax.while_loop(lambda search: search.has_changed, drop_negative, search).kept


def _keep_largest(values: jax.Array, rates: jax.Array, total: jax.Array) -> jax.Array:
    """Finds the entries that stay positive by sorting, which needs no loop."""
    limits = values / rates  # An entry reaches 0 at this threshold.
    order = jnp.argsort(limits, descending=True)
    thresholds = (jnp.cumsum(values[order]) - total) / jnp.cumsum(rates[order])
    count = jnp.maximum(jnp.sum(limits[order] > thresholds), 1)
    return limits >= limits[order[count - 1]]


def _shift_to_total(
    kept: jax.Array, values: jax.Array, rates: jax.Array, total: jax.Array | float
) -> jax.Array:
    """Moves all entries, each at its own rate, until the kept ones sum to `total`."""
    excess = jnp.where(kept, values, 0).sum() - total
    return values - excess * (rates / numerics.above_zero(jnp.where(kept, rates, 0).sum()))


class L1Ball(base.NormBall):
    """All weights whose magnitudes sum to at most `radius`.

    Args:
        radius: The largest sum of magnitudes.

    >>> rr.L1Ball(1.0).project(jnp.array([1.0, -0.5, 0.0])).tolist()
    [0.75, -0.25, 0.0]
    """

    order = 1

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        flat = _flatten(point, weights)
        signs = jnp.sign(flat.values)
        on_surface = signs * _project_onto_simplex(jnp.abs(flat.values), flat.rates, self.radius)
        is_outside = self.norm(flat.values) > self.radius
        return flat.unflatten(jnp.where(is_outside, on_surface, flat.values))

    def norm(self, point: jax.Array) -> jax.Array:
        return jnp.abs(point).sum()

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        sizes = jnp.abs(slope)
        divisor = numerics.above_zero(l2)
        on_surface = Simplex(self.radius).best_response(-sizes, l2)
        inside = (l2 > 0) & (sizes.sum() <= self.radius * l2)
        return jnp.where(inside, -slope / divisor, -jnp.sign(slope) * on_surface)

    def reach(self, size: int) -> float:
        return self.radius

    def describe(self) -> str:
        return f"L1 ball of radius {self.radius:g}"

    def variables_at(self, point: jax.Array) -> jax.Array:
        """Splits a point into its positive and negative part, each a little above zero."""
        room = self.radius / (4 * point.size)
        return jnp.stack([jnp.maximum(point, 0), jnp.maximum(-point, 0)]) + room

    def point_of(self, variables: jax.Array) -> jax.Array:
        return variables[0] - variables[1]

    def constraints(self, variables: jax.Array) -> jax.Array:
        fractions = variables.ravel() / self.radius
        return 2 * jnp.append(-fractions * fractions.size, fractions.sum() - 1)

    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        stiffness = multipliers / slacks * (2 / self.radius) ** 2
        return jnp.diag(stiffness[:-1]) * variables.size**2 + stiffness[-1]
