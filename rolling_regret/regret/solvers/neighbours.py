"""Tight bounds for a group of neighbouring windows, from a solve on one of them: the anchor.

Neighbours share all but a few samples, so their solutions are close to the anchor's.

For a smooth loss, each sample's gradient and Hessian at the anchor's weights are rows. Cumulative
sums of them give every window's own, and so its Newton step. The step gives weights, and the change
that it predicts in each sample's slope gives a dual point. Windows that are still loose step again.

For a piecewise linear loss, only the samples near a kink can change their slope. The rest add up to
one linear term, which leaves each window a small problem, and those are solved side by side.

Either way the result is only a proposal, which is then certified on all of the window's samples.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret import windows
from rolling_regret.regret.solvers import certificates, design, interior_point, posing
from rolling_regret.regret.solvers.problem import Best, Goal, Problem

MOST_WEIGHTS, MOST_WINDOWS = 256, 128
_MOST_NEWTON_STEPS = 8
_LEAST_NEAR_KINK, _NEAR_KINK_PER_WEIGHT = 96, 4
_MOST_SMALL_STEPS = 30
_GROUP_NUMBERS = 2**21


class Found(NamedTuple):
    """Per window: bounds on the optimum, and the weights that attain the upper one."""

    lower: jax.Array
    upper: jax.Array
    weights: jax.Array

    def improved(self, other: "Found") -> "Found":
        better = other.upper < self.upper
        weights = jnp.where(better[:, None, None], other.weights, self.weights)
        return Found(jnp.fmax(self.lower, other.lower), jnp.fmin(self.upper, other.upper), weights)


class _Group(NamedTuple):
    """The problem on all the group's rows, their sizes, and the windows' starts among them."""

    whole: Problem
    row_sizes: jax.Array
    starts: jax.Array
    window: jax.Array

    def each(self, function: Callable[..., Any], *per_window: Any) -> Any:
        """`function(problem, ...)` for every window."""
        return jax.vmap(
            lambda start, *rest: function(posing.restricted(self.whole, start, self.window), *rest)
        )(self.starts, *per_window)


def group_size(posed: posing.Posed) -> int:
    """How many windows to take at once: a power of two."""
    most = MOST_WINDOWS // (4 if isinstance(posed.model.score_loss, PiecewiseLinear) else 1)
    fitting = _GROUP_NUMBERS // max(posed.shape[0] * posed.longest, posed.size**2)
    return 1 << max(min(most, fitting), 1).bit_length() - 1


def tightened(
    posed: posing.Posed,
    first: jax.Array,
    anchor: jax.Array,
    gap: jax.Array,
    known: Found,
    is_loose: Callable[[Found], jax.Array],
) -> tuple[Found, jax.Array]:
    """What is `known` of the windows from `first`, after a solve on the one at place `anchor`.

    Each solve aims well within `gap`. Also says whether the loss turned out not to be convex.
    """
    size, total = len(known.lower), len(posed.counts)
    length = min(posed.longest + size - 1, total)
    offset = jnp.minimum(first, total - length)
    group = _Group(*posed.cut(offset, length), first - offset + jnp.arange(size), posed.window)
    own = posing.restricted(group.whole, group.starts[anchor], posed.window)
    best, point = interior_point.solve(own, Goal(gap / 16), posed.start())

    def certified(weights: jax.Array, duals: jax.Array, keep: Any = True) -> Found:
        is_anchor = ((jnp.arange(size) == anchor) & keep)[:, None, None]
        weights = jnp.where(is_anchor, best.weights[None], weights)
        duals = jnp.where(is_anchor, best.dual[None], duals)
        return group.each(lambda *trial: _certified(*trial, group.row_sizes), weights, duals)

    if isinstance(own.loss, PiecewiseLinear):
        found = known.improved(certified(*_near_kinks(group, best, Goal(gap / 2), posed.start())))
    else:
        found = _by_newton(group, anchor, point, known, certified, is_loose)
    return found, certificates.breaks_convexity(own, best.weights)


def _certified(problem: Problem, weights: jax.Array, dual: jax.Array, sizes: jax.Array) -> Found:
    weights = certificates.feasible_weights(problem, weights)
    upper = certificates.sample_losses(problem, weights, sizes).sum()
    upper += certificates.penalty(problem.l2, weights, 1)
    return Found(certificates.lower_bound(problem, dual, sizes), upper, weights)


def _by_newton(
    group: _Group,
    anchor: jax.Array,
    point: interior_point.Point,
    known: Found,
    certified: Callable[..., Found],
    is_loose: Callable[[Found], jax.Array],
) -> Found:
    whole, size = group.whole, len(group.starts)
    loss, labels = whole.loss, whole.labels
    scores = whole.rows.scores(interior_point.weights_of(whole, point.variables))
    dual, dual_change = jax.linearize(lambda x: loss.dual_at(x, labels), scores)
    gradients, hessians = _derivatives(group, anchor, scores)

    def stepped(hessian: jax.Array, variables: jax.Array, gradient: jax.Array) -> jax.Array:
        gradient = interior_point.lagrangian_gradient(whole, point, variables, gradient)
        return variables - interior_point.newton_solver(whole, point, hessian)(gradient)

    def slopes_at(problem: Problem, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        dual = loss.dual_at(problem.rows.scores(weights), labels)
        return dual, problem.dual_gradient(dual)

    def step(carry: tuple[jax.Array, Found, int]) -> tuple[jax.Array, Found, int]:
        variables, found, steps = carry
        before = jax.vmap(lambda x: interior_point.weights_of(whole, x))(variables)
        duals, now = jax.lax.cond(
            steps == 0,
            lambda: (jnp.broadcast_to(dual, (size, *dual.shape)), gradients),
            lambda: group.each(slopes_at, before),
        )
        variables = jax.vmap(stepped)(hessians, variables, now)
        weights = jax.vmap(lambda x: interior_point.weights_of(whole, x))(variables)
        duals += jax.vmap(lambda change: dual_change(whole.rows.scores(change)))(weights - before)
        return variables, found.improved(certified(weights, duals, steps == 0)), steps + 1

    def unfinished(carry: tuple[tuple[jax.Array, Found, int], jax.Array]) -> jax.Array:
        (_, found, steps), gaps_before = carry
        closing = found.upper - found.lower < gaps_before / 2
        return (steps == 0) | ((steps < _MOST_NEWTON_STEPS) & (is_loose(found) & closing).any())

    def counted_step(carry: Any) -> Any:
        (_, found, steps), _ = carry
        # The first steps may fall short of the trivial bounds, and still be on their way.
        return step(carry[0]), jnp.where(steps < 2, jnp.inf, found.upper - found.lower)

    start = jnp.broadcast_to(point.variables, (size, *point.variables.shape))
    return jax.lax.while_loop(unfinished, counted_step, ((start, known, 0), known.upper))[0][1]


def _derivatives(
    group: _Group, anchor: jax.Array, scores: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each window's gradient and Hessian at the scores.

    They are the anchor's, plus a cumulative sum over the samples that enter and leave. Any rounding
    in that only makes a step less good.
    """
    whole = group.whole
    rows: Any = whole.rows
    own = posing.restricted(whole, group.starts[anchor], group.window)
    slopes = whole.loss.gradient(scores, whole.labels)
    curvature = whole.loss.curvature(scores, whole.labels)

    def of_samples(places: jax.Array) -> tuple[jax.Array, jax.Array]:
        z, slope, bend = (
            rows.matrix[places],
            *(whole.counted(x)[..., places] for x in (slopes, curvature)),
        )
        hessians = jnp.einsum("klp,pi,pj->pkilj", bend, z, z, precision="highest")
        return slope.T[:, :, None] * z[:, None], hessians.reshape(
            len(z), slope.size // len(z) * z.shape[1], -1
        )

    def slid(at_anchor: jax.Array, entering: jax.Array, leaving: jax.Array) -> jax.Array:
        totals = windows.running_totals(entering - leaving)
        return (at_anchor - totals[anchor])[None] + totals

    leaving = jnp.maximum(group.starts - 1, 0)
    at_anchor = rows.correlate(own.counted(slopes)), rows.hessian(own.counted(curvature))
    edges = of_samples(group.starts + group.window - 1), of_samples(leaving)
    return jax.tree.map(slid, at_anchor, *edges)


def _near_kinks(
    group: _Group, anchor: Best, goal: Goal, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each window's weights and dual point, if only the samples nearest a kink change slope."""
    whole = group.whole
    loss: Any = whole.loss
    rows: Any = whole.rows
    scores = rows.scores(anchor.weights)
    margins = loss.margins(scores, whole.labels)
    others = jax.nn.one_hot(margins.argmax(axis=0), len(margins), axis=0) == 0
    leads = margins.max(axis=0) - margins.max(axis=0, where=others, initial=-jnp.inf)
    leads = leads.reshape(-1, scores.shape[1]).min(axis=0)
    places = jnp.arange(len(leads)) - group.starts[0]
    used = (whole.counts > 0) & (places >= 0) & (places < group.window + len(group.starts) - 1)
    count = min(max(_LEAST_NEAR_KINK, _NEAR_KINK_PER_WEIGHT * start.size), len(leads))
    near = jnp.argsort(jnp.where(used, leads, jnp.inf))[:count]
    dual = loss.dual_at(scores, whole.labels)

    def solve(problem: Problem) -> tuple[jax.Array, jax.Array]:
        far = dataclasses.replace(problem, counts=problem.counts.at[near].set(0))
        small = dataclasses.replace(
            problem,
            rows=design.DenseRows(rows.matrix[near]),
            labels=whole.labels[..., near],
            counts=problem.counts[near],
            tilt=far.dual_gradient(dual),
            offset=far.counted(loss.dual_value(dual, whole.labels)).sum(),
        )
        best, _ = interior_point.solve(small, goal, start, _MOST_SMALL_STEPS)
        return best.weights, dual.at[:, near].set(best.dual)

    return group.each(solve)
