"""`Live`: a run's whole learner, from raw rows to predictions, that goes on learning."""

import collections
import copy
import math
import os
import pathlib
import threading
from typing import Any

import jax
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, serialise
from rolling_regret.config import config_file
from rolling_regret.data import schema as schema_lib
from rolling_regret.data.readers import transforms
from rolling_regret.metrics import intervals, measures
from rolling_regret.models import base as models
from rolling_regret.pipeline import learners, one_row, preprocessing
from rolling_regret.scan import driver, late_labels, single
from rolling_regret.scan.state import RunState
from rolling_regret.serving import pending
from rolling_regret.serving.pipeline import Pipeline
from rolling_regret.workdir import access, files, migrate

_MOST_SINGLE_STEPS = 16  # For more rows, the scan's blocks are quicker.
_OVERFLOW = (
    "Learning this would make the weights overflow, so nothing was changed. If the data is right, "
    "use a smaller step size, or the learner auto."
)


class Live:
    """A run's weights, optimizer, features and scaling, for one event or one batch at a time.

    Get one from a stored run's `live()`, or from `Live.load`. Learning more rows through it gives
    what the command would have on a file that had them too, up to rounding. A row is a dict, whose
    other keys are ignored; or a sequence, if the columns have no names. A call that is refused
    changes nothing. Any thread may call any method: they take turns.

    >>> _ = open("pets.csv", "w").write("kg,pet\\n" + "4,cat\\n30,dog\\n" * 50)
    >>> config = {"data.path": "pets.csv", "model.loss": "logistic", "window": 10}
    >>> live = rr.run_config(config | {"learners": "ogd", "step_sizes": 1}, "pets").best.live()
    >>> live.learn_one({"kg": 25}, "dog")
    >>> live.predict_one({"kg": 3}), round(live.predict_proba_one({"kg": 35})["dog"])
    ('cat', 1)
    """

    def __init__(
        self,
        pipeline: Pipeline,
        arrays: serialise.Arrays | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        mode: int = access.PRIVATE,
    ) -> None:
        if pipeline.custom and config is None:
            raise errors.InputError(
                "This run's learner or loss is from a config file, and code is never stored. Pass "
                "that file as config=."
            )
        file = config_file.ConfigFile()
        if pipeline.custom and config:
            file = config_file.ConfigFile.read(os.fspath(config))
        errors.check_choice(
            "The loss", pipeline.config.model.loss or "hinge", [*losses.LOSSES, *file.losses()]
        )
        model = pipeline.model(file, optimizer := pipeline.optimizer(file))
        member = learners.started(optimizer, model, pipeline.config)
        state: Any = {"learner": member.state, "features": pipeline.preprocessor.init()}
        state |= {"waiting": late_labels.Waiting(), "unknown": 0}
        state |= {"pending": pending.Stored(), "intervals": (None, None)}
        state = serialise.from_arrays(arrays, state) if arrays else state

        self._pipeline, self._reader = pipeline, pipeline.reader(learns=True)
        self._setup = driver.setup_of(
            member.optimizer, model, member.state.params, batch_size=member.batch_size
        )
        self._link, self._loss = measures.link_of(model), model.loss_name
        self._labels = schema_lib.class_labels(pipeline.schema.classes or ()).tolist()
        self._delay, self._mode = pipeline.config.data.label_delay, mode
        self._pending, self._intervals = pending.Pending(state["pending"]), None
        if pipeline.config.coverage:
            rule = intervals.rule_of(pipeline.config, pipeline.schema)
            self._intervals = pending.Intervals(rule, *state["intervals"])
        self._width = pipeline.schema.num_features + pipeline.config.model.intercept
        self._least = -math.ulp(0) if self._link == "exp" else -pending.LARGEST
        self._lock, self._unknown = threading.RLock(), state["unknown"]
        self._stepper = self._stepper_of(state["learner"])
        self._features = one_row.RowPreprocessor(pipeline.preprocessor, state["features"])
        # The samples whose labels have not arrived, each as `(row, label, weight)`.
        self._waiting = collections.deque(pending.one_by_one(state["waiting"].chunk))
        self._latest: tuple[dict[Any, Any], one_row.Event] | None = None

    def predict_one(self, row: Any, id: str | int | None = None) -> Any:
        """The class or number for one row, scaled as it would be if it were learnt next.

        With an `id`, the row takes its place in the stream, and waits for its `label`.
        """
        return self._prediction(self.scores_one(row, id))

    def predict_interval_one(self, row: Any, id: str | int | None = None) -> tuple[float, float]:
        """The lower and the upper end, for a run that has a `coverage`."""
        if self._intervals is None:
            raise errors.InputError("This run has no intervals. Train it with coverage=0.9, say.")
        with self._lock:
            middle, series = self.predict_one(row, id), 0.0
            if self._pipeline.schema.series:
                series = self._pipeline.encode(self._reader, self._reader.as_batch(row))[
                    1
                ].series.item()
            half_width = self._intervals.half_width(series)
        return middle - half_width, middle + half_width

    def predict_proba_one(self, row: Any, id: str | int | None = None) -> dict[Any, float]:
        """Each class's probability, the softmax of the scores, for the logistic loss."""
        found = models.probabilities(self.scores_one(row, id), self._loss)
        return dict(zip(self._labels, found.tolist(), strict=True))

    def scores_one(self, row: Any, id: str | int | None = None) -> np.ndarray:
        """What the loss is a function of, `(classes or outputs,)`."""
        with self._lock:
            if id is not None:
                return self._reserved(row, id)
            if event := self._event(row):
                features, outstanding, base, unit = event.features, event.outstanding, event.base, 1
            else:
                encoded, times, _ = self._pipeline.encode(self._reader, self._reader.as_batch(row))
                prepared = self._pipeline.preprocessor.reserve(
                    self._features.state, encoded, times
                )[1]
                features = chunks.row_of(pending.checked(prepared.features), 0)
                outstanding = prepared.outstanding[0]
                base, unit = prepared.base, prepared.unit
            if self._waiting:
                self._learn_all_but(outstanding)
            return base + unit * self._stepper.scores(features)

    def label(self, id: str | int, label: Any, weight: float = 1.0) -> None:
        """Learns at once from the row that was predicted under this id. Any order will do."""
        with self._lock:
            row, (target,) = self._pending[id], pending.checked(self._reader.labels([label]))
            (weight,), ranges = pending.checked(chunks.checked_weights([weight], 1)), None
            if self._link == "exp" and np.any(target < 0):
                raise errors.InputError(f"A count cannot be negative, as {label} is.")
            if weight and not self._pipeline.schema.outputs:
                ranges, target, weight = self._features.clip(target.item(), float(weight))
            learnt = self._pipeline.preprocessor.learnt(target - row.base, row.unit)
            if not self._stepper.learn(row.features, learnt, weight):
                raise errors.InputError(_OVERFLOW)
            self._features.give(row.sample, target, ranges)
            if self._intervals and weight:
                self._intervals.judge(row.sample[0], abs(target - row.prediction), row.half_width)
            del self._pending[id]
            self._latest = None

    def learn_one(self, row: Any, label: Any, weight: float = 1.0) -> None:
        """Replays one row and its label, which is learnt once the run's `label_delay` has passed.

        For labels that really come later, use `predict_one(row, id)` and `label`.
        """
        with self._lock:
            target, event = self._reader.label(label), self._event(row)
            is_plain = isinstance(weight, int | float) and 0 < weight < pending.LARGEST
            if (
                target is None
                or event is None
                or self._intervals
                or not (is_plain and self._least < target < pending.LARGEST)
            ):
                self.learn(self._reader.as_batch(row), [label], [weight])
                return
            ranges, target, weight = self._features.clip(target, weight)
            if self._delay:
                self._waiting.append((event.features, target - event.base, weight))
                self._learn_all_but(event.outstanding + isinstance(self._delay, str))
            elif not self._stepper.learn(event.features, target - event.base, weight):
                raise errors.InputError(_OVERFLOW)
            self._features.commit(event, target, ranges)
            self._unknown, self._latest = self._unknown + event.unknown, None

    def predict(self, rows: Any) -> np.ndarray:
        """For a batch, as a stored run's `predict`: all rows get the scaling as it stands."""
        return self._pipeline.predictions(self.scores(rows), self._link)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """`(n, classes)`, with the classes in sorted order. See `predict`."""
        return models.probabilities(self.scores(rows), self._loss)

    def scores(self, rows: Any) -> np.ndarray:
        """`(n, classes or outputs)`. See `predict`."""
        with self._lock:
            encoded, times, _ = self._pipeline.encode(self._reader, rows)
            prepared = self._pipeline.preprocessor.apply(self._features.state, encoded, times)
            features = pending.checked(prepared.features)
            self._learn_all_but(prepared.outstanding[0])
            scores = models.exported_scores(*self._setup.model.export(self.params), features)
            return prepared.restored(scores)

    def learn(self, rows: Any, labels: Any, weights: Any = None) -> None:
        """Learns from a batch in order: a frame, a dict of columns, a list of dicts or an array."""
        with self._lock:
            encoded, times, unknown = self._pipeline.encode(self._reader, rows)
            targets = pending.checked(self._reader.labels(labels))
            outputs = self._pipeline.schema.outputs
            if targets.shape != (due := (encoded.shape[0], *[outputs] * bool(outputs))):
                raise errors.InputError(f"The labels need the shape {due}, not {targets.shape}.")
            weights = chunks.checked_weights(
                np.ones(len(targets)) if weights is None else weights, len(targets)
            )
            if not len(targets):
                return
            preprocessor = self._pipeline.preprocessor
            given = (encoded, targets, pending.checked(weights))
            state, prepared, chunk = preprocessor.update(self._features.state, given, times)
            features, changes = pending.checked(chunk[0]), chunk[1]
            learnt = preprocessor.learnt(changes, prepared.unit)
            chunk = self._setup.model.checked((features, learnt, *chunk[2:]))
            arrived = max(len(targets) - prepared.outstanding[-1], 0)
            if self._intervals:
                self._replay(self._intervals, chunk, changes, prepared, times.series)
            else:
                self._learn_all_but(prepared.outstanding[-1] - len(targets))
                if not self._learn(chunks.sliced(chunk, slice(arrived))):
                    raise errors.InputError(_OVERFLOW)
                self._waiting += pending.one_by_one(
                    chunks.sliced(chunk, np.arange(arrived, len(targets)))
                )
            self._features = one_row.RowPreprocessor(preprocessor, state)
            self._unknown, self._latest = self._unknown + unknown, None

    @property
    def params(self) -> Any:
        """A copy of the weights, which apply to scaled features with the intercept last."""
        with self._lock:
            return jax.device_get(driver.params_of(self._setup, self._stepper.state))

    @property
    def counts(self) -> dict[str, int]:
        """Unknown categories, gaps, wild labels or weights, and ids that waited too long."""
        with self._lock:
            state = self._features.state
            return {
                transforms.UNKNOWN: self._unknown,
                transforms.MISSING: self._pipeline.preprocessor.missing(state),
                transforms.CLIPPED: state.clipped,
                pending.DROPPED: self._pending.dropped,
            }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, which is then either the old one or the whole new one.

        A new file is no more widely readable than the one that this learner came from.
        """
        with self._lock:
            file, content = pathlib.Path(path).expanduser(), {"live": self._pipeline.to_json()}
            files.write_arrays(
                file, content, self._arrays(), 0o777 if file.exists() else self._mode
            )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], config: str | os.PathLike[str] | None = None
    ) -> "Live":
        """What `save` wrote. `config` is the config file, if the learner or the loss is its own."""
        if not (file := pathlib.Path(path).expanduser()).is_file():
            raise errors.InputError(f"There is no file {file}. A workdir opens with rr.load.")
        content, arrays = migrate.live(file)
        if "live" not in content:
            raise errors.InputError(
                f"{file} was not saved by a Live. Use rr.load(workdir).best.live()."
            )
        return cls(
            Pipeline.from_json(content["live"]), arrays, config=config, mode=files.mode_of(file)
        )

    def __reduce__(self) -> tuple[type, tuple[Pipeline, serialise.Arrays]]:
        """For `copy.deepcopy`, and for tools that send objects between processes."""
        return type(self), (Pipeline.from_json(self._pipeline.to_json()), self._arrays())

    def _arrays(self) -> serialise.Arrays:
        with self._lock:
            waiting = late_labels.Waiting.of(pending.stacked(list(self._waiting), self._width))
            state: Any = {"learner": self._stepper.state, "features": self._features.state}
            state |= {
                "pending": self._pending.stored(self._width),
                "intervals": self._intervals and self._intervals.stored(),
            }
            arrays = serialise.to_arrays(state | {"waiting": waiting, "unknown": self._unknown})
            return arrays | {x: arrays[x].copy() for x in arrays if x.startswith("features/")}

    def _prediction(self, scores: np.ndarray) -> Any:
        if self._labels:
            return self._labels[scores.argmax()]
        found = scores if self._link is None else self._pipeline.predictions(scores, self._link)
        return found.tolist() if found.size > 1 else found.item()

    def _reserved(self, row: Any, key: Any) -> np.ndarray:
        """The scores of a row that joins the stream without its label."""
        self._pending.check_new(key)
        preprocessor, series = self._pipeline.preprocessor, 0.0
        if event := self._event(row):
            features, unknown, base, unit = event.features, event.unknown, event.base, 1.0
            self._features.commit(event, preprocessor.no_labels(1)[0])
        else:
            encoded, times, unknown = self._pipeline.encode(
                self._reader, self._reader.as_batch(row)
            )
            state, prepared = preprocessor.reserve(self._features.state, encoded, times)
            features = chunks.row_of(pending.checked(prepared.features), 0)
            series = times.series.item()
            base, unit = (np.asarray(x).item() for x in (prepared.base, prepared.unit))
            self._features = one_row.RowPreprocessor(preprocessor, state)
        self._learn_all_but(0)  # Real time has taken the place of the run's delay.
        scores = base + unit * self._stepper.scores(features)
        self._unknown, self._latest = self._unknown + unknown, None
        prediction = half_width = 0.0
        if self._intervals:
            prediction, half_width = self._prediction(scores), self._intervals.half_width(series)
        sample = self._features.newest_of(series)
        predicted = pending.Predicted(features, sample, prediction, half_width, base, unit)
        if dropped := self._pending.add(key, predicted):
            self._features.give(dropped.sample, None)
        return scores

    def _replay(
        self,
        widths: pending.Intervals,
        chunk: chunks.Chunk,
        changes: np.ndarray,
        prepared: preprocessing.Prepared,
        series: Any,
    ) -> None:
        """A sample at a time, as each one's interval needs its prediction."""
        each = np.broadcast(prepared.outstanding[:-1], series, changes, prepared.unit)
        for sample, (waiting, own, change, unit) in zip(
            pending.one_by_one(chunk), each, strict=True
        ):
            self._learn_all_but(waiting)
            miss = abs(change - unit * self._prediction(self._stepper.scores(sample[0])))
            widths.wait(own, miss if sample[2] else math.nan)
            self._waiting.append(sample)
        self._learn_all_but(prepared.outstanding[-1])

    def _stepper_of(self, state: RunState) -> single.Stepper:
        outputs = self._pipeline.schema.outputs
        return single.stepper(
            self._setup, state, (outputs,) if outputs else (), not self._pipeline.is_dense
        )

    def _event(self, row: Any) -> one_row.Event | None:
        """None if the row must go as a batch. One is often learnt just after it is scored."""
        if self._latest and type(row) is dict:
            try:
                if row == self._latest[0]:
                    return self._latest[1]
            except (ValueError, TypeError):  # Arrays, and pandas' gaps, do not compare.
                pass
        cells = self._reader.row(row)
        event = cells and self._features.prepare(cells)
        self._latest = (row.copy(), event) if event and type(row) is dict else None
        return event

    def _learn_all_but(self, outstanding: int) -> None:
        """With a delay by the clock, even a row that is only scored shows which labels are due.

        It is too late to refuse such a row, so one that would overflow is passed over.
        """
        if self._intervals:
            self._intervals.judge_all_but(outstanding)
        due = [self._waiting.popleft() for _ in range(len(self._waiting) - max(outstanding, 0))]
        if not (len(due) > _MOST_SINGLE_STEPS and self._learn(pending.stacked(due, self._width))):
            for sample in due:
                self._stepper.learn(*sample)

    def _learn(self, chunk: Any) -> bool:
        """All of the chunk; or none of it, if the state would not stay finite."""
        if len(chunk[1]) <= _MOST_SINGLE_STEPS:
            stepper = copy.copy(self._stepper)
            learnt = all(stepper.learn(*sample) for sample in pending.one_by_one(chunk))
        else:
            learn, chunk = np.ones(len(chunk[1]), bool), self._setup.model.checked(chunk)
            begun = driver.start(self._setup, self._stepper.state)
            state = driver.state_of(
                self._setup, driver.advance(self._setup, begun, chunk, learn)[0]
            )
            stepper, learnt = self._stepper_of(state), single.is_finite(state)
        self._stepper = stepper if learnt else self._stepper
        return learnt
