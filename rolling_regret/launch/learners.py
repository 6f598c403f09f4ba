"""The table of named learners, and how a run's settings become an optimizer and a model."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains, errors
from rolling_regret.launch import keys, problem
from rolling_regret.models import linear, network
from rolling_regret.optimizers import (
    adabound,
    auto,
    base,
    convg_adam,
    dnn,
    kalman,
    ogd,
    protocol,
    self_tuning,
)
from rolling_regret.scan import learner as learner_lib
from rolling_regret.scan import sweep
from rolling_regret.streams.features import history

NETWORKS = ("dnn_gd", "dnn_adam")
_SECOND_MOMENTS = ("vhat", "nu_max", "nu", "sum_of_squares")


class NamedLearner(NamedTuple):
    """`make(step_size, domain, settings)` gives the optimizer; `note(weights' shape)`, a remark."""

    make: Callable[[Any, Any, keys.Settings], optax.GradientTransformation]
    has_step_size: bool = True
    note: Callable[[tuple[int, int]], str | None] = lambda shape: None


def _diminishing(step: float, domain: Any) -> optax.GradientTransformation:
    return ogd.ogd(lambda count: step / jnp.sqrt(count + 1.0), domain)


@dataclasses.dataclass(frozen=True)
class _Projected:
    """A factory whose optimizer is followed by the Euclidean projection."""

    factory: base.Factory

    def __call__(self, domain: domains.Domain | None, *args: Any) -> optax.GradientTransformation:
        if domain is None:
            return self.factory(*args)
        project = optax.stateless(lambda steps, params: base.descend(steps, -1, params, domain))
        return optax.chain(protocol.with_extras(self.factory(*args)), project)


@dataclasses.dataclass(frozen=True)
class _Clipped:
    factory: base.Factory

    def __call__(self, norm: float, *args: Any) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(norm), protocol.with_extras(self.factory(*args))
        )


def _foreign(factory: base.Factory, *key_names: str) -> NamedLearner:
    def make(step: float, domain: Any, settings: keys.Settings) -> optax.GradientTransformation:
        return base.from_recipe(_Projected(factory), domain, step, *map(settings.get, key_names))

    return NamedLearner(make)


def _betas(settings: keys.Settings) -> tuple[float, float]:
    return settings["optimizer.b1"], settings["optimizer.b2"]


def _dnn_adam(step: float, domain: Any, settings: keys.Settings) -> optax.GradientTransformation:
    b1, b2 = _betas(settings)
    return dnn.dnn_adam(step, b1, b1, b2, b2, xi=settings["optimizer.xi"], domain=domain)


LEARNERS = {
    "ogd": NamedLearner(lambda step, domain, _: ogd.ogd(step, domain)),
    "convg_adam": NamedLearner(
        lambda step, domain, settings: convg_adam.convg_adam(
            step, *_betas(settings), domain, settings["optimizer.memory"]
        )
    ),
    "self_tuning": NamedLearner(
        lambda _, domain, settings: self_tuning.self_tuning(settings["window"], domain),
        has_step_size=False,
    ),
    "kalman": NamedLearner(lambda drift, domain, _: kalman.kalman(drift, domain), note=kalman.note),
    "auto": NamedLearner(
        lambda _, domain, s: auto.auto(s["window"], domain, label_delay=s["data.label_delay"]),
        has_step_size=False,
        note=kalman.note,
    ),
    "dnn_gd": NamedLearner(lambda step, domain, s: dnn.dnn_gd(step, s["optimizer.xi"], domain)),
    "dnn_adam": NamedLearner(_dnn_adam),
    "ogd_diminishing": NamedLearner(
        lambda step, domain, _: base.from_recipe(_diminishing, step, domain)
    ),
    "adam": _foreign(optax.adam, "optimizer.b1", "optimizer.b2"),
    "amsgrad": _foreign(optax.amsgrad, "optimizer.b1", "optimizer.b2"),
    "adagrad": _foreign(optax.adagrad),
    "adabound": _foreign(adabound.adabound, "optimizer.b1", "optimizer.b2"),
}


def notes(name: str | None, model: Any) -> list[str]:
    """What a reader should know of a named learner on this model."""
    convex = model.comparator()
    note = LEARNERS[name].note(convex.linear.shape) if name and convex else None
    return [note] if note else []


def domain_of(settings: keys.Settings) -> domains.Domain | None:
    kind = domains.DOMAINS.get(settings["domain.kind"])
    return kind(settings["domain.radius"]) if kind else None


def model_of(
    name: str | None, settings: keys.Settings, task: problem.Task, own: problem.OwnLosses
) -> Any:
    """The model that a named learner trains. None stands for a user's own."""
    width = task.num_features + settings["model.intercept"]
    for_classes = "logistic" if settings["data.logged"] else "hinge"
    loss = settings["model.loss"] or (for_classes if task.classes else "squared")
    if name not in NETWORKS:
        classes, l2 = len(task.classes or ()) or None, settings["model.l2"]
        chosen = problem.loss_named(loss, settings, own)
        return linear.Linear(chosen, width, classes, l2, task.num_outputs)
    if task.num_outputs or settings["domain.kind"] == "simplex" or loss in own:
        raise errors.InputError(
            f"{name} takes neither several targets, nor a simplex, nor a loss of your own. Use a "
            "linear learner, such as ogd or convg_adam."
        )
    if loss != "squared" or settings["model.l2"]:
        raise errors.InputError(
            f"{name} is for regression without a penalty, but the loss is {loss} and model.l2 is "
            f"{settings['model.l2']:g}. Give it a file of numbers to predict, or a regression "
            "generator such as data.generator=teacher."
        )
    shape = (name, settings["model.hidden"], settings["model.activation"], settings["model.rho"])
    momentum = settings["optimizer.b1"] if name == "dnn_adam" else 0
    radius = math.sqrt((0.5 + settings["optimizer.xi"]) / (1 - momentum))
    return network.Network(width, *shape, radius, settings["model.unit"] or task.label_size)


def optimizer_of(
    name: str,
    step: float | None,
    settings: keys.Settings,
    own: Callable[[float], Any] | None,
    spacing: float | None = None,
) -> optax.GradientTransformation:
    """The named optimizer, or the user's `own` in its place. `spacing` is the samples'."""
    domain, delay = domain_of(settings), history.usual_delay(settings["data.label_delay"], spacing)
    if own is None:
        optimizer = LEARNERS[name].make(step, domain, settings | {"data.label_delay": delay})
    elif not hasattr(own(step or 0), "update"):
        raise errors.InputError(f"learners()[{name!r}] must return an optax transformation.")
    elif _takes_tracers(own):
        optimizer = base.from_recipe(_Projected(own), domain, step)
    else:
        optimizer = _Projected(own)(domain, step)
    if settings["optimizer.clip"] is None or step is None:
        return optimizer
    recipe = base.recipe_of(optimizer)
    return base.from_recipe(_Clipped(recipe.factory), settings["optimizer.clip"], *recipe.args)


def _takes_tracers(factory: Callable[[float], Any]) -> bool:
    """Whether all its step sizes can share one compilation."""

    def try_step(step: Any, weights: jax.Array) -> Any:
        optimizer = protocol.with_extras(factory(step))
        protocol.check_state(state := optimizer.init(weights))
        extras = protocol.extras_of(weights.sum(), weights, jnp.sum)
        return protocol.update(optimizer, weights, state, weights, extras)[0]

    try:
        jax.eval_shape(try_step, 0.1, np.zeros((2, 2), np.float32))
    except (TypeError, ValueError):
        return False
    return True


def started(optimizer: Any, model: Any, settings: keys.Settings) -> sweep.Member:
    """The optimizer and the model, with their state before the first sample, in the domain."""
    params, scale = None, settings["model.init_scale"]
    if not model.is_random:
        key = jax.random.key(settings["seed"])
        params = model.init(key)
        params = params + scale * jax.random.normal(key, model.shape) if scale else params
        params = domain.project(params) if (domain := domain_of(settings)) else params
    return optimizer, model, learner_lib.initial_state(optimizer, model, params, settings["seed"])


def effective_step(name: str | None, step: float | None, opt_state: Any, position: int) -> float:
    """The median of `eta / sqrt(vhat)` over the weights that have had a gradient, or NaN."""
    if isinstance(opt_state, self_tuning.SelfTuningState):
        return float(self_tuning.effective_step(opt_state))
    if step is None or name in (None, "adabound", "kalman"):
        return math.nan
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: hasattr(node, "_fields"))
    for field in _SECOND_MOMENTS:
        for moments in (getattr(node, field) for node in nodes if hasattr(node, field)):
            values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(moments)])
            return (
                step / math.sqrt(np.median(values[values > 0])) if (values > 0).any() else math.nan
            )
    return step / math.sqrt(position) if name == "ogd_diminishing" else step
