"""Bounds on all of a segment's optima, on the device, and how solves tighten them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.regret import windows
from rolling_regret.regret.solvers import batches, certificates, neighbours, problem

_LEAST_SETTLED = 4  # An anchor that settles fewer windows was not worth its neighbours' cost.
_MOST_POOR_ANCHORS = 2


class Bounds(NamedTuple):
    """A value per window, in float64 and with padding: on the device, or from `on_host`.

    Attributes:
        lower: The optimum is at least this.
        upper: The optimum is at most this.
        rounding: A gap this small counts as none.
        guess: An estimate of the optimum, from the most similar solve. It proves nothing.
        distance: By how many samples that solve differed from the window.
        source: Which of the latest call's weights attain `upper`, or -1 if earlier ones do.
    """

    lower: Any
    upper: Any
    rounding: Any
    guess: Any
    distance: Any
    source: Any

    def including(self, lower: jax.Array, upper: jax.Array) -> "Bounds":
        """With bounds that are no wider, from a call that has weights for each window."""
        better = upper < self.upper
        guess, distance = jnp.where(better, upper, self.guess), jnp.where(better, 0, self.distance)
        source = jnp.where(better, jnp.arange(len(upper)), -1)
        return Bounds(lower, upper, self.rounding, guess, distance, source)


class Tolerance(NamedTuple):
    """How tight is tight: `rtol * max(|loss - optimum|, floor)`, for each row of the two arrays.

    They are `(runs, windows)`, and not finite for windows that do not matter.
    """

    losses: Any
    floors: Any
    rtol: Any

    def padded(self, length: int, xp: Any = np) -> "Tolerance":
        """With further windows, which do not matter."""
        extra = ((0, 0), (0, length - self.losses.shape[1]))
        losses, floors = (xp.pad(x, extra, constant_values=np.inf) for x in self[:2])
        return Tolerance(losses, floors, self.rtol)

    def least(self) -> jax.Array:
        """The gap that is allowed in each window, whatever its optimum."""
        return self.rtol * jnp.where(jnp.isfinite(self.losses), self.floors, jnp.inf).min(axis=0)

    def allowed(self, bounds: Any, xp: Any = np) -> Any:
        """The widest gap in each window that counts as converged."""
        gaps = self.rtol * xp.maximum(abs(self.losses - bounds.upper[None]), self.floors)
        return xp.maximum(
            xp.where(xp.isfinite(self.losses), gaps, np.inf).min(axis=0), bounds.rounding
        )


def unsolved(lower: jax.Array, upper: jax.Array, rounding: jax.Array) -> Bounds:
    """Bounds that no solve has had a part in."""
    rounding = jnp.where(jnp.isfinite(rounding), rounding, 0)
    source = jnp.full(len(upper), -1, int)  # A weak type would have `merge_bounds` compiled twice.
    return Bounds(lower, upper, rounding, upper, jnp.full_like(upper, jnp.inf), source)


@hardware.certifying_jit()
def at_zero(
    model: linear.Linear, labels: jax.Array, sample_weights: jax.Array, window: Any
) -> Bounds:
    """The bounds of zero loss and of zero weights, which need no features."""
    totals = windows.sliding_sums(
        models.times(sample_weights, model.losses_at_zero(labels)), window
    )
    upper = totals * (1 + 1e-12 + 2**-52 * window)
    return unsolved(jnp.zeros_like(totals), upper, model.score_loss.negligible * totals)


@hardware.certifying_jit()
def at_weights(segment: problem.SegmentData, weights: jax.Array) -> Bounds:
    """The bounds that one set of weights gives, from a pass over the samples."""
    whole, sizes = segment.cut(0, len(segment.sample_weights))
    weights, loss = certificates.feasible_weights(whole, weights), whole.loss
    values = certificates.sample_losses(whole, weights, sizes)
    values += certificates.penalty(segment.model.l2, weights, len(values))
    upper, size = windows.sliding_sums(
        jnp.column_stack([values, jnp.abs(values)]), segment.window
    ).T
    lower = jnp.full_like(upper, 0 if loss.nonnegative else -jnp.inf)
    return unsolved(lower, upper, loss.negligible * size)


@hardware.certifying_jit()
def merge_bounds(bounds: Bounds, jobs: batches.Job, answers: batches.Answer, window: Any) -> Bounds:
    """The bounds with what a batch of solves proves about every window."""

    def fold(bounds: Bounds, solved: tuple[Any, ...]) -> tuple[Bounds, None]:
        job, answer, index = solved
        starts = jnp.arange(len(bounds.lower))
        holds_job = (starts <= job.first) & (starts + window >= job.first + job.length)
        lower = jnp.maximum(bounds.lower, jnp.where(holds_job, answer.lower, -jnp.inf))

        series = jnp.column_stack([answer.losses, _if_refitted(job, answer)])
        whole = (jnp.arange(len(series)) + window <= len(series))[:, None]
        nearby = jnp.where(whole, windows.sliding_sums(series, window), jnp.inf)
        unknown = jnp.full((len(starts), 2), jnp.inf)
        upper, guess = jax.lax.dynamic_update_slice_in_dim(unknown, nearby, answer.offset, 0).T
        distance = abs(starts - job.first) + abs(starts + window - job.first - job.length)
        closer = (distance <= bounds.distance) & jnp.isfinite(guess)
        tightened = Bounds(
            lower,
            jnp.fmin(bounds.upper, upper),
            bounds.rounding,
            jnp.where(closer, guess, bounds.guess),
            jnp.where(closer, distance, bounds.distance),
            jnp.where(upper < bounds.upper, index, bounds.source),
        )
        is_padding = jnp.isinf(job.gap)
        return jax.tree.map(lambda *x: jnp.where(is_padding, *x), bounds, tightened), None

    bounds = bounds._replace(source=jnp.full_like(bounds.source, -1))
    return jax.lax.scan(fold, bounds, (jobs, answers, jnp.arange(len(answers.lower))))[0]


class Tightened(NamedTuple):
    """New bounds, the weights that their `source` refers to, the solves, and any broken promise."""

    bounds: Bounds
    weights: jax.Array
    solves: jax.Array
    breach: jax.Array


@hardware.certifying_jit("thorough")
def solve_group(
    segment: problem.SegmentData,
    bounds: Bounds,
    tolerance: Tolerance,
    first: Any,
    budget: Any,
    thorough: bool,
) -> Tightened:
    """Brings the group of windows from `first` within their tolerance, an anchor at a time.

    Unless it is to be `thorough`, it leaves off when anchors settle hardly any of their neighbours.
    """
    size = tolerance.losses.shape[1]
    own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), bounds)
    gaps = jnp.maximum(tolerance.least(), own.rounding)

    def is_loose(found: neighbours.Found, places: Any = slice(None)) -> jax.Array:
        wanted = Tolerance(tolerance.losses[:, places], tolerance.floors[:, places], tolerance.rtol)
        now = own._replace(upper=found.upper, rounding=own.rounding[places])
        return found.upper - found.lower > wanted.allowed(now, jnp)

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        found, tried, poor, breach = carry
        worthwhile = thorough | (poor < _MOST_POOR_ANCHORS)
        return (is_loose(found) & ~tried).any() & (tried.sum() < budget) & worthwhile & ~breach

    def anchored(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        found, tried, poor, _ = carry
        waiting = is_loose(found) & ~tried
        anchor = _middle_of_first_run(waiting)
        after, breach = neighbours.refine(segment, first, anchor, gaps[anchor], found, is_loose)
        settled = waiting.sum() - (is_loose(after) & waiting).sum()
        poor = jnp.where(settled < _LEAST_SETTLED, poor + 1, 0)
        return after, tried.at[anchor].set(True), poor, breach

    known = neighbours.Found(own.lower, own.upper, jnp.zeros((size, *segment.shape)))
    carry = (known, jnp.zeros(size, bool), jnp.array(0), jnp.array(False))
    found, tried, _, breach = jax.lax.while_loop(unfinished, anchored, carry)
    own = own.including(found.lower, found.upper)
    bounds = bounds._replace(source=jnp.full_like(bounds.source, -1))
    bounds = jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, first, 0), bounds, own
    )
    return Tightened(bounds, found.weights, tried.sum(), breach)


def on_host(bounds: Bounds, count: int) -> Bounds:
    """The first `count` windows' values, to read."""
    return Bounds(*(np.asarray(values)[:count] for values in bounds))


def _middle_of_first_run(flags: jax.Array) -> jax.Array:
    """Of the first stretch of consecutive true flags."""
    places, begin = jnp.arange(len(flags)), flags.argmax()
    end = jnp.where((places > begin) & ~flags, places, len(flags)).min()
    return (begin + end - 1) // 2


def _if_refitted(job: batches.Job, answer: batches.Answer) -> jax.Array:
    """Refitted weights would do about as well on the other samples as on the fitted ones."""
    places = answer.offset + jnp.arange(len(answer.losses)) - job.first
    fitted = (places >= 0) & (places < job.length)
    gain = jnp.fmin(answer.losses.mean(where=fitted) / answer.losses.mean(), 1)
    likely = (
        jnp.where(fitted, 1, gain)
        * answer.losses
        * answer.estimate
        / answer.losses.sum(where=fitted)
    )
    return jnp.where(jnp.isfinite(likely), likely, answer.estimate / job.length)
