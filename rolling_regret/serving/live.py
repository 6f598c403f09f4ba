"""`Live`: a run's whole learner, from raw rows to predictions, that goes on learning."""

import contextlib
import dataclasses
import math
import os
import pathlib
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, pytrees, serialise
from rolling_regret.evaluation import measures
from rolling_regret.launch import learners
from rolling_regret.models import base as models
from rolling_regret.results import codec, files, predictor
from rolling_regret.scan import driver, late_labels, single
from rolling_regret.scan.state import RunState
from rolling_regret.serving import blueprint
from rolling_regret.streams import layouts
from rolling_regret.streams.features import columns, history, one_row, preparation, scaling
from rolling_regret.streams.features import rows as rows_lib

_ONE = np.ones(1)
_MOST_SINGLE_STEPS = 16  # For more rows, the scan's blocks are quicker.


class _State(NamedTuple):
    """What is saved. `scaling` and `block` are the scaler's, and `position` counts the rows."""

    learner: RunState | None
    position: int
    scaling: np.ndarray
    block: chunks.Rows | None = None
    history: history.History = history.History()
    waiting: late_labels.Waiting = late_labels.Waiting()


class _Ready(NamedTuple):
    """A row as the learner takes it, and the scaler's statistics of its columns once it has."""

    row: dict[Any, Any] | None
    scaled: single.Row
    columns: Any
    statistics: np.ndarray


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
        blueprint: blueprint.Blueprint,
        arrays: serialise.Arrays | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self._blueprint, self._lock = blueprint, threading.RLock()
        settings, (optimizer, model) = blueprint.all_settings(), blueprint.built(config)
        self._columns = columns.Columns.from_json(blueprint.columns)
        self._delay, width = settings["data.label_delay"], self._columns.num_features
        self._blank = scaling.Scaler(settings["data.scale"], width, settings["model.intercept"])
        state = _State(
            learners.started(optimizer, model, settings).state, 0, self._blank.statistics
        )
        state = serialise.from_arrays(arrays, state) if arrays else state
        assert state.learner
        self._setup = driver.setup_of(
            optimizer, model, state.learner.params, batch_size=settings["batch_size"]
        )
        self._dense = width <= layouts.WIDEST_ALWAYS_DENSE or self._blank.scale == "standard"
        self._state = state._replace(learner=None, scaling=state.scaling.copy())
        self._stepper, self._position = self._stepper_of(state.learner), state.position
        self._latest: _Ready | None = None
        self._link, self._loss = measures.link_of(model), model.loss_name
        self._labels = rows_lib.class_labels(blueprint.classes or ()).tolist()
        self._numbers = {label: number for number, label in enumerate(self._labels)}
        self._timed = bool(
            blueprint.spacing and (isinstance(self._delay, str) or self._columns.lags)
        )
        self._scale_one = scaling.SCALES[self._blank.scale].one
        quick = not self._delay
        self._encode_one = (
            one_row.encoder(self._columns, self._dense) if quick else lambda row: None
        )

    def predict_one(self, row: Any) -> Any:
        """The class or number for one row, scaled as it would be if it were learnt next."""
        scores = self.scores_one(row)
        if self._labels:
            return self._labels[scores.argmax()]
        return predictor.predictions(scores[None], None, self._link)[0].tolist()

    def predict_proba_one(self, row: Any) -> dict[Any, float]:
        """Each class's probability, for the logistic loss."""
        found = models.probabilities(self.scores_one(row), self._loss)
        return dict(zip(self._labels, found.tolist(), strict=True))

    def scores_one(self, row: Any) -> np.ndarray:
        """What the loss is a function of, `(classes or outputs,)`."""
        with self._lock:
            if ready := self._ready(row):
                return self._stepper.scores(ready.scaled)
            raw, past = self._unlabelled(self._as_batch(row))
            features = self._finite(self._scaler().update(raw)[1])
            self._learn_what_is_due(past)
            return self._stepper.scores(_row(features, 0))

    def learn_one(self, row: Any, label: Any, weight: float = 1.0) -> None:
        """Learns from one row and its label, once the run's `label_delay` has passed."""
        with self._lock:
            target, ready = self._quick_label(label, weight), self._ready(row)
            if target is None or ready is None:
                self.learn(self._as_batch(row), [label], [weight])
                return
            self._stepper.learn(ready.scaled, target, weight)
            self._state.scaling[:, ready.columns] = ready.statistics
            self._position, self._latest = self._position + 1, None

    def predict(self, rows: Any) -> np.ndarray:
        """For a batch, as a stored run's `predict`: all rows get the scaling as it stands."""
        return predictor.predictions(self.scores(rows), self._blueprint.classes, self._link)

    def predict_proba(self, rows: Any) -> np.ndarray:
        """`(n, classes)`, with the classes in sorted order. See `predict`."""
        return models.probabilities(self.scores(rows), self._loss)

    def scores(self, rows: Any) -> np.ndarray:
        """`(n, classes or outputs)`. See `predict`."""
        with self._lock:
            raw, past = self._unlabelled(rows)
            features = self._finite(self._scaler().apply(raw))
            self._learn_what_is_due(past)
            return models.exported_scores(*self._setup.model.export(self.params), features)

    def learn(self, rows: Any, labels: Any, weights: Any = None) -> None:
        """Learns from a batch in order: a frame, a dict of columns, a list of dicts or an array."""
        with self._lock:
            raw, times = self._encoded(rows)
            targets = self._targets(labels, raw.shape[0])
            weights = chunks.checked_weights(weights, len(targets))
            if not len(targets):
                return
            scaler, history, _, features, past = preparation.update(
                self._columns,
                self._scaler(),
                self._state.history,
                (raw, targets),
                times,
                self._delay,
            )
            weights = np.ones(len(targets)) if weights is None else weights
            chunk = self._setup.model.checked((self._finite(features), targets, weights))
            waiting, played, learn, _ = late_labels.played(self._waiting(), chunk, past.outstanding)
            self._play(pytrees.take(played, learn) if not learn.all() else played)
            self._state = _State(
                None, scaler.position, scaler.statistics, scaler.block, history, waiting
            )
            self._position, self._latest = scaler.position, None

    @property
    def params(self) -> Any:
        """A copy of the weights, which apply to scaled features with the intercept last."""
        with self._lock:
            return jax.device_get(driver.params_of(self._setup, self._stepper.state))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, which is then either the old one or the whole new one."""
        with self._lock:
            blueprint, arrays = self._parts()
            files.write_arrays(
                pathlib.Path(path).expanduser(), {"live": codec.to_json(blueprint)}, arrays
            )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], config: str | os.PathLike[str] | None = None
    ) -> "Live":
        """What `save` wrote. `config` is the config file, if the learner or the loss is its own."""
        if not (file := pathlib.Path(path).expanduser()).is_file():
            raise errors.InputError(f"There is no file {file}. A workdir opens with rr.load.")
        content, arrays = files.read_arrays(file)
        if "live" not in content:
            raise errors.InputError(
                f"{file} was not saved by a Live. Use rr.load(workdir).best.live()."
            )
        return cls(files.parsed(blueprint.Blueprint, content["live"], file), arrays, config=config)

    def __reduce__(self) -> tuple[type, tuple[blueprint.Blueprint, serialise.Arrays]]:
        """For `copy.deepcopy`, and for tools that send objects between processes."""
        return type(self), self._parts()

    def _parts(self) -> tuple[blueprint.Blueprint, serialise.Arrays]:
        with self._lock:
            state = self._state._replace(
                learner=self._stepper.state,
                position=self._position,
                scaling=self._state.scaling.copy(),
            )
            return self._blueprint, serialise.to_arrays(state)

    def _stepper_of(self, state: RunState) -> single.Stepper:
        outputs = self._blueprint.outputs
        return single.stepper(self._setup, state, (outputs,) if outputs else (), not self._dense)

    def _scaler(self) -> scaling.Scaler:
        state = self._state
        return dataclasses.replace(
            self._blank, statistics=state.scaling, position=self._position, block=state.block
        )

    def _waiting(self) -> late_labels.Waiting:
        """With weights, which a run that had none did not store."""
        waiting = self._state.waiting
        if waiting.labels is None or waiting.weights is not None:
            return waiting
        return waiting._replace(weights=np.ones(len(waiting.labels)))

    def _ready(self, row: Any) -> _Ready | None:
        """None unless the quick way suits the row. One is often learnt just after it is scored."""
        with contextlib.suppress(ValueError):  # Arrays do not compare.
            if self._latest and type(row) is dict and row == self._latest.row:
                return self._latest
        if self._scale_one is None or (encoded := self._encode_one(row)) is None:
            return None
        columns, values = encoded
        own = slice(None) if columns is None else columns
        statistics, values = self._scale_one(self._state.scaling[:, own], values)
        if self._blank.intercept:
            values = np.concatenate([values, _ONE])
            columns = None if columns is None else np.concatenate([columns, (self._blank.width,)])
        copy = row.copy() if type(row) is dict else None
        self._latest = _Ready(copy, single.Row(columns, values), own, statistics)
        return self._latest

    def _quick_label(self, label: Any, weight: Any) -> float | None:
        """None if either needs a closer look."""
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            return None
        if self._labels:
            return self._numbers.get(label) if np.isscalar(label) else None
        plain = isinstance(label, int | float) and not (self._link or self._blueprint.outputs)
        return label if plain and abs(label) < 1e38 else None

    def _targets(self, labels: Any, count: int) -> np.ndarray:
        classes, outputs = self._blueprint.classes, self._blueprint.outputs
        found = rows_lib.class_numbers(labels, classes) if classes else rows_lib.quantities(labels)
        if found.shape != (expected := (count, outputs) if outputs else (count,)):
            raise errors.InputError(f"The labels need the shape {expected}, not {found.shape}.")
        return self._finite(found)

    def _as_batch(self, row: Any) -> Any:
        if sparse.issparse(row):
            return row.reshape(1, -1)
        if isinstance(row, Mapping) and self._columns.order is None:
            return rows_lib.by_position(row, self._columns.width)
        return [row.to_dict() if hasattr(row, "to_dict") else row]

    def _encoded(self, rows: Any) -> tuple[chunks.Rows, np.ndarray | None]:
        raw, times = rows_lib.encoded(rows, self._columns, timed=self._timed)
        raw = chunks.dense(raw) if self._dense else sparse.csr_array(raw)
        return raw, times if self._timed else None

    def _unlabelled(self, rows: Any) -> tuple[chunks.Rows, history.Past | None]:
        raw, times = self._encoded(rows)
        if not raw.shape[0]:
            return np.zeros((0, self._blank.width)), None
        return preparation.unlabelled(self._columns, self._state.history, raw, times, self._delay)

    def _learn_what_is_due(self, past: history.Past | None) -> None:
        """With a delay by the clock, a row's time shows which waiting labels have arrived."""
        chunk = self._waiting().chunk
        if chunk and past and (due := len(chunk[1]) - past.outstanding[0]) > 0:
            self._play(chunks.sliced(chunk, slice(due)))
            rest = chunks.sliced(chunk, slice(due, None)) if due < len(chunk[1]) else None
            self._state = self._state._replace(waiting=late_labels.Waiting.of(rest))

    def _play(self, chunk: chunks.Chunk) -> None:
        features, labels, weights = chunk
        if len(labels) <= _MOST_SINGLE_STEPS:
            for place, (label, weight) in enumerate(zip(labels, weights, strict=True)):
                self._stepper.learn(_row(features, place), label, weight)
            return
        progress = driver.start(self._setup, self._stepper.state)
        progress, _ = driver.advance(self._setup, progress, chunk, np.ones(len(labels), bool))
        self._stepper = self._stepper_of(driver.state_of(self._setup, progress))

    def _finite(self, values: chunks.Rows) -> chunks.Rows:
        stored = values.data if sparse.issparse(values) else values
        if not np.abs(stored).max(initial=0) < np.finfo(np.float32).max:
            raise errors.InputError("A label is missing, or a value is too large to learn from.")
        return values


def _row(features: chunks.Rows, place: int) -> single.Row:
    if not sparse.issparse(features):
        return single.Row(None, features[place])
    entries = slice(*features.indptr[place : place + 2])
    return single.Row(features.indices[entries], features.data[entries])
