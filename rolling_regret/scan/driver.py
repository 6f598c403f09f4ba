"""Drives the compiled scans from the host, over chunks of any size.

`make_setup` picks the device and the engines, and `start` turns a `RunState` into a `ScanState`.
`advance` takes that through one chunk after another, and `get_state` turns it back.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.extend.core
import numpy as np
import optax
from scipy import sparse

from rolling_regret._core import chunks, errors, fusion, hardware, placement, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import engines, step
from rolling_regret.scan import state as state_lib
from rolling_regret.scan.engines import dense
from rolling_regret.scan.engines.dense import Engine
from rolling_regret.scan.state import RunState, flush

NOT_TRACEABLE = (
    "run and Learner work from the host, so they cannot be traced. Under jit, vmap or grad, use "
    "init_state and scan_stream."
)
_MAX_BLOCKS_IN_FLIGHT = 2  # The host prepares blocks ahead of the device, but not far.


class ScanSetup(NamedTuple):
    """What stays the same along a run, or along a stack of runs.

    Attributes:
        recipe: The call that makes the optimizer.
        model: The model.
        for_dense_rows: The engine that takes dense chunks.
        for_sparse_rows: The engine that takes sparse chunks.
        device: How to use the kind of device that the run is on.
        stacked: Whether the leaves of the recipe, the model and the carry have a first axis of
            runs.
        batch_size: Samples per update.
        place: The device. None leaves the choice to JAX.
    """

    recipe: optimizers.Recipe
    model: models.Model
    for_dense_rows: Engine
    for_sparse_rows: Engine
    device: hardware.Hardware
    stacked: bool = False
    batch_size: int = 1
    place: placement.DeviceAddress | None = None

    def over_runs(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Maps a function of one run over the stack, if there is one."""
        if self.stacked:
            return jax.vmap(function)
        return function


class ScanState(NamedTuple):
    """A run's state between chunks, in the layout of the engine that had it last.

    Attributes:
        engine: The engine whose layout the carry has. None if the carry is a `RunState`.
        carry: What the compiled scan overwrites.
        position: The number of samples learnt from.
        pending: The samples that wait for their batch to fill.
        recent: The last batch that was learnt, if the model needs it to score a sample.
    """

    engine: Engine | None
    carry: PyTree
    position: int
    pending: state_lib.Pending = None
    recent: state_lib.Pending = None


def make_setup(
    optimizer: optax.GradientTransformation,
    model: models.Model,
    params: PyTree,
    *,
    stacked: bool = False,
    batch_size: int = 1,
) -> ScanSetup:
    """Picks the device and the engines for one run, or for each of a stack of runs like it."""
    place = placement.choose("A run", optax.tree.size(params) * batch_size, params)
    with placement.on(place):
        device = hardware.current()
    branches = can_branch(device, stacked)
    choose_engine = functools.partial(
        engines.choose, optimizer, model, params, branches=branches, batch_size=batch_size
    )
    return ScanSetup(
        recipe=optimizers.get_recipe(optimizer),
        model=model,
        for_dense_rows=choose_engine(sparse_rows=False),
        for_sparse_rows=choose_engine(sparse_rows=True),
        device=device,
        stacked=stacked,
        batch_size=batch_size,
        place=place,
    )


def can_branch(device: hardware.Hardware, stacked: bool) -> bool:
    """Tells whether a step can cheaply skip work. Under vmap or on an accelerator it cannot."""
    return device.sequential and not stacked


def start(setup: ScanSetup, state: RunState) -> ScanState:
    """Copies one run's state for `advance`. Another optimizer's pending steps are taken first."""
    if state.recipe is not None and not _is_same_recipe(state.recipe, setup.recipe):
        state = flush(state, state.recipe)
    return ScanState(
        engine=None,
        carry=pytrees.copy(state._replace(position=None, recipe=None, pending=None, recent=None)),
        position=int(state.position),
        pending=jax.device_get(state.pending),
        recent=jax.device_get(state.recent),
    )


def advance(
    setup: ScanSetup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    """Scores a chunk's samples, and learns from those that are flagged.

    Args:
        setup: The run's setup.
        progress: The state before the chunk. Its memory is reused, so it cannot be used again.
        chunk: Samples that the model has checked.
        learn: A flag per sample. Those that are False are only scored.

    Returns:
        The state after the chunk, and the chunk's outputs on the host.
    """
    with placement.on(setup.place):
        if setup.batch_size == 1 and progress.pending is None:
            return _scan_chunk(setup, progress, chunk, learn)
        return _scan_chunk_in_batches(setup, progress, chunk, learn)


def get_state(setup: ScanSetup, progress: ScanState) -> RunState:
    """Returns a copy of the run's state. Its pending steps stay pending."""
    with placement.on(setup.place):
        state = _unpack(setup, progress)
        if progress.engine is None:  # Only an engine makes a copy as it unpacks.
            state = pytrees.copy(state)
    state = state._replace(
        key=np.array(state.key),
        position=progress.position,
        pending=progress.pending,
        recent=progress.recent,
    )
    if state.idle is None or not np.any(state.idle):
        return state._replace(idle=None)
    # A stack rounds its recipes' numbers, so those would no longer match their own runs.
    recipe = None if setup.stacked else setup.recipe
    return state._replace(idle=np.array(state.idle), recipe=recipe)


def get_params(setup: ScanSetup, state: RunState) -> PyTree:
    """Returns the weights of a state from `get_state`, after its pending steps."""
    per_run = state._replace(position=None, pending=None, recent=None)
    with placement.on(setup.place):
        return setup.over_runs(flush)(per_run, setup.recipe).params


def copy_progress(progress: ScanState) -> ScanState:
    """Returns a copy that `advance` may overwrite, without harm to the original."""
    return progress._replace(carry=pytrees.copy(progress.carry))


def concatenate_outputs(parts: Sequence[step.Outputs], axis: int = 0) -> step.Outputs:
    """Joins consecutive outputs along the axis of their samples."""
    if not parts:
        return step.Outputs(losses=np.zeros(0, np.float32), predictions=None)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _scan_chunk_in_batches(
    setup: ScanSetup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    """Scans the pending samples and then the chunk's. An unfinished last batch stays pending."""
    num_pending = state_lib.count_pending(progress.pending)
    rows = state_lib.prepend_pending(progress.pending, chunk)
    learn = np.append(np.ones(num_pending, bool), learn)
    num_unreported = num_pending
    recent = progress.recent
    if setup.model.mixes_samples and setup.batch_size > 1 and len(learn):
        rows = state_lib.prepend_recent(recent, rows, setup.batch_size)
        learn = np.append(np.zeros(setup.batch_size, bool), learn)
        num_unreported += setup.batch_size
        recent = state_lib.take_recent(rows, np.flatnonzero(learn), setup.batch_size)
    progress, outputs = _scan_chunk(setup, progress, rows, learn)

    num_learnt = learn.sum() // setup.batch_size * setup.batch_size
    unfinished = np.flatnonzero(learn)[num_learnt:]
    progress = progress._replace(
        position=progress.position - len(unfinished),
        pending=state_lib.take_pending(rows, unfinished),
        recent=recent,
    )
    return progress, _take_outputs(setup, outputs, slice(num_unreported, None))


def _scan_chunk(
    setup: ScanSetup, progress: ScanState, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[ScanState, step.Outputs]:
    """Scans a chunk with the engine for its kind of rows, and flushes where that engine must."""
    if len(learn) == 0:
        return progress, _empty_outputs(setup, progress, chunk)
    features, *_ = chunk
    engine = setup.for_sparse_rows if sparse.issparse(features) else setup.for_dense_rows

    parts: list[step.Outputs] = []
    while len(learn):
        progress = _pack(setup, engine, progress)
        steps_until_flush = math.inf
        if engine.period:
            steps_until_flush = engine.period - progress.position % engine.period
        count = int(np.searchsorted(np.cumsum(learn), steps_until_flush)) + 1
        head = chunk
        if count < len(learn):
            head = pytrees.take(chunk, slice(count))
            chunk = pytrees.take(chunk, slice(count, None))

        blocks = engine.blocks(head, learn[:count], progress.position)
        carry, outputs = _scan_blocks(setup, engine, progress.carry, blocks)
        parts += outputs
        num_learnt = int(learn[:count].sum())
        progress = ScanState(engine, carry, progress.position + num_learnt)
        if num_learnt == steps_until_flush:
            state = setup.over_runs(flush)(_unpack(setup, progress), setup.recipe)
            progress = ScanState(None, state, progress.position)
        learn = learn[count:]
    return progress, concatenate_outputs(parts, axis=1 if setup.stacked else 0)


def _empty_outputs(
    setup: ScanSetup, progress: ScanState, empty_chunk: chunks.Chunk
) -> step.Outputs:
    """Returns the outputs of no samples. Scoring a blank one shows their structure and types."""
    blank = jax.tree.map(lambda leaf: chunks.pad_rows(chunks.dense(leaf), 1), empty_chunk)
    _, outputs = _scan_chunk(setup, copy_progress(progress), blank, np.zeros(1, bool))
    return _take_outputs(setup, outputs, slice(0))


def _pack(setup: ScanSetup, engine: Engine, progress: ScanState) -> ScanState:
    """Brings the carry into this engine's layout."""
    if progress.engine == engine:
        return progress
    carry = setup.over_runs(engine.pack)(setup.recipe, _unpack(setup, progress))
    return ScanState(engine, carry, progress.position)


def _unpack(setup: ScanSetup, progress: ScanState) -> RunState:
    """Brings the carry out of its engine's layout."""
    if progress.engine is None:
        return progress.carry
    return setup.over_runs(progress.engine.unpack)(progress.carry)


def _scan_blocks(
    setup: ScanSetup, engine: Engine, carry: PyTree, blocks: Iterable[tuple[PyTree, dense.Index]]
) -> tuple[PyTree, list[step.Outputs]]:
    """Calls the compiled scan on each block, and fetches the outputs a few blocks behind."""
    scan = _compiled_scan(engine, setup.device, setup.stacked)
    in_flight: collections.deque[tuple[step.Outputs, dense.Index]] = collections.deque()
    fetched = []
    for block, reported in blocks:
        try:
            carry, outputs = scan(setup.recipe, setup.model, carry, block)
        except ValueError as error:
            # A tracer may hide in the closure of an optimizer or a loss, where no check sees it.
            # JAX then refuses the scan's compiler options, which only an outermost jit may have.
            if _is_under_transformation() and not isinstance(error, errors.InputError):
                raise errors.InputError(NOT_TRACEABLE) from error
            raise
        in_flight.append((outputs, reported))
        if len(in_flight) > _MAX_BLOCKS_IN_FLIGHT:
            fetched.append(_fetch(setup, *in_flight.popleft()))
    for outputs, reported in in_flight:
        fetched.append(_fetch(setup, outputs, reported))
    return carry, fetched


@hardware.cache_without_lock
def _compiled_scan(
    engine: Engine, device: hardware.Hardware, stacked: bool
) -> Callable[..., tuple[PyTree, step.Outputs]]:
    """Returns `engine.scan(recipe, model, carry, block)` under jit. It overwrites its carry.

    If `stacked`, the first three arguments have a leading axis of runs.
    """
    options = hardware.fusing_options() if device.fuses() else None
    loop = dense.Loop(
        scan=fusion.scan if options and not stacked else jax.lax.scan,
        branches=can_branch(device, stacked),
    )
    scan: Callable[..., PyTree] = functools.partial(engine.scan, loop=loop)
    if stacked:
        scan = jax.vmap(scan, in_axes=(0, 0, 0, None))
    return jax.jit(scan, donate_argnums=2, compiler_options=options)


def _fetch(setup: ScanSetup, outputs: step.Outputs, reported: dense.Index) -> step.Outputs:
    """Waits for a block's outputs, and returns those of its samples on the host."""
    index = _index_samples(setup, reported)
    try:
        return jax.tree.map(lambda values: np.asarray(values)[index], outputs)
    except jax.errors.TracerArrayConversionError as error:
        raise errors.InputError(NOT_TRACEABLE) from error


def _take_outputs(setup: ScanSetup, outputs: step.Outputs, samples: slice) -> step.Outputs:
    return pytrees.take(outputs, _index_samples(setup, samples))


def _index_samples(setup: ScanSetup, samples: dense.Index) -> tuple[dense.Index, ...]:
    """Returns the index of those samples in an output, whose first axis may be that of the runs."""
    if setup.stacked:
        return slice(None), samples
    return (samples,)


def _is_under_transformation() -> bool:
    """Tells whether the caller is being traced by jit, vmap or grad."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jax.extend.core.get_opaque_trace_state()


def _is_same_recipe(first: optimizers.Recipe, second: optimizers.Recipe) -> bool:
    return jax.tree.flatten(first) == jax.tree.flatten(second)
