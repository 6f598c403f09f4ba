"""Minimises many quadratics over a domain, when each group of them shares its Hessian.

The answers are only proposals, so nothing here needs to be exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret._core import loops, numerics
from rolling_regret.domains import base

_RIDGE = 4096  # In roundings of the diagonal. Columns may be constant or collinear.
_MAX_SPLITTING_STEPS = 50
_SPLITTING_TOLERANCE = 1e-3  # A step's largest change, over the largest distance from the centre.


def minimise_all(
    hessians: jax.Array, gradients: jax.Array, centres: jax.Array, domain: base.Domain | None
) -> jax.Array:
    """Finds the W in the domain that minimise `<g, W - centre> + |W - centre|^2_H / 2`.

    Args:
        hessians: `(groups, size, size)`.
        gradients: `(groups, members, size)`.
        centres: `(groups, size)`, in the domain.
        domain: The set that W is in. None stands for all weights.

    Returns:
        An array of the shape of the gradients.
    """
    if domain is None:
        return _minimise_freely(hessians, gradients, centres)

    def minimise_in_domain() -> jax.Array:
        minimise = _minimise_in_ball if domain.round else _minimise_by_splitting
        return jax.vmap(minimise, (0, 0, 0, None))(hessians, gradients, centres, domain)

    if not isinstance(domain, base.NormBall):
        return minimise_in_domain()
    free = _minimise_freely(hessians, gradients, centres)
    is_outside = jax.vmap(jax.vmap(domain.norm))(free) > domain.radius
    return loops.choose(is_outside.any(), minimise_in_domain, lambda: free)


def balanced_factor(matrix: jax.Array, ridge: float) -> tuple[jax.Array, jax.Array]:
    """Factorises a positive semidefinite matrix, after scaling its diagonal to one.

    Returns:
        The scale of each row and column; and the Cholesky factor of the scaled matrix, with the
        ridge added to its diagonal.
    """
    scales = jax.lax.rsqrt(jnp.diag(matrix) + jnp.finfo(matrix.dtype).tiny ** 0.5)
    balanced = matrix * jnp.outer(scales, scales) + ridge * jnp.eye(len(matrix), dtype=matrix.dtype)
    return scales, numerics.cholesky(balanced)


def _minimise_freely(hessians: jax.Array, gradients: jax.Array, centres: jax.Array) -> jax.Array:
    return centres[:, None] - jax.vmap(solve)(hessians, gradients)


@numerics.lapack
def solve(hessian: jax.Array, gradients: jax.Array) -> jax.Array:
    """Multiplies each row of `gradients` by the Hessian's inverse."""
    scales, factor = balanced_factor(hessian, _RIDGE * float(jnp.finfo(hessian.dtype).eps))
    solutions = jax.scipy.linalg.cho_solve((factor, True), (gradients * scales[None]).T)
    return solutions.T * scales[None]


@numerics.lapack
def _diagonalise(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the eigenvalues, in rising order and kept above zero, and the eigenvectors."""
    values, vectors = jnp.linalg.eigh(hessian, symmetrize_input=False)
    limits = jnp.finfo(values.dtype)
    floor = _RIDGE * limits.eps * values[-1] + limits.tiny**0.25
    return jnp.maximum(values, floor), vectors


def _minimise_in_ball(
    hessian: jax.Array, gradients: jax.Array, centre: jax.Array, ball: base.Domain
) -> jax.Array:
    """Minimises in the basis of the Hessian's eigenvectors, where that is a weighted projection."""
    values, vectors = _diagonalise(hessian)
    rotated_centre = numerics.product(centre, vectors)[None]
    free = rotated_centre - numerics.product(gradients, vectors / values[None])
    projected = jax.vmap(ball.project, (0, None))(free, values)
    return numerics.product(projected, vectors.T)


class _Splitting(NamedTuple):
    """The state of Douglas and Rachford's method."""

    points: jax.Array
    projections: jax.Array
    max_change: jax.Array
    steps: jax.Array


def _minimise_by_splitting(
    hessian: jax.Array, gradients: jax.Array, centre: jax.Array, domain: base.Domain
) -> jax.Array:
    """Runs Douglas and Rachford's method, which alternates a regularised solve and a projection."""
    values, vectors = _diagonalise(hessian)
    # The median eigenvalue, but for the flat directions: with two classes, half of them are.
    num_flat = jnp.sum(values == values[0])
    stiffness = values[(num_flat + len(values) - 1) // 2]
    inverse = numerics.product(vectors / (values + stiffness)[None], vectors.T)
    project = jax.vmap(domain.project)

    def step(state: _Splitting) -> _Splitting:
        pull = stiffness * (2 * state.projections - state.points - centre[None]) - gradients
        change = centre[None] + numerics.product(pull, inverse) - state.projections
        points = state.points + change
        return _Splitting(points, project(points), jnp.abs(change).max(), state.steps + 1)

    def should_continue(state: _Splitting) -> jax.Array:
        tolerance = _SPLITTING_TOLERANCE * jnp.abs(state.projections - centre[None]).max()
        return (state.max_change > tolerance) & (state.steps < _MAX_SPLITTING_STEPS)

    points = centre[None] - gradients / stiffness
    state = _Splitting(points, project(points), jnp.full_like(stiffness, jnp.inf), jnp.int32(0))
    return loops.repeat_while(should_continue, step, state, _MAX_SPLITTING_STEPS).projections
