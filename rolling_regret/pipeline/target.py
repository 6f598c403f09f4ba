"""The target's transform: from the user's labels to what a learner sees, and back.

No other file applies or undoes it. A `Transform` expresses each label, once outliers have been
clipped, in its row's `Units`. Those come only from labels that had arrived. All of this serves
learning alone: `Rescoring` scores the true labels.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.pipeline import label_size, links, outliers, series_scale
from rolling_regret.pipeline.forecasts import Forecaster, ForecastState
from rolling_regret.pipeline.lags import Length, Past, RowPast
from rolling_regret.scan.step import Outputs

Values: TypeAlias = float | np.ndarray  # Of one row, or of many on the first axis.

_RESIDUAL_LOSSES = (None, "squared", "huber", "pinball")  # They depend on the residual alone.
# In multiples of a series' scale. A shock is learnt as at most twice the largest before it, so that
# one event does not sway the weights, and one that recurs is learnt.
_MIN_LIMIT = 3.0
_MAX_LIMIT = 1000.0
_DIFFERENCES_LIMIT = 30.0
_LEVEL_FEATURE = 2  # A lone series has its last label itself in place of its third default lag.


class Units(NamedTuple):
    """A learner counts a label from `offset`, in multiples of `scale`.

    Each field is one value, or `(n,)` with one for each row.

    Attributes:
        is_learnt: False for a row that has nothing to be compared with. Its features are zeroed.
        is_judged: False for a row that nothing could have predicted. No metric counts it.
        limit: The most multiples of the scale that a label is learnt as.
        oldest: The row number of the oldest label that is to be used as a lag.
    """

    offset: Values = 0.0
    scale: Values = 1.0
    is_learnt: bool | np.ndarray = True
    is_judged: bool | np.ndarray = True
    limit: Values = np.inf
    oldest: Values = 0.0

    def take(self, row: int) -> "Units":
        """Selects one row's units."""
        return Units._make(x[row].item() if isinstance(x, np.ndarray) else x for x in self)


@serialise.stored("clipping", "scales", "forecasts", "size")
class TargetState(NamedTuple):
    """What the clipping has seen, and what the transform has learnt, in the fields that it uses."""

    clipping: outliers.ClipState = outliers.ClipState()
    scales: series_scale.SeriesScales | None = None
    forecasts: ForecastState | None = None
    size: label_size.LabelSize | None = None


class Transform:
    """The identity, and the interface of every transform.

    Attributes:
        keeps_losses: Whether a learner's loss on the transformed label is its loss on the true one.
        limits_series: Whether `forward` keeps any one series from spoiling a learner.
    """

    keeps_losses: ClassVar[bool] = True
    limits_series: ClassVar[bool] = False

    @property
    def lags(self) -> Sequence[Length]:
        """The lags that it needs, which follow those of the features."""
        return ()

    def init(self) -> TargetState:
        """Returns the state before any row."""
        return TargetState()

    def find_units(
        self, state: TargetState, past: Past, *, in_sequence: bool
    ) -> tuple[TargetState, Units]:
        """Gives the units of the next rows, whose own labels it never sees.

        Args:
            state: The state before them.
            past: What was known at each.
            in_sequence: Whether each follows the one before, and the state moves on. Otherwise each
                is taken as the next.
        """
        return state, _SAME_UNITS

    def find_row_units(self, state: TargetState, past: RowPast) -> tuple[TargetState, Units] | None:
        """Does what `find_units` does for one row, or returns None if that takes a batch."""
        return state, _SAME_UNITS

    def forward(self, units: Units, labels: Values) -> Values:
        """Expresses labels as a learner is to see them."""
        return labels

    def inverse(self, units: Units, scores: np.ndarray) -> np.ndarray:
        """Expresses a learner's scores, with the rows on the first axis, in the labels' units."""
        return scores

    def lag_features(self, units: Units, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Makes features of the lags' labels and row numbers, which are on the last axis."""
        return labels

    def comparator_rows(self, units: Units, batch: Batch) -> Batch:
        """Gives the rows on which fixed weights predict as a learner could, in the user's units."""
        return batch


_SAME_UNITS = Units()


class _Affine(Transform):
    """Counts labels from an offset, in multiples of a scale. With a scale of 0 they are 0."""

    keeps_losses = False

    def forward(self, units: Units, labels: Values) -> Values:
        if isinstance(units.scale, float):
            scaled = (labels - units.offset) / (units.scale or np.inf)
        else:
            scaled = (np.transpose(labels) - units.offset) / np.where(
                units.scale, units.scale, np.inf
            )
        if isinstance(scaled, float):
            return min(max(scaled, -units.limit), units.limit)
        return np.minimum(np.maximum(scaled, -units.limit), units.limit).T

    def inverse(self, units: Units, scores: np.ndarray) -> np.ndarray:
        return (units.offset + units.scale * scores.T).T

    def comparator_rows(self, units: Units, batch: Batch) -> Batch:
        batch = batch._replace(labels=(batch.labels.T - units.offset).T)
        if self.keeps_losses:
            return batch
        return batch._replace(features=chunks.scale_rows(batch.features, np.asarray(units.scale)))


class Rescaled(_Affine):
    """Divides labels by about their size so far, as the paper's networks need."""

    @property
    def lags(self) -> Sequence[Length]:
        return (1,)

    def init(self) -> TargetState:
        return TargetState(size=label_size.LabelSize())

    def find_units(
        self, state: TargetState, past: Past, *, in_sequence: bool
    ) -> tuple[TargetState, Units]:
        assert state.size is not None
        # The largest of several outputs stands for them all.
        labels = np.abs(past.labels).reshape(*past.lag_numbers.shape, -1).max(axis=-1)
        rows = past._replace(labels=labels).split(len(self.lags))
        size, sizes = label_size.follow(state.size, rows, state.clipping, in_sequence=in_sequence)
        scales = np.array(sizes)
        return state._replace(size=size), Units(0.0, scales, scales > 0)

    def find_row_units(self, state: TargetState, past: RowPast) -> tuple[TargetState, Units] | None:
        assert state.size is not None
        if isinstance(past.labels[0], list):
            return None
        size, (scale,) = label_size.follow(state.size, [past], state.clipping, in_sequence=True)
        if scale:
            return state._replace(size=size), Units(0.0, scale)
        return None


@dataclasses.dataclass(frozen=True)
class ForecastErrors(_Affine):
    """Counts a series' labels and lags from a mixture of trivial forecasts, in its usual moves.

    Zero weights then give the best of those forecasts, and one model suits large and small series.
    """

    forecaster: Forecaster

    limits_series = True

    @property
    def lags(self) -> Sequence[Length]:
        return self.forecaster.lags

    def init(self) -> TargetState:
        return TargetState(forecasts=self.forecaster.init())

    def find_units(
        self, state: TargetState, past: Past, *, in_sequence: bool
    ) -> tuple[TargetState, Units]:
        assert state.forecasts is not None
        after, found = self.forecaster.forecast(
            state.forecasts, past.split(len(self.lags)), state.clipping, in_sequence=in_sequence
        )
        offsets, scales, peaks, oldest = np.array(found).T
        has_past = past.lag_numbers[:, -len(self.lags)] >= 0
        limits = np.clip(2 * peaks / np.where(scales > 0, scales, np.inf), _MIN_LIMIT, _MAX_LIMIT)
        units = Units(offsets, scales, (scales > 0) & ~past.leaps, has_past, limits, oldest)
        return state._replace(forecasts=after), units

    def find_row_units(self, state: TargetState, past: RowPast) -> tuple[TargetState, Units] | None:
        assert state.forecasts is not None
        after, (found,) = self.forecaster.forecast(
            state.forecasts, [past], state.clipping, in_sequence=True
        )
        if not found.scale:
            return None
        limit = min(max(2 * found.peak / found.scale, _MIN_LIMIT), _MAX_LIMIT)
        units = Units(found.value, found.scale, limit=limit, oldest=found.oldest)
        return state._replace(forecasts=after), units

    def lag_features(self, units: Units, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        changes = np.transpose(self.forward(units, labels))
        if not self.forecaster.has_series:
            # Changes cannot say how far the series lies from its calendar's usual value.
            changes[_LEVEL_FEATURE] = labels.T[0]
        return np.where(np.greater_equal(numbers.T, units.oldest), changes, 0).T


class Differences(_Affine):
    """Counts labels and older lags from the newest label that has arrived."""

    keeps_losses = True

    def find_units(
        self, state: TargetState, past: Past, *, in_sequence: bool
    ) -> tuple[TargetState, Units]:
        newest = past.labels[:, 0]
        # A row with no past, or one long after it, has no change to learn from.
        return state, Units(np.nan_to_num(newest), is_learnt=~(np.isnan(newest) | past.leaps))

    def find_row_units(self, state: TargetState, past: RowPast) -> tuple[TargetState, Units] | None:
        newest = past.labels[0]
        if self.keeps_losses and newest == newest:
            return state, Units(newest)
        return None

    def lag_features(self, units: Units, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        features = labels - labels[..., :1]
        features[..., 0] = labels[..., 0]
        return features


class ScaledDifferences(Differences):
    """Also measures those differences in each series' own scale."""

    keeps_losses = False
    limits_series = True

    def init(self) -> TargetState:
        return TargetState(scales=series_scale.SeriesScales())

    def find_units(
        self, state: TargetState, past: Past, *, in_sequence: bool
    ) -> tuple[TargetState, Units]:
        assert state.scales is not None
        _, units = super().find_units(state, past, in_sequence=in_sequence)
        scales = series_scale.current(state.scales, past.series)
        if in_sequence:
            after, scales = series_scale.update(state.scales, past.series, past.labels)
            state = state._replace(scales=after)
        is_learnt = units.is_learnt & (scales > 0)
        return state, Units(units.offset, scales, is_learnt, limit=_DIFFERENCES_LIMIT)

    def lag_features(self, units: Units, labels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self.forward(units, labels))


def choose_transform(schema: Schema, config: Config, needs_unit_labels: bool = False) -> Transform:
    """Chooses the transform that suits the data and the loss.

    Args:
        schema: The data's schema.
        config: The run's settings.
        needs_unit_labels: Whether the model needs labels of about 1, as the paper's networks do.
    """
    is_one_number = not (schema.classes or schema.outputs)
    is_ours = not config.model.name and config.model.loss in _RESIDUAL_LOSSES
    if schema.automatic and is_one_number and is_ours:
        if schema.derived.mixes_forecasts:
            return ForecastErrors(Forecaster.of(schema, config.data.label_delay))
        if schema.series:
            return ScaledDifferences()
        return Differences()
    if needs_unit_labels and schema.label.size is None and not schema.classes:
        return Rescaled()
    return Transform()


def can_clip_labels(config: Config) -> bool:
    """Whether `Rescoring` can score a true label, which takes a prediction and a loss of ours."""
    is_ours = config.model.name in (None, "network")
    return is_ours and config.model.loss in (*_RESIDUAL_LOSSES, "poisson")


class Rescoring(NamedTuple):
    """Scores a batch's true labels, from what learners made of the transformed ones.

    Attributes:
        transform: The transform, and `units` the rows' units.
        learnt: The rows after clipping and the transform.
        true: The rows with their given labels and weights; or weight 0, if they are not judged.
        clipped: Which rows may have been clipped.
    """

    transform: Transform
    units: Units
    learnt: Batch
    true: Batch
    clipped: np.ndarray

    def restore(self, model: models.Model, outputs: Outputs) -> Outputs:
        """Expresses a learner's predictions, and any losses, in the user's units."""
        predictions = outputs.predictions
        if predictions is not None:
            predictions = self.transform.inverse(self.units, predictions)
        keeps_losses = self.transform.keeps_losses
        weights = self.true.weights_or_ones
        rows = np.flatnonzero(self.clipped * weights if keeps_losses else weights)
        if outputs.losses is None or (keeps_losses and not len(rows)):
            return outputs._replace(predictions=predictions)

        losses = outputs.losses.astype(np.float64)
        unweighted = losses[rows] / self.learnt.weights_or_ones[rows]
        true_labels = self.true.labels[rows]
        learnt_labels = self.learnt.labels[rows]
        if not (keeps_losses and np.array_equal(true_labels, learnt_labels)):
            penalty: float | np.ndarray = 0.0
            if isinstance(model, linear.Linear) and model.penalised:
                fit = links.prediction_losses(model, outputs.predictions[rows], learnt_labels)
                penalty = unweighted - fit
            unweighted = penalty + links.prediction_losses(model, predictions[rows], true_labels)
        losses[rows] = unweighted * weights[rows]
        return Outputs(np.where(weights > 0, losses, 0), predictions, outputs.aux)
