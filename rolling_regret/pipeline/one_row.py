"""Makes the features of one row, where a batch's arrays would cost far more than the step.

It shares each piece of arithmetic with the batch's path in `features.py`. A row that needs more
care, such as a stream's first, is left to that path.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data.encode import Cells
from rolling_regret.pipeline import lags, target
from rolling_regret.pipeline.features import FeatureMaker
from rolling_regret.pipeline.scale import ScaledRow, Scaler
from rolling_regret.pipeline.state import Learner, PipelineState

_NO_LAGS = np.zeros(0)


class Event(NamedTuple):
    """One row that is ready to be scored in the state that it was prepared for.

    Attributes:
        features: Its scaled features, with any intercept.
        scaled: What the scaler needs to add it.
        units: What its label is to be expressed in.
        outstanding: How many earlier labels have not arrived as it is scored.
        outstanding_after: How many have not once it has been, with its own.
        unknown: The number of its categories that the schema lacks.
        timestamps: Its row in the history, if there is one.
        time: Its time as given, which is behind that of its timestamps if it came late.
        oldest: The index of the oldest row of the history that is still needed.
    """

    features: chunks.Row
    scaled: ScaledRow
    units: target.Units
    outstanding: int
    outstanding_after: int
    unknown: int
    timestamps: list[float] | None
    time: float | None
    oldest: int


def prepare_event(maker: FeatureMaker, state: PipelineState[Learner], cells: Cells) -> Event | None:
    """Makes one row's features, or returns None if that takes a batch."""
    lagged = _NO_LAGS
    timestamps = time = None
    oldest = 0
    outstanding = outstanding_after = 0 if isinstance(maker.delay, str) else maker.delay
    if maker.looks_back:
        history = state.history
        if cells.time is not None:
            time = cells.time - cells.offset
        timestamps = maker.lookback.stamp_row(history, time, cells.offset)
        if timestamps is None or history.labels is None or history.timestamps is None:
            return None
        count = len(history.labels)
        recalled = maker.lookback.recall(history.labels, history.timestamps, count, timestamps)
        lagged = recalled.labels
        oldest = min(recalled.indices.tolist(), default=int(recalled.newest))
        outstanding = count - 1 - int(recalled.newest)
        if isinstance(maker.delay, str):
            outstanding_after = outstanding + 1

    units = maker.transform.row_units(lagged)
    if units is None:
        return None
    raw = chunks.Row(None, cells.numbers)
    unknown = 0
    if not maker.takes_numbers_as_they_are:
        encoded, unknown = maker.encoder.row(cells)
        lag_features = maker.lag_features(units, lagged) if len(lagged) else _NO_LAGS
        raw = _assemble(maker, cells.numbers, encoded, lag_features)
    scaled = state.scaler.scale_row(raw)
    if scaled is None:
        return None
    return Event(
        scaled.features,
        scaled,
        units,
        outstanding,
        outstanding_after,
        unknown,
        timestamps,
        time,
        oldest,
    )


def add_event(
    state: PipelineState[Learner], event: Event, label: float | np.ndarray
) -> tuple[Scaler, lags.History]:
    """Returns the scaler and the history once the event has joined the stream."""
    history = state.history
    if event.timestamps:
        history = lags.append_row(history, event.oldest, label, event.timestamps, event.time)
    return state.scaler.add_row(event.scaled), history


def _assemble(
    maker: FeatureMaker, numbers: np.ndarray, encoded: dict[int, float], lagged: np.ndarray
) -> chunks.Row:
    """Puts the numeric columns, the encoded features and the lags in one row."""
    width = maker.schema.num_features
    first_lag = width - len(lagged)
    if not maker.is_dense:
        columns = np.array([*range(len(numbers)), *encoded, *range(first_lag, width)], int)
        return chunks.Row(columns, np.concatenate((numbers, list(encoded.values()), lagged)))
    values = np.zeros(width)
    values[: len(numbers)] = numbers
    values[first_lag:] = lagged
    for column, value in encoded.items():
        values[column] = value
    return chunks.Row(None, values)
