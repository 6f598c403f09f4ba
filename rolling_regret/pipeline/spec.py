"""`RunSpec`: the plain data from which a run's pipeline, model and optimizer are built."""

import contextlib
import dataclasses
import functools

import optax

from rolling_regret._core import codec, durations, errors
from rolling_regret.config.config_file import ConfigFile
from rolling_regret.config.keys import Config
from rolling_regret.data.schema import Schema
from rolling_regret.models import base as models
from rolling_regret.pipeline import learners, problems
from rolling_regret.pipeline.pipeline import Pipeline


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Describes one run, in a form that can be stored.

    Attributes:
        schema: The data's columns and features.
        config: The settings. Durations have been turned into rows, but for the delay and the lags.
        learner: The optimizer's name. None for a logged model, which has none.
        step_size: The optimizer's step size, if it has one.
        custom: The config file's functions that the run needs, whose code is never stored.
        needs_unit_labels: Whether its model needs labels of about 1, as the paper's networks do.
    """

    schema: Schema
    config: Config
    learner: str | None
    step_size: float | None
    custom: tuple[str, ...] = ()
    needs_unit_labels: bool = False

    def to_json(self) -> codec.Json:
        """Gives every key's value, so that no default matters, but no path."""
        return {
            "schema": codec.to_json(dataclasses.replace(self.schema, notes=())),
            "settings": self.config.settings() | {"data.path": None, "data.labels": None},
            "learner": self.learner,
            "step_size": self.step_size,
            "custom": self.custom,
            "needs_unit_labels": self.needs_unit_labels,
        }

    @staticmethod
    def from_json(content: codec.Json) -> "RunSpec":
        """Inverts `to_json`."""
        return RunSpec(
            codec.from_json(Schema, content["schema"]),
            Config.of(content["settings"]),
            content["learner"],
            content["step_size"],
            tuple(content["custom"]),
            content["needs_unit_labels"],
        )

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """The step from a row to a prediction."""
        return Pipeline.of(self.schema, self.config, self.needs_unit_labels)

    @property
    def delay_in_rows(self) -> int:
        """How many rows usually come between a row and its label, those of other series too."""
        schema = self.schema
        delay = self.config.data.label_delay
        if not (schema.series and schema.derived.mixes_forecasts):
            return durations.delay_in_rows(delay, schema.spacing)
        own_rows = durations.delay_in_rows(delay, schema.step) + 1
        return max(round(own_rows * schema.rows_per_step) - 1, 0)

    @property
    def task(self) -> problems.Task:
        """What a model must know of the data."""
        schema = self.schema
        label_size = 1.0
        if schema.label.size and self.pipeline.transform.keeps_losses:
            label_size = schema.label.size
        return problems.Task(schema.num_features, schema.classes, schema.outputs, label_size)

    def build_optimizer(self, file: ConfigFile) -> optax.GradientTransformation | None:
        """Builds the optimizer. A logged model has none."""
        if self.learner is None:
            return None
        errors.check_choice("The learner", self.learner, [*learners.LEARNERS, *file.learners()])
        custom = file.learners().get(self.learner)
        with file.explain_errors() if custom else contextlib.nullcontext():
            return learners.build_optimizer(
                self.learner, self.step_size, self.config, custom, self.delay_in_rows
            )

    def build_model(
        self,
        file: ConfigFile,
        optimizer: optax.GradientTransformation | None,
        task: problems.Task | None = None,
    ) -> models.Model:
        """Builds the model, which is a network if the optimizer is one of the networks' rules."""
        rule = None if self.learner in file.learners() else self.learner
        return problems.build_model(rule, optimizer, self.config, task or self.task, file)
