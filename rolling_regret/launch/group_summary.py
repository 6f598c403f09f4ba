"""What a group's state says, as the records and predictors that a workdir stores."""

import dataclasses
import hashlib

import jax
import numpy as np

from rolling_regret._core import durations
from rolling_regret._core.pytrees import PyTree
from rolling_regret.evaluation import auc, audit_totals, divergence, measures, scoreboard, watch
from rolling_regret.launch import bounds, group_state, learners, problem
from rolling_regret.launch.group_setup import Entry, Setup
from rolling_regret.launch.group_state import GroupState
from rolling_regret.regret import tracking
from rolling_regret.results import predictor, records
from rolling_regret.streams import base as streams
from rolling_regret.streams.features import history

_DISORDERED = "rows out of order in time, each taken to be as late as the latest before it"
_IDENTICAL_SEEDS = (
    f"{records.WARNING}the seeds give identical runs, as they see the same samples from zero "
    "weights. Set model.init_scale; or leave data.seed unset, and for a file set data.shuffle."
)
_NOT_OF_THE_DATA = {"seed", "data.seed", "batch_size"}  # The last can only set where chunks end.


def description(setup: Setup, state: GroupState) -> records.DataDescription:
    """What was understood of the data, and what is compared with what."""
    source, stream = setup.source, setup.source.stream
    counts = {**source.counts, "missing feature values, taken as 0": state.missing}
    counts[_DISORDERED] = int(state.history.disordered or 0)
    scaler = group_state.scaler_of(setup, state)
    return records.DataDescription(
        name=stream.name,
        format=source.format,
        rows=stream.length,
        features=source.columns.num_features,
        target=source.target,
        classes=list(stream.classes) if stream.classes else None,
        loss=list(dict.fromkeys(entry.model.loss_name for entry in setup.entries)),
        scale=setup.group.settings["data.scale"],
        comparator=list(dict.fromkeys(map(_comparator_name, setup.boards))),
        notes=_notes(setup),
        counts={what: count for what, count in counts.items() if count},
        column_warnings=watch.column_warnings(state.watched, scaler, source.columns) or None,
        label_warning=watch.label_warning(state.watched, _learning_dtype()),
        outputs=stream.num_outputs,
        spacing=source.asides.spacing,
        reads=sorted(source.reads & set(setup.group.settings) - _NOT_OF_THE_DATA) or None,
    )


def outcome(
    setup: Setup, state: GroupState, entry: Entry, scores: records.Scores | None
) -> records.Outcome:
    """How a run has done so far. One that has diverged keeps no scores."""
    run, training = entry.run, state.training
    board = setup.boards[entry.board]
    known = records.Outcome(
        samples=training.position,
        loss=entry.model.loss_name,
        comparator=_comparator_name(board),
        status="ok" if scores else "pending",
        bound=None,
        predicts=measures.predicts(entry.model),
        penalised=run.settings["model.l2"] > 0,
        measure=board.measure.name,
        quantile=board.measure.quantile,
        weighted=board.weighted,
        is_portfolio=problem.is_portfolio(entry.model, run.settings) and not board.weighted,
        mean_is=measures.mean_loss_name(entry.model),
    )
    if scores and state.ranks is not None:
        scores = dataclasses.replace(scores, auc=auc.of(state.ranks[entry.learner]))
    if run.logged is not None:
        totals = audit_totals.record(state.audits[entry.learner - len(setup.members)].totals)
        return dataclasses.replace(known, scores=scores, logged=True, audit=totals)
    if (diverged_at := int(training.divergence.diverged_at[entry.learner])) != divergence.NEVER:
        times = training.diverged_on
        date = None if times is None else durations.dates(times[entry.learner])[0]
        return dataclasses.replace(
            known, status="diverged", diverged_at=diverged_at, diverged_on=date
        )
    if scores and scores.worst_regret and watch.underflows(state.watched, _learning_dtype()):
        scores = dataclasses.replace(
            scores,
            worst_regret=dataclasses.replace(scores.worst_regret, converged=False),
            regret_message=watch.label_warning(state.watched, _learning_dtype()),
        )
    in_ball = (
        run.settings["domain.kind"] == "none" and board.regret and board.regret.comparator.stated
    )
    samples, steps = training.probes[:, 0].astype(np.int64), training.probes[:, 1 + entry.learner]
    return dataclasses.replace(
        known,
        scores=scores,
        beats_ball=bool(
            in_ball and scores and scores.worst_regret and scores.worst_regret.upper < 0
        ),
        bound=bounds.for_run(entry.name, run.step_size, run.settings, entry.model, state.extremes),
        effective_step=records.EffectiveStep(samples.tolist(), steps.tolist()),
    )


def predictor_of(
    setup: Setup, state: GroupState, entry: Entry, params: PyTree
) -> predictor.Predictor:
    """A run's weights, with all that applies them to raw rows."""
    (weights, rho), classes = entry.model.export(params), setup.source.stream.classes
    scaler = group_state.scaler_of(setup, state)
    names, link = list(classes) if classes else None, measures.link_of(entry.model)
    past = state.history if setup.source.columns.lags else history.History()
    delay = entry.run.settings["data.label_delay"] if setup.source.columns.lags else 0
    return predictor.Predictor(weights, setup.source.columns, scaler, names, rho, link, past, delay)


def content(source: streams.Source) -> str:
    """Identifies the data, and how it was understood."""
    layout = tuple(source.columns.to_json().values()), source.stream.classes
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
    of_models = dict.fromkeys(
        note for x in setup.entries for note in x.model.notes() + learners.notes(x.name, x.model)
    )
    doubts = (x for entry in setup.entries for x in problem.warnings(entry.run.settings))
    of_settings = [records.WARNING + doubt for doubt in dict.fromkeys(doubts)]
    samples = setup.source.stream.length
    long = (tracking.forewarning(x.regret, samples) for x in setup.boards if x.regret)
    of_regret = map(records.with_config_keys, dict.fromkeys(filter(None, long)))
    of_times = dict.fromkeys(
        f"{key} = {length} is taken as {run.settings[key]:,} samples, at their usual spacing."
        for run in setup.group.runs
        for key, length in run.asked.items()
    )
    return [
        *setup.source.stream.notes,
        *of_times,
        *_lag_notes(setup),
        *of_seeds,
        *of_models,
        *of_settings,
        *of_regret,
    ]


def _lag_notes(setup: Setup) -> list[str]:
    delay, spacing = setup.group.settings["data.label_delay"], setup.source.asides.spacing
    soonest = history.usual_delay(delay, spacing) + 1
    early = [
        str(lag)
        for lag in setup.source.columns.lags
        if (history.usual_delay(lag, spacing) + 1 if isinstance(lag, str) else lag) < soonest
    ]
    note = (
        f"{records.WARNING}data.lags asks for labels that have not arrived ({', '.join(early)}). "
        f"The newest that has stands in, which is usually {soonest:,} samples old."
    )
    return [note] if early else []


def _comparator_name(board: scoreboard.Plan) -> str:
    if board.regret is None:
        return "none (window loss only)"
    return (
        board.regret.comparator.stated.describe()
        if board.regret.comparator.stated
        else "all weights"
    )
