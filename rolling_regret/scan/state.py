"""The state that a run carries from one chunk to the next, and how it is stored.

Two kinds of work may be outstanding in a state. Pending steps are steps with a zero gradient that
lazy updates have put off, and `flush` takes them. Pending samples have been scored, and wait for
their batch to fill.
"""

import types
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from rolling_regret._core import chunks, errors, migrate_run, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.optimizers import base as optimizers
from rolling_regret.optimizers import convg_adam, ogd

# The pending samples, as the leaves of a dense chunk with weights. None if there are none.
Pending: TypeAlias = tuple[np.ndarray | jax.Array, ...] | None

# The rules that are stored beside their pending steps, by stored name. The pending steps of any
# other rule are taken by the optimizer that continues the run.
_STORED_RULES: dict[str, optimizers.Factory] = {
    "recipe/ogd": ogd.ogd,
    "recipe/convg_adam": convg_adam.convg_adam,
}


@serialise.stored("params", "opt_state", "key", "position", "idle", "recipe", "pending", "recent")
class RunState(NamedTuple):
    """Everything needed to continue a run exactly. Pass it back as `state=`, or to `scan_stream`.

    Attributes:
        params: The weights. From `init_state` and `scan_stream` they are current. From `run` or a
            `Learner`, some may be behind by `idle` steps, so use the result's or learner's own.
        opt_state: The optimizer's state.
        key: The data of the run's random key.
        position: The number of samples learnt from, which sets their random draws. `run` counts in
            a Python integer. `init_state` gives a uint32, so its draws repeat after 2^32 samples.
        idle: Each feature's number of pending steps: steps with a zero gradient that lazy updates
            have put off. None if there are none.
        recipe: The optimizer that is to take them, if it is not simply the one that continues.
        pending: The samples that are scored, and wait for their batch to fill, if there are any.
        recent: The last batch that was learnt, if the model needs it to score a sample.

    >>> optimizer, model = rr.ogd(0.5), rr.Linear("squared", num_features=1)
    >>> data = np.ones((2, 1)), np.full(2, 4.0)
    >>> arrays = rr.run(optimizer, model, data).state.to_arrays()
    >>> state = rr.RunState.from_arrays(arrays, like=rr.init_state(optimizer, model))
    >>> rr.run(optimizer, model, data, state=state).losses.tolist()
    [0.5, 0.125]
    """

    params: PyTree
    opt_state: PyTree
    key: Any
    position: Any
    idle: Any = None
    recipe: optimizers.Recipe | None = None
    pending: Pending = None
    recent: Pending = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the state as named NumPy arrays, for a checkpoint."""
        arrays = serialise.to_arrays(self._replace(recipe=None)._asdict())
        for name, factory in _STORED_RULES.items():
            if self.recipe is not None and self.recipe.factory is factory:
                arrays[name] = np.array(jax.tree.leaves(self.recipe), np.float64)
        return arrays

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], like: "RunState") -> "RunState":
        """Restores a state from the result of `to_arrays`.

        Args:
            arrays: The named arrays.
            like: Any state of the same optimizer and model.
        """
        like = like._replace(idle=None, recipe=None, pending=None, recent=None)
        expected = like.to_arrays()
        arrays = migrate_run.upgrade(arrays, expected)
        optional = ("idle", "recipe/", "pending/", "recent/")
        shapes = {name: arrays[name].shape for name in arrays if not name.startswith(optional)}
        expected_shapes = {name: values.shape for name, values in expected.items()}
        if shapes != expected_shapes:
            raise errors.InputError("The saved state is not that of this optimizer and model.")

        state = RunState(**serialise.from_arrays(arrays, like._asdict()))
        return state._replace(
            recipe=_restore_recipe(arrays),
            pending=_restore_samples(serialise.under("pending", arrays)),
            recent=_restore_samples(serialise.under("recent", arrays)),
        )


def _restore_samples(leaves: dict[str, np.ndarray]) -> Pending:
    return tuple(leaves[str(index)] for index in range(len(leaves))) or None


def _restore_recipe(arrays: dict[str, np.ndarray]) -> optimizers.Recipe | None:
    """Returns the recipe that is stored beside the pending steps, if there is one."""
    for name, factory in _STORED_RULES.items():
        if name in arrays:
            return optimizers.get_recipe(factory(*arrays[name].tolist()))
    return None


def flush(state: RunState, recipe: optimizers.Recipe) -> RunState:
    """Takes the state's pending steps, by the state's own recipe if it has one, or by `recipe`."""
    if state.idle is None:
        return state
    params, opt_state = _take_pending_steps(
        state.recipe or recipe, state.params, state.opt_state, state.idle
    )
    return state._replace(params=params, opt_state=opt_state, idle=None, recipe=None)


@jax.jit
def _take_pending_steps(
    recipe: optimizers.Recipe, params: PyTree, opt_state: PyTree, pending_steps: jax.Array
) -> tuple[PyTree, PyTree]:
    rule = recipe.build()
    if not isinstance(rule, optimizers.Rule) or rule.skip is None:
        raise errors.InputError(
            "This state has steps that were put off, and does not say by which optimizer. Open it "
            "once with the optimizer that made it, and save it again."
        )
    return rule.skip(params, opt_state, pending_steps[None])


def count_pending(pending: Pending) -> int:
    """Counts the samples that wait for their batch to fill."""
    if not pending:
        return 0
    return pytrees.length(pending)


def prepend_pending(
    pending: Pending, chunk: chunks.Chunk, xp: types.ModuleType = np
) -> chunks.Chunk:
    """Returns the pending samples followed by the chunk's, as dense rows with weights.

    Args:
        pending: The samples that wait for their batch to fill.
        chunk: The next samples.
        xp: `numpy` on the host, or `jax.numpy` under a trace.
    """
    features, labels, weights = jax.tree.map(chunks.dense, chunks.parts(chunk))
    if weights is None:
        weights = xp.ones(pytrees.length(chunk))
    if pending is None:
        return features, labels, weights

    leaves, structure = jax.tree.flatten((features, labels, weights))
    if [leaf.shape[1:] for leaf in pending] != [leaf.shape[1:] for leaf in leaves]:
        raise errors.InputError("These samples are unlike those that wait for their batch to fill.")
    joined = [xp.concatenate(pair) for pair in zip(pending, leaves, strict=True)]
    return jax.tree.unflatten(structure, joined)


def take_pending(chunk: chunks.Chunk, indices: np.ndarray) -> Pending:
    """Copies some samples of a dense chunk with weights, to wait for their batch to fill."""
    if len(indices) == 0:
        return None
    return tuple(jax.tree.leaves(pytrees.take(chunk, indices)))


def prepend_recent(
    recent: Pending, rows: chunks.Chunk, size: int, xp: types.ModuleType = np
) -> chunks.Chunk:
    """Puts the last batch before dense rows with weights. At first their first row stands in."""
    if recent is None:
        recent = take_pending(rows, np.zeros(1, int))
    filled = pytrees.take(recent, np.arange(size) % count_pending(recent))
    return prepend_pending(filled, rows, xp)


def take_recent(rows: chunks.Chunk, learnt: np.ndarray, size: int) -> Pending:
    """Copies the last whole batch out of `prepend_recent`'s rows, given those that are learnt."""
    in_order = np.append(np.arange(size), learnt)
    end = len(in_order) // size * size
    return take_pending(rows, in_order[end - size : end])
