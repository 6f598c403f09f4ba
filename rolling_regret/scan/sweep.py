"""Many runs over one stream: a thread per core on a CPU, or vmap across devices."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import chunks, hardware, machine, placement, pytrees
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import driver, step
from rolling_regret.scan.state import RunState


class Member(NamedTuple):
    """One run of a sweep."""

    optimizer: optax.GradientTransformation
    model: models.Model
    state: RunState
    batch_size: int = 1


class _Job(NamedTuple):
    """What one compiled scan drives: a single run, or a stack of runs.

    Attributes:
        indices: The runs' indices among the sweep's members.
        model: The first run's model, which checks the chunks. That of the setup may be stacked.
        setup: What stays the same along the runs.
        progress: Their state.
    """

    indices: list[int]
    model: models.Model
    setup: driver.ScanSetup
    progress: driver.ScanState


class Sweep:
    """Runs that see the same chunks. Those that differ only in numbers share a compilation.

    On one CPU each run is scanned alone, so its weights stay in a core's cache and its result does
    not depend on the others. Elsewhere, runs are stacked and sharded over the devices. The states
    are overwritten in place, so after a failed `update` go back to a checkpoint.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        members = [Member(*member) for member in members]
        groups = _group_by_structure(members)
        sizes = [optax.tree.size(member.state.params) * member.batch_size for member in members]
        max_size = max((sum(sizes[index] for index in group) for group in groups), default=0)
        with placement.on(placement.choose(f"A sweep of {len(members)} runs", max_size)):
            if hardware.current().stacks_runs:
                self._jobs = [_start_stack(group, members) for group in groups]
                num_threads = 1
            else:
                # The groups take turns, so that the threads compile them side by side.
                self._jobs = [_start_single(index, members) for index in _round_robin(groups)]
                num_threads = machine.usable_cores()
        self._threads = concurrent.futures.ThreadPoolExecutor(num_threads)

    def update(self, chunk: chunks.Chunk, learn: np.ndarray | None = None) -> step.Outputs:
        """Lets every run score each sample of a chunk, and then learn from it.

        Args:
            chunk: The next samples.
            learn: A flag per sample. Those that are False are scored only.

        Returns:
            The losses, `(runs, n)`. The predictions and `aux` are lists, with an entry per run.
        """
        if learn is None:
            learn = np.ones(pytrees.length(chunk), bool)
        advance = functools.partial(_advance_job, chunk, learn, jax.enable_x64.value)
        workers = placement.workers()
        # A stack is spread over this machine's devices already.
        if workers is None or any(job.setup.stacked for job in self._jobs):
            results = list(self._threads.map(advance, self._jobs))
        else:
            results = list(workers.map(advance, self._jobs))
        self._jobs = [job for job, _ in results]
        runs = self._split_by_run([outputs for _, outputs in results])
        return step.Outputs(
            losses=np.stack([run.losses for run in runs]),
            predictions=[run.predictions for run in runs],
            aux=[run.aux for run in runs],
        )

    def states(self) -> list[RunState]:
        """Returns a copy of each run's state."""
        # The runs of a stack share their pending samples, which so have no axis of runs to split.
        per_job = [driver.get_state(job.setup, job.progress) for job in self._jobs]
        states = self._split_by_run(
            [state._replace(pending=None, recent=None) for state in per_job]
        )
        for job in self._jobs:
            shared = {"pending": job.progress.pending, "recent": job.progress.recent}
            for index in job.indices:
                states[index] = states[index]._replace(**shared)
        return states

    def params(self) -> list[PyTree]:
        """Returns a copy of each run's current weights."""
        per_job = []
        for job in self._jobs:
            state = driver.get_state(job.setup, job.progress)
            per_job.append(driver.get_params(job.setup, state))
        return self._split_by_run(per_job)

    def _split_by_run(self, per_job: Sequence[PyTree]) -> list[PyTree]:
        """Turns one result for each job into one for each run, in the members' order."""
        by_index: dict[int, PyTree] = {}
        for job, result in zip(self._jobs, per_job, strict=True):
            per_run = _unstack(result, len(job.indices)) if job.setup.stacked else [result]
            by_index.update(zip(job.indices, per_run, strict=True))
        return [by_index[index] for index in range(len(by_index))]


def _group_by_structure(members: Sequence[Member]) -> list[list[int]]:
    """Groups the indices of the members that differ only in numbers."""
    groups: dict[object, list[int]] = collections.defaultdict(list)
    for index, member in enumerate(members):
        recipe = optimizers.get_recipe(member.optimizer)
        structure = jax.tree.structure((recipe, member.model, member.state))
        shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(member.state))
        groups[structure, shapes, member.batch_size].append(index)
    return list(groups.values())


def _round_robin(groups: Sequence[list[int]]) -> list[int]:
    """Lists the first of each group, then the second of each, and so on."""
    turns = itertools.zip_longest(*groups)
    return [index for turn in turns for index in turn if index is not None]


def _start_single(index: int, members: Sequence[Member]) -> _Job:
    """Starts a job of one run."""
    member = members[index]
    setup = driver.make_setup(
        member.optimizer, member.model, member.state.params, batch_size=member.batch_size
    )
    return _Job([index], member.model, setup, driver.start(setup, member.state))


def _start_stack(indices: list[int], members: Sequence[Member]) -> _Job:
    """Starts a job of runs of one structure, on a leading axis that is sharded over the devices."""
    devices = jax.local_devices(backend=placement.platform())[: len(indices)]
    mesh = jax.sharding.Mesh(np.array(devices), ("runs",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("runs"))

    # Every device needs as many runs as the others, so the last run is repeated.
    padding = [indices[-1]] * (-len(indices) % len(devices))
    runs = [_start_single(index, members) for index in indices + padding]
    per_run = [(run.setup.recipe, run.model, run.progress.carry) for run in runs]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *per_run)
    recipe, model, carry = jax.device_put(stack, sharding)

    first = members[indices[0]]
    setup = driver.make_setup(
        first.optimizer, first.model, first.state.params, stacked=True, batch_size=first.batch_size
    )
    return _Job(
        indices=indices,
        model=first.model,
        setup=setup._replace(recipe=recipe, model=model),
        progress=runs[0].progress._replace(carry=carry),
    )


def _advance_job(
    chunk: chunks.Chunk, learn: np.ndarray, x64: bool, job: _Job
) -> tuple[_Job, step.Outputs]:
    """Takes a job through a chunk, in a thread or process that does not see the caller's `x64`."""
    chunk = job.model.checked(chunk)
    with jax.enable_x64(x64):
        progress, outputs = driver.advance(job.setup, job.progress, chunk, learn)
    return job._replace(progress=progress), outputs


def _unstack(stack: PyTree, count: int) -> list[PyTree]:
    """Fetches the first `count` runs of a stack."""

    def take_run(index: int, leaf: np.ndarray) -> np.ndarray:
        if np.ndim(leaf) == 0:  # The position is the same for all runs, and has no axis for them.
            return leaf
        return leaf[index]

    stack = jax.tree.map(_to_host, stack)
    return [jax.tree.map(functools.partial(take_run, index), stack) for index in range(count)]


def _to_host(leaf: jax.Array) -> np.ndarray | jax.Array:
    """Fetches an array. NumPy cannot hold a typed random key, so that goes to one device."""
    if pytrees.is_key(leaf):
        data = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_get(leaf)
