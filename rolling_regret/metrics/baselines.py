"""Predictors that ignore the features. A learner that cannot beat them has learnt nothing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import errors, pytrees, serialise
from rolling_regret.metrics import measures, scores, without_outliers
from rolling_regret.metrics.base import Fields, Metric, Samples, Scope
from rolling_regret.metrics.windows import Statistics, WindowMeans
from rolling_regret.pipeline import lags
from rolling_regret.pipeline.history import History
from rolling_regret.scan import late_labels


@serialise.stored("last_label", "running_guess")
class Guesses(NamedTuple):
    """Each baseline's prediction for each sample, made before that sample's label was known.

    Attributes:
        last_label: The latest label that had arrived.
        running_guess: The mean of the labels that had arrived, or their most common class.
    """

    last_label: np.ndarray
    running_guess: np.ndarray


NAMES = Guesses._fields


@serialise.stored("counts", "total", "guesses")
class BaselineState(NamedTuple):
    """What the baselines carry from one chunk to the next.

    Attributes:
        counts: The total weight of the labels of each class. Numbers have a single count.
        total: The weighted sum of the labels, `(1,)` or `(1, outputs)`, if they are numbers.
        guesses: The guesses in force, followed by those that rest on labels yet to arrive.
    """

    counts: np.ndarray
    total: np.ndarray
    guesses: Guesses


@serialise.stored("state", "history")
class _Carry(NamedTuple):
    """The metric's state: the baselines', and what finds the labels of a series and a season."""

    state: BaselineState
    history: History


def baselines(labels: ArrayLike, num_classes: int | None = None, label_delay: int = 0) -> Guesses:
    """Gives the predictions of the two trivial baselines that the command's report shows.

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
    state = init(num_classes)
    labels = np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise errors.InputError(f"labels must be (n,) numbers, not {labels.shape} {labels.dtype}.")
    if num_classes is None:
        valid = np.isfinite(labels)
    else:
        valid = np.isin(labels, range(num_classes))
    if not valid.all():
        if num_classes is None:
            due = "finite"
        else:
            due = f"whole numbers from 0 to {num_classes - 1}"
        place = valid.argmin()
        raise errors.InputError(f"labels must be {due}, but label {place:,} is {labels[place]}.")
    dtype = np.float64 if num_classes is None else np.int64
    _, guesses = update(state, labels.astype(dtype), None, label_delay)
    return Guesses(guesses.last_label.astype(dtype), guesses.running_guess.astype(dtype))


def init(num_classes: int | None, outputs: int | None = None) -> BaselineState:
    """Returns the state before any label."""
    if num_classes is not None:
        errors.check_count("num_classes", num_classes, least=2)
    zero = np.zeros((1, outputs) if outputs else 1)
    return BaselineState(np.zeros(num_classes or 1), zero, Guesses(zero, zero))


def update(
    state: BaselineState,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    outstanding: int | np.ndarray = 0,
) -> tuple[BaselineState, Guesses]:
    """Returns the state after n more labels, and the guesses of them, in the labels' shape.

    `outstanding` is the labels' delay, as `late_labels.enqueue` takes it.
    """
    if weights is None:
        weights = np.ones(len(labels))
    update_running = _update_majority if len(state.counts) > 1 else _update_mean
    state, running = update_running(state, labels, weights)
    # The guess that follows a label comes into force as that label arrives.
    guesses, arrived = late_labels.enqueue(state.guesses, Guesses(labels, running), outstanding)
    in_force = np.maximum(arrived - 1, 0)
    kept = pytrees.take(guesses, slice(in_force[-1], None))
    return state._replace(guesses=kept), pytrees.take(guesses, in_force[:-1])


def metric(scope: Scope) -> Metric | None:
    """Makes the metric of the baselines' errors; with times, also of the label one season ago."""
    measure = measures.measure_of(scope.runs[0].model)
    if measure.quantile:  # None of them aims at one.
        return None
    schema = scope.schema
    names = [*NAMES, "period_ago"] if scope.period else [*NAMES]
    lengths: list[lags.Length] = [1, scope.period] if scope.period else [1]
    lookback = lags.Lookback(schema, scope.config.data.label_delay, lengths)

    def values(carry: _Carry, samples: Samples) -> tuple[_Carry, ArrayLike]:
        batch = samples.batch
        # A row that is not judged, as a series' first is not, has weight 0 but a label to go by.
        weights = batch.weights if schema.weighted else None
        state, guesses = update(carry.state, batch.labels, weights, samples.outstanding)
        history = carry.history
        predictions = guesses._asdict()
        if scope.period or schema.series:
            history, past = lookback.update(history, batch)
            if schema.series:
                predictions["last_label"] = np.nan_to_num(past.labels[:, 0])
            if scope.period:
                ago = past.labels[:, 1]
                predictions["period_ago"] = np.where(np.isnan(ago), predictions["last_label"], ago)
        table = np.array([predictions[name] for name in names], float)
        return _Carry(state, history), measures.compute_errors(measure, table, batch.labels)[
            :, None
        ]

    def fields(statistics: dict[str, Statistics]) -> Fields:
        summaries = (scores.Error(each.mean, each.highest.value) for each in statistics.values())
        return {"baselines": dict(zip(names, summaries, strict=True))}

    def other_values(carry: _Carry, samples: Samples) -> tuple[_Carry, ArrayLike]:
        """Guesses from the clipped labels, as the learners do, and scores only the other rows."""
        if not samples.has_outliers:
            return values(carry, samples)
        assert samples.clipped is not None and samples.clipped_batch is not None
        carry, row_errors = values(carry, samples._replace(batch=samples.clipped_batch))
        return carry, np.where(samples.clipped, 0, row_errors)

    def other_fields(statistics: dict[str, Statistics]) -> Fields:
        return {column: each.mean for column, each in statistics.items()}

    first = _Carry(init(len(schema.classes or ()) or None, schema.outputs), History())
    columns = [f"{name}_error" for name in names]
    all_rows = WindowMeans(scope, columns, values, fields, carry=first, shared=True)
    other_rows = WindowMeans(scope, columns, other_values, other_fields, carry=first, shared=True)
    return without_outliers.fork(all_rows.metric(), other_rows.metric(), select=dict)


def _update_mean(
    state: BaselineState, labels: np.ndarray, weights: np.ndarray
) -> tuple[BaselineState, np.ndarray]:
    """Gives the weighted mean after each label, or 0 while nothing has any weight."""
    totals = np.cumsum(np.concatenate([state.total, (weights * labels.T).T]), axis=0)
    counts = np.cumsum(np.append(state.counts, weights))
    means = (totals.T / np.where(counts > 0, counts, 1)).T
    return state._replace(total=totals[-1:], counts=counts[-1:]), means[1:]


def _update_majority(
    state: BaselineState, labels: np.ndarray, weights: np.ndarray
) -> tuple[BaselineState, np.ndarray]:
    """Gives, after each label, the class that was first to reach the highest total weight."""
    order = np.argsort(labels, kind="stable")
    classes, firsts = np.unique(labels[order], return_index=True)
    counts = state.counts.astype(np.float64)
    class_count = np.empty(len(labels))
    for label, rows in zip(classes, np.split(order, firsts)[1:], strict=True):
        class_count[rows] = np.cumsum(np.append(counts[label], weights[rows]))[1:]
        counts[label] = class_count[rows[-1]]
    highest_before = np.maximum.accumulate(np.append(state.counts.max(), class_count))[:-1]
    # The majority is the latest class to have set a record. Index 0 is the one before the chunk.
    records = np.where(class_count > highest_before, np.arange(1, len(labels) + 1), 0)
    majorities = np.append(state.guesses.running_guess[-1], labels)[np.maximum.accumulate(records)]
    return state._replace(counts=counts), majorities
