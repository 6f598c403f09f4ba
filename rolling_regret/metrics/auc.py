"""The area under the ROC curve of an endless stream, from a histogram of each class's scores."""

import numpy as np

from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series

# Bins are about 1% of the score wide, for scores from 1e-4 to 1e3 in size.
_BINS = 3072
_SMALLEST_SCORE = 1e-4
_REACH = 17.0  # The inverse hyperbolic sine of the largest score over the smallest.


def metric(scope: Scope) -> Metric | None:
    """Makes the AUC of two classes. Its state is each class's weight by bin, `(runs, 2, bins)`."""
    if not scope.has_scores:
        return None

    def update(counts: np.ndarray, samples: Samples) -> tuple[np.ndarray, list[Series]]:
        scores = np.array([outputs.aux for outputs in samples.outputs])
        rows = slice(max(scope.config.tune_until - samples.first, 0), None)
        labels = samples.batch.labels[rows]
        weights = samples.batch.weights_or_ones[rows]
        return add_scores(counts, scores[:, rows], labels, weights), []

    def result(counts: np.ndarray, effort: Effort) -> tuple[list[Fields], list[Series]]:
        return [{"auc": compute_area(own)} for own in counts], []

    return Metric(lambda: np.zeros((len(scope.runs), 2, _BINS)), update, result)


def add_scores(
    counts: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns the counts after rows that have these `(runs, n, 2)` scores."""
    with np.errstate(invalid="ignore", over="ignore"):
        margins = np.nan_to_num(scores[..., 1] - scores[..., 0])
        squashed = np.arcsinh(margins / _SMALLEST_SCORE) / (2 * _REACH) + 1 / 2
    bins = np.clip(squashed * _BINS, 0, _BINS - 1).astype(np.int64)
    cells = (2 * np.arange(len(counts))[:, None] + labels) * _BINS + bins
    counts = counts.copy()
    weights = np.broadcast_to(weights, cells.shape)
    np.add.at(counts.reshape(-1), cells.ravel(), weights.ravel())  # In the stream's order.
    return counts


def compute_area(counts: np.ndarray) -> float | None:
    """Computes the AUC from one run's counts. Two rows in one bin are a tie.

    It is None unless both classes have been seen.
    """
    negative, positive = counts
    pairs = negative.sum() * positive.sum()
    if pairs == 0:
        return None
    return float(positive @ (np.cumsum(negative) - negative / 2) / pairs)
