"""What a `Pipeline` asks of the learners in its state, and the two kinds that serve one run.

The third kind is the command's, which drives a whole sweep (`experiment/training.py`).
"""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.batch import Batch
from rolling_regret.models import base as models
from rolling_regret.pipeline import label_queue, links
from rolling_regret.pipeline.label_queue import LabelQueue, Turn, WaitingRow
from rolling_regret.scan import driver, single
from rolling_regret.scan.state import RunState
from rolling_regret.scan.step import Outputs

MAX_VALUE = 1e19  # Its square still fits in float32.
_MAX_SINGLE_STEPS = 64  # For more rows, the scan's blocks are quicker.
_OVERFLOW = (
    "Learning this would make the weights overflow, so nothing was changed. If the data is right, "
    "use a smaller step size, or the learner auto."
)


class Trainer(Protocol):
    """One or more learners that `Pipeline.run` can drive."""

    @property
    def models(self) -> Sequence[models.Model]:
        """Each learner's model."""

    def play(self, turn: Turn) -> tuple[Self, list[Outputs]]:
        """Scores and learns the rows, and gives each learner's outputs on the scored ones.

        As with a buffer that JAX was donated, the old trainer may not be used again.
        """

    def restart(self) -> Self:
        """Returns the same learners in their initial states."""


class Scorer(Protocol):
    """One learner that `Pipeline.predict` can ask.

    Both methods score as the learner would after the queue's `due` oldest rows, and change nothing.
    """

    def score_rows(self, features: chunks.Rows, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(n, classes or outputs)` scores."""

    def score_row(self, features: chunks.Row, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(classes or outputs,)` scores."""


class FixedWeights(NamedTuple):
    """A model's `export`, which needs no code to predict, and learns nothing."""

    weights: dict[str, np.ndarray]
    rho: float | None

    def score_rows(self, features: chunks.Rows, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(n, classes or outputs)` scores."""
        return models.exported_scores(self.weights, self.rho, features)

    def score_row(self, features: chunks.Row, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(classes or outputs,)` scores."""
        return models.exported_scores(self.weights, self.rho, features.dense(queue.width))


class SingleLearner:
    """One run's weights and optimizer, which learn in place and refuse to overflow.

    A prediction may need labels that have become due. Those are learnt by a copy, the preview,
    which is kept for later predictions and adopted when the labels are really learnt.
    """

    def __init__(
        self,
        setup: driver.ScanSetup,
        initial: Callable[[], RunState],
        state: RunState,
        label_shape: tuple[int, ...],
        sparse_rows: bool,
    ) -> None:
        self._setup = setup
        self._initial = initial
        self._label_shape = label_shape
        self._sparse_rows = sparse_rows
        self._stepper = single.stepper(setup, state, label_shape, sparse_rows)
        self._preview: single.Stepper | None = None
        self._previewed = 0

    @property
    def models(self) -> list[models.Model]:
        """Its one model."""
        return [self._setup.model]

    @property
    def state(self) -> RunState:
        """A copy of the run's state."""
        return self._stepper.state

    @property
    def params(self) -> PyTree:
        """A copy of the weights."""
        return jax.device_get(driver.get_params(self._setup, self.state))

    def score_rows(self, features: chunks.Rows, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(n, classes or outputs)` scores."""
        check_size(features)
        params = driver.get_params(self._setup, self._look_ahead(queue, due).state)
        return models.exported_scores(*self._setup.model.export(jax.device_get(params)), features)

    def score_row(self, features: chunks.Row, queue: LabelQueue, due: int) -> np.ndarray:
        """Computes `(classes or outputs,)` scores."""
        stepper = self._look_ahead(queue, due) if due else self._stepper
        return stepper.scores(features)

    def learn_row(self, features: chunks.Row, label: float | np.ndarray, weight: float) -> None:
        """Takes one step, or raises an `InputError` and changes nothing."""
        if not self._stepper.learn(features, label, weight):
            raise errors.InputError(_OVERFLOW)
        self._preview = None

    def learn_due(self, queue: LabelQueue, due: int) -> None:
        """Learns from the queue's `due` oldest rows."""
        if self._preview is not None and self._previewed <= due:
            self._stepper = self._learn_waiting(self._preview, queue, self._previewed, due)
        else:
            self._stepper = self._learn_waiting(self._stepper, queue, 0, due)
        self._preview = None

    def restart(self) -> "SingleLearner":
        """Returns the same learner in its initial state."""
        return SingleLearner(
            self._setup, self._initial, self._initial(), self._label_shape, self._sparse_rows
        )

    def fork(self) -> "SingleLearner":
        """Returns a learner to try steps on. If one is refused, this learner is unharmed."""
        other = copy.copy(self)
        other._stepper = copy.copy(self._stepper)
        other._preview = copy.copy(self._preview)
        return other

    def play(self, turn: Turn) -> tuple["SingleLearner", list[Outputs]]:
        """Learns from all the rows, or raises an `InputError` and changes nothing.

        Its outputs have predictions, but no losses.
        """
        check_size(turn.rows.features)
        rows = Batch.from_chunk(self._setup.model.checked(turn.rows.chunk))
        after = self.fork()
        after._preview = None
        if rows.size <= _MAX_SINGLE_STEPS:
            return after, [Outputs(None, after._play_singly(turn._replace(rows=rows)))]
        stepper, outputs = self._scan(self._stepper, rows, turn.learn)
        if stepper is None:
            raise errors.InputError(_OVERFLOW)
        after._stepper = stepper
        return after, [Outputs(None, pytrees.take(outputs.predictions, turn.scored))]

    def _play_singly(self, turn: Turn) -> np.ndarray | None:
        """Plays the rows one by one, and gives the predictions of numbers."""
        model = self._setup.model
        link = links.link_of(model)
        scored = () if model.classifies or link == "unknown" else turn.scored.tolist()
        scores = []
        for index in range(turn.rows.size):
            row = label_queue.take_row(turn.rows, index)
            if index in scored:
                scores.append(self._stepper.scores(row.features))
            if turn.learn[index]:
                self.learn_row(row.features, row.label, row.weight)
        if scores:
            return links.predict_numbers(np.array(scores), link)
        return None

    def _look_ahead(self, queue: LabelQueue, due: int) -> single.Stepper:
        """Returns the stepper as it would be after the queue's `due` oldest rows."""
        if not due:
            return self._stepper
        preview = self._preview
        if preview is None or due < self._previewed:
            preview = self._stepper.clone()
            self._previewed = 0
        self._preview = self._learn_waiting(preview, queue, self._previewed, due)
        self._previewed = due
        return self._preview

    def _learn_waiting(
        self, stepper: single.Stepper, queue: LabelQueue, first: int, last: int
    ) -> single.Stepper:
        """It is too late to refuse a waiting row, so one that would overflow is passed over."""
        rows: list[WaitingRow] = queue.peek(first, last)
        if len(rows) > _MAX_SINGLE_STEPS:
            stacked = label_queue.stack_rows(rows, queue.width)
            checked = Batch.from_chunk(self._setup.model.checked(stacked.chunk))
            after, _ = self._scan(stepper, checked, np.ones(len(rows), bool))
            if after is not None:
                return after
        for row in rows:
            stepper.learn(row.features, row.label, row.weight)
        return stepper

    def _scan(
        self, stepper: single.Stepper, rows: Batch, learn: np.ndarray
    ) -> tuple[single.Stepper | None, Outputs]:
        """Plays the rows on a copy. It gives no stepper if the state did not stay finite."""
        progress = driver.start(self._setup, stepper.state)
        progress, outputs = driver.advance(self._setup, progress, rows.chunk, learn)
        state = driver.get_state(self._setup, progress)
        if not single.is_finite(state):
            return None, outputs
        return single.stepper(self._setup, state, self._label_shape, self._sparse_rows), outputs


def check_size(values: chunks.Rows) -> None:
    """Refuses values whose squares would overflow."""
    entries = values.data if sparse.issparse(values) else values
    if not np.abs(entries).max(initial=0) < MAX_VALUE:
        raise errors.InputError("A value, label or weight is too large to learn from.")
