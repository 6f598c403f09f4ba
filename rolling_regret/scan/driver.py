"""Drives the compiled scans over chunks of any size, as functions from progress to progress."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from scipy import sparse

from rolling_regret._core import chunks, errors, fusion, hardware, placement, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import engines, state, step
from rolling_regret.scan.engines import dense
from rolling_regret.scan.engines.dense import Engine
from rolling_regret.scan.state import RunState, flush

NOT_TRACEABLE = (
    "run and Learner work from the host, so they cannot be traced. Under jit, vmap or grad, use "
    "init_state and scan_stream."
)
_BLOCKS_AHEAD = 2  # The host prepares blocks ahead of the device, but not far.


@hardware.once
def _compiled_scan(
    engine: dense.Engine, device: hardware.Hardware, stacked: bool
) -> Callable[..., Any]:
    """`engine.scan(recipe, model, carry, block)` under jit, updating its carry in place.

    If `stacked`, the first three arguments have a leading axis of runs.
    """
    options = hardware.fusing_options() if device.fuses() else None
    loop = dense.Loop(
        fusion.scan if options and not stacked else jax.lax.scan, can_branch(device, stacked)
    )
    function: Callable[..., Any] = functools.partial(engine.scan, loop=loop)
    if stacked:
        function = jax.vmap(function, in_axes=(0, 0, 0, None))
    return jax.jit(function, donate_argnums=2, compiler_options=options)


def can_branch(device: hardware.Hardware, stacked: bool) -> bool:
    """Whether a step can cheaply skip work. Under vmap or on an accelerator it cannot."""
    return device.sequential and not stacked


class Setup(NamedTuple):
    """What stays the same along a run. If `stacked`, the leaves have a leading axis of runs."""

    recipe: optimizers.Recipe
    model: models.Model
    for_dense_rows: Engine
    for_sparse_rows: Engine
    device: hardware.Hardware
    stacked: bool = False
    batch_size: int = 1
    place: placement.Place | None = None

    def lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one run, for all the runs."""
        return jax.vmap(function) if self.stacked else function


class ScanState(NamedTuple):
    """A run's state in an engine's layout, or as a `RunState` before any engine has had it."""

    engine: Engine | None
    carry: PyTree
    position: int
    pending: state.Pending = None


def setup_of(
    optimizer: optax.GradientTransformation,
    model: models.Model,
    params: PyTree,
    *,
    stacked: bool = False,
    batch_size: int = 1,
) -> Setup:
    """Picks the device and the engines for one run, or for each of a stack of runs like it."""
    place = placement.choose("A run", optax.tree.size(params) * batch_size, params)
    with placement.on(place):
        device = hardware.current()
    branches = can_branch(device, stacked)
    for_dense, for_sparse = (
        engines.choose(
            optimizer,
            model,
            params,
            sparse_rows=sparse_rows,
            branches=branches,
            batch_size=batch_size,
        )
        for sparse_rows in (False, True)
    )
    recipe = optimizers.recipe_of(optimizer)
    return Setup(recipe, model, for_dense, for_sparse, device, stacked, batch_size, place)


def start(setup: Setup, state: RunState) -> ScanState:
    """A copy of one run's state, after any steps that another optimizer had put off."""
    if state.recipe is not None and not _same(state.recipe, setup.recipe):
        state = flush(state, state.recipe)
    carry = pytrees.copy(state._replace(position=None, recipe=None, pending=None))
    return ScanState(None, carry, int(state.position), jax.device_get(state.pending))


def advance(
    setup: Setup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    """The progress after a checked chunk, and the chunk's outputs on the host.

    The memory of the old progress is reused, so it cannot be used again.
    """
    with placement.on(setup.place):
        return _in_batches(setup, progress, chunk, learn)


def _in_batches(
    setup: Setup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    if setup.batch_size == 1 and progress.pending is None:
        return _advanced(setup, progress, chunk, learn)
    held = state.pending_count(progress.pending)
    rows = state.after_pending(progress.pending, chunk)
    learn = np.append(np.ones(held, bool), learn)
    progress, outputs = _advanced(setup, progress, rows, learn)
    waiting = np.flatnonzero(learn)[learn.sum() // setup.batch_size * setup.batch_size :]
    progress = progress._replace(
        position=progress.position - len(waiting), pending=state.pending_of(rows, waiting)
    )
    return progress, _samples(setup, outputs, slice(held, None))


def _advanced(
    setup: Setup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    engine = setup.for_sparse_rows if sparse.issparse(chunk[0]) else setup.for_dense_rows
    if not len(learn):  # Scoring a blank sample shows what kinds of output there are.
        blank = jax.tree.map(lambda leaf: chunks.padded(chunks.dense(leaf), 1), chunk)
        spare = progress._replace(carry=pytrees.copy(progress.carry))
        _, scored = _advanced(setup, spare, blank, np.zeros(1, bool))
        return progress, _samples(setup, scored, slice(0))
    parts: list[step.Outputs] = []
    while len(learn):
        if progress.engine != engine:
            carry = setup.lifted(engine.pack)(setup.recipe, _unpacked(setup, progress))
            progress = ScanState(engine, carry, progress.position)
        left = engine.period - progress.position % engine.period if engine.period else np.inf
        count = int(np.searchsorted(np.cumsum(learn), left)) + 1
        now = chunk if count >= len(learn) else pytrees.take(chunk, slice(count))
        blocks = engine.blocks(now, learn[:count], progress.position)
        carry, outputs = _scanned(setup, engine, progress.carry, blocks)
        learnt = int(learn[:count].sum())
        progress = ScanState(engine, carry, progress.position + learnt)
        if learnt == left:
            state = setup.lifted(flush)(_unpacked(setup, progress), setup.recipe)
            progress = ScanState(None, state, progress.position)
        parts += outputs
        learn = learn[count:]
        chunk = pytrees.take(chunk, slice(count, None)) if len(learn) else chunk
    return progress, concatenated(parts, axis=int(setup.stacked))


def state_of(setup: Setup, progress: ScanState) -> RunState:
    """A copy of the state, with its steps still put off."""
    with placement.on(setup.place):
        state = _unpacked(setup, progress) if progress.engine else pytrees.copy(progress.carry)
    state = state._replace(
        key=np.array(state.key), position=progress.position, pending=progress.pending
    )
    if state.idle is None or not np.any(state.idle):
        return state._replace(idle=None)
    # A stack rounds its recipes' numbers, so those would no longer match their own runs.
    return state._replace(idle=np.array(state.idle), recipe=None if setup.stacked else setup.recipe)


def params_of(setup: Setup, state: RunState) -> PyTree:
    """The current weights of a state from `state_of`."""
    with placement.on(setup.place):
        return setup.lifted(flush)(state._replace(position=None, pending=None), setup.recipe).params


def concatenated(parts: Sequence[step.Outputs], axis: int = 0) -> step.Outputs:
    """Consecutive outputs as one."""
    if not parts:
        return step.Outputs(np.zeros(0, np.float32), None)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _samples(setup: Setup, outputs: step.Outputs, rows: slice) -> step.Outputs:
    return pytrees.take(outputs, (slice(None), rows) if setup.stacked else rows)


def _unpacked(setup: Setup, progress: ScanState) -> RunState:
    return (
        setup.lifted(progress.engine.unpack)(progress.carry) if progress.engine else progress.carry
    )


def _scanned(
    setup: Setup, engine: Engine, carry: PyTree, blocks: Iterable[tuple[PyTree, Any]]
) -> tuple[PyTree, list[step.Outputs]]:
    def fetched(outputs: step.Outputs, kept: Any) -> step.Outputs:
        rows = (slice(None), kept) if setup.stacked else kept
        return jax.tree.map(lambda values: np.asarray(values)[rows], outputs)

    kernel, done, pending = _compiled_scan(engine, setup.device, setup.stacked), [], []
    for block, kept in blocks:
        try:
            carry, outputs = kernel(setup.recipe, setup.model, carry, block)
        except ValueError as error:  # A tracer may hide in the closure of an optimizer or a loss.
            if "top-level jax.jit" in str(error):
                raise errors.InputError(NOT_TRACEABLE) from error
            raise
        pending.append((outputs, kept))
        if len(pending) > _BLOCKS_AHEAD:
            done.append(fetched(*pending.pop(0)))
    return carry, done + [fetched(*item) for item in pending]


def _same(first: PyTree, second: PyTree) -> bool:
    return jax.tree.flatten(first) == jax.tree.flatten(second)
