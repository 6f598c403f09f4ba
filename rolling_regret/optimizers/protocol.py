"""Calls any optax optimizer with what it needs, or says why it cannot learn from a stream."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from rolling_regret import errors, shapes
from rolling_regret.pytrees import PyTree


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
) -> dict[str, Any]:
    """One sample's loss, its gradient and its function, under all the names that optax has."""
    return ({"linear": linear} if linear else {}) | {
        "value": loss,
        "grad": gradient,
        "value_fn": objective,
        "obj_fn": objective,
        "grad_fn": lambda params, _: jax.grad(objective)(params),
    }


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    gradient: PyTree,
    state: PyTree,
    params: PyTree,
    extras: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    """`optimizer.update`, with those of the extra arguments that it takes.

    A chain hides its stages' signatures, so the only way to learn them is to call it. That costs
    time only while it is traced.
    """
    try:
        updates, after = optimizer.update(gradient, state, params, **extras)
    except TypeError as error:
        named = set(re.findall(r"'(\w+)'", str(error))) & extras.keys()
        if named and "unexpected keyword" in str(error).lower():
            fewer = {name: value for name, value in extras.items() if name not in named}
            return update(optimizer, gradient, state, params, fewer)
        if "required keyword-only argument" not in str(error):
            raise
        raise errors.InputError(
            f"The optimizer needs an argument that does not reach it: {error}. The scan passes "
            f"{errors.listing(extras)}, but optax.chain hides them from a MultiSteps."
        ) from error
    if jax.tree.structure(updates) == jax.tree.structure(params):  # type: ignore[operator]
        name = "The optimizer gets one sample's gradient, not a batch as dpsgd expects. Its updates"
        shapes.check_alike(name, updates, params)
    return updates, after


def check_state(state: PyTree) -> None:
    """Refuses an optimizer whose state shows that it does not update plain weights."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.LookaheadState))
    if any(isinstance(node, optax.LookaheadState) for node in nodes):
        raise errors.InputError(
            "optax.lookahead needs fast and slow weights, and the scan keeps one set. Use the "
            "optimizer inside it, or optax.contrib.schedule_free for an average of its iterates."
        )


def with_extras(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer, accepting extra arguments."""
    if isinstance(optimizer, optax.MultiSteps):  # It passes them on, but does not say so.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
