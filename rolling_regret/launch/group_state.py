"""A group's state, and its update: scale a chunk, learn from it, and score it.

The learners' own states stay in a `Sweep`, on their devices. All the rest is one pytree.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, pytrees, serialise
from rolling_regret.evaluation import auc, baseline, divergence, measures, probes, scoreboard, watch
from rolling_regret.launch import bounds, group_audits, learners, problem
from rolling_regret.launch.group_setup import Setup
from rolling_regret.results import curves
from rolling_regret.scan import driver, late_labels, step
from rolling_regret.scan.sweep import Sweep
from rolling_regret.streams.features import history, preparation, scaling


@serialise.names(divergence="", waiting_features="waiting", waiting_labels="labels")
class TrainingState(NamedTuple):
    """What is known of the learners, beside their own states.

    Attributes:
        position: The number of samples so far.
        probes: Rows of a position, followed by each learner's effective step size there.
        waiting_features: Those of the samples whose labels have not arrived, if labels are late.
        diverged_on: With times, the time of each learner's `diverged_at`.
    """

    position: int
    divergence: divergence.DivergenceState
    probes: np.ndarray
    waiting_features: chunks.Rows | None = None
    waiting_labels: np.ndarray | None = None
    waiting_weights: np.ndarray | None = None
    diverged_on: np.ndarray | None = None


@serialise.names(boards="")
class GroupState(NamedTuple):
    """Its leaves' paths are the names in a checkpoint.

    Attributes:
        scaling: The scaler's statistics, and `missing` its count of missing values.
        boards: The scoreboards in order, under their stored names.
        extremes: The sizes of the data that the theorems' bounds need.
        scaling_block: The raw rows that the scaler has yet to learn from.
        ranks: For two classes, the counts that give each learner's and logged model's AUC.
    """

    scaling: np.ndarray
    missing: int
    training: TrainingState
    baselines: baseline.BaselineState
    boards: dict[str, scoreboard.ScoreboardState]
    extremes: np.ndarray
    scaling_block: chunks.Rows | None = None
    watched: watch.WatchState = watch.WatchState()
    history: history.History = history.History()
    audits: Sequence[group_audits.AuditedState] = ()
    ranks: np.ndarray | None = None

    def board(self, index: int) -> scoreboard.ScoreboardState:
        return self.boards[_board_name(index)]


def init(setup: Setup) -> GroupState:
    """The state before any sample."""
    count, stream = len(setup.members), setup.source.stream
    delay = setup.group.settings["data.label_delay"]
    delay = 0 if isinstance(delay, str) else delay  # By the clock, none is outstanding at first.
    return GroupState(
        scaling=_new_scaler(setup).statistics,
        missing=0,
        training=TrainingState(0, divergence.init(count), np.zeros((0, 1 + count))),
        baselines=baseline.init(len(stream.classes or ()) or None, delay, stream.num_outputs),
        boards={_board_name(i): scoreboard.init(board) for i, board in enumerate(setup.boards)},
        extremes=np.zeros(3),
        audits=group_audits.init(setup),
    )


def update(
    setup: Setup, sweep: Sweep, state: GroupState, given: chunks.Chunk
) -> tuple[GroupState, list[list[curves.Rows]], list[group_audits.Ended]]:
    """Advances the sweep by one of the source's chunks.

    Returns:
        The new state, each scoreboard's new rows for the curves, and each audit's new periods.
    """
    (raw, asides), first = setup.source.split(given), state.training.position
    for model in {entry.model for entry in setup.entries}:
        problem.check_samples(model, raw, first)
    scores = group_audits.scores_of(setup, asides, first)
    _, labels, weights = chunks.parts(raw)
    scaler, history, unscaled, features, past = preparation.update(
        setup.source.columns,
        scaler_of(setup, state),
        state.history,
        raw,
        setup.source.asides.times(asides),
        setup.group.settings["data.label_delay"],
        _windows_as_times(setup),
    )
    chunk, extremes = chunks.of(features, labels, weights), state.extremes
    if any(run.settings["domain.kind"] == "box" for run in setup.group.runs):
        extremes = np.maximum(extremes, bounds.extremes(chunk))
    training, outputs = _train(setup, sweep, state.training, chunk, past)
    audits, ended = [], []
    for audited, before, own in zip(setup.audited, state.audits, scores, strict=True):
        outputs.append(group_audits.outputs(audited, own, chunk))
        after, periods = group_audits.update(
            audited, before, own, chunk, past.outstanding, past.clock
        )
        audits.append(after)
        ended.append(periods)
    baselines, guesses = baseline.update(state.baselines, labels, weights, past.outstanding)
    boards, rows = _scored(setup, state, outputs, guesses, chunk, past)
    after_chunk = GroupState(
        scaling=scaler.statistics,
        missing=scaler.missing,
        training=training,
        baselines=baselines,
        boards=boards,
        extremes=extremes,
        scaling_block=scaler.block,
        watched=watch.update(state.watched, (unscaled, labels), features, scaler.scale, first),
        history=history,
        audits=audits,
        ranks=_ranked(setup, state, outputs, chunk),
    )
    return after_chunk, rows, ended


def _windows_as_times(setup: Setup) -> list[str]:
    """For each scoreboard's baseline of one window ago, if the samples have times."""
    runs, spacing = {entry.board: entry.run for entry in setup.entries}, setup.source.asides.spacing
    boards = enumerate(setup.boards) if spacing else ()
    return [runs[i].asked.get("window", f"{x.window * (spacing or 0):f}s") for i, x in boards]


def _scored(
    setup: Setup,
    state: GroupState,
    outputs: list[step.Outputs],
    guesses: baseline.Guesses,
    chunk: chunks.Chunk,
    past: history.Past,
) -> tuple[dict[str, scoreboard.ScoreboardState], list[list[curves.Rows]]]:
    boards, rows = {}, []
    for index, board in enumerate(setup.boards):
        own = [outputs[learner] for learner in setup.learners_on(index)]
        unknown = np.full(chunk[1].shape, np.nan)
        predictions = [
            *(unknown if x.predictions is None else x.predictions for x in own),
            *guesses,
        ]
        if board.timed:
            ago = past.labels[index]
            predictions.append(np.where(np.isnan(ago), guesses.last_label, ago))
        errors = measures.errors(board.measure, np.array(predictions, np.float64), chunk[1])
        losses = np.array([x.losses for x in own], np.float64)
        if board.metrics:
            metrics = np.array([jax.tree.leaves(x.aux) for x in own], np.float64)
            errors = scoreboard.with_metrics(errors, metrics)
        boards[_board_name(index)], settled = scoreboard.update(
            board, state.board(index), losses, errors, chunk, past.clock
        )
        rows.append(settled)
    return boards, rows


def _ranked(
    setup: Setup, state: GroupState, outputs: list[step.Outputs], chunk: chunks.Chunk
) -> np.ndarray | None:
    """A workdir that began without these counts never gets them."""
    ranks = state.ranks if state.training.position or not setup.has_auc else auc.init(len(outputs))
    if ranks is None:
        return None
    return auc.update(ranks, np.array([x.aux for x in outputs]), *chunks.parts(chunk)[1:])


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
        updates = state.position // entry.run.settings["batch_size"]
        row.append(learners.effective_step(entry.name, step_size, opt_state, updates))
    return state._replace(probes=np.vstack([state.probes, row]))


def _train(
    setup: Setup, sweep: Sweep, state: TrainingState, chunk: chunks.Chunk, past: history.Past
) -> tuple[TrainingState, list[step.Outputs]]:
    """Each learner's outputs. Its losses and predictions are NaN once its total has overflowed."""
    first, length, parts = state.position, len(chunk[1]), []
    if not setup.members:
        return state._replace(position=first + length), []
    for rows, ends_at_probe in probes.stretches(first, length):
        part = chunk if rows == slice(0, length) else pytrees.take(chunk, rows)
        state, scored = _play(sweep, state, part, past.outstanding[rows.start : rows.stop + 1])
        state = probed(setup, sweep, state) if ends_at_probe else state
        parts.append(scored)
    outputs = [driver.concatenated(own) for own in zip(*parts, strict=True)]
    losses = np.array([x.losses for x in outputs], np.float64)
    initial = [
        divergence.initial_losses(x.model, x.state.params, chunk, first) for x in setup.members
    ]
    watched, overflowed = divergence.update(state.divergence, losses, np.array(initial), first)
    for learner in np.flatnonzero(overflowed.any(axis=1)):
        outputs[learner] = _spoilt(outputs[learner], overflowed[learner])
    if past.clock is not None:
        since = watched.diverged_at - first
        before = np.nan if state.diverged_on is None else state.diverged_on
        state = state._replace(diverged_on=np.where(since < 0, before, past.clock[since.clip(0)]))
    return state._replace(divergence=watched), outputs


def _spoilt(outputs: step.Outputs, samples: np.ndarray) -> step.Outputs:
    return jax.tree.map(lambda values: np.where(samples, np.nan, values.T).T, outputs)


def _play(
    sweep: Sweep, state: TrainingState, chunk: chunks.Chunk, outstanding: np.ndarray
) -> tuple[TrainingState, list[step.Outputs]]:
    """Learns the samples whose labels are in, and gives each learner's outputs on the chunk."""
    held = late_labels.Waiting(state.waiting_features, state.waiting_labels, state.waiting_weights)
    held, rows, learn, kept = late_labels.played(held, chunk, outstanding)
    outputs = list(map(step.Outputs, *sweep.update(rows, learn)))
    return state._replace(
        position=state.position + len(chunk[1]),
        waiting_features=held.features,
        waiting_labels=held.labels,
        waiting_weights=held.weights,
    ), pytrees.take(outputs, kept)


def _new_scaler(setup: Setup) -> scaling.Scaler:
    settings, width = setup.group.settings, setup.source.columns.num_features
    return scaling.Scaler(settings["data.scale"], width, settings["model.intercept"])


def _board_name(index: int) -> str:
    return f"board{index}"
