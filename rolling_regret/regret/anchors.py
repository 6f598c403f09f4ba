"""Walks along a segment, and places anchors until the parabolas have made every window tight.

Each round takes the next few groups of loose windows, moves their anchors by Newton's method, and
bounds them. Windows that stay loose are taken again in narrower groups, down to one window.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret._core import hardware, loops
from rolling_regret.domains import quadratic
from rolling_regret.losses import base
from rolling_regret.regret import bounds as bounds_lib
from rolling_regret.regret.solvers import certificates, design, neighbours, parabolas, problem
from rolling_regret.regret.solvers.arrays import Array, Flag, Index
from rolling_regret.regret.solvers.parabolas import Expansion, SharedRows, WindowGroup

_GROUPS = 8  # Per round.
_WINDOWS_PER_GROUP = 16  # A group's windows may differ in one sample out of so many.
# The tolerance grows with the window, and its optimum moves less. From this length, the first
# round tries to cover the whole segment, which has as many windows as a window has samples.
_LONG_WINDOW = 2**14
_MAX_WEIGHTS = 256
_MAX_SQUARES = 2**25  # The entries of all `z z^T` in a window.
_MAX_NEWTON_STEPS = 12
_NEAR = 0.3  # An anchor stays, once moving it gains this share of what its windows' steps do.
_FREE_ROUNDS = 16
_MIN_SETTLED = 2  # After the free rounds, an anchor must settle so many windows on average.


class _WindowState(NamedTuple):
    """What the walk knows of each window.

    Attributes:
        lower: The optimum is at least this.
        upper: The optimum is at most this.
        weights: The flat weights that attain `upper`.
        max_width: The widest group that the window may still be in. It is 0 once the window needs
            no more work, and more than any group's width before its first group.
    """

    lower: Array
    upper: Array
    weights: jax.Array
    max_width: jax.Array


class _Progress(NamedTuple):
    """The first loose window, the next new group's width and anchor, and the totals so far."""

    first: jax.Array
    width: jax.Array
    anchor: jax.Array
    rounds: Index
    settled: Index
    non_convex: Flag


class _AnchorState(NamedTuple):
    """Newton's method on each group's anchor.

    Attributes:
        proposal: The anchors to try next.
        best: The best anchors so far, flat.
        best_value: The mean objective of each group's windows at those.
        expansion: The sums at the latest anchors.
        trials: Each window's Newton point from there.
        converged: Whether all anchors may stay.
        steps: The number of steps so far.
    """

    proposal: jax.Array
    best: jax.Array
    best_value: jax.Array
    expansion: Expansion
    trials: jax.Array
    converged: Flag
    steps: Index


def suits(segment: problem.SegmentData) -> bool:
    """Says whether the loss has parabolas, and their sums cost less than solving the windows."""
    return (
        isinstance(segment.model.score_loss, base.Curved)
        and isinstance(segment.rows, design.DenseRows)
        and segment.size <= _MAX_WEIGHTS
        and segment.longest * segment.shape[1] ** 2 <= _MAX_SQUARES
    )


@hardware.certifying_jit()
def walk(
    segment: problem.SegmentData,
    bounds: bounds_lib.Bounds,
    tolerance: bounds_lib.Tolerance,
    budget: Index,
) -> bounds_lib.Tightening:
    """Brings the windows within the tolerance, in at most `budget` rounds.

    It leaves off where anchors settle hardly any windows, as solving them is then quicker.
    """
    total = len(bounds.lower)
    dtype = bounds.lower.dtype
    squares = design.squares(design.as_dense(segment.rows).matrix.astype(dtype))
    is_long = segment.longest >= _LONG_WINDOW
    max_width = max(segment.longest // (_GROUPS if is_long else _WINDOWS_PER_GROUP), 2)
    round_windows = min(_GROUPS * max_width, total)
    round_samples = min(segment.longest + round_windows - 1, total)
    max_new_width = jnp.clip(segment.window // 4, 1, max_width)

    def is_loose(state: _WindowState, tolerance: bounds_lib.Tolerance, rounding: Array) -> Array:
        current = bounds._replace(lower=state.lower, upper=state.upper, rounding=rounding)
        return tolerance.is_loose(current)

    def should_continue(carry: tuple[_WindowState, _Progress]) -> jax.Array:
        _, progress = carry
        earned_rounds = progress.settled // (_GROUPS * _MIN_SETTLED)
        worthwhile = progress.rounds < _FREE_ROUNDS + earned_rounds
        has_work = (progress.first < total) & (progress.rounds < budget)
        return has_work & worthwhile & ~progress.non_convex

    def play_round(carry: tuple[_WindowState, _Progress]) -> tuple[_WindowState, _Progress]:
        """Anchors and bounds the next groups of loose windows."""
        state, progress = carry
        first_window = jnp.minimum(progress.first, total - round_windows)
        first_sample = jnp.minimum(progress.first, total - round_samples)
        old, rounding = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, first_window, round_windows),
            (state, bounds.rounding),
        )
        round_tolerance = tolerance.cut(first_window, round_windows)

        # A group that was tried before starts from its middle window's weights.
        groups = _next_groups(old.max_width, progress.width)
        middles = groups.first + groups.width // 2
        is_new = old.max_width[middles] > max_width
        starts = jnp.where(is_new[:, None], progress.anchor[None], old.weights[middles])
        gaps = jnp.maximum(round_tolerance.min_gap(), rounding)[middles]

        whole, row_sizes = segment.cut(first_sample, round_samples, dtype)
        shared = SharedRows(
            whole, row_sizes.astype(dtype), squares.cut(first_sample, round_samples), segment.window
        )
        in_rows = groups._replace(first=groups.first + first_window - first_sample)
        starts = starts.reshape(-1, *segment.shape)
        expansion, trials = _place_anchors(shared, in_rows, starts, gaps, max_width)
        new = _merge_groups(old, groups, _bound_groups(shared, in_rows, expansion, trials))
        still_loose = is_loose(new, round_tolerance, rounding)
        new = new._replace(max_width=jnp.where(still_loose, new.max_width, 0))

        # New groups widen while their windows settle at the first try, and else they shrink.
        first_try = (old.max_width > max_width) & (new.max_width <= max_width)
        failure_rate = jnp.sum(first_try & (new.max_width > 0)) / jnp.maximum(first_try.sum(), 1)
        growth = jnp.where(first_try.any(), 1.5 - 2.5 * failure_rate.clip(0, 0.4), 1)

        state = jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, first_window, 0),
            state,
            new,
        )
        latest = expansion.anchor[-1].ravel()
        return state, _Progress(
            first=_first_true(state.max_width > 0),
            width=jnp.clip(progress.width * growth, 1, max_new_width),
            anchor=jnp.where(jnp.isfinite(latest).all(), latest, progress.anchor),
            rounds=progress.rounds + 1,
            settled=progress.settled + jnp.sum((old.max_width > 0) & (new.max_width == 0)),
            non_convex=certificates.violates_convexity(whole, expansion.anchor[0]),
        )

    start = segment.initial_weights().ravel().astype(dtype)
    weights = jnp.tile(start, (total, 1))
    state = _WindowState(bounds.lower, bounds.upper, weights, max_width=jnp.zeros(total, int))
    loose = is_loose(state, tolerance, bounds.rounding)
    state = state._replace(max_width=jnp.where(loose, max_width + 1, state.max_width))
    progress = _Progress(
        first=_first_true(loose),
        width=jnp.maximum(max_new_width / (1 if is_long else 2), 1),
        anchor=start,
        rounds=0,
        settled=0,
        non_convex=False,
    )
    state, progress = jax.lax.while_loop(should_continue, play_round, (state, progress))
    return bounds_lib.Tightening(
        bounds=bounds.narrow(state.lower, state.upper),
        weights=state.weights.reshape(-1, *segment.shape),
        solves=progress.rounds,
        non_convex=progress.non_convex,
    )


def _first_true(flags: Array) -> jax.Array:
    """Returns the index of the first true flag, or their number if none is true."""
    return jnp.where(flags, jnp.arange(len(flags)), len(flags)).min()


def _next_groups(max_width: jax.Array, width: jax.Array) -> WindowGroup:
    """Finds groups that begin and end with a loose window. If those run out, the last repeats."""
    indices = jnp.arange(len(max_width))

    def find_next(last: WindowGroup, _: None) -> tuple[WindowGroup, WindowGroup]:
        """Finds the group after the last."""
        first = _first_true((max_width > 0) & (indices >= last.first + last.width))
        limit = first + jnp.minimum(max_width.at[first].get(mode="clip"), width.astype(int))
        end = jnp.where((max_width > 0) & (indices < limit), indices, 0).max() + 1
        group = WindowGroup(first, end - first)
        group = jax.tree.map(lambda x, y: jnp.where(first < len(max_width), x, y), group, last)
        return group, group

    _, groups = jax.lax.scan(find_next, WindowGroup(*jnp.zeros(2, int)), length=_GROUPS)
    return groups


def _place_anchors(
    shared: SharedRows, groups: WindowGroup, starts: jax.Array, gaps: jax.Array, max_width: int
) -> tuple[Expansion, jax.Array]:
    """Returns the sums at anchors near the groups' optima, and each window's Newton point."""
    whole = shared.whole
    members = jnp.arange(max_width)[None] < groups.width[:, None]
    expand = jax.vmap(functools.partial(parabolas.expand, shared, max_width=max_width))

    def step(state: _AnchorState) -> _AnchorState:
        """Expands at the proposed anchors, and proposes the mean of their windows' steps."""
        feasible = jax.vmap(certificates.feasible_weights, (None, 0))(whole, state.proposal)
        expansion = expand(groups, feasible)
        anchors = expansion.anchor.reshape(_GROUPS, -1)
        trials = _minimise_quadratics(shared, expansion, expansion.hessian)
        moves = trials - anchors[:, None]
        slopes = expansion.gradients + whole.l2 * anchors[:, None]
        mean_move = moves.mean(axis=1, where=members[..., None])
        mean_slope = slopes.mean(axis=1, where=members[..., None])
        anchor_gain = -jnp.sum(mean_move * mean_slope, axis=-1)
        window_gains = -jnp.sum(moves * slopes, axis=-1)
        value = expansion.losses.mean(axis=1, where=members)
        value += whole.l2 / 2 * jnp.sum(anchors**2, -1)
        fell = value <= state.best_value + gaps / 16
        stays = fell & (anchor_gain <= jnp.maximum(_NEAR * window_gains.max(axis=1), gaps / 4))
        # A step that raised the objective is shortened, from the best anchor so far.
        best = jnp.where(fell[:, None], anchors, state.best)
        proposal = jnp.where(fell[:, None], anchors + mean_move, best + (anchors - best) / 4)
        return _AnchorState(
            best_value=jnp.where(fell, value, state.best_value),
            best=best,
            proposal=proposal.reshape(starts.shape),
            expansion=expansion,
            trials=trials,
            converged=stays.all(),
            steps=state.steps + 1,
        )

    def should_continue(state: _AnchorState) -> Flag:
        return jnp.logical_not(state.converged) & (state.steps < _MAX_NEWTON_STEPS)

    placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(expand, groups, starts))
    state = _AnchorState(
        proposal=starts,
        best=starts.reshape(_GROUPS, -1),
        best_value=jnp.full_like(gaps, jnp.inf),
        expansion=placeholder,
        trials=placeholder.gradients,
        converged=False,
        steps=0,
    )
    state = loops.iterate_while(should_continue, step, state)
    return state.expansion, state.trials


def _minimise_quadratics(
    shared: SharedRows, expansion: Expansion, hessians: jax.Array
) -> jax.Array:
    """Finds where each window's quadratic with these Hessians is least, with the penalty."""
    l2 = shared.whole.l2
    anchors = expansion.anchor.reshape(len(hessians), -1)
    hessians += l2 * jnp.eye(anchors.shape[1], dtype=anchors.dtype)[None]
    gradients = expansion.gradients + l2 * anchors[:, None]
    return quadratic.minimise_all(hessians, gradients, anchors, shared.whole.domain)


def _bound_groups(
    shared: SharedRows, groups: WindowGroup, expansion: Expansion, trials: jax.Array
) -> neighbours.WindowBounds:
    """Computes the windows' bounds and weights, each `(groups, max_width, ...)`."""
    envelope = jax.vmap(parabolas.enclose, (None, 0, 0, 0))(shared, groups, expansion, trials)
    weights = _minimise_quadratics(shared, expansion, envelope.lower.hessian)
    make_feasible = functools.partial(certificates.feasible_weights, shared.whole)
    weights = jax.vmap(jax.vmap(make_feasible))(weights)
    per_group = functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, None))
    whole = shared.whole
    count = len(shared.row_sizes)
    lower = per_group(parabolas.bound_below)(whole, expansion, envelope.lower, weights, count)
    upper = per_group(parabolas.bound_above)(whole, expansion, envelope.upper, weights, count)
    return neighbours.WindowBounds(lower, upper, weights)


def _merge_groups(
    state: _WindowState, groups: WindowGroup, by_group: neighbours.WindowBounds
) -> _WindowState:
    """Takes the groups' bounds. Their windows may next be in groups half as wide."""
    indices = jnp.arange(len(state.lower))
    group = jnp.maximum(jnp.sum(indices[None] >= groups.first[:, None], axis=0) - 1, 0)
    member = indices - groups.first[group]
    inside = (member >= 0) & (member < groups.width[group])
    new = jax.tree.map(lambda x: x.at[group, member].get(mode="clip"), by_group)
    better = inside & (new.upper < state.upper)
    half_width = jnp.minimum(state.max_width, groups.width[group]) // 2
    return _WindowState(
        lower=jnp.where(inside, jnp.maximum(state.lower, new.lower), state.lower),
        upper=jnp.where(better, new.upper, state.upper),
        weights=jnp.where(better[:, None], new.weights, state.weights),
        max_width=jnp.where(inside, half_width, state.max_width),
    )
