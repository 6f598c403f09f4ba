"""The weights that windows are compared with, and the optima that follow from window sums alone."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import domains
from rolling_regret._core import chunks, errors, hardware, pytrees
from rolling_regret.losses.base import ClosedForm
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.regret import bounds, windows
from rolling_regret.regret.solvers import design, least_squares

_WIDEST_RADIUS = 1e60  # The solvers take powers of it.
# The linear loss's optimum is exact but for float64 rounding, which this relative margin covers.
_LINEAR_MARGIN = 2e-10
_LEAST_VISIBLE = 1e-3


class ComparatorClass(NamedTuple):
    """A linear model, and the set that its weights range over. None is all weights.

    `stated` is that set in the user's terms, whose weights are these over `gain`.
    """

    model: linear.Linear
    domain: domains.Domain | None
    stated: domains.Domain | None
    gain: float = 1.0

    @property
    def closed_form(self) -> ClosedForm | None:
        """How all the optima follow from window sums, if they do."""
        form = self.model.score_loss.closed_form
        solvable = self.domain is None and self.model.num_features <= least_squares.WIDEST
        return None if form is ClosedForm.LEAST_SQUARES and not solvable else form


def choose(model: object, domain: domains.Domain | None, radius: float) -> ComparatorClass:
    """The domain; or all weights if the optimum is then finite and certifiable; or a ball."""
    domains.check_domain(domain)
    errors.check_number("radius", radius, positive=True)
    convex = model.comparator() if isinstance(model, models.Model) else None
    if convex is None:
        raise errors.InputError(
            "A window's optimum can be certified only for a Linear model or a probabilistic "
            "Network. For any other, use comparator_regret with weights of your choice."
        )
    free = ComparatorClass(convex.linear, None, None, convex.gain)
    exact = free.closed_form is ClosedForm.LEAST_SQUARES
    if domain is None and (convex.linear.penalised or exact):
        return free
    domain = domain or domains.Ball(radius)
    if not pytrees.is_traced(domain) and not 1 / _WIDEST_RADIUS < domain.radius < _WIDEST_RADIUS:
        raise errors.InputError(f"A comparator's radius must be within 1e±60, not {domain.radius}.")
    return ComparatorClass(convex.linear, domain.scaled(convex.gain), domain, convex.gain)


def closed_form_bounds(
    comparator: ComparatorClass,
    chunk: chunks.Chunk,
    window: int,
    longest: int,
    length: int,
) -> bounds.Bounds:
    """Every window's optimum, padded to `length`. The chunk may be traced. Needs x64."""
    (model, domain, *_), (features, labels, weights) = comparator, chunks.parts(chunk)
    xp: Any = jnp if pytrees.is_traced((comparator, chunk)) else np
    features, outputs = chunks.dense(features), labels.reshape(len(labels), -1)
    sample_weights = xp.ones(len(labels)) if weights is None else weights
    padded = functools.partial(design.padded, length=length)

    if comparator.closed_form is ClosedForm.LINEAR:
        return _linear(
            domain, model.l2, padded(features), padded(outputs * sample_weights[:, None]), window
        )
    if weights is not None:
        features, outputs = (x * xp.sqrt(weights)[:, None] for x in (features, outputs))
    each = [least_squares.optima(features, y, window, longest, model.l2) for y in outputs.T]
    trivial = bounds.at_zero(model, padded(labels), padded(sample_weights), window)
    return _within(trivial, padded(sum(each[1:], each[0])))


def closed_form_weights(comparator: ComparatorClass, chunk: chunks.Chunk) -> np.ndarray:
    """The best weights on all the samples of a chunk. Needs x64."""
    (model, domain, *_), (features, labels, weights) = comparator, chunks.parts(chunk)
    features, outputs = chunks.dense(features).astype(float), labels.reshape(len(labels), -1)
    sample_weights = np.ones((len(labels), 1)) if weights is None else weights[:, None]
    l2 = len(labels) * model.l2
    if comparator.closed_form is ClosedForm.LINEAR:
        return np.asarray(
            _best_response(domain, (sample_weights * outputs).T @ features, float(l2))
        )
    rows = np.vstack([np.sqrt(sample_weights) * features, np.sqrt(l2) * np.eye(features.shape[1])])
    targets = np.pad(np.sqrt(sample_weights) * outputs, ((0, features.shape[1]), (0, 0)))
    scale = np.abs(rows).max(axis=0, initial=np.finfo(float).tiny)
    return np.linalg.lstsq(rows / scale, targets, rcond=least_squares.RANK_TOLERANCE)[0].T / scale


_best_response = jax.jit(domains.best_response)


@jax.jit
def _within(trivial: bounds.Bounds, exact: jax.Array) -> bounds.Bounds:
    lower, upper = jnp.fmax(trivial.lower, exact[:, 0]), jnp.fmin(trivial.upper, exact[:, 1])
    return bounds.unsolved(lower, upper, trivial.rounding)


@hardware.certifying_jit()
def _linear(
    domain: domains.Domain | None, l2: Any, features: jax.Array, outputs: jax.Array, window: Any
) -> bounds.Bounds:
    terms, l2 = outputs[:, :, None] * features.astype(jnp.float64)[:, None], window * l2
    slopes, sizes = (windows.sliding_sums(x, window) for x in (terms, jnp.abs(terms)))
    weights = jax.vmap(lambda slope: domains.best_response(domain, slope, l2))(slopes)
    values = jnp.sum(weights * (slopes + l2 / 2 * weights), axis=(1, 2))
    margin = _LINEAR_MARGIN * jnp.abs(values)
    # Terms may cancel, so a slope's error is relative to their sizes, and not to its own.
    slope_errors = jnp.finfo(jnp.float64).eps * (window + terms[0].size + 8) * sizes
    reach = (jnp.abs(slopes) + slope_errors) / l2 if domains.holds_zero(domain) else jnp.inf
    reach = jnp.fmin(reach, domain.radius if domain else jnp.inf)
    error = jnp.sum(jnp.where(sizes > 0, slope_errors * reach, 0), axis=(1, 2))
    # That counts as no gap only while it cannot hide even the smallest term.
    smallest = jnp.abs(terms).min(where=terms != 0, initial=jnp.inf)
    harmless = slope_errors.max(axis=(1, 2)) < _LEAST_VISIBLE * smallest
    rounding = 3 * (margin + jnp.where(harmless, error, 0))
    return bounds.unsolved(values - margin - error, values + margin + error, rounding)
