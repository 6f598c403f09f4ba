"""Dual coordinate ascent, for many weights with a penalty and no domain.

With a penalty, a dual point determines the weights: they are minus its gradient over the penalty.
So the method visits the samples in a scrambled order, gives each the best dual for the weights of
the moment, and corrects the weights by that change (Shalev-Shwartz and Zhang, 2013). The lower
bound rises within a few passes. The weights jitter, so the upper bound comes from their mean.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import fusion, numerics
from rolling_regret.regret.solvers import design
from rolling_regret.regret.solvers.arrays import Index
from rolling_regret.regret.solvers.problem import Best, Goal, Problem, Solution, Start

_ORDERS = 8  # The passes cycle through so many scrambled orders.
_MIN_MOVE = 1e-6  # A dual that would change by less stays.
_STRETCHES = 8  # Per pass. The mean is of the weights at their ends.
_PASSES_PER_ROUND = 3  # The first visits every sample, and the others those whose dual it moved.
_GAINS_LEFT = 4  # What the lower bound has left to gain, in units of the latest pass's gain.
_MAX_LEFT = 0.25  # And at most this share of the bound.
_MEAN_FADES = 0.8  # Per pass.


class _Iterate(NamedTuple):
    """`duals` has a row per sample. `moved` says whose changed at its last visit."""

    weights: jax.Array
    duals: jax.Array
    moved: jax.Array


class _AscentState(NamedTuple):
    """`mean` is the weights' fading mean, and `gain` is the latest pass's rise in the bound."""

    iterate: _Iterate
    mean: jax.Array
    best: Best
    gain: jax.Array
    passes: Index


class _PassState(NamedTuple):
    """The weights within a pass, and its duals in the order of their visits."""

    weights: jax.Array
    duals: jax.Array


def solve(problem: Problem, goal: Goal, start: Start, max_passes: int) -> Solution:
    """Solves from the start's dual point, which determines the weights."""
    l2 = problem.l2
    sample_weights = problem.sample_weights
    matrix = design.as_dense(problem.rows).matrix
    step_sizes = l2 / (sample_weights * jnp.sum(matrix * matrix, axis=1) + 1e-6 * l2)
    rng = np.random.default_rng(0)
    orders = jnp.array([rng.permutation(len(sample_weights)) for _ in range(_ORDERS)], jnp.int32)

    def advance(state: _AscentState) -> _AscentState:
        """Makes a pass, and updates the bounds."""
        order = orders[state.passes % _ORDERS]
        begins_round = state.passes % _PASSES_PER_ROUND == 0
        due = jnp.where(begins_round, sample_weights > 0, state.iterate.moved)
        iterate, pass_mean = _make_pass(problem, step_sizes, state.iterate, order, due)
        rate = jnp.maximum(1 - _MEAN_FADES, 1 / (state.passes + 1)).astype(l2.dtype)
        mean = state.mean + rate * (pass_mean - state.mean)
        lower = problem.dual_objective(iterate.duals.T, -l2 * iterate.weights)
        upper = jax.lax.cond(
            ~goal.lower_only & ((state.passes + 1) % _PASSES_PER_ROUND == 0),
            lambda: problem.objective(mean, problem.rows.scores(mean)),
            lambda: jnp.inf + l2,  # Infinity in the problem's type.
        )
        best = state.best.merge(Best(mean, upper, iterate.duals.T, lower))
        return _AscentState(iterate, mean, best, lower - state.best.lower, state.passes + 1)

    def should_continue(state: _AscentState) -> jax.Array:
        out_of_reach = state.best.lower + 2 * _GAINS_LEFT * state.gain < goal.enough
        stalled = out_of_reach & (state.gain < goal.gap)
        worthwhile = ~problem.is_met(goal, state.best) & ~(goal.lower_only & stalled)
        return worthwhile & (state.passes < max_passes)

    dual = problem.loss.feasible(jnp.asarray(start.dual))
    weights = -problem.dual_gradient(dual) / l2
    best = Best(weights, jnp.inf + l2, dual, problem.dual_objective(dual, -l2 * weights))
    iterate = _Iterate(weights, dual.T, moved=sample_weights > 0)
    state = _AscentState(iterate, mean=weights, best=best, gain=jnp.inf + l2, passes=0)
    state = jax.lax.while_loop(should_continue, advance, state)
    gain_left = jnp.fmin(_GAINS_LEFT * state.gain, _MAX_LEFT * state.best.lower)
    estimate = jnp.fmin(state.best.lower + gain_left, state.best.upper)
    return Solution(state.best, estimate, start.step_size)


def _make_pass(
    problem: Problem, step_sizes: jax.Array, iterate: _Iterate, order: jax.Array, due: jax.Array
) -> tuple[_Iterate, jax.Array]:
    """Visits the samples that are `due`, in this order. Also returns the pass's mean weights."""
    loss = problem.loss
    matrix = design.as_dense(problem.rows).matrix
    due = due[order]
    (turns,) = jnp.nonzero(due, size=len(order))
    samples = order[turns]
    count = due.sum()
    # Read from one array and written to another, as XLA would copy a shared one at each visit.
    old_duals = iterate.duals[samples]

    def visit(turn: jax.Array, state: _PassState) -> _PassState:
        """Gives one sample its best dual, and corrects the weights."""
        sample = samples[turn]
        old = old_duals[turn]
        label = problem.labels[..., sample]
        # The row is read where it is used. XLA will not fuse a loop with independent copies.
        scores = numerics.product(state.weights, matrix[sample])
        new = loss.dual_step(old, scores, label, step_sizes[sample])
        scale = problem.sample_weights[sample] / problem.l2
        change = scale * (loss.slope(new, label) - loss.slope(old, label))
        moves = (jnp.abs(new - old) > _MIN_MOVE).any()
        weights = jax.lax.cond(
            moves, lambda w: w - jnp.outer(change, matrix[sample]), lambda w: w, state.weights
        )
        dual = jnp.where(moves, new, old)
        return _PassState(weights, jax.lax.dynamic_update_index_in_dim(state.duals, dual, turn, 0))

    def visit_stretch(state: _PassState, stretch: jax.Array) -> tuple[_PassState, jax.Array]:
        """Makes a part of the pass, as one kernel."""
        begin = stretch * count // _STRETCHES
        end = (stretch + 1) * count // _STRETCHES
        state = fusion.as_one_kernel(lambda x: jax.lax.fori_loop(begin, end, visit, x))(state)
        return state, state.weights

    state = _PassState(iterate.weights, old_duals)
    state, ends = jax.lax.scan(visit_stretch, state, jnp.arange(_STRETCHES))
    visited = jnp.where(jnp.arange(len(samples)) < count, samples, len(samples))
    duals = iterate.duals.at[visited].set(state.duals, mode="drop")
    return _Iterate(state.weights, duals, (duals != iterate.duals).any(axis=1)), _mean(ends)


def _mean(stack: jax.Array) -> jax.Array:
    return sum(stack[1:], stack[0]) / len(stack)  # As arrays, which XLA vectorises.
