"""A group of runs while it runs: each batch goes through the pipeline, and then the metrics.

It writes no file.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax

from rolling_regret._core import serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.batch import Batch
from rolling_regret.experiment import capacity, logged_models, sources, summarising, training
from rolling_regret.experiment.setup import GroupSetup
from rolling_regret.metrics import base as metrics
from rolling_regret.metrics import diagnostics, divergence
from rolling_regret.metrics.scores import CurveSummary, Scores
from rolling_regret.pipeline import problems
from rolling_regret.pipeline import state as pipeline_state
from rolling_regret.regret import windows
from rolling_regret.scan.state import RunState
from rolling_regret.scan.sweep import Sweep
from rolling_regret.serving.predictor import Predictor
from rolling_regret.workdir import summaries


class Abandoned(BaseException):
    """Ends the work in hand, from a callback. Like Ctrl-C, it is no error for others to catch."""


@serialise.stored("health", "diagnostics", "metrics")
class Measurements(NamedTuple):
    """What has been measured of a group so far. `metrics` has each scope's states, by name."""

    health: training.HealthState
    diagnostics: diagnostics.DiagnosticsState
    metrics: list[dict[str, PyTree]]


class GroupState(NamedTuple):
    """The state of a group's pipeline, with its learners, and what has been measured."""

    pipeline: pipeline_state.PipelineState[training.SweepTrainer]
    measured: Measurements


class Snapshot(NamedTuple):
    """What is saved together. It follows on from row `since`, and `series` has only new windows."""

    since: int
    checkpoint: summaries.Checkpoint
    series: list[metrics.Series]
    models: dict[int, Predictor]


def update(
    setup: GroupSetup, state: GroupState, batch: Batch
) -> tuple[GroupState, list[metrics.Series]]:
    """Advances a group by one batch, and gives the windows that it ends."""
    first = state.pipeline.position
    for model in {entry.model for entry in setup.entries}:
        problems.check_rows(model, batch, first)
    of_logs = logged_models.score_all(setup, batch, first)
    pipeline, step = setup.pipeline.run(state.pipeline, batch)
    health, of_learners = training.watch_health(setup, state.measured.health, step, first)
    outputs = of_learners + of_logs

    metric_states = []
    series = []
    for scope, (own, before) in enumerate(zip(setup.metrics, state.measured.metrics, strict=True)):
        samples = metrics.Samples(
            batch=step.batch,
            outputs=[outputs[entry.learner] for entry in setup.entries if entry.scope == scope],
            clock=step.past.clock,
            outstanding=step.past.outstanding,
            raw=step.raw_features,
            first=first,
            comparator_rows=step.comparator_rows,
            clipped=step.clipped,
            clipped_batch=step.clipped_batch,
            learnt=step.learnt,
        )
        after = {}
        for name, metric in own.items():
            after[name], ended = metric.update(before[name], samples)
            series += [each for each in ended if len(each.starts)]
        metric_states.append(after)

    seen = diagnostics.update(
        state.measured.diagnostics, step.raw_features, step.learnt, pipeline.scaler.scale
    )
    return GroupState(pipeline, Measurements(health, seen, metric_states)), series


def compute_scores(
    setup: GroupSetup, state: GroupState, effort: metrics.Effort
) -> tuple[dict[int, Scores], list[metrics.Series]]:
    """Gives the scores of the runs that have seen a window, and the windows that are not final."""
    scores = {}
    series = []
    for scope, own, states in zip(setup.scopes, setup.metrics, state.measured.metrics, strict=True):
        if state.pipeline.position < scope.window + int(scope.config.burn_in):
            continue
        fields_by_metric = []
        for name, metric in own.items():
            fields, unfinished = metric.result(states[name], effort)
            fields_by_metric.append(fields)
            series += unfinished
        for run, *fields_of_run in zip(scope.runs, *fields_by_metric, strict=True):
            scores[run.index] = Scores.of(fields_of_run)
    return scores, series


def _find_stored_metrics(
    setup: GroupSetup, saved: summaries.Checkpoint
) -> list[dict[str, metrics.Metric]]:
    """Leaves out the metrics that a checkpoint has nothing of, as they missed its rows."""

    def is_stored(scope: int, name: str) -> bool:
        folder = f"metrics/{scope}/{name}"  # A state that is one array has just this name.
        return folder in saved.arrays or bool(serialise.under(folder, saved.arrays))

    return [
        {name: metric for name, metric in own.items() if is_stored(scope, name)}
        for scope, own in enumerate(setup.metrics)
    ]


class RunningGroup:
    """A shell around a group's state, from the start or from a checkpoint.

    Attributes:
        saved_at: The position of the last snapshot.
    """

    def __init__(
        self,
        setup: GroupSetup,
        saved: summaries.Checkpoint | None,
        regret_curves: Mapping[int, CurveSummary] | None = None,
    ) -> None:
        """Takes, by run, any regret curves that were stored with the checkpoint."""
        if saved:
            setup = setup._replace(metrics=_find_stored_metrics(setup, saved))
        run_states = [member.state for member in setup.members]
        probes = training.init_probes(len(setup.members))
        pipeline = setup.pipeline.init(None)
        measured = Measurements(
            training.HealthState(divergence.init(len(setup.members))),
            diagnostics.DiagnosticsState(),
            [{name: metric.init() for name, metric in own.items()} for own in setup.metrics],
        )
        if saved:
            run_states = serialise.from_arrays(saved.arrays, run_states, "learners")
            probes = serialise.from_arrays(saved.arrays, probes, "probes")
            pipeline = pipeline_state.from_arrays(saved.arrays, pipeline)
            measured = serialise.from_arrays(saved.arrays, measured)
        # Of the initial states, only the weights are needed from here on.
        lean = [each._replace(state=each.state._replace(opt_state=None)) for each in setup.members]
        self._setup = setup._replace(members=lean)
        sweep = self._start_sweep(run_states)
        trainer = training.SweepTrainer(self._setup, sweep, pipeline.position, probes)
        self._state = GroupState(pipeline_state.with_learner(pipeline, trainer), measured)
        self._unsaved: list[metrics.Series] = []
        self._started_at = self.saved_at = self.position
        self._regret_curves = dict(regret_curves or {})  # They hold until there are more rows.

    @property
    def lacks_regret_curves(self) -> bool:
        """Whether regret curves are wanted, and those of the rows so far are yet to be found."""
        is_wanted = any(scope.config.regret.every_length for scope in self._setup.scopes)
        return is_wanted and not self._regret_curves

    @property
    def position(self) -> int:
        """The number of rows so far."""
        return self._state.pipeline.position

    @property
    def unsaved_values(self) -> int:
        """The number of the curves' values that wait for the next snapshot."""
        return sum(column.size for series in self._unsaved for column in series.columns.values())

    def update(self, batch: Batch) -> list[metrics.Series]:
        """Takes the next rows, and gives the windows and periods that they end.

        If the solves are `Abandoned`, the group is as it was. After any other error, only the last
        checkpoint can be gone on from.
        """
        if self.position == self._started_at:  # Only now is the size of a row known.
            capacity.check(self._setup.budget, batch.features)
        # The learners go first and are overwritten, so they are copied if solves may follow.
        trainer = self._state.pipeline.learner
        before = trainer.sweep.states() if self._reaches_solves(batch.size) else []
        try:
            self._state, series = update(self._setup, self._state, batch)
        except Abandoned:
            trainer = trainer._replace(sweep=self._start_sweep(before))
            pipeline = self._state.pipeline._replace(learner=trainer)
            self._state = self._state._replace(pipeline=pipeline)
            raise
        self._unsaved += series
        self._regret_curves = {}
        return series

    def describe(self) -> summaries.DataDescription:
        """Says what was understood of the data, and what is compared with what."""
        state = self._state
        return summarising.describe_data(self._setup, state.pipeline, state.measured.diagnostics)

    def snapshot(self, effort: metrics.Effort, seen: sources.Seen, *, complete: bool) -> Snapshot:
        """Gives the state and the results so far. If it is `Abandoned`, nothing has changed."""
        setup = self._setup
        state = self._state
        trainer = state.pipeline.learner
        scores, unfinished = compute_scores(setup, state, effort)
        for run, curve in self._regret_curves.items():
            scores[run] = dataclasses.replace(scores[run], regret_curve=curve)
        # This probe is only for the summary, so that stored ones do not depend on when saves were.
        shown = trainer
        if self.position and self.position not in trainer.probes.positions:
            shown = trainer.probe()
        run_states = trainer.sweep.states()
        progress = summarising.Progress(
            self.position,
            state.measured.health,
            shown.probes,
            state.measured.diagnostics,
            run_states,
        )
        metadata = summaries.CheckpointMetadata(
            group=setup.group.index,
            runs={
                entry.run.index: summarising.describe_run(
                    setup, entry, progress, scores.get(entry.run.index)
                )
                for entry in setup.entries
            },
            learners={entry.run.index: entry.learner for entry in setup.entries},
            data=self.describe(),
            schema=setup.source.schema,
            samples=self.position,
            complete=complete,
            checksums=seen.checksums.marks,
            batches=seen.checksums.batches,
            files=setup.source.files,
            digests=setup.source.digests,
            ends=seen.ends,
        )
        arrays = pipeline_state.to_arrays(state.pipeline) | serialise.to_arrays(state.measured)
        arrays |= serialise.to_arrays({"learners": run_states, "probes": trainer.probes})
        params = jax.device_get(trainer.sweep.params())
        models = {
            entry.run.index: Predictor.of(
                entry.spec, state.pipeline, entry.model, params[entry.learner]
            )
            for entry in setup.entries
            if entry.run.logged is None
        }
        series = metrics.merge_series(self._unsaved + unfinished)
        snapshot = Snapshot(self.saved_at, summaries.Checkpoint(metadata, arrays), series, models)
        self._unsaved = []
        self.saved_at = self.position
        return snapshot

    def _start_sweep(self, states: list[RunState]) -> Sweep:
        pairs = zip(self._setup.members, states, strict=True)
        return Sweep([member._replace(state=state) for member, state in pairs])

    def _reaches_solves(self, count: int) -> bool:
        """Whether so many more rows complete a segment whose regret may need solves."""

        def count_segments(rows: int, window: int) -> int:
            return max(rows - window + 1, 0) // windows.starts_per_segment(window)

        return any(
            count_segments(self.position + count, scope.window)
            > count_segments(self.position, scope.window)
            for scope in self._setup.scopes
            if scope.regret and not scope.regret.comparator.closed_form
        )
