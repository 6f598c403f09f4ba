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
from rolling_regret.regret.solvers.arrays import Index
from rolling_regret.regret.solvers.problem import Problem

# The two parabolas, along the first axis of an `Envelope`'s Hessians.
LOWER = 0
UPPER = 1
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


class Envelope(NamedTuple):
    """Hessians below and above every window's, for steps of at most `radius` in the `metric`.

    `sizes` are the roots of their diagonals, which their rounding is relative to.
    """

    hessians: jax.Array
    sizes: jax.Array
    metric: jax.Array
    radius: jax.Array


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
    value_sizes = jnp.abs(values) + loss.value_size(scores, labels)
    slope_sizes = base.row_sum(jnp.abs(slopes))
    slope_sizes += loss.slope_size(loss.dual_at(scores, labels), labels)
    sizes = jnp.stack([value_sizes, slope_sizes * shared.row_sizes])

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


def enclose(
    shared: SharedRows, group: WindowGroup, expansion: Expansion, trials: jax.Array
) -> Envelope:
    """Sums the parabolas, for steps a little longer than those to the `trials`."""
    whole = shared.whole
    loss = whole.loss
    assert isinstance(loss, base.Curved)
    anchor = expansion.anchor
    rows, width = anchor.shape
    eps = _eps(trials)
    identity = jnp.eye(width, dtype=trials.dtype)
    # The ridge bounds the condition number, and with it the rounding of both norms.
    metric = jnp.einsum("kikj->ij", expansion.hessian.reshape(rows, width, rows, width))
    scales, factor = quadratic.balanced_factor(metric + whole.l2 * identity, math.sqrt(eps))
    metric = factor / scales[:, None]
    root = _inverse(factor) * scales[None]
    leverages = shared.squares.quadratic_forms(numerics.product(root.T, root))

    # How far each sample's scores can move within the radius.
    radius = _ROOM * _lengths(metric, trials - anchor.ravel()[None]).max()
    radius += math.sqrt(eps) * (1 + _lengths(metric, anchor.reshape(1, -1))[0])
    distances = radius * jnp.sqrt(leverages) * (1 + 8 * width**2 * math.sqrt(eps))
    distances += eps * (width + 2) * jnp.abs(anchor).max() * shared.row_sizes

    ranges = jax.vmap(loss.curvature_range, -1, -1)(expansion.scores, whole.labels, distances)
    min_curvature, max_curvature = (x if x.ndim == 3 else base.diagonal(x) for x in ranges)
    holders = _count_holders(shared, group)
    lower = shared.squares.hessian(_mask(holders == group.width, whole.weigh(min_curvature)))
    upper = shared.squares.hessian(_mask(holders > 0, whole.weigh(max_curvature)))
    hessians = jnp.stack([lower, upper])
    # No entry of a sum of such matrices, nor of its terms' magnitudes, exceeds what these give.
    sizes = jnp.sqrt(jnp.diagonal(hessians, axis1=1, axis2=2))
    return Envelope(hessians, sizes, metric, radius)


def bound(
    shared: SharedRows, expansion: Expansion, envelope: Envelope, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Bounds each window's optimum from below, and its objective at the `weights` from above.

    They are `(windows, size)` and feasible. The nearer they are to the minimum of the lower
    parabolas, the tighter the bounds. A window whose step leaves the envelope gets none.
    """
    whole = shared.whole
    anchor = expansion.anchor.ravel()[None]
    steps = weights - anchor
    pulls = numerics.product(steps[None], envelope.hessians)
    rises = jnp.sum(pulls * steps[None], axis=-1) / 2
    slopes = expansion.gradients + pulls[LOWER]

    def respond(slope: jax.Array) -> jax.Array:
        """Returns the flat weights that do best against a flat slope."""
        slope = slope.reshape(expansion.anchor.shape)
        return domains.best_response(whole.domain, slope, whole.l2).ravel()

    best = jax.vmap(respond)(slopes)
    lower = expansion.losses - rises[LOWER]
    lower += jnp.sum(slopes * (best - anchor) + whole.l2 / 2 * best**2, -1)
    upper = expansion.losses + rises[UPPER]
    upper += jnp.sum(expansion.gradients * steps + whole.l2 / 2 * weights**2, -1)

    # The allowance for rounding.
    share = _eps(steps) * (len(shared.row_sizes) + 4 * anchor.size + 32)
    pull_sizes = numerics.product(envelope.sizes, jnp.abs(steps).T)
    slope_size = expansion.gradient_size + pull_sizes[LOWER] * envelope.sizes[LOWER].sum()
    reach = certificates.reach(whole, jnp.abs(slopes).max(axis=-1) + share * slope_size)
    distance = 2 * jnp.abs(anchor).max() + jnp.abs(steps).max(axis=-1)
    lower -= share * (expansion.loss_size + slope_size * (reach + distance) + jnp.abs(lower))
    upper_size = expansion.loss_size + expansion.gradient_size * distance + pull_sizes[UPPER] ** 2
    upper += share * (upper_size + jnp.abs(upper))
    # The scores at the anchor are rounded too, by less than this step would move them.
    upper += share * pull_sizes[UPPER] * envelope.sizes[UPPER].sum() * distance
    within = _lengths(envelope.metric, steps) <= envelope.radius
    return (
        jnp.where(within & jnp.isfinite(lower), lower, -jnp.inf),
        jnp.where(within & jnp.isfinite(upper), upper, jnp.inf),
    )


def _count_holders(shared: SharedRows, group: WindowGroup) -> jax.Array:
    """Counts how many of the group's windows hold each sample."""
    indices = jnp.arange(len(shared.row_sizes)) - group.first
    holders = jnp.minimum(indices + 1, shared.window + group.width - 1 - indices)
    return jnp.clip(holders, 0, group.width)


def _mask(keep: jax.Array, values: jax.Array) -> jax.Array:
    """Zeroes the values of the other samples, which are on the last axis."""
    return jnp.where(jax.lax.broadcast_to_rank(keep, values.ndim), values, 0)


def _lengths(metric: jax.Array, steps: jax.Array) -> jax.Array:
    """Returns the length of each step's longest row."""
    rows = numerics.product(steps.reshape(len(steps), -1, len(metric)), metric)
    return jnp.sqrt(jnp.sum(rows * rows, axis=-1).max(axis=-1))


@numerics.lapack
def _inverse(factor: jax.Array) -> jax.Array:
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def _eps(like: jax.Array) -> float:
    return float(jnp.finfo(like.dtype).eps)
