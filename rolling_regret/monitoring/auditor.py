"""The challenger alone, for users: `audit`, and `Auditor` for a chunk at a time."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike

from rolling_regret._core import chunks, errors, migrate_audit, serialise
from rolling_regret.data.batch import Batch
from rolling_regret.models import linear
from rolling_regret.monitoring import challenger, logged_scores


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
    """Tells, for each period, whether a deployed model had gone stale or the data was harder.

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
    >>> features = rng.normal(size=(4000, 2))
    >>> shift = np.arange(4000) >= 3000
    >>> noise = rng.normal(size=4000) * np.repeat([1, 3, 1, 1], 1000)
    >>> labels = features[:, 0] + shift * features[:, 1] + noise
    >>> rr.audit(features[:, 0], rr.Linear("squared", 2), (features, labels)).stale.tolist()
    [False, False, False, True]
    """
    auditor = Auditor(model, window, label_delay)
    predictions = np.atleast_1d(np.asarray(predictions))
    parts = []
    count = 0
    for chunk in chunks.iterate(data):
        batch = Batch.from_chunk(model.checked(chunk))
        first = count
        count += batch.size
        if count > len(predictions):
            raise errors.InputError(
                f"There are {len(predictions):,} predictions, and more samples."
            )
        parts.append(vars(auditor.update(predictions[first:count], batch.chunk)))
    if count < len(predictions):
        raise errors.InputError(f"There are {len(predictions):,} predictions of {count:,} samples.")
    if count < window:
        raise errors.InputError(f"A window of {window:,} is longer than the {count:,} samples.")
    return Audit(**jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts))


class Auditor:
    """The chunk-by-chunk form of `audit`. It holds one period's samples.

    Args:
        model: A `Linear` that names the loss and the features' width.
        window: The samples in a period.
        label_delay: The challenger learns from a sample only so many samples after scoring it.

    >>> auditor = rr.Auditor(rr.Linear("squared", 1), window=100)
    >>> chunk = np.ones((60, 1)), np.ones(60)
    >>> [auditor.update(np.zeros(60), chunk).stale.tolist() for _ in range(2)]
    [[], [True]]
    """

    def __init__(self, model: linear.Linear, window: int = 1000, label_delay: int = 0) -> None:
        self._setup = challenger.setup_of(model, window, label_delay)
        self._delay = label_delay
        self._state = challenger.init(self._setup)

    def update(self, predictions: ArrayLike, chunk: chunks.Chunk) -> Audit:
        """Audits the next samples, and returns the periods that they end.

        If it fails, the auditor is as it was.

        Args:
            predictions: What the deployed model predicted for these samples, as for `audit`.
            chunk: `(features, labels)`, perhaps with weights.
        """
        model = self._setup.model
        first = self._state.buffer.position
        batch = Batch.from_chunk(model.checked(chunk))
        scores = logged_scores.scores_of(model, predictions, first)
        if len(scores) != batch.size:
            raise errors.InputError(f"{len(scores):,} predictions of {batch.size:,} samples.")
        chunks.check_finite(batch.chunk, first)
        self._state, ended = challenger.update(self._setup, self._state, batch, scores, self._delay)
        return _stack_periods(ended)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the state as named NumPy arrays, for `restore`."""
        return serialise.to_arrays(self._state) | {"problem": self._encode_arguments()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Goes on from a saved state.

        Args:
            arrays: The `to_arrays` of an auditor that had the same arguments.
        """
        if not np.array_equal(arrays.get("problem", ()), self._encode_arguments()):
            raise errors.InputError("The saved state is not that of an auditor like this one.")
        arrays = migrate_audit.upgrade(arrays)
        self._state = serialise.from_arrays(arrays, challenger.init(self._setup))

    def _encode_arguments(self) -> np.ndarray:
        """Returns bytes that tell auditors with different arguments apart."""
        model = self._setup.model
        arguments = (model.loss_name, model.shape, self._setup.window, self._delay)
        return np.frombuffer(repr(arguments).encode(), np.uint8)


def _stack_periods(periods: list[challenger.AuditPeriod]) -> Audit:
    refitted = {
        cadence: np.array([period.refit_losses[index] for period in periods], np.float64)
        for index, cadence in enumerate(challenger.CADENCES)
    }
    return Audit(
        start=np.array([period.start for period in periods], np.int64),
        loss=np.array([period.loss for period in periods], np.float64),
        recoverable=np.array([period.recoverable for period in periods], np.float64),
        standard_error=np.array([period.standard_error for period in periods], np.float64),
        stale=np.array([period.stale for period in periods], bool),
        refitted=refitted,
    )
