"""Lengths of time such as "24h", and times, as people write and read them."""

import datetime
import re

_UNITS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_DURATION = re.compile(
    r"(\d+\.?\d*) ?(w|weeks?|d|days?|h|hr|hours?|min|minutes?|s|sec|seconds?)", re.IGNORECASE
)
_EPOCH = datetime.datetime(1970, 1, 1)
EXAMPLES = "30s, 15min, 24h, 7d or 2w"


def is_duration(value: object) -> bool:
    return isinstance(value, str) and bool(_DURATION.fullmatch(value.strip()))


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration.strip())
    assert match, duration
    return float(match[1]) * next(x for unit, x in _UNITS.items() if unit[0] == match[2][0].lower())


def samples(duration: str, spacing: float) -> int:
    """How many come in that time, if they are `spacing` seconds apart."""
    return round(seconds(duration) / spacing)


def described(length: float) -> str:
    """So many seconds in the largest unit that suits them, such as "7 days" or "1.5 hours"."""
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
