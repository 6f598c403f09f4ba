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
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret._core import hardware, loops, numerics, pytrees
from rolling_regret.losses import base
from rolling_regret.losses.base import PiecewiseLinear
from rolling_regret.regret.solvers import certificates, design, interior_point, problem
from rolling_regret.regret.solvers.arrays import Array, Flag, Index
from rolling_regret.regret.solvers.problem import Best, Goal, Problem

MAX_WEIGHTS = 256
MAX_WINDOWS = 128  # In a group. A piecewise linear loss takes half as many.
_MAX_NEWTON_STEPS = 8
# How many samples count as near a kink, and the steps for the small problem on those.
_MIN_NEAR_KINK = 96
_NEAR_KINK_PER_WEIGHT = 4
_MAX_SMALL_STEPS = 30
_GROUP_NUMBERS = 2**21  # The most that a group's scores or Hessians may hold.
_BATCH = 8  # On a CPU, so few windows' scores at a time stay in the cache.


class WindowBounds(NamedTuple):
    """Per window: bounds on the optimum, and the weights that attain the upper one."""

    lower: jax.Array
    upper: jax.Array
    weights: jax.Array

    def merge(self, other: "WindowBounds") -> "WindowBounds":
        """Keeps the tighter of each bound."""
        better = other.upper < self.upper
        return WindowBounds(
            weights=jnp.where(better[..., None, None], other.weights, self.weights),
            lower=jnp.fmax(self.lower, other.lower),
            upper=jnp.fmin(self.upper, other.upper),
        )


class _Neighbours(NamedTuple):
    """The problem on all the group's rows, their sizes, and the windows' starts among them."""

    whole: Problem
    row_sizes: jax.Array
    starts: jax.Array
    window: Index

    def problem(self, index: jax.Array) -> Problem:
        """Returns the problem of one window."""
        return self.whole.restrict(self.starts[index], self.window)

    def certify(
        self, index: jax.Array, weights: jax.Array, dual: jax.Array, *, exact_sums: bool = False
    ) -> WindowBounds:
        """Returns the bounds that weights and a dual point prove for one window."""
        problem = self.problem(index)
        weights = certificates.feasible_weights(problem, weights)
        losses = certificates.sample_losses(problem, weights, self.row_sizes, exact_sums=exact_sums)
        upper = base.total(losses) + certificates.penalty(problem.l2, weights, 1)
        lower = certificates.lower_bound(problem, dual, self.row_sizes, exact_sums=exact_sums)
        return WindowBounds(lower, upper, weights)


class _NewtonState(NamedTuple):
    """For some windows: their iterates, their best bounds, and their latest step's gaps."""

    variables: jax.Array
    intervals: WindowBounds
    gaps: jax.Array
    steps: Index
    should_continue: Flag


class _Derivatives(NamedTuple):
    """A loss's gradient and Hessian in the weights."""

    gradient: jax.Array
    hessian: jax.Array


# Both take some windows' intervals, and their indices in the group.
IsLoose: TypeAlias = Callable[[WindowBounds, jax.Array], Array]
_Improve: TypeAlias = Callable[[WindowBounds, jax.Array], WindowBounds]


def group_size(segment: problem.SegmentData) -> int:
    """Returns how many windows to take at once: a power of two."""
    max_windows = MAX_WINDOWS
    if isinstance(segment.model.score_loss, PiecewiseLinear):
        max_windows //= 2
    numbers_per_window = max(segment.shape[0] * segment.longest // _BATCH, segment.size**2)
    size = max(min(max_windows, _GROUP_NUMBERS // numbers_per_window), 1)
    return 2 ** (size.bit_length() - 1)


def refine(
    segment: problem.SegmentData,
    first: Index,
    anchor: jax.Array,
    gap: jax.Array,
    known: WindowBounds,
    is_loose: IsLoose,
) -> tuple[WindowBounds, jax.Array]:
    """Tightens a group of windows by a solve on one of them.

    Args:
        segment: The segment's problems.
        first: The group's first window.
        anchor: The index in the group of the window to solve.
        gap: Each solve aims well within this.
        known: The group's bounds so far.
        is_loose: Says which windows need more work.

    Returns:
        The new bounds, and whether the loss turned out not to be convex.
    """
    size = len(known.lower)
    length = min(segment.longest + size - 1, segment.capacity)
    offset = jnp.minimum(first, segment.capacity - length)
    whole, row_sizes = segment.cut(offset, length)
    group = _Neighbours(whole, row_sizes, first - offset + jnp.arange(size), segment.window)
    start = segment.initial_weights()
    best, point = interior_point.iterate(group.problem(anchor), Goal(gap / 16), start)
    of_anchor = group.certify(anchor, best.weights, best.dual, exact_sums=True)
    of_anchor = pytrees.take(known, anchor).merge(of_anchor)
    known = jax.tree.map(lambda values, value: values.at[anchor].set(value), known, of_anchor)

    if isinstance(whole.loss, PiecewiseLinear):
        improve = _improve_near_kinks(group, best, Goal(gap / 2), start)
    else:
        improve = _improve_by_newton(group, anchor, point, is_loose)

    def improve_if_loose(batch: tuple[WindowBounds, jax.Array]) -> WindowBounds:
        """Improves a batch of windows, unless all are tight."""
        return jax.lax.cond(is_loose(*batch).any(), improve, lambda intervals, _: intervals, *batch)

    batch_size = size
    if hardware.current().sequential:
        batch_size = min(_BATCH, size)
    batches = jax.tree.map(
        lambda x: x.reshape(-1, batch_size, *x.shape[1:]), (known, jnp.arange(size))
    )
    by_batch = jax.lax.map(improve_if_loose, batches)
    intervals = jax.tree.map(lambda x: x.reshape(size, *x.shape[2:]), by_batch)
    return intervals, certificates.violates_convexity(group.problem(anchor), best.weights)


def _improve_by_newton(
    group: _Neighbours, anchor: jax.Array, point: interior_point.Point, is_loose: IsLoose
) -> _Improve:
    """Prepares Newton's steps from the anchor's point, with each window's Hessian there."""
    rows = design.for_small_products(design.as_dense(group.whole.rows))
    whole = dataclasses.replace(group.whole, rows=rows)
    group = group._replace(whole=whole)
    weights_of = functools.partial(interior_point.weights_of, whole)

    def dual_at(scores: jax.Array) -> jax.Array:
        return whole.loss.dual_at(scores, whole.labels)

    scores = rows.scores(weights_of(point.variables))
    first_dual, dual_change = jax.linearize(dual_at, scores)
    derivatives = _differentiate_windows(group, anchor, scores)

    @jax.vmap
    def dual_and_gradient(index: jax.Array, variables: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a window's dual point and gradient at its own iterate."""
        dual = dual_at(rows.scores(weights_of(variables)))
        return dual, group.problem(index).dual_gradient(dual)

    @jax.vmap
    def step(
        index: jax.Array, before: jax.Array, dual: jax.Array, gradient: jax.Array
    ) -> tuple[jax.Array, WindowBounds]:
        """Takes one Newton step for a window, and certifies it."""
        gradient = interior_point.lagrangian_gradient(whole, point, before, gradient)
        solve_newton = interior_point.newton_solver(whole, point, derivatives.hessian[index])
        after = before - solve_newton(gradient)
        dual += dual_change(rows.scores(weights_of(after) - weights_of(before)))
        return after, group.certify(index, weights_of(after), dual)

    def improve(known: WindowBounds, indices: jax.Array) -> WindowBounds:
        """Steps these windows for as long as a loose one keeps closing its gap."""

        def repeat(values: jax.Array) -> jax.Array:
            return jnp.broadcast_to(values, (len(indices), *values.shape))

        def advance(state: _NewtonState) -> _NewtonState:
            """Steps all the windows once."""
            dual, gradient = loops.choose(
                state.steps == 0,
                lambda: (repeat(first_dual), derivatives.gradient[indices]),
                lambda: dual_and_gradient(indices, state.variables),
            )
            variables, new = step(indices, state.variables, dual, gradient)
            intervals = state.intervals.merge(new)
            gaps = new.upper - new.lower
            # The first steps may be far off, and still be on their way.
            closing = (gaps < state.gaps / 2) | (state.steps < 2)
            worthwhile = jnp.any(is_loose(intervals, indices) & closing)
            should_continue = worthwhile & (state.steps < _MAX_NEWTON_STEPS)
            return _NewtonState(variables, intervals, gaps, state.steps + 1, should_continue)

        state = _NewtonState(
            repeat(point.variables), known, gaps=known.upper, steps=0, should_continue=True
        )
        return loops.iterate_while(lambda state: state.should_continue, advance, state).intervals

    return improve


def _differentiate_windows(
    group: _Neighbours, anchor: jax.Array, scores: jax.Array
) -> _Derivatives:
    """Computes each window's gradient and Hessian at the scores.

    They are the anchor's, plus a cumulative sum over the samples that enter and leave. Any rounding
    in that only makes a step less good.
    """
    whole = group.whole
    rows = design.as_dense(whole.rows)
    of_anchor = group.problem(anchor)
    slopes = whole.loss.gradient(scores, whole.labels)
    curvatures = whole.loss.curvature(scores, whole.labels)

    def differentiate_samples(samples: jax.Array) -> _Derivatives:
        """Returns each of these samples' own derivatives."""
        z = rows.matrix[samples]
        slope = whole.weigh(slopes)[..., samples]
        curvature = whole.weigh(curvatures)[..., samples]
        hessians = jnp.einsum("klp,pi,pj->pkilj", curvature, z, z, precision=numerics.precision())
        gradients = slope.T[:, :, None] * z[:, None]
        num_weights = len(slope) * z.shape[1]
        return _Derivatives(gradients, hessians.reshape(len(z), num_weights, num_weights))

    def slide(at_anchor: jax.Array, entering: jax.Array, leaving: jax.Array) -> jax.Array:
        """Derives every window's sum from the anchor's."""
        # As a product with a triangle of ones, since there are few terms and they are long.
        triangle = jnp.tri(len(entering))
        totals = jnp.tensordot(triangle, entering - leaving, 1, precision=numerics.precision())
        return (at_anchor - totals[anchor])[None] + totals

    at_anchor = _Derivatives(
        rows.correlate(of_anchor.weigh(slopes)), rows.hessian(of_anchor.weigh(curvatures))
    )
    entering = differentiate_samples(group.starts + group.window - 1)
    leaving = differentiate_samples(jnp.maximum(group.starts - 1, 0))
    return jax.tree.map(slide, at_anchor, entering, leaving)


def _improve_near_kinks(group: _Neighbours, anchor: Best, goal: Goal, start: jax.Array) -> _Improve:
    """Prepares to solve each window as if only the samples nearest a kink change slope."""
    whole = group.whole
    loss = whole.piecewise_loss
    rows = design.as_dense(whole.rows)
    scores = rows.scores(anchor.weights)

    # A sample is near a kink if its largest margin leads the others by little.
    margins = loss.margins(scores, whole.labels)
    others = jax.nn.one_hot(margins.argmax(axis=0), len(margins), axis=0) == 0
    leads = margins.max(axis=0) - margins.max(axis=0, where=others, initial=-jnp.inf)
    leads = leads.reshape(-1, scores.shape[1]).min(axis=0)
    samples = jnp.arange(len(leads)) - group.starts[0]
    span = group.window + len(group.starts) - 1
    in_use = (whole.sample_weights > 0) & (samples >= 0) & (samples < span)
    count = min(max(_MIN_NEAR_KINK, _NEAR_KINK_PER_WEIGHT * start.size), len(leads))
    near = jnp.argsort(jnp.where(in_use, leads, jnp.inf))[:count]
    dual = loss.dual_at(scores, whole.labels)

    @jax.vmap
    def solve(index: jax.Array) -> WindowBounds:
        """Solves one window's small problem, and certifies it on all its samples."""
        problem = group.problem(index)
        far = dataclasses.replace(problem, sample_weights=problem.sample_weights.at[near].set(0))
        small = dataclasses.replace(
            problem,
            rows=design.DenseRows(rows.matrix[near]),
            labels=whole.labels[..., near],
            sample_weights=problem.sample_weights[near],
            linear_term=far.dual_gradient(dual),
            offset=far.total(loss.dual_value(dual, whole.labels)),
        )
        best, _ = interior_point.iterate(small, goal, anchor.weights, _MAX_SMALL_STEPS)
        return group.certify(index, best.weights, dual.at[:, near].set(best.dual))

    return lambda known, indices: known.merge(solve(indices))
