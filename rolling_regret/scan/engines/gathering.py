"""The scan over sparse rows for a rule that must see a whole sample at once, such as a mixture.

A step gathers all that the state holds for the sample's features, brings it up to date, takes the
ordinary step on that narrow model, and scatters the result back. Rows are padded to the longest
in their block, so where chunks end can change how sums are rounded.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks, pytrees
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.pytrees import PyTree
from rolling_regret.scan import step
from rolling_regret.scan.engines import base, dense, sparse
from rolling_regret.scan.state import RunState

_BLOCK_ROWS, _LEAST_ENTRIES = 256, 64


class Block(NamedTuple):
    """Samples as entries of one length. Padding points at a spare last row of the table."""

    columns: Any
    values: Any
    labels: Any
    weights: Any
    action: Any


class _Carry(NamedTuple):
    """`clock` counts the samples since `pack`. In `rest`, what the table holds has no columns."""

    table: Any
    clock: jax.Array
    rest: RunState


@dataclasses.dataclass(frozen=True)
class Gathering(base.Engine):
    """For a rule that can `skip`, and a model with a separable loss."""

    period = sparse.Sparse.period

    def pack(self, recipe: optimizers.Recipe, state: RunState) -> _Carry:
        return _pack(state)

    def unpack(self, carry: _Carry) -> RunState:
        learner, updated_at = _from_fields(carry.table[:-1].T, carry.rest[:2])
        idle = carry.clock - updated_at[0]
        return pytrees.copy(_holding(carry.rest, learner)._replace(idle=idle))

    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[Block, slice]]:
        features, labels, weights = chunks.parts(chunk)
        action = np.where(learn, dense.LEARN, dense.SCORE).astype(np.int32)
        padded = functools.partial(chunks.padded, length=_BLOCK_ROWS)
        for first in range(0, len(learn), _BLOCK_ROWS):
            part = slice(first, first + _BLOCK_ROWS)
            filled, length = np.diff(features.indptr[first:][: _BLOCK_ROWS + 1]), _LEAST_ENTRIES
            while length < filled.max():  # Few lengths, as each is compiled anew.
                length *= 4
            entries = sparse.entries(features, features.indptr[:-1][part], padded(filled), length)
            rest = jax.tree.map(padded, pytrees.take((labels, weights, action), part))
            yield Block(*entries, *rest), slice(len(filled))

    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: _Carry,
        block: Block,
        loop: base.Loop,
    ) -> tuple[_Carry, step.Outputs]:
        optimizer: Any = recipe.build()
        narrow = dataclasses.replace(model, num_features=block.columns.shape[1])  # type: ignore[type-var]

        def act(now: _Carry, row: Block) -> tuple[_Carry, step.Outputs]:
            old, learner = gathered(optimizer, now, row.columns)
            sample = models.Sample(row.values, row.labels, None, row.weights)
            learner, outputs = step.learn(optimizer, narrow, learner, sample)
            new, hollow = _to_fields(learner, now.rest[:2], jnp.full_like(old[-1:], now.clock + 1))
            learns = row.action == dense.LEARN
            new, hollow = jax.tree.map(
                lambda x, y: jnp.where(learns, x, y) if x.size else y,
                (new, hollow),
                (old, now.rest[:2]),
            )
            table = sparse.scatter(now.table, row.columns, new.T, loop.branches)
            return _Carry(table, now.clock + learns, _holding(now.rest, hollow)), outputs

        end, outputs = loop.scan(act, carry._replace(rest=carry.rest._replace(key=None)), block)
        return end._replace(rest=end.rest._replace(key=carry.rest.key)), outputs


def gathered(optimizer: Any, carry: _Carry, columns: jax.Array) -> tuple[jax.Array, PyTree]:
    """These features' fields as they are stored, and their current `(params, opt_state)`."""
    fields = jax.lax.optimization_barrier(carry.table.at[columns].get(mode="promise_in_bounds").T)
    learner, updated_at = _from_fields(fields, carry.rest[:2])
    return fields, optimizer.skip(*learner, carry.clock - updated_at)


@jax.jit
def _pack(state: RunState) -> _Carry:
    width = state.params.shape[-1]
    like = jax.tree.map(lambda x: x[..., :0] if x.shape[-1:] == (width,) else x, state[:2])
    updated_at = jnp.zeros_like(state.params[0]) if state.idle is None else -state.idle
    fields, hollow = _to_fields(state[:2], like, updated_at[None])
    table = jnp.pad(fields.T, ((0, 1), (0, 0)))
    return _Carry(table, jnp.zeros((), table.dtype), _holding(state, hollow))


def _holding(state: RunState, learner: PyTree) -> RunState:
    return RunState(learner[0], learner[1], state.key, None)


def _to_fields(learner: PyTree, like: PyTree, updated_at: jax.Array) -> tuple[jax.Array, PyTree]:
    """The leaves that are hollow in `like`, stacked as `(fields, features)`; and the others."""
    pairs = zip(jax.tree.leaves(learner), jax.tree.leaves(like), strict=True)
    rows = [leaf.reshape(-1, leaf.shape[-1]) for leaf, shell in pairs if not shell.size]
    rest = jax.tree.map(lambda leaf, shell: leaf if shell.size else shell, learner, like)
    return jnp.concatenate([*rows, updated_at]), rest


def _from_fields(fields: jax.Array, hollow: PyTree) -> tuple[PyTree, jax.Array]:
    leaves, structure = jax.tree.flatten(hollow)
    filled, first = [], 0
    for leaf in leaves:
        count = 0 if leaf.size else int(np.prod(leaf.shape[:-1]))
        filled.append(
            fields[first : first + count].reshape(*leaf.shape[:-1], -1) if count else leaf
        )
        first += count
    return jax.tree.unflatten(structure, filled), fields[-1:]
