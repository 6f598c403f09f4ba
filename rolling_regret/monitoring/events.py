"""What the cumulative sums compare: for each row, an event's predicted and observed value.

An event is a class's occurring, an output's value, or a label's being below its predicted quantile.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rolling_regret.data.schema import Schema
from rolling_regret.metrics import measures
from rolling_regret.models import base as models
from rolling_regret.pipeline import links

EventKind: TypeAlias = Literal["share", "count", "number"]

_MAX_CLASSES = 12  # With more, the only event is that the likeliest class occurs.


class Events(NamedTuple):
    """The events of one problem.

    Attributes:
        kind: How they vary about their predictions.
        names: What is predicted and observed, in words, for each event.
        error_names: The same for the events of `error_sizes`.
        quantile: The one that the model predicts, if any.
    """

    kind: EventKind
    names: list[str]
    error_names: list[str]
    classifies: bool = False
    quantile: float | None = None


class EventValues(NamedTuple):
    """The `(rows, events)` values, and the `(rows,)` prediction by which rows are sliced."""

    predicted: np.ndarray
    observed: np.ndarray
    prediction: np.ndarray


def choose(schema: Schema, model: models.Model) -> Events:
    """Chooses the events that suit the labels and the loss."""
    if schema.classes:
        classes = schema.classes
        errors = ["the share of wrongly ranked pairs"]
        if len(classes) > _MAX_CLASSES:
            return Events("share", ["the share predicted rightly"], errors, classifies=True)
        if len(classes) == 2:
            classes = classes[1:]  # The first says nothing more.
        names = [f"the share of {name!r}" for name in classes]
        return Events("share", names, errors, classifies=True)

    targets = [schema.target]
    if schema.outputs:
        targets = schema.target.split(", ")
    errors = [f"the share of unusually large errors in {target!r}" for target in targets]
    quantile = measures.measure_of(model).quantile
    if quantile:
        names = [f"the share of {target!r} at or below the prediction" for target in targets]
        return Events("share", names, errors, quantile=quantile)
    names = [f"the mean of {target!r}" for target in targets]
    if links.link_of(model) == "exp":
        return Events("count", names, errors)
    return Events("number", names, errors)


def measure(events: Events, scores: np.ndarray, labels: np.ndarray) -> EventValues:
    """Returns the events' values in some rows, from the logged scores and the labels."""
    labels = labels.reshape(len(labels), -1)
    if events.classifies:
        return _measure_classes(events, scores, labels)
    if events.quantile:
        # A label that equals its quantile may count on either side.
        observed = np.where(labels == scores, events.quantile, labels < scores)
        return EventValues(np.full(scores.shape, events.quantile), observed, scores.max(axis=1))
    predicted = np.exp(scores) if events.kind == "count" else scores
    return EventValues(predicted, labels, predicted.max(axis=1))


def _measure_classes(events: Events, scores: np.ndarray, labels: np.ndarray) -> EventValues:
    num_classes = scores.shape[1]
    odds = np.exp(scores)
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    if num_classes > _MAX_CLASSES:
        classes = scores.argmax(axis=1)[:, None]
    else:
        classes = np.arange(num_classes - len(events.names), num_classes)[None]
    predicted = np.take_along_axis(probabilities, classes, axis=1)
    return EventValues(predicted, labels == classes, predicted.max(axis=1))
