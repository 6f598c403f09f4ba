"""Reads durations such as "24h", and writes durations and times as people do.

Times are Unix seconds, without a zone.
"""

import datetime
import re

import numpy as np
from numpy.typing import ArrayLike

MINUTE = 60
HOUR = 3600
DAY = 86_400
WEEK = 604_800
MONTH = 2_629_746  # The mean month of the Gregorian calendar.
EXAMPLES = "30s, 15min, 24h, 7d, 2w or 12M"

# A number and a unit. The unit's first letter says which it is.
_IN_MONTHS = re.compile(r"(?P<count>\d+) ?(?P<unit>M|(?i:mo|months?|q|quarters?|y|years?))")
_IN_SECONDS = re.compile(
    r"(?P<count>\d+\.?\d*) ?"
    r"(?P<unit>w|weeks?|d|days?|h|hr|hours?|min|minutes?|s|sec|seconds?)",
    re.IGNORECASE,
)
_MONTHS_PER_UNIT = {"m": 1, "q": 3, "y": 12}
_SECONDS_PER_UNIT = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE, "s": 1}
_EPOCH = datetime.datetime(1970, 1, 1)


def is_duration(value: object) -> bool:
    """Tells whether a value is the text of a duration."""
    if not isinstance(value, str):
        return False
    text = value.strip()
    return bool(_IN_SECONDS.fullmatch(text) or _IN_MONTHS.fullmatch(text))


def _unit_letter(match: re.Match[str]) -> str:
    return match["unit"][0].lower()


def months(duration: str) -> int:
    """Counts the months in a duration of months, quarters or years. Any other has 0."""
    match = _IN_MONTHS.fullmatch(duration.strip())
    if not match:
        return 0
    return int(match["count"]) * _MONTHS_PER_UNIT[_unit_letter(match)]


def follows_local_clock(duration: str) -> bool:
    """Tells whether a duration follows the local clock through changes of daylight saving.

    Days and all longer units do.
    """
    match = _IN_SECONDS.fullmatch(duration.strip())
    return not match or _unit_letter(match) in "dw"


def months_before(times: ArrayLike, count: int | np.ndarray) -> np.ndarray:
    """Goes back `count` months to the same day and time, or to the end of a shorter month."""

    def start_of(month: np.ndarray) -> np.ndarray:
        return month.astype("M8[s]").astype(float)

    month = np.asarray(times, np.int64).astype("M8[s]").astype("M8[M]")
    into_month = np.subtract(times, start_of(month))
    last_second = start_of(month - count + 1) - 1
    return np.minimum(into_month + start_of(month - count), last_second)


def seconds(duration: str) -> float:
    """Converts a duration to seconds. A month is the mean one."""
    if _IN_MONTHS.fullmatch(duration.strip()):
        return months(duration) * MONTH
    match = _IN_SECONDS.fullmatch(duration.strip())
    assert match, duration
    return float(match["count"]) * _SECONDS_PER_UNIT[_unit_letter(match)]


def samples(duration: str, spacing: float) -> int:
    """Counts the samples that come in a duration, if they are `spacing` seconds apart."""
    return round(seconds(duration) / spacing)


def delay_in_rows(delay: int | str, spacing: float | None) -> int:
    """Counts the rows that usually come before a label arrives, if rows are `spacing` apart."""
    if not isinstance(delay, str):
        return delay
    assert spacing
    return max(samples(delay, spacing) - 1, 0)


def describe(length: float) -> str:
    """Writes so many seconds in the largest unit that suits them: "7 days" or "1.5 hours"."""
    if length > 27 * DAY:
        whole_months = round(length / MONTH)
        if whole_months % 12 == 0 and abs(length / MONTH / whole_months - 1) < 0.003:  # Leap days.
            return _with_unit(f"{whole_months // 12:,}", "year")
        if abs(length / MONTH - whole_months) < 0.01:
            return _with_unit(f"{whole_months:,}", "month")
    for unit, size in (("day", DAY), ("hour", HOUR), ("minute", MINUTE)):
        if length >= size:
            return _with_unit(_format_count(length / size), unit)
    return _with_unit(_format_count(length), "second")


def _format_count(count: float) -> str:
    if count >= 100:
        return f"{count:,.0f}"
    return f"{count:.3g}"


def _with_unit(count: str, unit: str) -> str:
    if count == "1":
        return f"1 {unit}"
    return f"{count} {unit}s"


def format_times(*times: float) -> list[str]:
    """Writes times as text, all as precisely as any of them needs."""
    if any(time % MINUTE for time in times):
        length = len("1970-01-01 00:00:00")
    elif any(time % DAY for time in times):
        length = len("1970-01-01 00:00")
    else:
        length = len("1970-01-01")
    return [to_datetime(time).isoformat(" ")[:length] for time in times]


def to_datetime(time: float) -> datetime.datetime:
    """Converts Unix seconds to a date and a time of day, without a zone."""
    return _EPOCH + datetime.timedelta(seconds=time)


def extend(length: str, count: int, steps: int, step: float) -> str:
    """Writes the duration of `count` times a length, and so many steps of these seconds more."""
    if months(length):
        return f"{count * months(length) + steps * round(step / MONTH)}M"
    total = count * seconds(length) + steps * step
    units = {"d": DAY, "h": HOUR, "min": 60}
    unit = next((unit for unit, size in units.items() if total % size == 0), "s")
    return f"{total / units.get(unit, 1):.10g}{unit}"
