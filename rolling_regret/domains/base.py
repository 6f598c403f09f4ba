"""Defines what the optimizers and the solvers need of a set of weights."""

import abc
import dataclasses
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, numerics, pytrees
from rolling_regret._core.pytrees import PyTree

_MIN_RELATIVE_WEIGHT = 1e-12  # A projection breaks down under a norm that is more uneven.


@dataclasses.dataclass(frozen=True)
class Domain(abc.ABC):
    """A closed convex set of weights. A subclass needs `project` and `best_response`.

    A certificate holds only if both are exact. The set must grow in proportion to its radius, which
    is traced under jit; any other attributes are static.

    Args:
        radius: No weight of any point in the set is larger in magnitude.

    >>> class Positive(rr.Domain):
    ...     def project(self, point, weights=None):
    ...         return jax.tree.map(lambda x: jnp.clip(x, 0, self.radius), point)
    ...     def best_response(self, slope, l2):
    ...         return self.project(-slope / jnp.maximum(l2, 1e-30))
    >>> Positive(2.0).project(jnp.array([-1.0, 3.0])).tolist()
    [0.0, 2.0]
    """

    radius: float
    # The set looks the same in every orthonormal basis, so a solver may rotate it.
    round: ClassVar[bool] = False

    def __post_init__(self) -> None:
        errors.check_number("radius", self.radius, positive=True)

    def __init_subclass__(cls) -> None:
        pytrees.register_traced("radius")(cls)

    @abc.abstractmethod
    def project(self, point: PyTree, weights: PyTree | None = None) -> PyTree:
        """Finds the point x of the set that minimises `sum(weights * (x - point)**2)`.

        Args:
            point: Any pytree of arrays.
            weights: The norm's weight for each entry of the point. None is the Euclidean norm.
        """

    @abc.abstractmethod
    def best_response(self, slope: jax.Array, l2: jax.Array) -> jax.Array:
        """Finds the point w of the set that minimises `<slope, w> + l2 / 2 * |w|^2`.

        Args:
            slope: An array of the shape of w.
            l2: The penalty's strength, which may be 0.
        """

    def reach(self, size: int) -> float:
        """Bounds the Euclidean norm of a point of the set that has `size` weights."""
        return self.radius * math.sqrt(size)

    def scaled(self, factor: float) -> Self:
        """Returns the set with every point multiplied by `factor`."""
        return jax.tree.map(lambda radius: radius * factor, self)

    def describe(self) -> str:
        """Describes the set in words, for a report."""
        return f"{type(self).__name__.lower()} of radius {self.radius:g}"


class Constrained(Domain):
    """A set that Newton's method can work in: the image of variables under smooth constraints."""

    def variables_at(self, point: jax.Array) -> jax.Array:
        """Chooses variables to start from, for a point of the set."""
        return point

    def point_of(self, variables: jax.Array) -> jax.Array:
        """Maps variables to weights, by an affine function."""
        return variables

    @abc.abstractmethod
    def constraints(self, variables: jax.Array) -> jax.Array:
        """Evaluates the constraints: smooth convex functions that must be at most 0.

        They are about -1 at the set's centre.
        """

    @abc.abstractmethod
    def barrier_hessian(
        self, variables: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        """Computes what the constraints add to a Newton system, `(variables.size, variables.size)`.

        That is the sum over them of `multiplier * (hessian + gradient gradient^T / slack)`.
        """


class NormBall(Constrained):
    """The weights up to some norm. Zero is inside, and so is any point with entries set to zero."""

    order: ClassVar[float]  # The p of its Lp norm.

    @abc.abstractmethod
    def norm(self, point: jax.Array) -> jax.Array:
        """Computes the norm that the radius limits."""


def holds_zero(domain: Domain | None) -> bool:
    """Tells whether weights can shrink or be dropped within a set. None stands for all weights."""
    return domain is None or isinstance(domain, NormBall)


def normalise_weights(weights: PyTree) -> PyTree:
    """Divides a norm's weights by their largest, and raises those that are too small."""
    largest = numerics.above_zero(optax.tree.max(weights))
    return jax.tree.map(lambda a: jnp.maximum(a / largest, _MIN_RELATIVE_WEIGHT), weights)


def check_domain(domain: object) -> None:
    """Requires a `Domain` or None."""
    if domain is not None and not isinstance(domain, Domain):
        raise errors.InputError(f"domain must be a set such as Ball(radius), or None: {domain!r}.")


def best_response(domain: Domain | None, slope: jax.Array, l2: jax.Array) -> jax.Array:
    """Calls `Domain.best_response`, where None stands for all weights and needs `l2 > 0`."""
    if domain is None:
        return -slope / l2
    return domain.best_response(slope, l2)
