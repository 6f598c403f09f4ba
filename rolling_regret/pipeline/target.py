"""The target's transform: from the user's labels to what a learner sees, and back.

No other file applies or undoes it. Outliers are clipped first, and a `Transform` then expresses
each label in its row's `Units`. Both serve learning alone: `Rescoring` scores the true labels.
"""

import dataclasses
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.config.keys import Config
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.models import base as models
from rolling_regret.models import linear
from rolling_regret.pipeline import lags, links, outliers, series_scale
from rolling_regret.scan.step import Outputs

Values: TypeAlias = float | np.ndarray  # One row's label, or the labels of many.

_RESIDUAL_LOSSES = (None, "squared", "huber", "pinball")  # They depend on the residual alone.
_MAX_SCALED_CHANGE = 30  # A series that has been still may wake.


class Units(NamedTuple):
    """A learner counts a label from `offset`, in multiples of `scale`.

    Each is one number, or `(n,)` with one for each row.

    Attributes:
        has_past: False for a row that has nothing to be compared with. Its features are zeroed.
    """

    offset: float | np.ndarray = 0.0
    scale: float | np.ndarray = 1.0
    has_past: bool | np.ndarray = True

    def take(self, row: int) -> "Units":
        """Selects one row's units."""
        return Units._make(
            part[row].item() if isinstance(part, np.ndarray) else part for part in self
        )


class TargetState(NamedTuple):
    """What the transform has learnt from the rows so far.

    Attributes:
        ranges: The range of each column of labels, and last that of the weights. Empty if nothing
            is clipped.
        scales: The series' scales, for a transform that has them.
    """

    ranges: tuple[outliers.Range, ...] = ()
    scales: series_scale.SeriesScales | None = None

    @property
    def clipped(self) -> int:
        """The number of labels and weights that have been clipped."""
        return int(sum(each.clipped for each in self.ranges))

    def to_arrays(self) -> serialise.Arrays:
        """Gives the state as named arrays, with the ranges as the rows of one."""
        ranges = np.array(self.ranges, np.float64) if self.ranges else None
        return serialise.to_arrays({"ranges": ranges, "scales": self.scales})

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "TargetState") -> "TargetState":
        """Inverts `to_arrays`. Ranges that were not stored stay as in `like`."""
        ranges = like.ranges
        if "ranges" in arrays:
            ranges = tuple(outliers.Range(*row) for row in arrays["ranges"].tolist())
        return TargetState(ranges, serialise.from_arrays(arrays, like.scales, "scales"))


class Transform:
    """The identity, and the interface of every transform.

    Attributes:
        keeps_losses: Whether a learner's loss on the transformed label is its loss on the true one.
    """

    keeps_losses: ClassVar[bool] = True

    def init(self) -> TargetState:
        """Returns the state before any row."""
        return TargetState()

    def units(self, state: TargetState, series: np.ndarray, past: lags.Past) -> Units:
        """Gives the units of each row, were it the next."""
        return Units()

    def update(
        self, state: TargetState, series: np.ndarray, past: lags.Past
    ) -> tuple[TargetState, Units]:
        """Takes the next rows, and gives their units. It never sees their own labels."""
        return state, self.units(state, series, past)

    def row_units(self, lagged: np.ndarray) -> Units | None:
        """Gives one row's units from its lagged labels, or None if that takes a batch."""
        return _SAME_UNITS

    def forward(self, units: Units, labels: Values) -> Values:
        """Expresses labels as a learner is to see them."""
        return labels

    def inverse(self, units: Units, scores: np.ndarray) -> np.ndarray:
        """Expresses a learner's scores, with the rows on the first axis, in the labels' units."""
        return scores

    def lag_features(self, units: Units, lagged: np.ndarray) -> np.ndarray:
        """Makes features of the lagged labels, which are on the last axis with the newest first."""
        return lagged

    def comparator_rows(self, units: Units, batch: Batch) -> Batch:
        """Gives the rows on which fixed weights predict as a learner could, in the user's units."""
        return batch


_SAME_UNITS = Units()


class Differences(Transform):
    """Counts labels and older lags from the newest label that has arrived.

    Zero weights then repeat the last value, which is hard to beat and slow to learn.
    """

    def units(self, state: TargetState, series: np.ndarray, past: lags.Past) -> Units:
        newest = past.labels[:, 0]
        # A row with no past, or one long after it, has no change to learn from.
        return Units(np.nan_to_num(newest), has_past=~(np.isnan(newest) | past.leaps))

    def row_units(self, lagged: np.ndarray) -> Units | None:
        newest = lagged.item(0)
        return None if newest != newest else Units(newest)

    def forward(self, units: Units, labels: Values) -> Values:
        return labels - units.offset

    def inverse(self, units: Units, scores: np.ndarray) -> np.ndarray:
        return (units.offset + units.scale * scores.T).T

    def lag_features(self, units: Units, lagged: np.ndarray) -> np.ndarray:
        features = lagged - lagged[..., :1]
        features[..., 0] = lagged[..., 0]
        return features

    def comparator_rows(self, units: Units, batch: Batch) -> Batch:
        return batch._replace(labels=batch.labels - units.offset)


class ScaledDifferences(Differences):
    """Also measures those differences in each series' own scale."""

    keeps_losses = False

    def init(self) -> TargetState:
        return TargetState(scales=series_scale.SeriesScales())

    def units(self, state: TargetState, series: np.ndarray, past: lags.Past) -> Units:
        assert state.scales is not None
        scales = series_scale.current(state.scales, series)
        return self._with_scales(super().units(state, series, past), scales)

    def update(
        self, state: TargetState, series: np.ndarray, past: lags.Past
    ) -> tuple[TargetState, Units]:
        assert state.scales is not None
        after, scales = series_scale.update(state.scales, series, past.labels)
        units = self._with_scales(super().units(state, series, past), scales)
        return state._replace(scales=after), units

    def row_units(self, lagged: np.ndarray) -> Units | None:
        return None

    def forward(self, units: Units, labels: Values) -> Values:
        divisor = np.where(units.scale > 0, units.scale, np.inf)
        return np.clip((labels - units.offset) / divisor, -_MAX_SCALED_CHANGE, _MAX_SCALED_CHANGE)

    def lag_features(self, units: Units, lagged: np.ndarray) -> np.ndarray:
        return np.transpose(self.forward(units, lagged.T))

    def comparator_rows(self, units: Units, batch: Batch) -> Batch:
        features = chunks.scale_rows(batch.features, np.asarray(units.scale))
        return super().comparator_rows(units, batch._replace(features=features))

    def _with_scales(self, units: Units, scales: np.ndarray) -> Units:
        return Units(units.offset, scales, units.has_past & (scales > 0))


def choose_transform(schema: Schema, config: Config) -> Transform:
    """Chooses the transform that suits the data and the loss."""
    is_one_number = not (schema.classes or schema.outputs)
    if not (schema.automatic and is_one_number):
        return Transform()
    if config.model.name or config.model.loss not in _RESIDUAL_LOSSES:
        return Transform()
    return ScaledDifferences() if schema.series else Differences()


def can_clip_labels(config: Config) -> bool:
    """Whether `Rescoring` can score a true label, which takes a prediction and a loss of ours."""
    is_ours = config.model.name in (None, "network")
    return is_ours and config.model.loss in (*_RESIDUAL_LOSSES, "poisson")


@dataclasses.dataclass(frozen=True)
class Clipper:
    """Clips outlying labels and weights for learning. Rows of weight 0 are passed over.

    Attributes:
        first_ranges: The ranges to start from, as in `TargetState`.
        clips_labels: Whether labels are clipped as well as weights.
    """

    first_ranges: tuple[outliers.Range, ...]
    clips_labels: bool

    @staticmethod
    def of(schema: Schema, config: Config) -> "Clipper":
        """Makes the clipper that a config asks for."""
        ends = schema.first_ranges if config.data.clip_labels else ()
        ranges = tuple(outliers.Range(low, high) for low, high in ends)
        return Clipper(ranges, can_clip_labels(config) and len(ranges) > 1)

    def clip(self, state: TargetState, batch: Batch, first: int) -> tuple[TargetState, Batch]:
        """Clips a batch, which follows `first` rows of positive weight."""
        if not state.ranges:
            return state, batch
        ranges = list(state.ranges)
        rows = slice(None) if batch.weights is None else batch.weights > 0
        labels = batch.labels
        if self.clips_labels:
            labels = labels.copy()
            for index, column in enumerate(labels.reshape(batch.size, -1).T):
                ranges[index], column[rows] = outliers.clip_column(
                    ranges[index], column[rows], first, outliers.LABEL_FACTOR
                )
        weights = batch.weights
        if weights is not None:
            weights = weights.copy()
            ranges[-1], weights[rows] = outliers.clip_column(
                ranges[-1], weights[rows], first, outliers.WEIGHT_FACTOR
            )
        return state._replace(ranges=tuple(ranges)), batch._replace(labels=labels, weights=weights)

    def clip_row(
        self, state: TargetState, label: float, weight: float, position: int
    ) -> tuple[TargetState, float, float]:
        """Clips one label and its positive weight."""
        if not state.ranges:
            return state, label, weight
        seen = state.ranges[-1]
        of_weights, weight = outliers.clip_value(seen, weight, position, outliers.WEIGHT_FACTOR)
        if not self.clips_labels:
            return TargetState((*state.ranges[:-1], of_weights), state.scales), label, weight
        seen = state.ranges[0]
        of_labels, label = outliers.clip_value(seen, label, position, outliers.LABEL_FACTOR)
        return TargetState((of_labels, of_weights), state.scales), label, weight


def find_clipped(true: Batch, clipped: Batch) -> np.ndarray:
    """Flags the rows whose label or weight was clipped."""
    flags = (true.labels != clipped.labels).reshape(true.size, -1).any(axis=1)
    return flags if true.weights is None else flags | (true.weights != clipped.weights)


class Rescoring(NamedTuple):
    """Scores a batch's true labels, from what learners made of the transformed ones.

    Attributes:
        transform: The transform, and `units` the rows' units.
        learnt: The rows after clipping and the transform.
        true: The rows with their labels and weights as they were given.
        clipped: Which rows were clipped.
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
        rows = np.flatnonzero(self.clipped if keeps_losses else self.true.weights_or_ones)
        if outputs.losses is None or not len(rows):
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
        losses[rows] = unweighted * self.true.weights_or_ones[rows]
        return Outputs(losses, predictions, outputs.aux)
