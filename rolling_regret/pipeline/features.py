"""From a batch of encoded rows to a learner's features: lags are added, and then all is scaled."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.data import encode
from rolling_regret.data.batch import Batch
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import lags, target
from rolling_regret.pipeline.history import History, count_series
from rolling_regret.pipeline.scale import SCALES, Scaler
from rolling_regret.pipeline.state import Learner, PipelineState


class Prepared(NamedTuple):
    """A batch's rows, ready for a learner.

    Attributes:
        raw_features: The features before scaling, of the rows whose weight is not 0.
        features: The scaled features, with any intercept. A row of weight 0 has zeros.
        units: What each row's label is to be expressed in.
        past: What was known at each row.
        arrived: For each row, the number of the first row whose label had not arrived.
    """

    raw_features: chunks.Rows
    features: chunks.Rows
    units: target.Units
    past: lags.Past
    arrived: np.ndarray


@dataclasses.dataclass(frozen=True)
class FeatureMaker:
    """Makes features that depend on no later row, and on no label that has not arrived.

    Attributes:
        schema: The columns and the lags.
        transform: The target's transform, which also applies to lagged labels.
        scale: A name in `SCALES`.
        intercept: Whether to append a constant 1.
        delay: How late the labels arrive.
    """

    schema: Schema
    transform: target.Transform
    scale: str
    intercept: bool
    delay: lags.Length

    @functools.cached_property
    def encoder(self) -> encode.Encoder:
        """What makes all the features but the lags."""
        return encode.Encoder(self.schema)

    @functools.cached_property
    def lookback(self) -> lags.Lookback:
        """What finds the lags."""
        return lags.Lookback(self.schema, self.delay, self.all_lags)

    @functools.cached_property
    def all_lags(self) -> tuple[lags.Length, ...]:
        """The features' lags, and then the transform's."""
        return *self.schema.lags, *self.transform.lags

    @functools.cached_property
    def looks_back(self) -> bool:
        """Whether a row's features, or the labels that have arrived, depend on the history."""
        return bool(self.all_lags) or isinstance(self.delay, str) or self.schema.together

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether rows are kept dense."""
        return self.schema.dense or not SCALES[self.scale].keeps_zeros

    @functools.cached_property
    def takes_numbers_as_they_are(self) -> bool:
        """Whether the features are just the numeric columns, in a dense row."""
        return self.is_dense and not self.schema.blocks

    @property
    def num_lag_features(self) -> int:
        """How many of the last features are past labels."""
        return len(self.schema.lags) * self.schema.lag_width

    def init_scaler(self) -> Scaler:
        """Returns the scaler before any row."""
        width = self.schema.num_features
        return Scaler(self.scale, width, self.intercept, lag_features=self.num_lag_features)

    def prepare(
        self, state: PipelineState[Learner], batch: Batch, *, in_sequence: bool = True
    ) -> tuple[PipelineState[Learner], Prepared]:
        """Makes the features of the next rows.

        Args:
            state: The state before them.
            batch: At least one row. One of weight 0 leaves no trace but its place among the lags.
            in_sequence: Whether each row is scaled after those before it in the batch, and the
                state moves on. Otherwise each is scaled as if it were the next.
        """
        history, past = self._look_back(state.history, batch)
        arrived = state.position + np.arange(batch.size) - past.outstanding[:-1]
        learnt, units = self.transform.find_units(state.target, past, in_sequence=in_sequence)
        raw = self._add_lags(batch.features, past, units)
        if in_sequence:
            scaler, raw, scaled = _scale_weighted_rows(state.scaler, raw, batch.weights)
            position = state.position + batch.size
            state = state._replace(position=position, scaler=scaler, history=history, target=learnt)
        else:
            arrived = np.minimum(arrived, state.position - self.lookback.delay_rows)
            scaled = state.scaler.preview(raw)
        if isinstance(units.is_learnt, np.ndarray):
            scaled = chunks.scale_rows(scaled, units.is_learnt)
        return state, Prepared(raw, scaled, units, past, arrived)

    def order_by_time(self, history: History, batch: Batch) -> np.ndarray:
        """Gives the order in which rows to predict would come, or refuses rows of the past."""
        if batch.time is None or not self.looks_back:
            return np.arange(batch.size)
        if self.schema.lags:
            self.lookback.check_is_next(history, batch.time)
        return np.argsort(batch.time, kind="stable")

    def count_missing(self, state: PipelineState[Learner]) -> int:
        """Counts the gaps in the data so far. A series' first row has no past, which is no gap."""
        missing = state.scaler.missing
        if self.schema.automatic and not self.transform.lags:
            missing -= self.num_lag_features * count_series(state.history)
        return max(missing, 0)

    def unknown_labels(self, count: int) -> np.ndarray:
        """Returns the labels of rows that are yet to be predicted."""
        return np.full((count, self.schema.outputs) if self.schema.outputs else count, np.nan)

    def lag_features(
        self, units: target.Units, lagged: np.ndarray, numbers: np.ndarray
    ) -> np.ndarray:
        """Makes features of the lagged labels of one row or many. Classes are one-hot."""
        if self.schema.classes:
            lagged = lagged[..., None] == np.arange(self.schema.lag_width)
        elif not self.schema.outputs:
            return self.transform.lag_features(units, lagged, numbers)
        return lagged.reshape(*lagged.shape[:-2], -1)

    def _look_back(self, history: History, batch: Batch) -> tuple[History, lags.Past]:
        if self.transform.lags and batch.weights is not None:  # A row of weight 0 teaches nothing.
            batch = batch._replace(labels=np.where(batch.weights > 0, batch.labels.T, np.nan).T)
        if batch.time is not None or self.all_lags:
            return self.lookback.update(history, batch)
        delay = 0 if isinstance(self.delay, str) else self.delay
        past = lags.Past(
            clock=None,
            outstanding=np.full(batch.size + 1, delay),
            labels=np.zeros((batch.size, 0)),
            leaps=np.zeros(batch.size, bool),
            numbers=np.zeros(batch.size),
            series=batch.series_or_zeros,
            times=np.zeros(batch.size),
            lag_numbers=np.zeros((batch.size, 0)),
        )
        return history, past

    def _add_lags(self, rows: chunks.Rows, past: lags.Past, units: target.Units) -> chunks.Rows:
        if not self.schema.lags:
            return rows
        own = slice(len(self.schema.lags))
        lagged = self.lag_features(units, past.labels[:, own], past.lag_numbers[:, own])
        lagged = lagged.astype(np.float64)
        if sparse.issparse(rows):
            return sparse.hstack([rows, lagged], format="csr")
        return np.hstack([rows, lagged])


def _scale_weighted_rows(
    scaler: Scaler, raw: chunks.Rows, weights: np.ndarray | None
) -> tuple[Scaler, chunks.Rows, chunks.Rows]:
    """Gives the next scaler, the raw rows of positive weight, and all rows scaled or zeroed."""
    if weights is None or weights.all():
        scaler, scaled = scaler.update(raw)
        return scaler, raw, scaled
    counted = np.flatnonzero(weights)
    raw = raw[counted]
    scaler, scaled = scaler.update(raw)
    spread = sparse.eye_array(len(weights), dtype=scaled.dtype, format="csc")[:, counted]
    scaled = spread.tocsr() @ scaled
    return scaler, raw, scaled.sorted_indices() if sparse.issparse(scaled) else scaled
