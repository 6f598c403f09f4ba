"""Finds the series that fare worst, since a small one could otherwise go badly wrong unseen."""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.metrics import scores
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.pipeline import lags
from rolling_regret.pipeline.history import History

_MAX_NAMED = 3


@serialise.stored("series", "weight", "last_value_squares", "losses", "squares", "history")
class SeriesTotals(NamedTuple):
    """Totals by series, which are on the last axis. Squared errors leave out the burn-in.

    Attributes:
        series: The numbers that identify them, in order.
        weight: The rows' total weight.
        last_value_squares: The squared errors of repeating the series' last value.
        losses: `(runs, series)`: each run's loss, and `squares` its squared errors.
        history: What finds each series' last value.
    """

    series: np.ndarray
    weight: np.ndarray
    last_value_squares: np.ndarray
    losses: np.ndarray
    squares: np.ndarray
    history: History = History()


def metric(scope: Scope) -> Metric | None:
    """Makes the metric. A series of numbers with default lags is judged beside its last value."""
    schema = scope.schema
    if not schema.series:
        return None
    has_last_value = schema.automatic and not (schema.classes or schema.outputs)
    lookback = lags.Lookback(schema, scope.config.data.label_delay, [1])

    def init() -> SeriesTotals:
        none = np.zeros((len(scope.runs), 0))
        return SeriesTotals(np.zeros(0), np.zeros(0), np.zeros(0), none, none)

    def update(state: SeriesTotals, samples: Samples) -> tuple[SeriesTotals, list[Series]]:
        batch = samples.batch
        is_judged = samples.first + np.arange(batch.size) >= int(scope.config.burn_in)
        series, indices = np.unique(
            np.append(state.series, batch.series_or_zeros), return_inverse=True
        )

        def add(totals: np.ndarray, values: np.ndarray) -> np.ndarray:
            return np.bincount(indices, np.append(totals, values))

        def square_errors(predictions: np.ndarray | None) -> np.ndarray:
            if predictions is None or not has_last_value:
                return np.zeros(batch.size)
            errors = np.square(batch.labels - predictions, dtype=np.float64)
            return np.where(is_judged, batch.weights_or_ones * errors, 0)

        history = state.history
        last_values = None
        if has_last_value:
            history, past = lookback.update(history, batch)
            last_values = np.nan_to_num(past.labels[:, 0])
        losses = [outputs.losses for outputs in samples.outputs]
        squares = [square_errors(outputs.predictions) for outputs in samples.outputs]
        after = SeriesTotals(
            series=series,
            weight=add(state.weight, batch.weights_or_ones),
            last_value_squares=add(state.last_value_squares, square_errors(last_values)),
            losses=np.array(list(map(add, state.losses, losses))),
            squares=np.array(list(map(add, state.squares, squares))),
            history=history,
        )
        return after, []

    def result(state: SeriesTotals, effort: Effort) -> tuple[list[Fields], list[Series]]:
        runs = range(len(scope.runs))
        return [{"worst_series": _find_worst(scope, state, run)} for run in runs], []

    return Metric(init, update, result)


def _find_worst(scope: Scope, totals: SeriesTotals, run: int) -> list[scores.SeriesLoss]:
    """Lists the worst series beside their last value; or else those of the largest mean loss."""
    seen = np.flatnonzero(totals.weight > 0)
    means = totals.losses[run, seen] / totals.weight[seen]
    naive = totals.last_value_squares[seen]
    ratios = np.sqrt(totals.squares[run, seen] / np.where(naive > 0, naive, np.inf))
    return [
        scores.SeriesLoss(
            name=scope.series_names.get(totals.series[seen[index]], "(earlier)"),
            mean_loss=float(means[index]),
            weight=float(totals.weight[seen[index]]),
            over_last_value=float(ratios[index]) if naive[index] else None,
        )
        for index in np.lexsort((-means, -ratios))[:_MAX_NAMED]
    ]
