"""What the update rules share: how the scan calls them and knows them, and their common steps."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree

Skip: TypeAlias = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
Coast: TypeAlias = Callable[[jax.Array], jax.Array]
Factory: TypeAlias = Callable[..., optax.GradientTransformation]

_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class LinearSample(NamedTuple):
    """One sample of a linear model, for optimizers that use more than its gradient.

    Attributes:
        loss_and_slope: Of the scores, without the penalty.
        curvature: The Hessian in the scores.
        loss_and_gradient: Of the weights, with the penalty.
        nonnegative: Whether the loss is known never to be negative.
        bounded_slope: Whether its slope stays bounded however large the scores are.
    """

    features: jax.Array
    l2: Any
    loss_and_slope: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    curvature: Callable[[jax.Array], jax.Array]
    loss_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    nonnegative: bool
    bounded_slope: bool


def extras_of(
    loss: jax.Array,
    gradient: PyTree,
    objective: Callable[..., Any],
    linear: LinearSample | None = None,
    **more: Any,
) -> dict[str, Any]:
    """One sample's loss, its gradient and its function, under all the names that optax has."""
    given = {name: x for name, x in ({"linear": linear} | more).items() if x is not None}
    return given | {
        "value": loss,
        "grad": gradient,
        "value_fn": objective,
        "obj_fn": objective,
        "grad_fn": lambda params, _: jax.grad(objective)(params),
    }


def call_update(
    optimizer: optax.GradientTransformationExtraArgs,
    gradient: PyTree,
    state: PyTree,
    params: PyTree,
    extras: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    """`optimizer.update`, with those of the extra arguments that it takes."""
    taken = inspect.signature(optimizer.update).parameters
    if _holds(state, optax.contrib.SAMState):  # It takes no others, and a chain hides that.
        extras = {"grad_fn": extras["grad_fn"]}
    elif _holds(state, _LINE_SEARCHES):  # They hand any others on to `value_fn`.
        extras = {name: extras[name] for name in ("value", "grad", "value_fn")}
    elif all(x.kind != x.VAR_KEYWORD for x in taken.values()):
        extras = {name: value for name, value in extras.items() if name in list(taken)[3:]}
    try:
        updates, after = optimizer.update(gradient, state, params, **extras)
    except TypeError as error:
        if not _holds(state, optax.MultiStepsState):
            raise
        raise errors.InputError(
            f"The optimizer failed: {error}. The scan passes {errors.listing(extras)}, but "
            "optax.chain hides them from a MultiSteps."
        ) from error
    if jax.tree.structure(updates) == jax.tree.structure(params):  # type: ignore[operator]
        name = "The optimizer gets one sample's gradient, not a batch as dpsgd expects. Its updates"
        shapes.check_alike(name, updates, params)
    return updates, after


def _holds(state: PyTree, kind: type | tuple[type, ...]) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def check_state(state: PyTree) -> None:
    """Refuses an optimizer whose state shows that it does not update plain weights."""
    if _holds(state, optax.LookaheadState):
        raise errors.InputError(
            "optax.lookahead needs fast and slow weights, and the scan keeps one set. Use the "
            "optimizer inside it, or optax.contrib.schedule_free for an average of its iterates."
        )


def with_extras(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer, accepting extra arguments."""
    if isinstance(optimizer, optax.MultiSteps):  # It passes them on, but does not say so.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


@pytrees.traced("args")
@dataclasses.dataclass(frozen=True)
class Recipe:
    """A call that makes an optimizer. Under jit its numbers are traced and its factory is not.

    So optimizers that differ only in numbers share one compilation, and can be stacked for vmap.
    """

    factory: Factory
    args: tuple[Any, ...] = ()

    def build(self) -> optax.GradientTransformationExtraArgs:
        return with_extras(self.factory(*self.args))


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


def check_step_size(step_size: optax.ScalarOrSchedule) -> None:
    if not callable(step_size):
        errors.check_number("step_size", step_size)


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


def first_moment(m: jax.Array, gradient: jax.Array, decay: Any) -> jax.Array:
    """`decay * m + (1 - decay) * g`."""
    return _average(m, _squarable(gradient, m), decay)


def second_moment(v: jax.Array, gradient: jax.Array, decay: Any) -> jax.Array:
    """`decay * v + (1 - decay) * g^2`."""
    return _average(v, jnp.square(_squarable(gradient, v)), decay)


def normalised(m: jax.Array, vhat: jax.Array) -> jax.Array:
    """`m / sqrt(vhat)`, or 0 where `vhat` is 0, as it is when a tiny gradient's square underflows.

    With the `where` inside the root, derivatives with respect to hyperparameters stay finite.
    """
    return m * jax.lax.rsqrt(jnp.where(vhat == 0, jnp.inf, vhat))


def _average(moment: jax.Array, value: jax.Array, decay: Any) -> jax.Array:
    return jnp.asarray(decay, moment.dtype) * moment + jnp.asarray(1 - decay, moment.dtype) * value


def _squarable(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """The gradient, capped so that its square is finite. An infinite maximum would never heal."""
    cap = math.sqrt(float(jnp.finfo(like.dtype).max)) / 2
    return jnp.clip(jnp.asarray(gradient, like.dtype), -cap, cap)
