"""`Live`: a run's whole learner, from raw rows to predictions, that goes on learning."""

import math
import os
import pathlib
import threading
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rolling_regret import losses
from rolling_regret._core import chunks, errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config.config_file import ConfigFile
from rolling_regret.data.batch import Batch
from rolling_regret.data.readers import batching
from rolling_regret.data.schema import class_labels
from rolling_regret.metrics import intervals
from rolling_regret.models import base as models
from rolling_regret.pipeline import learner, learners, links, one_row, scale
from rolling_regret.pipeline import state as pipeline_state
from rolling_regret.pipeline.pipeline import Pending, RunOutputs
from rolling_regret.pipeline.spec import RunSpec
from rolling_regret.scan import driver
from rolling_regret.scan.state import RunState
from rolling_regret.serving import by_id, predictor
from rolling_regret.serving.row_encoder import RowEncoder
from rolling_regret.serving.widths import IntervalWidths
from rolling_regret.workdir import access, files, migrate

Label: TypeAlias = str | bool | float | list[float]  # A class, a number, or one for each output.
Path: TypeAlias = str | os.PathLike[str]


class Live:
    """A run's weights, optimizer, features and scaling, for one event or one batch at a time.

    Get one from a stored run's `live()`, or from `Live.load`. Learning more rows through it gives
    what the command would have on a file that had them too, up to rounding. Predicting changes no
    weights, and a call that is refused changes nothing. Any thread may call any method: they take
    turns.

    A row is a dict, whose other keys are ignored; or a sequence, if the columns have no names. A
    batch is a frame, a dict of columns, a list of dicts or an array.

    >>> _ = open("pets.csv", "w").write("kg,pet\\n" + "4,cat\\n30,dog\\n" * 50)
    >>> config = {"data.path": "pets.csv", "model.loss": "logistic", "window": 10}
    >>> live = rr.run_config(config | {"learners": "ogd", "step_sizes": 1}, "pets").best.live()
    >>> live.learn_one({"kg": 25}, "dog")
    >>> live.predict_one({"kg": 3}), round(live.predict_proba_one({"kg": 35})["dog"])
    ('cat', 1)
    """

    def __init__(
        self,
        spec: RunSpec,
        arrays: serialise.Arrays | None = None,
        *,
        config: Path | None = None,
        mode: int = access.PRIVATE,
    ) -> None:
        self._spec = spec
        self._pipeline = spec.pipeline
        self._encoder = RowEncoder(spec)
        self._mode = mode
        self._lock = threading.RLock()
        self._state = restore_state(spec, arrays, config)

        (model,) = self._state.learner.models
        self._link = links.link_of(model)
        self._has_probabilities = model.has_probabilities
        self._classes = class_labels(spec.schema.classes or ()).tolist()
        self._min_label = -math.ulp(0) if self._link == "exp" else -learner.MAX_VALUE

        self._unknown = 0
        self._by_id = by_id.PredictionsById(self._state.queue.width)
        self._widths = None
        if spec.config.coverage:
            self._widths = IntervalWidths(intervals.rule_of(spec.config, spec.schema))
        if arrays:
            self._unknown = int(arrays["unknown"])
            self._by_id.restore(serialise.under("pending", arrays))
            if self._widths:
                self._widths.restore(serialise.under("intervals", arrays))

    def predict_one(self, row: object, id: str | int | None = None) -> Label:
        """Predicts the class or the number of one row.

        Args:
            row: The next row.
            id: If given, the row takes its place in the stream, and waits for its `label`.
        """
        return self._predict_from(self.scores_one(row, id))

    def predict_interval_one(self, row: object, id: str | int | None = None) -> tuple[float, float]:
        """Gives the lower and the upper end of one row's interval, if the run has a `coverage`."""
        if self._widths is None:
            raise errors.InputError("This run has no intervals. Train it with coverage=0.9, say.")
        with self._lock:
            _, prediction = self._predict_kept(row, id)
        return prediction.middle - prediction.half_width, prediction.middle + prediction.half_width

    def predict_proba_one(self, row: object, id: str | int | None = None) -> dict[Label, float]:
        """Gives each class's probability for one row, if the loss is logistic."""
        probabilities = models.class_probabilities(
            self.scores_one(row, id), self._has_probabilities
        )
        return dict(zip(self._classes, probabilities.tolist(), strict=True))

    def scores_one(self, row: object, id: str | int | None = None) -> np.ndarray:
        """Computes one row's scores, `(classes or outputs,)`, of which the loss is a function."""
        with self._lock:
            if id is not None:
                scores, _ = self._predict_kept(row, id)
                return scores
            event = self._encode_event(row)
            if event is None:
                return self.scores(self._encoder.reader.as_batch(row))[0]
            _, _, scores = self._pipeline.predict(self._state, event)
            return scores

    def predict(self, rows: object) -> np.ndarray:
        """Predicts the class or the number of each of the next rows, as a stored run does."""
        return predictor.predict_from_scores(self.scores(rows), self._spec.schema, self._link)

    def predict_proba(self, rows: object) -> np.ndarray:
        """Gives each class's probability, `(n, classes)`, with the classes in sorted order."""
        return models.class_probabilities(self.scores(rows), self._has_probabilities)

    def scores(self, rows: object) -> np.ndarray:
        """Computes the scores of the next rows, `(n, classes or outputs)`."""
        with self._lock:
            encoded = self._encoder.encode_batch(rows, joins_stream=False)
            _, _, scores = self._pipeline.predict(self._state, encoded.batch)
            return scores

    def label(self, id: str | int, label: Label, weight: float = 1.0) -> None:
        """Learns at once from the row that was predicted under this id. Any order will do."""
        with self._lock:
            prediction = self._by_id[id]
            pending = prediction.pending
            number = self._read_plain_label(label, weight)
            if number is None:
                labels, weights = self._read_labels([label], [weight], 1)
            else:
                labels = np.array([number])
                weights = np.array([weight], float)
            if self._link == "exp" and (labels < 0).any():
                raise errors.InputError(f"A count cannot be negative, as {label} is.")
            self._state = self._pipeline.update(self._state, [pending], labels, weights)
            del self._by_id[id]
            if self._widths and weight:
                error = abs(labels.item() - prediction.middle)
                series = pending.key.series
                self._widths.add_label(series, pending.number, error, prediction.half_width)

    def learn_one(self, row: object, label: Label, weight: float = 1.0) -> None:
        """Replays one row and its label, which is learnt once the run's `label_delay` has passed.

        For labels that really come later, use `predict_one(row, id)` and `label`.
        """
        with self._lock:
            number = self._read_plain_label(label, weight)
            event = self._encode_event(row)
            if event and number is not None:
                self._learn_event(event, number, weight)
            else:
                self.learn(self._encoder.reader.as_batch(row), [label], [weight])

    def learn(self, rows: object, labels: object, weights: ArrayLike | None = None) -> None:
        """Replays a batch of rows and their labels, as `learn_one` would in turn.

        The rows of a series are taken in order of time, however they are sorted.
        """
        with self._lock:
            encoded = self._encoder.encode_batch(rows, joins_stream=True)
            labels, weights = self._read_labels(labels, weights, encoded.batch.size)
            if not len(labels):
                return
            batch = encoded.batch._replace(labels=labels, weights=weights)
            if batch.time is not None and self._spec.schema.is_series:
                batch = batch.take(np.argsort(batch.time, kind="stable"))
            first = self._state.position
            self._state, outputs = self._pipeline.run(self._state, batch)
            self._unknown += encoded.unknown
            if self._widths:
                _add_errors(self._widths, outputs, first)

    @property
    def params(self) -> PyTree:
        """A copy of the weights, which apply to scaled features with the intercept last."""
        with self._lock:
            return self._state.learner.params

    @property
    def counts(self) -> dict[str, int]:
        """How many unknown categories, gaps, outliers, forgotten ids and clipped values came."""
        with self._lock:
            return {
                batching.UNKNOWN: self._unknown,
                batching.MISSING: self._pipeline.features.count_missing(self._state),
                batching.CLIPPED: self._state.target.clipping.clipped,
                by_id.DROPPED: self._by_id.dropped,
                scale.OUT_OF_RANGE: self._state.scaler.count_clipped(),
            }

    def save(self, path: Path) -> None:
        """Writes one safetensors file, which is then either the old one or the whole new one.

        A new file is no more widely readable than the one that this learner came from.
        """
        file = pathlib.Path(path).expanduser()
        widest = 0o777 if file.exists() else self._mode
        with self._lock:
            files.write_arrays(file, {"live": self._spec.to_json()}, self._to_arrays(), widest)

    @classmethod
    def load(cls, path: Path, config: Path | None = None) -> "Live":
        """Opens what `save` wrote.

        Args:
            path: The file.
            config: The config file, if the learner or the loss is its own. Code is never stored.
        """
        file = pathlib.Path(path).expanduser()
        if not file.is_file():
            raise errors.InputError(f"There is no file {file}. A workdir opens with rr.load.")
        content, arrays = migrate.read_live(file)
        if "live" not in content:
            raise errors.InputError(
                f"{file} was not saved by a Live. Use rr.load(workdir).best.live()."
            )
        spec = RunSpec.from_json(content["live"])
        return cls(spec, arrays, config=config, mode=files.mode_of(file))

    def __reduce__(self) -> tuple[type, tuple[RunSpec, serialise.Arrays]]:
        """For `copy.deepcopy`, and for tools that send objects between processes."""
        return type(self), (RunSpec.from_json(self._spec.to_json()), self._to_arrays())

    def _to_arrays(self) -> serialise.Arrays:
        with self._lock:
            rest = {
                "learner": self._state.learner.state,
                "pending": self._by_id,
                "intervals": self._widths,
                "unknown": self._unknown,
            }
            return pipeline_state.to_arrays(self._state) | serialise.to_arrays(rest)

    def _encode_event(self, row: object) -> one_row.Event | None:
        self._state = one_row.prepare_state(self._pipeline.features, self._state)
        return self._encoder.encode_event(self._state, row)

    def _read_plain_label(self, label: Label, weight: float) -> float | None:
        """Reads a label quickly, or returns None unless it and its weight are plain numbers."""
        number = self._encoder.reader.label(label)
        is_plain = (
            isinstance(weight, int | float)
            and 0 < weight < learner.MAX_VALUE
            and number is not None
            and self._min_label < number < learner.MAX_VALUE
        )
        return number if is_plain else None

    def _predict_from(self, scores: np.ndarray) -> Label:
        if self._classes:
            return self._classes[scores.argmax()]
        if self._link is not None:
            scores = links.predict_numbers(scores, self._link)
        if scores.size > 1:
            return scores.tolist()
        return scores.item()

    def _predict_kept(
        self, row: object, id: str | int | None
    ) -> tuple[np.ndarray, by_id.Prediction]:
        """Predicts a row as one that joins the stream, which it really does if it has an id."""
        if id is not None:
            self._by_id.check_new(id)
        rows: one_row.Event | Batch | None = self._encode_event(row)
        if isinstance(rows, one_row.Event):
            unknown = rows.unknown
        else:
            as_batch = self._encoder.reader.as_batch(row)
            rows, unknown = self._encoder.encode_batch(as_batch, joins_stream=True)
        state, (pending,), scores = self._pipeline.predict(self._state, rows, keep=True)
        scores = scores.reshape(-1)
        prediction = self._with_interval(pending, scores)
        if id is not None:
            dropped = self._by_id.add(id, prediction)
            if dropped:
                self._state = self._pipeline.forget(state, dropped.pending)
            else:
                self._state = state
            self._unknown += unknown
        return scores, prediction

    def _with_interval(self, pending: Pending, scores: np.ndarray) -> by_id.Prediction:
        if self._widths is None:
            return by_id.Prediction(pending)
        middle = links.predict_numbers(scores, self._link).item()
        half_width = self._widths.half_width(pending.key.series, pending.arrived)
        return by_id.Prediction(pending, middle, half_width)

    def _learn_event(self, event: one_row.Event, label: float, weight: float) -> None:
        before = self._state
        if self._widths:
            _, _, scores = self._pipeline.predict(before, event)
            error = abs(label - links.predict_numbers(scores, self._link).item())
        self._state = self._pipeline.run_event(before, event, label, weight)
        self._unknown += event.unknown
        if self._widths:
            arrived = before.position - event.outstanding
            self._widths.add_row(event.series, before.position, arrived, error)

    def _read_labels(
        self, labels: object, weights: ArrayLike | None, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Checks the labels and the weights of so many rows."""
        numbers = self._encoder.reader.labels(labels)
        outputs = self._spec.schema.outputs
        shape = (count, outputs) if outputs else (count,)
        if numbers.shape != shape:
            raise errors.InputError(f"The labels need the shape {shape}, not {numbers.shape}.")
        checked = chunks.validate_weights(weights, count)
        if checked is None:
            checked = np.ones(count)
        learner.check_size(numbers)
        learner.check_size(checked)
        return numbers, checked


def restore_state(
    spec: RunSpec, arrays: serialise.Arrays | None, config: Path | None = None
) -> pipeline_state.PipelineState[learner.SingleLearner]:
    """Builds a run's whole learner, afresh or from the folders "pipeline" and "learner".

    Args:
        spec: The run.
        arrays: Its stored state, if any.
        config: The config file, if the learner or the loss is its own.
    """
    file = ConfigFile()
    if spec.custom:
        if config is None:
            raise errors.InputError(
                "This run's learner or loss is from a config file, and code is never stored. Pass "
                "that file as config=."
            )
        file = ConfigFile.read(os.fspath(config))
    if spec.config.model.loss:
        errors.check_choice("The loss", spec.config.model.loss, [*losses.LOSSES, *file.losses()])
    optimizer = spec.build_optimizer(file)
    assert optimizer is not None
    model = spec.build_model(file, optimizer)

    def make_initial_state() -> RunState:
        return learners.start_member(optimizer, model, spec.config).state

    run_state = make_initial_state()
    if arrays:
        run_state = serialise.from_arrays(arrays, run_state, "learner")

    setup = driver.make_setup(optimizer, model, run_state.params, batch_size=spec.config.batch_size)
    label_shape = (spec.schema.outputs,) if spec.schema.outputs else ()
    is_sparse = not spec.pipeline.features.is_dense
    state = spec.pipeline.init(
        learner.SingleLearner(setup, make_initial_state, run_state, label_shape, is_sparse)
    )
    if arrays:
        return pipeline_state.from_arrays(arrays, state)
    return state


def _add_errors(widths: IntervalWidths, outputs: RunOutputs, first: int) -> None:
    """Gives the intervals the errors of a batch whose first row has this number."""
    batch = outputs.batch
    (own,) = outputs.outputs
    misses = np.where(batch.weights_or_ones > 0, abs(batch.labels - own.predictions), np.nan)
    for row, series in enumerate(batch.series_or_zeros.tolist()):
        arrived = first + row - outputs.past.outstanding[row]
        widths.add_row(series, first + row, arrived, misses[row])
