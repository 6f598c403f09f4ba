"""Columns of dates and times."""

import contextlib
import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data.readers import cells

_ROWS = 2000
_SORTS_AS_TEXT = r"^\d{4}[-/.]\d\d($|[-/.]\d\d)"
_DAYS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%b %d %Y")
FORMS = (*_DAYS, "%m %d %y", "%d %m %y", "%d %b %y", "%Y %m", "%b %Y", "%G W%V", "%Y Q")
# Times in digits alone. Any others are Unix time, or steps that stand for no date.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
UNIX, STEPS = "unix", "steps"
_LEAST_UNIX = 1e8
_PARTS = (
    r"(?i)^(?P<day>.*?)(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT|(?P<east>[+-]\d\d):?(?P<more>\d\d)?)?)?$"
)
_YEAR_1000 = -3.06e10
_ADVICE = "Write it as 2024-12-31 or 2024-12-31 23:59:00, or as Unix time."


class Clock:
    """Reads a stream's times. One that names no zone is taken as it stands.

    Attributes:
        forms: The ways to write a day that fit all the text so far, and agree on it; or the one
            way in which numbers are read, which the first of them settle.
    """

    def __init__(self, name: str, forms: Sequence[str] = FORMS) -> None:
        self._name, self.forms = name, list(forms)

    def seconds(
        self, columns: Sequence[Any], place: Callable[[int], str], *, gaps: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Unix seconds, and their zones' offsets. A missing time is NaN, if there may be `gaps`.

        They come from a column of times; or from one of days, and one of hours or times of day.
        """
        texts = [cells.cleaned(_plain(column).cast(pa.string())) for column in columns]
        if _are_numbers(texts[0]):
            found, offsets = self._of_numbers(texts[0]), np.zeros(len(texts[0]))
        else:
            found, offsets = self._of_text(texts[0])
        if texts[1:] and _are_numbers(texts[1]):
            hours = cells.numbers(texts[1], place)
            found += 3600 * np.where((hours >= 0) & (hours <= 24), hours, np.nan)
        elif texts[1:]:
            of_day = pc.binary_join_element_wise("1970-01-01", texts[1], " ")
            more, offsets = Clock(self._name)._of_text(of_day)
            found += more
        for row in np.flatnonzero(np.isnan(found) & ~(gaps & np.asarray(texts[0].is_null())))[:1]:
            shown = " ".join(text[row].as_py() or "" for text in texts).strip()
            what = f"{shown[:60]!r} is no time. {_ADVICE}" if shown else "the time is missing."
            raise errors.InputError(f"{place(int(row))}, column {self._name!r}: {what}")
        return found, offsets

    def _of_numbers(self, text: Any) -> np.ndarray:
        values = _floats(text.cast(pa.float64()))
        if np.isnan(values).all():
            return values
        if not (known := [x for x in self.forms if x in (UNIX, STEPS, *_COMPACT.values())]):
            known = self.forms = [_form_of(text.drop_null(), values[~np.isnan(values)])]
        if known[0] == STEPS:
            return values
        if known[0] != UNIX:
            return _compact(text, known[0])
        # In the unit that puts it between 1973 and 5138.
        thousands = np.searchsorted([1e11, 1e14, 1e17], values, side="right")
        return np.where(
            (values >= _LEAST_UNIX) & (values < 1e20), values / 1000.0**thousands, np.nan
        )

    def _of_text(self, text: Any) -> tuple[np.ndarray, np.ndarray]:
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
        more = np.where(cells.matches(east, "-"), -1, 1) * number("more")
        offsets = 3600 * number("east") + 60 * more
        days = self._days(pc.struct_field(parts, "day"))
        return np.where(valid, days + 3600 * hour + 60 * minute + second - offsets, np.nan), offsets

    def _days(self, text: Any) -> np.ndarray:
        encoded = pc.dictionary_encode(text.fill_null(""))
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        days = pc.replace_substring_regex(encoded.dictionary, "[-/., ]+", " ")
        self.forms = [form for form in self.forms if form in FORMS] or list(FORMS)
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
    if form in ("%G W%V", "%Y Q"):
        return _weeks_or_quarters(days, "W" if "W" in form else "Q")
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
    return bool(
        (cells.matches(text, r"^-?\d+\.?\d*(e\+?\d+)?$") | np.asarray(text.is_null())).all()
    )


def _weeks_or_quarters(days: Any, letter: str) -> np.ndarray:
    """Such as 2024 W09 and 2024Q1, which Arrow does not read."""
    found, pattern = np.full(len(days), np.nan), rf"^(\d{{4}}) ?{letter}(\d\d?)$"
    for place in np.flatnonzero(cells.matches(days, pattern)):
        year, part = map(int, re.findall(pattern, days[place].as_py())[0])
        with contextlib.suppress(ValueError):
            if letter == "W":
                day = datetime.date.fromisocalendar(year, part, 1)
            else:
                day = datetime.date(year, 3 * part - 2, 1)
            found[place] = np.datetime64(day, "s").astype(float)
    return found


def _form_of(text: Any, values: np.ndarray) -> str:
    """Unix time of the 2030s has ten digits too, but hardly ever only those of valid hours."""
    form = _COMPACT.get(len(text[0].as_py()))
    if form and np.isnan(_compact(text, form)).mean() < 0.05:
        return form
    return UNIX if np.median(values) >= _LEAST_UNIX else STEPS


def _compact(text: Any, form: str) -> np.ndarray:
    """NaN unless it is a time of these centuries, and is spelt just so."""
    parsed = pc.strptime(text, form, "s", error_is_null=True)
    valid = np.asarray(pc.equal(pc.strftime(parsed, form), text).fill_null(False))
    return np.where(
        valid & cells.matches(text, "^(1[7-9]|2[01])"), _floats(parsed.cast(pa.int64())), np.nan
    )


def _plain(column: Any) -> Any:
    """pandas' periods are numbers under a type of their own."""
    is_own = isinstance(column.type, pa.BaseExtensionType)
    return column.cast(column.type.storage_type) if is_own else column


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
