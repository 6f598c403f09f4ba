"""The metrics that are one value for each row: the loss, the error, and a model's own."""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import pytrees
from rolling_regret.metrics import measures, scores, without_outliers
from rolling_regret.metrics.base import Effort, Fields, Metric, Samples, Scope, Series
from rolling_regret.metrics.windows import Statistics, WindowMeans, WindowState
from rolling_regret.scan.step import Outputs


def loss_metric(scope: Scope) -> Metric:
    """Makes the metric of the mean loss and of each window's total loss."""

    def select(fields: Fields) -> Fields:
        assert isinstance(fields["worst_loss"], scores.WorstLoss)
        kept = {"worst_loss": fields["worst_loss"].value, "mean_loss": fields["mean_loss"]}
        if isinstance(fields["after_start"], scores.WorstLoss):
            kept["after_start"] = fields["after_start"].value
        return kept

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
        return {
            "mean_loss": loss.mean,
            "worst_loss": scores.WorstLoss(*loss.highest),
            "after_start": loss.after_start and scores.WorstLoss(*loss.after_start),
            "mean_weight": loss.mean_weight,
        }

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


def _also_without_outliers(metric: Metric, select: Callable[[Fields], Fields]) -> Metric:
    def update(state: WindowState, samples: Samples) -> tuple[WindowState, list[Series]]:
        return metric.update(state, _zero_outliers(samples))

    return without_outliers.fork(metric, metric._replace(update=update), select)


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
        "worst_loss": (found.after_start or found.worst_loss).value,
        "mean_loss": found.mean_loss,
        "error": found.error.mean,
    }
