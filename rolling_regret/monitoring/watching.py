"""The monitor as a metric: it gathers each logged model's periods, and reads off the findings."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import durations
from rolling_regret.data.schema import CALENDAR_SIZES, Schema
from rolling_regret.metrics import base, measures, monitor_records
from rolling_regret.monitoring import cusum, slices, verdict
from rolling_regret.monitoring.cusum import EXPECTED, PREDICTED, RESIDUAL, ROWS, SLOPE, SQUARES

_MOST_NUMERIC, _MOST_COLUMNS, _MOST_CLASSES, _MOST_PAIRED_EVENTS = 100, 600, 12, 3
_LEAST_PERIODS, _LEAST_EVENTS, _LEAST_ROWS = 4, 10, 200
_OF_PREDICTION = 0.6  # A band of the prediction says less about the cause than a column's does.
_LEAST_CHANGE, _CHANGE_ERRORS = 0.3, 3.5  # In shifts, and in standard errors.
_MOST_CANDIDATES, _MOST_FINDINGS, _SAMPLED_ROWS = 400, 5, 1024
_NO_SEGMENTS = slices.Segments(np.zeros((0, 3)), np.zeros((0, 2), int))


class WatchState(NamedTuple):
    """One logged model's.

    Attributes:
        held: The unfinished period's rows: whether each counts, its time, its columns, its events.
        sampled: Which segments some of the last period's rows were in, as bits.
        dates: The times at which each of the sums began, and `edges` those of the stretches.
        recovered: The periods up to the last one after which the model was degraded.
    """

    position: int = 0
    held: np.ndarray | None = None
    parts: slices.Segments = _NO_SEGMENTS
    sums: cusum.MonitorState = cusum.init()
    sampled: np.ndarray | None = None
    dates: np.ndarray | None = None
    edges: np.ndarray = np.zeros(0)
    recovered: int = 0


class _Column(NamedTuple):
    """Its place among the raw features. `value` is an indicator's category."""

    place: int
    name: str
    value: str | None = None


def metric(scope: base.Scope) -> base.Metric | None:
    """For each logged model, whose outputs' `aux` are its scores."""
    logged = [place for place, run in enumerate(scope.runs) if run.logged]
    watch = _Watch(scope, _columns(scope.schema))

    def update(states: list[WatchState], samples: base.Samples) -> tuple[Any, list[base.Series]]:
        pairs = zip(states, logged, strict=True)
        return [watch.update(state, samples, samples.outputs[x].aux) for state, x in pairs], []

    def result(states: list[WatchState], _: base.Effort) -> tuple[list[base.Fields], list[Any]]:
        found = dict(zip(logged, map(watch.result, states), strict=True))
        return [{"watched": found.get(place)} for place in range(len(scope.runs))], []

    return base.Metric(lambda: [WatchState() for _ in logged], update, result) if logged else None


@dataclasses.dataclass(frozen=True)
class _Watch:
    scope: base.Scope
    columns: list[_Column]

    @property
    def period(self) -> int:
        """A window; but about a week if that is less, since no burst lasts for several."""
        spacing = self.scope.schema.spacing
        week = max(durations.samples("7d", spacing), _LEAST_ROWS) if spacing else self.scope.window
        return min(self.scope.window, week)

    @property
    def kind(self) -> cusum.Kind:
        model = self.scope.runs[0].model
        if self.scope.schema.classes or measures.of(model).quantile:
            return "share"
        return "count" if measures.link_of(model) == "exp" else "number"

    @property
    def events(self) -> list[str]:
        """What is predicted and observed, in words."""
        schema = self.scope.schema
        if classes := schema.classes:
            named = [f"the share of {x!r}" for x in classes[len(classes) == 2 :]]
            return named if len(named) <= _MOST_CLASSES else ["the share predicted rightly"]
        names = schema.target.split(", ") if schema.outputs else [schema.target]
        words = (
            "the share of {!r} at or below the prediction"
            if self.kind == "share"
            else "the mean of {!r}"
        )
        return list(map(words.format, names))

    def update(self, state: WatchState, samples: base.Samples, logged: np.ndarray) -> WatchState:
        window, rows = self.period, self._rows(samples, logged)
        held = rows if state.held is None else np.vstack([state.held, rows])
        for first in range(0, len(held) - window + 1, window):
            if state.position >= int(self.scope.config.burn_in):
                state = self._after(state, held[first : first + window])
            state = state._replace(position=state.position + window)
        return state._replace(held=held[len(held) // window * window :].copy())

    def result(self, state: WatchState) -> verdict.SliceReport:
        sums, doubt = state.sums, None
        if sums.periods < _LEAST_PERIODS:
            doubt = f"a verdict takes {_LEAST_PERIODS} periods, and there are {sums.periods}"
            return verdict.SliceReport([], f"{doubt}. Wait, or shorten the window")
        if self.kind != "number" and sums.totals[EXPECTED, 0].max() < _LEAST_EVENTS:
            doubt = "too few events were expected so far to tell"
        findings = [self._finding(state, *x) for x in self._distinct(state)]
        first = state.position - sums.periods * self.period
        recovered = first + state.recovered * self.period if state.recovered else None
        return verdict.SliceReport(findings, doubt, recovered)

    def _rows(self, samples: base.Samples, logged: np.ndarray) -> np.ndarray:
        """Weights only say whether a row counts: ones that follow the label would void the test."""
        _, labels, *weights = samples.batch.chunk
        counts = weights[0] > 0 if weights else np.ones(len(labels), bool)
        raw = samples.raw[:, [x.place for x in self.columns]]
        table = np.zeros((len(labels), len(self.columns)))
        table[counts] = raw.toarray() if sparse.issparse(raw) else raw
        predicted, observed = logged, labels.reshape(len(labels), -1)
        if self.scope.schema.classes:
            predicted = np.exp(logged) / np.exp(logged).sum(axis=1, keepdims=True)
            observed = observed == np.arange(logged.shape[1])
            if logged.shape[1] > _MOST_CLASSES:
                best = logged.argmax(axis=1)[:, None]
                predicted, observed = (
                    np.take_along_axis(x, best, 1) for x in (predicted, observed)
                )
            predicted, observed = (x[:, -len(self.events) :] for x in (predicted, observed))
        elif self.kind == "count":
            predicted = np.exp(logged)
        level = predicted.max(axis=1)
        if quantile := measures.of(self.scope.runs[0].model).quantile:
            # A label that equals its quantile may count on either side.
            observed = np.where(observed == logged, quantile, observed < logged)
            predicted = np.full(logged.shape, quantile)
        clock = np.full(len(labels), np.nan) if samples.clock is None else samples.clock
        return np.column_stack([counts, clock, table, level, predicted, observed])

    def _after(self, state: WatchState, period: np.ndarray) -> WatchState:
        width, events, time = len(self.columns) + 1, len(self.events), period[0, 1]
        table, predicted, observed = np.split(
            period[period[:, 0] > 0, 2:], [width, width + events], 1
        )
        if not state.sums.periods:
            is_indicator = np.array([*(x.value is not None for x in self.columns), False])
            parts = slices.of(table, is_indicator, paired=events <= _MOST_PAIRED_EVENTS)
            state = state._replace(parts=parts, sums=cusum.init(len(parts.pairs), events))
        before = state.sums
        sums = cusum.update(before, self.kind, state.parts, table, predicted, observed)
        edges = state.edges[:: sums.stretch // before.stretch]
        is_degraded = False
        if (sums.cusums >= sums.threshold).any():
            sums = _after_recovery(sums)
            is_degraded = ((sums.cusums >= sums.threshold) & self._has_changed(sums)).any()
        return state._replace(
            sums=sums,
            sampled=np.packbits(
                state.parts.members(table[:: -(-len(period) // _SAMPLED_ROWS)]), axis=1
            ),
            dates=np.where(
                before.since == before.periods, time, 0 if state.dates is None else state.dates
            ),
            edges=np.append(edges, time)[: len(sums.stretches)],
            recovered=sums.periods if is_degraded else state.recovered,
        )

    def _has_changed(self, sums: cusum.MonitorState) -> np.ndarray:
        """Whether the rows since each sum's zero were, and still are, clearly further off."""
        change, now = _changes(sums)
        error = _error(sums, sums.totals[:, None] - sums.before, sums.before)
        least = _LEAST_CHANGE * (cusum.deviation(sums) / 2 if self.kind == "number" else 1)
        is_over = change - now > np.maximum(change / 2, _error(sums, sums.recent))
        return (change > np.maximum(least, _CHANGE_ERRORS * error)) & ~is_over & (sums.since > 0)

    def _candidates(self, state: WatchState) -> Iterator[tuple[bool, Any, float]]:
        """Strongest first: whether it is a change; its shift, segment and event; its strength."""
        sums = state.sums
        alarmed, changed = sums.cusums >= sums.threshold, self._has_changed(sums)
        # But for the limit on each period, it would be an alarm: so far it may be a burst.
        is_new = (sums.periods - sums.since < _LEAST_PERIODS) & (sums.evidence > sums.threshold)
        is_off = (sums.lasting >= sums.lasting_threshold) | (alarmed & ~changed)
        # Limited sums tie, so the strength is that of the residuals themselves.
        overall = cusum.ratio(sums.totals[RESIDUAL] ** 2, 2 * sums.totals[EXPECTED])
        columns = state.parts.conditions[state.parts.pairs[:, 0], 0]
        worth = np.where(columns == len(self.columns), _OF_PREDICTION, 1)[:, None]
        for is_change, flags, strength in (
            (True, (alarmed | is_new) & changed, sums.evidence),
            (False, is_off, np.broadcast_to(overall, is_off.shape)),
        ):
            order = np.argsort(-(worth * strength)[flags], kind="stable")[:_MOST_CANDIDATES]
            for place in map(tuple, np.argwhere(flags)[order]):
                yield is_change, place, strength[place]

    def _distinct(self, state: WatchState) -> list[tuple[bool, Any]]:
        """Without those that the stronger ones account for, through the rows that they share."""
        assert state.sampled is not None
        sums, members = state.sums, np.unpackbits(state.sampled, axis=1).astype(bool)
        kept: list[tuple[bool, Any]] = []
        explained = np.zeros((members.shape[1], len(self.events)))
        for is_change, place, strength in self._candidates(state):
            _, segment, event = place
            own = self._sums(sums, is_change, place)
            every = sums.totals[:, segment] - is_change * sums.before[:, place[0], segment]
            rows, residuals = members[segment], cusum.ratio(every[RESIDUAL], every[ROWS])
            share = (
                explained[rows, event].mean() * own[ROWS] / own[RESIDUAL]
                if rows.any()
                else len(kept)
            )
            is_repeat = any(segment == other[1] for _, other in kept)
            is_own = share < 1 / 3 and (
                not kept or strength * (1 - share) ** 2 > 2 * sums.threshold
            )
            if is_own and not is_repeat:
                kept.append((is_change, place))
                explained[rows] = np.where(
                    abs(residuals) > abs(explained[rows]), residuals, explained[rows]
                )
        # A spell that is over accounts for other segments too, but is no finding.
        lasts = _lasts(sums)
        return [x for x in kept if x[0] or lasts[x[1][1:]]][:_MOST_FINDINGS]

    def _sums(self, sums: cusum.MonitorState, is_change: bool, place: Any) -> np.ndarray:
        return sums.totals[:, *place[1:]] - is_change * sums.before[:, *place]

    def _finding(self, state: WatchState, is_change: bool, place: Any) -> monitor_records.Finding:
        assert state.dates is not None
        sums, window, (_, segment, event) = state.sums, self.period, place
        own, first = self._sums(sums, is_change, place), state.position - sums.periods * window
        one, other = (
            self._condition(*state.parts.conditions[x]) if x else None
            for x in state.parts.pairs[segment]
        )
        change: Any = "degraded" if sums.cusums[place] >= sums.threshold else "suspected"
        time = state.dates[place] if is_change else state.edges[0]
        rows, predicted, residual, _ = sums.stretches[:, :, segment, event].T
        rows = np.where(rows > 0, rows, np.nan)
        return monitor_records.Finding(
            **vars(one or monitor_records.Condition(None)),
            kind=change if is_change else "miscalibrated",
            within=other,
            since=first + int(sums.since[place]) * window * is_change,
            date=None if np.isnan(time) else durations.dates(time)[0],
            measure=self.events[event],
            rows=int(own[ROWS]),
            predicted=float(own[PREDICTED] / own[ROWS]),
            observed=float((own[PREDICTED] + own[RESIDUAL]) / own[ROWS]),
            course=monitor_records.Course(
                (first + np.arange(len(rows)) * sums.stretch * window).tolist(),
                state.edges.tolist(),
                (predicted / rows).tolist(),
                ((predicted + residual) / rows).tolist(),
            ),
        )

    def _condition(self, column: float, low: float, high: float) -> monitor_records.Condition:
        _, name, value = [*self.columns, _Column(0, monitor_records.PREDICTION)][int(column)]
        if value is not None or low == slices.LARGEST:
            return monitor_records.Condition(name, value=value or "(missing)")
        ends = (float(x) if abs(x) < slices.LARGEST else None for x in (low, high))
        return monitor_records.Condition(name, (next(ends), next(ends)))


def _changes(sums: cusum.MonitorState) -> tuple[np.ndarray, np.ndarray]:
    """How much further off than before each sum's zero its rows are: since then, and lately."""
    # A segment that is new is compared with all the rows before it.
    earlier = np.where(sums.before[ROWS] == 0, sums.overall, cusum.effect(sums.before))
    sign = np.sign(cusum.SHIFTS)[:, None, None]
    after, lately = map(cusum.effect, (sums.totals[:, None] - sums.before, sums.recent))
    return sign * (after - earlier), sign * (lately - earlier)


def _after_recovery(sums: cusum.MonitorState) -> cusum.MonitorState:
    """Once the strongest alarm is clearly over, so are those that only shared its rows.

    They are too faint to show that for themselves, and would take many periods to fall.
    """
    (change, now), error = _changes(sums), _error(sums, sums.recent)
    alarmed = sums.cusums >= sums.threshold
    is_over = alarmed & (change - now > np.maximum(change / 2, 3 * error))
    if not is_over.flat[(sums.evidence * alarmed).argmax()]:
        return sums
    return cusum.restarted(sums, (now < 2 * error) | is_over)


def _lasts(sums: cusum.MonitorState) -> np.ndarray:
    """Whether a segment's error was there from the start, and is not clearly over."""
    halves, (first, *_, last) = (np.array_split(sums.stretches, n) for n in (2, 4))
    whole, early, late, start, now = (
        cusum.effect(x.sum(axis=0)) for x in (sums.stretches, *halves, first, last)
    )
    sign, size, error = np.sign(whole), np.abs(whole), _error(sums, sums.totals)
    # A quarter has twice the error of the whole; or more, if it holds a burst.
    spread = cusum.effect(last.swapaxes(0, 1)).std(axis=0) / len(last) ** 0.5
    is_over = size / 2 - sign * now > np.maximum(4 * error, 3 * spread)
    is_steady = (sign * np.array([early, late, start]) > size / 3).all(axis=0)
    return is_steady & (sign * early > 3 * error) & ~is_over


def _error(sums: cusum.MonitorState, *parts: np.ndarray) -> np.ndarray:
    """The standard error of one part's effect, or of the difference of two."""
    each = (cusum.ratio(np.maximum(x[EXPECTED], x[SQUARES]), x[SLOPE] ** 2) for x in parts)
    return np.sqrt(sum(each) * sums.dispersion)


def _columns(schema: Schema) -> list[_Column]:
    """The numeric columns, the categories and the calendar's parts, as far as there is room."""
    names = schema.names or [
        f"feature {place}" for place in range(min(schema.width, _MOST_NUMERIC))
    ]
    numeric = [_Column(*each) for each in enumerate(names[:_MOST_NUMERIC])]
    values = [(name, value) for name, known in schema.categories.items() for value in known]
    values += [
        (f"the time's {x}", str(i)) for x in schema.calendar for i in range(CALENDAR_SIZES[x])
    ]
    return (numeric + [_Column(schema.width + i, *x) for i, x in enumerate(values)])[:_MOST_COLUMNS]
