"""Exact optima of every window for the squared loss, from window sums of `[z, y] [z, y]^T`.

Normal equations square the condition number, so they are formed in better coordinates. A group of
neighbouring windows shares most of its samples. One QR factorisation of those gives coordinates in
which they are orthonormal and fitted, and only the few other samples go through window sums. A
window whose Cholesky factor still shows cancellation is solved again, by singular values.

A fill value of 1e20 in two columns of one row makes them parallel to float64 precision. Rank does
not depend on how rows and columns are scaled, so a better scaling can prove that they are not.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware, numerics, pytrees
from rolling_regret.regret import windows

# The cost per window is the cube of the width.
WIDEST = 256
# With columns scaled to one, a singular value this far below the largest is rounding.
RANK_TOLERANCE = 2e-14
# What storing and deriving a value leaves in it, relative to its size before any offset is removed.
_DATA_ROUNDING = 4e-16
_MOST_MAGNIFICATION = 1e4
_BACKWARD_ERROR = 4e-15
_RELATIVE_MARGIN = 1e-10
_LEAST_PIVOT = 1e-5
_GROUP_NUMBERS = 2**21
_RETRY_BATCH = 32
_SHARED_GROUP_SIZE = 16  # Where windows of all lengths share one compilation.
_SAFE_RANGE = 1e10  # Between the largest and the smallest magnitude in a column.
_CLEARLY_SPANNED = 1e-9


class _Factored(NamedTuple):
    """Neighbouring windows. Of n, window k holds the shared rows, and n others from row k.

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


class _Batch(NamedTuple):
    """The rows of a fixed number of groups, each of `stride` windows. Padding is not `wanted`."""

    rows: Any
    wanted: Any
    ridge: Any
    window: Any
    stride: Any


def optima(features: Any, labels: Any, window: int, longest: int, l2: Any) -> Any:
    """Lower and upper bounds on each window's least total loss, `(windows, 2)`.

    They differ only by rounding; but the lower one is 0 where rounding hid a direction that the
    window's rows do span. All windows below `longest` share one compilation. This needs x64, and
    can be traced.
    """
    traced = pytrees.is_traced((features, labels, l2))
    xp: Any = jnp if traced else np
    table = xp.column_stack([features, labels]).astype(np.float64)
    count, fitting = len(table) - window + 1, _GROUP_NUMBERS // table.shape[1] ** 2
    size = max(min(window // 4 if window == longest else _SHARED_GROUP_SIZE, fitting, 4096), 1)
    # A block has a fixed number of groups, so the length of the stream is not compiled in.
    groups, stride = max(min(1024, fitting) // size, 1), max(min(window // 4, size), 1)
    length, firsts = groups * size + longest - 1, np.arange(0, count, groups * stride)
    table = xp.pad(table, ((0, firsts[-1] + length - len(table)), (0, 0)), "edge")

    def solve(first: Any) -> jax.Array:
        rows = (
            jax.lax.dynamic_slice_in_dim(table, first, length) if traced else table[first:][:length]
        )
        wanted = xp.arange(groups * size) < xp.minimum(count - first, groups * stride)
        return _solve_block(_Batch(rows, wanted, xp.sqrt(window * l2), window, stride), size)

    found = jax.lax.map(solve, firsts) if traced else np.array([solve(first) for first in firsts])
    return found[:, : groups * stride].reshape(-1, 2)[:count]


def _solve_block(block: _Batch, size: int) -> jax.Array:
    """The bounds of a block's windows. The rare steps are compiled only if they are needed."""
    solved, groups, (doubtful, suspect, bounds) = _by_window_sums(block, size, hardware.current())
    if pytrees.is_traced(doubtful) or doubtful:
        solved, (_, suspect, bounds) = _by_singular_values(block, solved, groups)
    if pytrees.is_traced(suspect) or suspect:
        bounds = _without_hidden_directions(block, solved.rank, bounds)
    return bounds


def _assessed(block: _Batch, solved: _Solved) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether any window is in doubt, whether any rank is suspect, and the bounds."""
    squares, error, ranks = solved
    margin = error * (jnp.sqrt(squares) + error) + _RELATIVE_MARGIN * squares
    suspect = _rank_is_suspect(block.rows[:, :-1], block.ridge, ranks, block.window)
    bounds = jnp.column_stack([squares / 2 - margin, squares / 2 + margin])
    return (block.wanted & jnp.isnan(squares)).any(), (block.wanted & suspect).any(), bounds


@hardware.certifying_jit()
def _without_hidden_directions(block: _Batch, ranks: jax.Array, bounds: jax.Array) -> jax.Array:
    ranks = jnp.where(block.wanted, ranks, block.rows.shape[1])
    hidden = _rank_is_understated(block.rows[:, :-1], block.ridge, ranks, block.window)
    return bounds.at[:, 0].set(jnp.where(hidden, 0, bounds[:, 0]))


@hardware.certifying_jit("size", "device")
def _by_window_sums(
    block: _Batch, size: int, device: hardware.Hardware
) -> tuple[_Solved, _Factored, tuple[jax.Array, ...]]:
    rows, wanted, ridge, window, stride = block
    is_feature = jnp.arange(rows.shape[1]) < rows.shape[1] - 1
    places, slots = jnp.arange(len(rows) - len(wanted) + size)[:, None], jnp.arange(2 * size - 1)

    def solve(first: jax.Array) -> tuple[_Solved, _Factored]:
        span = jax.lax.dynamic_slice_in_dim(rows, first, len(places))
        # With a free intercept, subtracting a row that all these windows hold changes no optimum.
        common = span[window - 1]
        same = (span == common[None]) | (places >= window + stride - 1)
        constant = is_feature & same.all(axis=0) & (common != 0)
        offset = jnp.where(constant.any() & (ridge == 0) & ~constant, common, 0)
        span -= offset[None]
        shared = jnp.where((places >= stride) & (places < window), span, 0)[: len(span) - size + 1]
        factor = jnp.linalg.qr(jnp.concatenate([shared, jnp.diag(ridge * is_feature)]), mode="r")
        others = span[jnp.where(slots < stride, slots, slots - stride + window)]
        others = jnp.where(slots[:, None] < 2 * stride - 1, others, 0)
        fit = _fit(factor, offset, window)
        residuals, ranks = _group_residuals(fit, others, stride)
        return _Solved(residuals, jnp.full(size, fit.error), ranks), _Factored(
            factor, others, offset
        )

    solved, groups = device.map(solve, stride * jnp.arange(len(wanted) // size))
    solved = pytrees.take(solved, divmod(jnp.arange(len(wanted)), stride))
    return solved, groups, _assessed(block, solved)


def _fit(factor: jax.Array, offset: jax.Array, window: jax.Array) -> _Fit:
    """The fit of the last column to the others, from the rows' triangular factor."""
    features, target = factor[:, :-1], factor[:, -1]
    removed = jnp.abs(offset[:-1]) * window**0.5
    norms = jnp.maximum(jnp.linalg.norm(features, axis=0), removed / _MOST_MAGNIFICATION)
    scale = 1 / numerics.above_zero(norms)
    tolerance = jnp.maximum(RANK_TOLERANCE, _DATA_ROUNDING * jnp.max(removed * scale))
    left, values, right = jnp.linalg.svd(features * scale[None], full_matrices=False)
    spanned = values > jnp.maximum(RANK_TOLERANCE * values[0], tolerance)
    basis = (right * scale[None] / jnp.where(spanned, values, 1)[:, None]).T
    explained = jnp.where(spanned, numerics.product(target, left), 0)
    weights = numerics.product(basis, explained)
    residual = jnp.sum(jnp.square(target - numerics.product(left, explained)))
    error = _BACKWARD_ERROR * (jnp.sum(jnp.abs(weights) * norms) + jnp.linalg.norm(target))
    return _Fit(basis, spanned, weights, residual, tolerance, error)


def _group_residuals(fit: _Fit, others: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    features, target = others[:, :-1], others[:, -1]
    whitened = numerics.product(features, fit.basis)
    # In a direction that the shared rows lack, a value as small as its own rounding is zero.
    noise = fit.tolerance * numerics.product(jnp.abs(features), jnp.abs(fit.basis).max(axis=1))
    whitened = jnp.where(fit.spanned[None] | (jnp.abs(whitened) > noise[:, None]), whitened, 0)
    rows = jnp.column_stack([whitened, target - numerics.product(features, fit.weights)])
    grams = windows.sliding_sums(rows[:, :, None] * rows[:, None, :], count)[: (len(rows) + 1) // 2]
    identity = jnp.eye(rows.shape[1])[None]
    added = jnp.append(fit.spanned, fit.residual)[None]
    diagonal = jnp.diagonal(grams, axis1=1, axis2=2) + added
    # A direction that no row uses gets a pivot of 1, and explains nothing.
    grams += identity * (added + (diagonal == 0))[:, None]
    factors = jax.vmap(numerics.cholesky)(grams)
    pivots = jnp.square(jnp.diagonal(factors, axis1=1, axis2=2))
    # A direction that only just appears might still be rounding, which singular values decide.
    fresh = ~fit.spanned[None] & (diagonal[:, :-1] < jnp.square(1e6 * noise.max()))
    faint = (fresh & (diagonal[:, :-1] > 0)).any(axis=1)
    trusted = (pivots >= _LEAST_PIVOT * diagonal).all(axis=1) & ~faint
    residuals = jnp.where(diagonal[:, -1] == 0, 0, pivots[:, -1])
    return jnp.where(trusted, residuals, jnp.nan), (diagonal[:, :-1] > 0).sum(axis=1)


@hardware.certifying_jit()
def _by_singular_values(
    block: _Batch, solved: _Solved, groups: _Factored
) -> tuple[_Solved, tuple[jax.Array, ...]]:
    """Solves again, a batch at a time, the windows that are in doubt."""
    _, wanted, _, window, stride = block
    size = (groups.others.shape[1] + 1) // 2
    doubtful = wanted & jnp.isnan(solved.squares)
    (queue,) = jnp.nonzero(doubtful, size=len(wanted) + _RETRY_BATCH, fill_value=len(wanted))

    def solve(start: jax.Array) -> _Solved:
        shared, others, offset = (part[start // stride] for part in groups)
        own = jax.lax.dynamic_slice_in_dim(others, start % stride, size)
        own = jnp.concatenate([shared, jnp.where(jnp.arange(size)[:, None] < stride, own, 0)])
        fit = _fit(jnp.linalg.qr(own, mode="r"), offset, window)
        return _Solved(fit.residual, fit.error, fit.spanned.sum())

    def retry(batch: jax.Array, solved: _Solved) -> _Solved:
        starts = jax.lax.dynamic_slice_in_dim(queue, batch * _RETRY_BATCH, _RETRY_BATCH)
        again = hardware.current().map(solve, starts)
        return jax.tree.map(lambda old, new: old.at[starts].set(new, mode="drop"), solved, again)

    solved = jax.lax.fori_loop(0, -(-doubtful.sum() // _RETRY_BATCH), retry, solved)
    return solved, _assessed(block, solved)


def _rank_is_suspect(
    features: jax.Array, ridge: jax.Array, ranks: jax.Array, window: jax.Array
) -> jax.Array:
    """For each window, whether its rank falls short while some column has a huge range."""
    sizes, width = jnp.abs(features), features.shape[1]
    lopsided = (sizes.max(axis=0) / _SAFE_RANGE > _least(sizes)).any()
    return lopsided & (ranks < jnp.where(ridge > 0, width, jnp.minimum(width, window)))


def _rank_is_understated(
    features: jax.Array, ridge: jax.Array, ranks: jax.Array, window: jax.Array
) -> jax.Array:
    """For each window, whether its rows and the penalty's span more than `ranks` directions."""
    penalty = ridge * jnp.eye(features.shape[1])
    # No window spans more than all the rows do, which usually clears them all at once.
    doubtful = _rank_is_suspect(features, ridge, ranks, window)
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
