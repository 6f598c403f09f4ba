"""The area under the ROC curve of an endless stream, from a histogram of each class's scores."""

import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret.metrics import base

# Bins are about 1% of the score wide, for scores from 1e-4 to 1e3 in size.
_BINS, _SMALLEST, _REACH = 3072, 1e-4, 17.0


def metric(scope: base.Scope) -> base.Metric | None:
    """For two classes. Its state is `(runs, 2, bins)`: the weight of the samples of each class."""

    def update(counts: np.ndarray, samples: base.Samples) -> tuple[np.ndarray, list[base.Series]]:
        scores = np.array([outputs.aux for outputs in samples.outputs])
        own = slice(max(scope.config.tune_until - samples.first, 0), None)
        return counted(
            counts, scores[:, own], *pytrees.take(chunks.parts(samples.batch.chunk)[1:], own)
        ), []

    def result(counts: np.ndarray, _: base.Effort) -> tuple[list[base.Fields], list[base.Series]]:
        return [{"auc": area(own)} for own in counts], []

    shape = (len(scope.runs), 2, _BINS)
    return base.Metric(lambda: np.zeros(shape), update, result) if scope.has_scores else None


def counted(
    counts: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """The counts after more samples, with `(runs, n, 2)` scores."""
    with np.errstate(invalid="ignore", over="ignore"):
        margins = np.nan_to_num(scores[..., 1] - scores[..., 0])
        squashed = np.arcsinh(margins / _SMALLEST) / (2 * _REACH) + 1 / 2
    bins = np.clip(squashed * _BINS, 0, _BINS - 1).astype(np.int64)
    places = (2 * np.arange(len(counts))[:, None] + labels) * _BINS + bins
    counts = counts.copy()
    added = np.broadcast_to(1.0 if weights is None else weights, places.shape)
    np.add.at(counts.reshape(-1), places.ravel(), added.ravel())  # In the stream's order.
    return counts


def area(counts: np.ndarray) -> float | None:
    """From one run's counts. Two samples in one bin are a tie."""
    negative, positive = counts
    pairs = negative.sum() * positive.sum()
    return float(positive @ (np.cumsum(negative) - negative / 2) / pairs) if pairs else None
