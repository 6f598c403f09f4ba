"""A group while it runs: each chunk is prepared, learnt and scored. It writes no file."""

from typing import Any, NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, errors, serialise
from rolling_regret.data import checksums
from rolling_regret.data.batch import Batch
from rolling_regret.experiment import capacity, outcomes, training
from rolling_regret.experiment.setup import Entry, Setup
from rolling_regret.metrics import base, diagnostics, measures, scores
from rolling_regret.monitoring import logged_scores
from rolling_regret.pipeline import lags, preprocessing, problems
from rolling_regret.regret import windows
from rolling_regret.scan import step, sweep
from rolling_regret.scan.state import RunState
from rolling_regret.serving.pipeline import Predictor
from rolling_regret.workdir import records


class Abandoned(BaseException):
    """Ends the work in hand, from a callback. Like Ctrl-C, it is no error for others to catch."""


class GroupState(NamedTuple):
    """All but the learners' own states. Its leaves' paths are the names in a checkpoint."""

    features: preprocessing.FeatureState
    training: training.TrainingState
    diagnostics: diagnostics.DiagnosticsState
    metrics: list[dict[str, Any]]


class Snapshot(NamedTuple):
    """What is saved together. It follows on from sample `since`, and `series` has only new rows."""

    since: int
    checkpoint: records.Checkpoint
    series: list[base.Series]
    models: dict[int, Predictor]


def init(setup: Setup) -> GroupState:
    """The state before any sample."""
    return GroupState(
        setup.preprocessor.init(),
        training.init(len(setup.members)),
        diagnostics.DiagnosticsState(),
        [{name: metric.init() for name, metric in each.items()} for each in setup.metrics],
    )


def update(
    setup: Setup, learners: sweep.Sweep, state: GroupState, given: Batch
) -> tuple[GroupState, list[base.Series]]:
    """Advances the learners by one of the source's chunks, and gives the windows that it ends."""
    raw, first, schema = given.chunk, state.training.position, setup.source.schema
    timing = {"offset": given.utc_offset, "known": given.label_time}
    timing |= {"series": given.series, "skipped": given.skipped}
    times = lags.Times(given.time, **{x: y for x, y in timing.items() if y is not None})
    logged = [np.asarray(given.logged)[:, columns] for columns in schema.logged_models]
    logged = [1 - x if model in schema.logged_first else x for model, x in enumerate(logged)]
    logged = [x if x.shape[1] > 1 else x[:, 0] for x in logged]
    for model in {entry.model for entry in setup.entries}:
        problems.check_samples(model, raw, first)
    features, prepared, chunk = setup.preprocessor.update(state.features, raw, times)
    past = prepared.clock, prepared.outstanding
    logs = (x for x in setup.entries if x.run.logged is not None)
    of_logs = [_logged_outputs(entry, logged, chunk, first) for entry in logs]
    learnt = (chunk[0], setup.preprocessor.learnt(chunk[1], prepared.unit), *chunk[2:])
    trained, outputs = training.update(setup, learners, state.training, learnt, *past)
    if setup.preprocessor.is_sized:  # Scores, and regret, are in the labels' own units.
        each = zip(setup.members, outputs, strict=True)
        outputs = [_unsized(x.model, own, learnt, chunk, prepared.unit) for x, own in each]
        chunk = (chunks.rows_times(chunk[0], prepared.unit), *chunk[1:])
    outputs += of_logs
    states, series = [], []
    for scope, (own, before) in enumerate(zip(setup.metrics, state.metrics, strict=True)):
        scored = [outputs[entry.learner] for entry in setup.entries if entry.scope == scope]
        samples = base.Samples(
            Batch.from_chunk(chunk), scored, *past, times, prepared.raw, first, prepared.base
        )
        found = {name: own[name].update(before[name], samples) for name in before}
        states.append({name: after for name, (after, _) in found.items()})
        series += [x for _, settled in found.values() for x in settled if len(x.starts)]
    seen = (prepared.raw, chunk[1]), prepared.features, features.scaler.scale
    return GroupState(
        features, trained, diagnostics.update(state.diagnostics, *seen), states
    ), series


def results(
    setup: Setup, state: GroupState, effort: base.Effort
) -> tuple[dict[int, scores.Scores], list[base.Series]]:
    """The scores of the runs that have seen a window, and the windows that are not final yet."""
    found, series = {}, []
    for scope, own, states in zip(setup.scopes, setup.metrics, state.metrics, strict=True):
        if state.training.position >= scope.window + int(scope.config.burn_in):
            parts = [own[name].result(states[name], effort) for name in states]
            series += [x for _, unsettled in parts for x in unsettled]
            for run, *fields in zip(scope.runs, *(x for x, _ in parts), strict=True):
                found[run.index] = scores.Scores.of(fields)
    return found, series


def _unsized(
    model: Any, outputs: step.Outputs, learnt: chunks.Chunk, chunk: chunks.Chunk, unit: np.ndarray
) -> step.Outputs:
    """What a learner gave on labels in their series' units, as it is for the chunk's own."""
    predictions = unit * outputs.predictions
    losses = logged_scores.losses_of(model, predictions[:, None], *chunk[1:])
    if getattr(model, "penalised", False):
        fit = logged_scores.losses_of(model, outputs.predictions[:, None], *learnt[1:])
        losses = losses + (outputs.losses - fit)
    return step.Outputs(losses, predictions)


def _logged_outputs(
    entry: Entry, logged: list[np.ndarray], chunk: chunks.Chunk, first: int
) -> step.Outputs:
    """As a learner gives them, with the scores as `aux`."""
    assert entry.run.logged is not None
    model = logged_scores.check_model(entry.model)
    try:
        found = logged_scores.scores_of(model, logged[entry.run.logged], first)
    except errors.InputError as error:
        raise errors.InputError(f"In the {entry.run.learner}: {error}") from None
    losses = logged_scores.losses_of(model, found, *chunk[1:])
    return step.Outputs(losses, logged_scores.predictions_of(model, found), found)


class RunningGroup:
    """A shell around a group's state and its learners, from the start or from a checkpoint."""

    def __init__(self, setup: Setup, saved: records.Checkpoint | None) -> None:
        self._state, states = init(setup), [member.state for member in setup.members]
        if saved:
            states = serialise.from_arrays(saved.arrays, states, "learners")
            self._state = _restored(self._state, saved.arrays)
        # Of the initial states, only the weights are needed from here on.
        lean = [x._replace(state=x.state._replace(opt_state=None)) for x in setup.members]
        self._setup = setup._replace(members=lean)
        self._sweep = self._sweep_of(states)
        self._unsaved: list[base.Series] = []
        self._started_at = self.saved_at = self.position

    @property
    def position(self) -> int:
        """The number of samples so far."""
        return self._state.training.position

    @property
    def unsaved_values(self) -> int:
        """The number of the curves' values that wait for the next snapshot."""
        return sum(x.size for series in self._unsaved for x in series.columns.values())

    def update(self, raw: Batch) -> list[base.Series]:
        """Takes the next samples, and gives the windows and periods that they end.

        If the solves are `Abandoned`, the group is as it was. After any other error, only the last
        checkpoint can be gone on from.
        """
        if self.position == self._started_at:  # Only now is the size of a row known.
            capacity.check(self._setup.budget, raw.features)
        # The learners go first and are overwritten, so they are copied if solves may follow.
        before = self._sweep.states() if self._reaches_solves(raw.size) else []
        try:
            self._state, series = update(self._setup, self._sweep, self._state, raw)
        except Abandoned:
            del self._sweep  # Its memory is needed for the next.
            self._sweep = self._sweep_of(before)
            raise
        self._unsaved += series
        return series

    def describe(self) -> records.DataDescription:
        """What was understood of the data, and what is compared with what."""
        return outcomes.description(self._setup, self._state.features, self._state.diagnostics)

    def snapshot(self, effort: base.Effort, seen: checksums.Seen, *, complete: bool) -> Snapshot:
        """The state and the results so far. If it is `Abandoned`, nothing has changed."""
        setup, state, trained = self._setup, self._state, self._state.training
        found, unsettled = results(setup, state, effort)
        if self.position and self.position not in trained.probes[:, 0]:
            # Only for the summary, so that the stored probes do not depend on when saves were.
            trained = training.probed(setup, self._sweep, trained)
        metadata = records.CheckpointMetadata(
            group=setup.group.index,
            runs={
                x.run.index: outcomes.outcome(
                    setup, x, trained, state.diagnostics, found.get(x.run.index)
                )
                for x in setup.entries
            },
            learners={x.run.index: x.learner for x in setup.entries},
            data=self.describe(),
            schema=setup.source.schema,
            samples=self.position,
            complete=complete,
            checksums=seen.marks,
            batches=seen.batches,
            files=setup.source.files,
        )
        arrays = serialise.to_arrays(state) | serialise.to_arrays(self._sweep.states(), "learners")
        params = jax.device_get(self._sweep.params())
        models = {
            x.run.index: Predictor(
                x.pipeline,
                state.features,
                *x.model.export(params[x.learner]),
                measures.link_of(x.model),
            )
            for x in setup.entries
            if x.run.logged is None
        }
        series, since = base.merged(self._unsaved + unsettled), self.saved_at
        self._unsaved, self.saved_at = [], self.position
        return Snapshot(since, records.Checkpoint(metadata, arrays), series, models)

    def _sweep_of(self, states: list[RunState]) -> sweep.Sweep:
        pairs = zip(self._setup.members, states, strict=True)
        return sweep.Sweep([member._replace(state=state) for member, state in pairs])

    def _reaches_solves(self, count: int) -> bool:
        """Whether so many more samples complete a segment whose regret may need solves."""

        def segments(samples: int, window: int) -> int:
            return max(samples - window + 1, 0) // windows.starts_per_segment(window)

        return any(
            segments(self.position + count, x.window) > segments(self.position, x.window)
            for x in self._setup.scopes
            if x.regret and not x.regret.comparator.closed_form
        )


def _restored(like: GroupState, arrays: serialise.Arrays) -> GroupState:
    """A metric that a workdir began without is left out, as it has missed the samples so far."""
    stored = {tuple(name.split("/")[:2]) for name in serialise.under("metrics", arrays)}
    kept = [
        {name: state for name, state in states.items() if (str(scope), name) in stored}
        for scope, states in enumerate(like.metrics)
    ]
    return serialise.from_arrays(arrays, like._replace(metrics=kept))
