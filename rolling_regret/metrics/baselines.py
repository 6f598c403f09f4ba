"""Predictors that ignore the features. A learner that cannot beat them has learnt nothing."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks, errors
from rolling_regret.metrics import base, measures, scores
from rolling_regret.pipeline import lags


class Guesses(NamedTuple):
    """Each baseline's prediction for each sample, made before that sample's label was known.

    Attributes:
        last_label: The latest label that had arrived.
        running_guess: The mean of the labels that had arrived, or their most common class.
    """

    last_label: np.ndarray
    running_guess: np.ndarray


NAMES = Guesses._fields


class BaselineState(NamedTuple):
    """What the baselines carry from one chunk to the next.

    Attributes:
        counts: The total weight of the labels of each class. Numbers have a single count.
        total: The weighted sum of the labels, `(1,)` or `(1, outputs)`, if they are numbers.
        waiting: `(2, n[, outputs])`: the latest guess, and those that rest on labels yet to arrive.
    """

    counts: np.ndarray
    total: np.ndarray
    waiting: np.ndarray


def baselines(labels: ArrayLike, num_classes: int | None = None, label_delay: int = 0) -> Guesses:
    """The predictions of the two trivial baselines that the command's report shows.

    Args:
        labels: `(n,)` numbers, or classes from 0 to `num_classes - 1`.
        num_classes: None if the labels are numbers.
        label_delay: How many more samples are predicted before a sample's label arrives.

    Returns:
        `last_label` and `running_guess`, each `(n,)`. The running guess is the mean so far, or the
        class that was first to reach the highest count. Both guess 0 until a label has arrived.

    >>> guesses = rr.evaluation.baselines([2.0, 4.0, 9.0, 1.0])
    >>> guesses.last_label.tolist(), guesses.running_guess.tolist()
    ([0.0, 2.0, 4.0, 9.0], [0.0, 2.0, 3.0, 5.0])
    >>> rr.evaluation.baselines([1, 1, 0, 0, 0], num_classes=2, label_delay=1).last_label
    array([0, 0, 1, 1, 0])
    """
    errors.check_count("label_delay", label_delay, least=0)
    state, labels = init(num_classes), np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise errors.InputError(f"labels must be (n,) numbers, not {labels.shape} {labels.dtype}.")
    valid = np.isfinite(labels) if num_classes is None else np.isin(labels, range(num_classes))
    if not valid.all():
        due = "finite" if num_classes is None else f"whole numbers from 0 to {num_classes - 1}"
        place = valid.argmin()
        raise errors.InputError(f"labels must be {due}, but label {place:,} is {labels[place]}.")
    dtype = np.float64 if num_classes is None else np.int64
    return Guesses(
        *(row.astype(dtype) for row in update(state, labels.astype(dtype), None, label_delay)[1])
    )


def init(num_classes: int | None, outputs: int | None = None) -> BaselineState:
    """The state before any label."""
    if num_classes is not None:
        errors.check_count("num_classes", num_classes, least=2)
    counts, shape = np.zeros(num_classes or 1), (outputs,) if outputs else ()
    return BaselineState(counts, np.zeros((1, *shape)), np.zeros((len(NAMES), 1, *shape)))


def update(
    state: BaselineState,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    outstanding: int | np.ndarray = 0,
) -> tuple[BaselineState, Guesses]:
    """The state after `n` more labels, and the guesses of them, in the labels' shape.

    `outstanding` is the delay, as `late_labels.interleave` takes it.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    state, running = (_majorities if len(state.counts) > 1 else _means)(state, labels, weights)
    queue = np.hstack([state.waiting, [labels, running]])
    places = np.maximum(np.arange(len(labels) + 1) + state.waiting.shape[1] - 1 - outstanding, 0)
    return state._replace(waiting=queue[:, places[-1] :]), Guesses(*queue[:, places[:-1]])


def metric(scope: base.Scope) -> base.Metric | None:
    """The baselines' errors; with times, also that of the label one season ago."""
    measure = measures.of(scope.runs[0].model)
    schema = scope.schema
    delay = scope.config.data.label_delay
    if measure.quantile:  # None of them aims at one.
        return None
    names = NAMES + ("period_ago",) * bool(scope.period)
    lookback = lags.Lookback(schema, delay, [1, *filter(None, [scope.period])])

    def values(carry: Any, samples: base.Samples) -> tuple[Any, np.ndarray]:
        (state, past), (_, labels, weights) = carry, chunks.parts(samples.batch.chunk)
        labels = labels + samples.base
        state, guesses = update(state, labels, weights, samples.outstanding)
        predictions = list(guesses)
        if scope.period or schema.series:
            past, found = lookback.update(past, labels, samples.times)
            known = found.labels
            if schema.series:
                predictions[0] = np.nan_to_num(known[:, 0])
            predictions += [
                np.where(np.isnan(x), predictions[0], x) for x in known.swapaxes(0, 1)[1:]
            ]
        wrong = measures.errors(measure, np.array(predictions, float), labels)
        return (state, past), wrong[:, None]

    def fields(found: dict[str, base.Statistics]) -> base.Fields:
        each = (scores.Error(x.mean, x.highest.value) for x in found.values())
        return {"baselines": dict(zip(names, each, strict=True))}

    first = init(len(schema.classes or ()) or None, schema.outputs)
    columns = [f"{name}_error" for name in names]
    return base.windowed(scope, columns, values, fields, carry=(first, lags.History()), shared=True)


def _means(
    state: BaselineState, labels: np.ndarray, weights: np.ndarray
) -> tuple[BaselineState, np.ndarray]:
    """The weighted mean after each label, or 0 while nothing has any weight."""
    totals = np.cumsum(np.concatenate([state.total, (weights * labels.T).T]), axis=0)
    counts = np.cumsum(np.append(state.counts, weights))
    means = (totals.T / np.where(counts > 0, counts, 1)).T
    return state._replace(total=totals[-1:], counts=counts[-1:]), means[1:]


def _majorities(
    state: BaselineState, labels: np.ndarray, weights: np.ndarray
) -> tuple[BaselineState, np.ndarray]:
    """After each label, the class that was first to reach the highest total weight."""
    order = np.argsort(labels, kind="stable")
    classes, firsts = np.unique(labels[order], return_index=True)
    counts, class_count = state.counts.astype(np.float64), np.empty(len(labels))
    for label, rows in zip(classes, np.split(order, firsts)[1:], strict=True):
        class_count[rows] = np.cumsum(np.append(counts[label], weights[rows]))[1:]
        counts[label] = class_count[rows[-1]]
    highest_before = np.maximum.accumulate(np.append(state.counts.max(), class_count))[:-1]
    # The majority is the latest class to have set a record. Place 0 is the one before the chunk.
    places = np.where(class_count > highest_before, np.arange(1, len(labels) + 1), 0)
    majorities = np.append(state.waiting[1, -1], labels)[np.maximum.accumulate(places)]
    return state._replace(counts=counts), majorities
