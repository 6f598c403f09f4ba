"""The table of the metrics that the command computes."""

from collections.abc import Callable

from rolling_regret.metrics import (
    auc,
    baselines,
    by_series,
    every_length,
    explanation,
    intervals,
    per_row,
    regret,
)
from rolling_regret.metrics.base import Metric, Scope
from rolling_regret.monitoring import monitor

# Each gives None where it does not apply. A checkpoint stores its state under its name here.
METRICS: dict[str, Callable[[Scope], Metric | None]] = {
    "loss": per_row.loss_metric,
    "error": per_row.error_metric,
    "baselines": baselines.metric,
    "custom": per_row.custom_metric,
    "every_length": every_length.metric,  # It may refuse a stream, so it comes before the solves.
    "regret": regret.certified_metric,
    "bound": regret.bound_metric,
    "explanation": explanation.metric,
    "auc": auc.metric,
    "monitor": monitor.metric,
    "intervals": intervals.metric,
    "series": by_series.metric,
    "tuning": per_row.tuning_metric,
}


def metrics_of(scope: Scope) -> dict[str, Metric]:
    """Makes the metrics that apply to a scope."""
    made = {name: make(scope) for name, make in METRICS.items()}
    return {name: metric for name, metric in made.items() if metric}
