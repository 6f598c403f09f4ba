"""Reads the findings off the cumulative sums: where a model is wrong, since when, and by how much.

One fault raises the sums of every slice that shares its rows. So the high sums are only
candidates, and those that stronger ones account for are dropped.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import durations, pytrees
from rolling_regret.metrics.monitor_records import Course, Finding, FindingKind, RowCondition
from rolling_regret.monitoring import cusum, cusum_changes, slices
from rolling_regret.monitoring.cusum_detector import DetectorSetup, DetectorState
from rolling_regret.monitoring.verdict import SliceReport

_MIN_PERIODS = 4  # An alarm takes so many, since each period's gain is limited.
_MIN_EXPECTED_EVENTS = 10
_PREDICTION_WORTH = 0.6  # A band of the prediction says less about the cause than a column's does.
_TIME_WORTH = 0.9  # A time's part yields to a column, or to all rows, that says about as much.
_MAX_EXPLAINED_SHARE = 1 / 3  # Of a finding's residuals, that stronger ones may account for.
_MAX_CANDIDATES = 400  # Of changes, and as many of lasting errors.
_MAX_FINDINGS = 5


class _Candidate(NamedTuple):
    """A high sum, by its indices. If it is no change, it is an error from the start."""

    is_change: bool
    shift: int
    slice_index: int
    event: int
    strength: float


def report(setup: DetectorSetup, state: DetectorState) -> SliceReport:
    """Returns what the sums show after the periods so far."""
    sums = state.sums
    if sums.num_periods < _MIN_PERIODS:
        too_few = f"a verdict takes {_MIN_PERIODS} periods, and there are {sums.num_periods}"
        return SliceReport([], doubt=f"{too_few}. Wait, or shorten the window")

    doubt = None
    expected_events = sums.totals.variance[slices.ALL_ROWS].max()
    if setup.events.kind != "number" and expected_events < _MIN_EXPECTED_EVENTS:
        doubt = "too few events were expected so far to tell"
    degraded_until = None
    if state.degraded_periods:
        degraded_until = _first_row(setup, state) + state.degraded_periods * setup.period

    candidates = _drop_explained(state, _list_candidates(setup, state))
    # A spell that is over accounts for other slices too, but is no finding.
    is_lasting = cusum_changes.is_lasting(sums)
    findings = [
        _describe(setup, state, candidate)
        for candidate in candidates
        if candidate.is_change or is_lasting[candidate.slice_index, candidate.event]
    ]
    outages = _find_large_errors(setup, state, state.errors.outages)
    large_errors = _find_large_errors(setup, state, state.errors.sizes)
    findings = _merge(outages, findings, large_errors[:1])
    return SliceReport(findings[:_MAX_FINDINGS], doubt, degraded_until)


def _find_large_errors(
    setup: DetectorSetup, state: DetectorState, sums: cusum.CusumState
) -> list[Finding]:
    """Describes each slice in which one set of the errors' sums is high, the strongest first."""
    is_high = sums.alarms | (sums.evidence > sums.threshold)
    # Evidence is shrunk where periods vary, as the onset itself makes them do most in all rows.
    since_zero = sums.sum_since_zero()
    strength = cusum.ratio(since_zero.residual**2, 2 * since_zero.variance)
    order = np.lexsort((-strength[is_high], ~sums.alarms[is_high]))
    strongest: dict[int, _Candidate] = {}
    for shift, slice_index, event in np.argwhere(is_high)[order]:
        candidate = _Candidate(True, shift, slice_index, event, strength[shift, slice_index, event])
        strongest.setdefault(slice_index, candidate)

    setup = setup._replace(events=setup.events._replace(names=setup.events.error_names))
    state = state._replace(slices=state.errors.slices, sums=sums)
    return [
        dataclasses.replace(_describe(setup, state, candidate), is_limit=True)
        for candidate in list(strongest.values())[:_MAX_FINDINGS]
    ]


def _merge(outages: list[Finding], means: list[Finding], sizes: list[Finding]) -> list[Finding]:
    """Puts first what says most about the cause. A bias or an outage makes errors large too."""
    named = {(finding.kind, finding.column, finding.value) for finding in outages}
    causes = outages + [x for x in means if (x.kind, x.column, x.value) not in named]
    kinds = {finding.kind for finding in causes}
    if "degraded" in kinds:
        return causes
    return [finding for finding in sizes if finding.kind not in kinds] + causes


def _list_candidates(setup: DetectorSetup, state: DetectorState) -> list[_Candidate]:
    """Lists the changes and then the errors from the start, each with the strongest first."""
    sums = state.sums
    is_time = state.slices.flag_times(setup.columns)
    is_new = cusum_changes.flag_new(sums, is_time)
    has_changed = cusum_changes.has_changed(sums, setup.events.kind, is_new)
    is_biased = sums.lasting >= sums.lasting_threshold
    # But for the limit on each period, it would be an alarm: so far it may be a burst.
    is_young = sums.num_periods - sums.last_zero.period < _MIN_PERIODS
    is_suspect = (is_young & (sums.evidence > sums.threshold)) | (is_new & is_biased)
    changes = (sums.alarms | is_suspect) & has_changed

    biases = (is_biased | (sums.alarms & ~has_changed)) & ~is_new
    # Limited sums tie, so the strength is that of the residuals themselves.
    bias_strength = cusum.ratio(sums.totals.residual**2, 2 * sums.totals.variance)
    bias_strength = np.broadcast_to(bias_strength, biases.shape)

    is_of_prediction = state.slices.bands.column[state.slices.main] == len(setup.columns)
    worth = np.select([is_of_prediction, is_time], [_PREDICTION_WORTH, _TIME_WORTH], 1)[:, None]

    def rank(flags: np.ndarray, strength: np.ndarray, *, is_change: bool) -> list[_Candidate]:
        """Lists the strongest of the flagged sums, in order."""
        order = np.argsort(-(worth * strength)[flags], kind="stable")[:_MAX_CANDIDATES]
        return [
            _Candidate(is_change, shift, slice_index, event, strength[shift, slice_index, event])
            for shift, slice_index, event in np.argwhere(flags)[order]
        ]

    candidates = rank(changes, sums.evidence, is_change=True)
    candidates += rank(biases, bias_strength, is_change=False)
    return candidates


def _drop_explained(state: DetectorState, candidates: list[_Candidate]) -> list[_Candidate]:
    """Drops the candidates that earlier ones account for, through the rows that they share."""
    members = np.unpackbits(state.member_bits, axis=1).astype(bool)
    # For each sampled row and event, the largest mean residual of a kept slice that it is in.
    explained = np.zeros((members.shape[1], state.sums.cusums.shape[-1]))
    kept: list[_Candidate] = []
    for candidate in candidates:
        if any(candidate.slice_index == other.slice_index for other in kept):
            continue
        rows = members[candidate.slice_index]
        event = candidate.event
        sums = _sum_rows_of(state.sums, candidate)
        if kept:
            if not rows.any():
                continue  # Nothing shows that it stands apart from the others.
            share = explained[rows, event].mean() * sums.rows[event] / sums.residual[event]
            unexplained = candidate.strength * (1 - share) ** 2
            stands_apart = share < _MAX_EXPLAINED_SHARE and unexplained > 2 * state.sums.threshold
            if not stands_apart:
                continue
        kept.append(candidate)
        residuals = cusum.ratio(sums.residual, sums.rows)
        is_larger = abs(residuals) > abs(explained[rows])
        explained[rows] = np.where(is_larger, residuals, explained[rows])
    return kept


def _sum_rows_of(state: cusum.CusumState, candidate: _Candidate) -> cusum.ResidualSums:
    """Returns each event's sums in a candidate's slice: since its change, or from the start."""
    totals = pytrees.take(state.totals, candidate.slice_index)
    if not candidate.is_change:
        return totals
    before = pytrees.take(state.last_zero.totals, (candidate.shift, candidate.slice_index))
    return jax.tree.map(np.subtract, totals, before)


def _describe(setup: DetectorSetup, state: DetectorState, candidate: _Candidate) -> Finding:
    """Puts a candidate in the user's terms."""
    kind: FindingKind = "miscalibrated"
    since = _first_row(setup, state)
    time = state.sums.stretch_times[0]
    if candidate.is_change:
        index = (candidate.shift, candidate.slice_index, candidate.event)
        kind = "degraded" if state.sums.alarms[index] else "suspected"
        since += int(state.sums.last_zero.period[index]) * setup.period
        time = state.sums.zero_times[index]

    bands = state.slices.bands
    main = slices.describe_band(bands, state.slices.main[candidate.slice_index], setup.columns)
    within = slices.describe_band(bands, state.slices.within[candidate.slice_index], setup.columns)
    main = main or RowCondition(column=None)
    date = None
    if not np.isnan(time):
        date = durations.format_times(time)[0]
    sums = pytrees.take(_sum_rows_of(state.sums, candidate), candidate.event)
    return Finding(
        column=main.column,
        range=main.range,
        value=main.value,
        kind=kind,
        within=within,
        since=since,
        date=date,
        measure=setup.events.names[candidate.event],
        rows=int(sums.rows),
        predicted=float(sums.predicted / sums.rows),
        observed=float((sums.predicted + sums.residual) / sums.rows),
        course=_trace_course(setup, state, candidate),
    )


def _trace_course(setup: DetectorSetup, state: DetectorState, candidate: _Candidate) -> Course:
    """Returns the means in a candidate's slice over each stretch of the log."""
    stretches = pytrees.take(state.sums.stretches, np.s_[:, candidate.slice_index, candidate.event])
    rows = np.where(stretches.rows > 0, stretches.rows, np.nan)
    rows_per_stretch = state.sums.periods_per_stretch * setup.period
    starts = _first_row(setup, state) + np.arange(len(rows)) * rows_per_stretch
    return Course(
        start=starts.tolist(),
        time=state.sums.stretch_times.tolist(),
        predicted=(stretches.predicted / rows).tolist(),
        observed=((stretches.predicted + stretches.residual) / rows).tolist(),
    )


def _first_row(setup: DetectorSetup, state: DetectorState) -> int:
    """Returns the number of the first row that the sums count."""
    return state.buffer.start - state.sums.num_periods * setup.period
