"""A second-order learner with forgetting: a Kalman filter on weights that drift."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import flatten_util

from rolling_regret import domains
from rolling_regret._core import errors, numerics
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base, covariance

_MEMORY = 10_000  # In samples, of the averages that set the units.
_SAMPLES_TO_TELL_SIZES = 8
_MOST_VARIANCE = 1e3
# Rounding acts as a drift in proportion to the largest variance. A variance that gains no more than
# this many samples' drift keeps that below the drift that was asked for.
_MOST_DRIFTS = 5e5
_PROJECTION_STEPS = 4
_LEAST_LOSS_SHARE = 0.1  # Of the usual loss at zero: no sample at a kink may seem certain.


class KalmanState(NamedTuple):
    """State of `kalman`.

    Attributes:
        count: Updates so far.
        covariance: Of the weights, in the features' units.
        sizes: Slow averages of each feature's square, and of how often it is not zero.
        at_zero: Slow averages of the loss at zero scores, and of its slope's square.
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
        return "full" if len(self.covariance) > self.sizes.shape[1] else "shared by the rows"


class _Evidence(NamedTuple):
    """What a sample says, in units where features are about 1; and those units."""

    features: jax.Array
    curvature: jax.Array
    direction: jax.Array
    units: jax.Array
    l2: Any


def kalman(
    drift: optax.ScalarOrSchedule, domain: domains.Domain | None = None, *, prior: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """A second-order learner with forgetting: a Kalman filter on weights that wander.

    ::

        P <- P + drift * I
        P <- inverse(inverse(P) + H)       with H the sample's Gauss-Newton matrix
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

    >>> data = np.array([[1.0, 1.0], [1.0, 1.1]] * 100), np.array([3.0, 3.2] * 100)
    >>> result = rr.run(rr.kalman(1.0), rr.Linear("squared", num_features=2), data)
    >>> np.round(result.params, 1).tolist(), result.state.opt_state.form
    ([[1.0, 2.0]], 'shared by the rows')
    """
    errors.check_number("drift", drift)
    errors.check_number("prior", prior, positive=True)
    domains.check_domain(domain)

    def most_variance(noise: jax.Array) -> jax.Array:
        return jnp.minimum(2 * prior + _MOST_DRIFTS * noise, _MOST_VARIANCE).astype(noise.dtype)

    def init(params: PyTree) -> KalmanState:
        table = base.zero_moments(_table(params)[0])
        first = (prior * covariance.form_for(table.shape).identity(table.shape)).astype(table.dtype)
        sizes, at_zero = (jnp.zeros(shape, table.dtype) for shape in ((2, table.shape[1]), 2))
        return KalmanState(base.new_counter(), first, sizes, at_zero, table if domain else None)

    def update(
        updates: PyTree,
        state: KalmanState,
        params: PyTree | None = None,
        *,
        linear: base.LinearSample | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, KalmanState]:
        del extra_args
        base.check_gradient(updates, params)
        gradient, restored = _table(updates)
        gradient = gradient.astype(state.sizes.dtype)
        # A sparse scan shows a wide model only one sample's features.
        diagonal = state.covariance.ndim == 1
        form = covariance.Diagonal() if diagonal else covariance.form_for(gradient.shape)
        noise = jnp.asarray(base.step_size(drift, state.count), gradient.dtype)
        state = state._replace(count=jnp.asarray(optax.safe_increment(state.count)))
        if linear is None or params is None or jnp.shape(params) != gradient.shape:
            evidence = _from_gradient(gradient)
        else:
            state, evidence = _from_sample(state, linear, params)
        units = evidence.units[None]

        most = most_variance(noise)
        # A penalty's own curvature is left out, so the variances must be small enough for it.
        most = 1 / jnp.maximum(evidence.l2 * gradient.size * evidence.units**2, 1 / most)
        before = form.drifted(state.covariance, noise, most)
        after, factor = form.observed(before, *evidence[:3])
        step = -factor * units * form.times(after, units * gradient)
        state = state._replace(covariance=after)
        if domain is not None:
            weights = _table(base.require_params(params, "A domain"))[0].astype(step.dtype)
            point, state = _projected(domain, form, state, weights + step, units)
            step = point - weights
        return restored(step), state

    def skip(params: PyTree, state: KalmanState, idle: jax.Array) -> tuple[PyTree, KalmanState]:
        noise = jnp.asarray(drift, idle.dtype)
        grown = state.covariance + idle[0] * noise
        variances = jnp.where(idle[0] > 0, jnp.minimum(grown, most_variance(noise)), grown)
        sizes = state.sizes * _remembered(state.count, idle)
        return params, state._replace(covariance=variances, sizes=sizes)

    recipe = base.Recipe(_with_prior, (drift, domain, prior))
    return base.rule(init, update, recipe, skip=None if domain else skip, separable=False)


def _remembered(count: jax.Array, idle: jax.Array) -> jax.Array:
    """The share of a slow average that is left, at `count`, after `idle` zeros."""
    then = jnp.clip(count - idle.astype(count.dtype), 0, _MEMORY)
    while_a_mean = then.astype(idle.dtype) / jnp.clip(count, 1, _MEMORY).astype(idle.dtype)
    since = jnp.minimum(idle, jnp.maximum(count - _MEMORY, 0).astype(idle.dtype))
    return while_a_mean * jnp.exp(since * math.log1p(-1 / _MEMORY))


def _with_prior(drift: Any, domain: Any, prior: Any) -> optax.GradientTransformation:
    return kalman(drift, domain, prior=prior)


def table_shape(params: PyTree) -> tuple[int, int]:
    """A linear model's weights are a table as they are, and any others are a single row."""
    if getattr(params, "ndim", None) == 2:
        return params.shape
    return 1, sum(map(jnp.size, jax.tree.leaves(params)))


def _table(tree: PyTree) -> tuple[jax.Array, Any]:
    """The tree in its `table_shape`, and the way back."""
    flat, unravel = flatten_util.ravel_pytree(tree)
    return flat.reshape(table_shape(tree)), lambda table: unravel(table.ravel().astype(flat.dtype))


def _from_gradient(gradient: jax.Array) -> _Evidence:
    """The gradient's outer product, or that of its best approximation of rank one."""
    sizes = jnp.sum(gradient * gradient, axis=1)
    slope = gradient @ gradient[sizes.argmax()]
    direction = slope / numerics.above_zero(numerics.scaled_norm(slope))
    units = jnp.ones_like(gradient[0])
    return _Evidence(direction @ gradient, jnp.outer(direction, direction), direction, units, 0.0)


def _from_sample(
    state: KalmanState, sample: base.LinearSample, weights: jax.Array
) -> tuple[KalmanState, _Evidence]:
    features = sample.features.astype(state.sizes.dtype)
    scores = numerics.product(weights.astype(features.dtype), features)
    (loss, slope), curvature = sample.loss_and_slope(scores), sample.curvature(scores)
    steepness = jnp.sum(slope * slope)
    rate = 1 / jnp.minimum(state.count, _MEMORY).astype(loss.dtype)
    direction = slope / numerics.above_zero(numerics.sqrt(steepness))
    sizes = state.sizes + rate * (jnp.stack([features * features, features != 0]) - state.sizes)
    state, unit = state._replace(sizes=sizes), jnp.ones((), sizes.dtype)
    if sample.nonnegative:
        first_loss, first_slope = sample.loss_and_slope(jnp.zeros_like(scores))
        seen = jnp.stack([first_loss, jnp.sum(first_slope * first_slope)])
        state = state._replace(at_zero=state.at_zero + rate * (seen - state.at_zero))
        unit = numerics.above_zero(2 * state.at_zero[0] / numerics.above_zero(state.at_zero[1]))
        # A parabola that is any flatter would promise a loss below zero.
        least = steepness / numerics.above_zero(
            2 * jnp.maximum(loss, _LEAST_LOSS_SHARE * state.at_zero[0])
        )
        missing = jnp.maximum(least - direction @ curvature @ direction, 0)
        curvature += missing * jnp.outer(direction, direction)
    squares = numerics.above_zero(sizes[0] / numerics.above_zero(sizes[1]))
    if sample.bounded_slope:
        # A feature that happens to begin near 0 would get a huge weight, and be slow to lose it.
        squares *= 1 + (_SAMPLES_TO_TELL_SIZES * rate) ** 4
    units = numerics.sqrt(unit / squares)
    return state, _Evidence(features * units, curvature, direction, units, sample.l2)


def _projected(
    domain: domains.Domain,
    form: covariance.Form,
    state: KalmanState,
    point: jax.Array,
    units: jax.Array,
) -> tuple[jax.Array, KalmanState]:
    """Towards the domain's nearest point in the inverse covariance's norm.

    Any other norm would settle on the wrong point of the boundary. These are a few steps of the
    dual problem, from the last sample's multiplier. Each ends in the domain.
    """
    spread = form.spread(state.covariance, point.shape) * units**2

    def step(carry: Any, _: None) -> tuple[tuple[jax.Array, jax.Array], None]:
        multiplier = carry[0]
        outside = (
            point - units * form.times(state.covariance, units * multiplier) + spread * multiplier
        )
        inside = domain.project(outside, 1 / spread)
        return ((outside - inside) / spread, inside), None

    (multiplier, inside), _ = jax.lax.scan(
        step, (state.multiplier, point), length=_PROJECTION_STEPS
    )
    return inside, state._replace(multiplier=multiplier)


def note(shape: tuple[int, int]) -> str | None:
    """For weights of this shape, what the covariance leaves out, if it may leave out anything."""
    form = covariance.form_for(shape)
    if form == covariance.Diagonal():
        return f"With {shape[1]:,} features, the Kalman filters keep only a variance for each."
    if form == covariance.Shared() and shape[0] > 2:
        return f"With {shape[0]:,} x {shape[1]:,} weights, a Kalman filter's rows share variances."
    return None
