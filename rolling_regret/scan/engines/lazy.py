"""Lazy updates on dense rows, for the hinge loss, whose gradient is zero on most samples.

While the gradient stays zero, momentum carries the weights along one line. Scoring a sample then
takes two products and writes nothing. The pending steps are taken in closed form at the next
mistake.
"""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import numerics, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import step
from rolling_regret.scan.engines import dense
from rolling_regret.scan.state import RunState, flush

_MAX_PENDING_STEPS = 2**22  # Floats count them, so they are taken well before 2^24.


class _LazyState(NamedTuple):
    """The carry of the loop within a block.

    Attributes:
        params: The weights before the pending steps.
        opt_state: The optimizer's state before them. Only its counters are current.
        pending_steps: How many steps have been put off, the same for all the weights.
        direction: The first pending step, of which the others are multiples.
        has_direction: Whether `direction` is current. It is worked out only when it is needed.
    """

    params: jax.Array
    opt_state: PyTree
    pending_steps: jax.Array
    direction: jax.Array
    has_direction: jax.Array


@dataclasses.dataclass(frozen=True)
class LazyUpdates(dense.Dense):
    """Puts off the steps whose gradient is zero.

    The carry is the state, with one number of pending steps for all the weights.
    """

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> RunState:
        if state.idle is not None and (state.idle == state.idle[0]).all():
            return state._replace(idle=state.idle[0])
        return flush(state, recipe)._replace(idle=jnp.zeros((), state.params.dtype))

    def unpack(self, carry: RunState) -> RunState:
        per_feature = jnp.full(carry.params.shape[-1], carry.idle)
        return pytrees.copy(carry._replace(idle=per_feature))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: RunState,
        block: dense.Block,
        loop: dense.Loop,
    ) -> tuple[RunState, step.Outputs]:
        assert loop.branches, "This saves nothing where both sides of a branch are computed."
        # `engines.choose` picks this engine only for such a rule and such a model.
        rule = cast(optimizers.Rule, recipe.build())
        return _scan_lazily(rule, cast(linear.Linear, model), carry, block, loop)


def _scan_lazily(
    rule: optimizers.Rule,
    model: linear.Linear,
    carry: RunState,
    block: dense.Block,
    loop: dense.Loop,
) -> tuple[RunState, step.Outputs]:
    """Takes the steps of one block."""
    assert rule.skip is not None and rule.lazy_distance is not None
    take_zero_steps = rule.skip
    distance_after = rule.lazy_distance
    zeros = jnp.zeros_like(carry.params)

    def find_direction(state: _LazyState) -> _LazyState:
        direction, _ = take_zero_steps(zeros, state.opt_state, jnp.ones_like(state.pending_steps))
        return state._replace(direction=direction, has_direction=jnp.array(True))

    def product_if(is_needed: jax.Array, weights: jax.Array, features: jax.Array) -> jax.Array:
        return jax.lax.cond(
            is_needed, lambda: numerics.product(weights, features), lambda: zeros[:, 0]
        )

    def flush_and_learn(state: _LazyState, slope: jax.Array, features: jax.Array) -> _LazyState:
        params = state.params + distance_after(state.pending_steps) * state.direction
        _, opt_state = take_zero_steps(state.params, state.opt_state, state.pending_steps)
        updates, opt_state = rule.update(jnp.outer(slope, features), opt_state, params)
        return _LazyState(
            params=params + updates,
            opt_state=opt_state,
            pending_steps=0 * state.pending_steps,
            direction=state.direction,
            has_direction=jnp.array(False),
        )

    def put_off(state: _LazyState, is_learnt: jax.Array) -> _LazyState:
        def count_step(leaf: jax.Array) -> jax.Array:
            if leaf.ndim:  # Only the scalars are counters.
                return leaf
            return jnp.where(is_learnt, optax.safe_increment(leaf), leaf)

        return state._replace(
            opt_state=jax.tree.map(count_step, state.opt_state),
            pending_steps=state.pending_steps + is_learnt,
        )

    def take_step(state: _LazyState, row: dense.Block) -> tuple[_LazyState, step.Outputs]:
        features = row.features.astype(zeros.dtype)
        action = jnp.asarray(row.action)
        is_sample = action != dense.PAD
        has_moved = is_sample & (state.pending_steps > 0)
        state = jax.lax.cond(
            has_moved & ~state.has_direction, find_direction, lambda state: state, state
        )
        scores = product_if(is_sample, state.params, features)
        distance = distance_after(state.pending_steps)
        scores = scores + distance * product_if(has_moved, state.direction, features)
        evaluation = model.evaluate_scores(scores, row.labels, row.weights)

        slope = evaluation.gradient
        is_learnt = action == dense.LEARN
        is_due = is_learnt & ((slope != 0).any() | (state.pending_steps >= _MAX_PENDING_STEPS))
        state = jax.lax.cond(
            is_due,
            lambda state: flush_and_learn(state, slope, features),
            lambda state: put_off(state, is_learnt),
            state,
        )
        return state, step.to_outputs(evaluation)

    start = _LazyState(
        params=carry.params,
        opt_state=carry.opt_state,
        pending_steps=carry.idle,
        direction=zeros,
        has_direction=jnp.array(False),
    )
    end, outputs = loop.scan(take_step, start, block)
    carry = carry._replace(params=end.params, opt_state=end.opt_state, idle=end.pending_steps)
    return carry, outputs
