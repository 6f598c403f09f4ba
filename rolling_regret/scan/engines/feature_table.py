"""The layout in which the engines for sparse rows keep a run's state.

A feature's weights and optimizer state lie in one row of a table, and last in that row is the time
when they were last brought up to date. So one gather fetches all that a step needs. The table has
a spare last row, at which padding points. Some of its rows, transposed to `(fields, features)`,
are called fields here.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rolling_regret._core import pytrees
from rolling_regret.scan.state import RunState
from rolling_regret.scan.step import TrainState


class TableCarry(NamedTuple):
    """A run's state as a table.

    Attributes:
        table: A row for each feature and a spare one, `(features + 1, fields)`. None while a
            caller keeps it apart from the small leaves.
        scores: The scores of the pieces of a sample so far.
        clock: The number of samples that were learnt since `pack`.
        rest: The leaves that are not per feature. Each of the others has an empty placeholder,
            with its shape but for a last axis of length 0.
        key: The data of the run's random key, which no step uses.
    """

    table: Any
    scores: jax.Array
    clock: jax.Array
    rest: TrainState
    key: jax.Array | None


@jax.jit
def pack(state: RunState) -> TableCarry:
    """Lays a state out as a table. The clock starts at 0, so pending steps lie before that."""
    num_features = state.params.shape[-1]

    def to_placeholder(leaf: jax.Array) -> jax.Array:
        if leaf.shape[-1:] == (num_features,):
            return leaf[..., :0]
        return leaf

    train_state = TrainState(state.params, state.opt_state)
    like = jax.tree.map(to_placeholder, train_state)
    updated_at = jnp.zeros_like(state.params[0]) if state.idle is None else -state.idle
    fields, rest = to_fields(train_state, like, updated_at[None])
    table = jnp.pad(fields.T, ((0, 1), (0, 0)))
    return TableCarry(
        table=table,
        scores=jnp.zeros_like(state.params[:, 0]),
        clock=jnp.zeros((), table.dtype),
        rest=rest,
        key=state.key,
    )


@jax.jit
def unpack(carry: TableCarry) -> RunState:
    """Copies the state out of a table, without its key or a position."""
    train_state, updated_at = from_fields(carry.table[:-1].T, carry.rest)
    params, opt_state = pytrees.copy(train_state)
    return RunState(params, opt_state, key=None, position=None, idle=carry.clock - updated_at[0])


def to_fields(
    train_state: TrainState, like: TrainState, updated_at: jax.Array
) -> tuple[jax.Array, TrainState]:
    """Stacks the per-feature leaves of a state.

    Args:
        train_state: The state of some features.
        like: A state with placeholders for the leaves that are per feature.
        updated_at: When each feature was last brought up to date, `(1, features)`.

    Returns:
        The fields, `(fields, features)`; and the state with placeholders for what they hold.
    """
    per_feature = []
    rest = []
    like_leaves, structure = jax.tree.flatten(like)
    for leaf, like_leaf in zip(jax.tree.leaves(train_state), like_leaves, strict=True):
        if like_leaf.size == 0:
            per_feature.append(leaf.reshape(-1, leaf.shape[-1]))
            rest.append(like_leaf)
        else:
            rest.append(leaf)
    return jnp.concatenate([*per_feature, updated_at]), jax.tree.unflatten(structure, rest)


def from_fields(fields: jax.Array, rest: TrainState) -> tuple[TrainState, jax.Array]:
    """Undoes `to_fields`, and returns the state and `updated_at`."""
    rest_leaves, structure = jax.tree.flatten(rest)
    leaves = []
    first = 0
    for leaf in rest_leaves:
        num_fields = math.prod(leaf.shape[:-1])
        if leaf.size == 0 and num_fields > 0:
            leaves.append(fields[first : first + num_fields].reshape(*leaf.shape[:-1], -1))
            first += num_fields
        else:
            leaves.append(leaf)
    return jax.tree.unflatten(structure, leaves), fields[-1:]


def read_fields(table: jax.Array, columns: jax.Array) -> jax.Array:
    """Gathers the fields of the features in those columns of the data."""
    return jax.lax.optimization_barrier(table.at[columns].get(mode="promise_in_bounds").T)


def write_fields(
    table: jax.Array, columns: jax.Array, fields: jax.Array, *, in_loop: bool
) -> jax.Array:
    """Scatters the fields of those features back into the table.

    On a CPU that is done `in_loop`, since XLA cannot compile a scatter into the scan's own kernel.
    """
    rows = fields.T
    if not in_loop:
        return table.at[columns].set(rows, mode="promise_in_bounds")
    columns = columns.astype(jnp.uint32)

    def write_row(index: jax.Array, table: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(table, rows[index], columns[index], 0)

    return jax.lax.fori_loop(0, len(columns), write_row, table)
