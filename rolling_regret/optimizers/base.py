"""How the scan calls an optimizer, and what an optimizer tells the scan about itself.

A `Recipe` records the call that made an optimizer, so that its numbers can be traced. A `Rule` is
an optax transformation that carries its recipe, and any shortcuts for sparse rows.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import optax

from rolling_regret import domains
from rolling_regret._core import errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree

Scalar: TypeAlias = float | jax.Array  # A number, which may be traced.
ValueFn: TypeAlias = Callable[[PyTree], jax.Array]  # One sample's loss, given the weights.
Skip: TypeAlias = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]
LazyDistance: TypeAlias = Callable[[jax.Array], jax.Array]
Factory: TypeAlias = Callable[..., optax.GradientTransformation]

_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
_NUM_STANDARD_ARGUMENTS = 3  # Every `update` begins with the gradient, the state and the weights.


class LinearSample(NamedTuple):
    """One sample of a linear model, for optimizers that use more than its gradient.

    Attributes:
        features: The sample's row.
        l2: The strength of the model's penalty.
        loss_and_slope: Maps scores to the loss and its gradient in them, without the penalty.
        curvature: Maps scores to the loss's Hessian in them.
        loss_and_gradient: Maps weights to the loss and its gradient in them, with the penalty.
        nonnegative: Whether the loss is known never to be negative.
        bounded_slope: Whether its slope stays bounded however large the scores are.
    """

    features: jax.Array
    l2: Scalar
    loss_and_slope: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    curvature: Callable[[jax.Array], jax.Array]
    loss_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    nonnegative: bool
    bounded_slope: bool


def make_extras(
    loss: jax.Array,
    gradient: PyTree,
    objective: ValueFn,
    linear: LinearSample | None = None,
    **more: object,
) -> dict[str, object]:
    """Builds the extra arguments of `update`, under all the names that optax has for them.

    Args:
        loss: One sample's loss at the current weights.
        gradient: The gradient of that loss.
        objective: The sample's loss as a function of the weights.
        linear: The sample itself, if the model is linear.
        **more: Further arguments. Those that are None are left out.
    """
    optional = {"linear": linear, **more}
    extras = {name: value for name, value in optional.items() if value is not None}
    return extras | {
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
    extras: dict[str, object],
) -> tuple[PyTree, PyTree]:
    """Calls `optimizer.update` with those of the extra arguments that it takes."""
    extras = _select_extras(optimizer, state, extras)
    try:
        updates, new_state = optimizer.update(gradient, state, params, **extras)
    except TypeError as error:
        if not contains(state, optax.MultiStepsState):
            raise
        raise errors.InputError(
            f"The optimizer failed: {error}. The scan passes {errors.listing(extras)}, but "
            "optax.chain hides them from a MultiSteps."
        ) from error
    if _have_same_structure(updates, params):
        name = "The optimizer gets one sample's gradient, not a batch as dpsgd expects. Its updates"
        shapes.check_alike(name, updates, params)
    return updates, new_state


def _select_extras(
    optimizer: optax.GradientTransformationExtraArgs, state: PyTree, extras: dict[str, object]
) -> dict[str, object]:
    """Returns those of the extra arguments that the optimizer can take."""
    if contains(state, optax.contrib.SAMState):  # It takes no others, and a chain hides that.
        return {"grad_fn": extras["grad_fn"]}
    if contains(state, _LINE_SEARCHES):  # They hand any others on to `value_fn`.
        return {name: extras[name] for name in ("value", "grad", "value_fn")}
    parameters = inspect.signature(optimizer.update).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return extras
    accepted = list(parameters)[_NUM_STANDARD_ARGUMENTS:]
    return {name: value for name, value in extras.items() if name in accepted}


def contains(tree: PyTree, kind: type | tuple[type, ...]) -> bool:
    """Tells whether any node of the tree is of this type."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _have_same_structure(first: PyTree, second: PyTree) -> bool:
    return jax.tree.structure(first) == jax.tree.structure(second)  # type: ignore[operator]


def with_extras(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    """Makes the optimizer's `update` accept extra arguments."""
    if isinstance(optimizer, optax.MultiSteps):  # It passes them on, but does not say so.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


@pytrees.register_traced("args")
@dataclasses.dataclass(frozen=True)
class Recipe:
    """A call that makes an optimizer. Under jit its numbers are traced and its factory is not.

    So optimizers that differ only in numbers share one compilation, and can be stacked for vmap.
    """

    factory: Factory
    args: tuple[PyTree, ...] = ()

    def build(self) -> optax.GradientTransformationExtraArgs:
        """Makes the optimizer."""
        return with_extras(self.factory(*self.args))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """An argument of a recipe that sets shapes or picks code, and so is never traced."""

    value: int


class Rule(optax.GradientTransformationExtraArgs):
    """A transformation that also tells the scan how to run it faster.

    Attributes:
        recipe: The call that made it.
        domain: The set among its arguments, if there is one.
        skip: `skip(params, state, pending)` takes `pending` steps with a zero gradient in closed
            form, feature by feature, along the last axis. It may assume over a thousand features.
        separable: It also acts on each weight alone, and its state's scalars are step counters.
        lazy_distance: Maps `pending` to how far those steps go, in units of the first.
    """

    recipe: Recipe | None = None
    domain: domains.Domain | None = None
    skip: Skip | None = None
    separable: bool = True
    lazy_distance: LazyDistance | None = None


def make_rule(
    init: optax.TransformInitFn,
    update: Callable[..., tuple[PyTree, PyTree]],
    recipe: Recipe,
    *,
    skip: Skip | None = None,
    separable: bool = True,
    lazy_distance: LazyDistance | None = None,
) -> Rule:
    """Makes a `Rule`. A schedule among the recipe's arguments rules out all shortcuts."""
    rule = Rule(init, update)
    rule.recipe = Recipe(recipe.factory, tuple(_as_pytree(arg) for arg in recipe.args))
    rule.domain = next((arg for arg in recipe.args if isinstance(arg, domains.Domain)), None)
    rule.separable = separable
    has_schedule = any(callable(arg) for arg in recipe.args)
    if skip is not None and not has_schedule:
        rule.skip = skip
        rule.lazy_distance = lazy_distance
    return rule


def _as_pytree(arg: object) -> PyTree:
    """Wraps a schedule so that it can pass through jit, and leaves anything else as it is."""
    if callable(arg) and not isinstance(arg, jax.tree_util.Partial):
        return jax.tree_util.Partial(arg)
    return arg


def from_recipe(factory: Factory, *args: PyTree) -> Rule:
    """Calls `factory(*args)` and records the call. The factory must accept traced numbers."""
    recipe = Recipe(factory, args)
    optimizer = recipe.build()
    if isinstance(optimizer, Rule):
        return optimizer
    return make_rule(optimizer.init, optimizer.update, recipe)


def get_recipe(optimizer: optax.GradientTransformation) -> Recipe:
    """Returns the optimizer's recipe. One that has none is compiled as a constant."""
    if isinstance(optimizer, Rule) and optimizer.recipe is not None:
        return optimizer.recipe
    return Recipe(_ConstantFactory(optimizer))


@dataclasses.dataclass(frozen=True)
class _ConstantFactory:
    """Always returns one optimizer. Unlike a lambda, it equals another that holds the same."""

    optimizer: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


def init(optimizer: optax.GradientTransformation, params: PyTree) -> PyTree:
    """Calls `optimizer.init`. A rule's is one program, which all its step sizes share."""
    if isinstance(optimizer, Rule) and optimizer.recipe is not None:
        return _init_by_recipe(optimizer.recipe, params)
    return optimizer.init(params)


@jax.jit
def _init_by_recipe(recipe: Recipe, params: PyTree) -> PyTree:
    return recipe.build().init(params)


def new_counter() -> jax.Array:
    """Returns a count of zero updates."""
    return jnp.zeros([], jnp.int32)


def increment(count: jax.Array) -> jax.Array:
    """Adds one to a count, which stops at its type's maximum."""
    return jnp.asarray(optax.safe_increment(count))


def value_at(schedule: optax.ScalarOrSchedule, count: jax.Array) -> Scalar:
    """Returns a schedule's value at update number `count`, from 0. A number is a constant."""
    if callable(schedule):
        return cast(Scalar, schedule(count))
    return cast(Scalar, schedule)


def descend(
    direction: PyTree,
    step_size: Scalar,
    params: PyTree | None = None,
    domain: domains.Domain | None = None,
    metric: PyTree | None = None,
) -> PyTree:
    """Returns the update that moves by `-step_size * direction`, and then onto the domain.

    The projection is in the norm weighted by `metric`. Only a domain needs `params`.
    """
    steps = jax.tree.map(lambda leaf: -jnp.asarray(step_size, leaf.dtype) * leaf, direction)
    if domain is None:
        return steps
    params = require_params(params, "A domain")
    new_params = domain.project(optax.tree.add(params, steps), metric)
    return optax.tree.sub(new_params, params)


def check_optimizer(optimizer: object) -> None:
    """Requires `init` and `update`."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise errors.InputError(
            f"optimizer must be an optax transformation, like ogd(0.1), not {optimizer!r}."
        )


def check_state(state: PyTree) -> None:
    """Refuses an optimizer whose state shows that it does not update plain weights."""
    if contains(state, optax.LookaheadState):
        raise errors.InputError(
            "optax.lookahead needs fast and slow weights, and the scan keeps one set. Use the "
            "optimizer inside it, or optax.contrib.schedule_free for an average of its iterates."
        )


def check_gradient(gradient: PyTree, like: PyTree | None) -> None:
    """Requires the shapes of `like`, the weights or a moment, where those are known."""
    if _have_same_structure(gradient, like):
        shapes.check_alike("The gradient", gradient, like)


def require_params(params: PyTree | None, needed_by: str) -> PyTree:
    """Returns the weights, or raises an error that says what needs them."""
    if params is None:
        raise errors.InputError(
            f"{needed_by} needs the weights: call update(grads, state, params)."
        )
    return params
