"""Predictors that ignore the features. A learner that cannot beat them has learnt nothing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret import errors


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
        counts: The number of labels of each class. Numbers have a single count.
        total: The sum of the labels, `(1,)`, if they are numbers.
        waiting: `(2, delay + 1)` guesses that rest on labels which have not arrived yet.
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
    state, labels = init(num_classes, label_delay), np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        raise errors.InputError(f"labels must be (n,) numbers, not {labels.shape} {labels.dtype}.")
    valid = np.isfinite(labels) if num_classes is None else np.isin(labels, range(num_classes))
    if not valid.all():
        due = "finite" if num_classes is None else f"whole numbers from 0 to {num_classes - 1}"
        place = valid.argmin()
        raise errors.InputError(f"labels must be {due}, but label {place:,} is {labels[place]}.")
    dtype = np.float64 if num_classes is None else np.int64
    return Guesses(*(row.astype(dtype) for row in update(state, labels.astype(dtype))[1]))


def init(num_classes: int | None, delay: int) -> BaselineState:
    """The state before any label."""
    if num_classes is not None:
        errors.check_count("num_classes", num_classes, least=2)
    errors.check_count("label_delay", delay, least=0)
    counts = np.zeros(num_classes or 1, np.int64)
    return BaselineState(counts, np.zeros(1), np.zeros((len(NAMES), delay + 1)))


def update(state: BaselineState, labels: np.ndarray) -> tuple[BaselineState, Guesses]:
    """The state after `n` more labels, and the `(n,)` guesses of them."""
    state, running = (_majorities if len(state.counts) > 1 else _means)(state, labels)
    queue = np.hstack([state.waiting, [labels, running]])
    due, waiting = np.split(queue, [len(labels)], axis=1)
    return state._replace(waiting=waiting), Guesses(*due)


def _means(state: BaselineState, labels: np.ndarray) -> tuple[BaselineState, np.ndarray]:
    """The mean after each label."""
    totals = np.cumsum(np.append(state.total, labels))
    counts = state.counts + np.arange(len(totals))
    return state._replace(total=totals[-1:], counts=counts[-1:]), totals[1:] / counts[1:]


def _majorities(state: BaselineState, labels: np.ndarray) -> tuple[BaselineState, np.ndarray]:
    """After each label, the class that was first to reach the highest count."""
    order = np.argsort(labels, kind="stable")
    repeats = np.empty(len(labels), np.int64)  # How often the chunk has had this class before.
    repeats[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    class_count = state.counts[labels] + repeats + 1
    highest_before = np.maximum.accumulate(np.append(state.counts.max(), class_count))[:-1]
    # The majority is the latest class to have set a record. Place 0 is the one before the chunk.
    places = np.where(class_count > highest_before, np.arange(1, len(labels) + 1), 0)
    majorities = np.append(state.waiting[1, -1], labels)[np.maximum.accumulate(places)]
    counts = state.counts + np.bincount(labels, minlength=len(state.counts))
    return state._replace(counts=counts), majorities
