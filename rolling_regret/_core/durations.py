"""Lengths of time such as "24h", and times, as people write and read them."""

import datetime
import re
from typing import Any

import numpy as np

HOUR, DAY, MONTH = 3600, 86_400, 2_629_746  # That is the mean month.
_MONTHS = {"m": 1, "q": 3, "y": 12}
_IN_MONTHS = re.compile(r"(\d+) ?(M|(?i:mo|months?|q|quarters?|y|years?))")
_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_DURATION = re.compile(
    r"(\d+\.?\d*) ?(w|weeks?|d|days?|h|hr|hours?|min|minutes?|s|sec|seconds?)", re.IGNORECASE
)
_EPOCH = datetime.datetime(1970, 1, 1)
EXAMPLES = "30s, 15min, 24h, 7d, 2w or 12M"


def is_duration(value: object) -> bool:
    return isinstance(value, str) and any(
        x.fullmatch(value.strip()) for x in (_DURATION, _IN_MONTHS)
    )


def months(duration: str) -> int:
    """0 unless it is given in months, quarters or years."""
    match = _IN_MONTHS.fullmatch(duration.strip())
    return int(match[1]) * _MONTHS[match[2][0].lower()] if match else 0


def is_of_the_calendar(duration: str) -> bool:
    """Days and longer units follow the local clock, through changes of daylight saving."""
    match = _DURATION.fullmatch(duration.strip())
    return not match or match[2][0].lower() in "dw"


def months_before(times: Any, count: Any) -> Any:
    """The same day and time so many months earlier, or the end of a month that is too short."""
    month = np.asarray(times, np.int64).astype("M8[s]").astype("M8[M]")
    own, first, following = (
        x.astype("M8[s]").astype(float) for x in (month, month - count, month - count + 1)
    )
    return np.minimum(times - own + first, following - 1)


def seconds(duration: str) -> float:
    if _IN_MONTHS.fullmatch(duration.strip()):
        return months(duration) * MONTH
    match = _DURATION.fullmatch(duration.strip())
    assert match, duration
    return float(match[1]) * next(x for unit, x in _UNITS.items() if unit[0] == match[2][0].lower())


def samples(duration: str, spacing: float) -> int:
    """How many come in that time, if they are `spacing` seconds apart."""
    return round(seconds(duration) / spacing)


def described(length: float) -> str:
    """So many seconds in the largest unit that suits them, such as "7 days" or "1.5 hours"."""
    if length > 27 * DAY and abs(length / MONTH - (whole := round(length / MONTH))) < 0.01:
        return f"{whole:,} month{'s' * (whole != 1)}"
    units = [unit for unit in _UNITS if unit != "week" and length >= _UNITS[unit]]
    unit = units[0] if units else "second"
    count = length / _UNITS[unit]
    text = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    return f"{text} {unit}{'s' * (text != '1')}"


def moment(time: float) -> datetime.datetime:
    """Unix seconds as a date and a time of day, without a zone."""
    return _EPOCH + datetime.timedelta(seconds=time)


def dates(*times: float) -> list[str]:
    """Unix seconds as text, all as precise as any of them needs."""
    length = 10 if not any(x % 86_400 for x in times) else 19 if any(x % 60 for x in times) else 16
    return [moment(time).isoformat(" ")[:length] for time in times]


def delay_in_rows(delay: int | str, spacing: float | None) -> int:
    """Counts the rows that usually come before a label arrives, if rows are `spacing` apart."""
    if not isinstance(delay, str):
        return delay
    assert spacing
    return max(samples(delay, spacing) - 1, 0)
