"""The shells around an audit: `audit`, and `Auditor` for a chunk at a time."""

import dataclasses
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.models import linear
from rolling_regret.monitoring import auditing, challenger


@dataclasses.dataclass(frozen=True)
class Audit:
    """A value for each whole period of `window` samples. Losses are totals over the period.

    Attributes:
        start: The period's first sample.
        loss: The logged model's loss.
        recoverable: How much less the challenger lost. It can be negative. What it did not recover
            may still be recoverable by other means.
        standard_error: Of `recoverable`.
        stale: Whether that is more than luck. If the logged model is right, this is true of at
            most 1% of the periods: provably for classes, and approximately for numbers.
        refitted: By a number of periods from 1 to 64, the loss with a correction that is refitted
            so often, and held fixed in between.
    """

    start: np.ndarray
    loss: np.ndarray
    recoverable: np.ndarray
    standard_error: np.ndarray
    stale: np.ndarray
    refitted: dict[int, np.ndarray]


def audit(
    predictions: ArrayLike,
    model: linear.Linear,
    data: chunks.Data,
    window: int = 1000,
    label_delay: int = 0,
) -> Audit:
    """Had a deployed model gone stale, or was the data harder?

    A challenger that sees only the past learns a correction on top of the logged predictions. Loss
    that it avoids was really there to be recovered.

    Args:
        predictions: What the model predicted for each sample before its label was known. Numbers,
            `(n,)` or `(n, outputs)`; or probabilities, `(n,)` of class 1 or `(n, classes)`.
        model: A `Linear` that names the loss and the features' width. The deployed model itself
            may be of any kind. For classes the loss is "logistic".
        data: `(features, labels)`, perhaps with weights, or an iterable of such chunks. The
            challenger may use all the features, so give only what was known at the time.
        window: The samples in a period. Those after the last whole period get no verdict.
        label_delay: The challenger learns from a sample only so many samples after scoring it.

    >>> rng = np.random.default_rng(0)
    >>> features, shift = rng.normal(size=(4000, 2)), np.arange(4000) >= 3000
    >>> noise = rng.normal(size=4000) * np.repeat([1, 3, 1, 1], 1000)
    >>> labels = features[:, 0] + shift * features[:, 1] + noise
    >>> rr.audit(features[:, 0], rr.Linear("squared", 2), (features, labels)).stale.tolist()
    [False, False, False, True]
    """
    auditor, parts, count = Auditor(model, window, label_delay), [], 0
    predictions = np.atleast_1d(np.asarray(predictions))
    for chunk in map(model.checked, chunks.iterate(data)):
        first, count = count, count + len(chunk[1])
        if count > len(predictions):
            raise errors.InputError(
                f"There are {len(predictions):,} predictions, and more samples."
            )
        parts.append(vars(auditor.update(predictions[first:count], chunk)))
    if count < len(predictions):
        raise errors.InputError(f"There are {len(predictions):,} predictions of {count:,} samples.")
    if count < window:
        raise errors.InputError(f"A window of {window:,} is longer than the {count:,} samples.")
    return Audit(**jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))


class Auditor:
    """The chunk-by-chunk form of `audit`, with its arguments. It holds one period's samples.

    >>> auditor = rr.Auditor(rr.Linear("squared", 1), window=100)
    >>> chunk = np.ones((60, 1)), np.ones(60)
    >>> [auditor.update(np.zeros(60), chunk).stale.tolist() for _ in range(2)]
    [[], [True]]
    """

    def __init__(self, model: linear.Linear, window: int = 1000, label_delay: int = 0) -> None:
        self._setup, self._delay = auditing.setup_of(model, window, label_delay), label_delay
        self._state = auditing.init(self._setup)

    def update(self, predictions: ArrayLike, chunk: Any) -> Audit:
        """The periods that these samples end. If it fails, the auditor is as it was."""
        model, first = self._setup.model, self._state.position
        chunk, scores = model.checked(chunk), challenger.scores_of(model, predictions, first)
        if len(scores) != len(chunk[1]):
            raise errors.InputError(f"{len(scores):,} predictions of {len(chunk[1]):,} samples.")
        chunks.check_finite(chunk, first)
        self._state, periods = auditing.update(self._setup, self._state, scores, chunk, self._delay)
        return _as_audit(periods)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The state as named NumPy arrays, for `restore`."""
        return serialise.to_arrays(self._state) | {"problem": self._problem()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Goes on from the `to_arrays` of an auditor that had the same arguments."""
        if not np.array_equal(arrays.get("problem", ()), self._problem()):
            raise errors.InputError("The saved state is not that of an auditor like this one.")
        self._state = serialise.from_arrays(arrays, auditing.init(self._setup))

    def _problem(self) -> np.ndarray:
        model = self._setup.model
        problem = model.loss_name, model.shape, self._setup.window, self._delay
        return np.frombuffer(repr(problem).encode(), np.uint8)


def _as_audit(periods: auditing.Periods) -> Audit:
    totals = {name: periods[name] for name in ("start", "loss", "recoverable", "standard_error")}
    refitted = dict(zip(auditing.CADENCES, map(periods.__getitem__, auditing.REFITS), strict=True))
    return Audit(**totals, stale=periods["stale"] > 0, refitted=refitted)
