"""The cumulative sums along one logged model's stream, as functions from state to state.

It gathers rows into periods, cuts the slices from the first, and adds each period to the sums of
the means and to those of the errors' sizes. `cusum_findings` reads the findings off its state.
"""

import math
from typing import NamedTuple

import numpy as np

from rolling_regret._core import durations, pytrees, serialise
from rolling_regret.metrics import base
from rolling_regret.monitoring import cusum, cusum_changes, cusum_errors, events, periods, slices

_MIN_ROWS_IN_WEEK = 200  # A period that is cut to a week keeps at least so many rows.
_MAX_EVENTS_WITH_PAIRS = 3  # With more, pairs of halves would make too many sums.
_MAX_SAMPLED_ROWS = 1024


class DetectorSetup(NamedTuple):
    """What stays fixed. `period` and `burn_in` are in rows, and a row has `num_scores` scores."""

    columns: list[slices.WatchedColumn]
    events: events.Events
    period: int
    burn_in: int
    num_scores: int


@serialise.stored("counts", "time", "table", "predicted", "observed", "scores", "labels")
class EventRows(NamedTuple):
    """What the sums need of each row.

    Attributes:
        counts: Whether its weight is not 0. Weights say no more, since ones that follow the label
            would void the test.
        time: NaN in a stream without times.
        table: The watched columns before scaling, and last the prediction.
        predicted: The value of each event, and `observed` likewise.
        scores: The logged ones. NaN, like the `(rows, outputs)` labels, where they were not kept.
    """

    counts: np.ndarray
    time: np.ndarray
    table: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


@serialise.stored("buffer", "slices", "sums", "errors", "member_bits", "degraded_periods")
class DetectorState(NamedTuple):
    """What is carried from one chunk to the next. There are no slices before the first period.

    Attributes:
        sums: Those of the events' means.
        member_bits: Which of a sample of the last period's rows were in each slice, packed.
        degraded_periods: The number of periods up to the last one that left the model degraded.
    """

    buffer: periods.PeriodBuffer[EventRows]
    slices: slices.Slices
    sums: cusum.CusumState
    errors: cusum_errors.ErrorState
    member_bits: np.ndarray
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
        num_scores=len(schema.classes or ()) or schema.outputs or 1,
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
        scores=np.zeros((0, setup.num_scores)),
        labels=np.zeros((0, len(setup.events.error_names))),
    )
    return DetectorState(
        buffer=periods.PeriodBuffer(start, no_rows),
        slices=slices.Slices(),
        sums=cusum.init(0, num_events),
        errors=cusum_errors.init(setup.events, slices.Slices(), np.zeros(0, bool)),
        member_bits=np.zeros((0, 0), np.uint8),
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
    time = samples.clock
    if time is None:
        time = np.full(batch.size, np.nan)
    features = np.zeros((batch.size, len(setup.columns)))
    features[counts] = slices.tabulate(setup.columns, samples.raw, time[counts])
    values = events.measure(setup.events, scores, batch.labels)
    return EventRows(
        counts=counts,
        time=time,
        table=np.column_stack([features, values.prediction]),
        predicted=values.predicted,
        observed=values.observed,
        scores=scores,
        labels=batch.labels.reshape(batch.size, -1),
    )


def _add_period(setup: DetectorSetup, state: DetectorState, period: EventRows) -> DetectorState:
    rows = pytrees.take(period, period.counts)
    if state.sums.num_periods == 0:
        state = _cut_slices(setup, state, rows.table)
    kind = setup.events.kind
    time = period.time[0]
    in_band = state.slices.bands.flag(rows.table)
    members = state.slices.members(in_band)
    sums = cusum.update(state.sums, kind, members, rows.predicted, rows.observed, time)
    errors = _add_errors(setup, state.errors, rows, in_band, time)

    is_degraded = errors.is_degraded
    if sums.alarms.any():
        is_blank = state.slices.flag_blanks(setup.columns)
        sums = cusum_changes.restart_after_recovery(sums)
        sums = cusum_changes.restart_after_outage(state.sums, sums, is_blank)
        is_new = cusum_changes.flag_new(sums, state.slices.flag_times(setup.columns))
        has_changed = cusum_changes.has_changed(sums, kind, is_new)
        is_degraded |= bool((sums.alarms & has_changed).any())
    if is_degraded:
        state = state._replace(degraded_periods=sums.num_periods)

    member_bits = np.packbits(members[:, :: math.ceil(setup.period / _MAX_SAMPLED_ROWS)], axis=1)
    return state._replace(sums=sums, errors=errors, member_bits=member_bits)


def _add_errors(
    setup: DetectorSetup,
    state: cusum_errors.ErrorState,
    rows: EventRows,
    in_band: np.ndarray,
    time: float,
) -> cusum_errors.ErrorState:
    has_label = ~np.isnan(rows.labels[:, 0])
    rows = pytrees.take(rows, has_label)
    values = rows.predicted if setup.events.kind == "count" else rows.scores
    predictions = cusum_errors.Predictions(values, rows.labels)
    return cusum_errors.update(
        setup.events, state, in_band.compress(has_label, axis=1), predictions, time
    )


def _cut_slices(setup: DetectorSetup, state: DetectorState, table: np.ndarray) -> DetectorState:
    """Chooses the slices from the first period's rows, and begins a sum in each."""
    num_events = len(setup.events.names)
    chosen = slices.cut(table, setup.columns, with_pairs=num_events <= _MAX_EVENTS_WITH_PAIRS)
    sums = cusum.init(chosen.size, num_events)
    errors = cusum_errors.init(setup.events, chosen, chosen.flag_blanks(setup.columns))
    return state._replace(slices=chosen, sums=sums, errors=errors)
