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
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret._core import hardware, numerics, pytrees
from rolling_regret.losses import base
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import certificates, design, interior_point, problem
from rolling_regret.regret.solvers.problem import Best, Goal, Problem

MOST_WEIGHTS, MOST_WINDOWS = 256, 128
_MOST_NEWTON_STEPS = 8
_LEAST_NEAR_KINK, _NEAR_KINK_PER_WEIGHT = 96, 4
_MOST_SMALL_STEPS = 30
_GROUP_NUMBERS, _BATCH = 2**21, 8


class Found(NamedTuple):
    """Per window: bounds on the optimum, and the weights that attain the upper one."""

    lower: jax.Array
    upper: jax.Array
    weights: jax.Array

    def improved(self, other: "Found") -> "Found":
        better = other.upper < self.upper
        weights = jnp.where(better[..., None, None], other.weights, self.weights)
        return Found(jnp.fmax(self.lower, other.lower), jnp.fmin(self.upper, other.upper), weights)


class _Neighbours(NamedTuple):
    """The problem on all the group's rows, their sizes, and the windows' starts among them."""

    whole: Problem
    row_sizes: jax.Array
    starts: jax.Array
    window: jax.Array

    def problem(self, place: jax.Array) -> Problem:
        return problem.restricted(self.whole, self.starts[place], self.window)

    def certified(
        self, place: jax.Array, weights: jax.Array, dual: jax.Array, **how: bool
    ) -> Found:
        problem = self.problem(place)
        weights = certificates.feasible_weights(problem, weights)
        losses = certificates.sample_losses(problem, weights, self.row_sizes, **how)
        upper = base.total(losses) + certificates.penalty(problem.l2, weights, 1)
        return Found(certificates.lower_bound(problem, dual, self.row_sizes, **how), upper, weights)


# `(found, places) -> flags`: which of the windows at these places in the group need more work.
IsLoose: TypeAlias = Callable[[Found, jax.Array], jax.Array]
_Improve: TypeAlias = Callable[[Found, jax.Array], Found]


def group_size(segment: problem.SegmentData) -> int:
    """How many windows to take at once: a power of two."""
    most = MOST_WINDOWS // (4 if isinstance(segment.model.score_loss, PiecewiseLinear) else 1)
    fitting = _GROUP_NUMBERS // max(segment.shape[0] * segment.longest // _BATCH, segment.size**2)
    return 1 << max(min(most, fitting), 1).bit_length() - 1


def refine(
    segment: problem.SegmentData,
    first: jax.Array,
    anchor: jax.Array,
    gap: jax.Array,
    known: Found,
    is_loose: IsLoose,
) -> tuple[Found, jax.Array]:
    """What is `known` of the windows from `first`, after a solve on the one at place `anchor`.

    Each solve aims well within `gap`. Also says whether the loss turned out not to be convex.
    """
    size, total = len(known.lower), len(segment.sample_weights)
    length = min(segment.longest + size - 1, total)
    offset = jnp.minimum(first, total - length)
    group = _Neighbours(
        *segment.cut(offset, length), first - offset + jnp.arange(size), segment.window
    )
    best, point = interior_point.iterate(group.problem(anchor), Goal(gap / 16), segment.start())
    own = group.certified(anchor, best.weights, best.dual, exact_sums=True)
    own = pytrees.take(known, anchor).improved(own)
    known = jax.tree.map(lambda values, value: values.at[anchor].set(value), known, own)

    if isinstance(group.whole.loss, PiecewiseLinear):
        improve = _near_kinks(group, best, Goal(gap / 2), segment.start())
    else:
        improve = _by_newton(group, anchor, point, is_loose)

    def if_loose(batch: tuple[Found, jax.Array]) -> Found:
        return jax.lax.cond(is_loose(*batch).any(), improve, lambda found, _: found, *batch)

    # On a CPU, a few windows' scores at a time stay in the cache.
    batch = min(_BATCH, size) if hardware.current().sequential else size
    batches = jax.tree.map(lambda x: x.reshape(-1, batch, *x.shape[1:]), (known, jnp.arange(size)))
    found = jax.tree.map(lambda x: x.reshape(size, *x.shape[2:]), jax.lax.map(if_loose, batches))
    return found, certificates.breaks_promises(group.problem(anchor), best.weights)


def _by_newton(
    group: _Neighbours, anchor: jax.Array, point: interior_point.Point, is_loose: IsLoose
) -> _Improve:
    """Newton's steps from the anchor's point, with each window's Hessian there."""
    whole = dataclasses.replace(group.whole, rows=design.thinned(group.whole.rows))
    group = group._replace(whole=whole)
    weights_of = functools.partial(interior_point.weights_of, whole)

    def dual_at(scores: jax.Array) -> jax.Array:
        return whole.loss.dual_at(scores, whole.labels)

    scores = whole.rows.scores(weights_of(point.variables))
    first_dual, dual_change = jax.linearize(dual_at, scores)
    gradients, hessians = _derivatives(group, anchor, scores)

    @jax.vmap
    def slopes_at(place: jax.Array, variables: jax.Array) -> tuple[jax.Array, jax.Array]:
        dual = dual_at(whole.rows.scores(weights_of(variables)))
        return dual, group.problem(place).dual_gradient(dual)

    @jax.vmap
    def step(place: jax.Array, before: jax.Array, dual: jax.Array, gradient: jax.Array) -> Any:
        gradient = interior_point.lagrangian_gradient(whole, point, before, gradient)
        after = before - interior_point.newton_solver(whole, point, hessians[place])(gradient)
        dual += dual_change(whole.rows.scores(weights_of(after) - weights_of(before)))
        return after, group.certified(place, weights_of(after), dual)

    def improve(known: Found, places: jax.Array) -> Found:
        def for_each(values: jax.Array) -> jax.Array:
            return jnp.broadcast_to(values, (len(places), *values.shape))

        def advance(now: _NewtonState) -> _NewtonState:
            slopes = jax.lax.cond(
                now.steps == 0,
                lambda: (for_each(first_dual), gradients[places]),
                lambda: slopes_at(places, now.variables),
            )
            variables, new = step(places, now.variables, *slopes)
            found, gaps = now.found.improved(new), new.upper - new.lower
            # The first steps may be far off, and still be on their way.
            closing = (gaps < now.gaps / 2) | (now.steps < 2)
            go_on = (is_loose(found, places) & closing).any() & (now.steps < _MOST_NEWTON_STEPS)
            return _NewtonState(variables, found, gaps, now.steps + 1, go_on)

        first = _NewtonState(for_each(point.variables), known, known.upper, 0, True)
        return jax.lax.while_loop(lambda now: now.go_on, advance, first).found

    return improve


class _NewtonState(NamedTuple):
    variables: jax.Array
    found: Found
    gaps: jax.Array
    steps: Any
    go_on: Any


def _derivatives(
    group: _Neighbours, anchor: jax.Array, scores: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each window's gradient and Hessian at the scores.

    They are the anchor's, plus a cumulative sum over the samples that enter and leave. Any rounding
    in that only makes a step less good.
    """
    whole = group.whole
    rows: Any = whole.rows
    own = group.problem(anchor)
    slopes = whole.loss.gradient(scores, whole.labels)
    curvature = whole.loss.curvature(scores, whole.labels)

    def of_samples(places: jax.Array) -> tuple[jax.Array, jax.Array]:
        z, slope, bend = (
            rows.matrix[places],
            *(whole.weighted(x)[..., places] for x in (slopes, curvature)),
        )
        hessians = jnp.einsum("klp,pi,pj->pkilj", bend, z, z, precision=numerics.precision())
        return slope.T[:, :, None] * z[:, None], hessians.reshape(
            len(z), slope.size // len(z) * z.shape[1], -1
        )

    def slid(at_anchor: jax.Array, entering: jax.Array, leaving: jax.Array) -> jax.Array:
        # As a product with a triangle of ones, since there are few terms and they are long.
        totals = jnp.tensordot(
            jnp.tri(len(entering)), entering - leaving, 1, precision=numerics.precision()
        )
        return (at_anchor - totals[anchor])[None] + totals

    leaving = jnp.maximum(group.starts - 1, 0)
    at_anchor = rows.correlate(own.weighted(slopes)), rows.hessian(own.weighted(curvature))
    edges = of_samples(group.starts + group.window - 1), of_samples(leaving)
    return jax.tree.map(slid, at_anchor, *edges)


def _near_kinks(group: _Neighbours, anchor: Best, goal: Goal, start: jax.Array) -> _Improve:
    """Solves each window's problem as if only the samples nearest a kink change slope."""
    whole = group.whole
    loss: Any = whole.loss
    rows: Any = whole.rows
    scores = rows.scores(anchor.weights)
    margins = loss.margins(scores, whole.labels)
    others = jax.nn.one_hot(margins.argmax(axis=0), len(margins), axis=0) == 0
    leads = margins.max(axis=0) - margins.max(axis=0, where=others, initial=-jnp.inf)
    leads = leads.reshape(-1, scores.shape[1]).min(axis=0)
    places = jnp.arange(len(leads)) - group.starts[0]
    used = (
        (whole.sample_weights > 0) & (places >= 0) & (places < group.window + len(group.starts) - 1)
    )
    count = min(max(_LEAST_NEAR_KINK, _NEAR_KINK_PER_WEIGHT * start.size), len(leads))
    near = jnp.argsort(jnp.where(used, leads, jnp.inf))[:count]
    dual = loss.dual_at(scores, whole.labels)

    @jax.vmap
    def solve(place: jax.Array) -> Found:
        problem = group.problem(place)
        far = dataclasses.replace(problem, sample_weights=problem.sample_weights.at[near].set(0))
        small = dataclasses.replace(
            problem,
            rows=design.DenseRows(rows.matrix[near]),
            labels=whole.labels[..., near],
            sample_weights=problem.sample_weights[near],
            linear_term=far.dual_gradient(dual),
            offset=far.total(loss.dual_value(dual, whole.labels)),
        )
        best, _ = interior_point.iterate(small, goal, start, _MOST_SMALL_STEPS)
        return group.certified(place, best.weights, dual.at[:, near].set(best.dual))

    return lambda known, places: known.improved(solve(places))
