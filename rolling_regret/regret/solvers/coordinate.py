"""Dual coordinate ascent, for many weights with a penalty and no domain.

With a penalty, a dual point determines the weights: they are minus its gradient over the penalty.
So the method visits the samples in a scrambled order, gives each the best dual for the weights of
the moment, and corrects the weights by that change (Shalev-Shwartz and Zhang, 2013). The lower
bound rises within a few passes. The weights jitter, so the upper bound comes from their mean.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import fusion, numerics
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

_ORDERS = 8
_LEAST_MOVE = 1e-6
_STRETCHES = 8  # Per pass. The mean is of the weights at their ends.
_PASSES_PER_ROUND = 3  # The first visits every sample, and the others those whose dual it moved.
_GAINS_LEFT = 4  # What the lower bound has left to gain, in units of the latest pass's gain.
_MOST_LEFT = 0.25  # And at most this share of the bound.
_MEAN_FADES = 0.8  # Per pass.


class _AscentState(NamedTuple):
    """`gain` is by how much the latest pass raised the lower bound."""

    iterate: "_Iterate"
    mean: jax.Array
    best: Best
    gain: jax.Array
    passes: Any


class _Iterate(NamedTuple):
    """`duals` has a row per sample. `moved` says whose changed at its last visit."""

    weights: jax.Array
    duals: jax.Array
    moved: jax.Array


def solve(problem: Problem, goal: Goal, start: Start, most_passes: int) -> Solution:
    """From the start's dual point, which determines the weights."""
    loss = problem.loss
    labels = problem.labels
    sample_weights = problem.sample_weights
    l2 = problem.l2
    matrix = problem.rows.matrix
    sizes = l2 / (sample_weights * jnp.sum(matrix * matrix, axis=1) + 1e-6 * l2)
    rng = np.random.default_rng(0)
    orders = jnp.array([rng.permutation(len(sample_weights)) for _ in range(_ORDERS)], jnp.int32)

    def one_pass(now: _Iterate, number: jax.Array) -> tuple[_Iterate, jax.Array]:
        order = orders[number % _ORDERS]
        wanted = jnp.where(number % _PASSES_PER_ROUND == 0, sample_weights > 0, now.moved)[order]
        places, count = order[jnp.nonzero(wanted, size=len(order))[0]], wanted.sum()
        # Read from one array and written to another, as XLA would copy a shared one at each visit.
        olds = now.duals[places]

        def visit(
            turn: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            (weights, news), place, old = carry, places[turn], olds[turn]
            # The row is read where it is used. XLA will not fuse a loop with independent copies.
            label, scores = labels[..., place], numerics.product(weights, matrix[place])
            new = loss.dual_step(old, scores, label, sizes[place])
            change = sample_weights[place] / l2 * (loss.slope(new, label) - loss.slope(old, label))
            moves = (jnp.abs(new - old) > _LEAST_MOVE).any()
            weights = jax.lax.cond(
                moves, lambda w: w - jnp.outer(change, matrix[place]), lambda w: w, weights
            )
            return weights, jax.lax.dynamic_update_index_in_dim(
                news, jnp.where(moves, new, old), turn, 0
            )

        def stretch(carry: tuple[jax.Array, jax.Array], part: jax.Array) -> tuple[Any, jax.Array]:
            begin, end = part * count // _STRETCHES, (part + 1) * count // _STRETCHES
            carry = fusion.as_one_kernel(lambda x: jax.lax.fori_loop(begin, end, visit, x))(carry)
            return carry, carry[0]

        (weights, news), ends = jax.lax.scan(stretch, (now.weights, olds), jnp.arange(_STRETCHES))
        visited = jnp.where(jnp.arange(len(places)) < count, places, len(places))
        duals = now.duals.at[visited].set(news, mode="drop")
        return _Iterate(weights, duals, (duals != now.duals).any(axis=1)), _mean(ends)

    def advance(before: _AscentState) -> _AscentState:
        now, latest = one_pass(before.iterate, before.passes)
        mean = before.mean + jnp.maximum(1 - _MEAN_FADES, 1 / (before.passes + 1)).astype(
            l2.dtype
        ) * (latest - before.mean)
        lower = problem.dual_objective(now.duals.T, -l2 * now.weights)
        upper = jax.lax.cond(
            ~goal.lower_only & ((before.passes + 1) % _PASSES_PER_ROUND == 0),
            lambda: problem.objective(mean, problem.rows.scores(mean)),
            lambda: jnp.inf + l2,
        )
        best = before.best.improved(Best(mean, upper, now.duals.T, lower))
        return _AscentState(now, mean, best, lower - before.best.lower, before.passes + 1)

    def estimate(now: _AscentState) -> jax.Array:
        rest = jnp.fmin(_GAINS_LEFT * now.gain, _MOST_LEFT * now.best.lower)
        return jnp.fmin(now.best.lower + rest, now.best.upper)

    def unfinished(now: _AscentState) -> jax.Array:
        stalled = (now.best.lower + 2 * _GAINS_LEFT * now.gain < goal.enough) & (
            now.gain < goal.gap
        )
        return (
            ~problem.is_met(goal, now.best)
            & ~(goal.lower_only & stalled)
            & (now.passes < most_passes)
        )

    dual = loss.feasible(start.dual)
    weights = -problem.dual_gradient(dual) / l2
    unknown = Best(weights, jnp.inf + l2, dual, problem.dual_objective(dual, -l2 * weights))
    first = _AscentState(
        _Iterate(weights, dual.T, sample_weights > 0), weights, unknown, jnp.inf + l2, 0
    )
    end = jax.lax.while_loop(unfinished, advance, first)
    return Solution(end.best, estimate(end), start.size)


def _mean(stack: jax.Array) -> jax.Array:
    return sum(stack[1:], stack[0]) / len(stack)  # As arrays, which XLA vectorises.
