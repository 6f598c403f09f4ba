"""What a run carries from one chunk to the next."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret import errors
from rolling_regret.domains import PyTree
from rolling_regret.optimizers import base as optimizers


class RunState(NamedTuple):
    """Everything needed to continue a run exactly. Pass it back as `state=`.

    Attributes:
        params: The weights. Some may be behind by `idle` steps, so to predict, use the
            `params` of the result or the learner.
        opt_state: The optimizer's state.
        key: The data of the run's random key.
        position: The number of samples learnt from, as a Python integer, which cannot overflow.
        idle: The zero-gradient steps that each feature has yet to take, if any were put off.
        recipe: The optimizer that is to take them, if it is not simply the one that continues.
    """

    params: PyTree
    opt_state: PyTree
    key: np.ndarray
    position: int
    idle: np.ndarray | None = None
    recipe: optimizers.Recipe | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The state as named NumPy arrays, for a checkpoint."""
        named = _named(self._replace(recipe=None))
        return {name: np.asarray(_without_keys(leaf)) for name, leaf in named.items()}

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], like: "RunState") -> "RunState":
        """The inverse of `to_arrays`. `like` is any state of the same optimizer and model."""
        like = like._replace(idle=None, recipe=None)
        expected = _named(like)
        shapes = {name: np.shape(_without_keys(leaf)) for name, leaf in expected.items()}
        if shapes != {name: values.shape for name, values in arrays.items() if name != "idle"}:
            raise errors.InputError("The saved state is not that of this optimizer and model.")
        leaves = [
            jax.random.wrap_key_data(jax.device_put(arrays[name]))
            if _is_key(leaf)
            else arrays[name]
            for name, leaf in expected.items()
        ]
        state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        return state._replace(position=int(state.position), idle=arrays.get("idle"))


def _named(state: RunState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
