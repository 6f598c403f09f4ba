"""What the optimizers and the solvers need of a set."""

import abc
import dataclasses
from typing import ClassVar, Self

import jax

from rolling_regret import errors, pytrees
from rolling_regret.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class Domain(abc.ABC):
    """A closed convex set of weights, over all the leaves of a pytree.

    A domain is a pytree itself, so its radius is traced under jit.

    Attributes:
        radius: No weight of any point in the set is larger in magnitude.
        round: The set looks the same in every orthonormal basis, so a solver may rotate it.
    """

    radius: float
    round: ClassVar[bool] = False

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

    @abc.abstractmethod
    def constraints(self, point: jax.Array) -> jax.Array:
        """Smooth convex functions that are at most 0 just on the set, and -1 at its centre."""

    @abc.abstractmethod
    def barrier_hessian(
        self, point: jax.Array, multipliers: jax.Array, slacks: jax.Array
    ) -> jax.Array:
        """What the constraints add to a Newton system, `(point.size, point.size)`.

        That is the sum over them of `multiplier * (hessian + gradient gradient^T / slack)`.
        """

    @abc.abstractmethod
    def reach(self, size: int) -> float:
        """The largest Euclidean norm of a point of `size` weights."""

    def scaled(self, factor: float) -> Self:
        """The set with every point multiplied by `factor`."""
        return dataclasses.replace(self, radius=self.radius * factor)

    def describe(self) -> str:
        """The set in words, for a report."""
        return f"{type(self).__name__.lower()} of radius {self.radius:g}"


def check_domain(domain: object) -> None:
    """Requires a `Domain` or None."""
    if domain is not None and not isinstance(domain, Domain):
        raise errors.InputError(f"domain must be a set such as Ball(radius), or None: {domain!r}.")


def best_response(domain: Domain | None, slope: jax.Array, l2: jax.Array) -> jax.Array:
    """`Domain.best_response`, where None stands for all weights and needs `l2 > 0`."""
    return -slope / l2 if domain is None else domain.best_response(slope, l2)
