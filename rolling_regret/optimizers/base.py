"""What the update rules share: how they describe themselves to the scan, and common steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains, errors, pytrees, shapes
from rolling_regret.optimizers import protocol
from rolling_regret.pytrees import PyTree

Skip: TypeAlias = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
Coast: TypeAlias = Callable[[jax.Array], jax.Array]
Factory: TypeAlias = Callable[..., optax.GradientTransformation]


@pytrees.traced("args")
@dataclasses.dataclass(frozen=True)
class Recipe:
    """A call that makes an optimizer. Under jit its numbers are traced and its factory is not.

    So optimizers that differ only in numbers share one compilation, and can be stacked for vmap.
    """

    factory: Factory
    args: tuple[Any, ...] = ()

    def build(self) -> optax.GradientTransformationExtraArgs:
        return protocol.with_extras(self.factory(*self.args))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """An argument of a recipe that sets shapes or picks code, and so is never traced."""

    value: Any


class Rule(optax.GradientTransformationExtraArgs):
    """A transformation that also tells the scan how to run it faster.

    Attributes:
        recipe: The call that made it.
        domain: The set among its arguments, if there is one.
        skip: `skip(params, state, idle)` takes `idle` steps with a zero gradient in closed form,
            feature by feature, along the last axis. It may assume over a thousand features.
        separable: It also acts on each weight alone, and its state's scalars are step counters.
        coast: `coast(idle)` is how far those steps move the weights, in units of the first.
    """

    recipe: Recipe | None = None
    domain: domains.Domain | None = None
    skip: Skip | None = None
    separable: bool = True
    coast: Coast | None = None


def rule(
    init: optax.TransformInitFn,
    update: Callable[..., tuple[PyTree, PyTree]],
    recipe: Recipe,
    *,
    skip: Skip | None = None,
    separable: bool = True,
    coast: Coast | None = None,
) -> Rule:
    """Makes a `Rule`. A schedule among its arguments rules out all shortcuts."""
    result = Rule(init, update)
    scheduled = any(callable(arg) for arg in recipe.args)
    result.recipe = Recipe(recipe.factory, tuple(_as_pytree(arg) for arg in recipe.args))
    result.domain = next((x for x in recipe.args if isinstance(x, domains.Domain)), None)
    result.skip, result.separable = None if scheduled else skip, separable
    result.coast = coast if result.skip else None
    return result


def from_recipe(factory: Factory, *args: Any) -> Rule:
    """`factory(*args)`, for any optax factory that accepts traced numbers."""
    recipe = Recipe(factory, args)
    built = recipe.build()
    return built if isinstance(built, Rule) else rule(built.init, built.update, recipe)


def recipe_of(optimizer: optax.GradientTransformation) -> Recipe:
    """The optimizer's recipe. One that has none is compiled as a constant."""
    if isinstance(optimizer, Rule) and optimizer.recipe is not None:
        return optimizer.recipe
    return Recipe(_Constant(optimizer))


@dataclasses.dataclass(frozen=True)
class _Constant:
    optimizer: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


def _as_pytree(arg: Any) -> Any:
    is_function = callable(arg) and not isinstance(arg, jax.tree_util.Partial)
    return jax.tree_util.Partial(arg) if is_function else arg


def step_size(learning_rate: optax.ScalarOrSchedule, count: jax.Array) -> Any:
    """The step size of update number `count`, from 0."""
    return learning_rate(count) if callable(learning_rate) else learning_rate


def new_counter() -> jax.Array:
    return jnp.zeros([], jnp.int32)


def zero_moments(params: PyTree) -> PyTree:
    """Zeros in float32 or wider, since squared gradients leave float16's range at once."""
    return jax.tree.map(
        lambda x: jnp.zeros_like(x, jnp.promote_types(jnp.result_type(x), jnp.float32)), params
    )


def check_optimizer(optimizer: object) -> None:
    """Requires `init` and `update`."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise errors.InputError(
            f"optimizer must be an optax transformation, like ogd(0.1), not {optimizer!r}."
        )


def check_decay(name: str, decay: Any) -> None:
    """Requires `0 <= decay < 1`, also of a known value that `inject_hyperparams` has rounded."""
    errors.check_number(name, decay, below=1)
    if (
        isinstance(decay, jax.Array)
        and not pytrees.is_traced(decay)
        and np.max(np.asarray(decay)) >= 1
    ):
        raise errors.InputError(
            f"{name} must be below 1, but is {decay} in {decay.dtype}. If it was rounded by "
            "inject_hyperparams, pass that hyperparam_dtype=jnp.float32."
        )


def check_gradient(gradient: PyTree, like: PyTree | None) -> None:
    """Requires the shapes of `like`, the weights or a moment, where those are known."""
    if jax.tree.structure(gradient) == jax.tree.structure(like):  # type: ignore[operator]
        shapes.check_alike("The gradient", gradient, like)


def require_params(params: PyTree | None, why: str) -> PyTree:
    if params is None:
        raise errors.InputError(f"{why} needs the weights: call update(grads, state, params).")
    return params


def descend(
    direction: PyTree,
    eta: Any,
    params: PyTree | None,
    domain: domains.Domain | None,
    metric: PyTree | None = None,
) -> PyTree:
    """The update that moves by `-eta * direction`, and projects in the norm weighted by metric."""
    steps = jax.tree.map(lambda x: -jnp.asarray(eta, x.dtype) * x, direction)
    if domain is None:
        return steps
    params = require_params(params, "A domain")
    return optax.tree.sub(domain.project(optax.tree.add(params, steps), metric), params)
