"""How large a right model's errors are, as events that are bounded, so that no tail can alarm.

A reference learns what is usual from the earlier periods. Each row is then an event with a limit on
its chance, which leaves room for a right model's seasons:

- For numbers, that the error is far beyond the usual ones of the noisiest slice that the row is in.
- For classes, that the row is ranked below one of another class. That does not depend on how common
  the classes are.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import serialise
from rolling_regret.monitoring import cusum
from rolling_regret.monitoring.slices import ALL_ROWS

_USUAL = 0.9  # The quantile of the errors that is taken as their usual size.
_MIN_ROWS = 20  # With fewer in the reference, a slice has no usual size.
_CHANCE = 0.5  # The share of wrong rankings by a model that knows nothing.
_RANKING_SLACK = 0.02  # So that a model with hardly any skill has none to lose.
# The edges of the histograms of errors, in powers of two of the first errors' size.
_EDGES = np.arange(-12, 20.5, 0.5)
_NUM_BINS = len(_EDGES) - 1


class Tolerance(NamedTuple):
    """How much worse than its reference a right model may do.

    Attributes:
        factor: An error is large beyond so many times the usual size.
        large_share: The share of the errors that may be large.
        lost_skill: For classes, the share of the AUC's excess over a half that may be lost.
    """

    factor: float
    large_share: float
    lost_skill: float


ORDINARY = Tolerance(factor=1.5, large_share=0.2, lost_skill=1 / 3)  # Errors may about double.
IN_OUTAGE = Tolerance(factor=1.0, large_share=0.15, lost_skill=0.1)


@serialise.stored("rows", "unit", "histograms", "prediction_sizes", "ranked", "misranked")
class Reference(NamedTuple):
    """The errors of the rows that were found right.

    Attributes:
        rows: `(slices,)`: their number.
        unit: `(outputs,)`: the size of the first errors, or 0 until there are any.
        histograms: `(slices, outputs, bins)`: of the errors' sizes.
        prediction_sizes: `(slices, outputs)`: the sums of the predictions' absolute values.
        ranked: For classes, the number of rows that were ranked, and `misranked` their sum.
    """

    rows: np.ndarray
    unit: np.ndarray
    histograms: np.ndarray
    prediction_sizes: np.ndarray
    ranked: int
    misranked: float


class Trials(NamedTuple):
    """Which rows could be judged, and the `(judged rows, events)` limits and values."""

    is_judged: np.ndarray
    limit: np.ndarray
    observed: np.ndarray


def init(num_slices: int, num_outputs: int) -> Reference:
    """Returns the reference of no rows. Classes have no outputs."""
    return Reference(
        rows=np.zeros(num_slices),
        unit=np.zeros(num_outputs),
        histograms=np.zeros((num_slices, num_outputs, _NUM_BINS), np.float32),
        prediction_sizes=np.zeros((num_slices, num_outputs)),
        ranked=0,
        misranked=0.0,
    )


def has_size(reference: Reference) -> np.ndarray:
    """Flags the slices that have had enough rows to tell the usual size of their errors."""
    return reference.rows >= _MIN_ROWS


def learn_numbers(
    reference: Reference, members: np.ndarray, predictions: np.ndarray, labels: np.ndarray
) -> Reference:
    """Adds rows' errors. `members` is `(slices, rows)`, and the others are `(rows, outputs)`."""
    if len(labels) == 0:
        return reference
    errors = abs(labels - predictions)
    first_size = np.quantile(errors, _USUAL, axis=0)
    first_size = np.where(first_size > 0, first_size, errors.max(axis=0))
    unit = np.where(reference.unit > 0, reference.unit, first_size)
    bins = np.searchsorted(2 ** _EDGES[1:-1], cusum.ratio(errors, unit))
    is_in_bin = (bins[..., None] == np.arange(_NUM_BINS)).astype(np.float32)
    return reference._replace(
        unit=unit,
        histograms=reference.histograms + np.tensordot(members.astype(np.float32), is_in_bin, 1),
        prediction_sizes=reference.prediction_sizes + members @ abs(predictions),
    )


def judge_numbers(
    reference: Reference,
    tolerance: Tolerance,
    members: np.ndarray,
    predictions: np.ndarray,
    labels: np.ndarray,
) -> Trials:
    """Tells which errors are large. A row of a slice that is too new to have a size is left out."""
    is_judged = ~members[~has_size(reference)].any(axis=0)
    members = members[:, is_judged]
    predictions = predictions[is_judged]
    labels = labels[is_judged]

    # By the noisiest slice, so that it is no fault if a noisy one becomes more common.
    usual_error = _max_over_slices(members, _estimate_usual_errors(reference))
    # Errors may grow in proportion to a prediction that is beyond those of the reference.
    mean_predictions = cusum.ratio(reference.prediction_sizes, reference.rows[:, None])
    growth = cusum.ratio(abs(predictions), _max_over_slices(members, mean_predictions))
    rounding = 1e-6 * abs(labels)
    largest = np.maximum(tolerance.factor * usual_error * np.maximum(growth, 1), rounding)
    is_large = abs(labels - predictions) > largest
    return Trials(is_judged, np.full(is_large.shape, tolerance.large_share), 1.0 * is_large)


def learn_classes(reference: Reference, scores: np.ndarray, labels: np.ndarray) -> Reference:
    """Adds how one period's rows were ranked among themselves."""
    _, misranked = _rank(scores, labels)
    return reference._replace(
        ranked=reference.ranked + len(misranked),
        misranked=reference.misranked + float(misranked.sum()),
    )


def judge_classes(
    reference: Reference, tolerance: Tolerance, scores: np.ndarray, labels: np.ndarray
) -> Trials:
    """Tells how badly some rows are ranked among themselves."""
    if reference.ranked < _MIN_ROWS:
        return Trials(np.zeros(len(labels), bool), np.zeros((0, 1)), np.zeros((0, 1)))
    is_judged, misranked = _rank(scores, labels)
    usual = reference.misranked / reference.ranked
    usual += np.sqrt(usual * (1 - usual) / reference.ranked)  # Few rows may have flattered it.
    limit = usual + tolerance.lost_skill * max(_CHANCE - usual, 0) + _RANKING_SLACK
    limits = np.full((len(misranked), 1), min(limit, 1 - _RANKING_SLACK))
    return Trials(is_judged, limits, misranked[:, None])


def _estimate_usual_errors(reference: Reference) -> np.ndarray:
    """Returns `(slices, outputs)` quantiles, each two standard errors low.

    The largest of many slices' estimates would otherwise be far too large.
    """
    rows = np.maximum(reference.rows, _MIN_ROWS)
    level = _USUAL - 2 * np.sqrt(_USUAL * (1 - _USUAL) / rows)
    level[ALL_ROWS] = _USUAL
    rank = (level * reference.rows)[:, None, None]
    histograms = reference.histograms
    below = histograms.cumsum(axis=-1) - histograms
    passed = np.clip(cusum.ratio(rank - below, histograms), 0, 1)
    passed = np.where(histograms > 0, passed, below < rank)
    exponents = np.interp(passed.sum(axis=-1), np.arange(len(_EDGES)), _EDGES)
    return reference.unit * 2**exponents


def _max_over_slices(members: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns, for each row and output, the largest of its slices' values."""
    largest = []
    for of_output in values.T:
        order = np.argsort(-of_output)
        largest.append(of_output[order][members[order].argmax(axis=0)])
    return np.column_stack(largest)


def _rank(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flags the rows outside the commonest class, and tells how badly each of them is ranked.

    That is the share of the other classes' rows that were given more chance of its class, with ties
    as halves. For two classes its mean is one less the AUC.
    """
    classes = labels[:, 0].astype(int)
    is_judged = classes != np.bincount(classes, minlength=1).argmax()
    log_chances = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    misranked = np.zeros(len(classes))
    for label in np.unique(classes[is_judged]):
        is_own = classes == label
        own = log_chances[is_own, label]
        others = np.sort(log_chances[~is_own, label])
        beaten = (others.searchsorted(own, "left") + others.searchsorted(own, "right")) / 2
        misranked[is_own] = 1 - beaten / len(others)
    return is_judged, misranked[is_judged]
