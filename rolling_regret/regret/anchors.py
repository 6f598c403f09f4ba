"""Walks along a segment, and places anchors until the parabolas have made every window tight.

Each round takes the next few groups of loose windows, moves their anchors by Newton's method, and
bounds them. Windows that stay loose are taken again in narrower groups, down to one window.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret._core import hardware
from rolling_regret.domains import quadratic
from rolling_regret.losses import base
from rolling_regret.regret import bounds as bounds_lib
from rolling_regret.regret.solvers import certificates, design, parabolas, problem
from rolling_regret.regret.solvers.parabolas import Block, Expansion, Group

_GROUPS = 8
_WINDOWS_PER_GROUP = 16  # A group's windows may differ in one sample out of so many.
_MOST_WEIGHTS, _MOST_SQUARES = 256, 2**25
_MOST_NEWTON_STEPS = 12
_NEAR = 0.3  # An anchor stays, once moving it gains this share of what its windows' steps do.
_FREE_ROUNDS, _LEAST_SETTLED = 16, 2  # After those, an anchor must settle so many on average.


class _Walk(NamedTuple):
    """Per window: bounds, the weights of the upper one, and the widest group it may still be in."""

    lower: jax.Array
    upper: jax.Array
    weights: jax.Array
    widest: jax.Array


class _Progress(NamedTuple):
    """Where the walk is, the next new group's width and anchor, and the totals so far."""

    first: Any
    width: Any
    anchor: jax.Array
    rounds: Any
    settled: Any
    breach: Any


def suits(segment: problem.SegmentData) -> bool:
    """Whether the loss has parabolas, and their sums cost less than solving the windows would."""
    return (
        isinstance(segment.model.score_loss, base.Curved)
        and isinstance(segment.rows, design.DenseRows)
        and segment.size <= _MOST_WEIGHTS
        and segment.longest * segment.shape[1] ** 2 <= _MOST_SQUARES
    )


@hardware.certifying_jit()
def walk(
    segment: problem.SegmentData,
    bounds: bounds_lib.Bounds,
    tolerance: bounds_lib.Tolerance,
    budget: Any,
) -> bounds_lib.Tightened:
    """Brings the windows within the tolerance, in at most `budget` rounds.

    It leaves off where anchors settle hardly any windows, as solving them is then quicker.
    """
    total, dtype = len(bounds.lower), bounds.lower.dtype
    rows: Any = segment.rows
    squares = design.squares(rows.matrix.astype(dtype))
    widest = max(segment.longest // _WINDOWS_PER_GROUP, 2)
    span = min(_GROUPS * widest, total)
    length = min(segment.longest + span - 1, total)

    def is_loose(own: _Walk, wanted: bounds_lib.Tolerance, rounding: jax.Array) -> jax.Array:
        now = bounds._replace(upper=own.upper, rounding=rounding)
        return own.upper - own.lower > wanted.allowed(now, jnp)

    def unfinished(carry: tuple[_Walk, _Progress]) -> jax.Array:
        now = carry[1]
        worthwhile = now.rounds < _FREE_ROUNDS + now.settled // (_GROUPS * _LEAST_SETTLED)
        return (now.first < total) & (now.rounds < budget) & worthwhile & ~now.breach

    def one_round(carry: tuple[_Walk, _Progress]) -> tuple[_Walk, _Progress]:
        state, now = carry
        begin, offset = jnp.minimum(now.first, total - span), jnp.minimum(now.first, total - length)
        part = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=begin, slice_size=span)
        own, rounding = jax.tree.map(part, (state, bounds.rounding))
        losses, floors = (part(x, axis=1) for x in tolerance[:2])
        wanted = bounds_lib.Tolerance(losses, floors, tolerance.rtol)
        groups = _next_groups(own.widest, now.width)
        middles = groups.first + groups.count // 2
        is_new = own.widest[middles] > widest
        starts = jnp.where(is_new[:, None], now.anchor[None], own.weights[middles])
        gaps = jnp.maximum(wanted.least(), rounding)[middles]

        whole, row_sizes = segment.cut(offset, length, dtype)
        block = Block(whole, row_sizes.astype(dtype), squares.cut(offset, length), segment.window)
        placed = groups._replace(first=groups.first + begin - offset)
        near, trials = _anchored(block, placed, starts.reshape(-1, *segment.shape), gaps, widest)
        found = _bounded(block, placed, near, trials)

        new = _including(own, groups, *found)
        new = new._replace(widest=jnp.where(is_loose(new, wanted, rounding), new.widest, 0))
        fresh = (own.widest > widest) & (new.widest <= widest)
        failed = jnp.sum(fresh & (new.widest > 0)) / jnp.maximum(fresh.sum(), 1)
        state = jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, begin, 0), state, new
        )
        latest = near.anchor[-1].ravel()
        return state, _Progress(
            _first_flagged(state.widest > 0),
            jnp.clip(
                now.width * jnp.where(fresh.any(), 1.5 - 2.5 * failed.clip(0, 0.4), 1), 1, most
            ),
            jnp.where(jnp.isfinite(latest).all(), latest, now.anchor),
            now.rounds + 1,
            now.settled + jnp.sum((own.widest > 0) & (new.widest == 0)),
            certificates.breaks_promises(whole, near.anchor[0]),
        )

    most = jnp.clip(segment.window // 4, 1, widest)
    start = segment.start().ravel().astype(dtype)
    state = _Walk(bounds.lower, bounds.upper, jnp.tile(start, (total, 1)), jnp.zeros(total, int))
    loose = is_loose(state, tolerance, bounds.rounding)
    state = state._replace(widest=jnp.where(loose, widest + 1, state.widest))
    now = _Progress(_first_flagged(loose), jnp.maximum(most / 2, 1), start, 0, 0, False)
    state, now = jax.lax.while_loop(unfinished, one_round, (state, now))
    found = bounds.including(state.lower, state.upper)
    return bounds_lib.Tightened(
        found, state.weights.reshape(-1, *segment.shape), now.rounds, now.breach
    )


def _first_flagged(flags: jax.Array) -> jax.Array:
    return jnp.where(flags, jnp.arange(len(flags)), len(flags)).min()


def _next_groups(widest: jax.Array, width: jax.Array) -> Group:
    """Groups that each begin and end with a loose window. If those run out, the last repeats."""
    places = jnp.arange(len(widest))

    def following(last: Group, _: None) -> tuple[Group, Group]:
        first = _first_flagged((widest > 0) & (places >= last.first + last.count))
        end = first + jnp.minimum(widest.at[first].get(mode="clip"), width.astype(int))
        group = Group(first, jnp.where((widest > 0) & (places < end), places, 0).max() + 1 - first)
        group = Group(
            *(jnp.where(first < len(widest), *pair) for pair in zip(group, last, strict=True))
        )
        return group, group

    return jax.lax.scan(following, Group(*jnp.zeros(2, int)), length=_GROUPS)[1]


def _anchored(
    block: Block, groups: Group, starts: jax.Array, gaps: jax.Array, widest: int
) -> tuple[Expansion, jax.Array]:
    """The sums at anchors near the groups' optima, and each window's Newton point from there."""
    whole = block.whole
    members = jnp.arange(widest)[None] < groups.count[:, None]
    expand = jax.vmap(functools.partial(parabolas.expansion, block, widest=widest))

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        proposed, best, least, *_, steps = carry
        near = expand(groups, jax.vmap(certificates.feasible_weights, (None, 0))(whole, proposed))
        anchors = near.anchor.reshape(_GROUPS, -1)
        trials = _least_points(block, near, near.hessian)
        moves, slopes = trials - anchors[:, None], near.gradients + whole.l2 * anchors[:, None]
        move, slope = (x.mean(axis=1, where=members[..., None]) for x in (moves, slopes))
        gain, gains = -jnp.sum(move * slope, axis=-1), -jnp.sum(moves * slopes, axis=-1)
        value = near.losses.mean(axis=1, where=members) + whole.l2 / 2 * jnp.sum(anchors**2, -1)
        fell = value <= least + gaps / 16
        stays = fell & (gain <= jnp.maximum(_NEAR * gains.max(axis=1), gaps / 4))
        # A step that raised the objective is shortened, from the best anchor so far.
        best = jnp.where(fell[:, None], anchors, best)
        proposed = jnp.where(fell[:, None], anchors + move, best + (anchors - best) / 4)
        least = jnp.where(fell, value, least)
        return proposed.reshape(starts.shape), best, least, near, trials, stays.all(), steps + 1

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        return ~carry[-2] & (carry[-1] < _MOST_NEWTON_STEPS)

    near = jax.tree.map(jnp.zeros_like, jax.eval_shape(expand, groups, starts))
    known = (starts, starts.reshape(_GROUPS, -1), jnp.full_like(gaps, jnp.inf))
    return jax.lax.while_loop(unfinished, step, (*known, near, near.gradients, False, 0))[3:5]


def _least_points(block: Block, near: Expansion, hessians: jax.Array) -> jax.Array:
    """Where each window's quadratic with these Hessians is least, with the penalty."""
    l2, anchors = block.whole.l2, near.anchor.reshape(len(hessians), -1)
    hessians += l2 * jnp.eye(anchors.shape[1], dtype=anchors.dtype)[None]
    gradients = near.gradients + l2 * anchors[:, None]
    return quadratic.minimisers(hessians, gradients, anchors, block.whole.domain)


def _bounded(
    block: Block, groups: Group, near: Expansion, trials: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The windows' lower bounds, upper bounds and weights, each `(groups, widest, ...)`."""
    around = jax.vmap(parabolas.envelope, (None, 0, 0, 0))(block, groups, near, trials)
    weights = _least_points(block, near, around.hessians[:, 0])
    feasible = functools.partial(certificates.feasible_weights, block.whole)
    weights = jax.vmap(jax.vmap(feasible))(weights)
    return *jax.vmap(parabolas.bounds, (None, 0, 0, 0))(block, near, around, weights), weights


def _including(
    own: _Walk, groups: Group, lower: jax.Array, upper: jax.Array, weights: jax.Array
) -> _Walk:
    """With the groups' bounds. Their windows may next be in groups half as wide."""
    places = jnp.arange(len(own.lower))
    group = jnp.maximum(jnp.sum(places[None] >= groups.first[:, None], axis=0) - 1, 0)
    member = places - groups.first[group]
    inside = (member >= 0) & (member < groups.count[group])
    lower, upper, weights = (x.at[group, member].get(mode="clip") for x in (lower, upper, weights))
    better = inside & (upper < own.upper)
    return _Walk(
        jnp.where(inside, jnp.maximum(own.lower, lower), own.lower),
        jnp.where(better, upper, own.upper),
        jnp.where(better[:, None], weights, own.weights),
        jnp.where(inside, jnp.minimum(own.widest, groups.count[group]) // 2, own.widest),
    )
