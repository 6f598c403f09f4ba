"""Makes the features of one row, where a batch's arrays would cost far more than the step.

It shares each piece of arithmetic with the batch's path in `features.py`. A row that needs more
care, such as a stream's first, is left to that path.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data.encode import Cells
from rolling_regret.pipeline import lags
from rolling_regret.pipeline.features import FeatureMaker
from rolling_regret.pipeline.scale import ScaledRow, Scaler
from rolling_regret.pipeline.state import Learner, PipelineState
from rolling_regret.pipeline.target import TargetState, Units

_NO_LAGS = np.zeros(0)
_NO_PAST = lags.RowPast(0.0, 0.0, [], [])


class Event(NamedTuple):
    """One row that is ready to be scored in the state that it was prepared for.

    Attributes:
        features: Its scaled features, with any intercept.
        scaled: What the scaler needs to add it.
        units: What its label is to be expressed in, and `target` the transform's state after it.
        outstanding: How many earlier labels have not arrived as it is scored.
        outstanding_after: How many have not once it has been, with its own.
        unknown: The number of its categories that the schema lacks.
        timestamps: Its row in the history, if there is one.
        time: Its time as given, which is behind that of its timestamps if it came late.
        oldest: The index of the oldest row of the history that is still needed.
    """

    features: chunks.Row
    scaled: ScaledRow
    units: Units
    target: TargetState
    outstanding: int
    outstanding_after: int
    unknown: int
    timestamps: list[float] | None
    time: float | None
    oldest: int


def prepare_event(maker: FeatureMaker, state: PipelineState[Learner], cells: Cells) -> Event | None:
    """Makes one row's features, or returns None if that takes a batch."""
    lagged = numbers = _NO_LAGS
    past = _NO_PAST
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
        own = len(maker.schema.lags)
        lagged = recalled.labels[:own]
        numbers = recalled.numbers[:own]
        needed = slice(-len(maker.transform.lags), None)  # All of them, if it has none of its own.
        labels = recalled.labels[needed].tolist()
        past = lags.RowPast(0.0, timestamps[lags.CLOCK], labels, recalled.numbers[needed].tolist())
        oldest = min(recalled.indices.tolist(), default=int(recalled.newest))
        outstanding = count - 1 - int(recalled.newest)
        if isinstance(maker.delay, str):
            outstanding_after = outstanding + 1

    found = maker.transform.find_row_units(state.target, past)
    if found is None:
        return None
    target, units = found
    raw = chunks.Row(None, cells.numbers)
    unknown = 0
    if not maker.takes_numbers_as_they_are:
        encoded, unknown = maker.encoder.row(cells)
        lag_features = maker.lag_features(units, lagged, numbers) if len(lagged) else _NO_LAGS
        raw = _assemble(maker, cells.numbers, encoded, lag_features)
    scaled = state.scaler.scale_row(raw)
    if scaled is None:
        return None
    return Event(
        scaled.features,
        scaled,
        units,
        target,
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
