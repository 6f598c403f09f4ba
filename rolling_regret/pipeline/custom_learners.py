"""Builds the optimizers that a config file's `learners()` defines, and finds out what they are."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.config import config_file, keys
from rolling_regret.config.keys import Config
from rolling_regret.domains import Domain
from rolling_regret.optimizers import base, dnn, wrappers

_NETWORK_ALGORITHMS = {dnn.DnnGDState: "dnn_gd", dnn.DnnAdamState: "dnn_adam"}
_NETWORK_WEIGHTS = {"w1": np.ones(1, np.float32), "w2": np.ones((1, 1), np.float32)}
_LINEAR_WEIGHTS = np.zeros((2, 2), np.float32)
# What an optimizer raises when it is tried on weights or numbers that it was not made for. JAX's
# errors on tracers and chex's on shapes are among them. A real fault shows again in the run.
_UNSUITED = (TypeError, ValueError, LookupError, AttributeError, AssertionError)


@dataclasses.dataclass(frozen=True)
class _WithConfig:
    """A user's function with its config. It is equal for equal configs, to share compilations."""

    function: Callable[..., optax.GradientTransformation]
    config: Config

    def __call__(self, step: float) -> optax.GradientTransformation:
        return self.function(step, keys.as_config_dict(self.config))


def build_optimizer(
    name: str,
    function: Callable[..., optax.GradientTransformation],
    step: float | None,
    config: Config,
    domain: Domain | None,
) -> optax.GradientTransformation:
    """Builds a user's optimizer, followed by the projection unless it is a network's rule."""
    args = () if step is None else (step,)
    factory = _WithConfig(function, config) if config_file.takes_config(function) else function
    optimizer = factory(*args)
    if not hasattr(optimizer, "update"):
        raise errors.InputError(f"learners()[{name!r}] must return an optax transformation.")
    weights: PyTree = _LINEAR_WEIGHTS
    if find_network_algorithm(optimizer):
        weights = _NETWORK_WEIGHTS
        domain = None
    projected = wrappers.Projected(factory)
    if _takes_tracers(factory, args, weights):
        return base.from_recipe(projected, domain, *args)
    return projected(domain, *args)


def has_step_size(function: Callable[..., object]) -> bool:
    """Whether a user's function takes a step size."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Calling it will say what is wrong.
        return True
    return any(parameter.kind <= parameter.VAR_POSITIONAL for parameter in parameters)


def find_network_algorithm(optimizer: optax.GradientTransformation) -> str | None:
    """Names the rule for networks that is inside an optimizer, if there is one."""
    try:
        state = jax.eval_shape(optimizer.init, _NETWORK_WEIGHTS)
    except _UNSUITED:
        return None
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _NETWORK_ALGORITHMS):
        if type(node) in _NETWORK_ALGORITHMS:
            return _NETWORK_ALGORITHMS[type(node)]
    return None


def find_network_radius(optimizer: optax.GradientTransformation) -> float:
    """Finds the radius to which a network's rule rescales w1, by a step with no gradient."""
    updates = _step_without_gradient(optimizer, _NETWORK_WEIGHTS)
    return abs((_NETWORK_WEIGHTS["w1"] + updates["w1"]).item())


def _takes_tracers(
    factory: Callable[..., optax.GradientTransformation], args: tuple[float, ...], weights: PyTree
) -> bool:
    """Whether all its step sizes can share one compilation."""

    def step(args: tuple[float, ...], weights: PyTree) -> PyTree:
        return _step_without_gradient(factory(*args), weights)

    try:
        jax.eval_shape(step, args, weights)
    except _UNSUITED:
        return False
    return True


def _step_without_gradient(optimizer: optax.GradientTransformation, weights: PyTree) -> PyTree:
    extended = base.with_extras(optimizer)
    state = extended.init(weights)
    base.check_state(state)
    gradient = optax.tree.zeros_like(weights)
    extras = base.make_extras(jnp.zeros(()), gradient, optax.tree.sum)
    updates, _ = base.call_update(extended, gradient, state, weights, extras)
    return updates
