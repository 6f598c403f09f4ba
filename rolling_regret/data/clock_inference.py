"""Infers a stream's clock from its times, and the lags and calendar that a regular series gets."""

import dataclasses
import math

import numpy as np

from rolling_regret._core import chunks, durations, errors
from rolling_regret._core.durations import HOUR
from rolling_regret.data.columns import Role
from rolling_regret.data.readers import parsed_rows, time_parser
from rolling_regret.data.schema import Clock, DerivedFeatures, Schema
from rolling_regret.data.time_survey import TimeSurvey

_MAX_DISORDERED_SHARE = 0.25
_MAX_REPEATED_SHARE = 0.1
_RECURRING = 4  # A gap that comes so often, as a night does, is no outage.
_MAX_OFFSETS = 4  # With more, the times have no one zone.
_MAX_LAGGED_CLASSES = 10
_STEP_TOLERANCE = 0.12  # Months differ in length by about so much.
_CALENDAR_OF_SEASON = {"1d": "hour", "7d": "weekday"}


def add_clock(
    schema: Schema, times: TimeSurvey, header: parsed_rows.Header, options: parsed_rows.ReadOptions
) -> tuple[Schema, list[str]]:
    """Returns the schema with all that concerns time, and notes that say what was decided."""
    if not schema.time:
        has_row_lags = any(isinstance(lag, int) for lag in schema.lags)
        derived = dataclasses.replace(schema.derived, counts_skipped=has_row_lags)
        return dataclasses.replace(schema, derived=derived), []
    if len(times.distinct) < 2:
        raise errors.InputError(
            f"data.time: the first {times.counts.sum():,.0f} rows all have the same time, so their "
            "spacing is unknown. Give a finer time, or add the hour's column, as in "
            "data.time=day,hour."
        )
    gaps, times_repeat = _find_gaps_within_series(times)
    clock = _infer_clock(times, gaps, header)
    schema = dataclasses.replace(schema, clock=clock)
    notes = _check_order(schema, times, times_repeat)
    notes.append(_describe_clock(schema))
    has_durations = any(isinstance(x, str) for x in (*schema.lags, options.label_delay))
    if not clock.dated and (options.calendar or has_durations):
        raise errors.InputError(schema.no_dates)

    derived = schema.derived
    is_automatic = _wants_automatic_features(schema, options)
    if is_automatic and times_repeat:
        notes.append(_explain_repeated_times(schema, times))
    elif is_automatic:
        derived = _choose_features(derived, clock, options.label_delay)
        given = f"the labels of {errors.listing(map(str, derived.lags))} before"
        if derived.calendar:
            given += f", and the time's {errors.listing(derived.calendar)}"
        notes.append(f"As a series, it gets {given}. Set data.lags for others, or to 0 for none.")
    derived = dataclasses.replace(derived, counts_skipped=bool(derived.lags))
    return dataclasses.replace(schema, derived=derived), notes


def _round_count(count: int) -> int:
    """Rounds down to a power of two. What so many first rows decide stays until a file doubles."""
    return 2 ** (count.bit_length() - 1)


def _find_gaps_within_series(times: TimeSurvey) -> tuple[np.ndarray, bool]:
    """Returns the gaps between each series' distinct times, and whether many rows repeat a time."""
    count = _round_count(len(times.first_times))
    first_times = times.first_times[:count]
    first_series = times.first_series[:count]
    order = np.lexsort([first_times, first_series])
    same_series = np.diff(first_series[order]) == 0
    gaps = np.diff(first_times[order])[same_series]
    times_repeat = bool(np.sum(gaps == 0) > _MAX_REPEATED_SHARE * len(gaps))
    if not gaps.any():
        return np.diff(times.distinct), times_repeat
    return gaps[gaps > 0], times_repeat


def _infer_clock(times: TimeSurvey, gaps: np.ndarray, header: parsed_rows.Header) -> Clock:
    # Nights, weekends and missing rows make gaps of several steps, however many they are.
    step = float(np.median(gaps[gaps < 1.5 * np.quantile(gaps, 0.1)]))
    is_on_grid = abs(gaps / step - np.maximum(np.round(gaps / step), 1)) < _STEP_TOLERANCE
    regular = bool(is_on_grid.mean() > 0.6)
    if not regular:
        step = float(np.median(gaps))
    dated = time_parser.STEPS not in header.time_forms
    return Clock(
        forms=tuple(header.time_forms),
        dated=dated,
        spacing=_infer_spacing(times) if dated else None,
        step=step,
        rows_per_step=chunks.next_power_of_two(np.median(times.counts)),
        regular=regular,
        start=float(times.first_times[:6].min() - 2 * step),
        offsets=tuple(sorted(times.offsets)) if len(times.offsets) <= _MAX_OFFSETS else (),
        together=bool(header.names_of(Role.SERIES, Role.LOGGED, Role.LABEL_TIME)),
    )


def _infer_spacing(times: TimeSurvey) -> float:
    """Returns the mean seconds per row, outages aside; or the exact one, if few rows are absent."""
    count = _round_count(len(times.distinct) - 1)
    gaps = np.diff(times.distinct)[:count]
    counts = times.counts[:count]
    longest_recurring = np.sort(gaps)[-min(_RECURRING, math.ceil(len(gaps) / 2))]
    is_ordinary = gaps <= 10 * longest_recurring
    mean = gaps[is_ordinary].sum() / counts[is_ordinary].sum()
    typical = np.median(gaps) / np.median(counts)
    is_exact = np.mean(gaps == np.median(gaps)) > 0.9 and abs(mean / typical - 1) < 0.05
    return float(typical if is_exact else mean)


def _describe_clock(schema: Schema) -> str:
    name = " and ".join(map(repr, schema.time))
    if not schema.dated:
        return (
            f"The time is {name}, in plain steps. If those are a spreadsheet's days, save them as "
            "dates."
        )
    what = "a series" if schema.series else "the samples"
    is_one_at_a_time = schema.regular and (schema.step or 0) <= (schema.spacing or 0)
    gap = schema.step if schema.series or is_one_at_a_time else schema.spacing
    assert gap is not None
    return f"The time is {name}. The usual spacing of {what} is {durations.describe(gap)}."


def _check_order(schema: Schema, times: TimeSurvey, times_repeat: bool) -> list[str]:
    """Refuses rows whose order would make nonsense, and returns notes on lesser disorder."""
    rows = schema.rows or len(times.first_times)
    column = times.likely_series or "shop"
    columns = ",".join([*schema.series, column])
    advice = f"If they belong to several series, name that column, as in data.series={columns}."
    if times.behind > _MAX_DISORDERED_SHARE * rows and not schema.series:
        raise errors.InputError(
            f"data.time: {times.behind:,} of {rows:,} rows are out of order. {times.disorder}. "
            f"{advice} Otherwise sort the rows by time, with the oldest first."
        )
    if times_repeat and schema.lags:
        raise errors.InputError(
            f"data.lags: several rows share each time, so a lag could be any of them. {advice}"
        )
    if not times.descends:
        return []
    if schema.series:
        return ["The rows are taken in order of time."]
    if schema.dated and times.largest_drop <= HOUR and times.behind < rows / 100:
        return [
            f"The clock goes back by up to an hour, as it does when daylight saving ends: "
            f"{times.disorder}. The rows keep their order."
        ]
    return [
        f"Warning: some rows are out of order, and count as of the time before. {times.disorder}."
    ]


def _wants_automatic_features(schema: Schema, options: parsed_rows.ReadOptions) -> bool:
    """Tells whether the keys leave the choice open, and past labels can be of use."""
    is_chosen = options.lags or options.calendar or options.cross or schema.logged
    if is_chosen or not options.automatic:
        return False
    if not schema.num_features:
        return True
    return len(schema.classes or ()) <= _MAX_LAGGED_CLASSES


def _explain_repeated_times(schema: Schema, times: TimeSurvey) -> str:
    """Says why rows that share their times get no lags, or refuses series that lack a column."""
    columns = ",".join([*schema.series, times.likely_series or "COLUMN"])
    if schema.series and times.likely_series:
        raise errors.InputError(
            f"data.series: several rows of one series share each time, and {times.likely_series!r} "
            f"tells them apart. Set data.series={columns}; or data.lags=0, for no past labels."
        )
    prefix = "Warning: several" if times.likely_series else "Several"
    return (
        f"{prefix} rows share each time, so past labels are no features. If they belong to "
        f"several series, set data.series={columns}."
    )


def _choose_features(derived: DerivedFeatures, clock: Clock, delay: int | str) -> DerivedFeatures:
    """Chooses the newest labels that have arrived, and each season's with the one a step before.

    The length of the data has no part in it, so the choice stays the same as the data grows.
    """
    step = clock.step or 1
    soonest = durations.delay_in_rows(delay, step) + 1
    lags: list[int | str] = [soonest, soonest + 1, soonest + 2]
    calendar = []
    for season in clock.seasons if clock.regular else ():
        if durations.seconds(season) / step > soonest + 2:
            lags += [season, durations.extend(season, 1, 1, step)]
        if season in _CALENDAR_OF_SEASON:
            calendar.append(_CALENDAR_OF_SEASON[season])
    return dataclasses.replace(
        derived,
        lags=tuple(lags),
        calendar=tuple(calendar),
        cross=(("@hour", "@weekend"),) if calendar == ["hour", "weekday"] else (),
        automatic=True,
        mixes_forecasts=True,
    )
