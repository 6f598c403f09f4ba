"""The model that a run trains: a linear one, the paper's network, or a config file's own."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.launch import config_file, keys, own_learners, packing, problem
from rolling_regret.models import base, custom, linear, network

NETWORK = "network"
NETWORK_LEARNERS = ("dnn_gd", "dnn_adam")
_NETWORK_ADVICE = "Use a linear learner, such as ogd or convg_adam."


def model_of(
    name: str | None,
    optimizer: optax.GradientTransformation | None,
    settings: keys.Settings,
    task: problem.Task,
    file: config_file.ConfigFile,
) -> base.Model:
    """`name` is the learner's, or None if it is the file's own. A log has no optimizer."""
    chosen, own_losses = settings["model.name"] if optimizer else None, file.losses()
    if chosen in file.models():
        with file.explained():
            return _own(chosen, file.models()[chosen](keys.as_config(settings), task), task)
    for_classes = "logistic" if settings["data.logged"] else "hinge"
    named = settings["model.loss"] or (for_classes if task.classes else "squared")
    head = linear.Linear(
        problem.loss_named(named, settings, own_losses),
        task.num_features + settings["model.intercept"],
        len(task.classes or ()) or None,
        settings["model.l2"],
        task.num_outputs,
    )
    if name in NETWORK_LEARNERS:
        momentum = (
            0 if name == "dnn_gd" else keys.first_set(settings, "optimizer.b12", "optimizer.b1")
        )
        return _network(name, _radius(settings, momentum), head, settings, task)
    if name is None and optimizer and (algorithm := own_learners.network_algorithm(optimizer)):
        return _network(algorithm, own_learners.network_radius(optimizer), head, settings, task)
    if chosen == NETWORK:
        return _network("dnn_gd", _radius(settings, 0), head, settings, task)
    return head


def _radius(settings: keys.Settings, momentum: float) -> float:
    return math.sqrt((0.5 + settings["optimizer.xi"]) / (1 - momentum))


def _network(
    algorithm: str, radius: float, head: linear.Linear, settings: keys.Settings, task: problem.Task
) -> network.Network:
    if settings["domain.kind"] == "simplex":
        raise errors.InputError(f"A network takes no simplex. {_NETWORK_ADVICE}")
    if head.l2:
        raise errors.InputError(
            f"A network takes no penalty, but model.l2 is {head.l2:g}. Set it to 0, or use a "
            "linear learner, such as ogd or convg_adam."
        )
    many, squared = head.shape[0] > 1, head.score_loss.name == "squared"
    bias = many if settings["model.bias"] is None else settings["model.bias"]
    return network.Network(
        head.num_features,
        algorithm,
        settings["model.hidden"],
        "relu" if many or bias or not squared else settings["model.activation"],
        settings["model.rho"],
        radius,
        settings["model.unit"] or (task.label_size if squared else 1.0),
        head.loss,
        head.num_classes,
        head.num_outputs,
        bias,
    )


def _own(name: str, model: Any, task: problem.Task) -> base.Model:
    if not isinstance(model, base.Model):
        raise errors.InputError(
            f"models()[{name!r}] must return a model, such as rr.Custom(init, loss), not "
            f"{model!r:.60}."
        )
    model = custom.as_model(model)
    if not isinstance(model, custom.Custom):
        return model
    layout = task.packing
    loss = model.loss if not layout or layout.is_plain else packing.Unpacking(model.loss, layout)
    return _Named(model.init, loss, name)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class _Named(custom.Custom):
    _name: str

    def __init__(self, init: Any, loss: Any, name: str) -> None:
        super().__init__(init, loss)
        vars(self).update(_name=name)

    @property
    def loss_name(self) -> str:  # type: ignore[override]
        return f"the loss of {self._name}"


def metric_names(model: base.Model, task: problem.Task) -> tuple[str, ...]:
    """Traces one sample, so that a mistake in a user's code shows before any work."""

    def evaluated(key: jax.Array) -> PyTree:
        row = jnp.zeros(getattr(model, "num_features", task.num_features))
        label = jnp.zeros(task.num_outputs or (), task.label_type)
        return model.evaluate(model.init(key), row, label, model.draw(key)).aux

    found = jax.tree.leaves_with_path(jax.eval_shape(evaluated, jax.random.key(0)))
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".") or "metric" for path, _ in found
    ]
    for name, (_, value) in zip(names, found, strict=True):
        if value.shape:
            raise errors.InputError(
                f"The metric {name!r} must be one number per sample, not of shape {value.shape}."
            )
    return tuple(names)
