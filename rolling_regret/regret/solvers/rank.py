"""Finds the windows in which huge entries hide a direction from a least-squares solver.

A fill value of 1e20 in two columns of one row makes them parallel to float64 precision. Rank does
not depend on how rows and columns are scaled, so a better scaling can prove that they are not.
"""

import jax
import jax.numpy as jnp

from rolling_regret import numerics

_SAFE_RANGE = 1e10  # Between the largest and the smallest magnitude in a column.
_CLEARLY_SPANNED = 1e-9


def suspect(
    features: jax.Array, ridge: jax.Array, ranks: jax.Array, window: jax.Array
) -> jax.Array:
    """For each window, whether its rank falls short while some column has a huge range."""
    sizes, width = jnp.abs(features), features.shape[1]
    lopsided = (sizes.max(axis=0) / _SAFE_RANGE > _least(sizes)).any()
    return lopsided & (ranks < jnp.where(ridge > 0, width, jnp.minimum(width, window)))


def understated(
    features: jax.Array, ridge: jax.Array, ranks: jax.Array, window: jax.Array
) -> jax.Array:
    """For each window, whether its rows and the penalty's span more than `ranks` directions."""
    penalty = ridge * jnp.eye(features.shape[1])
    # No window spans more than all the rows do, which usually clears them all at once.
    doubtful = suspect(features, ridge, ranks, window)
    doubtful &= ranks < _balanced_rank(jnp.vstack([features, penalty]))

    def spans_more(start: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(features, start, len(features) - len(ranks) + 1)
        rows = jnp.where(jnp.arange(len(rows))[:, None] < window, rows, 0)
        return ranks[start] < _balanced_rank(jnp.vstack([rows, penalty]))

    return jax.lax.map(
        lambda start: jax.lax.cond(doubtful[start], spans_more, lambda _: False, start),
        jnp.arange(len(ranks)),
    )


def _least(sizes: jax.Array) -> jax.Array:
    return sizes.min(axis=0, where=sizes > 0, initial=jnp.inf)


def _balanced_rank(rows: jax.Array) -> jax.Array:
    """With the least entry of each column scaled to one, and then the largest of each row."""
    rows = jnp.clip(rows / _least(jnp.abs(rows))[None], -1e300, 1e300)
    for axis in (1, 0):
        largest = jnp.abs(rows).max(axis=axis, keepdims=True)
        rows = rows / numerics.above_zero(largest)
    values = jnp.linalg.svdvals(rows)
    return jnp.sum(values > _CLEARLY_SPANNED * values[0])
