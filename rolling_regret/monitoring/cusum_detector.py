"""The cumulative sums along one logged model's stream, as functions from state to state.

It gathers rows into periods, cuts the slices from the first, and keeps the dates that a finding
needs. `cusum_findings` reads the findings off its state.
"""

import math
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, durations, pytrees, serialise
from rolling_regret.metrics import base
from rolling_regret.monitoring import cusum, cusum_changes, events, periods, slices

_MIN_ROWS_IN_WEEK = 200  # A period that is cut to a week keeps at least so many rows.
_MAX_EVENTS_WITH_PAIRS = 3  # With more, pairs of halves would make too many sums.
_MAX_SAMPLED_ROWS = 1024


class DetectorSetup(NamedTuple):
    """What stays fixed. `period` and `burn_in` are in rows."""

    columns: list[slices.WatchedColumn]
    events: events.Events
    period: int
    burn_in: int


@serialise.stored("counts", "time", "table", "predicted", "observed")
class EventRows(NamedTuple):
    """What the sums need of each row.

    Attributes:
        counts: Whether its weight is not 0. Weights say no more, since ones that follow the label
            would void the test.
        time: NaN in a stream without times.
        table: The watched columns before scaling, and last the prediction.
        predicted: The value of each event, and `observed` likewise.
    """

    counts: np.ndarray
    time: np.ndarray
    table: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray


@serialise.stored(
    "buffer", "slices", "sums", "member_bits", "zero_times", "stretch_times", "degraded_periods"
)
class DetectorState(NamedTuple):
    """What is carried from one chunk to the next. There are no slices before the first period.

    Attributes:
        member_bits: Which of a sample of the last period's rows were in each slice, packed.
        zero_times: The time of the first row after each sum's last zero.
        stretch_times: The time of each stretch's first row.
        degraded_periods: The number of periods up to the last one that left the model degraded.
    """

    buffer: periods.PeriodBuffer[EventRows]
    slices: slices.Slices
    sums: cusum.CusumState
    member_bits: np.ndarray
    zero_times: np.ndarray
    stretch_times: np.ndarray
    degraded_periods: int


def setup_of(scope: base.Scope) -> DetectorSetup:
    """Sets the detector up for any of a scope's logged models."""
    schema = scope.schema
    period = scope.window
    if schema.spacing:
        # An alarm takes several periods so that no burst raises one, and none lasts for weeks.
        week = max(durations.samples("7d", schema.spacing), _MIN_ROWS_IN_WEEK)
        period = min(period, week)
    return DetectorSetup(
        columns=slices.choose_columns(schema),
        events=events.choose(schema, scope.runs[0].model),
        period=period,
        burn_in=int(scope.config.burn_in),
    )


def init(setup: DetectorSetup, start: int = 0) -> DetectorState:
    """Returns the state before any row. `start` is the number of the first row that it will see."""
    num_events = len(setup.events.names)
    no_rows = EventRows(
        counts=np.zeros(0, bool),
        time=np.zeros(0),
        table=np.zeros((0, len(setup.columns) + 1)),
        predicted=np.zeros((0, num_events)),
        observed=np.zeros((0, num_events)),
    )
    return DetectorState(
        buffer=periods.PeriodBuffer(start, no_rows),
        slices=slices.Slices(),
        sums=cusum.init(0, num_events),
        member_bits=np.zeros((0, 0), np.uint8),
        zero_times=np.zeros(0),
        stretch_times=np.zeros(0),
        degraded_periods=0,
    )


def update(
    setup: DetectorSetup, state: DetectorState, samples: base.Samples, scores: np.ndarray
) -> DetectorState:
    """Takes the next rows with their logged scores, and adds the periods that they end."""
    buffer, finished = periods.push(state.buffer, _read_rows(setup, samples, scores), setup.period)
    for period in finished:
        if period.start >= setup.burn_in:
            state = _add_period(setup, state, period.rows)
    return state._replace(buffer=buffer)


def _read_rows(setup: DetectorSetup, samples: base.Samples, scores: np.ndarray) -> EventRows:
    batch = samples.batch
    counts = batch.weights_or_ones > 0
    features = np.zeros((batch.size, len(setup.columns)))
    features[counts] = chunks.dense(samples.raw[:, [column.feature for column in setup.columns]])
    values = events.measure(setup.events, scores, batch.labels)
    time = samples.clock
    if time is None:
        time = np.full(batch.size, np.nan)
    return EventRows(
        counts=counts,
        time=time,
        table=np.column_stack([features, values.prediction]),
        predicted=values.predicted,
        observed=values.observed,
    )


def _add_period(setup: DetectorSetup, state: DetectorState, period: EventRows) -> DetectorState:
    rows = pytrees.take(period, period.counts)
    if state.sums.num_periods == 0:
        state = _cut_slices(setup, state, rows.table)
    kind = setup.events.kind
    before = state.sums
    sums = cusum.update(before, kind, state.slices, rows.table, rows.predicted, rows.observed)

    if sums.alarms.any():
        sums = cusum_changes.restart_after_recovery(sums)
        if (sums.alarms & cusum_changes.has_changed(sums, kind)).any():
            state = state._replace(degraded_periods=sums.num_periods)

    start_time = period.time[0]
    was_at_zero = before.last_zero.period == before.num_periods
    stretch_times = state.stretch_times[:: sums.periods_per_stretch // before.periods_per_stretch]
    if len(stretch_times) < len(sums.stretches.rows):
        stretch_times = np.append(stretch_times, start_time)
    sampled_rows = rows.table[:: math.ceil(setup.period / _MAX_SAMPLED_ROWS)]
    return state._replace(
        sums=sums,
        member_bits=np.packbits(state.slices.members(sampled_rows), axis=1),
        zero_times=np.where(was_at_zero, start_time, state.zero_times),
        stretch_times=stretch_times,
    )


def _cut_slices(setup: DetectorSetup, state: DetectorState, table: np.ndarray) -> DetectorState:
    """Chooses the slices from the first period's rows, and begins a sum in each."""
    num_events = len(setup.events.names)
    chosen = slices.cut(table, setup.columns, with_pairs=num_events <= _MAX_EVENTS_WITH_PAIRS)
    sums = cusum.init(chosen.size, num_events)
    return state._replace(slices=chosen, sums=sums, zero_times=np.zeros(sums.cusums.shape))
