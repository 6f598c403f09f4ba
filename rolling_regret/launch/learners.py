"""The table of named learners, and how a run's settings become an optimizer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret.launch import keys, own_learners
from rolling_regret.optimizers import (
    adabound,
    auto,
    base,
    convg_adam,
    dnn,
    kalman,
    ogd,
    self_tuning,
    wrappers,
)
from rolling_regret.scan import learner, sweep
from rolling_regret.streams.features import history

_SECOND_MOMENTS = ("vhat", "nu_max", "nu", "sum_of_squares")


class NamedLearner(NamedTuple):
    """`make(step_size, domain, settings)` gives the optimizer; `note(weights' shape)`, a remark."""

    make: Callable[[Any, Any, keys.Settings], optax.GradientTransformation]
    has_step_size: bool = True
    note: Callable[[tuple[int, int]], str | None] = lambda shape: None


def _foreign(factory: base.Factory, *key_names: str) -> NamedLearner:
    def make(step: float, domain: Any, settings: keys.Settings) -> optax.GradientTransformation:
        return base.from_recipe(
            wrappers.Projected(factory), domain, step, *map(settings.get, key_names)
        )

    return NamedLearner(make)


def _betas(settings: keys.Settings) -> tuple[float, float]:
    return settings["optimizer.b1"], settings["optimizer.b2"]


def _dnn_gd(step: float, domain: Any, settings: keys.Settings) -> optax.GradientTransformation:
    return dnn.dnn_gd(step, settings["optimizer.xi"], domain, settings["optimizer.alpha"])


def _dnn_adam(step: float, domain: Any, settings: keys.Settings) -> optax.GradientTransformation:
    betas = {
        x: keys.first_set(settings, f"optimizer.{x}", f"optimizer.{x[:2]}")
        for x in ("b11", "b12", "b21", "b22")
    }
    rest = {x: settings[f"optimizer.{x}"] for x in ("gamma1", "gamma2", "xi", "alpha")}
    return dnn.dnn_adam(step, **betas, **rest, domain=domain)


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
    "dnn_gd": NamedLearner(_dnn_gd),
    "dnn_adam": NamedLearner(_dnn_adam),
    "ogd_diminishing": NamedLearner(
        lambda step, domain, _: base.from_recipe(wrappers.Diminishing(ogd.ogd), step, domain)
    ),
    "convg_adam_diminishing": NamedLearner(
        lambda step, domain, s: base.from_recipe(
            wrappers.Diminishing(convg_adam.convg_adam),
            step,
            *_betas(s),
            domain,
            s["optimizer.memory"],
        )
    ),
    "adam": _foreign(optax.adam, "optimizer.b1", "optimizer.b2"),
    "amsgrad": _foreign(optax.amsgrad, "optimizer.b1", "optimizer.b2"),
    "amsgrad_diminishing": _foreign(
        wrappers.Diminishing(optax.amsgrad), "optimizer.b1", "optimizer.b2"
    ),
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


def optimizer_of(
    name: str,
    step: float | None,
    settings: keys.Settings,
    own: Callable[..., Any] | None,
    spacing: float | None = None,
) -> optax.GradientTransformation:
    """The named optimizer, or the user's `own` in its place. `spacing` is the samples'."""
    domain, delay = domain_of(settings), history.usual_delay(settings["data.label_delay"], spacing)
    if own is None:
        updates = {"window": settings["window"], "data.label_delay": delay}
        updates = {key: -(-count // settings["batch_size"]) for key, count in updates.items()}
        optimizer = LEARNERS[name].make(step, domain, settings | updates)
    else:
        optimizer = own_learners.optimizer_of(name, own, step, settings, domain)
    if settings["optimizer.clip"] is None or not (own or LEARNERS[name].has_step_size):
        return optimizer
    recipe = base.recipe_of(optimizer)
    clipped = wrappers.Clipped(recipe.factory)
    return base.from_recipe(clipped, settings["optimizer.clip"], *recipe.args)


def started(optimizer: Any, model: Any, settings: keys.Settings) -> sweep.Member:
    """The optimizer and the model, with their state before the first sample, in the domain."""
    params, scale = None, settings["model.init_scale"]
    if not model.is_random:
        key = jax.random.key(settings["seed"])
        params = model.init(key)
        params = params + scale * jax.random.normal(key, model.shape) if scale else params
        params = domain.project(params) if (domain := domain_of(settings)) else params
    state = learner.initial_state(optimizer, model, params, settings["seed"])
    return sweep.Member(optimizer, model, state, settings["batch_size"])


def effective_step(name: str | None, step: float | None, opt_state: Any, updates: int) -> float:
    """The median of `eta / sqrt(vhat)` over the weights that have had a gradient, or NaN."""
    if isinstance(opt_state, self_tuning.SelfTuningState):
        return float(self_tuning.effective_step(opt_state))
    if step is None or name in (None, "adabound", "kalman"):
        return math.nan
    step /= math.sqrt(max(updates, 1)) if name and name.endswith("_diminishing") else 1
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: hasattr(node, "_fields"))
    for field in _SECOND_MOMENTS:
        for moments in (getattr(node, field) for node in nodes if hasattr(node, field)):
            values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(moments)])
            return (
                step / math.sqrt(np.median(values[values > 0])) if (values > 0).any() else math.nan
            )
    return step
