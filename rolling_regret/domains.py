"""Convex sets around zero, for a learner's weights and for the comparator."""

import abc
import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from rolling_regret import errors, pytrees

PyTree: TypeAlias = Any

_LEAST_RELATIVE_WEIGHT = 1e-12
_MOST_NEWTON_STEPS = 60


@dataclasses.dataclass(frozen=True)
class Domain(abc.ABC):
    """A norm ball over all the leaves of a pytree. It is a pytree itself, of its radius."""

    radius: float

    def __post_init__(self) -> None:
        errors.check_number("radius", self.radius, positive=True)

    def __init_subclass__(cls) -> None:
        pytrees.traced("radius")(cls)

    @abc.abstractmethod
    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        """The nearest point of the set, in the norm `sum(weights * x**2)` if weights are given."""

    @abc.abstractmethod
    def norm(self, point: jax.Array) -> jax.Array:
        """The norm that the radius limits."""

    @abc.abstractmethod
    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        """The point of the set that minimises `<slope, w> + l2 / 2 * |w|^2`."""


class Box(Domain):
    """All weights between `-radius` and `radius`.

    >>> rr.Box(1.0).project(jnp.array([3.0, -0.5])).tolist()
    [1.0, -0.5]
    """

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        del weights  # Coordinates are independent, so their weights do not matter.
        return jax.tree.map(lambda x: jnp.clip(x, -self.radius, self.radius).astype(x.dtype), point)

    def norm(self, point: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(point))

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        return -slope / _above_zero(jnp.maximum(l2, jnp.abs(slope) / self.radius))


class Ball(Domain):
    """All weights whose Euclidean norm is at most `radius`.

    >>> rr.Ball(5.0).project(jnp.array([6.0, 8.0])).tolist()
    [3.0, 4.0]
    """

    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), point)
        if weights is not None:
            wide = _shrink_by_weight(wide, weights, self.radius)
        factor = self.radius / jnp.maximum(_length(wide), self.radius)
        return jax.tree.map(lambda x, like: (x * factor).astype(like.dtype), wide, point)

    def norm(self, point: jax.Array) -> jax.Array:
        return _length(point)

    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        return -slope / _above_zero(jnp.maximum(l2, self.norm(slope) / self.radius))


def check_domain(domain: object) -> None:
    """Requires a `Box`, a `Ball` or None."""
    if domain is not None and not isinstance(domain, Domain):
        raise errors.InputError(f"domain must be Box(radius), Ball(radius) or None: {domain!r}.")


def best_response(domain: Domain | None, slope: jax.Array, l2: jax.Array) -> jax.Array:
    """`Domain.best_response`, where None stands for all weights and needs `l2 > 0`."""
    return -slope / l2 if domain is None else domain.best_response(slope, l2)


def _above_zero(value: jax.Array) -> jax.Array:
    return jnp.where(value > 0, value, 1)


def _length(point: PyTree) -> jax.Array:
    """The Euclidean norm, also where its square would overflow or underflow."""
    unit = jax.lax.stop_gradient(_above_zero(optax.tree.max(jax.tree.map(jnp.abs, point))))
    return unit * optax.tree.norm(jax.tree.map(lambda x: x / unit, point))


def _shrink_by_weight(point: PyTree, weights: PyTree, radius: float) -> PyTree:
    """`a * x / (a + nu)`, with the least `nu >= 0` that reaches the ball.

    One over the norm is concave in `nu`, so Newton's method rises to the root without overshoot.
    """
    largest = _above_zero(optax.tree.max(weights))
    weights = jax.tree.map(lambda a: jnp.maximum(a / largest, _LEAST_RELATIVE_WEIGHT), weights)
    start = _length(point)

    def shrunk(nu: jax.Array) -> PyTree:
        return jax.tree.map(lambda x, a: x * (a / (a + nu)), point, weights)

    def outside(carry: tuple[jax.Array, ...]) -> jax.Array:
        _, norm, steps = carry
        return (norm > radius * (1 + 4 * jnp.finfo(norm.dtype).eps)) & (steps < _MOST_NEWTON_STEPS)

    def newton(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        nu, norm, steps = carry
        rates = jax.tree.map(lambda w, a: (w / norm) ** 2 / (a + nu), shrunk(nu), weights)
        nu += (norm / radius - 1) / optax.tree.sum(rates)
        return nu, _length(shrunk(nu)), steps + 1

    first: tuple[jax.Array, ...] = (jnp.zeros_like(start), start, jnp.int32(0))
    return shrunk(jax.lax.while_loop(outside, newton, first)[0])
