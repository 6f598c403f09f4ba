"""The scan over dense rows for the hinge loss, whose gradient is zero on most samples.

While the gradient stays zero, momentum carries the weights along one line. Scoring a sample then
takes two products and writes nothing. The idle steps are taken in closed form at the next mistake.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret.domains import PyTree
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import dense

_MOST_IDLE = 2**22  # Floats count them, so they are taken well before 2^24.


class _Carry(NamedTuple):
    """`drift` is the first idle step, if `known`. It is worked out only when it is needed."""

    params: jax.Array
    opt_state: PyTree
    idle: jax.Array
    drift: jax.Array
    known: jax.Array


def scan(
    recipe: optimizers.Recipe,
    model: linear.Linear,
    carry: tuple[jax.Array, PyTree, jax.Array],
    block: dense.Block,
    *,
    branch: bool,
) -> tuple[tuple[jax.Array, PyTree, jax.Array], tuple[jax.Array, jax.Array]]:
    """Runs one block from `(params, opt_state, idle)`, and returns its losses and predictions."""
    assert branch, "Coasting saves nothing where both sides of a branch are computed."
    optimizer: Any = recipe.build()
    loss, zeros = model.score_loss, jnp.zeros_like(carry[0])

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

    def step(now: _Carry, row: dense.Block) -> tuple[_Carry, tuple[jax.Array, jax.Array]]:
        features, real = row.features.astype(zeros.dtype), row.action != dense.PAD

        def product(wanted: jax.Array, weights: jax.Array) -> jax.Array:
            return jax.lax.cond(
                wanted,
                lambda: jnp.matmul(weights, features, precision="highest"),
                lambda: zeros[:, 0],
            )

        moving = real & (now.idle > 0)
        now = jax.lax.cond(moving & ~now.known, with_drift, lambda now: now, now)
        scores = product(real, now.params) + optimizer.coast(now.idle) * product(moving, now.drift)
        slope, counts = loss.gradient(scores, row.labels), row.action == dense.LEARN
        due = counts & ((slope != 0).any() | (now.idle >= _MOST_IDLE))
        now = jax.lax.cond(
            due, lambda now: learn(now, slope, features), lambda now: wait(now, counts), now
        )
        return now, (loss.value(scores, row.labels), loss.predict(scores))

    end, outputs = jax.lax.scan(step, _Carry(*carry, zeros, jnp.array(False)), block)
    return (end.params, end.opt_state, end.idle), outputs
