"""`Pipeline`: the step from a row to a prediction, and from its label to new weights.

The command, a stored run, `Live` and the estimators are shells over its three functions, so a row
gives the same numbers in all of them:

    state, pending, scores = pipeline.predict(state, rows, keep=True)
    state = pipeline.update(state, pending, labels, weights)
    state, outputs = pipeline.run(state, batch)    # Both, in the stream's order, through the scan.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import history as histories
from rolling_regret.pipeline import lags, one_row, outliers, peak, target
from rolling_regret.pipeline.features import FeatureMaker, Prepared
from rolling_regret.pipeline.label_queue import LabelQueue, Turn, WaitingRow
from rolling_regret.pipeline.learner import Scorer, SingleLearner, Trainer
from rolling_regret.pipeline.state import Learner, Other, PipelineState
from rolling_regret.scan import driver
from rolling_regret.scan.step import Outputs

AnyScorer = TypeVar("AnyScorer", bound=Scorer)
AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


class Pending(NamedTuple):
    """What `update` needs of a row that was predicted.

    Attributes:
        features: The row as it was scored.
        units: What its label is to be expressed in.
        key: What the history knows it by.
        number: Its place in the stream.
        arrived: The number of the first row whose label had not arrived when it was scored.
    """

    features: chunks.Row
    units: target.Units
    key: histories.RowKey
    number: int
    arrived: int


class RunOutputs(NamedTuple):
    """What `run` gives for a batch of n rows.

    Attributes:
        batch: The rows with their scaled features, and their true labels and weights.
        outputs: Each learner's predictions, and its losses on those labels, in the user's units.
        comparator_rows: The rows on which regret against fixed weights is measured.
        raw_features: The features before scaling, of the rows whose weight is not 0.
        past: Each row's local time, and how many labels were outstanding.
        clipped: Which rows were clipped or discounted for learning, and `clipped_batch` the rows
            after clipping, in the user's units.
        learnt: The rows as the learners saw them, and `learner_outputs` their outputs on those.
            They show whether learning is sound, and are no measure of a prediction.
    """

    batch: Batch
    outputs: list[Outputs]
    comparator_rows: Batch
    raw_features: chunks.Rows
    past: lags.Past
    clipped: np.ndarray
    clipped_batch: Batch
    learnt: Batch
    learner_outputs: list[Outputs]


class _Transformed(NamedTuple):
    """The state after one label; that label once clipped, and as it is learnt; and its weight."""

    state: target.TargetState
    label: float
    learnt: target.Values
    weight: float


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The fixed part of the step. All that changes is in a `PipelineState`."""

    features: FeatureMaker
    clipper: outliers.Clipper
    transform: target.Transform

    @staticmethod
    def of(schema: Schema, config: Config, needs_unit_labels: bool = False) -> "Pipeline":
        """Makes the pipeline that a config asks for, on data with this schema."""
        transform = target.choose_transform(schema, config, needs_unit_labels)
        maker = FeatureMaker(
            schema,
            transform,
            scale=config.data.scale or "none",
            intercept=config.model.intercept,
            delay=config.data.label_delay,
        )
        clips = bool(config.data.clip_labels)
        clips_labels = clips and not schema.classes and target.can_clip_labels(config)
        clipper = outliers.Clipper(clips_labels, clips, transform.limits_series)
        return Pipeline(maker, clipper, transform)

    def init(self, learner: Other) -> PipelineState[Other]:
        """Returns the state before any row."""
        scaler = self.features.init_scaler()
        return PipelineState(
            position=0,
            scaler=scaler,
            history=histories.History(),
            target=self.transform.init(),
            queue=LabelQueue(scaler.width + scaler.intercept),
            learner=learner,
        )

    def predict(
        self, state: PipelineState[AnyScorer], rows: Batch | one_row.Event, *, keep: bool = False
    ) -> tuple[PipelineState[AnyScorer], list[Pending], np.ndarray]:
        """Scores the rows that come next, which may be in any order. No weights change.

        Each row is scored as `run` would score it next: after the waiting labels that are due by
        its time, and scaled by the rows so far and itself.

        Args:
            state: The state so far. It stays valid.
            rows: A batch whose labels are NaN, or one event.
            keep: Whether the rows join the stream, and wait for `update`.

        Returns:
            The state, which has changed only if the rows are kept; a `Pending` for each kept row;
            and the scores in the user's units: `(n, classes or outputs)`, without n for an event.
        """
        if isinstance(rows, one_row.Event):
            return self._predict_event(state, rows, keep)
        if not rows.size:
            empty = np.zeros((0, state.queue.width))
            return state, [], state.learner.score_rows(empty, state.queue, 0)

        order = self.features.order_by_time(state.history, rows)
        rows = rows.take(order)
        after, prepared = self.features.prepare(state, rows, in_sequence=keep)
        numbers = state.position + np.arange(rows.size)
        scores = self._score_batch(state, prepared)
        scores = self.transform.inverse(prepared.units, scores)
        given_order = np.argsort(order)
        if not keep:
            return state, [], scores[given_order]
        pending = [
            Pending(
                chunks.row_of(prepared.features, index),
                prepared.units.take(index),
                histories.RowKey(rows.series_or_zeros[index], prepared.past.numbers[index]),
                int(numbers[index]),
                int(prepared.arrived[index]),
            )
            for index in given_order
        ]
        return after, pending, scores[given_order]

    def update(
        self,
        state: PipelineState[SingleLearner],
        pending: Sequence[Pending],
        labels: np.ndarray,
        weights: np.ndarray,
    ) -> PipelineState[SingleLearner]:
        """Learns at once from the labels of rows that `predict` kept. Any order will do.

        Labels of earlier rows that still wait for the run's delay are learnt first. The old state
        may not be used again, unless this raises an `InputError`.
        """
        learner = state.learner.fork()
        for row, label, weight in zip(pending, labels, weights.tolist(), strict=True):
            seen = state.target
            if labels.ndim == 1:
                seen, label, learnt, weight = self._transform_label(
                    seen, row.key.series, row.units, label.item(), weight
                )
            else:
                learnt = self.transform.forward(row.units, label)
            weight = state.scaler.discount(row.features, weight)
            due = state.queue.count_due(row.number)
            if due:
                learner.learn_due(state.queue, due)
            learner.learn_row(row.features, learnt, weight)
            history = histories.set_label(state.history, row.key, label)
            queue = state.queue.drop(due)
            state = PipelineState(state.position, state.scaler, history, seen, queue, learner)
        return state

    def forget(self, state: PipelineState[Learner], pending: Pending) -> PipelineState[Learner]:
        """Gives up on a kept row whose label will never come."""
        return state._replace(history=histories.forget_row(state.history, pending.key))

    def run(
        self, state: PipelineState[AnyTrainer], batch: Batch
    ) -> tuple[PipelineState[AnyTrainer], RunOutputs]:
        """Scores each of at least one row, and learns from it once its label has arrived.

        The old state may not be used again, unless its learner raises an `InputError`.
        """
        clipped = self.clipper.clip(state.target.clipping, batch, state.position)
        seen = state.target._replace(clipping=clipped.state)
        after, prepared = self.features.prepare(state._replace(target=seen), clipped.batch)
        labels = self.transform.forward(prepared.units, clipped.batch.labels)
        if clipped.batch.weights is not None and not self.transform.keeps_losses:
            labels = np.where(clipped.batch.weights > 0, np.transpose(labels), 0).T
        learnt = Batch(prepared.features, np.asarray(labels), clipped.batch.weights)
        discounted = state.scaler.find_discounted(prepared.features)
        if discounted.any():
            weights = learnt.weights_or_ones * np.where(discounted, peak.DISCOUNT, 1)
            learnt = learnt._replace(weights=weights)
        outstanding = prepared.past.outstanding
        if not state.learner.models:  # Only logs are judged, and nobody waits for a label.
            outstanding = np.zeros_like(outstanding)
        queue, turn = state.queue.interleave(learnt, state.position, outstanding)
        learner, learner_outputs = _play(state.learner, turn, clipped.state.restart_at)

        true = batch._replace(features=prepared.features)
        if isinstance(prepared.units.is_judged, np.ndarray):
            true = true._replace(weights=true.weights_or_ones * prepared.units.is_judged)
        was_clipped = clipped.outliers | discounted
        rescoring = target.Rescoring(self.transform, prepared.units, learnt, true, was_clipped)
        outputs = RunOutputs(
            batch=true,
            outputs=list(map(rescoring.restore, learner.models, learner_outputs)),
            comparator_rows=self.transform.comparator_rows(prepared.units, true),
            raw_features=prepared.raw_features,
            past=prepared.past,
            clipped=was_clipped,
            clipped_batch=clipped.batch._replace(weights=true.weights),
            learnt=learnt,
            learner_outputs=learner_outputs,
        )
        return after._replace(queue=queue, learner=learner), outputs

    def run_event(
        self, state: PipelineState[SingleLearner], event: one_row.Event, label: float, weight: float
    ) -> PipelineState[SingleLearner]:
        """Does what `run` does for one event with a positive weight, and gives no outputs."""
        seen, label, learnt, weight = self._transform_label(
            event.target, event.series, event.units, label, weight
        )
        weight = state.scaler.discount(event.features, weight)
        queue = state.queue
        if event.outstanding_after or queue.size:
            queue = queue.push(WaitingRow(event.features, learnt, weight, state.position))
            due = queue.count_due(state.position + 1 - event.outstanding_after)
            if due:
                state.learner.learn_due(queue, due)
                queue = queue.drop(due)
        else:
            state.learner.learn_row(event.features, learnt, weight)
        scaler, history = one_row.add_event(state, event, label)
        return PipelineState(state.position + 1, scaler, history, seen, queue, state.learner)

    def _transform_label(
        self,
        seen: target.TargetState,
        series: float,
        units: target.Units,
        label: float,
        weight: float,
    ) -> _Transformed:
        """Clips and transforms one label, unless its weight is 0."""
        if not weight:
            return _Transformed(seen, label, 0.0, weight)
        clipping, label, weight = self.clipper.clip_row(seen.clipping, series, label, weight)
        if clipping is not seen.clipping:
            seen = seen._replace(clipping=clipping)
        return _Transformed(seen, label, self.transform.forward(units, label), weight)

    def _predict_event(
        self, state: PipelineState[AnyScorer], event: one_row.Event, keep: bool
    ) -> tuple[PipelineState[AnyScorer], list[Pending], np.ndarray]:
        queue = state.queue
        arrived = state.position - event.outstanding
        due = queue.count_due(arrived) if queue.size else 0
        scores = state.learner.score_row(event.features, queue, due)
        scores = self.transform.inverse(event.units, scores)
        if not keep:
            return state, [], scores
        scaler, history = one_row.add_event(state, event, self.features.unknown_labels(1)[0])
        after = state._replace(
            position=state.position + 1, scaler=scaler, history=history, target=event.target
        )
        key = histories.RowKey(
            event.series, event.row.timestamps[histories.NUMBER] if event.row else 0.0
        )
        return after, [Pending(event.features, event.units, key, state.position, arrived)], scores

    def _score_batch(self, state: PipelineState[AnyScorer], prepared: Prepared) -> np.ndarray:
        """Scores each stretch of rows for which the same waiting labels are due."""
        due = state.queue.count_each_due(prepared.arrived)
        starts = np.flatnonzero(np.diff(due, prepend=-1))
        stretches = map(slice, starts, [*starts[1:], None])
        return np.concatenate(
            [
                state.learner.score_rows(prepared.features[rows], state.queue, int(due[rows.start]))
                for rows in stretches
            ]
        )


def _play(trainer: AnyTrainer, turn: Turn, restart_at: int) -> tuple[AnyTrainer, list[Outputs]]:
    """Plays a turn. The learners start again once the label of the row `restart_at` has arrived."""
    if restart_at < 0 or restart_at not in turn.numbers:
        return trainer.play(turn)
    arrival = np.flatnonzero(turn.learn)[turn.numbers.searchsorted(restart_at)]
    cut = int(np.min(turn.scored[turn.scored > arrival], initial=turn.rows.size))
    before = turn.take(0, cut)
    after = turn.take(cut, turn.rows.size)
    parts = []
    if len(before.scored):
        trainer, outputs = trainer.play(before)
        parts.append(outputs)
    trainer = trainer.restart()
    if len(after.scored):
        trainer, outputs = trainer.play(after)
        parts.append(outputs)
    return trainer, [driver.concatenate_outputs(own) for own in zip(*parts, strict=True)]
