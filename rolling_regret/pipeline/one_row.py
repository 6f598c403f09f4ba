"""Makes the features of one row, where a batch's arrays would cost far more than the step.

It shares each piece of arithmetic with the batch's path in `features.py`. A row that needs more
care, such as a stream's first, is left to that path.
"""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data import encode
from rolling_regret.data.encode import Cells
from rolling_regret.pipeline import history, lags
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
        series: The number that stands for its series.
        row: What adds it to the history, if the pipeline looks back.
    """

    features: chunks.Row
    scaled: ScaledRow
    units: Units
    target: TargetState
    outstanding: int
    outstanding_after: int
    unknown: int
    series: float
    row: history.NewRow | None


def prepare_state(maker: FeatureMaker, state: PipelineState[Learner]) -> PipelineState[Learner]:
    """Returns an equal state, in the form that `prepare_event` needs."""
    if state.history.singles or not maker.looks_back:
        return state
    return state._replace(history=history.open_for_singles(state.history))


def prepare_event(maker: FeatureMaker, state: PipelineState[Learner], cells: Cells) -> Event | None:
    """Makes one row's features, or returns None if that takes a batch."""
    lagged = numbers = _NO_LAGS
    past = _NO_PAST
    series = 0.0
    row = None
    outstanding = outstanding_after = 0 if isinstance(maker.delay, str) else maker.delay
    if maker.looks_back:
        schema = maker.schema
        if schema.series:
            series = encode.identify_one_series(cells.words, schema.series, schema.exact_series)
        time = None if cells.time is None else cells.time - cells.offset
        placed = maker.lookback.place_row(state.history, series, time, cells.offset)
        if placed is None:
            return None
        row, recalled, outstanding, outstanding_after = placed
        own = len(schema.lags)
        lagged = recalled.labels[:own]
        numbers = recalled.numbers[:own]
        needed = slice(-len(maker.transform.lags), None)  # All of them, if it has none of its own.
        past = lags.RowPast(
            series,
            row.timestamps[history.CLOCK],
            recalled.labels[needed].tolist(),
            recalled.numbers[needed].tolist(),
        )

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
        series,
        row,
    )


def add_event(
    state: PipelineState[Learner], event: Event, label: float | np.ndarray
) -> tuple[Scaler, history.History]:
    """Returns the scaler and the history once the event has joined the stream."""
    scaler = state.scaler.add_row(event.scaled)
    if event.row is None:
        return scaler, state.history
    return scaler, history.append_row(state.history, event.row, label)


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
