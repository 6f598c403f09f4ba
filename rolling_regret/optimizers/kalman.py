"""A second-order learner with forgetting: a Kalman filter on weights that drift."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors, numerics, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base, covariance

_MEMORY = 10_000  # In samples, of the averages that set the units.
_WARMUP_SAMPLES = 8  # About how many it takes to tell the features' sizes.
_MAX_VARIANCE = 1e3
# Rounding acts as a drift in proportion to the largest variance. A variance that gains no more than
# this many samples' drift keeps that below the drift that was asked for.
_MAX_DRIFT_SAMPLES = 5e5
_PROJECTION_STEPS = 4
_MIN_LOSS_FRACTION = 0.1  # Of the typical loss at zero: no sample at a kink may seem certain.


@serialise.stored("count", "covariance", "sizes", "at_zero", "multiplier")
class KalmanState(NamedTuple):
    """State of `kalman`.

    Attributes:
        count: Updates so far.
        covariance: Of the weights, in the features' units.
        sizes: Two rows of slow averages: each feature's square, and how often it is not zero.
        at_zero: Two slow averages: the loss at zero scores, and the square of its slope there.
        multiplier: With a domain, how hard it pushes back on the weights. Otherwise None.
    """

    count: jax.Array  # type: ignore[assignment]
    covariance: jax.Array
    sizes: jax.Array
    at_zero: jax.Array
    multiplier: jax.Array | None

    @property
    def form(self) -> str:
        """The covariance's form, in words."""
        if self.covariance.ndim == 1:
            return "diagonal"
        num_features = self.sizes.shape[1]
        if len(self.covariance) > num_features:
            return "full"
        return "shared by the rows"


class _Evidence(NamedTuple):
    """What a sample says about the weights.

    Attributes:
        features: Its row, in units where features are about 1.
        curvature: The Hessian of its loss in the scores.
        direction: The unit vector along the gradient of its loss in the scores.
        units: What each feature was multiplied by.
        l2: The strength of the model's penalty.
    """

    features: jax.Array
    curvature: jax.Array
    direction: jax.Array
    units: jax.Array
    l2: base.Scalar


def kalman(
    drift: optax.ScalarOrSchedule, domain: domains.Domain | None = None, *, prior: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """A second-order learner with forgetting: a Kalman filter on weights that wander.

    With the gradient g, and the sample's Gauss-Newton matrix H, each update is::

        P <- P + drift * I
        P <- inverse(inverse(P) + H)
        w <- w - P g

    For a `Linear` model the scan supplies H, and each weight is measured in units of one over its
    feature's size, so that scaling a column changes nothing. Without H, as for any other model, the
    gradient's outer product stands in, which makes this the online Newton step. No variance exceeds
    1,000, so idle or duplicated columns do no harm. If the loss's slope is bounded, the first ten
    or so steps are shortened, while the features' sizes are still a guess.

    P covers all pairs of weights if they are at most 128. Up to 256 features it is shared by the
    rows, which loses nothing for two classes or least squares, and beyond that it is diagonal.
    `KalmanState.form` says which.

    Args:
        drift: The variance that each weight gains per sample, or a schedule. The useful range is
            about 1e-7 to 10, and more forgets faster.
        domain: A set to keep the weights in. With one, put this last in a chain.
        prior: Each weight's variance at the start.

    Returns:
        An optax transformation, whose state is a `KalmanState`.

    Examples:
        >>> data = np.array([[1.0, 1.0], [1.0, 1.1]] * 100), np.array([3.0, 3.2] * 100)
        >>> result = rr.run(rr.kalman(1.0), rr.Linear("squared", num_features=2), data)
        >>> np.round(result.params, 1).tolist(), result.state.opt_state.form
        ([[1.0, 2.0]], 'shared by the rows')
    """
    errors.check_number("drift", drift)
    errors.check_number("prior", prior, positive=True)
    domains.check_domain(domain)

    def init(params: PyTree) -> KalmanState:
        table, _ = _to_table(params)
        zeros = averages.zeros_like(table)
        _, num_features = table.shape
        identity = covariance.choose_form(table.shape).identity(table.shape)
        return KalmanState(
            count=base.new_counter(),
            covariance=(prior * identity).astype(zeros.dtype),
            sizes=jnp.zeros((2, num_features), zeros.dtype),
            at_zero=jnp.zeros(2, zeros.dtype),
            multiplier=zeros if domain else None,
        )

    def update(
        updates: PyTree,
        state: KalmanState,
        params: PyTree | None = None,
        *,
        linear: base.LinearSample | None = None,
        **extra_args: object,
    ) -> tuple[PyTree, KalmanState]:
        del extra_args
        base.check_gradient(updates, params)
        gradient, from_table = _to_table(updates)
        gradient = gradient.astype(state.sizes.dtype)
        form = _form_in_use(state, gradient.shape)
        drift_now = jnp.asarray(base.value_at(drift, state.count), gradient.dtype)
        state = state._replace(count=base.increment(state.count))

        if linear is None or params is None or jnp.shape(params) != gradient.shape:
            evidence = _evidence_from_gradient(gradient)
        else:
            state, evidence = _evidence_from_sample(state, linear, params)
        units = evidence.units[None]

        # A penalty's own curvature is left out, so the variances must be small enough for it.
        max_variance = _max_variance(prior, drift_now)
        penalty_curvature = evidence.l2 * gradient.size * evidence.units**2
        max_variances = 1 / jnp.maximum(penalty_curvature, 1 / max_variance)

        predicted = form.add_drift(state.covariance, drift_now, max_variances)
        posterior, step_factor = form.observe(
            predicted, evidence.features, evidence.curvature, evidence.direction
        )
        step = -step_factor * units * form.multiply(posterior, units * gradient)
        state = state._replace(covariance=posterior)

        if domain is not None:
            weights, _ = _to_table(base.require_params(params, "A domain"))
            weights = weights.astype(step.dtype)
            new_weights, state = _project(domain, form, state, weights + step, units)
            step = new_weights - weights
        return from_table(step), state

    def skip(params: PyTree, state: KalmanState, pending: jax.Array) -> tuple[PyTree, KalmanState]:
        # With as many features as `skip` may assume, the covariance is diagonal.
        drift_now = jnp.asarray(drift, pending.dtype)
        per_feature = pending[0]
        grown = state.covariance + per_feature * drift_now
        capped = jnp.minimum(grown, _max_variance(prior, drift_now))
        variances = jnp.where(per_feature > 0, capped, grown)
        sizes = state.sizes * _decay_over_zeros(state.count, pending)
        return params, state._replace(covariance=variances, sizes=sizes)

    recipe = base.Recipe(_make_kalman, (drift, domain, prior))
    if domain is not None:
        return base.make_rule(init, update, recipe, separable=False)
    return base.make_rule(init, update, recipe, skip=skip, separable=False)


def _make_kalman(
    drift: optax.ScalarOrSchedule, domain: domains.Domain | None, prior: float
) -> optax.GradientTransformation:
    """Calls `kalman` for a recipe, which has only positional arguments."""
    return kalman(drift, domain, prior=prior)


def describe_form(shape: tuple[int, int]) -> str | None:
    """Says what the covariance of weights of this shape leaves out, if it may leave out any."""
    num_rows, num_features = shape
    form = covariance.choose_form(shape)
    if isinstance(form, covariance.Diagonal):
        return f"With {num_features:,} features, the Kalman filters keep only a variance for each."
    if isinstance(form, covariance.Shared) and num_rows > 2:
        return (
            f"With {num_rows:,} x {num_features:,} weights, a Kalman filter's rows share variances."
        )
    return None


def table_shape(params: PyTree) -> tuple[int, int]:
    """Returns the weights' shape as a table: a linear model's own, and otherwise a single row."""
    if getattr(params, "ndim", None) == 2:
        return params.shape
    return 1, sum(jnp.size(leaf) for leaf in jax.tree.leaves(params))


def _to_table(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """Returns the tree in its `table_shape`, and the function that undoes that."""
    flat, unravel = flatten_util.ravel_pytree(tree)

    def from_table(table: jax.Array) -> PyTree:
        return unravel(table.ravel().astype(flat.dtype))

    return flat.reshape(table_shape(tree)), from_table


def _form_in_use(state: KalmanState, shape: tuple[int, ...]) -> covariance.Form:
    # A sparse scan shows a wide model only one sample's features, so the shape alone may mislead.
    if state.covariance.ndim == 1:
        return covariance.Diagonal()
    return covariance.choose_form(shape)


def _max_variance(prior: float, drift: jax.Array) -> jax.Array:
    return jnp.minimum(2 * prior + _MAX_DRIFT_SAMPLES * drift, _MAX_VARIANCE).astype(drift.dtype)


def _decay_over_zeros(count: jax.Array, num_zeros: jax.Array) -> jax.Array:
    """Returns the fraction of a slow average that is left, at `count`, after so many zeros.

    The average is a plain mean for its first `_MEMORY` samples, and exponential after those.
    """
    dtype = num_zeros.dtype
    count_before = jnp.clip(count - num_zeros.astype(count.dtype), 0, _MEMORY)
    decay_as_mean = count_before.astype(dtype) / jnp.clip(count, 1, _MEMORY).astype(dtype)
    exponential_steps = jnp.minimum(num_zeros, jnp.maximum(count - _MEMORY, 0).astype(dtype))
    return decay_as_mean * jnp.exp(exponential_steps * math.log1p(-1 / _MEMORY))


def _evidence_from_gradient(gradient: jax.Array) -> _Evidence:
    """Takes the gradient's outer product, or that of its best approximation of rank one."""
    squared_row_norms = jnp.sum(gradient * gradient, axis=1)
    slope = numerics.product(gradient, gradient[squared_row_norms.argmax()])
    direction = slope / numerics.above_zero(numerics.scaled_norm(slope))
    return _Evidence(
        features=numerics.product(direction, gradient),
        curvature=jnp.outer(direction, direction),
        direction=direction,
        units=jnp.ones_like(gradient[0]),
        l2=0.0,
    )


def _evidence_from_sample(
    state: KalmanState, sample: base.LinearSample, weights: jax.Array
) -> tuple[KalmanState, _Evidence]:
    """Takes a linear model's own curvature, and updates the averages that set the units."""
    features = sample.features.astype(state.sizes.dtype)
    scores = numerics.product(weights.astype(features.dtype), features)
    loss, slope = sample.loss_and_slope(scores)
    curvature = sample.curvature(scores)
    squared_slope = jnp.sum(slope * slope)
    rate = 1 / jnp.minimum(state.count, _MEMORY).astype(loss.dtype)
    direction = slope / numerics.above_zero(numerics.sqrt(squared_slope))

    observed_sizes = jnp.stack([features * features, features != 0])
    state = state._replace(sizes=state.sizes + rate * (observed_sizes - state.sizes))

    score_variance = jnp.ones((), state.sizes.dtype)
    if sample.nonnegative:
        loss_at_zero, slope_at_zero = sample.loss_and_slope(jnp.zeros_like(scores))
        observed = jnp.stack([loss_at_zero, jnp.sum(slope_at_zero * slope_at_zero)])
        state = state._replace(at_zero=state.at_zero + rate * (observed - state.at_zero))
        typical_loss = state.at_zero[0]
        typical_squared_slope = state.at_zero[1]
        score_variance = numerics.above_zero(
            2 * typical_loss / numerics.above_zero(typical_squared_slope)
        )
        # A parabola that is any flatter would promise a loss below zero.
        height = jnp.maximum(loss, _MIN_LOSS_FRACTION * typical_loss)
        min_curvature = squared_slope / numerics.above_zero(2 * height)
        missing = jnp.maximum(min_curvature - numerics.quadratic_form(curvature, direction), 0)
        curvature += missing * jnp.outer(direction, direction)

    mean_squares = state.sizes[0]
    nonzero_rates = state.sizes[1]
    nonzero_squares = numerics.above_zero(mean_squares / numerics.above_zero(nonzero_rates))
    if sample.bounded_slope:
        # A feature that happens to begin near 0 would get a huge weight, and be slow to lose it.
        nonzero_squares *= 1 + (_WARMUP_SAMPLES * rate) ** 4
    units = numerics.sqrt(score_variance / nonzero_squares)
    return state, _Evidence(features * units, curvature, direction, units, sample.l2)


def _project(
    domain: domains.Domain,
    form: covariance.Form,
    state: KalmanState,
    point: jax.Array,
    units: jax.Array,
) -> tuple[jax.Array, KalmanState]:
    """Moves towards the domain's nearest point in the inverse covariance's norm.

    Any other norm would settle on the wrong point of the boundary. These are a few steps of the
    dual problem, from the last sample's multiplier. Each ends in the domain.
    """
    variances = form.diagonal_bound(state.covariance, point.shape) * units**2

    def dual_step(carry: PyTree, _: None) -> tuple[PyTree, None]:
        multiplier, _previous = carry
        pushed_back = point - units * form.multiply(state.covariance, units * multiplier)
        outside = pushed_back + variances * multiplier
        inside = domain.project(outside, 1 / variances)
        return ((outside - inside) / variances, inside), None

    carry, _ = jax.lax.scan(dual_step, (state.multiplier, point), length=_PROJECTION_STEPS)
    multiplier, inside = carry
    return inside, state._replace(multiplier=multiplier)
