"""Exact optima of every window for the squared loss, from window sums of `[z, y] [z, y]^T`.

Normal equations square the condition number, so they are formed in better coordinates. A group of
neighbouring windows shares most of its samples. One QR factorisation of those gives coordinates in
which they are orthonormal and fitted, and only the few other samples go through window sums. A
window whose Cholesky factor still shows cancellation is solved again, by singular values.

A fill value of 1e20 in two columns of one row makes them parallel to float64 precision. Rank does
not depend on how rows and columns are scaled, so a better scaling can prove that they are not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret._core import hardware, numerics, pytrees
from rolling_regret.regret import windows
from rolling_regret.regret.solvers import arrays
from rolling_regret.regret.solvers.arrays import Array, Index, Scalar

# The cost per window is the cube of the width.
MAX_FEATURES = 256
# With columns scaled to one, a singular value this far below the largest is rounding.
RANK_TOLERANCE = 2e-14
# What storing and deriving a value leaves in it, relative to its size before any offset is removed.
_DATA_ROUNDING = 4e-16
_MAX_MAGNIFICATION = 1e4  # Of a column, beyond the size of the offset that was removed from it.
_BACKWARD_ERROR = 4e-15
_RELATIVE_MARGIN = 1e-10
_MIN_PIVOT = 1e-5  # As a share of its diagonal entry. A smaller one shows cancellation.
_BLOCK_NUMBERS = 2**21  # The entries of the Gram matrices that are held at once.
_MAX_GROUP_SIZE = 4096
_WINDOWS_PER_BLOCK = 1024  # Unless one group has more.
_RETRY_BATCH = 32
_SHARED_GROUP_SIZE = 16  # Where windows of all lengths share one compilation.
_SAFE_RANGE = 1e10  # Between the largest and the smallest magnitude in a column.
_CLEARLY_SPANNED = 1e-9  # A balanced matrix's singular value, relative to its largest.


class _GroupFactors(NamedTuple):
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


class _Residuals(NamedTuple):
    """Per window: the residual sum of squares (NaN if in doubt), `_Fit.error`, and the rank."""

    squares: jax.Array
    error: jax.Array
    rank: jax.Array


class _Block(NamedTuple):
    """A fixed number of groups of windows.

    Attributes:
        rows: Their features, with the label as a last column.
        wanted: Per window, whether it is real and not padding.
        ridge: The root of a window's penalty.
        window: The number of samples in a window.
        stride: The number of windows in a group.
    """

    rows: Array
    wanted: Array
    ridge: Scalar
    window: Index
    stride: Index


class _Assessment(NamedTuple):
    """A block's bounds, `(windows, 2)`, and whether any window is in doubt or of suspect rank."""

    bounds: jax.Array
    any_doubtful: jax.Array
    any_suspect: jax.Array


class _BlockState(NamedTuple):
    """What is known of a block's windows, and what solving them again would need."""

    residuals: _Residuals
    assessment: _Assessment
    groups: _GroupFactors


def optima(features: Array, labels: Array, window: int, longest: int, l2: Scalar) -> Array:
    """Computes lower and upper bounds on each window's least total loss, `(windows, 2)`.

    They differ only by rounding; but the lower one is 0 where rounding hid a direction that the
    window's rows do span. All windows below `longest` share one compilation. This needs x64, and
    can be traced.
    """
    is_traced = pytrees.is_traced((features, labels, l2))
    xp = arrays.array_module((features, labels, l2))
    table = xp.column_stack([features, labels]).astype(np.float64)
    count = len(table) - window + 1

    # A group has `size` slots, of which this window length uses `stride`.
    max_windows = _BLOCK_NUMBERS // table.shape[1] ** 2
    size = _SHARED_GROUP_SIZE
    if window == longest:
        size = window // 4
    size = max(min(size, max_windows, _MAX_GROUP_SIZE), 1)
    stride = max(min(window // 4, size), 1)
    # A block has a fixed number of groups, so the length of the stream is not compiled in.
    groups = max(min(_WINDOWS_PER_BLOCK, max_windows) // size, 1)
    length = groups * size + longest - 1
    firsts = np.arange(0, count, groups * stride)
    table = xp.pad(table, ((0, firsts[-1] + length - len(table)), (0, 0)), "edge")

    def solve(first: Index) -> jax.Array:
        if is_traced:
            rows = jax.lax.dynamic_slice_in_dim(table, first, length)
        else:
            rows = table[first : first + length]
        wanted = xp.arange(groups * size) < xp.minimum(count - first, groups * stride)
        return _solve_block(_Block(rows, wanted, xp.sqrt(window * l2), window, stride), size)

    if is_traced:
        by_block = jax.lax.map(solve, firsts)
    else:
        by_block = np.array([solve(first) for first in firsts])
    return by_block[:, : groups * stride].reshape(-1, 2)[:count]


def _solve_block(block: _Block, size: int) -> jax.Array:
    """Bounds a block's windows. The rare steps are compiled only if they may be needed."""
    state = _solve_by_window_sums(block, size, hardware.current())
    residuals = state.residuals
    assessment = state.assessment
    if _may_be_true(assessment.any_doubtful):
        residuals, assessment = _solve_by_singular_values(block, residuals, state.groups)
    if _may_be_true(assessment.any_suspect):
        return _allow_for_hidden_directions(block, residuals.rank, assessment.bounds)
    return assessment.bounds


def _may_be_true(flag: jax.Array) -> bool:
    return pytrees.is_traced(flag) or bool(flag)


def _assess(block: _Block, residuals: _Residuals) -> _Assessment:
    squares = residuals.squares
    margin = residuals.error * (jnp.sqrt(squares) + residuals.error) + _RELATIVE_MARGIN * squares
    suspect = _rank_is_suspect(block, residuals.rank)
    return _Assessment(
        bounds=jnp.column_stack([squares / 2 - margin, squares / 2 + margin]),
        any_doubtful=jnp.any(block.wanted & jnp.isnan(squares)),
        any_suspect=jnp.any(block.wanted & suspect),
    )


@hardware.certifying_jit()
def _allow_for_hidden_directions(block: _Block, ranks: jax.Array, bounds: jax.Array) -> jax.Array:
    """Drops to 0 the lower bound of each window that spans more directions than were found."""
    ranks = jnp.where(block.wanted, ranks, block.rows.shape[1])
    hidden = _spans_more(block, ranks)
    return bounds.at[:, 0].set(jnp.where(hidden, 0, bounds[:, 0]))


@hardware.certifying_jit("size", "device")
def _solve_by_window_sums(block: _Block, size: int, device: hardware.Hardware) -> _BlockState:
    """Solves each group of windows in the coordinates of the rows that they share."""
    window = block.window
    stride = block.stride
    num_slots = len(block.wanted)
    width = block.rows.shape[1]
    is_feature = jnp.arange(width) < width - 1
    indices = jnp.arange(len(block.rows) - num_slots + size)[:, None]
    slots = jnp.arange(2 * size - 1)

    def solve(first: jax.Array) -> tuple[_Residuals, _GroupFactors]:
        span = jax.lax.dynamic_slice_in_dim(block.rows, first, len(indices))
        # With a free intercept, subtracting a row that all these windows hold changes no optimum.
        common = span[window - 1]
        same = (span == common[None]) | (indices >= window + stride - 1)
        constant = is_feature & same.all(axis=0) & (common != 0)
        offset = jnp.where(constant.any() & (block.ridge == 0) & ~constant, common, 0)
        span -= offset[None]

        is_shared = (indices >= stride) & (indices < window)
        shared = jnp.where(is_shared, span, 0)[: len(span) - size + 1]
        penalty = jnp.diag(block.ridge * is_feature)
        factor = numerics.triangular_factor(jnp.concatenate([shared, penalty]))
        others = span[jnp.where(slots < stride, slots, slots - stride + window)]
        others = jnp.where(slots[:, None] < 2 * stride - 1, others, 0)
        fit = _fit(factor, offset, window)
        squares, ranks = _solve_group(fit, others, stride)
        residuals = _Residuals(squares, jnp.full(size, fit.error), ranks)
        return residuals, _GroupFactors(factor, others, offset)

    by_group, groups = device.map(solve, stride * jnp.arange(num_slots // size))
    residuals = pytrees.take(by_group, divmod(jnp.arange(num_slots), stride))
    return _BlockState(residuals, _assess(block, residuals), groups)


def _fit(factor: jax.Array, offset: jax.Array, window: Index) -> _Fit:
    """Fits the last column to the others, from the rows' triangular factor."""
    features = factor[:, :-1]
    target = factor[:, -1]
    removed = jnp.abs(offset[:-1]) * window**0.5
    norms = jnp.maximum(jnp.linalg.norm(features, axis=0), removed / _MAX_MAGNIFICATION)
    scale = 1 / numerics.above_zero(norms)
    tolerance = jnp.maximum(RANK_TOLERANCE, _DATA_ROUNDING * jnp.max(removed * scale))
    left, values, right = numerics.svd(features * scale[None])
    spanned = values > jnp.maximum(RANK_TOLERANCE * values[0], tolerance)
    basis = (right * scale[None] / jnp.where(spanned, values, 1)[:, None]).T
    explained = jnp.where(spanned, numerics.product(target, left), 0)
    weights = numerics.product(basis, explained)
    residual = jnp.sum(jnp.square(target - numerics.product(left, explained)))
    error = _BACKWARD_ERROR * (jnp.sum(jnp.abs(weights) * norms) + jnp.linalg.norm(target))
    return _Fit(basis, spanned, weights, residual, tolerance, error)


def _solve_group(fit: _Fit, others: jax.Array, count: Index) -> tuple[jax.Array, jax.Array]:
    """Returns each window's residual sum of squares (NaN if in doubt) and its rank.

    `fit` is that of the shared rows, and each window also holds `count` of the `others`.
    """
    features = others[:, :-1]
    target = others[:, -1]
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
    trusted = (pivots >= _MIN_PIVOT * diagonal).all(axis=1) & ~faint
    residuals = jnp.where(diagonal[:, -1] == 0, 0, pivots[:, -1])
    return jnp.where(trusted, residuals, jnp.nan), (diagonal[:, :-1] > 0).sum(axis=1)


@hardware.certifying_jit()
def _solve_by_singular_values(
    block: _Block, residuals: _Residuals, groups: _GroupFactors
) -> tuple[_Residuals, _Assessment]:
    """Solves again, a batch at a time, the windows that are in doubt."""
    stride = block.stride
    num_slots = len(block.wanted)
    size = (groups.others.shape[1] + 1) // 2
    doubtful = block.wanted & jnp.isnan(residuals.squares)
    (queue,) = jnp.nonzero(doubtful, size=num_slots + _RETRY_BATCH, fill_value=num_slots)

    def solve(start: jax.Array) -> _Residuals:
        group = pytrees.take(groups, start // stride)
        others = jax.lax.dynamic_slice_in_dim(group.others, start % stride, size)
        others = jnp.where(jnp.arange(size)[:, None] < stride, others, 0)
        factor = numerics.triangular_factor(jnp.concatenate([group.shared, others]))
        fit = _fit(factor, group.offset, block.window)
        return _Residuals(fit.residual, fit.error, fit.spanned.sum())

    def retry(batch: jax.Array, old: _Residuals) -> _Residuals:
        """Solves the next batch of doubtful windows."""
        starts = jax.lax.dynamic_slice_in_dim(queue, batch * _RETRY_BATCH, _RETRY_BATCH)
        new = hardware.current().map(solve, starts)
        return jax.tree.map(lambda x, y: x.at[starts].set(y, mode="drop"), old, new)

    num_batches = -(-doubtful.sum() // _RETRY_BATCH)  # Rounded up.
    residuals = jax.lax.fori_loop(0, num_batches, retry, residuals)
    return residuals, _assess(block, residuals)


def _rank_is_suspect(block: _Block, ranks: jax.Array) -> jax.Array:
    """Says of each window whether its rank falls short while some column has a huge range."""
    sizes = jnp.abs(block.rows[:, :-1])
    width = sizes.shape[1]
    lopsided = (sizes.max(axis=0) / _SAFE_RANGE > _min_positive(sizes)).any()
    full_rank = jnp.where(block.ridge > 0, width, jnp.minimum(width, block.window))
    return lopsided & (ranks < full_rank)


def _spans_more(block: _Block, ranks: jax.Array) -> jax.Array:
    """Says of each window whether its rows and the penalty's span more than `ranks` directions."""
    features = block.rows[:, :-1]
    penalty = block.ridge * jnp.eye(features.shape[1])
    # No window spans more than all the rows do, which usually clears them all at once.
    doubtful = _rank_is_suspect(block, ranks)
    doubtful &= ranks < _balanced_rank(jnp.vstack([features, penalty]))

    def check(start: jax.Array) -> jax.Array:
        """Compares one window's rank with that of its balanced rows."""
        rows = jax.lax.dynamic_slice_in_dim(features, start, len(features) - len(ranks) + 1)
        rows = jnp.where(jnp.arange(len(rows))[:, None] < block.window, rows, 0)
        return ranks[start] < _balanced_rank(jnp.vstack([rows, penalty]))

    def check_if_doubtful(start: jax.Array) -> jax.Array:
        return jax.lax.cond(doubtful[start], check, lambda _: False, start)

    return jax.lax.map(check_if_doubtful, jnp.arange(len(ranks)))


def _min_positive(sizes: jax.Array) -> jax.Array:
    """Returns each column's smallest entry above zero."""
    return sizes.min(axis=0, where=sizes > 0, initial=jnp.inf)


def _balanced_rank(rows: jax.Array) -> jax.Array:
    """Finds the rank after scaling each column's smallest entry to one, then each row's largest."""
    rows = jnp.clip(rows / _min_positive(jnp.abs(rows))[None], -1e300, 1e300)
    for axis in (1, 0):
        largest = jnp.abs(rows).max(axis=axis, keepdims=True)
        rows = rows / numerics.above_zero(largest)
    values = numerics.singular_values(rows)
    return jnp.sum(values > _CLEARLY_SPANNED * values[0])
