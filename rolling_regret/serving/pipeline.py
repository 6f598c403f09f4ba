"""`Pipeline`: all that lies between a raw row and a prediction, for everything that makes one.

The command, a stored run's `predict`, `Live` and the scikit-learn estimators each hold one, so a
row gives the same numbers in all of them.
"""

import contextlib
import dataclasses
import functools
import pathlib
from typing import TYPE_CHECKING, Any

import numpy as np
import optax
from scipy import sparse

from rolling_regret._core import chunks, codec, errors, serialise
from rolling_regret.config import config_file
from rolling_regret.config.keys import Config
from rolling_regret.data import encode as encoding
from rolling_regret.data import schema as schema_lib
from rolling_regret.metrics.measures import Link
from rolling_regret.models import base as models
from rolling_regret.pipeline import lags, learners, preprocessing, problems
from rolling_regret.workdir import files, migrate

if TYPE_CHECKING:
    from rolling_regret.data.readers import rows as rows_lib


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A schema with its features, a scaler, a model and an optimizer, as plain data.

    Attributes:
        config: Its durations have been turned into samples, but for the delay and the lags.
        learner: The optimizer's name. None for a logged model, which has none.
        custom: The config file's functions that it needs, whose code is never stored.
    """

    schema: schema_lib.Schema
    config: Config
    learner: str | None
    step_size: float | None
    custom: tuple[str, ...] = ()

    def to_json(self) -> codec.Json:
        """With every key's value, so that it does not depend on the defaults; but with no path."""
        settings = self.config.settings() | {"data.path": None, "data.labels": None}
        schema = codec.to_json(dataclasses.replace(self.schema, notes=()))
        names = {"learner": self.learner, "step_size": self.step_size, "custom": self.custom}
        return {"schema": schema, "settings": settings} | names

    @classmethod
    def from_json(cls, content: codec.Json) -> "Pipeline":
        schema = codec.from_json(schema_lib.Schema, content["schema"])
        config = Config.of(content["settings"])
        return cls(
            schema, config, content["learner"], content["step_size"], tuple(content["custom"])
        )

    @functools.cached_property
    def preprocessor(self) -> preprocessing.Preprocessor:
        data, intercept = self.config.data, self.config.model.intercept
        # These losses depend only on the residual.
        changes = (
            self.config.model.loss in (None, "squared", "huber", "pinball")
            and self.schema.automatic
        )
        changes &= not (self.schema.classes or self.schema.outputs or self.config.model.name)
        return preprocessing.Preprocessor(
            self.schema,
            data.scale or "none",
            intercept,
            data.label_delay,
            bool(data.clip_labels),
            changes,
        )

    def optimizer(self, file: config_file.ConfigFile) -> optax.GradientTransformation | None:
        if self.learner is None:
            return None
        errors.check_choice("The learner", self.learner, [*learners.LEARNERS, *file.learners()])
        custom = file.learners().get(self.learner)
        with file.explained() if custom else contextlib.nullcontext():
            return learners.optimizer_of(
                self.learner, self.step_size, self.config, custom, self.schema.spacing
            )

    def model(
        self,
        file: config_file.ConfigFile,
        optimizer: optax.GradientTransformation | None,
        task: problems.Task | None = None,
    ) -> models.Model:
        """A network, if the optimizer is one of the networks' rules."""
        rule = None if self.learner in file.learners() else self.learner
        return problems.model_of(rule, optimizer, self.config, task or self.task, file)

    @property
    def task(self) -> problems.Task:
        schema = self.schema
        size = 1.0 if self.preprocessor.is_sized else schema.label_size
        return problems.Task(schema.num_features, schema.classes, schema.outputs, size)

    def reader(self, *, learns: bool) -> "rows_lib.RowReader":
        """It asks for a row's time only if its features need it, or the labels that it `learns`."""
        from rolling_regret.data.readers import rows as rows_lib  # Only now is Arrow loaded.

        schema, data = self.schema, self.config.data
        lengths = (*schema.lags, data.label_delay) if schema.lags or learns else ()
        timed = any(isinstance(length, str) for length in lengths) or bool(
            lengths and schema.series
        )
        timed |= any(name.startswith("@") for factors in schema.cross for name in factors)
        return rows_lib.RowReader(
            schema, data.missing, bool(schema.time and (timed or schema.calendar))
        )

    def encode(
        self, reader: "rows_lib.RowReader", rows: Any
    ) -> tuple[chunks.Rows, lags.Times, int]:
        """A batch's features before lags and scaling, its times, and its unknown categories."""
        cells = reader.batch(rows)
        features, unknown = self.preprocessor.encoder.batch(cells)
        if cells.time is not None and not self.schema.is_own_zone(
            *np.unique(cells.offset).tolist()
        ):
            raise errors.InputError(
                "These times are not in the zone that was learnt, "
                f"UTC{self.schema.offsets[0] / 3600:+g}, "
                "whose hours and days the model follows. Convert them to it, with their offsets."
            )
        instant = None if cells.time is None else cells.time - cells.offset
        series = encoding.series_of(cells.words, self.schema.series)
        features = chunks.dense(features) if self.is_dense else sparse.csr_array(features)
        return features, lags.Times(instant, cells.offset, series=series), unknown

    @property
    def is_dense(self) -> bool:
        return self.schema.dense or self.config.data.scale == "standard"

    def predictions(self, scores: np.ndarray, link: Link | None) -> np.ndarray:
        """The class or the number that each row of scores stands for."""
        if self.schema.classes:
            return schema_lib.class_labels(self.schema.classes)[scores.argmax(axis=1)]
        if link == "unknown":
            raise errors.InputError(
                "This run's loss has a predict method of its own, and code is never stored. Apply "
                "that method to the run's scores."
            )
        scores = scores[..., 0] if scores.shape[-1] == 1 else scores
        return np.exp(scores) if link == "exp" else scores


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A pipeline with weights that no longer learn, which needs no code to predict.

    `weights` and `rho` are the model's `export`.
    """

    pipeline: Pipeline
    features: preprocessing.FeatureState
    weights: dict[str, np.ndarray]
    rho: float | None
    link: Link | None

    def save(self, path: pathlib.Path, widest: int) -> None:
        """Without the raw rows that only learning needs."""
        scaler, past, _, sizes = self.features
        past = past if self.pipeline.schema.lags else lags.History()
        features = preprocessing.FeatureState(
            dataclasses.replace(scaler, block=None), past, sizes=sizes
        )
        content = {"pipeline": self.pipeline.to_json(), "rho": self.rho, "link": self.link}
        files.write_arrays(
            path,
            content,
            serialise.to_arrays({"weights": self.weights, "features": features}),
            widest,
        )

    @classmethod
    def load(cls, workdir: pathlib.Path, run: int) -> "Predictor":
        with files.reading(path := files.model_path(workdir, run)):
            content, arrays = migrate.model(path, run)
            pipeline = Pipeline.from_json(content["pipeline"])
        features = serialise.from_arrays(arrays, pipeline.preprocessor.init(), "features")
        return cls(
            pipeline,
            features,
            serialise.under("weights", arrays),
            content["rho"],
            content.get("link"),
        )

    @property
    def params(self) -> Any:
        """A user's pytree comes back as nested dicts, by the names along its leaves' paths."""
        if self.link != "no scores":
            return self.weights.get("w", self.weights)
        tree: dict[str, Any] = {}
        for name, values in self.weights.items():
            *folders, leaf = name.split("/")
            functools.reduce(lambda node, x: node.setdefault(x, {}), folders, tree)[leaf] = values
        return tree.get("", tree)

    def scores(self, rows: Any) -> tuple[np.ndarray, int]:
        """`(n, classes or outputs)` of the next rows, and their unknown categories."""
        if self.link == "no scores":
            raise errors.InputError(
                "This run's model is a config file's own, and code is never stored. Apply that "
                "model to the run's params."
            )
        encoded, times, unknown = self.pipeline.encode(self.pipeline.reader(learns=False), rows)
        prepared = self.pipeline.preprocessor.apply(self.features, encoded, times)
        scores = models.exported_scores(self.weights, self.rho, prepared.features)
        return prepared.restored(scores), unknown
