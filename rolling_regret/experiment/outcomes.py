"""What a group's state says of its data and of each run, as the records that a workdir stores."""

import dataclasses

import jax
import numpy as np

from rolling_regret._core import durations
from rolling_regret.data.readers import transforms
from rolling_regret.experiment import training
from rolling_regret.experiment.setup import Entry, Setup
from rolling_regret.metrics import base, diagnostics, divergence, measures
from rolling_regret.metrics import scores as scores_lib
from rolling_regret.pipeline import learners, preprocessing, problems
from rolling_regret.regret import tracking
from rolling_regret.workdir import records

_DISORDERED = "rows out of order in time, each taken to be as late as the latest before it"
_IDENTICAL_SEEDS = (
    f"{records.WARNING}the seeds give identical runs, as they see the same samples from zero "
    "weights. Set model.init_scale; or leave data.seed unset, and for a file set data.shuffle."
)
# The batch size can only set where chunks end.
_NOT_OF_THE_DATA = {"seed", "data.seed", "batch_size", "learners", "step_sizes"}


def description(
    setup: Setup, features: preprocessing.FeatureState, seen: diagnostics.DiagnosticsState
) -> records.DataDescription:
    """What was understood of the data, and what is compared with what."""
    source, schema, scaler = setup.source, setup.source.schema, features.scaler
    counts = {
        **source.counts,
        transforms.MISSING: setup.preprocessor.missing(features),
        transforms.CLIPPED: features.clipped,
        _DISORDERED: features.history.disordered,
    }
    return records.DataDescription(
        name=source.name,
        format=source.format,
        rows=source.length,
        features=schema.num_features,
        target=schema.target,
        classes=list(schema.classes) if schema.classes else None,
        loss=list(dict.fromkeys(entry.model.loss_name for entry in setup.entries)),
        scale=scaler.scale,
        comparator=list(dict.fromkeys(map(_comparator_name, setup.scopes))),
        notes=_notes(setup),
        counts={what: count for what, count in counts.items() if count},
        column_warnings=diagnostics.column_warnings(seen, scaler, schema) or None,
        label_warning=diagnostics.label_warning(seen, _learning_dtype()),
        label_note=schema.label_note,
        leak=schema.leak,
        outputs=schema.outputs,
        spacing=schema.spacing,
        reads=sorted(source.reads & set(setup.group.config.settings()) - _NOT_OF_THE_DATA) or None,
    )


def outcome(
    setup: Setup,
    entry: Entry,
    trained: training.TrainingState,
    seen: diagnostics.DiagnosticsState,
    scores: scores_lib.Scores | None,
) -> records.Outcome:
    """How a run has done so far. One that has diverged keeps no scores."""
    config, model, weighted = entry.run.config, entry.model, setup.source.schema.weighted
    measure = measures.of(model)
    known = records.Outcome(
        samples=trained.position,
        loss=model.loss_name,
        comparator=_comparator_name(setup.scopes[entry.scope]),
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
        return dataclasses.replace(known, scores=scores, logged=True)
    if (diverged_at := int(trained.divergence.diverged_at[entry.learner])) != divergence.NEVER:
        times = trained.diverged_on
        date = None if times is None else durations.dates(times[entry.learner])[0]
        return dataclasses.replace(
            known, status="diverged", diverged_at=diverged_at, diverged_on=date
        )
    if scores and scores.worst_regret and diagnostics.underflows(seen, _learning_dtype()):
        scores = dataclasses.replace(
            scores,
            worst_regret=dataclasses.replace(scores.worst_regret, converged=False),
            regret_message=diagnostics.label_warning(seen, _learning_dtype()),
        )
    samples, steps = trained.probes[:, 0].astype(np.int64), trained.probes[:, 1 + entry.learner]
    effective_step = records.EffectiveStep(samples.tolist(), steps.tolist())
    return dataclasses.replace(known, scores=scores, effective_step=effective_step)


def _learning_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def _notes(setup: Setup) -> list[str]:
    entries, stream = setup.entries, setup.source
    unused_seeds = {
        x.run.config.seed
        for x in entries
        if not (x.model.is_random or x.run.config.model.init_scale)
    }
    of_times = (
        f"{key} = {length} is taken as {getattr(run.config, key):,} samples, at their usual "
        "spacing."
        for run in setup.group.runs
        for key, length in run.asked.items()
    )
    long = (tracking.forewarning(x.regret, stream.length) for x in setup.scopes if x.regret)
    notes = [
        *stream.notes,
        *of_times,
        *_lag_notes(setup),
        *([_IDENTICAL_SEEDS] if len(unused_seeds) > 1 else []),
        *(note for x in entries for note in x.model.notes() + learners.notes(x.rule, x.model)),
        *(records.WARNING + doubt for x in entries for doubt in problems.warnings(x.run.config)),
        *(f"For the baselines, one period is {x.period}." for x in setup.scopes if x.period),
        *map(scores_lib.with_config_keys, filter(None, long)),
    ]
    return list(dict.fromkeys(notes))


def _lag_notes(setup: Setup) -> list[str]:
    schema = setup.source.schema
    soonest = durations.delay_in_rows(setup.group.config.data.label_delay, schema.spacing) + 1
    early = [
        str(lag)
        for lag in schema.lags
        if (durations.delay_in_rows(lag, schema.spacing) + 1 if isinstance(lag, str) else lag)
        < soonest
    ]
    note = (
        f"{records.WARNING}data.lags asks for labels that have not arrived ({', '.join(early)}). "
        f"The newest that has stands in, which is usually {soonest:,} samples old."
    )
    return [note] if early and not (schema.automatic or schema.series) else []


def _comparator_name(scope: base.Scope) -> str:
    if scope.regret is None:
        return "none (window loss only)"
    stated = scope.regret.comparator.stated
    return stated.describe() if stated else "all weights"
