"""Continual backpropagation, which keeps a network able to learn."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base

Layers = Callable[[PyTree], Sequence[tuple[Any, Any]]]


class Units(NamedTuple):
    """One hidden layer's: each unit's utility and age, and the replacements that are owed."""

    utility: jax.Array
    age: jax.Array
    owed: jax.Array


class ContinualBackpropState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    layers: tuple[Units, ...]


def continual_backprop(
    replacement_rate: float = 1e-4,
    maturity: float = 100,
    decay: float = 0.99,
    *,
    layers: Layers | None = None,
    key: jax.Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces the least useful hidden units with new ones (Dohare et al., 2024). Chain it last.

        utility = decay utility + (1 - decay) |activation| sum |outgoing weights|

    A new unit gets fresh incoming weights, and outgoing ones of 0, so it changes no output. The
    update needs `aux`, each hidden layer's activations, which a `Stateful` loss returns. Moments
    that earlier stages keep for a unit are not reset.

    Args:
        replacement_rate: The share of the mature units that are replaced at each step.
        maturity: The steps for which a new unit is safe.
        decay: That of the utility's average.
        layers: `layers(params)` lists each dense layer's `(kernel, bias)`, from the first to the
            last. Kernels are `(inputs, outputs)`, or the reverse if their biases show that. By
            default they are Flax's dicts with a "kernel", by their names, or Equinox's `Linear`s.
        key: For the fresh weights.
    """
    errors.check_number("replacement_rate", replacement_rate)
    errors.check_number("maturity", maturity)
    base.check_decay("decay", decay)

    def located(params: PyTree) -> tuple[list[jax.Array], list[tuple[int, int | None]], Any]:
        """The leaves, each layer's among them, and what turns kernels into their usual shape."""
        leaves, structure = jax.tree.flatten(params)
        places = list((layers or _named_layers)(jax.tree.unflatten(structure, range(len(leaves)))))
        is_turned = any(b is not None and leaves[b].shape != leaves[k].shape[1:] for k, b in places)

        def turned(leaves: list[jax.Array]) -> list[jax.Array]:
            return [x.T if is_turned and i in dict(places) else x for i, x in enumerate(leaves)]

        shapes = [jnp.shape(turned(leaves)[kernel]) for kernel, _ in places]
        if len(shapes) < 2 or any(
            len(a) != 2 or a[1:] != b[:1] for a, b in itertools.pairwise(shapes)
        ):
            raise errors.InputError(
                f"continual_backprop needs two or more dense layers in order, but found kernels of "
                f"{shapes}. Say where they are with layers=."
            )
        return turned(leaves), places, turned

    def init(params: PyTree) -> ContinualBackpropState:
        leaves, places, _ = located(params)
        widths = (leaves[kernel].shape[1] for kernel, _ in places[:-1])
        units = tuple(Units(jnp.zeros(x), jnp.zeros(x), jnp.zeros(())) for x in widths)
        return ContinualBackpropState(base.new_counter(), units)

    def update(
        updates: PyTree,
        state: ContinualBackpropState,
        params: PyTree = None,
        *,
        aux: PyTree = None,
        **_: Any,
    ) -> tuple[PyTree, ContinualBackpropState]:
        before, places, turned = located(base.require_params(params, "continual_backprop"))
        (steps, structure), activations = jax.tree.flatten(updates), jax.tree.leaves(aux)
        if [x.shape[-1:] for x in activations] != [x.age.shape for x in state.layers]:
            raise errors.InputError(
                "continual_backprop needs update(..., aux=each hidden layer's activations). Return "
                "them from a Stateful loss."
            )
        steps = turned(steps)
        draws = jax.random.fold_in(jax.random.key(0) if key is None else key, state.count)
        after = []
        for layer, (units, active) in enumerate(zip(state.layers, activations, strict=True)):
            (kernel, bias), (outgoing, _next_bias) = places[layer : layer + 2]
            size = jnp.abs(active).reshape(-1, len(units.age)).mean(axis=0)
            use = size * jnp.abs(before[outgoing]).sum(axis=1)
            units, chosen = _aged(units, use, replacement_rate, maturity, decay)
            bound = math.sqrt(3 / len(before[kernel]))
            fresh = jax.random.uniform(
                jax.random.fold_in(draws, layer),
                before[kernel].shape,
                before[kernel].dtype,
                -bound,
                bound,
            )
            steps[kernel] = jnp.where(chosen[None], fresh - before[kernel], steps[kernel])
            steps[outgoing] = jnp.where(chosen[:, None], -before[outgoing], steps[outgoing])
            if bias is not None:
                steps[bias] = jnp.where(chosen, -before[bias], steps[bias])
            after.append(units)
        return jax.tree.unflatten(structure, turned(steps)), ContinualBackpropState(
            state.count + 1, tuple(after)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _aged(
    units: Units, use: jax.Array, rate: Any, maturity: Any, decay: Any
) -> tuple[Units, jax.Array]:
    """The units after a step, and which of them are replaced."""
    utility, age = decay * units.utility + (1 - decay) * use, units.age + 1
    is_mature = age > maturity
    owed = units.owed + rate * is_mature.sum()
    # A young unit's average has had less time to rise.
    worth = jnp.where(is_mature, utility / (1 - decay**age), jnp.inf)
    chosen = (jnp.argsort(jnp.argsort(worth)) < jnp.floor(owed)) & is_mature
    utility, age = (jnp.where(chosen, 0, x).astype(units.age.dtype) for x in (utility, age))
    return Units(utility, age, (owed - chosen.sum()).astype(units.owed.dtype)), chosen


def _named_layers(params: PyTree) -> list[tuple[Any, Any]]:
    def parts(node: Any) -> tuple[Any, Any] | None:
        if hasattr(node, "in_features"):
            return node.weight, node.bias
        return (
            (node["kernel"], node.get("bias"))
            if hasattr(node, "keys") and "kernel" in node
            else None
        )

    found = filter(None, map(parts, jax.tree.leaves(params, is_leaf=lambda x: bool(parts(x)))))
    return [
        (*jax.tree.leaves(kernel), next(iter(jax.tree.leaves(bias)), None))
        for kernel, bias in found
    ]
