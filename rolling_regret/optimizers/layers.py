"""Finds the two layers of a network among its weights, for `dnn_gd` and `dnn_adam`.

The weights may be a dict of ours, or two dense layers of Flax or Equinox. Either way they are read
as `Layers`: `w2` is `(hidden, features)`, `w1` is `(hidden,)` or `(outputs, hidden)`, and `b2` and
`b1` are their biases, if they have any.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree

Layers: TypeAlias = dict[str, jax.Array]

_LETTERS = {"kernel": "w", "weight": "w", "bias": "b"}  # Flax's names, and Equinox's.


class _Role(NamedTuple):
    """A leaf's name in `Layers`, and whether the tree holds its transpose."""

    name: str
    is_transposed: bool = False

    def orient(self, leaf: jax.Array) -> jax.Array:
        """Turns the tree's orientation into ours, or ours into the tree's."""
        return leaf.T if self.is_transposed else leaf


class _LibraryLeaf(NamedTuple):
    """The path to a library's layer, and what the library calls this leaf of it."""

    layer: tuple[str, ...]
    kind: str


def from_tree(tree: PyTree) -> Layers:
    """Reads the layers out of a tree of weights or gradients."""
    return _arrange(tree, _find_roles(tree))


def to_tree(layers: Layers, like: PyTree) -> PyTree:
    """Undoes `from_tree`, into the structure of `like`."""
    leaves = [role.orient(layers[role.name]) for role in _find_roles(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def count_outputs(layers: Layers) -> int:
    """Returns the number of the network's outputs."""
    if jnp.ndim(layers["w1"]) == 2:
        return jnp.shape(layers["w1"])[0]
    return 1


def _arrange(tree: PyTree, roles: Sequence[_Role]) -> Layers:
    pairs = zip(roles, jax.tree.leaves(tree), strict=True)
    return {role.name: role.orient(leaf) for role, leaf in pairs}


def _find_roles(tree: PyTree) -> list[_Role]:
    """Returns each leaf's role. If either layer could be the hidden one, the tree's first is."""
    for roles in _list_readings(tree):
        layers = _arrange(tree, roles)
        names_are_distinct = len(layers) == len(roles)
        if names_are_distinct and _is_network(layers):
            return roles
    raise errors.InputError(
        'The weights must be {"w1": (n,), "w2": (n, d)}, for n hidden units and d features; with k '
        'outputs, "w1" is (k, n), and the biases are "b1": (k,) and "b2": (n,). Two dense layers '
        f"of Flax or Equinox will do too, but not {jax.tree.map(jnp.shape, tree)}."
    )


def _list_readings(tree: PyTree) -> list[list[_Role]]:
    """Lists the ways to give the leaves their roles, judging by their paths alone."""
    paths = [
        [jax.tree_util.keystr((key,), simple=True) for key in path]
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    leaves = []
    for path in paths:
        leaf = _parse_library_path(path)
        if leaf is None:
            # These are no library's layers, so the paths must be our own names.
            return [[_Role("/".join(path)) for path in paths]]
        leaves.append(leaf)
    candidates = dict.fromkeys(leaf.layer for leaf in leaves)
    return [[_role_of(leaf, hidden_layer) for leaf in leaves] for hidden_layer in candidates]


def _parse_library_path(path: Sequence[str]) -> _LibraryLeaf | None:
    for key in reversed(path):
        if key in _LETTERS:
            return _LibraryLeaf(layer=tuple(path[: path.index(key)]), kind=key)
    return None


def _role_of(leaf: _LibraryLeaf, hidden_layer: tuple[str, ...]) -> _Role:
    number = "2" if leaf.layer == hidden_layer else "1"
    return _Role(_LETTERS[leaf.kind] + number, is_transposed=leaf.kind == "kernel")


def _is_network(layers: Layers) -> bool:
    """Tells whether the names are ours, and the shapes fit together."""
    output_shape = jnp.shape(layers.get("w1", 0))
    hidden_shape = jnp.shape(layers.get("w2", 0))
    if len(output_shape) not in (1, 2) or len(hidden_shape) != 2:
        return False
    if output_shape[-1] != hidden_shape[0]:
        return False
    expected = {
        "w1": output_shape,
        "w2": hidden_shape,
        "b1": output_shape[:-1],
        "b2": hidden_shape[:1],
    }
    return all(jnp.shape(leaf) == expected.get(name) for name, leaf in layers.items())
