"""Many runs over one stream: a thread per core on a CPU, or vmap across devices."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from rolling_regret.domains import PyTree
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import learner
from rolling_regret.scan.state import RunState

Member = tuple[optax.GradientTransformation, models.Model, RunState]


class Sweep:
    """Runs that see the same chunks. Those that differ only in numbers share a compilation.

    On one CPU each run is scanned alone, so its weights stay in a core's cache and its result does
    not depend on the others. Elsewhere, runs are stacked and sharded over the devices.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        stack = jax.default_backend() != "cpu" or jax.local_device_count() > 1
        teams: dict[Any, list[int]] = collections.defaultdict(list)
        for index, (optimizer, model, state) in enumerate(members):
            teams[jax.tree.structure((optimizers.recipe_of(optimizer), model, state))].append(index)
        # Alone, the kinds of run take turns, so that the threads compile them side by side.
        turns = itertools.chain(*itertools.zip_longest(*teams.values()))
        self._teams = list(teams.values()) if stack else [[x] for x in turns if x is not None]
        self._stack = stack
        self._learners = [
            _Stack([members[index] for index in team]) if stack else _alone(*members[team[0]])
            for team in self._teams
        ]
        self._pool = concurrent.futures.ThreadPoolExecutor(1 if stack else usable_cores())

    def update(self, chunk: Any, learn: np.ndarray | None = None) -> learner.Scored:
        """As `Learner.update`, with a row of results per run."""
        scored = self._pool.map(lambda one: one.update(chunk, learn=learn), self._learners)
        return jax.tree.map(lambda *rows: np.stack(rows), *self._per_run(list(scored)))

    def states(self) -> list[RunState]:
        """Each run's state."""
        return self._per_run([one.state for one in self._learners])

    def params(self) -> list[PyTree]:
        """Each run's weights."""
        return self._per_run([one.params for one in self._learners])

    def _per_run(self, per_team: list[PyTree]) -> list[PyTree]:
        if not self._stack:
            return [per_team[place] for place in np.argsort([team[0] for team in self._teams])]
        runs = {}
        for team, stacked in zip(self._teams, jax.device_get(per_team), strict=True):
            for row, index in enumerate(team):
                runs[index] = jax.tree.map(lambda x, row=row: x[row] if np.ndim(x) else x, stacked)
        return [runs[index] for index in range(len(runs))]


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _alone(optimizer: Any, model: models.Model, state: RunState) -> learner.Learner:
    return learner.Learner(optimizer, model, state=state)


class _Stack(learner.Learner):
    """Runs of one structure as a single learner, with a leading axis sharded over the devices."""

    _stacked = True

    def __init__(self, members: Sequence[Member]) -> None:
        devices = jax.local_devices()[: len(members)]
        mesh = jax.sharding.Mesh(np.array(devices), ("runs",))
        self._sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("runs"))
        members = [*members, *[members[-1]] * (-len(members) % len(devices))]
        optimizer, model, first = members[0]
        states = _stacked([state._replace(recipe=None) for _, _, state in members])
        self._setups = [(optimizers.recipe_of(optimizer), model) for optimizer, model, _ in members]
        super().__init__(optimizer, model, state=states._replace(position=first.position))

    def _setup_of(self, optimizer: optax.GradientTransformation) -> tuple[Any, Any]:
        return self._placed(_stacked(self._setups))

    def _placed(self, tree: PyTree) -> PyTree:
        return jax.device_put(super()._placed(tree), self._sharding)


def _stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
