"""The table of named learners, and how a config becomes an optimizer."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import durations, errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config import config_file, keys
from rolling_regret.config.keys import Config
from rolling_regret.optimizers import (
    adabound,
    auto,
    base,
    convg_adam,
    dnn,
    dynamic,
    ensemble,
    hedge,
    kalman,
    newton,
    ogd,
    self_tuning,
    wrappers,
)
from rolling_regret.scan import learner, sweep

_NETWORK_KEYS = ("model.hidden", "model.activation", "model.bias", "model.rho", "model.unit")
_SECOND_MOMENTS = ("vhat", "nu_max", "nu", "sum_of_squares")
_ALGORITHMS = {dnn.DnnGDState: "dnn_gd", dnn.DnnAdamState: "dnn_adam"}
_LAYERS = {"w1": np.ones(1, np.float32), "w2": np.ones((1, 1), np.float32)}


class NamedLearner(NamedTuple):
    """`make(step_size, domain, config)` gives the optimizer; `note(weights' shape)`, a remark.

    In that config, the window and the labels' delay count updates.
    """

    make: Callable[[Any, Any, Any], optax.GradientTransformation]
    has_step_size: bool = True
    note: Callable[[tuple[int, int]], str | None] = lambda shape: None


def _foreign(factory: base.Factory, *, betas: bool = True) -> NamedLearner:
    projected = wrappers.Projected(factory)
    return NamedLearner(
        lambda step, domain, c: base.from_recipe(projected, domain, step, *_betas(c) * betas)
    )


def _betas(config: Config) -> tuple[float, float]:
    return config.optimizer.b1, config.optimizer.b2


def _convg_adam(config: Config, domain: Any) -> tuple[Any, ...]:
    return *_betas(config), domain, config.optimizer.memory


def layer_betas(config: Config) -> dict[str, float]:
    """DnnAdam's, each of which is `b1` or `b2` unless it is set."""
    given = dict(config.optimizer)
    return {x: given[x[:2]] if given[x] is None else given[x] for x in ("b11", "b12", "b21", "b22")}


def _dnn_adam(step: float, domain: Any, config: Config) -> optax.GradientTransformation:
    rest = config.optimizer.model_dump(include={"gamma1", "gamma2", "xi", "alpha"})
    return dnn.dnn_adam(step, **layer_betas(config), **rest, domain=domain)


def _required(name: str, domain: Any, kind: str) -> Any:
    if domain is None:
        raise errors.InputError(f"{name} needs a domain. Set domain.kind={kind}.")
    return domain


def _discounted_vaw(step: float, domain: Any, _: Config) -> optax.GradientTransformation:
    """It remembers about `1 / step` samples."""
    return base.from_recipe(wrappers.Projected(newton.discounted_vaw), domain, 1 / (1 + step))


def _with_horizon(factory: base.Factory, *more: str) -> NamedLearner:
    def make(_: None, domain: Any, config: Config) -> optax.GradientTransformation:
        known = {name: getattr(config.optimizer, name) for name in ("gradient_bound", *more)}
        for name in (x for x in known if known[x] is None):
            raise errors.InputError(
                f"{factory.__name__} takes its steps from optimizer.{name}. Set it."
            )
        return factory(domain, config.optimizer.horizon or config.window, **known)

    return NamedLearner(make, has_step_size=False)


LEARNERS = {
    "ogd": NamedLearner(lambda step, domain, _: ogd.ogd(step, domain)),
    "convg_adam": NamedLearner(
        lambda step, domain, c: convg_adam.convg_adam(step, *_convg_adam(c, domain))
    ),
    "self_tuning": NamedLearner(
        lambda _, domain, c: self_tuning.self_tuning(c.window, domain), has_step_size=False
    ),
    "kalman": NamedLearner(lambda drift, domain, _: kalman.kalman(drift, domain), note=kalman.note),
    "auto": NamedLearner(
        lambda _, domain, c: auto.auto(c.window, domain, label_delay=c.data.label_delay),
        has_step_size=False,
        note=kalman.note,
    ),
    "ensemble": NamedLearner(
        lambda _, __, c: ensemble.optimizer(c.window, c.data.label_delay), has_step_size=False
    ),
    "dnn_gd": NamedLearner(
        lambda step, domain, c: dnn.dnn_gd(step, c.optimizer.xi, domain, c.optimizer.alpha)
    ),
    "dnn_adam": NamedLearner(_dnn_adam),
    "ogd_diminishing": NamedLearner(
        lambda step, domain, _: base.from_recipe(wrappers.Diminishing(ogd.ogd), step, domain)
    ),
    "convg_adam_diminishing": NamedLearner(
        lambda step, domain, c: base.from_recipe(
            wrappers.Diminishing(convg_adam.convg_adam), step, *_convg_adam(c, domain)
        )
    ),
    "hedge": NamedLearner(
        lambda step, domain, _: hedge.hedge(step, _required("hedge", domain, "simplex"))
    ),
    "ons": NamedLearner(lambda step, domain, _: newton.ons(step, domain)),
    "discounted_vaw": NamedLearner(_discounted_vaw),
    "ader": _with_horizon(dynamic.ader),
    "sword": _with_horizon(dynamic.sword, "smoothness"),
    "saol": _with_horizon(dynamic.saol),
    "adam": _foreign(optax.adam),
    "amsgrad": _foreign(optax.amsgrad),
    "amsgrad_diminishing": _foreign(wrappers.Diminishing(optax.amsgrad)),
    "adagrad": _foreign(optax.adagrad, betas=False),
    "adabound": _foreign(adabound.adabound),
}


def notes(name: str | None, model: Any) -> list[str]:
    """What a reader should know of a named learner on this model."""
    convex = model.comparator()
    note = LEARNERS[name].note(convex.linear.shape) if name and convex else None
    return [note] if note else []


def heeds(name: str, config: Config, key: str, other: Any) -> bool:
    """Whether a named learner on its own model would differ, if the key had the `other` value."""
    if name.startswith("dnn_") or config.model.name or key == "optimizer.clip":
        return True
    if not key.startswith("optimizer."):
        return key not in _NETWORK_KEYS
    plain = config.replace({"window": 2, "data.label_delay": 0})
    made = (LEARNERS[name].make(0.1, domain_of(x), x) for x in (plain, plain.replace({key: other})))
    first, second = (jax.tree.leaves(base.recipe_of(x)) for x in made)
    return first != second


def domain_of(config: Config) -> domains.Domain | None:
    kind = domains.DOMAINS.get(config.domain.kind)
    return kind(config.domain.radius) if kind else None


def optimizer_of(
    name: str,
    step: float | None,
    config: Config,
    custom: Callable[..., Any] | None,
    spacing: float | None = None,
) -> optax.GradientTransformation:
    """The named optimizer, or the user's `custom` in its place. `spacing` is the samples'."""
    domain, delay = domain_of(config), durations.delay_in_rows(config.data.label_delay, spacing)
    if custom is None:
        counts = {"window": int(config.window), "data.label_delay": delay}
        updates = {key: -(-count // config.batch_size) for key, count in counts.items()}
        optimizer = LEARNERS[name].make(step, domain, config.replace(updates))
    else:
        optimizer = _custom_optimizer(name, custom, step, config, domain)
    if config.optimizer.clip is None or not (custom or LEARNERS[name].has_step_size):
        return optimizer
    recipe = base.recipe_of(optimizer)
    clipped = wrappers.Clipped(recipe.factory)
    return base.from_recipe(clipped, config.optimizer.clip, *recipe.args)


def started(optimizer: Any, model: Any, config: Config) -> sweep.Member:
    """The optimizer and the model, with their state before the first sample, in the domain."""
    params, scale = None, config.model.init_scale
    if not model.is_random:
        key = jax.random.key(config.seed)
        params = model.init(key)
        params = params + scale * jax.random.normal(key, model.shape) if scale else params
        params = domain.project(params) if (domain := domain_of(config)) else params
    state = learner.initial_state(optimizer, model, params, config.seed)
    return sweep.Member(optimizer, model, state, config.batch_size)


def effective_step(name: str | None, step: float | None, opt_state: Any, updates: int) -> float:
    """The median of `eta / sqrt(vhat)` over the weights that have had a gradient, or NaN."""
    if isinstance(opt_state, self_tuning.SelfTuningState):
        return float(self_tuning.effective_step(opt_state))
    if step is None or name in (None, "adabound", "kalman", "ons", "discounted_vaw"):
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


@dataclasses.dataclass(frozen=True)
class _Configured:
    """Equal for equal config, so that its step sizes share a compilation."""

    function: Callable[[Any, Any], optax.GradientTransformation]
    config: Config

    def __call__(self, step: Any) -> optax.GradientTransformation:
        return self.function(step, keys.as_config_dict(self.config))


def _custom_optimizer(
    name: str,
    function: Callable[..., Any],
    step: float | None,
    config: Config,
    domain: domains.Domain | None,
) -> optax.GradientTransformation:
    """It is followed by the projection on the domain, unless it is one of the networks' rules."""
    args, factory = () if step is None else (step,), function
    if config_file.takes_config(function):
        factory = _Configured(function, config)
    if not hasattr(optimizer := factory(*args), "update"):
        raise errors.InputError(f"learners()[{name!r}] must return an optax transformation.")
    for_network = network_algorithm(optimizer) is not None
    projected, domain = wrappers.Projected(factory), None if for_network else domain
    if _takes_tracers(factory, args, _LAYERS if for_network else np.zeros((2, 2), np.float32)):
        return base.from_recipe(projected, domain, *args)
    return projected(domain, *args)


def has_step_size(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # Calling it will say what is wrong.
        parameters = inspect.signature(function).parameters.values()
        return any(x.kind <= x.VAR_POSITIONAL for x in parameters)
    return True


def network_algorithm(optimizer: optax.GradientTransformation) -> str | None:
    """Which of the networks' rules is inside it, if any."""
    with contextlib.suppress(Exception):  # It may be for weights of another shape.
        state = jax.eval_shape(optimizer.init, _LAYERS)
        nodes = jax.tree.leaves(state, is_leaf=lambda node: type(node) in _ALGORITHMS)
        return next((_ALGORITHMS[type(x)] for x in nodes if type(x) in _ALGORITHMS), None)
    return None


def network_radius(optimizer: optax.GradientTransformation) -> float:
    """To which such a rule rescales w1, as a step with no gradient shows."""
    updates = _idle_step(optimizer, _LAYERS)
    return abs(float(optax.apply_updates(_LAYERS, updates)["w1"][0]))  # type: ignore[index, call-overload]


def _takes_tracers(factory: Callable[..., Any], args: tuple[float, ...], weights: PyTree) -> bool:
    """Whether all its step sizes can share one compilation."""
    with contextlib.suppress(Exception):
        jax.eval_shape(lambda args, weights: _idle_step(factory(*args), weights), args, weights)
        return True
    return False


def _idle_step(optimizer: optax.GradientTransformation, weights: PyTree) -> PyTree:
    optimizer, gradient = base.with_extras(optimizer), optax.tree.zeros_like(weights)
    base.check_state(state := optimizer.init(weights))
    extras = base.extras_of(jnp.zeros(()), gradient, optax.tree.sum)
    return base.call_update(optimizer, gradient, state, weights, extras)[0]
