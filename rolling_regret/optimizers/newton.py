"""Two learners that keep a matrix of second moments: ONS, and the discounted VAW forecaster."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors, loops, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.domains import quadratic
from rolling_regret.optimizers import averages, base

_MAX_WEIGHTS = 4096
_MAX_WINDUP = 1e4  # How far discounting may raise the inverse above its start.


@serialise.stored("count", "root")
class NewtonState(NamedTuple):
    """State of `ons` and `discounted_vaw`.

    Attributes:
        count: Updates so far, for schedules.
        root: The matrix's inverse is `root root^T`, which rounding cannot make indefinite.
    """

    count: jax.Array  # type: ignore[assignment]
    root: jax.Array


def ons(
    step_size: optax.ScalarOrSchedule = 1.0,
    domain: domains.Domain | None = None,
    epsilon: float = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The online Newton step (Hazan, Agarwal and Kale, 2007).

    With the gradient g, each update is::

        A <- A + g g^T,  from epsilon I
        w <- the point of the domain that is nearest to w - eta A^-1 g, in the norm of A

    For alpha-exp-concave losses, gradients up to G and a diameter D, take
    `1 / eta = min(alpha, 1 / (4 G D)) / 2` and `epsilon = (eta / D)^2`. The regret of the first T
    samples is then at most `5 (1 / alpha + G D) d ln T`. The projection is exact on a `Ball`, and
    iterative on other sets.

    Args:
        step_size: The step size eta, which the paper calls 1 / gamma, or a schedule.
        domain: A set to keep the weights in.
        epsilon: The matrix's diagonal at the start.

    Returns:
        An optax transformation, for at most 4,096 weights.

    Examples:
        >>> data = np.ones((200, 1)), np.full(200, 0.5)
        >>> round(float(rr.run(rr.ons(), rr.Linear("squared", 1), data).params[0, 0]), 3)
        0.5
    """
    errors.check_number("step_size", step_size)
    errors.check_number("epsilon", epsilon, positive=True)
    domains.check_domain(domain)

    def init(params: PyTree) -> NewtonState:
        zeros, _ = flatten_util.ravel_pytree(averages.zeros_like(params))
        return _init_state("ons", zeros, epsilon)

    def update(
        updates: PyTree, state: NewtonState, params: PyTree | None = None, **extra_args: object
    ) -> tuple[PyTree, NewtonState]:
        del extra_args
        base.check_gradient(updates, params)
        gradient, unravel = flatten_util.ravel_pytree(updates)
        root = _rank_one_update(state.root, gradient)
        step = -base.value_at(step_size, state.count) * _solve(root, gradient)
        if domain is not None:
            weights, _ = flatten_util.ravel_pytree(base.require_params(params, "A domain"))
            step = _project(domain, root, weights + step) - weights
        steps = unravel(step.astype(gradient.dtype))
        return steps, NewtonState(base.increment(state.count), root)

    return base.make_rule(init, update, base.Recipe(ons, (step_size, domain, epsilon)))


def discounted_vaw(
    discount: float = 0.999, regulariser: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """The discounted forecaster of Vovk, Azoury and Warmuth (Jacobsen and Cutkosky, 2024).

    With the features z and the gradient g, each update is::

        S <- gamma S + z z^T,  from lambda I
        w <- w - S^-1 g

    Its hint of each label is its own prediction, the one hint that needs no weights that depend on
    the sample. For the squared loss, the regret of the first T samples against any u is at most
    `gamma lambda |u|^2 / 2 + d max(r^2) ln(1 + sum gamma^(T - t) |z_t|^2 / (lambda d)) / 2
    + d ln(1 / gamma) sum(r^2) / 2`, where r are its errors. Discounting pauses while a direction
    that the features never visit would overflow.

    Args:
        discount: The factor gamma. It remembers about `1 / (1 - gamma)` samples.
        regulariser: The matrix's diagonal at the start, lambda.

    Returns:
        An optax transformation that needs the scan, and a `Linear` model of at most 4,096 features.

    Examples:
        >>> data = np.ones((200, 1)), np.full(200, 5.0)
        >>> result = rr.run(rr.discounted_vaw(0.9), rr.Linear("squared", 1), data)
        >>> round(float(result.params[0, 0]), 3)
        5.0
    """
    errors.check_number("discount", discount, positive=True)
    errors.check_number("regulariser", regulariser, positive=True)
    if isinstance(discount, float | int) and discount > 1:
        raise errors.InputError(f"discount must be at most 1, not {discount}.")

    def init(params: PyTree) -> NewtonState:
        if jnp.ndim(params) != 2:
            raise errors.InputError("discounted_vaw needs a Linear model's weights.")
        one_row = averages.zeros_like(params)[0]  # All the rows share one matrix.
        return _init_state("discounted_vaw", one_row, regulariser)

    def update(
        updates: jax.Array,
        state: NewtonState,
        params: PyTree | None = None,
        *,
        linear: base.LinearSample | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, NewtonState]:
        del extra_args
        if linear is None:
            raise errors.InputError("discounted_vaw needs a Linear model's samples, one at a time.")
        scores = numerics.product(base.require_params(params, "discounted_vaw"), linear.features)
        mean_curvature = jnp.trace(linear.curvature(scores)) / len(scores)

        windup = jnp.square(state.root).sum(axis=1).max() * regulariser
        discount_now = jnp.where(windup > _MAX_WINDUP, 1, discount).astype(state.root.dtype)
        root = state.root * jax.lax.rsqrt(discount_now)
        root = _rank_one_update(root, numerics.sqrt(mean_curvature) * linear.features)
        steps = -jax.vmap(_solve, in_axes=(None, 0))(root, updates).astype(updates.dtype)
        return steps, NewtonState(base.increment(state.count), root)

    return base.make_rule(init, update, base.Recipe(discounted_vaw, (discount, regulariser)))


def _init_state(name: str, like: jax.Array, diagonal: float) -> NewtonState:
    """Starts from the matrix `diagonal * I`, for vectors of the length and type of `like`."""
    size = len(like)
    if size > _MAX_WEIGHTS:
        raise errors.InputError(
            f"{name} keeps a square matrix, so it takes at most {_MAX_WEIGHTS:,} weights, and "
            f"not {size:,}. Use auto or convg_adam."
        )
    root = (jnp.eye(size) / diagonal**0.5).astype(like.dtype)
    return NewtonState(count=base.new_counter(), root=root)


def _rank_one_update(root: jax.Array, vector: jax.Array) -> jax.Array:
    """Adds `vector vector^T` to the matrix, by Potter's update of its inverse's root."""
    whitened = jnp.sum(root * vector[:, None], axis=0)
    variance = 1 + jnp.sum(whitened * whitened)
    gain = jnp.sum(root * whitened[None], axis=1) / (variance + jnp.sqrt(variance))
    return (root - gain[:, None] * whitened[None]).astype(root.dtype)


def _solve(root: jax.Array, vector: jax.Array) -> jax.Array:
    """Applies the matrix's inverse to the vector."""
    whitened = jnp.sum(root * vector[:, None], axis=0)
    return jnp.sum(root * whitened[None], axis=1)


def _project(domain: domains.Domain, root: jax.Array, point: jax.Array) -> jax.Array:
    """Returns the domain's nearest point in the matrix's norm."""
    euclidean = domain.project(point)

    def minimise_distance() -> jax.Array:
        inverse_root = numerics.invert(root)
        matrix = numerics.product(inverse_root.T, inverse_root)
        slope = numerics.product(matrix, euclidean - point)
        # The solver takes a batch of problems, and this is a batch of one.
        nearest = quadratic.minimise_all(matrix[None], slope[None, None], euclidean[None], domain)
        return domain.project(nearest[0, 0])

    is_inside = (euclidean == point).all()
    return loops.choose(is_inside, lambda: point, minimise_distance)
