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
from rolling_regret.regret import design, rank, windows

# The cost per window is the cube of the width.
WIDEST = 256
# With columns scaled to one, a singular value this far below the largest is rounding.
_RANK_TOLERANCE = 2e-14
# What storing and deriving a value leaves in it, relative to its size before any offset is removed.
_DATA_ROUNDING = 4e-16
_MOST_MAGNIFICATION = 1e4
_BACKWARD_ERROR = 4e-15
_RELATIVE_MARGIN = 1e-10
_LEAST_PIVOT = 1e-5
_GROUP_NUMBERS = 2**21
_RETRY_BATCH = 32


class _Group(NamedTuple):
    """Neighbouring windows. Window k holds the shared rows, and half of the others from row k.

    Attributes:
        shared: The triangular factor of the shared rows and the penalty.
        others: The other rows.
        offset: What was subtracted from every row.
    """

    shared: jax.Array
    others: jax.Array
    offset: jax.Array


class _Fit(NamedTuple):
    """A least-squares fit: `basis` makes the features orthonormal where `spanned`, else zero.

    `tolerance` is the relative size of rounding, and `error` its effect on the residuals' norm.
    """

    basis: jax.Array
    spanned: jax.Array
    weights: jax.Array
    residual: jax.Array
    tolerance: jax.Array
    error: jax.Array


def optima(chunk: chunks.Chunk, window: int, l2: float) -> tuple[np.ndarray, np.ndarray]:
    """Lower and upper bounds on each window's least total loss, which differ only by rounding.

    The lower one is 0 where rounding hid a direction that the window's rows do span.
    """
    table = np.column_stack([chunks.dense(chunk[0]), chunk[1]]).astype(np.float64, copy=False)
    count, width = len(table) - window + 1, table.shape[1]
    size = max(min(window // 4, _GROUP_NUMBERS // width**2, 4096), 1)
    # A call takes a fixed number of groups, so the length of the stream is not compiled in.
    starts = size * max(min(1024, _GROUP_NUMBERS // width**2) // size, 1)
    padded, ridge = np.pad(table, ((0, -count % starts), (0, 0)), "edge"), np.sqrt(window * l2)
    results = []
    with jax.enable_x64(True):
        for first in range(0, count, starts):
            rows = padded[first : first + starts + window - 1]
            found, groups = _by_window_sums(rows, ridge, window, size)
            found = np.array(found).reshape(-1, 3)[: count - first]
            doubtful = np.flatnonzero(np.isnan(found[:, 0]))
            for begin in range(0, len(doubtful), _RETRY_BATCH):
                batch = doubtful[begin : begin + _RETRY_BATCH]
                again = _by_singular_values(groups, chunks.padded(batch, _RETRY_BATCH), window)
                found[batch] = np.asarray(again)[: len(batch)]
            results.append(found)
    squares, error, ranks = np.concatenate(results).T
    with np.errstate(over="ignore", invalid="ignore"):
        margin = error * (np.sqrt(squares) + error) + _RELATIVE_MARGIN * squares
        lower, upper = squares / 2 - margin, squares / 2 + margin
    return np.where(rank.understated(table[:, :-1], ridge, window, ranks), 0, lower), upper


@functools.partial(jax.jit, static_argnames=("window", "size"))
def _by_window_sums(
    rows: jax.Array, ridge: jax.Array, window: int, size: int
) -> tuple[jax.Array, _Group]:
    """Each window's residual sum of squares (NaN if in doubt), error and rank; and the groups."""
    is_feature = jnp.arange(rows.shape[1]) < rows.shape[1] - 1

    def solve(first: jax.Array) -> tuple[jax.Array, _Group]:
        span = jax.lax.dynamic_slice_in_dim(rows, first, window + size - 1)
        # With a free intercept, subtracting a row that all these windows hold changes no optimum.
        common = span[window - 1]
        constant = is_feature & (span == common[None]).all(axis=0) & (common != 0)
        offset = jnp.where(constant.any() & (ridge == 0) & ~constant, common, 0)
        span -= offset[None]
        shared = jnp.concatenate([span[size:window], jnp.diag(ridge * is_feature)])
        others = jnp.concatenate([span[:size], span[window:]])
        fit = _fit(factor := jnp.linalg.qr(shared, mode="r"), offset, window)
        residuals, ranks = _group_residuals(fit, others)
        found = jnp.column_stack([residuals, jnp.full(size, fit.error), ranks])
        return found, _Group(factor, others, offset)

    firsts = jnp.arange(0, len(rows) - window + 1, size)
    return jax.lax.map(solve, firsts) if jax.default_backend() == "cpu" else jax.vmap(solve)(firsts)


def _fit(factor: jax.Array, offset: jax.Array, window: int) -> _Fit:
    """The fit of the last column to the others, from the rows' triangular factor."""
    features, target = factor[:, :-1], factor[:, -1]
    removed = jnp.abs(offset[:-1]) * window**0.5
    norms = jnp.maximum(jnp.linalg.norm(features, axis=0), removed / _MOST_MAGNIFICATION)
    scale = 1 / jnp.where(norms > 0, norms, 1)
    tolerance = jnp.maximum(_RANK_TOLERANCE, _DATA_ROUNDING * jnp.max(removed * scale))
    left, values, right = jnp.linalg.svd(features * scale[None], full_matrices=False)
    spanned = values > jnp.maximum(_RANK_TOLERANCE * values[0], tolerance)
    basis = (right * scale[None] / jnp.where(spanned, values, 1)[:, None]).T
    explained = jnp.where(spanned, design.matmul(target, left), 0)
    weights = design.matmul(basis, explained)
    residual = jnp.sum(jnp.square(target - design.matmul(left, explained)))
    error = _BACKWARD_ERROR * (jnp.sum(jnp.abs(weights) * norms) + jnp.linalg.norm(target))
    return _Fit(basis, spanned, weights, residual, tolerance, error)


def _group_residuals(fit: _Fit, others: jax.Array) -> tuple[jax.Array, jax.Array]:
    features, target = others[:, :-1], others[:, -1]
    whitened = design.matmul(features, fit.basis)
    # In a direction that the shared rows lack, a value as small as its own rounding is zero.
    noise = fit.tolerance * design.matmul(jnp.abs(features), jnp.abs(fit.basis).max(axis=1))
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
    residuals = jnp.where(diagonal[:, -1] == 0, 0, pivots[:, -1])
    return jnp.where(trusted, residuals, jnp.nan), (diagonal[:, :-1] > 0).sum(axis=1)


@functools.partial(jax.jit, static_argnames="window")
def _by_singular_values(groups: _Group, starts: jax.Array, window: int) -> jax.Array:
    size = (groups.others.shape[1] + 1) // 2

    def solve(start: jax.Array) -> jax.Array:
        shared, others, offset = (part[start // size] for part in groups)
        rows = jnp.concatenate([shared, jax.lax.dynamic_slice_in_dim(others, start % size, size)])
        fit = _fit(jnp.linalg.qr(rows, mode="r"), offset, window)
        return jnp.array([fit.residual, fit.error, fit.spanned.sum()])

    return jax.vmap(solve)(starts)
