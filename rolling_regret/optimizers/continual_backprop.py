"""Continual backpropagation, which keeps a network able to learn."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import averages, base

FindLayers: TypeAlias = Callable[[PyTree], Sequence[tuple[PyTree, PyTree]]]


@serialise.stored("utility", "age", replacements_due="owed")
class HiddenUnits(NamedTuple):
    """What is known of one hidden layer's units.

    Attributes:
        utility: Each unit's moving average of its contribution.
        age: The steps since each unit was made.
        replacements_due: How many replacements have accrued and not been made, with a fraction.
    """

    utility: jax.Array
    age: jax.Array
    replacements_due: jax.Array


@serialise.stored("count", "layers")
class ContinualBackpropState(NamedTuple):
    """State of `continual_backprop`.

    Attributes:
        count: Updates so far, which seed the fresh weights.
        layers: The units of each hidden layer.
    """

    count: jax.Array  # type: ignore[assignment]
    layers: tuple[HiddenUnits, ...]


class _DenseLayer(NamedTuple):
    """The indices of a layer's kernel and bias among the leaves of the weights."""

    kernel: int
    bias: int | None


class _Architecture(NamedTuple):
    """A network's dense layers, and whether it keeps their kernels as `(outputs, inputs)`."""

    layers: list[_DenseLayer]
    is_transposed: bool

    def orient(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        """Turns the network's kernels to `(inputs, outputs)`, or back."""
        result = list(leaves)
        if self.is_transposed:
            for layer in self.layers:
                result[layer.kernel] = leaves[layer.kernel].T
        return result


def continual_backprop(
    replacement_rate: float = 1e-4,
    maturity: float = 100,
    decay: float = 0.99,
    *,
    layers: FindLayers | None = None,
    key: jax.Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces the least useful hidden units with new ones (Dohare et al., 2024).

    Each unit's utility is a moving average::

        utility = decay utility + (1 - decay) |activation| sum |outgoing weights|

    A new unit gets fresh incoming weights, and outgoing ones of 0, so it changes no output. Moments
    that earlier stages keep for a unit are not reset.

    Args:
        replacement_rate: The fraction of the mature units that are replaced at each step.
        maturity: The steps for which a new unit is safe.
        decay: Decay of the utility's average.
        layers: `layers(params)` lists each dense layer's `(kernel, bias)`, from the first to the
            last. Kernels are `(inputs, outputs)`, or the reverse if their biases show that. By
            default they are Flax's dicts with a "kernel", by their names, or Equinox's `Linear`.
        key: The random key of the fresh weights.

    Returns:
        An optax transformation, to put last in a chain. Its `update` needs `aux`, each hidden
        layer's activations, which a `Stateful` loss returns.

    Examples:
        The second of two hidden units is dead, so it is replaced, with an outgoing weight of 0.

        >>> params = [{"kernel": jnp.ones((3, 2))}, {"kernel": jnp.ones((2, 1))}]
        >>> optimizer = rr.continual_backprop(replacement_rate=0.5, maturity=0)
        >>> steps = optax.tree.zeros_like(params)
        >>> activations = [jnp.array([1.0, 0.0])]
        >>> steps, _ = optimizer.update(steps, optimizer.init(params), params, aux=activations)
        >>> optax.apply_updates(params, steps)[1]["kernel"].tolist()
        [[1.0], [0.0]]
    """
    errors.check_number("replacement_rate", replacement_rate)
    errors.check_number("maturity", maturity)
    averages.check_decay("decay", decay)
    find_layers = layers or _find_library_layers

    def init(params: PyTree) -> ContinualBackpropState:
        architecture = _read_architecture(params, find_layers)
        weights = architecture.orient(jax.tree.leaves(params))
        hidden_units = []
        for layer in architecture.layers[:-1]:
            width = weights[layer.kernel].shape[1]
            hidden_units.append(HiddenUnits(jnp.zeros(width), jnp.zeros(width), jnp.zeros(())))
        return ContinualBackpropState(count=base.new_counter(), layers=tuple(hidden_units))

    def update(
        updates: PyTree,
        state: ContinualBackpropState,
        params: PyTree | None = None,
        *,
        aux: PyTree = None,
        **extra_args: object,
    ) -> tuple[PyTree, ContinualBackpropState]:
        del extra_args
        params = base.require_params(params, "continual_backprop")
        architecture = _read_architecture(params, find_layers)
        activations = _read_activations(aux, state)
        weights = architecture.orient(jax.tree.leaves(params))
        steps = architecture.orient(jax.tree.leaves(updates))
        root_key = jax.random.key(0) if key is None else key
        step_key = jax.random.fold_in(root_key, state.count)

        hidden_units = []
        for index, units in enumerate(state.layers):
            layer = architecture.layers[index]
            outgoing = architecture.layers[index + 1].kernel
            activity = jnp.abs(activations[index]).reshape(-1, len(units.age)).mean(axis=0)
            contribution = activity * jnp.abs(weights[outgoing]).sum(axis=1)
            units, replace = _choose_units(units, contribution, replacement_rate, maturity, decay)
            hidden_units.append(units)

            kernel = weights[layer.kernel]
            fresh = _draw_kernel(jax.random.fold_in(step_key, index), like=kernel)
            steps[layer.kernel] = jnp.where(replace[None], fresh - kernel, steps[layer.kernel])
            steps[outgoing] = jnp.where(replace[:, None], -weights[outgoing], steps[outgoing])
            if layer.bias is not None:
                steps[layer.bias] = jnp.where(replace, -weights[layer.bias], steps[layer.bias])

        updates = jax.tree.unflatten(jax.tree.structure(updates), architecture.orient(steps))
        return updates, ContinualBackpropState(state.count + 1, tuple(hidden_units))

    return optax.GradientTransformationExtraArgs(init, update)


def _choose_units(
    units: HiddenUnits,
    contribution: jax.Array,
    replacement_rate: float,
    maturity: float,
    decay: float,
) -> tuple[HiddenUnits, jax.Array]:
    """Ages the units by a step. Returns them, and which of them are to be replaced."""
    utility = decay * units.utility + (1 - decay) * contribution
    age = units.age + 1
    is_mature = age > maturity
    due = units.replacements_due + replacement_rate * is_mature.sum()
    # A young unit's average has had less time to rise.
    unbiased_utility = jnp.where(is_mature, utility / (1 - decay**age), jnp.inf)
    ranks = jnp.argsort(jnp.argsort(unbiased_utility))
    replace = (ranks < jnp.floor(due)) & is_mature
    new_units = HiddenUnits(
        utility=jnp.where(replace, 0, utility).astype(units.age.dtype),
        age=jnp.where(replace, 0, age).astype(units.age.dtype),
        replacements_due=(due - replace.sum()).astype(units.replacements_due.dtype),
    )
    return new_units, replace


def _draw_kernel(key: jax.Array, like: jax.Array) -> jax.Array:
    """Draws uniform weights whose variance is one over the number of inputs."""
    bound = math.sqrt(3 / len(like))
    return jax.random.uniform(key, like.shape, like.dtype, -bound, bound)


def _read_activations(aux: PyTree, state: ContinualBackpropState) -> list[jax.Array]:
    activations = jax.tree.leaves(aux)
    widths = [activation.shape[-1:] for activation in activations]
    if widths != [units.age.shape for units in state.layers]:
        raise errors.InputError(
            "continual_backprop needs update(..., aux=each hidden layer's activations). Return "
            "them from a Stateful loss."
        )
    return activations


def _read_architecture(params: PyTree, find_layers: FindLayers) -> _Architecture:
    """Locates the dense layers, and requires each one's outputs to be the next one's inputs."""
    leaves, structure = jax.tree.flatten(params)
    # On a tree that has each leaf's index in place of the leaf, `find_layers` gives indices.
    indices = jax.tree.unflatten(structure, range(len(leaves)))
    layers = [_DenseLayer(kernel, bias) for kernel, bias in find_layers(indices)]
    is_transposed = any(
        layer.bias is not None and leaves[layer.bias].shape != leaves[layer.kernel].shape[1:]
        for layer in layers
    )
    shapes = [jnp.shape(leaves[layer.kernel]) for layer in layers]
    if is_transposed:
        shapes = [shape[::-1] for shape in shapes]
    are_connected = all(
        len(first) == 2 and first[1:] == second[:1] for first, second in itertools.pairwise(shapes)
    )
    if len(shapes) < 2 or not are_connected:
        raise errors.InputError(
            f"continual_backprop needs two or more dense layers in order, but found kernels of "
            f"{shapes}. Say where they are with layers=."
        )
    return _Architecture(layers, is_transposed)


def _find_library_layers(params: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Lists the kernel and the bias of each dense layer of Flax or Equinox."""
    layers = []
    for node in jax.tree.leaves(params, is_leaf=lambda node: _split_layer(node) is not None):
        parts = _split_layer(node)
        if parts is not None:
            kernel, bias = parts
            layers.append((_unbox(kernel), _unbox(bias)))
    return layers


def _split_layer(node: PyTree) -> tuple[PyTree, PyTree] | None:
    """Returns a dense layer's kernel and bias, or None for any other node."""
    if hasattr(node, "in_features"):  # Equinox.
        return node.weight, node.bias
    if hasattr(node, "keys") and "kernel" in node:  # Flax.
        return node["kernel"], node.get("bias")
    return None


def _unbox(parameter: PyTree) -> PyTree:
    """Takes a parameter out of any box that Flax keeps it in. None stays None."""
    return next(iter(jax.tree.leaves(parameter)), None)
