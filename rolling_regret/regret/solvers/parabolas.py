"""Bounds on the optima of a group of neighbouring windows, from sums alone.

Near an anchor, each sample's loss lies between two parabolas, and parabolas add up. Cumulative sums
give each window's loss and gradient at the anchor. The lower parabolas of the samples that all the
windows share, and the upper ones of the samples that any of them holds, give two Hessians for the
whole group. No window is visited on its own. docs/regret.md has the proof.

Each function is for one group. Under `vmap`, groups share the rows, and every sum is one product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import numerics
from rolling_regret.domains import quadratic
from rolling_regret.losses import base
from rolling_regret.regret.solvers import certificates, design
from rolling_regret.regret.solvers.arrays import Index, Scalar
from rolling_regret.regret.solvers.problem import Problem

_ROOM = 1.3  # The lower parabolas are flatter than the loss, so their steps are longer.


class SharedRows(NamedTuple):
    """The rows that some groups share.

    Attributes:
        whole: The problem on all of them, with a window's penalty.
        row_sizes: Bounds on their L1 norms.
        squares: The distinct entries of each `z z^T`.
        window: The samples in a window.
    """

    whole: Problem
    row_sizes: jax.Array
    squares: design.Squares
    window: Index


class WindowGroup(NamedTuple):
    """`width` consecutive windows, of which the first starts at the shared row `first`."""

    first: jax.Array
    width: jax.Array


class Expansion(NamedTuple):
    """The windows' problems near an anchor. Slots past the group's width repeat its last window.

    Attributes:
        anchor: Feasible weights, `(rows, features)`.
        scores: Those of the shared rows.
        losses: Each window's total, without the penalty.
        gradients: The same, `(windows, size)`.
        hessian: Their mean Hessian.
        loss_size: What the losses are rounded relative to.
        gradient_size: The same for the gradients.
    """

    anchor: jax.Array
    scores: jax.Array
    losses: jax.Array
    gradients: jax.Array
    hessian: jax.Array
    loss_size: jax.Array
    gradient_size: jax.Array


class StepNorm(NamedTuple):
    """A norm for steps. A step's row times `factor` has its length in that norm.

    So a feature row times the transpose of `inverse` has the length by which its score can move.
    """

    factor: jax.Array
    inverse: jax.Array

    def measure(self, steps: jax.Array) -> jax.Array:
        """Returns the length of each flat step's longest row."""
        rows = numerics.product(steps.reshape(len(steps), -1, len(self.factor)), self.factor)
        return jnp.sqrt(jnp.sum(rows * rows, axis=-1).max(axis=-1))


class Parabola(NamedTuple):
    """A Hessian below or above every window's, for steps of at most `radius` in the `metric`."""

    hessian: jax.Array
    metric: StepNorm
    radius: jax.Array

    @property
    def sizes(self) -> jax.Array:
        """What the Hessian's rounding is relative to.

        No entry of a sum of such matrices, nor of its terms' magnitudes, exceeds what these give.
        """
        return jnp.sqrt(jnp.diag(self.hessian))


class Envelope(NamedTuple):
    """The two parabolas that every window's loss lies between."""

    lower: Parabola
    upper: Parabola


def expand(shared: SharedRows, group: WindowGroup, anchor: jax.Array, max_width: int) -> Expansion:
    """Computes the sums at the anchor, for a group of at most `max_width` windows."""
    whole = shared.whole
    rows = design.as_dense(whole.rows)
    loss = whole.loss
    labels = whole.labels
    scores = rows.scores(anchor)
    holders = _count_holders(shared, group)
    values = loss.value(scores, labels)
    slopes = loss.gradient(scores, labels)
    sizes = measure_terms(whole, scores, shared.row_sizes)

    # The losses and the gradients are summed together: the loss comes first, and then the rest.
    terms = whole.weigh(jnp.concatenate([values[None], slopes]))
    common = _mask(holders == group.width, terms)
    totals = jnp.append(base.total(common[0]), rows.correlate(common[1:]))
    steps = jnp.arange(max_width)

    def accumulate(samples: jax.Array) -> jax.Array:
        """Sums ever more of these samples, beginning with none."""
        term = terms.T.at[samples].get(mode="clip")
        z = rows.matrix.at[samples].get(mode="clip")
        each = jnp.hstack([term[:, :1], (term[:, 1:, None] * z[:, None]).reshape(max_width, -1)])
        return jnp.cumsum(jnp.where((steps > 0)[:, None], each, 0), axis=0)

    # A window is the common samples, some before them and some after, so nothing is subtracted.
    last = group.width - 1
    member = jnp.minimum(steps, last)
    before = accumulate(group.first + last - steps)[last - member]
    after = accumulate(group.first + shared.window - 1 + steps)[member]
    totals = totals[None] + before + after

    curvature = whole.weigh(loss.curvature(scores, labels))
    curvature *= (holders / group.width).astype(scores.dtype)[None, None]
    hessian = shared.squares.hessian(_mask(holders > 0, curvature))
    loss_size, gradient_size = base.total(_mask(holders > 0, whole.weigh(sizes)))
    return Expansion(
        anchor=anchor,
        scores=scores,
        losses=totals[:, 0],
        gradients=totals[:, 1:],
        hessian=hessian,
        loss_size=loss_size,
        gradient_size=gradient_size,
    )


def measure_terms(problem: Problem, scores: jax.Array, row_sizes: jax.Array) -> jax.Array:
    """Gives what each sample's loss, and its gradient, are rounded relative to: `(2, samples)`."""
    loss = problem.loss
    labels = problem.labels
    value_sizes = jnp.abs(loss.value(scores, labels)) + loss.value_size(scores, labels)
    slope_sizes = base.row_sum(jnp.abs(loss.gradient(scores, labels)))
    slope_sizes += loss.slope_size(loss.dual_at(scores, labels), labels)
    return jnp.stack([value_sizes, slope_sizes * row_sizes])


def choose_metric(hessian: jax.Array, l2: jax.Array, shape: tuple[int, ...]) -> StepNorm:
    """Chooses the norm of a Hessian, summed over the rows of weights of this shape."""
    rows, width = shape
    summed = jnp.trace(hessian.reshape(rows, width, rows, width), axis1=0, axis2=2)
    summed += l2 * jnp.eye(width, dtype=hessian.dtype)
    # The ridge bounds the condition number, and with it the rounding of both norms.
    scales, factor = quadratic.balanced_factor(summed, math.sqrt(_eps(hessian)))
    return StepNorm(factor / scales[:, None], _invert(factor) * scales[None])


def widen_radius(metric: StepNorm, anchor: jax.Array, radius: jax.Array) -> jax.Array:
    """Adds room for the steps that only rounding makes."""
    (length,) = metric.measure(anchor.reshape(1, -1))
    return radius + math.sqrt(_eps(anchor)) * (1 + length)


def bound_curvatures(
    problem: Problem, anchor: jax.Array, scores: jax.Array, moves: jax.Array, row_sizes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gives each sample's least and greatest weighted curvature, if its scores move so far."""
    assert isinstance(problem.loss, base.Curved)
    width = anchor.shape[1]
    eps = _eps(anchor)
    distances = moves * (1 + 8 * width**2 * math.sqrt(eps))
    distances += eps * (width + 2) * jnp.abs(anchor).max() * row_sizes
    ranges = jax.vmap(problem.loss.curvature_range, -1, -1)(scores, problem.labels, distances)
    least, greatest = (problem.weigh(x if x.ndim == 3 else base.diagonal(x)) for x in ranges)
    return least, greatest


def enclose(
    shared: SharedRows, group: WindowGroup, expansion: Expansion, trials: jax.Array
) -> Envelope:
    """Sums the parabolas, for steps a little longer than those to the `trials`."""
    whole = shared.whole
    anchor = expansion.anchor
    metric = choose_metric(expansion.hessian, whole.l2, anchor.shape)
    leverages = shared.squares.quadratic_forms(numerics.product(metric.inverse.T, metric.inverse))
    radius = _ROOM * metric.measure(trials - anchor.ravel()[None]).max()
    radius = widen_radius(metric, anchor, radius)
    moves = radius * jnp.sqrt(leverages)
    least, greatest = bound_curvatures(whole, anchor, expansion.scores, moves, shared.row_sizes)
    holders = _count_holders(shared, group)
    lower = shared.squares.hessian(_mask(holders == group.width, least))
    upper = shared.squares.hessian(_mask(holders > 0, greatest))
    return Envelope(Parabola(lower, metric, radius), Parabola(upper, metric, radius))


def bound_below(
    problem: Problem, expansion: Expansion, parabola: Parabola, weights: jax.Array, count: Index
) -> jax.Array:
    """Bounds each window's optimum from below. One whose step leaves the radius gets no bound.

    Args:
        problem: What gives the penalty and the domain.
        expansion: The sums at the anchor.
        parabola: The lower parabola.
        weights: `(windows, size)`. The nearer they are to its minimum, the tighter the bounds.
        count: The most samples in any of the sums.
    """
    anchor = expansion.anchor.ravel()[None]
    steps = weights - anchor
    pulls = numerics.product(steps, parabola.hessian)
    slopes = expansion.gradients + pulls

    def respond(slope: jax.Array) -> jax.Array:
        """Returns the flat weights that do best against a flat slope."""
        slope = slope.reshape(expansion.anchor.shape)
        return domains.best_response(problem.domain, slope, problem.l2).ravel()

    best = jax.vmap(respond)(slopes)
    lower = expansion.losses - jnp.sum(pulls * steps, axis=-1) / 2
    lower += jnp.sum(slopes * (best - anchor) + problem.l2 / 2 * best**2, -1)

    share = _rounding_share(anchor, count)
    pull_sizes = numerics.product(jnp.abs(steps), parabola.sizes)
    slope_size = expansion.gradient_size + pull_sizes * parabola.sizes.sum()
    reach = certificates.reach(problem, jnp.abs(slopes).max(axis=-1) + share * slope_size)
    distance = 2 * jnp.abs(anchor).max() + jnp.abs(steps).max(axis=-1)
    lower -= share * (expansion.loss_size + slope_size * (reach + distance) + jnp.abs(lower))
    within = parabola.metric.measure(steps) <= parabola.radius
    return jnp.where(within & jnp.isfinite(lower), lower, -jnp.inf)


def bound_above(
    problem: Problem, expansion: Expansion, parabola: Parabola, weights: jax.Array, count: Index
) -> jax.Array:
    """Bounds each window's objective at its feasible `weights` from above, as `bound_below`."""
    anchor = expansion.anchor.ravel()[None]
    steps = weights - anchor
    rises = jnp.sum(numerics.product(steps, parabola.hessian) * steps, axis=-1) / 2
    upper = expansion.losses + rises
    upper += jnp.sum(expansion.gradients * steps + problem.l2 / 2 * weights**2, -1)

    share = _rounding_share(anchor, count)
    pull_sizes = numerics.product(jnp.abs(steps), parabola.sizes)
    distance = 2 * jnp.abs(anchor).max() + jnp.abs(steps).max(axis=-1)
    size = expansion.loss_size + expansion.gradient_size * distance + pull_sizes**2
    upper += share * (size + jnp.abs(upper))
    # The scores at the anchor are rounded too, by less than this step would move them.
    upper += share * pull_sizes * parabola.sizes.sum() * distance
    within = parabola.metric.measure(steps) <= parabola.radius
    return jnp.where(within & jnp.isfinite(upper), upper, jnp.inf)


def _rounding_share(anchor: jax.Array, count: Index) -> Scalar:
    return _eps(anchor) * (count + 4 * anchor.size + 32)


def _count_holders(shared: SharedRows, group: WindowGroup) -> jax.Array:
    """Counts how many of the group's windows hold each sample."""
    indices = jnp.arange(len(shared.row_sizes)) - group.first
    holders = jnp.minimum(indices + 1, shared.window + group.width - 1 - indices)
    return jnp.clip(holders, 0, group.width)


def _mask(keep: jax.Array, values: jax.Array) -> jax.Array:
    """Zeroes the values of the other samples, which are on the last axis."""
    return jnp.where(jax.lax.broadcast_to_rank(keep, values.ndim), values, 0)


@numerics.lapack
def _invert(factor: jax.Array) -> jax.Array:
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def _eps(like: jax.Array) -> float:
    return float(jnp.finfo(like.dtype).eps)
