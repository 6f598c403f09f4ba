"""Columns of dates and times."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.streams import cells

_ROWS = 2000
_SORTS_AS_TEXT = r"^\d{4}[-/.]\d\d($|[-/.]\d\d)"
_DAYS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%b %d %Y")
FORMS = (*_DAYS, "%m %d %y", "%d %m %y", "%d %b %y", "%Y %m")
_PARTS = (
    r"(?i)^(?P<day>.*?)(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT|(?P<east>[+-]\d\d):?(?P<more>\d\d)?)?)?$"
)
_YEAR_1000 = -3.06e10
_ADVICE = "Write it as 2024-12-31 or 2024-12-31 23:59:00, or as Unix time."


class Clock:
    """Reads a stream's times as Unix seconds. One that names no zone is taken as it stands.

    Attributes:
        forms: The ways to write a day that fit all the text so far, and agree on it.
    """

    def __init__(self, name: str, forms: Sequence[str] = FORMS) -> None:
        self._name, self.forms = name, list(forms)

    def seconds(self, columns: Sequence[Any], place: Callable[[int], str]) -> np.ndarray:
        """From a column of times; or one of days, and one of hours or times of day."""
        texts = [cells.cleaned(column.cast(pa.string())) for column in columns]
        found = self._of_text(texts[0]) if not _are_numbers(texts[0]) else _of_numbers(texts[0])
        if texts[1:] and _are_numbers(texts[1]):
            hours = cells.numbers(texts[1], place)
            found += 3600 * np.where((hours >= 0) & (hours <= 24), hours, np.nan)
        elif texts[1:]:
            found += Clock(self._name)._of_text(
                pc.binary_join_element_wise("1970-01-01", texts[1], " ")
            )
        for row in np.flatnonzero(np.isnan(found))[:1].tolist():
            shown = " ".join(text[row].as_py() or "" for text in texts).strip()
            what = f"{shown[:60]!r} is no time. {_ADVICE}" if shown else "the time is missing."
            raise errors.InputError(f"{place(row)}, column {self._name!r}: {what}")
        return found

    def _of_text(self, text: Any) -> np.ndarray:
        parts = pc.extract_regex(text, _PARTS)

        def number(name: str) -> np.ndarray:
            digits = pc.utf8_ltrim(pc.struct_field(parts, name), "+")
            return _floats(pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()))

        hour, minute, second = map(number, ("hour", "minute", "second"))
        valid = (hour <= 24) & (minute < 60) & (second < 61)
        half, east = pc.struct_field(parts, "half"), pc.struct_field(parts, "east")
        hour = np.where(
            cells.matches(half, "."), hour % 12 + 12 * cells.matches(half, "[pP]"), hour
        )
        minute -= 60 * number("east") + np.where(cells.matches(east, "-"), -1, 1) * number("more")
        days = self._days(pc.struct_field(parts, "day"))
        return np.where(valid, days + 3600 * hour + 60 * minute + second, np.nan)

    def _days(self, text: Any) -> np.ndarray:
        encoded = pc.dictionary_encode(text.fill_null(""))
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        days = pc.replace_substring_regex(encoded.dictionary, "[-/., ]+", " ")
        readings = {form: _parsed_days(days, form) for form in self.forms}

        def faults(days: np.ndarray) -> tuple[int, int]:
            return int(np.isnan(days).sum()), int((np.diff(days) < 0).sum())

        least = min(map(faults, readings.values()))
        self.forms = [form for form in self.forms if faults(readings[form]) == least]
        best, *others = (readings[form] for form in self.forms)
        if not least[0] and any((other != best).any() for other in others):
            example = encoded.dictionary[int((others[0] != best).argmax())].as_py()
            raise errors.InputError(
                f"data.time: in {self._name!r}, {example!r} could have the day or the month first. "
                f"{_ADVICE}"
            )
        return best[np.asarray(encoded.indices)]


def _parsed_days(days: Any, form: str) -> np.ndarray:
    """NaN where they do not fit. `strptime` would take the year 24, and the 31st of April."""
    parsed = pc.strptime(days, form, "s", error_is_null=True)
    seconds = _floats(parsed.cast(pa.int64()))
    if "%d" in form:
        written = pc.extract_regex(
            days, r"^" + r"\S+ " * form.split().index("%d") + r"(?P<day>\d{1,2})\b"
        )
        same = _floats(pc.struct_field(written, "day").cast(pa.int64())) == _floats(pc.day(parsed))
        seconds = np.where(same, seconds, np.nan)
    return np.where(seconds > _YEAR_1000, seconds, np.nan)


def _are_numbers(text: Any) -> bool:
    return bool((cells.matches(text, r"^\d+\.?\d*(e\+?\d+)?$") | np.asarray(text.is_null())).all())


def _of_numbers(text: Any) -> np.ndarray:
    """Days such as 20241231; or Unix time, in the unit that puts it between 1973 and 5138."""
    values = _floats(text.cast(pa.float64()))
    spaced = pc.replace_substring_regex(text, r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3")
    thousands = np.searchsorted([1e11, 1e14, 1e17], values, side="right")
    unix = np.where(values < 1e20, values / 1000.0**thousands, np.nan)
    return (
        unix
        if (values >= 1e8).all()
        else np.where(values >= 1e8, unix, _parsed_days(spaced, _DAYS[0]))
    )


def _floats(numbers: Any) -> np.ndarray:
    return np.array(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))


def order_notes(name: str, column: Any) -> list[str]:
    """A warning if the column's first dates, as text or as Arrow's types, run backwards."""
    if pa.types.is_duration(column.type) or pa.types.is_time(column.type):
        return []
    text = cells.cleaned(column[:_ROWS].cast(pa.string())).drop_null()
    if cells.matches(text, _SORTS_AS_TEXT).all():
        readings = [text]
    else:
        days = pc.replace_substring_regex(text, r"[T ,]+\d\d?:\d\d.*", "")
        days = pc.replace_substring_regex(days, "[-/., ]+", " ")
        parsed = (pc.strptime(days, form, "s", error_is_null=True) for form in _DAYS)
        readings = [each for each in parsed if not each.null_count]
    for reading in readings:
        steps = np.diff(np.unique(reading.to_numpy(False), return_inverse=True)[1])
        if (steps < 0).sum() > 1 + 9 * (steps > 0).sum():
            what = repr(name) if name else "the index"
            return [
                f"Warning: {what} runs from newest to oldest, so the rows are learnt backwards "
                "in time. Sort the file with the oldest row first."
            ]
    return []
