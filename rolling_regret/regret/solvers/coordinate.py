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

from rolling_regret import fusion
from rolling_regret.regret.solvers.problem import Best, Goal, Problem

_ORDERS = 8
_LEAST_MOVE = 1e-6
_STRETCHES = 8  # Per pass. The mean is of the weights at their ends.
_PASSES_PER_ROUND = 3  # The first visits every sample, and the others those whose dual it moved.
_GAINS_LEFT = 2  # What is left to gain, in units of the latest round's gain.
_LOWER_IS_NEARER = 0.15  # And at most this share of the gap.
_MEAN_FADES = 0.5  # Per round.


class _Round(NamedTuple):
    """`gain` is by how much the latest round raised the lower bound."""

    iterate: "_Iterate"
    mean: jax.Array
    best: Best
    gain: jax.Array
    count: Any

    @property
    def estimate(self) -> jax.Array:
        rest = jnp.fmin(
            _GAINS_LEFT * self.gain, _LOWER_IS_NEARER * (self.best.upper - self.best.lower)
        )
        return self.best.lower + rest


class _Iterate(NamedTuple):
    """`duals` has a row per sample. `moved` says whose changed at its last visit."""

    weights: jax.Array
    duals: jax.Array
    moved: jax.Array


def solve(
    problem: Problem, goal: Goal, dual: jax.Array, most_rounds: int, lower_only: Any
) -> tuple[Best, jax.Array]:
    """The best bounds that were reached from any dual point, and an estimate of the optimum.

    If it is `lower_only` that matters, it gives up once that has stalled short of the goal.
    """
    loss, labels, counts, l2 = problem.loss, problem.labels, problem.counts, problem.l2
    matrix = problem.rows.matrix
    sizes = l2 / (counts * jnp.sum(matrix * matrix, axis=1) + 1e-6 * l2)
    rng = np.random.default_rng(0)
    orders = jnp.array([rng.permutation(len(counts)) for _ in range(_ORDERS)], jnp.int32)

    def one_pass(now: _Iterate, number: jax.Array) -> tuple[_Iterate, jax.Array]:
        order = orders[number % _ORDERS]
        wanted = jnp.where(number % _PASSES_PER_ROUND == 0, counts > 0, now.moved)[order]
        places, count = order[jnp.nonzero(wanted, size=len(order))[0]], wanted.sum()
        # Read from one array and written to another, as XLA would copy a shared one at each visit.
        olds = now.duals[places]

        def visit(
            turn: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            (weights, news), place, old = carry, places[turn], olds[turn]
            label, features = labels[..., place], matrix[place]
            new = loss.dual_step(old, jnp.matmul(weights, features), label, sizes[place])
            change = counts[place] / l2 * (loss.slope(new, label) - loss.slope(old, label))
            moves = (jnp.abs(new - old) > _LEAST_MOVE).any()
            weights = jax.lax.cond(
                moves, lambda w: w - jnp.outer(change, features), lambda w: w, weights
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

    def one_round(before: _Round) -> _Round:
        numbers = before.count * _PASSES_PER_ROUND + jnp.arange(_PASSES_PER_ROUND)
        now, means = jax.lax.scan(one_pass, before.iterate, numbers)
        share = jnp.where(before.count == 0, 1, 1 - _MEAN_FADES)
        mean = before.mean + share * (_mean(means) - before.mean)
        lower = problem.dual_objective(now.duals.T, -l2 * now.weights)
        found = Best(mean, problem.objective(mean, problem.rows.scores(mean)), now.duals.T, lower)
        return _Round(
            now, mean, before.best.improved(found), lower - before.best.lower, before.count + 1
        )

    def unfinished(now: _Round) -> jax.Array:
        stalled = (now.estimate < goal.enough) & (now.gain < goal.gap)
        done = problem.is_met(goal, now.best) | (lower_only & stalled) | (now.count >= most_rounds)
        return ~done | (now.count == 0)

    dual = loss.feasible(dual)
    weights = -problem.dual_gradient(dual) / l2
    unknown = Best(weights, jnp.inf + l2, dual, problem.dual_objective(dual, -l2 * weights))
    first = _Round(_Iterate(weights, dual.T, counts > 0), weights, unknown, jnp.inf + l2, 0)
    end = jax.lax.while_loop(unfinished, one_round, first)
    return end.best, end.estimate


def _mean(stack: jax.Array) -> jax.Array:
    return sum(stack[1:], stack[0]) / len(stack)  # As arrays, which XLA vectorises.
