"""Bounds on all of a segment's optima, on the device, and how solves tighten them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.regret import windows
from rolling_regret.regret.solvers import batches, certificates, neighbours, problem
from rolling_regret.regret.solvers.arrays import Array, Flag, Index, array_module

EARLIER = -1  # The `source` of an upper bound that the weights of an earlier call attain.
_MIN_SETTLED = 4  # An anchor that settles fewer windows was not worth its neighbours' cost.
_MAX_POOR_ANCHORS = 2


class Bounds(NamedTuple):
    """A value per window, in float64 and with padding: on the device, or from `to_host`.

    Attributes:
        lower: The optimum is at least this.
        upper: The optimum is at most this.
        rounding: A gap this small counts as none.
        guess: An estimate of the optimum, from the most similar solve. It proves nothing.
        distance: By how many samples that solve differed from the window.
        source: Which of the latest call's weights attain `upper`, or `EARLIER`.
    """

    lower: Array
    upper: Array
    rounding: Array
    guess: Array
    distance: Array
    source: Array

    def narrow(self, lower: Array, upper: Array) -> "Bounds":
        """Takes bounds that are no wider, from a call that has weights for each window."""
        better = upper < self.upper
        return Bounds(
            lower=lower,
            upper=upper,
            rounding=self.rounding,
            guess=jnp.where(better, upper, self.guess),
            distance=jnp.where(better, 0, self.distance),
            source=jnp.where(better, jnp.arange(len(upper)), EARLIER),
        )

    def forget_sources(self) -> "Bounds":
        """Marks all upper bounds as those of earlier calls."""
        return self._replace(source=jnp.full_like(self.source, EARLIER))


class Tolerance(NamedTuple):
    """How tight is tight: `rtol * max(|loss - optimum|, floor)`, for each row of the two arrays.

    They are `(runs, windows)`, and not finite for windows that do not matter.
    """

    losses: Array
    floors: Array
    rtol: float

    def pad(self, length: int) -> "Tolerance":
        """Appends windows that do not matter, up to `length`."""
        xp = array_module(self)
        extra = ((0, 0), (0, length - self.losses.shape[1]))
        losses = xp.pad(self.losses, extra, constant_values=np.inf)
        floors = xp.pad(self.floors, extra, constant_values=np.inf)
        return Tolerance(losses, floors, self.rtol)

    def take(self, indices: slice | jax.Array) -> "Tolerance":
        """Selects some of the windows."""
        return Tolerance(self.losses[:, indices], self.floors[:, indices], self.rtol)

    def cut(self, first: jax.Array, size: int) -> "Tolerance":
        """Selects `size` windows from a traced index."""
        losses = jax.lax.dynamic_slice_in_dim(self.losses, first, size, axis=1)
        floors = jax.lax.dynamic_slice_in_dim(self.floors, first, size, axis=1)
        return Tolerance(losses, floors, self.rtol)

    def min_gap(self) -> jax.Array:
        """Returns the gap that is allowed in each window, whatever its optimum."""
        return self.rtol * jnp.where(jnp.isfinite(self.losses), self.floors, jnp.inf).min(axis=0)

    def max_gap(self, bounds: Bounds) -> Array:
        """Returns the widest gap in each window that counts as converged."""
        xp = array_module(bounds.upper)
        gaps = self.rtol * xp.maximum(abs(self.losses - bounds.upper[None]), self.floors)
        strictest = xp.where(xp.isfinite(self.losses), gaps, np.inf).min(axis=0)
        return xp.maximum(strictest, bounds.rounding)

    def is_loose(self, bounds: Bounds) -> Array:
        """Says of each window whether its bounds are too far apart."""
        return bounds.upper - bounds.lower > self.max_gap(bounds)


class Tightening(NamedTuple):
    """The result of a call to the device.

    Attributes:
        bounds: The new bounds.
        weights: The weights that their `source` refers to.
        solves: How many problems were solved.
        non_convex: Whether the loss turned out not to be convex.
    """

    bounds: Bounds
    weights: Array
    solves: Index
    non_convex: Flag


def init(lower: jax.Array, upper: jax.Array, rounding: Array) -> Bounds:
    """Makes bounds that no solve has had a part in."""
    return Bounds(
        lower=lower,
        upper=upper,
        rounding=jnp.where(jnp.isfinite(rounding), rounding, 0),
        # A weak type would have `merge_bounds` compiled twice.
        source=jnp.full(len(upper), EARLIER, int),
        guess=upper,
        distance=jnp.full_like(upper, jnp.inf),
    )


def to_host(bounds: Bounds, count: int) -> Bounds:
    """Fetches the first `count` windows' values, to read."""
    return Bounds._make(np.asarray(values)[:count] for values in bounds)


@hardware.certifying_jit()
def at_zero(
    model: linear.Linear, labels: jax.Array, sample_weights: jax.Array, window: Index
) -> Bounds:
    """Computes the bounds of zero loss and of zero weights, which need no features."""
    losses = models.weigh_by(sample_weights, model.losses_at_zero(labels))
    totals = windows.sliding_sums(losses, window)
    upper = totals * (1 + 1e-12 + 2**-52 * window)
    return init(jnp.zeros_like(totals), upper, model.score_loss.negligible * totals)


@hardware.certifying_jit()
def at_weights(segment: problem.SegmentData, weights: jax.Array) -> Bounds:
    """Computes the bounds that one set of weights gives, in a pass over the samples."""
    loss = segment.model.score_loss
    losses = bound_sample_losses(segment, weights)
    with_sizes = jnp.column_stack([losses, jnp.abs(losses)])
    upper, size = windows.sliding_sums(with_sizes, segment.window).T
    lower = jnp.full_like(upper, 0 if loss.nonnegative else -jnp.inf)
    return init(lower, upper, loss.negligible * size)


@hardware.certifying_jit()
def bound_sample_losses(segment: problem.SegmentData, weights: jax.Array) -> jax.Array:
    """Bounds each sample's loss at these weights from above, with its share of the penalty."""
    whole, row_sizes = segment.cut(0, segment.capacity)
    weights = certificates.feasible_weights(whole, weights)
    losses = certificates.sample_losses(whole, weights, row_sizes)
    return losses + certificates.penalty(segment.model.l2, weights, len(losses))


@hardware.certifying_jit()
def merge_bounds(
    bounds: Bounds, jobs: batches.Job, answers: batches.Answer, window: Index
) -> Bounds:
    """Adds to the bounds what a batch of solves proves about every window."""

    def merge(
        old: Bounds, solve: tuple[batches.Job, batches.Answer, jax.Array]
    ) -> tuple[Bounds, None]:
        """Adds one solve's bounds and guesses."""
        job, answer, index = solve
        starts = jnp.arange(len(old.lower))
        holds_job = (starts <= job.first) & (starts + window >= job.first + job.length)
        lower = jnp.maximum(old.lower, jnp.where(holds_job, answer.lower, -jnp.inf))

        series = jnp.column_stack([answer.losses, _estimate_refit_losses(job, answer)])
        is_whole_window = (jnp.arange(len(series)) + window <= len(series))[:, None]
        nearby = jnp.where(is_whole_window, windows.sliding_sums(series, window), jnp.inf)
        unknown = jnp.full((len(starts), 2), jnp.inf)
        upper, guess = jax.lax.dynamic_update_slice_in_dim(unknown, nearby, answer.offset, 0).T
        distance = abs(starts - job.first) + abs(starts + window - job.first - job.length)
        closer = (distance <= old.distance) & jnp.isfinite(guess)
        new = Bounds(
            lower=lower,
            upper=jnp.fmin(old.upper, upper),
            rounding=old.rounding,
            guess=jnp.where(closer, guess, old.guess),
            distance=jnp.where(closer, distance, old.distance),
            source=jnp.where(upper < old.upper, index, old.source),
        )
        is_padding = jnp.isinf(job.gap)
        return jax.tree.map(lambda x, y: jnp.where(is_padding, x, y), old, new), None

    bounds = bounds.forget_sources()
    bounds, _ = jax.lax.scan(merge, bounds, (jobs, answers, jnp.arange(len(answers.lower))))
    return bounds


def _estimate_refit_losses(job: batches.Job, answer: batches.Answer) -> jax.Array:
    """Guesses each sample's loss under weights that were fitted to it too.

    Those would do about as well on the other samples as the answer does on the fitted ones.
    """
    losses = answer.losses
    indices = answer.offset + jnp.arange(len(losses)) - job.first
    fitted = (indices >= 0) & (indices < job.length)
    gain = jnp.fmin(losses.mean(where=fitted) / losses.mean(), 1)
    likely = jnp.where(fitted, 1, gain) * losses * answer.estimate / losses.sum(where=fitted)
    return jnp.where(jnp.isfinite(likely), likely, answer.estimate / job.length)


class _GroupState(NamedTuple):
    """A group's bounds, which windows were anchors, and how many anchors in a row were poor."""

    intervals: neighbours.WindowBounds
    tried: jax.Array
    poor_anchors: jax.Array
    non_convex: jax.Array


@hardware.certifying_jit("thorough")
def solve_group(
    segment: problem.SegmentData,
    bounds: Bounds,
    tolerance: Tolerance,
    first: Index,
    budget: Index,
    thorough: bool,
) -> Tightening:
    """Brings the group of windows from `first` within their tolerance, an anchor at a time.

    Unless it is to be `thorough`, it leaves off when anchors settle hardly any of their neighbours.
    """
    size = tolerance.losses.shape[1]
    group = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), bounds)
    gaps = jnp.maximum(tolerance.min_gap(), group.rounding)

    def is_loose(
        intervals: neighbours.WindowBounds, indices: jax.Array | slice = slice(None)
    ) -> Array:
        """Says which of these windows of the group need more work."""
        of_windows = tolerance.take(indices)
        current = group._replace(
            lower=intervals.lower, upper=intervals.upper, rounding=group.rounding[indices]
        )
        return of_windows.is_loose(current)

    def should_continue(state: _GroupState) -> jax.Array:
        worthwhile = thorough | (state.poor_anchors < _MAX_POOR_ANCHORS)
        has_work = (is_loose(state.intervals) & ~state.tried).any()
        return has_work & (state.tried.sum() < budget) & worthwhile & ~state.non_convex

    def solve_anchor(state: _GroupState) -> _GroupState:
        """Solves a window in the middle of loose ones, and refines its neighbours."""
        waiting = is_loose(state.intervals) & ~state.tried
        anchor = _middle_of_first_run(waiting)
        intervals, non_convex = neighbours.refine(
            segment, first, anchor, gaps[anchor], state.intervals, is_loose
        )
        settled = waiting.sum() - (is_loose(intervals) & waiting).sum()
        poor_anchors = jnp.where(settled < _MIN_SETTLED, state.poor_anchors + 1, 0)
        return _GroupState(intervals, state.tried.at[anchor].set(True), poor_anchors, non_convex)

    known = neighbours.WindowBounds(group.lower, group.upper, jnp.zeros((size, *segment.shape)))
    state = _GroupState(known, jnp.zeros(size, bool), jnp.array(0), jnp.array(False))
    state = jax.lax.while_loop(should_continue, solve_anchor, state)
    group = group.narrow(state.intervals.lower, state.intervals.upper)
    bounds = jax.tree.map(
        lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0),
        bounds.forget_sources(),
        group,
    )
    return Tightening(bounds, state.intervals.weights, state.tried.sum(), state.non_convex)


def _middle_of_first_run(flags: Array) -> jax.Array:
    """Finds the middle of the first stretch of consecutive true flags."""
    indices = jnp.arange(len(flags))
    begin = flags.argmax()
    end = jnp.where((indices > begin) & ~flags, indices, len(flags)).min()
    return (begin + end - 1) // 2
