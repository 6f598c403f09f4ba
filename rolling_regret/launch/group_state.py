"""A group's state, and its update: scale a chunk, learn from it, and score it.

The learners' own states stay in a `Sweep`, on their devices. All the rest is one pytree.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from rolling_regret import chunks, pytrees, serialise
from rolling_regret.evaluation import baseline, divergence, measures, probes, scoreboard, watch
from rolling_regret.launch import bounds, learners, problem
from rolling_regret.launch.group_setup import Setup
from rolling_regret.results import curves
from rolling_regret.scan import late_labels
from rolling_regret.scan.sweep import Sweep
from rolling_regret.streams.features import scaling


@serialise.names(divergence="", waiting_features="waiting", waiting_labels="labels")
class TrainingState(NamedTuple):
    """What is known of the learners, beside their own states.

    Attributes:
        position: The number of samples so far.
        probes: Rows of a position, followed by each learner's effective step size there.
        waiting_features: Those of the samples whose labels have not arrived, if labels are late.
    """

    position: int
    divergence: divergence.DivergenceState
    probes: np.ndarray
    waiting_features: chunks.Rows | None = None
    waiting_labels: np.ndarray | None = None
    waiting_weights: np.ndarray | None = None


@serialise.names(boards="")
class GroupState(NamedTuple):
    """Its leaves' paths are the names in a checkpoint.

    Attributes:
        scaling: The scaler's statistics, and `missing` its count of missing values.
        boards: The scoreboards in order, under their stored names.
        extremes: The sizes of the data that the theorems' bounds need.
        scaling_block: The raw rows that the scaler has yet to learn from.
    """

    scaling: np.ndarray
    missing: int
    training: TrainingState
    baselines: baseline.BaselineState
    boards: dict[str, scoreboard.ScoreboardState]
    extremes: np.ndarray
    scaling_block: chunks.Rows | None = None
    watched: watch.WatchState = watch.WatchState()

    def board(self, index: int) -> scoreboard.ScoreboardState:
        return self.boards[_board_name(index)]


def init(setup: Setup) -> GroupState:
    """The state before any sample."""
    count, stream = len(setup.members), setup.source.stream
    delay = setup.group.settings["data.label_delay"]
    return GroupState(
        scaling=_new_scaler(setup).statistics,
        missing=0,
        training=TrainingState(0, divergence.init(count), np.zeros((0, 1 + count))),
        baselines=baseline.init(len(stream.classes or ()) or None, delay, stream.num_outputs),
        boards={_board_name(i): scoreboard.init(board) for i, board in enumerate(setup.boards)},
        extremes=np.zeros(3),
    )


def update(
    setup: Setup, sweep: Sweep, state: GroupState, raw: chunks.Chunk
) -> tuple[GroupState, list[list[curves.Rows]]]:
    """Advances the sweep. Returns the new state, and each scoreboard's new rows for the curves."""
    for model in {entry.model for entry in setup.entries}:
        problem.check_samples(model, raw, state.training.position)
    scaler, features = scaler_of(setup, state).update(raw[0])
    (_, labels, weights), extremes = chunks.parts(raw), state.extremes
    chunk = chunks.of(features, labels, weights)
    if any(run.settings["domain.kind"] == "box" for run in setup.group.runs):
        extremes = np.maximum(extremes, bounds.extremes(chunk))
    training, losses, predictions = _train(setup, sweep, state.training, chunk)
    baselines, guesses = baseline.update(state.baselines, labels, weights)
    boards, rows = {}, []
    for index, board in enumerate(setup.boards):
        own = setup.learners_on(index)
        errors = measures.errors(board.measure, np.array([*predictions[own], *guesses]), labels)
        boards[_board_name(index)], settled = scoreboard.update(
            board, state.board(index), losses[own], errors, chunk
        )
        rows.append(settled)
    return GroupState(
        scaling=scaler.statistics,
        missing=scaler.missing,
        training=training,
        baselines=baselines,
        boards=boards,
        extremes=extremes,
        scaling_block=scaler.block,
        watched=watch.update(state.watched, raw, features, scaler.scale, state.training.position),
    ), rows


def scaler_of(setup: Setup, state: GroupState) -> scaling.Scaler:
    """The scaler as it stands."""
    return dataclasses.replace(
        _new_scaler(setup),
        statistics=state.scaling,
        missing=state.missing,
        position=state.training.position,
        block=state.scaling_block,
    )


def probed(setup: Setup, sweep: Sweep, state: TrainingState) -> TrainingState:
    """With the learners' effective step sizes as of now."""
    row: list[float] = [state.position]
    for learner, run_state in enumerate(sweep.states()):
        entry = setup.entry_of(learner)
        step_size, opt_state = entry.run.step_size, run_state.opt_state
        row.append(learners.effective_step(entry.name, step_size, opt_state, state.position))
    return state._replace(probes=np.vstack([state.probes, row]))


def _train(
    setup: Setup, sweep: Sweep, state: TrainingState, chunk: chunks.Chunk
) -> tuple[TrainingState, np.ndarray, np.ndarray]:
    """The `(learners, n)` losses, and the predictions. Both are NaN once a total has overflowed."""
    first, length, parts = state.position, len(chunk[1]), []
    for rows, ends_at_probe in probes.stretches(first, length):
        part = chunk if rows == slice(0, length) else pytrees.take(chunk, rows)
        state, *scored = _play(sweep, state, part, setup.group.settings["data.label_delay"])
        state = probed(setup, sweep, state) if ends_at_probe else state
        parts.append(scored)
    losses, predictions = (
        np.concatenate(x, axis=1, dtype=np.float64) for x in zip(*parts, strict=True)
    )
    initial = [model.losses_of(start.params, chunk, first) for _, model, start in setup.members]
    watched, overflowed = divergence.update(state.divergence, losses, np.array(initial), first)
    losses[overflowed] = predictions[overflowed] = np.nan
    return state._replace(divergence=watched), losses, predictions


def _play(
    sweep: Sweep, state: TrainingState, chunk: chunks.Chunk, delay: int
) -> tuple[TrainingState, np.ndarray, np.ndarray]:
    """Learns the samples whose labels are in, and gives the chunk's losses and predictions."""
    state = state._replace(position=state.position + len(chunk[1]))
    if not delay:
        scored = sweep.update(chunk)
        return state, np.asarray(scored.losses), np.asarray(scored.predictions)
    held = chunks.of(state.waiting_features, state.waiting_labels, state.waiting_weights)
    waiting = None if state.waiting_labels is None else held
    waiting, rows, learn = late_labels.interleave(waiting, chunk, delay)
    assert waiting is not None
    scored = sweep.update(rows, learn)
    features, labels, weights = chunks.parts(waiting)
    state = state._replace(
        waiting_features=features, waiting_labels=labels, waiting_weights=weights
    )
    return state, np.asarray(scored.losses)[:, ~learn], np.asarray(scored.predictions)[:, ~learn]


def _new_scaler(setup: Setup) -> scaling.Scaler:
    settings, width = setup.group.settings, setup.source.stream.num_features
    return scaling.Scaler(settings["data.scale"], width, settings["model.intercept"])


def _board_name(index: int) -> str:
    return f"board{index}"
