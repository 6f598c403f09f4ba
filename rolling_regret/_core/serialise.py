"""Converts any state to named NumPy arrays, and back. Nothing is pickled.

A leaf's name is its path in the pytree, such as "opt_state/m". Our own records declare the names
of their fields with `stored`, so that a refactor is no change of format. Sparse rows and random
keys are leaves too, and None is left out. A state that is stored in another layout has the methods
`to_arrays()` and `from_arrays(arrays, like)`.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret._core.pytrees import PyTree

Arrays: TypeAlias = dict[str, np.ndarray]
State = TypeVar("State")
Record = TypeVar("Record", bound=type)

STORED_NAMES: dict[type, dict[str, str]] = {}  # For each record, the stored name of each field.


def stored(*unchanged: str, **renamed: str) -> Callable[[Record], Record]:
    """Declares the names under which a NamedTuple's fields are stored.

    A field that is renamed or added without a word here fails at import, and not in a user's
    workdir.

    Args:
        *unchanged: The fields that are stored under their own names.
        **renamed: The stored name of each other field.
    """
    names = {name: name for name in unchanged} | renamed

    def declare(record: Record) -> Record:
        fields = record._fields  # type: ignore[attr-defined]
        if set(fields) != set(names):
            raise TypeError(f"{record.__name__} has the fields {fields}, but stores {names}.")
        STORED_NAMES[record] = names
        return record

    return declare


def to_arrays(tree: PyTree, name: str = "") -> Arrays:
    """Flattens a pytree into its leaves by their names, which begin with `name`."""
    if hasattr(tree, "to_arrays"):
        return {_join(name, part): values for part, values in tree.to_arrays().items()}
    if sparse.issparse(tree):
        return chunks.to_arrays(name, tree)
    if pytrees.is_key(tree):
        return {name: np.asarray(jax.random.key_data(tree))}
    if pytrees.is_leaf(tree):
        return {name: np.asarray(tree)}
    children, _ = _name_children(tree, name)
    arrays: Arrays = {}
    for child_name, child in children:
        arrays.update(to_arrays(child, child_name))
    return arrays


def from_arrays(arrays: Arrays, like: State, name: str = "") -> State:
    """Restores a pytree from what `to_arrays` gave.

    Args:
        arrays: The stored leaves.
        like: Gives the structure, and the types of plain numbers and keys. Shapes may differ from
            its own. Where it has None, the result has whatever was stored under that name, or None.
        name: What the names of this pytree's leaves begin with.

    Raises:
        InputError: If a leaf of `like` was not stored.
    """
    if hasattr(like, "from_arrays"):
        return like.from_arrays(under(name, arrays), like)
    if like is None or pytrees.is_leaf(like):
        return _restore_leaf(arrays, like, name)
    children, structure = _name_children(like, name)
    return structure.unflatten(
        [from_arrays(arrays, child, child_name) for child_name, child in children]
    )


def under(folder: str, arrays: Arrays) -> Arrays:
    """Selects the arrays whose names begin with a folder's, and takes that off their names."""
    prefix = _join(folder, "")
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _restore_leaf(arrays: Arrays, like: PyTree, name: str) -> PyTree:
    is_stored = name in arrays or f"{name}.indptr" in arrays
    if not is_stored:
        if like is None:
            return None
        raise errors.InputError(f"The saved state is of another kind: it has no {name!r}.")
    values = chunks.from_arrays(name, arrays)
    if pytrees.is_key(like):
        return jax.random.wrap_key_data(jax.device_put(values), impl=jax.random.key_impl(like))
    if type(like) in (bool, int, float):
        return values.item()
    return values


def _name_children(node: PyTree, name: str) -> tuple[list[tuple[str, PyTree]], PyTree]:
    """Returns a node's direct children with their stored names, and the node's own structure."""
    paths, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    stored_names = STORED_NAMES.get(type(node), {})
    children = []
    for path, child in paths:
        field = jax.tree_util.keystr(path, simple=True)
        field = stored_names.get(field, field)
        child_name = _join(name, field) if field else name
        children.append((child_name, child))
    return children, structure


def _join(folder: str, name: str) -> str:
    if folder:
        return f"{folder}/{name}"
    return name
