"""All that makes a `Live` learner but its state, as plain data."""

import dataclasses
import os

import optax

from rolling_regret import losses
from rolling_regret._core import errors
from rolling_regret.launch import config_file, keys, learners, modelling, problem
from rolling_regret.models import base as models
from rolling_regret.results import codec
from rolling_regret.streams.features import columns


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """`settings` are those that differ from the defaults, and `columns` is the layout as JSON.

    Attributes:
        own_code: The learner or the loss is a config file's.
        spacing: The usual seconds between samples, if they have times.
    """

    learner: str
    step_size: float | None
    settings: codec.Json
    columns: codec.Json
    classes: list[str] | None
    outputs: int | None = None
    label_size: float = 1.0
    spacing: float | None = None
    own_code: bool = False

    def all_settings(self) -> keys.Settings:
        return keys.defaults() | keys.parsed(self.settings)

    def built(
        self, config: str | os.PathLike[str] | None
    ) -> tuple[optax.GradientTransformation, models.Model]:
        """As the command builds them."""
        if self.own_code and config is None:
            raise errors.InputError(
                "This run's learner or loss is from a config file, and code is never stored. Pass "
                "that file as config=."
            )
        file = (
            config_file.ConfigFile.read(os.fspath(config))
            if config and self.own_code
            else config_file.ConfigFile()
        )
        own, own_losses = file.learners(), file.losses()
        settings, width = (
            self.all_settings(),
            columns.Columns.from_json(self.columns).num_features,
        )
        errors.check_choice("The learner", self.learner, [*learners.LEARNERS, *own])
        errors.check_choice(
            "The loss", settings["model.loss"] or "hinge", [*losses.LOSSES, *own_losses]
        )
        task = problem.Task(width, self.classes, self.outputs, self.label_size)
        name = None if self.learner in own else self.learner
        how = self.step_size, settings, own.get(self.learner), self.spacing
        optimizer = learners.optimizer_of(self.learner, *how)
        return optimizer, modelling.model_of(name, optimizer, settings, task, file)
