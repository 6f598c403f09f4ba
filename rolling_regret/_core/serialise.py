"""Any state as named NumPy arrays, and back. Nothing is pickled.

A leaf's name is its path in the pytree, such as "opt_state/m". Our own records declare the names
of their fields with `stored`, so that a refactor is no change of format. Sparse rows and random
keys are leaves too, and None is left out. A state that is stored in another layout has the methods
`to_arrays()` and `from_arrays(arrays, like)`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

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
    """The leaves of a pytree by their names, which begin with `name`."""
    if hasattr(tree, "to_arrays"):
        return {_within(name, part): values for part, values in tree.to_arrays().items()}
    if sparse.issparse(tree):
        return chunks.to_arrays(name, tree)
    if _is_leaf(tree):
        return {name: np.asarray(jax.random.key_data(tree) if pytrees.is_key(tree) else tree)}
    parts = (to_arrays(child, path) for path, child in _children(tree, name)[0])
    return {path: values for part in parts for path, values in part.items()}


def from_arrays(arrays: Arrays, like: State, name: str = "") -> State:
    """The inverse of `to_arrays`.

    `like` gives the structure, and the types of plain numbers and keys. Shapes may differ from
    its own. Where it has None, the result has whatever was stored under that name, or None.
    """
    return _restored(arrays, like, name)


def _restored(arrays: Arrays, like: Any, name: str) -> Any:
    if hasattr(like, "from_arrays"):
        return like.from_arrays(under(name, arrays), like)
    if like is not None and not _is_leaf(like):
        children, structure = _children(like, name)
        return structure.unflatten([_restored(arrays, child, path) for path, child in children])
    if name not in arrays and f"{name}.indptr" not in arrays:
        if like is not None:
            raise errors.InputError(f"The saved state is of another kind: it has no {name!r}.")
        return None
    values = chunks.from_arrays(name, arrays)
    if pytrees.is_key(like):
        return jax.random.wrap_key_data(jax.device_put(values), impl=jax.random.key_impl(like))
    return values.item() if type(like) in (bool, int, float) else values


def _children(node: PyTree, name: str) -> tuple[list[tuple[str, PyTree]], Any]:
    found, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    stored_names = STORED_NAMES.get(type(node), {})
    children = []
    for path, child in found:
        field = jax.tree_util.keystr(path, simple=True)
        field = stored_names.get(field, field)
        children.append((_within(name, field) if field else name, child))
    return children, structure


def under(folder: str, arrays: Arrays) -> Arrays:
    """Those whose names begin with the folder's, without it."""
    prefix = _within(folder, "")
    return {x.removeprefix(prefix): arrays[x] for x in arrays if x.startswith(prefix)}


def _within(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _is_leaf(node: PyTree) -> bool:
    return jax.tree_util.all_leaves([node])
