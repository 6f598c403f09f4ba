"""Logs of a right model, awkward as real logs are; logs with faults; and their verdicts."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from rolling_regret._core import chunks, durations
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.columns import Column, Kind
from rolling_regret.data.schema import Clock, Schema
from rolling_regret.metrics import base
from rolling_regret.metrics.monitor_records import AuditTotals
from rolling_regret.models.linear import Linear
from rolling_regret.monitoring import logged_scores, monitor
from rolling_regret.scan import step

KINDS = ("classes", "rare", "many", "counts", "rare counts", "heavy", "claims", "forecast")
_HORIZON = 24  # Of a forecast, in steps.
_MONDAY = 1_704_067_200  # 2024-01-01, in seconds.

FAULTS = (
    "errors x5",
    "errors x3",
    "lost sharpness",
    "blank input, numbers",
    "blank input, classes",
    "hour",
    "weekday",
    "new region",
)
FAULT_WINDOW = 200


class LogArguments(TypedDict):
    """The arguments of `monitor_log`."""

    model: Linear
    predictions: np.ndarray
    chunk: chunks.Chunk
    window: int
    delay: int
    spacing: float | None


class FaultyLog(NamedTuple):
    """A log with the columns "time", "p" and "y", the fault's first row, and the column to name."""

    frame: pd.DataFrame
    start: int
    column: str | None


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
    score = score + rng.choice([0, 1]) * _draw_season(rng, count, window)

    if kind in ("classes", "rare", "many"):
        draw = _draw_classes(rng, kind, width, score, shock)
    elif kind in ("counts", "rare counts"):
        draw = _draw_counts(rng, kind, width, score, shock, overdispersed=seed % 3 > 0)
    else:
        draw = _draw_numbers(rng, kind, width, score, shock)
        noise = (draw.labels - draw.predictions) * _draw_noise_scale(rng, features, score, window)
        draw = draw._replace(labels=draw.predictions + noise)
    features[rng.random(count) < rng.choice([0, 0.02, 0.3]), -1] = np.nan
    weightings = [np.ones(count), rng.lognormal(size=count), np.where(draw.labels > 0, 10.0, 1)]
    return LogArguments(
        model=draw.model,
        predictions=draw.predictions,
        chunk=(features, draw.labels, weightings[seed % 3]),
        window=window,
        delay=int(rng.choice([0, 0, window])),
        spacing=[None, 4 * durations.DAY / window, 7 * durations.DAY / window][rng.integers(3)],
    )


def faulty_log(seed: int, fault: str) -> FaultyLog:
    """Generates 26 periods of hourly rows, in which one of `FAULTS` begins about halfway."""
    rng = np.random.default_rng(seed)
    count = 26 * FAULT_WINDOW
    start = int(rng.integers(10 * FAULT_WINDOW, 14 * FAULT_WINDOW))
    later = np.arange(count) >= start
    frame = pd.DataFrame(rng.normal(size=(count, 3)), columns=["x0", "x1", "x2"])
    frame["time"] = pd.date_range("2024-01-01", periods=count, freq="h")
    known = 2 * frame.x0 + frame.x1 / 2
    noise = rng.standard_t(4, count) / np.sqrt(2)  # Its deviation is 1.
    column = None
    if fault.startswith("errors"):
        noise = np.where(later, int(fault[-1]), 1) * noise
    elif fault == "hour":
        column = "the time's hour"
        noise += 2 * later * (frame.time.dt.hour == rng.integers(24))
    elif fault == "weekday":
        column = "the time's weekday"
        noise += later * (frame.time.dt.weekday == rng.integers(7))
    elif fault == "new region":
        column = "region"
        is_new = later & (rng.random(count) < 0.03)
        frame["region"] = np.where(is_new, "new", rng.choice(["north", "south"], count))
        noise += 2 * is_new
    labels = known + noise
    if fault.startswith("blank"):
        column = "x0"
        frame.loc[later, "x0"] = np.nan
    if fault.startswith("blank") or fault == "lost sharpness":
        known = np.where(later, frame.x1 / 2, known)
    if fault not in ("lost sharpness", "blank input, classes"):
        return FaultyLog(frame.assign(p=known, y=labels), start, column)

    # The model stays calibrated: it knows how much it no longer sees.
    seen = np.where(later, known / np.hypot(2, 1), known)
    is_positive = 2 * rng.normal(size=count) * later + known + rng.normal(size=count) > 0
    return FaultyLog(frame.assign(p=special.ndtr(seen), y=1 * is_positive), start, column)


def monitor_frame(frame: pd.DataFrame) -> list[AuditTotals]:
    """Returns what the command would say of a `FaultyLog`'s frame after each period."""
    categories = {}
    numbers = frame[["x0", "x1", "x2"]]
    if "region" in frame:
        categories["region"] = tuple(sorted(set(frame.region)))
        numbers = numbers.join(pd.get_dummies(frame.region))
    model = Linear("squared", numbers.shape[1])
    if frame.y.dtype.kind == "i":
        model = Linear("logistic", numbers.shape[1], 2)
    chunk = (numbers.to_numpy(float), frame.y.to_numpy())
    return monitor_log(model, frame.p, chunk, FAULT_WINDOW, 0, durations.HOUR, categories)


def monitor_log(
    model: Linear,
    predictions: ArrayLike,
    chunk: chunks.Chunk,
    window: int,
    delay: int = 0,
    spacing: float | None = None,
    categories: dict[str, tuple[str, ...]] | None = None,
) -> list[AuditTotals]:
    """Returns what the command would say after each period, without its files."""
    scope = make_scope(model, window, delay, spacing, categories)
    setup = monitor.setup_of(scope, scope.runs[0])
    state = monitor.init(setup)
    results = []
    for samples, scores in replay(model, predictions, chunk, window, delay, spacing):
        state, _ = monitor.update(setup, state, samples, scores)
        totals = monitor.result(setup, state)
        assert totals is not None
        results.append(totals)
    return results


def make_scope(
    model: Linear,
    window: int,
    delay: int = 0,
    spacing: float | None = None,
    categories: dict[str, tuple[str, ...]] | None = None,
) -> base.Scope:
    """Makes the scope of one logged model, whose numeric features are named x0, x1 and so on.

    Its last features indicate the `categories`. With a `spacing`, its rows have dates.
    """
    config = Config.of({"window": window, "data.label_delay": delay})
    classes = None
    if model.num_classes:
        classes = tuple(str(number) for number in range(model.num_classes))
    words = [
        Column(name, kind=Kind.WORD, categories=values)
        for name, values in (categories or {}).items()
    ]
    width = model.num_features - sum(len(column.categories or ()) for column in words)
    numbers = [Column(f"x{index}") for index in range(width)]
    schema = dataclasses.replace(
        Schema.of_array(width, classes=classes),
        columns=(*numbers, *words),
        clock=Clock(spacing=spacing) if spacing else None,
    )
    return base.Scope([base.ScoredRun(0, "log", None, None, config, model, logged=True)], schema)


def replay(
    model: Linear,
    predictions: ArrayLike,
    chunk: chunks.Chunk,
    size: int,
    delay: int = 0,
    spacing: float | None = None,
) -> Iterator[tuple[base.Samples, np.ndarray]]:
    """Yields a log's whole chunks of `size` rows as a metric gets them, with their scores."""
    features, *others = chunk
    raw = np.asarray(features)
    log = Batch.from_chunk(model.checked((np.nan_to_num(raw), *others)))
    clock = _MONDAY + (spacing or 0) * np.arange(log.size)
    scores = logged_scores.scores_of(model, predictions)
    for first in range(0, log.size - size + 1, size):
        rows = slice(first, first + size)
        batch = log.take(rows)
        samples = base.Samples(
            batch=batch,
            outputs=[step.Outputs(None, None, scores[rows])],
            clock=clock[rows] if spacing else None,
            outstanding=np.full(size + 1, delay),
            raw=raw[rows][batch.weights_or_ones > 0],
            first=first,
        )
        yield samples, scores[rows]


def _draw_season(rng: np.random.Generator, count: int, window: int) -> np.ndarray:
    """Returns a sine wave that takes from 2 to 52 periods."""
    length = window * rng.choice([2, 13, 26, 52])
    return np.sin(2 * np.pi * (np.arange(count) / length + rng.random()))


def _draw_noise_scale(
    rng: np.random.Generator, features: np.ndarray, score: np.ndarray, window: int
) -> np.ndarray:
    """Returns a scale that is steady, seasonal, or follows the prediction or a column."""
    scales = [
        np.ones(len(score)),
        1 + _draw_season(rng, len(score), window) / 2,  # Its peak is three times its trough.
        np.exp(score / 2),
        np.where(features[:, 0] > 0, 4, 1),  # That column may shift.
    ]
    return scales[rng.integers(len(scales))]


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
