"""The optimizers of a config file's `learners()`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.launch import config_file, keys
from rolling_regret.optimizers import base, dnn, wrappers

_ALGORITHMS = {dnn.DnnGDState: "dnn_gd", dnn.DnnAdamState: "dnn_adam"}
_LAYERS = {"w1": np.ones(1, np.float32), "w2": np.ones((1, 1), np.float32)}


@dataclasses.dataclass(frozen=True)
class _Configured:
    """Equal for equal settings, so that its step sizes share a compilation."""

    function: Callable[[Any, Any], optax.GradientTransformation]
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, step: Any) -> optax.GradientTransformation:
        return self.function(step, keys.as_config(dict(self.settings)))


def optimizer_of(
    name: str,
    function: Callable[..., Any],
    step: float | None,
    settings: keys.Settings,
    domain: domains.Domain | None,
) -> optax.GradientTransformation:
    """It is followed by the projection on the domain, unless it is one of the networks' rules."""
    args, factory = () if step is None else (step,), function
    if config_file.takes_config(function):
        factory = _Configured(function, tuple(settings.items()))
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
