"""What a run carries from one chunk to the next, with the samples of an unfinished batch."""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from rolling_regret._core import chunks, errors, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base as optimizers
from rolling_regret.optimizers import convg_adam, ogd

Pending: TypeAlias = tuple[Any, ...] | None  # The leaves of a chunk with weights, if any wait.
# The rules that are stored beside the steps that they put off, by name. Any other's steps are
# taken by the optimizer that goes on.
_SKIPPING: dict[str, optimizers.Factory] = {
    "recipe/ogd": ogd.ogd,
    "recipe/convg_adam": convg_adam.convg_adam,
}


def after_pending(pending: Pending, chunk: chunks.Chunk, xp: Any = np) -> chunks.Chunk:
    """The pending samples and then the chunk's, dense and with weights. `xp` joins them."""
    features, labels, weights = jax.tree.map(chunks.dense, chunks.parts(chunk))
    weights = xp.ones(pytrees.length(chunk)) if weights is None else weights
    leaves, structure = jax.tree.flatten((features, labels, weights))
    if pending is None:
        return features, labels, weights
    if [x.shape[1:] for x in pending] != [x.shape[1:] for x in leaves]:
        raise errors.InputError("These samples are unlike those that wait for their batch to fill.")
    return jax.tree.unflatten(structure, map(xp.concatenate, zip(pending, leaves, strict=True)))


def pending_of(rows: chunks.Chunk, places: np.ndarray) -> Pending:
    """A copy of those rows."""
    return tuple(jax.tree.leaves(pytrees.take(rows, places))) if len(places) else None


def pending_count(pending: Pending) -> int:
    return len(pending[0]) if pending else 0


class RunState(NamedTuple):
    """Everything needed to continue a run exactly. Pass it back as `state=`, or to `scan_stream`.

    Attributes:
        params: The weights. From `init_state` and `scan_stream` they are current. From `run` or a
            `Learner`, some may be behind by `idle` steps, so use the result's or learner's own.
        opt_state: The optimizer's state.
        key: The data of the run's random key.
        position: The number of samples learnt from, which sets their random draws. `run` counts in
            a Python integer. `init_state` gives a uint32, so its draws repeat after 2^32 samples.
        idle: The zero-gradient steps that each feature has yet to take, if any were put off.
        recipe: The optimizer that is to take them, if it is not simply the one that continues.
        pending: The samples that are scored, and wait for their batch to fill, if there are any.
    """

    params: PyTree
    opt_state: PyTree
    key: Any
    position: Any
    idle: Any = None
    recipe: optimizers.Recipe | None = None
    pending: Pending = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The state as named NumPy arrays, for a checkpoint."""
        arrays = serialise.to_arrays(self._replace(recipe=None)._asdict())
        for name, factory in _SKIPPING.items():
            if self.recipe is not None and self.recipe.factory is factory:
                arrays[name] = np.array(jax.tree.leaves(self.recipe), np.float64)
        return arrays

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], like: "RunState") -> "RunState":
        """The inverse of `to_arrays`. `like` is any state of the same optimizer and model."""
        like = like._replace(idle=None, recipe=None, pending=None)
        waiting = [f"pending/{x}" for x in range(sum(x.startswith("pending/") for x in arrays))]
        shapes = {name: values.shape for name, values in like.to_arrays().items()}
        if shapes != {
            x: arrays[x].shape for x in arrays if x not in ("idle", *_SKIPPING, *waiting)
        }:
            raise errors.InputError("The saved state is not that of this optimizer and model.")
        rules: Any = [_SKIPPING[x](*arrays[x].tolist()) for x in arrays if x in _SKIPPING]
        state = RunState(**serialise.from_arrays(arrays, like._asdict()))
        pending = tuple(arrays[x] for x in waiting) or None
        return state._replace(recipe=rules[0].recipe if rules else None, pending=pending)


def flush(state: RunState, recipe: optimizers.Recipe) -> RunState:
    """The state with no steps put off. `recipe` takes them, unless the state names its own."""
    if state.idle is None:
        return state
    params, opt_state = _skip(state.recipe or recipe, state.params, state.opt_state, state.idle)
    return state._replace(params=params, opt_state=opt_state, idle=None, recipe=None)


@jax.jit
def _skip(recipe: optimizers.Recipe, params: PyTree, opt_state: PyTree, idle: jax.Array) -> PyTree:
    rule: Any = recipe.build()
    if getattr(rule, "skip", None) is None:
        raise errors.InputError(
            "This state has steps that were put off, and does not say by which optimizer. Open it "
            "once with the optimizer that made it, and save it again."
        )
    return rule.skip(params, opt_state, idle[None])
