"""Minimises many quadratics over a domain, when each group of them shares its Hessian.

The answers are only proposals, so nothing here needs to be exact.
"""

import jax
import jax.numpy as jnp

from rolling_regret._core import numerics
from rolling_regret.domains import base

_RIDGE = 4096  # In roundings of the diagonal. Columns may be constant or collinear.
_MOST_SPLITTING_STEPS, _SETTLED = 50, 1e-3


def minimisers(
    hessians: jax.Array, gradients: jax.Array, centres: jax.Array, domain: base.Domain | None
) -> jax.Array:
    """The W in the domain that minimise `<g, W - centre> + |W - centre|^2_H / 2`.

    Args:
        hessians: `(groups, size, size)`.
        gradients: `(groups, members, size)`.
        centres: `(groups, size)`, in the domain.
        domain: None is all weights.
    """

    def unconstrained() -> jax.Array:
        return centres[:, None] - jax.vmap(_solved)(hessians, gradients)

    if domain is None:
        return unconstrained()

    def constrained() -> jax.Array:
        solve = _in_ball if domain.round else _by_splitting
        return jax.vmap(solve, (0, 0, 0, None))(hessians, gradients, centres, domain)

    if not isinstance(domain, base.NormBall):
        return constrained()
    free = unconstrained()
    outside = jax.vmap(jax.vmap(domain.norm))(free) > domain.radius
    return jax.lax.cond(outside.any(), constrained, lambda: free)


def balanced_factor(matrix: jax.Array, ridge: float) -> tuple[jax.Array, jax.Array]:
    """Scales that make the diagonal one, and the Cholesky factor of that with a ridge added."""
    scales = jax.lax.rsqrt(jnp.diag(matrix) + jnp.finfo(matrix.dtype).tiny ** 0.5)
    balanced = matrix * jnp.outer(scales, scales) + ridge * jnp.eye(len(matrix), dtype=matrix.dtype)
    return scales, numerics.cholesky(balanced)


@numerics.lapack
def _solved(hessian: jax.Array, gradients: jax.Array) -> jax.Array:
    scales, factor = balanced_factor(hessian, _RIDGE * float(jnp.finfo(hessian.dtype).eps))
    return jax.scipy.linalg.cho_solve((factor, True), (gradients * scales[None]).T).T * scales[None]


@numerics.lapack
def _spectrum(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(hessian, symmetrize_input=False)
    kind = jnp.finfo(values.dtype)
    return jnp.maximum(values, _RIDGE * kind.eps * values[-1] + kind.tiny**0.25), vectors


def _in_ball(
    hessian: jax.Array, gradients: jax.Array, centre: jax.Array, ball: base.Domain
) -> jax.Array:
    """In the Hessian's eigenvectors, this is a weighted projection."""
    values, vectors = _spectrum(hessian)
    free = numerics.product(centre, vectors)[None] - numerics.product(
        gradients, vectors / values[None]
    )
    return numerics.product(jax.vmap(ball.project, (0, None))(free, values), vectors.T)


def _by_splitting(
    hessian: jax.Array, gradients: jax.Array, centre: jax.Array, domain: base.Domain
) -> jax.Array:
    """Douglas and Rachford's method, which alternates a regularised solve and a projection."""
    values, vectors = _spectrum(hessian)
    # The median, but for the flat directions: with two classes, half of them are.
    stiffness = values[(jnp.sum(values == values[0]) + len(values) - 1) // 2]
    inverse = numerics.product(vectors / (values + stiffness)[None], vectors.T)
    project = jax.vmap(domain.project)

    def step(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        points, inside, _, steps = carry
        pull = stiffness * (2 * inside - points - centre[None]) - gradients
        change = centre[None] + numerics.product(pull, inverse) - inside
        return points + change, project(points + change), jnp.abs(change).max(), steps + 1

    def unsettled(carry: tuple[jax.Array, ...]) -> jax.Array:
        _, inside, change, steps = carry
        return (change > _SETTLED * jnp.abs(inside - centre[None]).max()) & (
            steps < _MOST_SPLITTING_STEPS
        )

    points = centre[None] - gradients / stiffness
    first: tuple[jax.Array, ...] = (
        points,
        project(points),
        jnp.full_like(stiffness, jnp.inf),
        jnp.int32(0),
    )
    return jax.lax.while_loop(unsettled, step, first)[1]
