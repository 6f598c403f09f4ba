"""The series that fare worst."""

from typing import Any

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.metrics import base, scores

_MOST_SERIES = 3


def metric(scope: base.Scope) -> base.Metric | None:
    """Where runs predict changes, a series is judged beside its own last value.

    A small one could otherwise go badly wrong unseen. The state has a column for each series: its
    number, its weight, the last value's squared error, and each run's loss and squared error.
    """

    def update(state: np.ndarray, samples: base.Samples) -> tuple[np.ndarray, list[base.Series]]:
        _, labels, weights = chunks.parts(samples.batch.chunk)
        weights = np.ones(len(labels)) if weights is None else weights
        judged = weights * (samples.first + np.arange(len(labels)) >= int(scope.config.burn_in))

        def squares(predictions: Any) -> np.ndarray:
            if predictions is None or not np.ndim(samples.base):
                return np.zeros(len(labels))
            return judged * np.square(labels - predictions, dtype=np.float64)

        own = [weights, squares(0)]
        for outputs in samples.outputs:
            own += [outputs.losses, squares(outputs.predictions)]
        numbers, places = np.unique(np.append(state[0], samples.times.series), return_inverse=True)
        totals = (np.bincount(places, np.append(*x)) for x in zip(state[1:], own, strict=True))
        return np.array([numbers, *totals]), []

    def result(state: np.ndarray, _: base.Effort) -> tuple[list[base.Fields], list[Any]]:
        numbers, weights, naive, *totals = state[:, state[1] > 0]

        def worst(losses: np.ndarray, squares: np.ndarray) -> list[scores.SeriesLoss]:
            means, ratios = losses / weights, np.sqrt(squares / np.where(naive > 0, naive, np.inf))
            return [
                scores.SeriesLoss(
                    scope.series_names.get(numbers[x], "(earlier)"),
                    float(means[x]),
                    float(weights[x]),
                    float(ratios[x]) if naive[x] else None,
                )
                for x in np.lexsort((-means, -ratios))[:_MOST_SERIES]
            ]

        return [{"worst_series": x} for x in map(worst, totals[::2], totals[1::2])], []

    none = np.zeros((3 + 2 * len(scope.runs), 0))
    return base.Metric(lambda: none, update, result) if scope.schema.series else None
