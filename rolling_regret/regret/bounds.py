"""Bounds on all of a segment's optima, on the device, and how a solve tightens them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, domains, hardware, losses
from rolling_regret.models import linear
from rolling_regret.regret import comparators, segments, windows
from rolling_regret.regret.solvers import batches, least_squares

# The linear loss's optimum is exact but for float64 rounding, which this relative margin covers.
_LINEAR_MARGIN = 2e-10
_LEAST_VISIBLE = 1e-3


class Bounds(NamedTuple):
    """A value per window, in float64: on the device, or from `on_host`.

    Attributes:
        lower: The optimum is at least this.
        upper: The optimum is at most this.
        rounding: A gap this small counts as none.
        guess: An estimate of the optimum, from the most similar solve. It proves nothing.
        distance: By how many samples that solve differed from the window.
    """

    lower: Any
    upper: Any
    rounding: Any
    guess: Any
    distance: Any


def initial(comparator: comparators.ComparatorClass, chunk: chunks.Chunk, window: int) -> Bounds:
    """`without_solves` of a segment on the host, with padding after its own windows."""
    features, labels = chunk
    capacity = segments.capacity(len(labels), window)
    rows = None
    if comparator.closed_form is losses.ClosedForm.LEAST_SQUARES:
        rows = chunks.dense(features)
    elif comparator.closed_form:
        rows = chunks.padded(chunks.dense(chunks.without_empty_columns(features)), capacity)
    with jax.enable_x64(True):
        return without_solves(comparator, rows, chunks.padded(labels, capacity), window)


def without_solves(
    comparator: comparators.ComparatorClass, features: chunks.Rows, labels: chunks.Rows, window: int
) -> Bounds:
    """The closed form if there is one, and else the bounds of zero loss and of zero weights."""
    model, domain, _ = comparator
    if comparator.closed_form is losses.ClosedForm.LINEAR:
        return _linear(domain, model.l2, features, labels, window)
    exact = None
    if comparator.closed_form:
        count = len(labels) - window + 1
        exact = least_squares.optima(features, labels[: len(features)], window, model.l2, count)
    return _trivial(model, labels, exact, window)


@hardware.certifying_jit("window")
def folded(bounds: Bounds, jobs: batches.Job, answers: batches.Answer, window: int) -> Bounds:
    """The bounds with what a batch of solves proves about every window."""

    def fold(bounds: Bounds, solved: tuple[batches.Job, batches.Answer]) -> tuple[Bounds, None]:
        job, answer = solved
        starts = jnp.arange(len(bounds.lower))
        holds_job = (starts <= job.first) & (starts + window >= job.first + job.length)
        lower = jnp.maximum(bounds.lower, jnp.where(holds_job, answer.lower, -jnp.inf))

        series = jnp.column_stack([answer.losses, _if_refitted(job, answer)])
        nearby, unknown = windows.window_sums(series, window), jnp.full((len(starts), 2), jnp.inf)
        upper, guess = jax.lax.dynamic_update_slice_in_dim(unknown, nearby, answer.offset, 0).T
        distance = abs(starts - job.first) + abs(starts + window - job.first - job.length)
        closer = (distance <= bounds.distance) & jnp.isfinite(guess)
        tightened = Bounds(
            lower,
            jnp.minimum(bounds.upper, upper),
            bounds.rounding,
            jnp.where(closer, guess, bounds.guess),
            jnp.where(closer, distance, bounds.distance),
        )
        is_padding = jnp.isinf(job.gap)
        return jax.tree.map(lambda *x: jnp.where(is_padding, *x), bounds, tightened), None

    return jax.lax.scan(fold, bounds, (jobs, answers))[0]


def on_host(bounds: Bounds, count: int) -> Bounds:
    """The first `count` windows' values, to read."""
    return jax.tree.map(lambda values: np.asarray(values)[:count], bounds)


def _if_refitted(job: batches.Job, answer: batches.Answer) -> jax.Array:
    """Refitted weights would do about as well on the other samples as on the fitted ones."""
    places = answer.offset + jnp.arange(len(answer.losses)) - job.first
    fitted = (places >= 0) & (places < job.length)
    gain = jnp.fmin(answer.losses.mean(where=fitted) / answer.losses.mean(), 1)
    return jnp.where(fitted, 1, gain) * answer.losses


def _unsolved(lower: jax.Array, upper: jax.Array, rounding: jax.Array) -> Bounds:
    return Bounds(lower, upper, rounding, upper, jnp.full_like(upper, jnp.inf))


@hardware.certifying_jit("window")
def _trivial(
    model: linear.Linear, labels: jax.Array, exact: tuple[jax.Array, jax.Array] | None, window: int
) -> Bounds:
    at_zero = windows.window_sums(model.losses_at_zero(labels), window)
    lower, upper = jnp.zeros_like(at_zero), at_zero * (1 + 1e-12)
    if exact is not None:
        lower, upper = jnp.fmax(lower, exact[0]), jnp.fmin(upper, exact[1])
    return _unsolved(lower, upper, model.score_loss.negligible * at_zero)


@hardware.certifying_jit("window")
def _linear(
    domain: domains.Domain | None,
    l2: jax.Array,
    features: jax.Array,
    labels: jax.Array,
    window: int,
) -> Bounds:
    terms, l2 = features.astype(jnp.float64) * labels[:, None], window * l2
    slopes, sizes = (windows.window_sums(x, window) for x in (terms, jnp.abs(terms)))
    weights = jax.vmap(lambda slope: domains.best_response(domain, slope, l2))(slopes)
    values = jnp.sum(weights * (slopes + l2 / 2 * weights), axis=1)
    margin = _LINEAR_MARGIN * jnp.abs(values)
    # Terms may cancel, so a slope's error is relative to their sizes, and not to its own.
    slope_errors = jnp.finfo(jnp.float64).eps * (window + 2) * sizes
    reach = jnp.fmin((jnp.abs(slopes) + slope_errors) / l2, domain.radius if domain else jnp.inf)
    error = jnp.sum(jnp.where(sizes > 0, slope_errors * reach, 0), axis=1)
    # That counts as no gap only while it cannot hide even the smallest term.
    smallest = jnp.abs(terms).min(where=terms != 0, initial=jnp.inf)
    harmless = slope_errors.max(axis=1) < _LEAST_VISIBLE * smallest
    rounding = 3 * (margin + jnp.where(harmless, error, 0))
    return _unsolved(values - margin - error, values + margin + error, rounding)
