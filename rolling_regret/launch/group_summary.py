"""What a group's state says, as the records and predictors that a workdir stores."""

import dataclasses
import hashlib

import jax
import numpy as np

from rolling_regret.evaluation import divergence, scoreboard, watch
from rolling_regret.launch import bounds, group_state
from rolling_regret.launch.group_setup import Entry, Setup
from rolling_regret.launch.group_state import GroupState
from rolling_regret.pytrees import PyTree
from rolling_regret.results import predictor, records
from rolling_regret.streams import base as streams

_IDENTICAL_SEEDS = (
    f"{records.WARNING}the seeds give identical runs, as the file is read in its own order from "
    "zero weights. Set data.shuffle or model.init_scale."
)


def description(setup: Setup, state: GroupState) -> records.DataDescription:
    """What was understood of the data, and what is compared with what."""
    source, stream = setup.source, setup.source.stream
    counts = {**source.counts, "missing feature values, taken as 0": state.missing}
    scaler = group_state.scaler_of(setup, state)
    return records.DataDescription(
        name=stream.name,
        format=source.format,
        rows=stream.length,
        features=stream.num_features,
        target=source.target,
        classes=list(stream.classes) if stream.classes else None,
        loss=list(dict.fromkeys(entry.model.loss_name for entry in setup.entries)),
        scale=setup.group.settings["data.scale"],
        comparator=list(dict.fromkeys(map(_comparator_name, setup.boards))),
        notes=_notes(setup),
        counts={what: count for what, count in counts.items() if count},
        column_warnings=watch.column_warnings(state.watched, scaler, source.columns) or None,
        label_warning=watch.label_warning(state.watched, _learning_dtype()),
    )


def outcome(
    setup: Setup, state: GroupState, entry: Entry, scores: records.Scores | None
) -> records.Outcome:
    """How a run has done so far. One that has diverged keeps no scores."""
    run, training = entry.run, state.training
    known = records.Outcome(
        samples=training.position,
        loss=entry.model.loss_name,
        comparator=_comparator_name(setup.boards[entry.board]),
        status="ok" if scores else "pending",
        bound=None,
        predicts=run.settings["model.loss"] != "linear",
        penalised=run.settings["model.l2"] > 0,
    )
    if (diverged_at := int(training.divergence.diverged_at[entry.learner])) != divergence.NEVER:
        return dataclasses.replace(known, status="diverged", diverged_at=diverged_at)
    if scores and scores.worst_regret and watch.underflows(state.watched, _learning_dtype()):
        scores = dataclasses.replace(
            scores,
            worst_regret=dataclasses.replace(scores.worst_regret, converged=False),
            regret_message=watch.label_warning(state.watched, _learning_dtype()),
        )
    samples, steps = training.probes[:, 0].astype(np.int64), training.probes[:, 1 + entry.learner]
    return dataclasses.replace(
        known,
        scores=scores,
        bound=bounds.for_run(entry.name, run.step_size, run.settings, entry.model, state.extremes),
        effective_step=records.EffectiveStep(samples.tolist(), steps.tolist()),
    )


def predictor_of(
    setup: Setup, state: GroupState, entry: Entry, params: PyTree
) -> predictor.Predictor:
    """A run's weights, with all that applies them to raw rows."""
    (weights, rho), classes = entry.model.export(params), setup.source.stream.classes
    scaler = group_state.scaler_of(setup, state)
    return predictor.Predictor(
        weights, setup.source.columns, scaler, list(classes) if classes else None, rho
    )


def content(source: streams.Source) -> str:
    """Identifies the data, and how it was understood."""
    layout = dataclasses.astuple(source.columns), source.stream.classes
    return f"{source.digest}/{hashlib.sha256(repr(layout).encode()).hexdigest()}"


def _learning_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def _notes(setup: Setup) -> list[str]:
    unused_seeds = {
        entry.run.settings["seed"]
        for entry in setup.entries
        if not (entry.model.is_random or entry.run.settings["model.init_scale"])
    }
    of_seeds = [_IDENTICAL_SEEDS] if len(unused_seeds) > 1 else []
    of_models = dict.fromkeys(note for entry in setup.entries for note in entry.model.notes())
    return [*setup.source.stream.notes, *of_seeds, *of_models]


def _comparator_name(board: scoreboard.Plan) -> str:
    if board.regret is None:
        return "none (window loss only)"
    return board.regret.domain.describe() if board.regret.domain else "all weights"
