"""The problem that a config poses: its loss, its model, and what those ask of the data."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import losses
from rolling_regret._core import chunks, errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config import config_file, keys
from rolling_regret.config.keys import Config
from rolling_regret.data import generators
from rolling_regret.data.batch import Batch
from rolling_regret.losses import base
from rolling_regret.models import base as models
from rolling_regret.models import custom, ensemble, linear, network, packing, stateful
from rolling_regret.models.packing import Packing
from rolling_regret.pipeline import custom_learners, learners

CustomLosses: TypeAlias = Mapping[
    str, losses.Loss | Callable[..., jax.Array]
]  # What a config file's `losses()` gives.

_WITH_A_KEY: dict[str, tuple[Callable[[float], losses.Loss], str]] = {
    "pinball": (losses.Pinball, "model.quantile"),
    "huber": (losses.Huber, "model.delta"),
}
NETWORK = "network"
_NETWORK_ADVICE = "Use a linear learner, such as ogd or convg_adam."


@dataclasses.dataclass(frozen=True)
class _NamedFunction(base.Function):
    """A user's loss function, under its name in the config file."""

    title: str

    @property
    def name(self) -> str:
        return self.title


class LabelKind(NamedTuple):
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
    packing: Packing | None = None
    label_type: jax.typing.DTypeLike = float

    @property
    def example(self) -> PyTree:
        """Zeros like one sample's features."""
        row = jnp.zeros(self.num_features)
        if self.packing is None or self.packing.is_plain:
            return row
        return self.packing.unpack(row)


def find_loss(name: str, config: Config, custom: CustomLosses) -> losses.Loss:
    """Finds a config file's loss of that name, or else the library's."""
    if name in custom:
        own = custom[name]
        if isinstance(own, type):
            raise errors.InputError(f"losses()[{name!r}] must be an instance: {own.__name__}().")
        if isinstance(own, losses.Loss):
            return own
        return _NamedFunction(own, name)
    if name in _WITH_A_KEY:
        make, key = _WITH_A_KEY[name]
        return make(config.settings()[key])
    return losses.LOSSES[name]


def labels_of(config: Config, custom: CustomLosses) -> LabelKind:
    """Says what kind of labels the config's loss asks for.

    A loss that does not say gets a file's labels as they are, unless classes are listed.
    """
    if not config.model.loss:
        return LabelKind(None)
    loss = find_loss(config.model.loss, config, custom)
    is_named = config.data.target or config.data.labels
    absent = isinstance(loss, losses.LogWealth) and not is_named
    if loss.classifies is not None:
        return LabelKind(loss.classifies, absent)
    generator = None if config.data.path else generators.GENERATORS.get(config.data.generator)
    return LabelKind(bool(generator.classes if generator else config.data.classes), absent)


def needs_raw_features(config: Config) -> bool:
    """Whether the weights are shares of the features, which must then keep their unit."""
    return config.domain.kind == "simplex" or config.model.loss == "log_wealth"


def is_portfolio(model: models.Model, config: Config) -> bool:
    """Whether the loss is exactly minus the logarithm of the growth of wealth."""
    needed = {"domain.kind": "simplex", "domain.radius": 1, "data.scale": "none", "model.l2": 0}
    return (
        isinstance(model.score_loss, losses.LogWealth)
        and needed.items() <= config.settings().items()
    )


def list_warnings(config: Config) -> list[str]:
    """Names, in sentences, the settings that do nothing or make nonsense of the problem."""
    wealth = config.model.loss == "log_wealth"
    lines = []
    if needs_raw_features(config) and config.model.intercept:
        if wealth:
            what = "an asset whose price never moves"
        else:
            what = "an expert that always says 1"
        lines.append(f"the intercept acts as {what}. To leave it out, set model.intercept=False.")
    if needs_raw_features(config) and config.data.scale != "none":
        lines.append("scaling changes what the weights are shares of. Set data.scale=none.")
    if wealth and config.domain.kind != "simplex":
        lines.append("a portfolio's shares must sum to 1. Set domain.kind=simplex.")
    for name, (_, key) in _WITH_A_KEY.items():
        if config.settings()[key] != keys.KEYS[key].default and config.model.loss != name:
            lines.append(f"{key} applies only where model.loss is {name}.")
    if config.model.name not in (None, "network"):
        unheeded = [x for x in ("model.l2", "model.init_scale") if config.settings()[x]]
        lines += [
            f"{x} reaches your own model only if that reads it from the config." for x in unheeded
        ]
    return lines


def check_rows(model: models.Model, batch: Batch, first: int) -> None:
    """Refuses the first row that the loss is not defined for, by its place in the stream."""
    if isinstance(model.score_loss, losses.LogWealth):
        values = chunks.dense(batch.features)
        rule = "log_wealth needs every price ratio: the new price over the old, and not a return"
    elif isinstance(model.score_loss, losses.Poisson):
        values = batch.labels.reshape(batch.size, -1)
        rule = "The poisson loss needs labels from 0"
    else:
        return
    wrong = np.argwhere(~(values >= 0))
    if len(wrong):
        row, column = wrong[0]
        if np.isnan(values[row, column]):
            what = "a missing value"
        else:
            what = f"{values[row, column]:g}"
        raise errors.InputError(f"Sample {first + row:,} (from 0) has {what}. {rule}.")


def build_model(
    name: str | None,
    optimizer: optax.GradientTransformation | None,
    config: Config,
    task: Task,
    file: config_file.ConfigFile,
) -> models.Model:
    """Builds the model that a run learns.

    Args:
        name: The learner's name, or None if it is the config file's own.
        optimizer: The run's optimizer. A logged model has none.
        config: The run's settings.
        task: What the model must know of the data.
        file: The config file, with its own models and losses.
    """
    chosen = config.model.name if optimizer else None
    if chosen in file.models():
        with file.explain_errors():
            own = file.models()[chosen](keys.as_config_dict(config), task)
            return _adapt_custom(chosen, own, task)
    loss_name = config.model.loss or ("logistic" if task.classes else "squared")
    head = linear.Linear(
        find_loss(loss_name, config, file.losses()),
        task.num_features + config.model.intercept,
        len(task.classes or ()) or None,
        config.model.l2 or 0.0,
        task.num_outputs,
    )
    if name == "ensemble":
        return _ensemble(head, config)
    if name in learners.NETWORK_LEARNERS:
        momentum = 0 if name == "dnn_gd" else learners.layer_betas(config)["b12"]
        return _network(name, _radius(config, momentum), head, config, task)
    if name is None and optimizer:
        algorithm = custom_learners.find_network_algorithm(optimizer)
        if algorithm:
            radius = custom_learners.find_network_radius(optimizer)
            return _network(algorithm, radius, head, config, task)
    if chosen == NETWORK:
        return _network("dnn_gd", _radius(config, 0), head, config, task)
    return head


def _ensemble(head: linear.Linear, config: Config) -> ensemble.Ensemble:
    suited_loss = losses.Logistic if head.classifies else losses.Squared
    unsuited = {
        "model.loss": not isinstance(head.score_loss, suited_loss),
        "several targets": head.num_outputs,
        "model.l2": head.l2,
        "domain.kind": config.domain.kind != "none",
        "batch_size": config.batch_size > 1,
    }
    for what, is_asked in unsuited.items():
        if is_asked:
            raise errors.InputError(
                "The ensemble learns classes by the logistic loss, or one number by the squared "
                f"loss, with no other choices. It cannot take {what}: use auto."
            )
    return ensemble.Ensemble(head.num_features, head.num_classes)


def _radius(config: Config, momentum: float) -> float:
    return math.sqrt((0.5 + config.optimizer.xi) / (1 - momentum))


def _network(
    algorithm: str, radius: float, head: linear.Linear, config: Config, task: Task
) -> network.Network:
    if config.domain.kind == "simplex":
        raise errors.InputError(f"A network takes no simplex. {_NETWORK_ADVICE}")
    if head.l2:
        raise errors.InputError(
            f"A network takes no penalty, but model.l2 is {head.l2:g}. Set it to 0, or use a "
            "linear learner, such as ogd or convg_adam."
        )
    rows, _ = head.shape
    many = rows > 1
    squared = isinstance(head.score_loss, losses.Squared)
    bias = many if config.model.bias is None else config.model.bias
    return network.Network(
        head.num_features,
        algorithm,
        config.model.hidden,
        "relu" if many or bias or not squared else config.model.activation,
        config.model.rho,
        radius,
        config.model.unit or (task.label_size if squared else 1.0),
        head.loss,
        head.num_classes,
        head.num_outputs,
        bias,
    )


def _adapt_custom(name: str, model: object, task: Task) -> models.Model:
    """Makes a config file's model take packed rows, and gives it its name."""
    if not isinstance(model, models.Model):
        raise errors.InputError(
            f"models()[{name!r}] must return a model, such as rr.Custom(init, loss), not "
            f"{model!r:.60}."
        )
    model = custom.as_model(model)
    if not isinstance(model, custom.Custom):
        return model
    layout = task.packing
    if isinstance(model, stateful.Stateful):
        loss = model.loss
        score = model.score
        if layout and not layout.is_plain:
            loss = packing.BatchUnpacking(loss, layout)
            score = score and packing.BatchUnpacking(score, layout)
        return stateful.Stateful(model.init, loss, score, len(task.classes or ()) or None)
    if layout is None or layout.is_plain:
        return _NamedCustom(model.init, model.loss, name)
    return _NamedCustom(model.init, packing.Unpacking(model.loss, layout), name)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class _NamedCustom(custom.Custom):
    _name: str

    def __init__(
        self, init: Callable[[jax.Array], PyTree], loss: Callable[..., PyTree], name: str
    ) -> None:
        super().__init__(init, loss)
        vars(self).update(_name=name)

    @property
    def loss_name(self) -> str:  # type: ignore[override]
        return f"the loss of {self._name}"


def find_metric_names(model: models.Model, task: Task) -> tuple[str, ...]:
    """Names a model's own metrics. It traces a sample, so that a mistake shows before any work."""

    def evaluate(key: jax.Array) -> PyTree:
        row = jnp.zeros(getattr(model, "num_features", task.num_features))
        label = jnp.zeros(task.num_outputs or (), task.label_type)
        return model.evaluate(model.init(key), row, label, model.draw(key)).aux

    found = jax.tree.leaves_with_path(jax.eval_shape(evaluate, jax.random.key(0)))
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".") or "metric" for path, _ in found
    ]
    for name, (_, value) in zip(names, found, strict=True):
        if value.shape:
            raise errors.InputError(
                f"The metric {name!r} must be one number per sample, not of shape {value.shape}."
            )
    return tuple(names)
