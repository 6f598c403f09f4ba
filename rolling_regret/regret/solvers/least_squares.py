"""Exact optima of every window for the squared loss, from window sums of `[z, y] [z, y]^T`.

Normal equations square the condition number, so they are formed in better coordinates. A group of
neighbouring windows shares most of its samples. One QR factorisation of those gives coordinates in
which they are orthonormal and fitted, and only the few other samples go through window sums. A
window whose Cholesky factor still shows cancellation is solved again, by singular values.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import hardware, pytrees
from rolling_regret.regret import windows
from rolling_regret.regret.solvers import design, rank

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


class _Solved(NamedTuple):
    """Per window: the residual sum of squares (NaN if in doubt), `_Fit.error`, and the rank."""

    squares: jax.Array
    error: jax.Array
    rank: jax.Array


def optima(
    features: Any, labels: Any, window: int, l2: Any, count: int
) -> tuple[jax.Array, jax.Array]:
    """Lower and upper bounds on each window's least total loss, which differ only by rounding.

    The lower one is 0 where rounding hid a direction that the window's rows do span. The result is
    padded to `count`. This needs x64, and can be traced.
    """
    traced = pytrees.is_traced((features, labels, l2))
    xp: Any = jnp if traced else np
    table = xp.column_stack([features, labels]).astype(np.float64)
    own, width = len(table) - window + 1, table.shape[1]
    size = max(min(window // 4, _GROUP_NUMBERS // width**2, 4096), 1)
    # A block has a fixed number of groups, so the length of the stream is not compiled in.
    starts = size * max(min(1024, _GROUP_NUMBERS // width**2) // size, 1)
    table, ridge = xp.pad(table, ((0, -own % starts), (0, 0)), "edge"), xp.sqrt(window * l2)
    length, firsts = starts + window - 1, np.arange(0, own, starts)

    def solve(rows: jax.Array, first: Any) -> jax.Array:
        return _block(rows, ridge, xp.arange(starts) < own - first, window, size)

    if traced:
        found = jax.lax.map(
            lambda x: solve(jax.lax.dynamic_slice_in_dim(table, x, length), x), firsts
        )
    else:
        found = np.array([solve(table[first : first + length], first) for first in firsts])
    lower, upper = xp.pad(found.reshape(-1, 2)[:own], ((0, count - own), (0, 0))).T
    return lower, upper


def _block(rows: jax.Array, ridge: Any, wanted: jax.Array, window: int, size: int) -> jax.Array:
    """The bounds of a block's windows, `(windows, 2)`. The rare steps compile only if needed."""
    solved, groups, (doubtful, suspect, bounds) = _by_window_sums(
        rows, ridge, wanted, window, size, hardware.current()
    )
    if pytrees.is_traced(doubtful) or doubtful:
        solved, (_, suspect, bounds) = _by_singular_values(rows, ridge, wanted, solved, groups)
    if pytrees.is_traced(suspect) or suspect:
        hidden = rank.understated(rows[:, :-1], ridge, solved.rank, window)
        bounds = bounds.at[:, 0].set(jnp.where(hidden, 0, bounds[:, 0]))
    return bounds


def _assessed(
    rows: jax.Array, ridge: jax.Array, wanted: jax.Array, solved: _Solved
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether any window is in doubt, whether any rank is suspect, and the bounds."""
    squares, error, ranks = solved
    margin = error * (jnp.sqrt(squares) + error) + _RELATIVE_MARGIN * squares
    suspect = rank.suspect(rows[:, :-1], ridge, ranks, len(rows) - len(ranks) + 1)
    bounds = jnp.column_stack([squares / 2 - margin, squares / 2 + margin])
    return (wanted & jnp.isnan(squares)).any(), (wanted & suspect).any(), bounds


@hardware.certifying_jit("window", "size", "device")
def _by_window_sums(
    rows: jax.Array,
    ridge: jax.Array,
    wanted: jax.Array,
    window: int,
    size: int,
    device: hardware.Hardware,
) -> tuple[_Solved, _Group, tuple[jax.Array, ...]]:
    is_feature = jnp.arange(rows.shape[1]) < rows.shape[1] - 1

    def solve(first: jax.Array) -> tuple[_Solved, _Group]:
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
        return _Solved(residuals, jnp.full(size, fit.error), ranks), _Group(factor, others, offset)

    solved, groups = device.map(solve, jnp.arange(0, len(wanted), size))
    solved = jax.tree.map(jnp.ravel, solved)
    return solved, groups, _assessed(rows, ridge, wanted, solved)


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


@hardware.certifying_jit()
def _by_singular_values(
    rows: jax.Array, ridge: jax.Array, wanted: jax.Array, solved: _Solved, groups: _Group
) -> tuple[_Solved, tuple[jax.Array, ...]]:
    """Solves again, a batch at a time, the windows that are in doubt."""
    size, window = (groups.others.shape[1] + 1) // 2, len(rows) - len(wanted) + 1
    doubtful = wanted & jnp.isnan(solved.squares)
    (queue,) = jnp.nonzero(doubtful, size=len(wanted) + _RETRY_BATCH, fill_value=len(wanted))

    def solve(start: jax.Array) -> _Solved:
        shared, others, offset = (part[start // size] for part in groups)
        own = jnp.concatenate([shared, jax.lax.dynamic_slice_in_dim(others, start % size, size)])
        fit = _fit(jnp.linalg.qr(own, mode="r"), offset, window)
        return _Solved(fit.residual, fit.error, fit.spanned.sum())

    def retry(batch: jax.Array, solved: _Solved) -> _Solved:
        starts = jax.lax.dynamic_slice_in_dim(queue, batch * _RETRY_BATCH, _RETRY_BATCH)
        again = jax.vmap(solve)(starts)
        return jax.tree.map(lambda old, new: old.at[starts].set(new, mode="drop"), solved, again)

    solved = jax.lax.fori_loop(0, -(-doubtful.sum() // _RETRY_BATCH), retry, solved)
    return solved, _assessed(rows, ridge, wanted, solved)
