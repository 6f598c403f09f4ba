"""The table of named learners, and how a config becomes an optimizer."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config.keys import Config
from rolling_regret.data import generators
from rolling_regret.domains import Domain
from rolling_regret.models import base as models
from rolling_regret.models import linear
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
    self_bounding,
    self_tuning,
    wrappers,
)
from rolling_regret.pipeline import custom_learners
from rolling_regret.scan import learner, sweep

Optimizer: TypeAlias = optax.GradientTransformation

_NETWORK_KEYS = ("model.hidden", "model.activation", "model.bias", "model.rho", "model.unit")
_SECOND_MOMENTS = ("vhat", "nu_max", "nu", "sum_of_squares")


class NamedLearner(NamedTuple):
    """A learner that the key `learners` can name.

    Attributes:
        make: `(step_size, domain, config) -> optimizer`. In that config, the window and the
            labels' delay count updates.
        has_step_size: Whether it is run at each of `step_sizes`. Otherwise its step size is None.
        note: Gives any remark on using it for weights of this shape.
        for_network: Whether it is one of the paper's rules for the two-layer network.
        steps_by_gradient: Whether its step is a multiple of the gradient, perhaps over a root of
            second moments, so that it has an effective step size.
        diminishes: Whether its step size falls as one over the root of the number of updates.
        suggested_domain: The kind of domain to ask for, if it cannot run without one.
    """

    make: Callable[..., Optimizer]
    has_step_size: bool = True
    note: Callable[[tuple[int, int]], str | None] = lambda shape: None
    for_network: bool = False
    steps_by_gradient: bool = True
    diminishes: bool = False
    suggested_domain: str | None = None


def _from_optax(factory: base.Factory, *, takes_betas: bool = True) -> Callable[..., Optimizer]:
    """Follows another library's optimizer with the projection on the domain."""
    projected = wrappers.Projected(factory)

    def make(step: float, domain: Domain | None, config: Config) -> Optimizer:
        betas = (config.optimizer.b1, config.optimizer.b2) if takes_betas else ()
        return base.from_recipe(projected, domain, step, *betas)

    return make


def _ogd(step: float, domain: Domain | None, config: Config) -> Optimizer:
    return ogd.ogd(step, domain)


def _ogd_diminishing(step: float, domain: Domain | None, config: Config) -> Optimizer:
    return base.from_recipe(wrappers.Diminishing(ogd.ogd), step, domain)


def _convg_adam(step: float, domain: Domain | None, config: Config) -> Optimizer:
    own = config.optimizer
    return convg_adam.convg_adam(step, own.b1, own.b2, domain, own.memory)


def _convg_adam_diminishing(step: float, domain: Domain | None, config: Config) -> Optimizer:
    own = config.optimizer
    factory = wrappers.Diminishing(convg_adam.convg_adam)
    return base.from_recipe(factory, step, own.b1, own.b2, domain, own.memory)


def _self_tuning(step: None, domain: Domain | None, config: Config) -> Optimizer:
    return self_tuning.self_tuning(int(config.window), domain)


def _kalman(drift: float, domain: Domain | None, config: Config) -> Optimizer:
    return kalman.kalman(drift, domain)


def _auto(step: None, domain: Domain | None, config: Config) -> Optimizer:
    return auto.auto(int(config.window), domain, label_delay=int(config.data.label_delay))


def _ensemble(step: None, domain: Domain | None, config: Config) -> Optimizer:
    return ensemble.optimizer(int(config.window), int(config.data.label_delay))


def _dnn_gd(step: float, domain: Domain | None, config: Config) -> Optimizer:
    return dnn.dnn_gd(step, config.optimizer.xi, domain, config.optimizer.alpha)


def _dnn_adam(step: float, domain: Domain | None, config: Config) -> Optimizer:
    rest = config.optimizer.model_dump(include={"gamma1", "gamma2", "xi", "alpha"})
    return dnn.dnn_adam(step, **layer_betas(config), **rest, domain=domain)


def layer_betas(config: Config) -> dict[str, float]:
    """Gives DnnAdam's four betas, each of which is `b1` or `b2` unless it is set."""
    given = dict(config.optimizer)
    fallbacks = {"b11": "b1", "b12": "b1", "b21": "b2", "b22": "b2"}
    return {
        name: given[fallback] if given[name] is None else given[name]
        for name, fallback in fallbacks.items()
    }


def _hedge(step: float, domain: Domain, config: Config) -> Optimizer:
    return hedge.hedge(step, domain)


def _ons(step: float, domain: Domain | None, config: Config) -> Optimizer:
    return newton.ons(step, domain)


def _discounted_vaw(step: float, domain: Domain | None, config: Config) -> Optimizer:
    """It remembers about `1 / step` samples."""
    return base.from_recipe(wrappers.Projected(newton.discounted_vaw), domain, 1 / (1 + step))


def _with_horizon(factory: base.Factory, *more_keys: str) -> NamedLearner:
    """Names a learner that takes its steps from a horizon, a gradient bound and any more keys."""

    def make(step: None, domain: Domain, config: Config) -> Optimizer:
        bounds = {key: getattr(config.optimizer, key) for key in ("gradient_bound", *more_keys)}
        horizon = config.optimizer.horizon or int(config.window)
        if None not in bounds.values():
            return factory(domain, horizon, **bounds)
        return self_bounding.self_bounding(jax.tree_util.Partial(factory), domain, horizon, bounds)

    return NamedLearner(make, has_step_size=False, suggested_domain="ball")


LEARNERS = {
    "ogd": NamedLearner(_ogd),
    "convg_adam": NamedLearner(_convg_adam),
    "self_tuning": NamedLearner(_self_tuning, has_step_size=False),
    "kalman": NamedLearner(_kalman, note=kalman.describe_form, steps_by_gradient=False),
    "auto": NamedLearner(_auto, has_step_size=False, note=kalman.describe_form),
    "ensemble": NamedLearner(_ensemble, has_step_size=False),
    "dnn_gd": NamedLearner(_dnn_gd, for_network=True),
    "dnn_adam": NamedLearner(_dnn_adam, for_network=True),
    "ogd_diminishing": NamedLearner(_ogd_diminishing, diminishes=True),
    "convg_adam_diminishing": NamedLearner(_convg_adam_diminishing, diminishes=True),
    "hedge": NamedLearner(_hedge, suggested_domain="simplex"),
    "ons": NamedLearner(_ons, steps_by_gradient=False),
    "discounted_vaw": NamedLearner(_discounted_vaw, steps_by_gradient=False),
    "ader": _with_horizon(dynamic.ader),
    "sword": _with_horizon(dynamic.sword, "smoothness"),
    "saol": _with_horizon(dynamic.saol),
    "adam": NamedLearner(_from_optax(optax.adam)),
    "amsgrad": NamedLearner(_from_optax(optax.amsgrad)),
    "amsgrad_diminishing": NamedLearner(
        _from_optax(wrappers.Diminishing(optax.amsgrad)), diminishes=True
    ),
    "adagrad": NamedLearner(_from_optax(optax.adagrad, takes_betas=False)),
    "adabound": NamedLearner(_from_optax(adabound.adabound), steps_by_gradient=False),
}
NETWORK_LEARNERS = tuple(name for name, named in LEARNERS.items() if named.for_network)


def check_settings(names: Sequence[str], config: Config) -> None:
    """Asks, in one message, for all that these learners need and the problem cannot tell."""
    wants = []
    kinds = {name: LEARNERS[name].suggested_domain for name in names}
    bounded = [name for name, kind in kinds.items() if kind]
    if bounded and config.domain.kind == "none":
        kind = "simplex" if "simplex" in kinds.values() else "ball"
        wants.append(f"domain.kind={kind} and domain.radius, for {errors.listing(bounded)}")
    is_plain = config.batch_size == 1 and not config.model.name
    generator = None if config.data.path else generators.GENERATORS.get(config.data.generator)
    loss = config.model.loss or (generator and generator.loss)
    shows_curvature = is_plain and loss not in ("hinge", "pinball")
    if "sword" in names and not (config.optimizer.smoothness or shows_curvature):
        wants.append("optimizer.smoothness, for sword: this problem does not show its curvature")
    if wants:
        raise errors.InputError(f"Some learners need more settings. Set {'; and '.join(wants)}.")


def list_notes(name: str | None, model: models.Model) -> list[str]:
    """Says what a reader should know of a named learner on this model."""
    convex = model.comparator()
    if name is None or convex is None:
        return []
    note = LEARNERS[name].note(convex.linear.shape)
    return [note] if note else []


def depends_on(name: str, config: Config, key: str, other: object) -> bool:
    """Whether a named learner on its own model would differ, if the key had the `other` value."""
    named = LEARNERS[name]
    if named.for_network or config.model.name or key == "optimizer.clip":
        return True
    if not key.startswith("optimizer."):
        return key not in _NETWORK_KEYS

    def list_numbers(config: Config) -> list[object]:
        return jax.tree.leaves(base.get_recipe(named.make(0.1, domain_of(config), config)))

    plain = config.replace({"window": 2, "data.label_delay": 0})
    return list_numbers(plain) != list_numbers(plain.replace({key: other}))


def domain_of(config: Config) -> Domain | None:
    """Builds the set that a config holds the weights in, if any."""
    kind = domains.DOMAINS.get(config.domain.kind)
    if kind:
        return kind(config.domain.radius)
    return None


def build_optimizer(
    name: str,
    step: float | None,
    config: Config,
    custom: Callable[..., Optimizer] | None,
    delay: int = 0,
) -> Optimizer:
    """Builds a named optimizer, or a config file's own.

    Args:
        name: The learner's name.
        step: Its step size, if it has one.
        config: The run's settings.
        custom: The config file's function of that name, if it has one.
        delay: How many rows usually come between a row and its label.
    """
    domain = domain_of(config)
    if custom is None:
        in_rows = {"window": int(config.window), "data.label_delay": delay}
        in_updates = {key: math.ceil(rows / config.batch_size) for key, rows in in_rows.items()}
        optimizer = LEARNERS[name].make(step, domain, config.replace(in_updates))
    else:
        optimizer = custom_learners.build_optimizer(name, custom, step, config, domain)
    if config.optimizer.clip is None or not (custom or LEARNERS[name].has_step_size):
        return optimizer
    recipe = base.get_recipe(optimizer)
    return base.from_recipe(wrappers.Clipped(recipe.factory), config.optimizer.clip, *recipe.args)


def start_member(optimizer: Optimizer, model: models.Model, config: Config) -> sweep.Member:
    """Gives the optimizer and the model their state before the first row, within the domain."""
    params = None
    if isinstance(model, linear.Linear):
        key = jax.random.key(config.seed)
        params = model.init(key)
        if config.model.init_scale:
            params = params + config.model.init_scale * jax.random.normal(key, model.shape)
        domain = domain_of(config)
        if domain:
            params = domain.project(params)
    state = learner.initial_state(optimizer, model, params, config.seed)
    return sweep.Member(optimizer, model, state, config.batch_size)


def effective_step(name: str | None, step: float | None, opt_state: PyTree, updates: int) -> float:
    """Computes the median of `eta / sqrt(vhat)` over the weights that had a gradient, or NaN."""
    if isinstance(opt_state, self_tuning.SelfTuningState):
        return float(self_tuning.effective_step(opt_state))
    if step is None or name is None or not LEARNERS[name].steps_by_gradient:
        return math.nan
    if LEARNERS[name].diminishes:
        step /= math.sqrt(max(updates, 1))
    moments = _find_second_moments(opt_state)
    if moments is None:
        return step
    positive = moments[moments > 0]
    if len(positive):
        return step / math.sqrt(np.median(positive))
    return math.nan


def _find_second_moments(opt_state: PyTree) -> np.ndarray | None:
    records = jax.tree.leaves(opt_state, is_leaf=lambda node: hasattr(node, "_fields"))
    for field in _SECOND_MOMENTS:
        for record in records:
            if hasattr(record, field):
                leaves = jax.tree.leaves(getattr(record, field))
                return np.concatenate([np.ravel(leaf) for leaf in leaves])
    return None
