"""Mixes the trivial forecasts of each series, so that a learner with zero weights has their best.

The experts are the series' last value, its mean, its recent level, the mean of all series, and its
value one season ago for each season. Each is judged by the logarithm of its mean squared error
over the last value's. A young series borrows that figure from all series. The weights are
exponential in it, and grow sharper with the evidence.

All that a row learns is what its own lags show, so no label is used before it has arrived. What
series learn from each other counts only from the next time on, so their order does not matter.
"""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rolling_regret._core import durations, serialise
from rolling_regret.data.schema import Schema
from rolling_regret.pipeline import outliers
from rolling_regret.pipeline.lags import Length, RowPast

# How many rows of one series each fading mean remembers.
_MEAN_MEMORY = 1024
_LEVEL_MEMORY = 10
_ERROR_MEMORY = 1024
_POOL_MEMORY = 1024  # Rows of all series.

_POOL_ROWS = 10  # All series together count as so many of a series' own rows.
_MAX_SHARPNESS = 20.0
_MAX_POOLED_RATIO = 4.0  # Of one series' logarithm, so that no one series decides for all.
_MAX_OWN_RATIO = 40.0  # An error of exactly 0 has no logarithm.
_POOL_DEVIATIONS = 4  # A series that lies further from all series' mean does not use that mean.
_EPISODE = 4  # Labels. A large move that follows another so soon is part of the same event.
_MIN_MOVES = 3  # Until then a series has no scale.


class Evidence(NamedTuple):
    """How one expert has done in one series.

    Attributes:
        rows: How often it has been judged, up to the memory.
        error: Its fading mean squared error, and `reference` the last value's on the same rows.
        log_ratio: The logarithm of the one over the other.
    """

    rows: float = 0
    error: float = 0.0
    reference: float = 0.0
    log_ratio: float = 0.0


class SeriesState(NamedTuple):
    """What has been learnt of one series.

    Attributes:
        newest: The row number of the newest label that it has learnt from.
        oldest: The row number of the oldest label that its lags may use.
        labels: How many labels it has learnt from.
        mean: Their fading mean, and `level` one that fades fast.
        moves: How many moves from one label to the next it has seen, and `scale` their usual size.
        peak: The largest move that may recur, and `new_peak` the largest that is not that old yet.
        evidence: For each expert but the last value.
    """

    newest: float = -1.0
    oldest: float = 0.0
    labels: float = 0
    mean: float = 0.0
    level: float = 0.0
    moves: float = 0
    scale: float = 0.0
    peak: float = 0.0
    new_peak: float = 0.0
    new_peak_age: float = 0
    evidence: tuple[Evidence, ...] = ()


class Pool(NamedTuple):
    """What has been learnt of all series.

    Attributes:
        labels: How many labels there have been, with their fading `mean` and `variance`.
        rows: For each expert, how often it has been judged, and `log_ratios` the fading mean.
    """

    labels: float
    mean: float
    variance: float
    rows: tuple[float, ...]
    log_ratios: tuple[float, ...]


class ForecastState(NamedTuple):
    """Each series' state; the pool as of before the time `clock`; and the `newer` pool with it."""

    series: Mapping[float, SeriesState]
    pool: Pool
    newer: Pool
    clock: float = -math.inf

    def to_arrays(self) -> serialise.Arrays:
        """Gives the state as named arrays, with the series on their first axis."""
        states = self.series.values()
        shape = (len(states), len(self.pool.rows), len(_EVIDENCE_FIELDS))
        evidence = np.array([state.evidence for state in states], np.float64).reshape(shape)
        arrays = {"series": np.array(list(self.series), np.float64), "clock": np.array(self.clock)}
        for name in _SERIES_FIELDS:
            arrays[name] = np.array([getattr(state, name) for state in states], np.float64)
        for index, name in enumerate(_EVIDENCE_FIELDS):
            arrays[f"evidence/{name}"] = evidence[..., index]
        for folder, pool in (("pool", self.pool), ("newer", self.newer)):
            for name in _POOL_FIELDS:
                arrays[f"{folder}/{name}"] = np.array(getattr(pool, name), np.float64)
        return arrays

    @staticmethod
    def from_arrays(arrays: serialise.Arrays, like: "ForecastState") -> "ForecastState":
        """Inverts `to_arrays`."""

        def read_pool(folder: str) -> Pool:
            labels, mean, variance, rows, ratios = (
                arrays[f"{folder}/{name}"].tolist() for name in _POOL_FIELDS
            )
            return Pool(labels, mean, variance, tuple(rows), tuple(ratios))

        table = np.stack([arrays[f"evidence/{name}"] for name in _EVIDENCE_FIELDS], axis=-1)
        evidence = [tuple(map(Evidence._make, own)) for own in table.tolist()]
        states = map(SeriesState, *(arrays[name].tolist() for name in _SERIES_FIELDS), evidence)
        series = dict(zip(arrays["series"].tolist(), states, strict=True))
        return ForecastState(series, read_pool("pool"), read_pool("newer"), float(arrays["clock"]))


_SERIES_FIELDS = (
    "newest",
    "oldest",
    "labels",
    "mean",
    "level",
    "moves",
    "scale",
    "peak",
    "new_peak",
    "new_peak_age",
)
_EVIDENCE_FIELDS = ("rows", "error", "reference", "log_ratio")
_POOL_FIELDS = ("labels", "mean", "variance", "rows", "log_ratios")
_NUM_MEANS = 3  # The series' mean, its level, and the mean of all series.


class Forecast(NamedTuple):
    """One row's forecast, and its series' `scale` or 0, `peak` and `oldest`."""

    value: float
    scale: float
    peak: float
    oldest: float


@dataclasses.dataclass(frozen=True)
class Forecaster:
    """Finds each row's forecast from its lags.

    Attributes:
        lags: What it needs of a row's past: the newest label, and what that was forecast as by the
            last value; then, for each season, the label of a season ago and likewise.
        has_series: Whether there are several series.
    """

    lags: tuple[Length, ...]
    has_series: bool

    @staticmethod
    def of(schema: Schema, delay: Length) -> "Forecaster":
        """Makes the forecaster for labels that are so late."""
        step = schema.step or 1
        horizon = durations.delay_in_rows(delay, step) + 1
        lengths: list[Length] = [1, 2 * horizon]
        for season in schema.seasons if schema.regular else ():
            # The latest season whose label has arrived.
            count = math.ceil((horizon - 1 / 2) * step / durations.seconds(season))
            lengths.append(durations.extend(season, count, 0, step))
            lengths.append(durations.extend(season, count, horizon, step))
        return Forecaster(tuple(lengths), bool(schema.series))

    def init(self) -> ForecastState:
        """Returns the state before any row."""
        none = (0.0,) * (_NUM_MEANS + len(self.lags) // 2 - 1)
        pool = Pool(0, 0.0, 0.0, none, none)
        return ForecastState({}, pool, pool)

    def forecast(
        self,
        state: ForecastState,
        rows: Sequence[RowPast],
        clipping: outliers.ClipState,
        *,
        in_sequence: bool,
    ) -> tuple[ForecastState, list[Forecast]]:
        """Forecasts rows, each after those before it or else each as if it were the next."""
        series = dict(state.series) if in_sequence else {}
        pool = state.pool
        newer = state.newer
        clock = state.clock
        forecasts = []
        for row in rows:
            if row.time > clock:
                pool = newer
            elif not in_sequence:
                pool = state.pool
            own = (series if in_sequence else state.series).get(row.series)
            if own is None:
                own = SeriesState(evidence=(Evidence(),) * len(pool.rows))
            is_new = row.numbers[0] > own.newest
            if is_new:
                own = self._learn(own, pool, row)
                if own.labels == outliers.OPENING:
                    own = _restart_if_spoilt(own, row, clipping)
            forecasts.append(self._mix(own, pool, row))
            if in_sequence:
                series[row.series] = own
                clock = max(clock, row.time)
                if is_new and self.has_series:
                    newer = _add_to_pool(newer, own, row.labels[0])
        if not in_sequence:
            return state, forecasts
        return ForecastState(series, pool, newer, clock), forecasts

    def _list_experts(
        self, own: SeriesState, pool: Pool, row: RowPast, first_season: int
    ) -> list[float | None]:
        """Gives the forecast of each expert but the last value, or None where it has none."""
        is_typical = (own.mean - pool.mean) ** 2 <= _POOL_DEVIATIONS**2 * pool.variance
        experts: list[float | None] = [own.mean, own.level, pool.mean if is_typical else None]
        for index in range(first_season, len(row.labels), 2):
            experts.append(row.labels[index] if row.numbers[index] >= own.oldest else None)
        return experts

    def _learn(self, own: SeriesState, pool: Pool, row: RowPast) -> SeriesState:
        """Judges the experts on the series' newest label, and adds it to the means."""
        label, last_value, *_ = row.labels
        evidence = own.evidence
        moves = own.moves
        scale = own.scale
        peak = own.peak
        new_peak = own.new_peak
        age = own.new_peak_age + 1 if new_peak else 0
        if age >= _EPISODE:
            peak = new_peak
            new_peak = age = 0
        if own.labels and row.numbers[1] >= own.oldest:
            reference = (label - last_value) ** 2
            experts = self._list_experts(own, pool, row, first_season=3)
            evidence = tuple(
                seen if expert is None else _judge(seen, (label - expert) ** 2, reference)
                for seen, expert in zip(evidence, experts, strict=True)
            )
            move = abs(label - last_value)
            if move > peak:
                new_peak = max(new_peak, move)
            if move or scale:
                moves += 1
                move = min(move, outliers.LABEL_FACTOR * scale or move)
                scale += (move - scale) / min(moves, _ERROR_MEMORY)
        labels = own.labels + 1
        mean = own.mean + (label - own.mean) / min(labels, _MEAN_MEMORY)
        level = own.level + (label - own.level) / min(labels, _LEVEL_MEMORY)
        return SeriesState(
            row.numbers[0],
            own.oldest,
            labels,
            mean,
            level,
            moves,
            scale,
            peak,
            new_peak,
            age,
            evidence,
        )

    def _mix(self, own: SeriesState, pool: Pool, row: RowPast) -> Forecast:
        if not own.labels:
            return Forecast(pool.mean, 0.0, own.peak, own.oldest)
        values = [row.labels[0]]
        log_weights = [0.0]
        sharpness = 1.0
        untried_seasons = []
        experts = self._list_experts(own, pool, row, first_season=2)
        for index, (expert, seen) in enumerate(zip(experts, own.evidence, strict=True)):
            rows = pool.rows[index]
            if expert is None:
                continue
            if not (seen.rows or rows):
                if index >= _NUM_MEANS:
                    untried_seasons.append(expert)
                continue
            borrowed = min(rows, _POOL_ROWS)
            total = seen.rows * seen.log_ratio + borrowed * pool.log_ratios[index]
            values.append(expert)
            log_weights.append(-total / (seen.rows + borrowed))
            sharpness = max(sharpness, (seen.rows + rows) / 2)
        sharpness = min(sharpness, _MAX_SHARPNESS)
        best = max(log_weights)
        weights = [math.exp(sharpness * (each - best)) for each in log_weights]
        value = sum(map(operator.mul, weights, values)) / sum(weights)
        # A season that nothing has judged yet is met halfway, if the series has moved about as far.
        for expert in untried_seasons:
            if abs(expert - value) <= 2 * max(own.peak, own.new_peak):
                value = (value + expert) / 2
        return Forecast(value, own.scale if own.moves >= _MIN_MOVES else 0.0, own.peak, own.oldest)


def _judge(seen: Evidence, squared_error: float, squared_reference: float) -> Evidence:
    rows = min(seen.rows + 1, _ERROR_MEMORY)
    error = seen.error + (squared_error - seen.error) / rows
    reference = seen.reference + (squared_reference - seen.reference) / rows
    if error > 0 and reference > 0:
        log_ratio = math.log(error) - math.log(reference)
    else:
        log_ratio = _MAX_OWN_RATIO * ((error > 0) - (reference > 0))
    return Evidence(rows, error, reference, log_ratio)


def _restart_if_spoilt(own: SeriesState, row: RowPast, clipping: outliers.ClipState) -> SeriesState:
    """Forgets a series' first labels if one was an outlier. It goes on from the newest."""
    if own.oldest or not clipping.opened_badly(row.series):
        return own
    label = row.labels[0]
    none = (Evidence(),) * len(own.evidence)
    return SeriesState(own.newest, own.newest, 1, label, label, evidence=none)


def _add_to_pool(pool: Pool, own: SeriesState, label: float) -> Pool:
    labels = min(pool.labels + 1, _POOL_MEMORY)
    deviation = label - pool.mean
    mean = pool.mean + deviation / labels
    variance = pool.variance + (deviation * (label - mean) - pool.variance) / labels
    all_rows = []
    log_ratios = []
    for seen, rows, pooled in zip(own.evidence, pool.rows, pool.log_ratios, strict=True):
        if seen.error or seen.reference:
            rows = min(rows + 1, _POOL_MEMORY)
            limited = min(max(seen.log_ratio, -_MAX_POOLED_RATIO), _MAX_POOLED_RATIO)
            pooled += (limited - pooled) / rows
        all_rows.append(rows)
        log_ratios.append(pooled)
    return Pool(labels, mean, variance, tuple(all_rows), tuple(log_ratios))
