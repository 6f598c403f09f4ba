"""Describes a group's data and each of its runs, as the records that a workdir stores."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import durations
from rolling_regret.data.readers import batching
from rolling_regret.experiment import training
from rolling_regret.experiment.setup import Entry, GroupSetup
from rolling_regret.metrics import base as metrics
from rolling_regret.metrics import diagnostics, divergence, measures
from rolling_regret.metrics.scores import Scores, with_config_keys
from rolling_regret.monitoring import verdict
from rolling_regret.optimizers import dynamic
from rolling_regret.pipeline import learners, problems, scale
from rolling_regret.pipeline.state import Learner, PipelineState
from rolling_regret.regret import streaming
from rolling_regret.scan.state import RunState
from rolling_regret.workdir import summaries

_DISORDERED = "rows out of order in time, each taken to be as late as the latest before it"
_IDENTICAL_SEEDS = (
    f"{summaries.WARNING}the seeds give identical runs, as they see the same samples from zero "
    "weights. Set model.init_scale; or leave data.seed unset, and for a file set data.shuffle."
)
# The batch size can only set where chunks end.
_NOT_OF_THE_DATA = {"seed", "data.seed", "batch_size", "learners", "step_sizes"}


class Progress(NamedTuple):
    """How far a group has come, and what has been seen of its learners and its data."""

    position: int
    health: training.HealthState
    probes: training.Probes
    diagnostics: diagnostics.DiagnosticsState
    run_states: list[RunState]


def describe_data(
    setup: GroupSetup, state: PipelineState[Learner], seen: diagnostics.DiagnosticsState
) -> summaries.DataDescription:
    """Says what was understood of the data, and what is compared with what."""
    source = setup.source
    schema = source.schema
    counts = {
        **source.counts,
        batching.MISSING: setup.pipeline.features.count_missing(state),
        scale.OUT_OF_RANGE: state.scaler.count_clipped(),
        batching.CLIPPED: state.target.clipping.clipped,
        _DISORDERED: state.history.disordered,
    }
    keys_read = source.reads & set(setup.group.config.settings()) - _NOT_OF_THE_DATA
    return summaries.DataDescription(
        name=source.name,
        format=source.format,
        rows=source.length,
        features=schema.num_features,
        target=schema.target,
        classes=list(schema.classes) if schema.classes else None,
        loss=list(dict.fromkeys(entry.model.loss_name for entry in setup.entries)),
        scale=state.scaler.scale,
        comparator=list(dict.fromkeys(map(_name_comparator, setup.scopes))),
        notes=_list_notes(setup),
        counts={what: count for what, count in counts.items() if count},
        column_warnings=diagnostics.column_warnings(seen, state.scaler, schema) or None,
        label_warning=diagnostics.label_warning(seen, _learning_dtype()),
        label_note=schema.label_note,
        leak=schema.leak,
        outputs=schema.outputs,
        spacing=schema.spacing,
        reads=sorted(keys_read) or None,
    )


def describe_run(
    setup: GroupSetup, entry: Entry, progress: Progress, scores: Scores | None
) -> summaries.Outcome:
    """Says how a run has done so far. One that has diverged keeps no scores."""
    config = entry.run.config
    model = entry.model
    weighted = setup.source.schema.weighted
    measure = measures.measure_of(model)
    outcome = summaries.Outcome(
        samples=progress.position,
        loss=model.loss_name,
        comparator=_name_comparator(setup.scopes[entry.scope]),
        status="ok" if scores else "pending",
        predicts=measures.predicts(model),
        penalised=bool(config.model.l2),
        measure=measure.name,
        quantile=measure.quantile,
        weighted=weighted,
        is_portfolio=problems.is_portfolio(model, config) and not weighted,
        mean_is=measures.mean_loss_name(model),
    )
    if entry.run.logged is not None:
        return dataclasses.replace(outcome, scores=_note_stop(setup, entry, scores), logged=True)

    diverged_at = int(progress.health.divergence.diverged_at[entry.learner])
    if diverged_at != divergence.NEVER:
        date = None
        if progress.health.diverged_on is not None:
            (date,) = durations.format_times(progress.health.diverged_on[entry.learner])
        return dataclasses.replace(
            outcome, status="diverged", diverged_at=diverged_at, diverged_on=date
        )

    seen = progress.diagnostics
    if scores and scores.worst_regret and diagnostics.underflows(seen, _learning_dtype()):
        scores = dataclasses.replace(
            scores,
            worst_regret=dataclasses.replace(scores.worst_regret, converged=False),
            regret_message=diagnostics.label_warning(seen, _learning_dtype()),
        )
    effective_step = summaries.EffectiveStep(
        progress.probes.positions.tolist(), progress.probes.steps[:, entry.learner].tolist()
    )
    return dataclasses.replace(
        outcome,
        scores=scores,
        effective_step=effective_step,
        loss_ratio=_compute_loss_ratio(entry, progress),
        gradients=_check_gradients(entry, progress),
    )


def _compute_loss_ratio(entry: Entry, progress: Progress) -> float | None:
    """Divides a run's loss by its initial weights', unless such losses have no natural zero."""
    total, initial_total = progress.health.divergence.totals[:, entry.learner]
    if entry.model.score_loss and not measures.predicts(entry.model):
        return None
    if not (total > 0 and initial_total > 0):
        return None
    return float(f"{total / initial_total:.4g}")


def _check_gradients(entry: Entry, progress: Progress) -> summaries.GradientCheck | None:
    bound = entry.run.config.optimizer.gradient_bound
    largest = dynamic.get_max_gradient_norm(progress.run_states[entry.learner].opt_state)
    if entry.rule is None or bound is None or largest is None:
        return None
    return summaries.GradientCheck(bound, largest)


def _note_stop(setup: GroupSetup, entry: Entry, scores: Scores | None) -> Scores | None:
    """Tells a logged model's audit if the latest rows could not be checked."""
    source = setup.source
    if not (source.feeds and scores and scores.audit):
        return scores
    config = entry.run.config
    audit = verdict.with_backlog(scores.audit, checked=source.length or 0, waiting=source.waiting)
    cause = source.feeds.explain_stop(
        int(config.window),
        config.data.label_delay,
        source.usual_wait,
        dated=bool(source.schema.spacing),
    )
    if cause:
        audit = verdict.with_unchecked(audit, cause)
    return dataclasses.replace(scores, audit=audit)


def _learning_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def _list_notes(setup: GroupSetup) -> list[str]:
    notes = list(setup.source.notes)
    for run in setup.group.runs:
        for key, length in run.asked.items():
            rows = getattr(run.config, key)
            notes.append(f"{key} = {length} is taken as {rows:,} samples, at their usual spacing.")
    notes += _warn_of_early_lags(setup)
    unused_seeds = {
        entry.run.config.seed
        for entry in setup.entries
        if not (entry.model.is_random or entry.run.config.model.init_scale)
    }
    if len(unused_seeds) > 1:
        notes.append(_IDENTICAL_SEEDS)
    for entry in setup.entries:
        notes += entry.model.notes() + learners.list_notes(entry.rule, entry.model)
    for entry in setup.entries:
        notes += [summaries.WARNING + doubt for doubt in problems.list_warnings(entry.run.config)]
    for scope in setup.scopes:
        if scope.period:
            length = durations.describe(durations.seconds(scope.period))
            notes.append(f"For the baselines, one period is {length}.")
    for scope in setup.scopes:
        warning = scope.regret and streaming.describe_long_work(scope.regret, setup.source.length)
        if warning:
            notes.append(with_config_keys(warning))
    return list(dict.fromkeys(notes))


def _warn_of_early_lags(setup: GroupSetup) -> list[str]:
    schema = setup.source.schema
    if schema.automatic or schema.series:
        return []

    def rows_ago(lag: int | str) -> int:
        if isinstance(lag, str):
            return durations.delay_in_rows(lag, schema.spacing) + 1
        return lag

    soonest = durations.delay_in_rows(setup.group.config.data.label_delay, schema.spacing) + 1
    early = [str(lag) for lag in schema.lags if rows_ago(lag) < soonest]
    if not early:
        return []
    return [
        f"{summaries.WARNING}data.lags asks for labels that have not arrived ({', '.join(early)}). "
        f"The newest that has stands in, which is usually {soonest:,} samples old."
    ]


def _name_comparator(scope: metrics.Scope) -> str:
    if scope.regret is None:
        return "none (window loss only)"
    stated = scope.regret.comparator.stated
    if stated:
        return stated.describe()
    return "all weights"
