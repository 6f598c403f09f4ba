"""Finds a two-layer network's weights in a pytree, under the paper's names."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from rolling_regret import errors
from rolling_regret.pytrees import PyTree

Layers: TypeAlias = dict[str, jax.Array]

_LETTERS = {"kernel": "w", "weight": "w", "bias": "b"}  # Flax's names, and Equinox's.


class _Place(NamedTuple):
    name: str
    transposed: bool = False


def of(tree: PyTree) -> Layers:
    """`w2` is `(hidden, features)`, and `w1` `(hidden,)` or `(outputs, hidden)`."""
    return _arranged(tree, _places(tree))


def like(tree: PyTree, found: Layers) -> PyTree:
    """The inverse of `of`, in the structure of this tree."""
    leaves = [found[x.name].T if x.transposed else found[x.name] for x in _places(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _arranged(tree: PyTree, places: list[_Place]) -> Layers:
    pairs = zip(places, jax.tree.leaves(tree), strict=True)
    return {place.name: leaf.T if place.transposed else leaf for place, leaf in pairs}


def _places(tree: PyTree) -> list[_Place]:
    """Of each leaf. If either layer could come first, the one that is first in the tree does."""
    paths = [
        [jax.tree_util.keystr((key,), simple=True) for key in path]
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    readings = [[_Place("/".join(path)) for path in paths]]
    kinds = [next((x for x in reversed(path) if x in _LETTERS), "") for path in paths]
    if all(kinds):
        owners = [tuple(path[: path.index(x)]) for path, x in zip(paths, kinds, strict=True)]
        readings = [
            [
                _Place(_LETTERS[kind] + ("2" if owner == hidden else "1"), kind == "kernel")
                for owner, kind in zip(owners, kinds, strict=True)
            ]
            for hidden in dict.fromkeys(owners)
        ]
    for places in readings:
        if len(found := _arranged(tree, places)) == len(places) and _is_network(found):
            return places
    raise errors.InputError(
        'The weights must be {"w1": (n,), "w2": (n, d)}, for n hidden units and d features; with k '
        'outputs, "w1" is (k, n), and the biases are "b1": (k,) and "b2": (n,). Two dense layers '
        f"of Flax or Equinox will do too, but not {jax.tree.map(jnp.shape, tree)}."
    )


def _is_network(found: Layers) -> bool:
    w1, w2 = (jnp.shape(found.get(name, 0)) for name in ("w1", "w2"))
    due = {"w1": w1, "w2": w2, "b1": w1[:-1], "b2": w2[:1]}
    chained = len(w1) in (1, 2) and len(w2) == 2 and w1[-1] == w2[0]
    return chained and all(jnp.shape(leaf) == due.get(name) for name, leaf in found.items())
