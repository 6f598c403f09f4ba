"""Drives a group's learners through a chunk, with late labels, and watches them as they go."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret.experiment.setup import Setup
from rolling_regret.metrics import divergence
from rolling_regret.pipeline import learners
from rolling_regret.scan import driver, late_labels, step
from rolling_regret.scan.sweep import Sweep

_FIRST_PROBE = 128


class TrainingState(NamedTuple):
    """What is known of the learners, beside their own states, which stay in a `Sweep`.

    Attributes:
        position: The number of samples so far.
        probes: Rows of a position, followed by each learner's effective step size there.
        waiting: The samples whose labels have not arrived, if labels are late.
        diverged_on: With times, the time of each learner's `diverged_at`.
    """

    position: int
    divergence: divergence.DivergenceState
    probes: np.ndarray
    waiting: late_labels.Waiting = late_labels.Waiting()
    diverged_on: np.ndarray | None = None


def init(count: int) -> TrainingState:
    return TrainingState(0, divergence.init(count), np.zeros((0, 1 + count)))


def update(
    setup: Setup,
    sweep: Sweep,
    state: TrainingState,
    chunk: chunks.Chunk,
    clock: np.ndarray | None,
    outstanding: np.ndarray,
) -> tuple[TrainingState, list[step.Outputs]]:
    """Each learner's outputs. Its losses and predictions are NaN once its total has overflowed."""
    first, length, parts = state.position, len(chunk[1]), []
    if not setup.members:
        return state._replace(position=first + length), []
    for rows, ends_at_probe in _stretches(first, length):
        part = chunk if rows == slice(0, length) else pytrees.take(chunk, rows)
        delays = outstanding[rows.start : rows.stop + 1]
        waiting, played, learn, kept = late_labels.played(state.waiting, part, delays)
        parts.append(pytrees.take(list(map(step.Outputs, *sweep.update(played, learn))), kept))
        state = state._replace(position=first + rows.stop, waiting=waiting)
        state = probed(setup, sweep, state) if ends_at_probe else state
    outputs = [driver.concatenated(own) for own in zip(*parts, strict=True)]
    losses = np.array([x.losses for x in outputs], np.float64)
    initial = [
        divergence.initial_losses(x.model, x.state.params, chunk, first) for x in setup.members
    ]
    watched, overflowed = divergence.update(state.divergence, losses, np.array(initial), first)
    for learner in np.flatnonzero(overflowed.any(axis=1)):
        outputs[learner] = _spoilt(outputs[learner], overflowed[learner])
    if clock is not None:
        since = watched.diverged_at - first
        before = np.nan if state.diverged_on is None else state.diverged_on
        state = state._replace(diverged_on=np.where(since < 0, before, clock[since.clip(0)]))
    return state._replace(divergence=watched), outputs


def probed(setup: Setup, sweep: Sweep, state: TrainingState) -> TrainingState:
    """With the learners' effective step sizes as of now."""
    row: list[float] = [state.position]
    for learner, run_state in enumerate(sweep.states()):
        entry = setup.entry_of(learner)
        step_size, updates = entry.run.step_size, state.position // entry.run.config.batch_size
        row.append(learners.effective_step(entry.rule, step_size, run_state.opt_state, updates))
    return state._replace(probes=np.vstack([state.probes, row]))


def _stretches(position: int, length: int) -> Iterator[tuple[slice, bool]]:
    """Cuts the next `length` samples at the probes: each part's rows, and whether one ends it."""
    begin = 0
    while begin < length:
        probe = _next_probe(position + begin) - position
        yield slice(begin, min(probe, length)), probe <= length
        begin = probe


def _next_probe(position: int) -> int:
    """At each power of two, and halfway between them."""
    power = max(chunks.next_power_of_two(position + 1), _FIRST_PROBE)
    halfway = power * 3 // 4
    return halfway if _FIRST_PROBE <= position < halfway else power


def _spoilt(outputs: step.Outputs, samples: np.ndarray) -> step.Outputs:
    return jax.tree.map(lambda values: np.where(samples, np.nan, values.T).T, outputs)
