"""Exact optima of every window for the squared loss, from window sums of `[z, y] [z, y]^T`.

Normal equations square the condition number, so they are formed in better coordinates. A group of
neighbouring windows shares most of its samples. One QR factorisation of those gives coordinates in
which they are orthonormal and fitted, and only the few other samples go through window sums. A
window whose Cholesky factor still shows cancellation is solved again, by singular values.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import chunks
from rolling_regret.regret import design, windows

# The cost per window is the cube of the width.
WIDEST = 256
# With columns scaled to one, a singular value this far below the largest is rounding.
_RANK_TOLERANCE = 2e-14
_LEAST_PIVOT = 1e-5
_GROUP_NUMBERS = 2**21
_RETRY_BATCH = 32


class _Fit(NamedTuple):
    """A least-squares fit: `basis` makes the features orthonormal where `spanned`, else zero."""

    basis: jax.Array
    spanned: jax.Array
    weights: jax.Array
    residual: jax.Array


def optima(chunk: chunks.Chunk, window: int, l2: float) -> np.ndarray:
    """The least total loss of each window, over all weights."""
    table = np.column_stack([chunks.dense(chunk[0]), chunk[1]]).astype(np.float64, copy=False)
    count, width = len(table) - window + 1, table.shape[1]
    group = max(min(window // 4, _GROUP_NUMBERS // width**2, 4096), 1)
    # A call takes a fixed number of groups, so the length of the stream is not compiled in.
    starts = group * max(min(1024, _GROUP_NUMBERS // width**2) // group, 1)
    ridge = np.sqrt(window * l2)
    results = []
    with jax.enable_x64(True):
        for first in range(0, count, starts):
            rows = chunks.padded(table[first : first + starts + window - 1], starts + window - 1)
            values, shared, others = _by_window_sums(rows, ridge, window, group)
            values = np.array(values).ravel()[: count - first]
            doubtful = np.flatnonzero(np.isnan(values))
            for begin in range(0, len(doubtful), _RETRY_BATCH):
                batch = doubtful[begin : begin + _RETRY_BATCH]
                again = _by_singular_values(shared, others, chunks.padded(batch, _RETRY_BATCH))
                values[batch] = np.asarray(again)[: len(batch)]
            results.append(values)
    return np.maximum(np.concatenate(results), 0) / 2


@functools.partial(jax.jit, static_argnames=("window", "group"))
def _by_window_sums(
    rows: jax.Array, ridge: jax.Array, window: int, group: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Per group: residual sums of squares, NaN if doubtful; the shared rows' R; the other rows."""
    penalty = jnp.diag(ridge * (jnp.arange(rows.shape[1]) < rows.shape[1] - 1))

    def solve(first: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        span = jax.lax.dynamic_slice_in_dim(rows, first, window + group - 1)
        shared = jnp.linalg.qr(jnp.concatenate([span[group:window], penalty]), mode="r")
        others = jnp.concatenate([span[:group], span[window:]])
        return _group_residuals(_fit(shared), others), shared, others

    firsts = jnp.arange(0, len(rows) - window + 1, group)
    return jax.lax.map(solve, firsts) if jax.default_backend() == "cpu" else jax.vmap(solve)(firsts)


def _fit(factor: jax.Array) -> _Fit:
    """The fit of the last column to the others, from the rows' triangular factor."""
    features, target = factor[:, :-1], factor[:, -1]
    norms = jnp.linalg.norm(features, axis=0, keepdims=True)
    scale = 1 / jnp.where(norms > 0, norms, 1)
    left, values, right = jnp.linalg.svd(features * scale, full_matrices=False)
    spanned = values > _RANK_TOLERANCE * values[0]
    basis = (right * scale / jnp.where(spanned, values, 1)[:, None]).T
    explained = jnp.where(spanned, design.matmul(target, left), 0)
    residual = jnp.sum(jnp.square(target - design.matmul(left, explained)))
    return _Fit(basis, spanned, design.matmul(basis, explained), residual)


def _group_residuals(fit: _Fit, others: jax.Array) -> jax.Array:
    """Window k of a group holds the shared rows, and half of `others` from row k."""
    features, target = others[:, :-1], others[:, -1]
    whitened = design.matmul(features, fit.basis)
    # In a direction that the shared rows lack, a value as small as its own rounding is zero.
    noise = _RANK_TOLERANCE * design.matmul(jnp.abs(features), jnp.abs(fit.basis).max(axis=1))
    whitened = jnp.where(fit.spanned[None] | (jnp.abs(whitened) > noise[:, None]), whitened, 0)
    rows = jnp.column_stack([whitened, target - design.matmul(features, fit.weights)])
    grams = windows.window_sums(rows[:, :, None] * rows[:, None, :], (len(rows) + 1) // 2)
    identity = jnp.eye(rows.shape[1])[None]
    added = jnp.append(fit.spanned, fit.residual)[None]
    diagonal = jnp.diagonal(grams, axis1=1, axis2=2) + added
    # A direction that no row uses gets a pivot of 1, and explains nothing.
    grams += identity * (added + (diagonal == 0))[:, None]
    factors = jax.lax.linalg.cholesky(grams, symmetrize_input=False)
    pivots = jnp.square(jnp.diagonal(factors, axis1=1, axis2=2))
    # A direction that only just appears might still be rounding, which singular values decide.
    fresh = ~fit.spanned[None] & (diagonal[:, :-1] < jnp.square(1e6 * noise.max()))
    faint = (fresh & (diagonal[:, :-1] > 0)).any(axis=1)
    trusted = (pivots >= _LEAST_PIVOT * diagonal).all(axis=1) & ~faint
    return jnp.where(trusted, jnp.where(diagonal[:, -1] == 0, 0, pivots[:, -1]), jnp.nan)


@jax.jit
def _by_singular_values(shared: jax.Array, others: jax.Array, starts: jax.Array) -> jax.Array:
    extra = (others.shape[1] + 1) // 2

    def solve(start: jax.Array) -> jax.Array:
        group, place = jnp.divmod(start, extra)
        own = jax.lax.dynamic_slice_in_dim(others[group], place, extra)
        return _fit(jnp.linalg.qr(jnp.concatenate([shared[group], own]), mode="r")).residual

    return jax.vmap(solve)(starts)
