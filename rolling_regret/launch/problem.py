"""The convex problem that the settings pose: its loss, and what that asks of the data."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors
from rolling_regret.launch import keys
from rolling_regret.losses import base
from rolling_regret.models import base as models
from rolling_regret.streams import base as streams
from rolling_regret.streams import generators

OwnLosses: TypeAlias = Mapping[str, Callable[..., Any]]  # What a config file's `losses()` gives.

_WITH_A_KEY: dict[str, tuple[Callable[[float], losses.Loss], str]] = {
    "pinball": (losses.Pinball, "model.quantile"),
    "huber": (losses.Huber, "model.delta"),
}


@dataclasses.dataclass(frozen=True)
class _NamedFunction(base.Function):
    title: str

    @property
    def name(self) -> str:
        return self.title


class Labels(NamedTuple):
    """Whether the labels are classes, which None leaves to the data; and whether there are none."""

    classify: bool | None
    absent: bool = False


class Task(NamedTuple):
    """What a model must know of a stream. `num_features` is without the intercept.

    A config file's `models()` gets it as `stream`.
    """

    num_features: int
    classes: Sequence[str] | None
    num_outputs: int | None = None
    label_size: float = 1.0
    packing: Any = None
    label_type: Any = float

    @property
    def example(self) -> Any:
        """Zeros like one sample's features."""
        row = jnp.zeros(self.num_features)
        return self.packing.unpacked(row) if self.packing and not self.packing.is_plain else row

    @staticmethod
    def of(source: streams.Source) -> "Task":
        stream = source.stream
        given = jax.dtypes.canonicalize_dtype(source.label_type or float)
        return Task(
            source.columns.num_features,
            stream.classes,
            stream.num_outputs,
            source.label_size,
            source.packing,
            np.int32 if stream.classes else given,
        )


def loss_named(name: str, settings: keys.Settings, own: OwnLosses) -> losses.Loss:
    """A config file's loss of that name, or else the library's."""
    if isinstance(found := own.get(name), type):
        raise errors.InputError(f"losses()[{name!r}] must be an instance: {found.__name__}().")
    if found is not None:
        return found if isinstance(found, losses.Loss) else _NamedFunction(found, name)
    if name in _WITH_A_KEY:
        make, key = _WITH_A_KEY[name]
        return make(settings[key])
    return losses.LOSSES[name]


def labels_of(settings: keys.Settings, own: OwnLosses) -> Labels:
    """A loss that does not say gets a file's labels as they are, unless classes are listed."""
    if not settings["model.loss"]:
        return Labels(None)
    loss = loss_named(settings["model.loss"], settings, own)
    generated = not settings["data.path"] and generators.GENERATORS.get(settings["data.generator"])
    declared = bool(generated.classes if generated else settings["data.classes"])
    named = settings["data.target"] or settings["data.labels"]
    absent = isinstance(loss, losses.LogWealth) and not named
    return Labels(declared if loss.classifies is None else loss.classifies, absent)


def needs_raw_features(settings: keys.Settings) -> bool:
    """Whether the weights are shares of the features, which must then keep their unit."""
    return settings["domain.kind"] == "simplex" or settings["model.loss"] == "log_wealth"


def is_portfolio(model: models.Model, settings: keys.Settings) -> bool:
    """Whether the loss is exactly minus the logarithm of the growth of wealth."""
    posed = {"domain.kind": "simplex", "domain.radius": 1, "data.scale": "none", "model.l2": 0}
    return isinstance(model.score_loss, losses.LogWealth) and posed.items() <= settings.items()


def warnings(settings: keys.Settings) -> list[str]:
    """Sentences on settings that do nothing, or that make nonsense of the problem."""
    wealth, lines = settings["model.loss"] == "log_wealth", []
    if needs_raw_features(settings) and settings["model.intercept"]:
        what = "an asset whose price never moves" if wealth else "an expert that always says 1"
        lines.append(f"the intercept acts as {what}. To leave it out, set model.intercept=False.")
    if needs_raw_features(settings) and settings["data.scale"] != "none":
        lines.append("scaling changes what the weights are shares of. Set data.scale=none.")
    if wealth and settings["domain.kind"] != "simplex":
        lines.append("a portfolio's shares must sum to 1. Set domain.kind=simplex.")
    for name, (_, key) in _WITH_A_KEY.items():
        if settings[key] != keys.KEYS[key].default and settings["model.loss"] != name:
            lines.append(f"{key} applies only where model.loss is {name}.")
    if settings["model.name"] not in (None, "network"):
        unheeded = [x for x in ("model.l2", "model.init_scale") if settings[x]]
        lines += [
            f"{x} reaches your own model only if that reads it from the config." for x in unheeded
        ]
    return lines


def check_samples(model: models.Model, raw: chunks.Chunk, first: int) -> None:
    """Refuses the first sample that the loss is not defined for, by its place in the stream."""
    loss = model.score_loss
    if isinstance(loss, losses.LogWealth):
        values = chunks.dense(raw[0])
        rule = "log_wealth needs every price ratio: the new price over the old, and not a return"
    elif isinstance(loss, losses.Poisson):
        values, rule = raw[1].reshape(len(raw[1]), -1), "The poisson loss needs labels from 0"
    else:
        return
    for row, column in np.argwhere(~(values >= 0))[:1]:
        what = "a missing value" if np.isnan(values[row, column]) else f"{values[row, column]:g}"
        raise errors.InputError(f"Sample {first + row:,} (from 0) has {what}. {rule}.")
