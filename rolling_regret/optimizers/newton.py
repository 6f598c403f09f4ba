"""Two learners that keep a matrix of second moments: ONS, and the discounted VAW forecaster."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.domains import quadratic
from rolling_regret.optimizers import base

_MOST_WEIGHTS = 4096
_MOST_WINDUP = 1e4  # How far discounting may raise the inverse above its start.


class NewtonState(NamedTuple):
    """The inverse of the matrix, as `root root^T`, which rounding cannot make indefinite."""

    count: jax.Array  # type: ignore[assignment]
    root: jax.Array


def ons(
    step_size: optax.ScalarOrSchedule = 1.0,
    domain: domains.Domain | None = None,
    epsilon: float = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The online Newton step (Hazan, Agarwal and Kale, 2007).

        A <- A + g g^T,  from epsilon I
        w <- the point of the domain that is nearest to w - eta A^-1 g, in the norm of A

    For alpha-exp-concave losses, gradients up to G and a diameter D, take
    `1 / eta = min(alpha, 1 / (4 G D)) / 2` and `epsilon = (eta / D)^2`. The regret of the first T
    samples is then at most `5 (1 / alpha + G D) d ln T`. The projection is exact on a `Ball`, and
    iterative on other sets.

    Args:
        step_size: eta, which the paper calls 1 / gamma.
        domain: A set to keep the weights in.
        epsilon: The matrix's first diagonal.

    >>> data = np.ones((200, 1)), np.full(200, 0.5)
    >>> round(float(rr.run(rr.ons(), rr.Linear("squared", 1), data).params[0, 0]), 3)
    0.5
    """
    base.check_step_size(step_size)
    errors.check_number("epsilon", epsilon, positive=True)
    domains.check_domain(domain)

    def init(params: PyTree) -> NewtonState:
        flat, _ = flatten_util.ravel_pytree(base.zero_moments(params))
        return _start("ons", flat, epsilon)

    def update(
        updates: PyTree, state: NewtonState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, NewtonState]:
        base.check_gradient(updates, params)
        gradient, unravel = flatten_util.ravel_pytree(updates)
        root = _including(state.root, gradient)
        step = -base.step_size(step_size, state.count) * _solved(root, gradient)
        if domain is not None:
            here, _unravel = flatten_util.ravel_pytree(base.require_params(params, "A domain"))
            step = _projected(domain, root, here + step) - here
        return unravel(step.astype(gradient.dtype)), NewtonState(
            jnp.asarray(optax.safe_increment(state.count)), root
        )

    return base.rule(init, update, base.Recipe(ons, (step_size, domain, epsilon)))


def discounted_vaw(
    discount: float = 0.999, regulariser: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """The discounted forecaster of Vovk, Azoury and Warmuth (Jacobsen and Cutkosky, 2024).

        S <- gamma S + z z^T,  from lambda I
        w <- w - S^-1 g

    Its hint of each label is its own prediction, the one hint that needs no weights that depend on
    the sample. For the squared loss, the regret of the first T samples against any u is at most
    `gamma lambda |u|^2 / 2 + d max(r^2) ln(1 + sum gamma^(T - t) |z_t|^2 / (lambda d)) / 2
    + d ln(1 / gamma) sum(r^2) / 2`, where r are its errors. Discounting rests while a direction
    that the features never visit would overflow. It needs a `Linear` model, and the scan.

    Args:
        discount: gamma. It remembers about `1 / (1 - gamma)` samples.
        regulariser: lambda.

    >>> data = np.ones((200, 1)), np.full(200, 5.0)
    >>> round(float(rr.run(rr.discounted_vaw(0.9), rr.Linear("squared", 1), data).params[0, 0]), 3)
    5.0
    """
    errors.check_number("discount", discount, positive=True)
    errors.check_number("regulariser", regulariser, positive=True)
    if isinstance(discount, float | int) and discount > 1:
        raise errors.InputError(f"discount must be at most 1, not {discount}.")

    def update(
        updates: jax.Array,
        state: NewtonState,
        params: PyTree = None,
        *,
        linear: base.LinearSample | None = None,
        **_: Any,
    ) -> tuple[PyTree, NewtonState]:
        if linear is None:
            raise errors.InputError("discounted_vaw needs a Linear model's samples, one at a time.")
        scores = numerics.product(base.require_params(params, "discounted_vaw"), linear.features)
        bend = jnp.trace(linear.curvature(scores)) / len(scores)
        wound_up = jnp.square(state.root).sum(axis=1).max() * regulariser > _MOST_WINDUP
        root = state.root * jax.lax.rsqrt(jnp.where(wound_up, 1, discount).astype(state.root.dtype))
        root = _including(root, numerics.sqrt(bend) * linear.features)
        steps = -jax.vmap(_solved, (None, 0))(root, updates).astype(updates.dtype)
        return steps, NewtonState(jnp.asarray(optax.safe_increment(state.count)), root)

    def init(params: Any) -> NewtonState:
        if jnp.ndim(params) != 2:
            raise errors.InputError("discounted_vaw needs a Linear model's weights.")
        return _start("discounted_vaw", base.zero_moments(params)[0], regulariser)

    return base.rule(init, update, base.Recipe(discounted_vaw, (discount, regulariser)))


def _start(name: str, like: jax.Array, diagonal: Any) -> NewtonState:
    if len(like) > _MOST_WEIGHTS:
        raise errors.InputError(
            f"{name} keeps a square matrix, so it takes at most {_MOST_WEIGHTS:,} weights, and "
            f"not {len(like):,}. Use auto or convg_adam."
        )
    return NewtonState(base.new_counter(), (jnp.eye(len(like)) / diagonal**0.5).astype(like.dtype))


def _including(root: jax.Array, vector: jax.Array) -> jax.Array:
    """Potter's update, for one more `vector vector^T` in the matrix."""
    seen = jnp.sum(root * vector[:, None], axis=0)
    size = 1 + jnp.sum(seen * seen)
    gain = jnp.sum(root * seen[None], axis=1) / (size + jnp.sqrt(size))
    return (root - gain[:, None] * seen[None]).astype(root.dtype)


def _solved(root: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.sum(root * jnp.sum(root * vector[:, None], axis=0)[None], axis=1)


def _projected(domain: domains.Domain, root: jax.Array, point: jax.Array) -> jax.Array:
    def nearest() -> jax.Array:
        inverse = jnp.linalg.inv(root)
        matrix = numerics.product(inverse.T, inverse)
        slope = numerics.product(matrix, inside - point)
        return domain.project(
            quadratic.minimisers(matrix[None], slope[None, None], inside[None], domain)[0, 0]
        )

    inside = domain.project(point)
    return jax.lax.cond((inside == point).all(), lambda: point, nearest)
