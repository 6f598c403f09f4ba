"""Bounds on the optima of a group of neighbouring windows, from sums alone.

Near an anchor, each sample's loss lies between two parabolas, and parabolas add up. Cumulative sums
give each window's loss and gradient at the anchor. The lower parabolas of the samples that all the
windows share, and the upper ones of the samples that any of them holds, give two Hessians for the
whole group. No window is visited on its own. docs/regret.md has the proof.

Each function is for one group. Under `vmap`, groups share the rows, and every sum is one product.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import numerics
from rolling_regret.domains import quadratic
from rolling_regret.losses import base
from rolling_regret.regret.solvers import certificates, design
from rolling_regret.regret.solvers.problem import Problem

_ROOM = 1.3  # The lower parabolas are flatter than the loss, so their steps are longer.


class Block(NamedTuple):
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
    window: Any


class Group(NamedTuple):
    """`count` consecutive windows, of which the first starts at the block's row `first`."""

    first: jax.Array
    count: jax.Array  # type: ignore[assignment]


class Expansion(NamedTuple):
    """The windows' problems near an anchor. Places past the group's count repeat its last window.

    Attributes:
        anchor: Feasible weights, `(rows, features)`.
        scores: Those of the block's samples.
        losses: Each window's total, without the penalty.
        gradients: The same, `(windows, size)`.
        hessian: Their mean Hessian.
        sizes: What the losses and the gradients are rounded relative to.
    """

    anchor: jax.Array
    scores: jax.Array
    losses: jax.Array
    gradients: jax.Array
    hessian: jax.Array
    sizes: jax.Array


class Envelope(NamedTuple):
    """Hessians below and above every window's, for steps of at most `radius` in the `metric`."""

    hessians: jax.Array
    sizes: jax.Array
    metric: jax.Array
    radius: jax.Array


def expansion(block: Block, group: Group, anchor: jax.Array, widest: int) -> Expansion:
    """The sums at the anchor, for a group of at most `widest` windows."""
    whole = block.whole
    rows: Any = whole.rows
    loss, labels, scores = whole.loss, whole.labels, rows.scores(anchor)
    holders = _holders(block, group)
    values, slopes = loss.value(scores, labels), loss.gradient(scores, labels)
    sizes = jnp.stack(
        [
            jnp.abs(values) + loss.value_size(scores, labels),
            (base.row_sum(jnp.abs(slopes)) + loss.slope_size(loss.dual_at(scores, labels), labels))
            * block.row_sizes,
        ]
    )
    terms = whole.weighted(jnp.concatenate([values[None], slopes]))
    shared = _only(holders == group.count, terms)
    totals = jnp.append(base.total(shared[0]), rows.correlate(shared[1:]))

    def running(places: jax.Array) -> jax.Array:
        """Sums of the samples at ever more of these places, from none."""
        own, z = terms.T.at[places].get(mode="clip"), rows.matrix.at[places].get(mode="clip")
        each = jnp.hstack([own[:, :1], (own[:, 1:, None] * z[:, None]).reshape(widest, -1)])
        return jnp.cumsum(jnp.where((steps > 0)[:, None], each, 0), axis=0)

    # A window is the shared samples, some before them and some after, so nothing is subtracted.
    steps, last = jnp.arange(widest), group.count - 1
    member = jnp.minimum(steps, last)
    before = running(group.first + last - steps)[last - member]
    after = running(group.first + block.window - 1 + steps)[member]
    totals = totals[None] + before + after
    curvature = (
        whole.weighted(loss.curvature(scores, labels))
        * (holders / group.count).astype(scores.dtype)[None, None]
    )
    hessian = block.squares.hessian(_only(holders > 0, curvature))
    sizes = base.total(_only(holders > 0, whole.weighted(sizes)))
    return Expansion(anchor, scores, totals[:, 0], totals[:, 1:], hessian, sizes)


def envelope(block: Block, group: Group, near: Expansion, trials: jax.Array) -> Envelope:
    """The parabolas' sums, for steps a little longer than those to the `trials`."""
    whole, (rows, width) = block.whole, near.anchor.shape
    loss: Any = whole.loss
    eps, identity = _eps(trials), jnp.eye(width, dtype=trials.dtype)
    # The ridge bounds the condition number, and with it the rounding of both norms.
    metric = jnp.einsum("kikj->ij", near.hessian.reshape(rows, width, rows, width))
    scales, factor = quadratic.balanced_factor(metric + whole.l2 * identity, math.sqrt(eps))
    metric = factor / scales[:, None]
    root = _inverse(factor) * scales[None]
    leverages = block.squares.forms(numerics.product(root.T, root))

    radius = _ROOM * _lengths(metric, trials - near.anchor.ravel()[None]).max()
    radius += math.sqrt(eps) * (1 + _lengths(metric, near.anchor.reshape(1, -1))[0])
    distances = radius * jnp.sqrt(leverages) * (1 + 8 * width**2 * math.sqrt(eps))
    distances += eps * (width + 2) * jnp.abs(near.anchor).max() * block.row_sizes
    ranges = jax.vmap(loss.curvature_range, -1, -1)(near.scores, whole.labels, distances)
    least, greatest = (x if x.ndim == 3 else base.diagonal(x) for x in ranges)
    holders = _holders(block, group)
    least = block.squares.hessian(_only(holders == group.count, whole.weighted(least)))
    greatest = block.squares.hessian(_only(holders > 0, whole.weighted(greatest)))
    hessians = jnp.stack([least, greatest])
    # No entry of a sum of such matrices, nor of its terms' magnitudes, exceeds what these give.
    sizes = jnp.sqrt(jnp.diagonal(hessians, axis1=1, axis2=2))
    return Envelope(hessians, sizes, metric, radius)


def bounds(
    block: Block, near: Expansion, around: Envelope, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A lower bound on each window's optimum, and an upper one on its objective at the `weights`.

    They are `(windows, size)` and feasible. The nearer they are to the least point of the lower
    parabolas, the tighter the bounds. A window whose step leaves the envelope gets none.
    """
    whole, anchor = block.whole, near.anchor.ravel()[None]
    steps = weights - anchor
    pulls = numerics.product(steps[None], around.hessians)
    rises = jnp.sum(pulls * steps[None], axis=-1) / 2
    slopes = near.gradients + pulls[0]

    def response(slope: jax.Array) -> jax.Array:
        slope = slope.reshape(near.anchor.shape)
        return domains.best_response(whole.domain, slope, whole.l2).ravel()

    best = jax.vmap(response)(slopes)
    lower = near.losses - rises[0] + jnp.sum(slopes * (best - anchor) + whole.l2 / 2 * best**2, -1)
    upper = near.losses + rises[1] + jnp.sum(near.gradients * steps + whole.l2 / 2 * weights**2, -1)

    share = _eps(steps) * (len(block.row_sizes) + 4 * anchor.size + 32)
    pull_sizes = numerics.product(around.sizes, jnp.abs(steps).T)
    slope_size = near.sizes[1] + pull_sizes[0] * around.sizes[0].sum()
    reach = certificates.reach(whole, jnp.abs(slopes).max(axis=-1) + share * slope_size)
    moved = 2 * jnp.abs(anchor).max() + jnp.abs(steps).max(axis=-1)
    lower -= share * (near.sizes[0] + slope_size * (reach + moved) + jnp.abs(lower))
    upper += share * (near.sizes[0] + near.sizes[1] * moved + pull_sizes[1] ** 2 + jnp.abs(upper))
    # The scores at the anchor are rounded too, by less than this step would move them.
    upper += share * pull_sizes[1] * around.sizes[1].sum() * moved
    within = _lengths(around.metric, steps) <= around.radius
    return (
        jnp.where(within & jnp.isfinite(lower), lower, -jnp.inf),
        jnp.where(within & jnp.isfinite(upper), upper, jnp.inf),
    )


def _holders(block: Block, group: Group) -> jax.Array:
    """How many of the group's windows hold each sample."""
    places = jnp.arange(len(block.row_sizes)) - group.first
    return jnp.clip(
        jnp.minimum(places + 1, block.window + group.count - 1 - places), 0, group.count
    )


def _only(kept: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(jax.lax.broadcast_to_rank(kept, values.ndim), values, 0)


def _lengths(metric: jax.Array, steps: jax.Array) -> jax.Array:
    """The length of each step's longest row."""
    rows = numerics.product(steps.reshape(len(steps), -1, len(metric)), metric)
    return jnp.sqrt(jnp.sum(rows * rows, axis=-1).max(axis=-1))


@numerics.lapack
def _inverse(factor: jax.Array) -> jax.Array:
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def _eps(like: jax.Array) -> float:
    return float(jnp.finfo(like.dtype).eps)
