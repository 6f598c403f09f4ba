"""The monitor as a metric: two detectors watch each logged model, and give one verdict."""

from typing import NamedTuple

import numpy as np

from rolling_regret._core import durations, serialise
from rolling_regret.metrics import base
from rolling_regret.metrics.monitor_records import AuditTotals, Period
from rolling_regret.metrics.span import Span
from rolling_regret.monitoring import (
    challenger,
    challenger_totals,
    cusum_detector,
    cusum_findings,
    verdict,
)


class MonitorSetup(NamedTuple):
    """What stays fixed for one logged model."""

    audit: challenger.AuditSetup
    detector: cusum_detector.DetectorSetup


@serialise.stored("audit", "totals", "detector")
class MonitorState(NamedTuple):
    """One logged model's audit, the totals of its periods, and its cumulative sums."""

    audit: challenger.AuditState
    totals: challenger_totals.RunningTotals
    detector: cusum_detector.DetectorState


def metric(scope: base.Scope) -> base.Metric | None:
    """Makes the monitor of a scope's logged models, whose outputs' `aux` are their scores."""
    setups = {index: setup_of(scope, run) for index, run in enumerate(scope.runs) if run.logged}
    if not setups:
        return None

    def init_all() -> list[MonitorState]:
        """Returns a state for each logged model."""
        return [init(setup) for setup in setups.values()]

    def update_all(
        states: list[MonitorState], samples: base.Samples
    ) -> tuple[list[MonitorState], list[base.Series]]:
        """Advances each logged model, and tabulates the periods that have ended."""
        new_states = []
        series = []
        for (index, setup), state in zip(setups.items(), states, strict=True):
            state, ended = update(setup, state, samples, samples.outputs[index].aux)
            new_states.append(state)
            columns = _tabulate(ended, with_times=samples.clock is not None)
            starts = np.array([period.start for period in ended], np.int64)
            run = scope.runs[index]
            series.append(base.Series((run.index,), scope.window, starts, columns, "periods"))
        return new_states, series

    def result_all(
        states: list[MonitorState], effort: base.Effort
    ) -> tuple[list[base.Fields], list[base.Series]]:
        """Gives each run its field `audit`, which is None for a learner."""
        fields: list[base.Fields] = [{"audit": None} for _ in scope.runs]
        for (index, setup), state in zip(setups.items(), states, strict=True):
            fields[index] = {"audit": result(setup, state)}
        return fields, []

    return base.Metric(init_all, update_all, result_all)


def setup_of(scope: base.Scope, run: base.ScoredRun) -> MonitorSetup:
    """Sets both detectors up for one of a scope's logged models."""
    delay = durations.delay_in_rows(scope.config.data.label_delay, scope.schema.spacing)
    return MonitorSetup(
        audit=challenger.setup_of(run.model, scope.window, delay),
        detector=cusum_detector.setup_of(scope),
    )


def init(setup: MonitorSetup) -> MonitorState:
    """Returns the state before any row."""
    return MonitorState(
        audit=challenger.init(setup.audit),
        totals=challenger_totals.RunningTotals(),
        detector=cusum_detector.init(setup.detector),
    )


def update(
    setup: MonitorSetup, state: MonitorState, samples: base.Samples, scores: np.ndarray
) -> tuple[MonitorState, list[challenger.AuditPeriod]]:
    """Gives rows and their logged scores to both detectors, and returns the audit's new periods."""
    audit, ended = challenger.update(
        setup.audit, state.audit, samples.batch, scores, samples.outstanding, samples.clock
    )
    totals = state.totals
    for period in ended:
        if period.start >= setup.detector.burn_in:
            totals = challenger_totals.update(totals, period)
    detector = cusum_detector.update(setup.detector, state.detector, samples, scores)
    return MonitorState(audit, totals, detector), ended


def result(setup: MonitorSetup, state: MonitorState) -> AuditTotals | None:
    """Returns the totals and the verdict, or None before the first period after the burn-in."""
    if state.totals.num_periods == 0:
        return None
    return verdict.decide(
        totals=challenger_totals.summarise(state.totals),
        drift=challenger_totals.find_drift(state.totals, setup.audit.window),
        slices=cusum_findings.report(setup.detector, state.detector),
    )


def periods_of(series: base.Series) -> list[Period]:
    """Reads the periods back from a series that the metric's update has given."""
    columns = {name: values[0].tolist() for name, values in series.columns.items()}
    periods = []
    for index, start in enumerate(series.starts.tolist()):
        span = None
        if "time" in columns:
            span = Span.of(columns["time"][index], columns["end_time"][index])
        period = Period(
            start=start,
            span=span,
            weight=columns["weight"][index],
            loss=columns["loss"][index],
            recoverable=columns["recoverable"][index],
            standard_error=columns["standard_error"][index],
            stale=bool(columns["stale"][index]),
        )
        periods.append(period)
    return periods


def _tabulate(periods: list[challenger.AuditPeriod], *, with_times: bool) -> dict[str, np.ndarray]:
    """Returns the columns of the stored table of periods, each `(1, periods)`."""
    columns = {
        "loss": [period.loss for period in periods],
        "weight": [period.weight for period in periods],
        "recoverable": [period.recoverable for period in periods],
        "standard_error": [period.standard_error for period in periods],
        "stale": [float(period.stale) for period in periods],
    }
    if with_times:
        columns["time"] = [period.time for period in periods]
        columns["end_time"] = [period.end_time for period in periods]
    for index, cadence in enumerate(challenger.CADENCES):
        columns[f"refit_every_{cadence}"] = [period.refit_losses[index] for period in periods]
    return {name: np.array([values], np.float64) for name, values in columns.items()}
