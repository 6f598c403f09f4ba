"""Logs of a model that is right, in all the ways that real logs are awkward; and their verdicts."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.metrics import base
from rolling_regret.metrics.monitor_records import AuditTotals
from rolling_regret.models.linear import Linear
from rolling_regret.monitoring import logged_scores, monitor
from rolling_regret.scan import step

KINDS = ("classes", "rare", "many", "counts", "rare counts", "heavy", "claims", "forecast")
_HORIZON = 24  # Of a forecast, in steps.


class LogArguments(TypedDict):
    """The arguments of `audited`."""

    model: Linear
    predictions: np.ndarray
    chunk: chunks.Chunk
    window: int
    delay: int


class _Draw(NamedTuple):
    """A problem's model, its true predictions, and labels that are drawn about them."""

    model: Linear
    predictions: np.ndarray
    labels: np.ndarray


def right_log(seed: int, width: int | None = None, kind: str | None = None) -> LogArguments:
    """Generates a log whose predictions are the true means, given the past."""
    rng = np.random.default_rng(seed)
    kind = kind or KINDS[seed % len(KINDS)]
    width = width or int(rng.choice([2, 5, 20, 50]))
    window = int(rng.choice([200, 500]))
    count = window * int(rng.integers(8, 40))
    features = rng.normal(size=(count, width))
    features[:, 0] += rng.choice([0, 2]) * np.linspace(-1, 1, count)  # The features shift.
    score = features @ rng.normal(size=width) / np.sqrt(width)
    # Some days are bad for all rows at once, by more than any model could know.
    days = rng.normal(size=count) * (rng.random(count) < rng.choice([0, 0.05]))
    shock = np.repeat(days, window // 4)[:count]

    if kind in ("classes", "rare", "many"):
        draw = _draw_classes(rng, kind, width, score, shock)
    elif kind in ("counts", "rare counts"):
        draw = _draw_counts(rng, kind, width, score, shock, overdispersed=seed % 3 > 0)
    else:
        draw = _draw_numbers(rng, kind, width, score, shock)
    weightings = [np.ones(count), rng.lognormal(size=count), np.where(draw.labels > 0, 10.0, 1)]
    return LogArguments(
        model=draw.model,
        predictions=draw.predictions,
        chunk=(features, draw.labels, weightings[seed % 3]),
        window=window,
        delay=int(rng.choice([0, 0, window])),
    )


def monitor_log(
    model: Linear, predictions: ArrayLike, chunk: chunks.Chunk, window: int, delay: int = 0
) -> list[AuditTotals]:
    """Returns what the command would say after each period, without its files."""
    scope = make_scope(model, window, delay)
    setup = monitor.setup_of(scope, scope.runs[0])
    state = monitor.init(setup)
    results = []
    for samples, scores in replay(model, predictions, chunk, window, delay):
        state, _ = monitor.update(setup, state, samples, scores)
        totals = monitor.result(setup, state)
        assert totals is not None
        results.append(totals)
    return results


def make_scope(model: Linear, window: int, delay: int = 0) -> base.Scope:
    """Makes the scope of one logged model, whose features are named x0, x1 and so on."""
    config = Config.of({"window": window, "data.label_delay": delay})
    classes = None
    if model.num_classes:
        classes = tuple(str(number) for number in range(model.num_classes))
    names = [f"x{index}" for index in range(model.num_features)]
    schema = Schema.of_array(model.num_features, names=names, classes=classes)
    return base.Scope([base.ScoredRun(0, "log", None, None, config, model, logged=True)], schema)


def replay(
    model: Linear, predictions: ArrayLike, chunk: chunks.Chunk, size: int, delay: int = 0
) -> Iterator[tuple[base.Samples, np.ndarray]]:
    """Yields a log's whole chunks of `size` rows as a metric gets them, with their scores."""
    log = Batch.from_chunk(model.checked(chunk))
    scores = logged_scores.scores_of(model, predictions)
    for first in range(0, log.size - size + 1, size):
        rows = slice(first, first + size)
        batch = log.take(rows)
        samples = base.Samples(
            batch=batch,
            outputs=[step.Outputs(None, None, scores[rows])],
            clock=None,
            outstanding=np.full(size + 1, delay),
            raw=batch.features[batch.weights_or_ones > 0],
            first=first,
        )
        yield samples, scores[rows]


def _draw_classes(
    rng: np.random.Generator, kind: str, width: int, score: np.ndarray, shock: np.ndarray
) -> _Draw:
    num_classes = 4 if kind == "many" else 2
    if kind == "rare":
        score = score - 5
    odds = np.exp(np.outer(score, np.linspace(0, 1, num_classes)))
    predictions = odds / odds.sum(axis=1, keepdims=True)
    odds = odds * np.exp(np.outer(shock, np.arange(num_classes) == 1))
    labels = (np.log(odds) + rng.gumbel(size=odds.shape)).argmax(axis=1)
    return _Draw(Linear("logistic", width, num_classes), predictions, labels)


def _draw_counts(
    rng: np.random.Generator,
    kind: str,
    width: int,
    score: np.ndarray,
    shock: np.ndarray,
    *,
    overdispersed: bool,
) -> _Draw:
    mean_count = 0.005 if kind == "rare counts" else 3
    predictions = np.exp(score / 2) * mean_count
    rates = predictions
    if overdispersed:
        rates = rates * rng.gamma(2, 1 / 2, len(score))
    labels = rng.poisson(rates * np.exp(shock / 2))
    return _Draw(Linear("poisson", width), predictions, labels)


def _draw_numbers(
    rng: np.random.Generator, kind: str, width: int, score: np.ndarray, shock: np.ndarray
) -> _Draw:
    count = len(score)
    predictions = score
    noise = rng.standard_t(2.5, count) + shock
    if kind == "claims":
        predictions = 5 * np.exp(score / 2)
        claims = (rng.random(count) < predictions / 1000) * rng.exponential(1000, count)
        noise = claims - predictions
    elif kind == "forecast":  # Neighbours share most of their error.
        noise = np.convolve(rng.normal(size=count + _HORIZON - 1), np.ones(_HORIZON), "valid")
    return _Draw(Linear("squared", width), predictions, predictions + noise)
