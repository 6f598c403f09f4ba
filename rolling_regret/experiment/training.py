"""A group's learners as the trainer of a `Pipeline`, and the watch that is kept on them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, pytrees, serialise
from rolling_regret.experiment.setup import GroupSetup
from rolling_regret.metrics import divergence
from rolling_regret.models import base as models
from rolling_regret.pipeline import learners
from rolling_regret.pipeline.label_queue import Turn
from rolling_regret.pipeline.pipeline import RunOutputs
from rolling_regret.scan import driver
from rolling_regret.scan.step import Outputs
from rolling_regret.scan.sweep import Sweep

_FIRST_PROBE = 128


@serialise.stored("positions", "steps")
class Probes(NamedTuple):
    """The learners' effective step sizes, `(probes, learners)`, after these numbers of rows."""

    positions: np.ndarray
    steps: np.ndarray


class SweepTrainer(NamedTuple):
    """Drives a sweep, and probes its effective step sizes at each power of two and halfway on.

    Attributes:
        setup: The group.
        sweep: Its distinct learners, whose states are overwritten in place.
        position: The number of rows so far.
        probes: The effective step sizes so far.
    """

    setup: GroupSetup
    sweep: Sweep
    position: int
    probes: Probes

    @property
    def models(self) -> list[models.Model]:
        """Each learner's model."""
        return [member.model for member in self.setup.members]

    def play(self, turn: Turn) -> tuple["SweepTrainer", list[Outputs]]:
        """Scores and learns the rows, and gives each learner's outputs on the scored ones."""
        count = len(turn.scored)
        if not self.setup.members:
            return self._replace(position=self.position + count), []
        trainer = self
        parts = []
        begin = 0
        for scored, is_probe in _cut_at_probes(self.position, count):
            end = turn.scored[scored] if scored < count else turn.rows.size
            if end - begin == turn.rows.size:
                rows = turn.rows
            else:
                rows = turn.rows.take(slice(begin, end))
            stacked = self.sweep.update(rows.chunk, turn.learn[begin:end])
            parts.append(list(map(Outputs, stacked.losses, stacked.predictions, stacked.aux)))
            trainer = trainer._replace(position=self.position + scored)
            if is_probe:
                trainer = trainer.probe()
            begin = end
        outputs = [driver.concatenate_outputs(own) for own in zip(*parts, strict=True)]
        if count < turn.rows.size:
            outputs = pytrees.take(outputs, turn.scored)
        return trainer, outputs

    def restart(self) -> "SweepTrainer":
        """Returns the same learners in their initial states."""
        members = [
            learners.start_member(each.optimizer, each.model, self.setup.entry_of(index).run.config)
            for index, each in enumerate(self.setup.members)
        ]
        return self._replace(sweep=Sweep(members))

    def probe(self) -> "SweepTrainer":
        """Records the learners' effective step sizes as of now."""
        steps = []
        for index, state in enumerate(self.sweep.states()):
            entry = self.setup.entry_of(index)
            updates = self.position // entry.run.config.batch_size
            step_size = entry.run.step_size
            steps.append(learners.effective_step(entry.rule, step_size, state.opt_state, updates))
        positions = np.append(self.probes.positions, self.position)
        return self._replace(probes=Probes(positions, np.vstack([self.probes.steps, steps])))


@serialise.stored("divergence", "diverged_on")
class HealthState(NamedTuple):
    """Whether each learner has run away; and with times, the time at which it did."""

    divergence: divergence.DivergenceState
    diverged_on: np.ndarray | None = None


def init_probes(learner_count: int) -> Probes:
    """Returns the probes before any row."""
    return Probes(np.zeros(0, np.int64), np.zeros((0, learner_count)))


def watch_health(
    setup: GroupSetup, state: HealthState, step: RunOutputs, first: int
) -> tuple[HealthState, list[Outputs]]:
    """Watches for divergence, and gives the outputs with NaN where a learner has overflowed.

    It goes by the rows as they were learnt, so that one outlier neither causes nor hides it.
    """
    if not setup.members:
        return state, []
    losses = np.array([own.losses for own in step.learner_outputs], np.float64)
    initial_losses = [
        divergence.initial_losses(member.model, member.state.params, step.learnt, first)
        for member in setup.members
    ]
    watched, overflowed = divergence.update(
        state.divergence, losses, np.array(initial_losses), first
    )
    outputs = list(step.outputs)
    for index in np.flatnonzero(overflowed.any(axis=1)):
        outputs[index] = _blank_rows(outputs[index], overflowed[index])
    diverged_on = state.diverged_on
    if step.past.clock is not None:
        row = watched.diverged_at - first
        before = np.nan if diverged_on is None else diverged_on
        diverged_on = np.where(row < 0, before, step.past.clock[row.clip(0)])
    return HealthState(watched, diverged_on), outputs


def _cut_at_probes(position: int, count: int) -> Iterator[tuple[int, bool]]:
    """Yields the end of each stretch of the next `count` rows, and whether a probe is due there."""
    end = 0
    while end < count:
        probe = _next_probe(position + end) - position
        end = min(probe, count)
        yield end, probe <= count


def _next_probe(position: int) -> int:
    power = max(chunks.next_power_of_two(position + 1), _FIRST_PROBE)
    halfway = power * 3 // 4
    if _FIRST_PROBE <= position < halfway:
        return halfway
    return power


def _blank_rows(outputs: Outputs, rows: np.ndarray) -> Outputs:
    return jax.tree.map(lambda values: np.where(rows, np.nan, values.T).T, outputs)
