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


class _Team(NamedTuple):
    """The runs that one compiled scan drives, by their places in the sweep."""

    places: list[int]
    model: models.Model
    setup: driver.Setup
    progress: driver.ScanState


class Sweep:
    """Runs that see the same chunks. Those that differ only in numbers share a compilation.

    On one CPU each run is scanned alone, so its weights stay in a core's cache and its result does
    not depend on the others. Elsewhere, runs are stacked and sharded over the devices. The states
    are overwritten in place, so after a failed `update` go back to a checkpoint.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        members = [Member(*member) for member in members]
        kinds: dict[object, list[int]] = collections.defaultdict(list)
        for place, (optimizer, model, state, batch_size) in enumerate(members):
            structure = jax.tree.structure((optimizers.recipe_of(optimizer), model, state))
            kinds[structure, batch_size, *map(np.shape, jax.tree.leaves(state))].append(place)
        sizes = [optax.tree.size(x.state.params) * x.batch_size for x in members]
        widest = max((sum(sizes[x] for x in places) for places in kinds.values()), default=0)
        with placement.on(placement.choose(f"A sweep of {len(members)} runs", widest)):
            if stack := hardware.current().stacks_runs:
                self._teams = [_stacked_team(places, members) for places in kinds.values()]
            else:
                # The kinds of run take turns, so that the threads compile them side by side.
                turns = itertools.chain(*itertools.zip_longest(*kinds.values()))
                self._teams = [_alone(x, members[x]) for x in turns if x is not None]
        self._pool = concurrent.futures.ThreadPoolExecutor(1 if stack else machine.usable_cores())

    def update(self, chunk: chunks.Chunk, learn: np.ndarray | None = None) -> step.Outputs:
        """As `Learner.update`, with a row of losses per run, and lists of the other outputs."""
        flags = np.ones(pytrees.length(chunk), bool) if learn is None else learn
        advance = functools.partial(_advanced, chunk, flags, jax.enable_x64.value)
        # A stack is spread over this machine's devices already.
        stacked = any(team.setup.stacked for team in self._teams)
        pool = (not stacked and placement.workers()) or self._pool
        advanced = list(pool.map(advance, self._teams))
        self._teams = [team for team, _ in advanced]
        runs = self._per_run([outputs for _, outputs in advanced])
        losses, predictions, aux = map(list, zip(*runs, strict=True))
        return step.Outputs(np.stack(losses), predictions, aux)

    def states(self) -> list[RunState]:
        """Each run's state."""
        states = [driver.state_of(x.setup, x.progress)._replace(pending=None) for x in self._teams]
        pending = {place: x.progress.pending for x in self._teams for place in x.places}
        return [x._replace(pending=pending[i]) for i, x in enumerate(self._per_run(states))]

    def params(self) -> list[PyTree]:
        """Each run's weights."""
        states = ((x.setup, driver.state_of(x.setup, x.progress)) for x in self._teams)
        return self._per_run([driver.params_of(*pair) for pair in states])

    def _per_run(self, per_team: Sequence[PyTree]) -> list[PyTree]:
        runs: dict[int, PyTree] = {}
        for team, found in zip(self._teams, per_team, strict=True):
            rows = _unstacked(found, len(team.places)) if team.setup.stacked else [found]
            runs.update(zip(team.places, rows, strict=True))
        return [runs[place] for place in range(len(runs))]


def _advanced(
    chunk: chunks.Chunk, learn: np.ndarray, x64: bool, team: _Team
) -> tuple[_Team, step.Outputs]:
    """For another thread or process, which would not see the caller's `x64`."""
    rows = team.model.checked(chunk)
    with jax.enable_x64(x64):
        progress, outputs = driver.advance(team.setup, team.progress, rows, learn)
    return team._replace(progress=progress), outputs


def _alone(place: int, member: Member) -> _Team:
    optimizer, model, state, batch_size = member
    setup = driver.setup_of(optimizer, model, state.params, batch_size=batch_size)
    return _Team([place], model, setup, driver.start(setup, state))


def _stacked_team(places: list[int], members: Sequence[Member]) -> _Team:
    """Runs of one structure, with a leading axis that is sharded over the devices."""
    devices = jax.local_devices(backend=placement.platform())[: len(places)]
    mesh = jax.sharding.Mesh(np.array(devices), ("runs",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("runs"))
    runs = [_alone(x, members[x]) for x in places + places[-1:] * (-len(places) % len(devices))]
    parts = [(run.setup.recipe, run.model, run.progress.carry) for run in runs]
    recipe, model, carry = jax.device_put(jax.tree.map(lambda *x: jnp.stack(x), *parts), sharding)
    optimizer, first, state, batch_size = members[places[0]]
    setup = driver.setup_of(optimizer, first, state.params, stacked=True, batch_size=batch_size)
    progress = runs[0].progress._replace(carry=carry)
    return _Team(places, first, setup._replace(recipe=recipe, model=model), progress)


def _unstacked(tree: PyTree, count: int) -> list[PyTree]:
    """A position, which all the runs share, has no axis for them."""
    tree = jax.tree.map(_on_host, tree)
    return [jax.tree.map(lambda x, i=i: x[i] if np.ndim(x) else x, tree) for i in range(count)]


def _on_host(leaf: PyTree) -> PyTree:
    """NumPy cannot hold a typed random key, so that goes to one device."""
    if pytrees.is_key(leaf):
        data = jnp.asarray(np.asarray(jax.random.key_data(leaf)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_get(leaf)
