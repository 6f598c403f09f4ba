"""Lazy updates on dense rows, for the hinge loss, whose gradient is zero on most samples.

While the gradient stays zero, momentum carries the weights along one line. Scoring a sample then
takes two products and writes nothing. Pending steps are taken in closed form at the next mistake.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import numerics, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan.engines import dense
from rolling_regret.scan.state import RunState, flush
from rolling_regret.scan.step import Outputs

_MOST_IDLE = 2**22  # Floats count them, so they are taken well before 2^24.


class _Carry(NamedTuple):
    """`drift` is the first idle step, if `known`. It is worked out only when it is needed."""

    params: jax.Array
    opt_state: PyTree
    idle: jax.Array
    drift: jax.Array
    known: jax.Array


@dataclasses.dataclass(frozen=True)
class LazyUpdates(dense.Dense):
    """The carry is the state, with one number of idle steps for all the weights."""

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> RunState:
        if state.idle is not None and (state.idle == state.idle[0]).all():
            return state._replace(idle=state.idle[0])
        return flush(state, recipe)._replace(idle=jnp.zeros((), state.params.dtype))

    def unpack(self, carry: RunState) -> RunState:
        return pytrees.copy(carry._replace(idle=jnp.full(carry.params.shape[-1], carry.idle)))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: RunState,
        block: dense.Block,
        loop: dense.Loop,
    ) -> tuple[RunState, Outputs]:
        assert loop.branches, "This saves nothing where both sides of a branch are computed."
        return _scan(recipe.build(), model, carry, block, loop)


def _scan(
    optimizer: Any, model: Any, state: RunState, block: dense.Block, loop: dense.Loop
) -> tuple[RunState, Outputs]:
    zeros = jnp.zeros_like(state.params)

    def with_drift(now: _Carry) -> _Carry:
        drift, _ = optimizer.skip(zeros, now.opt_state, jnp.ones_like(now.idle))
        return now._replace(drift=drift, known=jnp.array(True))

    def learn(now: _Carry, slope: jax.Array, features: jax.Array) -> _Carry:
        params = now.params + optimizer.coast(now.idle) * now.drift
        _, opt_state = optimizer.skip(now.params, now.opt_state, now.idle)
        updates, opt_state = optimizer.update(jnp.outer(slope, features), opt_state, params)
        return _Carry(params + updates, opt_state, 0 * now.idle, now.drift, jnp.array(False))

    def wait(now: _Carry, counts: jax.Array) -> _Carry:
        def tick(leaf: jax.Array) -> Any:
            return leaf if leaf.ndim else jnp.where(counts, optax.safe_increment(leaf), leaf)

        return now._replace(opt_state=jax.tree.map(tick, now.opt_state), idle=now.idle + counts)

    def step(now: _Carry, row: dense.Block) -> tuple[_Carry, Outputs]:
        features, real = row.features.astype(zeros.dtype), row.action != dense.PAD

        def product(wanted: jax.Array, weights: jax.Array) -> jax.Array:
            return jax.lax.cond(
                wanted,
                lambda: numerics.product(weights, features),
                lambda: zeros[:, 0],
            )

        moving = real & (now.idle > 0)
        now = jax.lax.cond(moving & ~now.known, with_drift, lambda now: now, now)
        scores = product(real, now.params) + optimizer.coast(now.idle) * product(moving, now.drift)
        loss, prediction, slope, aux, _ = model.evaluate_scores(scores, row.labels, row.weights)
        counts = row.action == dense.LEARN
        due = counts & ((slope != 0).any() | (now.idle >= _MOST_IDLE))
        now = jax.lax.cond(
            due, lambda now: learn(now, slope, features), lambda now: wait(now, counts), now
        )
        return now, Outputs(loss, prediction, aux)

    first = _Carry(state.params, state.opt_state, state.idle, zeros, jnp.array(False))
    end, outputs = loop.scan(step, first, block)
    return state._replace(params=end.params, opt_state=end.opt_state, idle=end.idle), outputs
