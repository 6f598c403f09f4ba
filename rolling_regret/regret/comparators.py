"""The weights that windows are compared with, and the optima that follow from window sums alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, hardware, pytrees
from rolling_regret.data.batch import Batch
from rolling_regret.losses.base import ClosedForm
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.regret import bounds, windows
from rolling_regret.regret.solvers import arrays, least_squares

_MAX_RADIUS = 1e60  # The solvers take powers of it.
# The linear loss's optimum is exact but for float64 rounding, which this relative margin covers.
_LINEAR_MARGIN = 2e-10
_MIN_VISIBLE = 1e-3  # An error below this share of the smallest term cannot hide it.


class ComparatorClass(NamedTuple):
    """The fixed weights that compete with the learner in each window.

    Attributes:
        model: The linear model that has them.
        domain: The set that they range over. None is all weights.
        stated: That set in the user's terms.
        gain: The user's weights are these over `gain`.
    """

    model: linear.Linear
    domain: domains.Domain | None
    stated: domains.Domain | None
    gain: float = 1.0

    @property
    def closed_form(self) -> ClosedForm | None:
        """How all the optima follow from window sums, if they do."""
        form = self.model.score_loss.closed_form
        solvable = self.domain is None and self.model.num_features <= least_squares.MAX_FEATURES
        if form is ClosedForm.LEAST_SQUARES and not solvable:
            return None
        return form


def choose(model: object, domain: domains.Domain | None, radius: float) -> ComparatorClass:
    """Chooses the weights that a model's windows are compared with.

    They range over the domain, if there is one. Otherwise they are all weights, if the optimum is
    then finite and certifiable, or else the ball of `radius`.
    """
    domains.check_domain(domain)
    errors.check_number("radius", radius, positive=True)
    convex = None
    if isinstance(model, models.Model):
        convex = model.comparator()
    if convex is None:
        raise errors.InputError(
            "A window's optimum can be certified only for a Linear model or a probabilistic "
            "Network. For any other, use comparator_regret with weights of your choice."
        )
    all_weights = ComparatorClass(convex.linear, domain=None, stated=None, gain=convex.gain)
    is_exact = all_weights.closed_form is ClosedForm.LEAST_SQUARES
    if domain is None and (convex.linear.penalised or is_exact):
        return all_weights
    domain = domain or domains.Ball(radius)
    if not pytrees.is_traced(domain) and not 1 / _MAX_RADIUS < domain.radius < _MAX_RADIUS:
        raise errors.InputError(f"A comparator's radius must be within 1e±60, not {domain.radius}.")
    return all_weights._replace(domain=domain.scaled(convex.gain), stated=domain)


def closed_form_bounds(
    comparator: ComparatorClass, batch: Batch, window: int, longest: int, capacity: int
) -> bounds.Bounds:
    """Computes every window's optimum, padded to `capacity`. The rows may be traced. Needs x64."""
    model = comparator.model
    xp = arrays.array_module((comparator, batch))
    features = chunks.dense(batch.features)
    outputs = batch.labels.reshape(batch.size, -1)
    sample_weights = xp.ones(batch.size) if batch.weights is None else batch.weights

    def pad(values: arrays.Array) -> arrays.Array:
        return arrays.pad(values, capacity)

    if comparator.closed_form is ClosedForm.LINEAR:
        outputs = outputs * sample_weights[:, None]
        return _linear_bounds(comparator.domain, model.l2, pad(features), pad(outputs), window)
    if batch.weights is not None:
        roots = xp.sqrt(batch.weights)[:, None]
        features = features * roots
        outputs = outputs * roots
    first, *rest = (least_squares.optima(features, y, window, longest, model.l2) for y in outputs.T)
    trivial = bounds.at_zero(model, pad(batch.labels), pad(sample_weights), window)
    return _intersect(trivial, pad(sum(rest, first)))


def closed_form_weights(comparator: ComparatorClass, batch: Batch) -> np.ndarray:
    """Computes the best weights on all the rows. Needs x64."""
    features = chunks.dense(batch.features).astype(float)
    outputs = batch.labels.reshape(batch.size, -1)
    sample_weights = batch.weights_or_ones[:, None]
    l2 = batch.size * comparator.model.l2
    if comparator.closed_form is ClosedForm.LINEAR:
        slope = (sample_weights * outputs).T @ features
        return np.asarray(_best_response(comparator.domain, slope, float(l2)))
    width = features.shape[1]
    rows = np.vstack([np.sqrt(sample_weights) * features, np.sqrt(l2) * np.eye(width)])
    targets = np.pad(np.sqrt(sample_weights) * outputs, ((0, width), (0, 0)))
    scale = np.abs(rows).max(axis=0, initial=np.finfo(float).tiny)
    solution, *_ = np.linalg.lstsq(rows / scale, targets, rcond=least_squares.RANK_TOLERANCE)
    return solution.T / scale


_best_response = jax.jit(domains.best_response)


@jax.jit
def _intersect(trivial: bounds.Bounds, exact: jax.Array) -> bounds.Bounds:
    """Takes the tighter of each bound. `exact` has a column of lower and one of upper bounds."""
    lower = jnp.fmax(trivial.lower, exact[:, 0])
    upper = jnp.fmin(trivial.upper, exact[:, 1])
    return bounds.init(lower, upper, trivial.rounding)


@hardware.certifying_jit()
def _linear_bounds(
    domain: domains.Domain | None,
    l2: jax.Array,
    features: jax.Array,
    outputs: jax.Array,
    window: arrays.Index,
) -> bounds.Bounds:
    """Bounds the linear loss's optima, which are the best responses to each window's slope."""
    terms = outputs[:, :, None] * features.astype(jnp.float64)[:, None]
    l2 = window * l2
    slopes = windows.sliding_sums(terms, window)
    sizes = windows.sliding_sums(jnp.abs(terms), window)
    weights = jax.vmap(lambda slope: domains.best_response(domain, slope, l2))(slopes)
    values = jnp.sum(weights * (slopes + l2 / 2 * weights), axis=(1, 2))
    margin = _LINEAR_MARGIN * jnp.abs(values)

    # Terms may cancel, so a slope's error is relative to their sizes, and not to its own.
    slope_errors = jnp.finfo(jnp.float64).eps * (window + terms[0].size + 8) * sizes
    reach: arrays.Scalar = jnp.inf
    if domains.holds_zero(domain):
        reach = (jnp.abs(slopes) + slope_errors) / l2
    reach = jnp.fmin(reach, domain.radius if domain else jnp.inf)
    error = jnp.sum(jnp.where(sizes > 0, slope_errors * reach, 0), axis=(1, 2))

    # That counts as no gap only while it cannot hide even the smallest term.
    smallest = jnp.abs(terms).min(where=terms != 0, initial=jnp.inf)
    harmless = slope_errors.max(axis=(1, 2)) < _MIN_VISIBLE * smallest
    rounding = 3 * (margin + jnp.where(harmless, error, 0))
    return bounds.init(values - margin - error, values + margin + error, rounding)
