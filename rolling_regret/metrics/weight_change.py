"""Tests whether the best linear weights changed within a stretch of rows, whatever the learner.

One robust fit serves the whole stretch. If nothing changed, each row's pull on each weight has the
same mean in any spell of rows as outside it. So the test compares those means for many spells, as
in the score tests of Nyblom (1989), with variances that allow for noise that changes or comes in
runs. A change that lasts is a spell that runs to the stretch's end.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks

_MAX_FEATURES = 256  # Of more, those with the most values that are not 0 are kept.
_NUM_BLOCKS = 96
_MIN_BLOCK_ROWS = 3
_MIN_BLOCKS_PER_SIDE = 3
_SHORT_SPELLS = (4, 8, 16, 32)  # In blocks.
_FIT_STEPS = 12
_RIDGE = 0.02  # It makes correlated features share a change.
_MAX_DEVIATIONS = 6  # Of a feature.
_HUBER_WIDTH = 4  # Times the median residual.
_MIN_SHARE = 0.02  # Of the change in the scores, that a feature must account for to be named.


class Rows(NamedTuple):
    """Rows that are ready for a fit.

    Attributes:
        design: The features in standard deviations from their means, and last a constant.
        targets: `(rows, outputs)` numbers, or an indicator for each class.
        classifies: Whether the targets are classes.
        columns: The index of each of the design's features among the stream's.
        means: Each feature's mean, in standard deviations from 0.
    """

    design: np.ndarray
    targets: np.ndarray
    classifies: bool
    columns: np.ndarray
    means: np.ndarray

    def take(self, rows: slice) -> "Rows":
        """Selects some of the rows."""
        return self._replace(design=self.design[rows], targets=self.targets[rows])


class Scan(NamedTuple):
    """The fit of a whole stretch, and the evidence of other weights in each spell.

    Attributes:
        weights: `(design's columns, outputs)`.
        losses: Each row's loss under them.
        spells: `(spells, 2)`: each one's first row, and the row after its last.
        scores: `(spells, design's columns, outputs)`: each weight's change in standard errors.
    """

    weights: np.ndarray
    losses: np.ndarray
    spells: np.ndarray
    scores: np.ndarray


class Move(NamedTuple):
    """How the weights changed in a spell, and by what factor the old ones then lose more."""

    change: np.ndarray
    staleness: float


def prepare(features: chunks.Rows, labels: np.ndarray, num_classes: int) -> Rows:
    """Standardises raw features, in which NaN is a missing value. Numbers have no classes."""
    columns = np.arange(features.shape[1])
    if len(columns) > _MAX_FEATURES:
        if sparse.issparse(features):
            filled = np.bincount(features.indices, minlength=len(columns))
        else:
            filled = np.count_nonzero(features, axis=0)
        columns = np.sort(np.argsort(-filled, kind="stable")[:_MAX_FEATURES])
        features = features[:, columns]
    values = chunks.dense(features).astype(np.float64)
    is_present = ~np.isnan(values)
    values = np.where(is_present, values, 0)
    means = values.sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)
    values = (values - means) * is_present
    spread = values.std(axis=0)
    varies = spread > 1e-9 * np.abs(values).max(axis=0, initial=0)
    values = np.clip(values[:, varies] / spread[varies], -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    design = np.column_stack([values, np.ones(len(values))])
    if num_classes:
        targets = np.eye(num_classes)[labels.astype(int)]
    else:
        targets = labels.reshape(len(labels), -1).astype(np.float64)
    return Rows(design, targets, num_classes > 0, columns[varies], means[varies] / spread[varies])


def scan(rows: Rows) -> Scan:
    """Fits the rows, and scores a change in each weight in each of about 250 spells."""
    count = len(rows.design)
    start = np.zeros((rows.design.shape[1], rows.targets.shape[1]))
    if not rows.classifies:
        start[-1] = np.median(rows.targets, axis=0)
    weights = _fit(rows, start)
    leverages = rows.design @ _invert_gram(rows.design)
    residuals = _compute_residuals(rows, weights)

    num_blocks = min(_NUM_BLOCKS, count // _MIN_BLOCK_ROWS)
    edges = np.linspace(0, count, num_blocks + 1).astype(int)
    blocks = list(itertools.starmap(slice, itertools.pairwise(edges)))
    pulls = np.array([leverages[block].T @ residuals[block] for block in blocks])
    squares = np.array([(leverages[block] ** 2).T @ residuals[block] ** 2 for block in blocks])
    spells = _list_spells(num_blocks)
    scores = _compare_sides(pulls, squares, edges, spells)
    return Scan(weights, _compute_losses(rows, weights), edges[spells], scores)


def measure_move(rows: Rows, weights: np.ndarray, spell: np.ndarray, reach: int) -> Move:
    """Fits up to `reach` rows before a spell and in it, from the weights of the whole stretch."""
    begin, end = spell
    later = rows.take(slice(begin, min(end, begin + reach)))
    old = _fit(rows.take(slice(max(begin - reach, 0), begin)), weights)
    new = _fit(later, weights)
    stale, fresh = (_trim_mean(_compute_losses(later, each)) for each in (old, new))
    return Move(new - old, stale / fresh if fresh else np.inf)


def attribute(rows: Rows, change: np.ndarray, is_candidate: np.ndarray) -> dict[int, float]:
    """Gives the few columns that account for a change of one output's weights, largest first.

    A fit spreads a change over columns that say the same, such as the categories of one column. So
    they are picked one by one, as in orthogonal matching pursuit. The constant is named only if
    the others leave most of the change in the mean score unexplained.
    """
    features = rows.design[:, :-1]
    target = features @ change[:-1]
    left = target
    chosen: list[int] = []
    changes = np.zeros(0)
    while True:
        gains = (left @ features) ** 2 / np.sum(features**2, axis=0) * is_candidate[:-1]
        if gains.max(initial=0) <= _MIN_SHARE * (target @ target):
            break
        chosen.append(int(gains.argmax()))
        changes = np.linalg.lstsq(features[:, chosen], target)[0]
        left = target - features[:, chosen] @ changes
    moved = sorted(zip(chosen, changes.tolist(), strict=True), key=lambda pair: -abs(pair[1]))
    explained = changes @ rows.means[chosen]
    if is_candidate[-1] and abs(change[-1]) > 2 * abs(explained):
        place = 0 if abs(change[-1] - explained) > np.abs(changes).max(initial=0) else len(moved)
        moved.insert(place, (len(change) - 1, float(change[-1] - explained)))
    return dict(moved)


def _list_spells(num_blocks: int) -> np.ndarray:
    """Gives the first block and the end of each spell: those that last, and then short ones."""
    last = num_blocks - _MIN_BLOCKS_PER_SIDE
    spells = [(begin, num_blocks) for begin in range(_MIN_BLOCKS_PER_SIDE, last + 1)]
    for length in _SHORT_SPELLS:
        begins = range(_MIN_BLOCKS_PER_SIDE, num_blocks - length, length // 4)
        spells += [(begin, begin + length) for begin in begins]
    return np.array(spells)


def _compare_sides(
    pulls: np.ndarray, squares: np.ndarray, edges: np.ndarray, spells: np.ndarray
) -> np.ndarray:
    """Divides the difference of the mean pulls, in and outside each spell, by its standard error.

    The variance is the largest of four estimates: from all rows, from each side's own rows, from
    each side's blocks, and from the blocks outside, since a short spell has too few of its own.
    """

    def split(values: np.ndarray) -> np.ndarray:
        """Gives the sums outside and inside each spell, on a new first axis."""
        totals = values.cumsum(axis=0)
        begins, ends = spells.T
        inside = totals[ends - 1] - totals[begins - 1]
        return np.stack([totals[-1] - inside, inside])

    rows = split(np.diff(edges))[..., None, None]
    blocks = split(np.ones(len(pulls)))[..., None, None]
    totals = split(pulls)
    pooled = squares.sum(axis=0) / edges[-1] / rows
    by_rows = (split(squares) - totals**2 / rows) / rows**2
    by_blocks = (split(pulls**2) - totals**2 / blocks) / rows**2 * blocks / (blocks - 1)
    by_outside = by_blocks[0] * rows[0] / rows
    estimates = (pooled, by_rows, by_blocks, by_outside)
    variance = np.max([each.sum(axis=0) for each in estimates], axis=0)
    outside, inside = totals / rows
    return (inside - outside) / np.sqrt(np.where(variance > 0, variance, np.inf))


def _fit(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Takes steps of Huber's or of logistic regression, with one bound on the Hessian for all."""
    max_curvature = 0.5 if rows.classifies else 1.0
    inverse = _invert_gram(rows.design) / (max_curvature * len(rows.design))
    for _ in range(_FIT_STEPS):
        weights = weights + inverse @ (rows.design.T @ _compute_residuals(rows, weights))
    return weights


def _invert_gram(design: np.ndarray) -> np.ndarray:
    return np.linalg.inv(design.T @ design / len(design) + _RIDGE * np.eye(design.shape[1]))


def _compute_residuals(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Gives residuals that are bounded, so that no outlier looks like a change."""
    scores = rows.design @ weights
    if rows.classifies:
        return rows.targets - np.exp(_log_softmax(scores))
    residuals = rows.targets - scores
    sizes = np.abs(residuals)
    typical = np.median(sizes, axis=0)
    limit = _HUBER_WIDTH * np.where(typical > 0, typical, sizes.mean(axis=0))
    return np.clip(residuals, -limit, limit)


def _compute_losses(rows: Rows, weights: np.ndarray) -> np.ndarray:
    scores = rows.design @ weights
    if rows.classifies:
        return -np.sum(rows.targets * _log_softmax(scores), axis=1)
    return np.sum((rows.targets - scores) ** 2, axis=1) / 2


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _trim_mean(losses: np.ndarray) -> float:
    return float(np.minimum(losses, np.quantile(losses, 0.99)).mean())
