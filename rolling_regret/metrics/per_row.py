"""The metrics that are one value for each row: the loss, the error, and a model's own."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import pytrees, serialise
from rolling_regret.metrics import measures, scores
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.metrics.windows import Statistics, WindowMeans, WindowState
from rolling_regret.scan.step import Outputs


def loss_metric(scope: Scope) -> Metric:
    """Makes the metric of the mean loss and of each window's total loss."""

    def select(fields: Fields) -> Fields:
        assert isinstance(fields["worst_loss"], scores.WorstLoss)
        return {"worst_loss": fields["worst_loss"].value, "mean_loss": fields["mean_loss"]}

    return _also_without_outliers(_losses(scope), select)


def error_metric(scope: Scope) -> Metric:
    """Makes the metric of the error, by the measure that suits the loss."""

    def select(fields: Fields) -> Fields:
        assert isinstance(fields["error"], scores.Error)
        return {"error": fields["error"].mean}

    return _also_without_outliers(_errors(scope), select)


def custom_metric(scope: Scope) -> Metric | None:
    """Makes the metric of what a config file's model returns beside its loss."""
    if not scope.aux:
        return None

    def values(carry: None, samples: Samples) -> tuple[None, ArrayLike]:
        return None, np.swapaxes([jax.tree.leaves(own.aux) for own in samples.outputs], 0, 1)

    def fields(statistics: dict[str, Statistics]) -> Fields:
        summaries = (
            scores.MetricSummary(each.mean, each.lowest.value, each.highest.value)
            for each in statistics.values()
        )
        return {"metrics": dict(zip(scope.aux, summaries, strict=True))}

    return WindowMeans(scope, list(map(scores.metric_column, scope.aux)), values, fields).metric()


def tuning_metric(scope: Scope) -> Metric | None:
    """Makes the metric that steps are chosen by: each measure on the rows before `tune_until`."""
    until = scope.config.tune_until
    if not until:
        return None
    config = scope.config.replace({"burn_in": 0, "tune_until": 0})
    early = scope._replace(runs=[run._replace(config=config) for run in scope.runs])
    parts = list(filter(None, (_losses(early), _errors(early), custom_metric(early))))

    def init() -> list[WindowState]:
        return [part.init() for part in parts]

    def update(
        states: list[WindowState], samples: Samples
    ) -> tuple[list[WindowState], list[Series]]:
        if samples.first >= until:
            return states, []
        samples = _zero_outliers(samples)
        rows = slice(until - samples.first)
        outputs = pytrees.take(list(samples.outputs), rows)
        samples = samples._replace(batch=samples.batch.take(rows), outputs=outputs, clock=None)
        updated = [part.update(state, samples) for part, state in zip(parts, states, strict=True)]
        return [state for state, _ in updated], []

    def result(states: list[WindowState], effort: Effort) -> tuple[list[Fields], list[Series]]:
        results = [part.result(state, effort) for part, state in zip(parts, states, strict=True)]
        by_run = zip(*(fields for fields, _ in results), strict=True)
        return [{"tuning": _list_measures(scores.Scores.of(own))} for own in by_run], []

    return Metric(init, update, result)


def _losses(scope: Scope) -> Metric:
    def values(carry: None, samples: Samples) -> tuple[None, ArrayLike]:
        return None, [[outputs.losses for outputs in samples.outputs]]

    def fields(statistics: dict[str, Statistics]) -> Fields:
        loss = statistics["window_loss"]
        worst = scores.WorstLoss(loss.highest.value, loss.highest.start, loss.highest.span)
        return {"mean_loss": loss.mean, "worst_loss": worst, "mean_weight": loss.mean_weight}

    return WindowMeans(scope, ["window_loss"], values, fields, sums=True).metric()


def _errors(scope: Scope) -> Metric:
    measure = measures.measure_of(scope.runs[0].model)

    def values(carry: None, samples: Samples) -> tuple[None, ArrayLike]:
        labels = samples.batch.labels
        predictions = np.full((len(samples.outputs), *labels.shape), np.nan)
        for run, outputs in enumerate(samples.outputs):
            if outputs.predictions is not None:
                predictions[run] = outputs.predictions
        return None, [measures.compute_errors(measure, predictions, labels)]

    def fields(statistics: dict[str, Statistics]) -> Fields:
        error = statistics["error"]
        aim = measure.quantile
        if aim is None:
            return {"error": scores.Error(error.mean, error.highest.value)}
        # The worst coverage is the furthest from its quantile.
        worst = max(error.highest, error.lowest, key=lambda x: (abs(x.value - aim), -x.start))
        return {"error": scores.Error(error.mean, worst.value, worst.start, worst.span)}

    return WindowMeans(scope, ["error"], values, fields).metric()


class _Forked(NamedTuple):
    """A metric's state over all rows; and, from the first outlier on, over the other rows."""

    all_rows: WindowState
    other_rows: WindowState | None = None

    def to_arrays(self) -> serialise.Arrays:
        """Gives the states as named arrays."""
        others = serialise.to_arrays(self.other_rows, "without_outliers")
        return serialise.to_arrays(self.all_rows) | others

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "_Forked") -> "_Forked":
        """Inverts `to_arrays`."""
        others = serialise.under("without_outliers", arrays)
        other_rows = serialise.from_arrays(others, like.all_rows) if others else None
        return _Forked(serialise.from_arrays(arrays, like.all_rows), other_rows)


def _also_without_outliers(metric: Metric, select: Callable[[Fields], Fields]) -> Metric:
    """Adds the field `without_outliers`, which learners are ranked by.

    One label of 1e9 makes every learner's worst window about equal, and noise would pick a winner.
    """

    def update(state: _Forked, samples: Samples) -> tuple[_Forked, list[Series]]:
        others = state.other_rows
        if others is None and samples.has_outliers:
            others = state.all_rows
        if others is not None:
            others, _ = metric.update(others, _zero_outliers(samples))
        all_rows, series = metric.update(state.all_rows, samples)
        return _Forked(all_rows, others), series

    def result(state: _Forked, effort: Effort) -> tuple[list[Fields], list[Series]]:
        fields, series = metric.result(state.all_rows, effort)
        if state.other_rows is not None:
            others, _ = metric.result(state.other_rows, effort)
            for own, without in zip(fields, others, strict=True):
                own["without_outliers"] = select(without)
        return fields, series

    return Metric(lambda: _Forked(metric.init()), update, result)


def _zero_outliers(samples: Samples) -> Samples:
    """Gives every run a loss and an error of 0 on the rows that were clipped for learning."""
    clipped = samples.clipped
    if clipped is None or not clipped.any():
        return samples

    def zero(outputs: Outputs) -> Outputs:
        predictions = outputs.predictions
        if predictions is not None:
            predictions = np.where(clipped, samples.batch.labels.T, predictions.T).T
        return Outputs(np.where(clipped, 0, outputs.losses), predictions, outputs.aux)

    return samples._replace(outputs=list(map(zero, samples.outputs)))


def _list_measures(found: scores.Scores) -> dict[str, float]:
    own = {name: summary.mean for name, summary in (found.metrics or {}).items()}
    return own | {
        "worst_loss": found.worst_loss.value,
        "mean_loss": found.mean_loss,
        "error": found.error.mean,
    }
