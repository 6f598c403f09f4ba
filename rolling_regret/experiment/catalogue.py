"""The table of metrics, and those that are only a value per sample."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rolling_regret._core import pytrees
from rolling_regret.data.batch import Batch
from rolling_regret.metrics import (
    auc,
    base,
    baselines,
    by_series,
    intervals,
    measures,
    regret,
    scores,
)
from rolling_regret.monitoring import monitor


def loss(scope: base.Scope) -> base.Metric:
    def fields(found: dict[str, base.Statistics]) -> base.Fields:
        mean, highest, _, weight = found["window_loss"]
        return {"mean_loss": mean, "worst_loss": scores.WorstLoss(*highest), "mean_weight": weight}

    def values(_: None, samples: base.Samples) -> tuple[None, Any]:
        return None, [[outputs.losses for outputs in samples.outputs]]

    return base.windowed(scope, ["window_loss"], values, fields, sums=True)


def error(scope: base.Scope) -> base.Metric:
    """By the measure that suits the loss. The worst coverage is the furthest from its quantile."""
    measure = measures.of(scope.runs[0].model)

    def values(_: None, samples: base.Samples) -> tuple[None, Any]:
        labels = samples.batch.chunk[1]
        unknown = np.full(labels.shape, np.nan)
        predictions = [unknown if x.predictions is None else x.predictions for x in samples.outputs]
        return None, [measures.errors(measure, np.array(predictions, np.float64), labels)]

    def fields(found: dict[str, base.Statistics]) -> base.Fields:
        mean, highest, lowest, _ = found["error"]
        if (aim := measure.quantile) is None:
            return {"error": scores.Error(mean, highest.value)}
        furthest = max(highest, lowest, key=lambda x: (abs(x.value - aim), -x.start))
        return {"error": scores.Error(mean, *furthest)}

    return base.windowed(scope, ["error"], values, fields)


def custom(scope: base.Scope) -> base.Metric | None:
    """What a config file's model returns beside its loss."""

    def values(_: None, samples: base.Samples) -> tuple[None, Any]:
        return None, np.swapaxes([jax.tree.leaves(x.aux) for x in samples.outputs], 0, 1)

    def fields(found: dict[str, base.Statistics]) -> base.Fields:
        each = (
            scores.MetricSummary(x.mean, x.lowest.value, x.highest.value) for x in found.values()
        )
        return {"metrics": dict(zip(scope.aux, each, strict=True))}

    columns = list(map(scores.metric_column, scope.aux))
    return base.windowed(scope, columns, values, fields) if columns else None


def tuning(scope: base.Scope) -> base.Metric | None:
    """What a learner's step may be chosen by: its measures on the samples before `tune_until`."""
    if not (until := scope.config.tune_until):
        return None
    config = scope.config.replace({"burn_in": 0, "tune_until": 0})
    early = scope._replace(runs=[run._replace(config=config) for run in scope.runs])
    parts = [x for x in (loss(early), error(early), custom(early)) if x]

    def update(states: list[Any], samples: base.Samples) -> tuple[list[Any], list[Any]]:
        if samples.first >= until:
            return states, []
        chunk, outputs = pytrees.take(
            (samples.batch.chunk, list(samples.outputs)), slice(until - samples.first)
        )
        own = samples._replace(batch=Batch.from_chunk(chunk), outputs=outputs, clock=None)
        return [x.update(state, own)[0] for x, state in zip(parts, states, strict=True)], []

    def result(states: list[Any], effort: base.Effort) -> tuple[list[base.Fields], list[Any]]:
        each = (x.result(state, effort)[0] for x, state in zip(parts, states, strict=True))
        return [{"tuning": _measures(scores.Scores.of(x))} for x in zip(*each, strict=True)], []

    return base.Metric(lambda: [x.init() for x in parts], update, result)


def _measures(found: scores.Scores) -> dict[str, float]:
    own = {name: x.mean for name, x in (found.metrics or {}).items()}
    return own | {
        "worst_loss": found.worst_loss.value,
        "mean_loss": found.mean_loss,
        "error": found.error.mean,
    }


# Each gives None where it does not apply. A checkpoint stores its state under its name here.
METRICS: dict[str, Callable[[base.Scope], base.Metric | None]] = {
    "loss": loss,
    "error": error,
    "baselines": baselines.metric,
    "custom": custom,
    "regret": regret.certified,
    "bound": regret.bound,
    "auc": auc.metric,
    "monitor": monitor.metric,
    "intervals": intervals.metric,
    "series": by_series.metric,
    "tuning": tuning,
}


def of(scope: base.Scope) -> dict[str, base.Metric]:
    """Those that apply."""
    return {name: metric for name, make in METRICS.items() if (metric := make(scope))}
