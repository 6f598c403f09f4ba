"""Logs of a model that is right, in all the ways that real logs are awkward; and their verdicts."""

from typing import Any

import numpy as np

from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.experiment import catalogue
from rolling_regret.metrics import base, monitor_records
from rolling_regret.models.linear import Linear
from rolling_regret.monitoring import challenger
from rolling_regret.pipeline import lags
from rolling_regret.scan import step

KINDS = ("classes", "rare", "many", "counts", "rare counts", "heavy", "claims", "forecast")


def right_log(seed: int, width: int | None = None, kind: str | None = None) -> dict[str, Any]:
    """Arguments for `audited`. The predictions are the true means, given the past."""
    rng = np.random.default_rng(seed)
    kind, width = kind or KINDS[seed % len(KINDS)], width or int(rng.choice([2, 5, 20, 50]))
    window = int(rng.choice([200, 500]))
    count = window * int(rng.integers(8, 40))
    features = rng.normal(size=(count, width))
    features[:, 0] += rng.choice([0, 2]) * np.linspace(-1, 1, count)  # The features shift.
    score = features @ rng.normal(size=width) / np.sqrt(width)
    # Some days are bad for all rows at once, by more than any model could know.
    days = rng.normal(size=count) * (rng.random(count) < rng.choice([0, 0.05]))
    shock = np.repeat(days, window // 4)[:count]
    if kind in ("classes", "rare", "many"):
        classes = 4 if kind == "many" else 2
        odds = np.exp(np.outer(score - 5 * (kind == "rare"), np.linspace(0, 1, classes)))
        predictions = odds / odds.sum(axis=1, keepdims=True)
        odds = odds * np.exp(np.outer(shock, np.arange(classes) == 1))
        labels = (np.log(odds) + rng.gumbel(size=odds.shape)).argmax(axis=1)
        model = Linear("logistic", width, classes)
    elif "counts" in kind:
        predictions = np.exp(score / 2) * (0.005 if "rare" in kind else 3)
        spread = rng.gamma(2, 1 / 2, count) if seed % 3 else 1
        labels = rng.poisson(predictions * spread * np.exp(shock / 2))
        model = Linear("poisson", width)
    else:
        predictions, noise = score, rng.standard_t(2.5, count) + shock
        if kind == "claims":
            predictions = 5 * np.exp(score / 2)
            noise = (rng.random(count) < predictions / 1000) * rng.exponential(
                1000, count
            ) - predictions
        elif kind == "forecast":  # Neighbours share most of their error, as 24 steps ahead.
            noise = np.convolve(rng.normal(size=count + 23), np.ones(24), "valid")
        labels, model = predictions + noise, Linear("squared", width)
    weights = [np.ones(count), rng.lognormal(size=count), np.where(labels > 0, 10.0, 1)][seed % 3]
    chunk = features, labels, weights
    return {
        "model": model,
        "predictions": predictions,
        "chunk": chunk,
        "window": window,
        "delay": int(rng.choice([0, 0, window])),
    }


def audited(
    model: Linear, predictions: Any, chunk: Any, window: int, delay: int = 0
) -> list[monitor_records.AuditTotals]:
    """The command's audit after each period, without its files."""
    config = Config.of({"window": window, "data.label_delay": delay})
    classes = tuple(map(str, range(model.num_classes or 0))) or None
    schema = Schema.of_array(
        model.num_features, names=[f"x{i}" for i in range(model.num_features)], classes=classes
    )
    scope = base.Scope([base.ScoredRun(0, "log", None, None, config, model, True)], schema)
    monitor = catalogue.METRICS["monitor"](scope)
    assert monitor
    state = monitor.init()
    found = []
    logged = challenger.scores_of(model, predictions)
    for first in range(0, len(logged) - window + 1, window):
        rows = slice(first, first + window)
        part = model.checked(tuple(x[rows] for x in chunk))
        outputs = [step.Outputs(None, None, logged[rows])]
        raw = part[0][part[2] > 0] if part[2:] else part[0]
        samples = base.Samples(
            Batch.from_chunk(part), outputs, None, np.full(window + 1, delay), lags.Times(), raw
        )
        state, _ = monitor.update(state, samples)
        (fields,), _ = monitor.result(state, "full")
        found.append(fields["audit"])
    return found
