"""Parses columns of dates and times, however they are written, into Unix seconds."""

import contextlib
import datetime
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data.readers import cells, parsed_rows

_ROWS_TO_JUDGE = 2000
_SORTS_AS_TEXT = r"^\d{4}[-/.]\d\d($|[-/.]\d\d)"
_DAYS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%d %b %Y", "%b %d %Y")
FORMS = (*_DAYS, "%m %d %y", "%d %m %y", "%d %b %y", "%Y %m", "%b %Y", "%G W%V", "%Y Q")
# Times in digits alone. Any others are Unix time, or steps that stand for no date.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
UNIX = "unix"
STEPS = "steps"
_MIN_UNIX = 1e8
_PARTS = (
    r"(?i)^(?P<day>.*?)(?:[T ,]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT|(?P<east>[+-]\d\d):?(?P<more>\d\d)?)?)?$"
)
_YEAR_1000 = -3.06e10
_ADVICE = "Write it as 2024-12-31 or 2024-12-31 23:59:00, or as Unix time."


class TimeParser:
    """Reads a stream's times. One that names no zone is taken as it stands.

    Attributes:
        forms: The ways to write a day that fit all the text so far, and agree on it; or the one
            way in which numbers are read, which the first of them settle.
    """

    def __init__(self, name: str, forms: Sequence[str] = FORMS) -> None:
        self._name = name
        self.forms = list(forms)

    def parse(
        self, columns: Sequence[pa.Array], place: parsed_rows.Place, *, gaps: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns Unix seconds, and their zones' offsets.

        Args:
            columns: One of times; or one of days, and one of hours or times of day.
            place: Names a row, for a message.
            gaps: A missing time is NaN, and no error.
        """
        texts = [cells.clean(_unwrap(column).cast(pa.string())) for column in columns]
        days, *rest = texts
        if _are_numbers(days):
            seconds = self._parse_numbers(days)
            offsets = np.zeros(len(days))
        else:
            seconds, offsets = self._parse_text(days)
        for of_day in rest:
            if _are_numbers(of_day):
                hours = cells.parse_numbers(of_day, place)
                seconds += 3600 * np.where((hours >= 0) & (hours <= 24), hours, np.nan)
            else:
                on_first_day = pc.binary_join_element_wise("1970-01-01", of_day, " ")
                since_midnight, offsets = TimeParser(self._name)._parse_text(on_first_day)
                seconds += since_midnight
        wrong = np.isnan(seconds) & ~(gaps & np.asarray(days.is_null()))
        if wrong.any():
            row = int(wrong.argmax())
            shown = " ".join(text[row].as_py() or "" for text in texts).strip()
            what = "the time is missing."
            if shown:
                what = f"{shown[:60]!r} is no time. {_ADVICE}"
            raise errors.InputError(f"{place(row)}, column {self._name!r}: {what}")
        return seconds, offsets

    def _parse_numbers(self, text: pa.Array) -> np.ndarray:
        values = _as_floats(text.cast(pa.float64()))
        if np.isnan(values).all():
            return values
        form = next((x for x in self.forms if x in (UNIX, STEPS, *_COMPACT.values())), None)
        if form is None:
            form = _guess_numeric_form(text.drop_null(), values[~np.isnan(values)])
            self.forms = [form]
        if form == STEPS:
            return values
        if form != UNIX:
            return _parse_compact(text, form)
        # In the unit that puts it between 1973 and 5138.
        thousands = np.searchsorted([1e11, 1e14, 1e17], values, side="right")
        return np.where((values >= _MIN_UNIX) & (values < 1e20), values / 1000.0**thousands, np.nan)

    def _parse_text(self, text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        parts = pc.extract_regex(text, _PARTS)

        def number(name: str) -> np.ndarray:
            digits = pc.utf8_ltrim(pc.struct_field(parts, name), "+")
            return _as_floats(pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()))

        hour, minute, second = map(number, ("hour", "minute", "second"))
        valid = (hour <= 24) & (minute < 60) & (second < 61)
        half = pc.struct_field(parts, "half")
        east = pc.struct_field(parts, "east")
        hour = np.where(
            cells.matches(half, "."), hour % 12 + 12 * cells.matches(half, "[pP]"), hour
        )
        more = np.where(cells.matches(east, "-"), -1, 1) * number("more")
        offsets = 3600 * number("east") + 60 * more
        days = self._resolve_days(pc.struct_field(parts, "day"))
        return np.where(valid, days + 3600 * hour + 60 * minute + second - offsets, np.nan), offsets

    def _resolve_days(self, text: pa.Array) -> np.ndarray:
        """Parses days in the forms that fit best: with the fewest failures, and then in order."""
        encoded = pc.dictionary_encode(text.fill_null(""))
        if isinstance(encoded, pa.ChunkedArray):
            encoded = encoded.combine_chunks()
        days = pc.replace_substring_regex(encoded.dictionary, "[-/., ]+", " ")
        self.forms = [form for form in self.forms if form in FORMS] or list(FORMS)
        readings = {form: _parse_days(days, form) for form in self.forms}

        def count_faults(days: np.ndarray) -> tuple[int, int]:
            return int(np.isnan(days).sum()), int((np.diff(days) < 0).sum())

        fewest = min(map(count_faults, readings.values()))
        unreadable, _ = fewest
        self.forms = [form for form in self.forms if count_faults(readings[form]) == fewest]
        best, *others = (readings[form] for form in self.forms)
        if not unreadable and any((other != best).any() for other in others):
            example = encoded.dictionary[int((others[0] != best).argmax())].as_py()
            raise errors.InputError(
                f"data.time: in {self._name!r}, {example!r} could have the day or the month first. "
                f"{_ADVICE}"
            )
        return best[np.asarray(encoded.indices)]


def _parse_days(days: pa.Array, form: str) -> np.ndarray:
    """Gives NaN where days do not fit. `strptime` would take the year 24, and April the 31st."""
    if form == "%G W%V":
        return _parse_weeks_or_quarters(days, "W")
    if form == "%Y Q":
        return _parse_weeks_or_quarters(days, "Q")
    parsed = pc.strptime(days, form, "s", error_is_null=True)
    seconds = _as_floats(parsed.cast(pa.int64()))
    if "%d" in form:
        written = pc.extract_regex(
            days, r"^" + r"\S+ " * form.split().index("%d") + r"(?P<day>\d{1,2})\b"
        )
        same = _as_floats(pc.struct_field(written, "day").cast(pa.int64())) == _as_floats(
            pc.day(parsed)
        )
        seconds = np.where(same, seconds, np.nan)
    return np.where(seconds > _YEAR_1000, seconds, np.nan)


def _are_numbers(text: pa.Array) -> bool:
    return bool(
        (cells.matches(text, r"^-?\d+\.?\d*(e\+?\d+)?$") | np.asarray(text.is_null())).all()
    )


def _parse_weeks_or_quarters(days: pa.Array, letter: str) -> np.ndarray:
    """Parses days such as 2024 W09 and 2024Q1, which Arrow does not read."""
    seconds = np.full(len(days), np.nan)
    pattern = rf"^(\d{{4}}) ?{letter}(\d\d?)$"
    for index in np.flatnonzero(cells.matches(days, pattern)):
        year, part = map(int, re.findall(pattern, days[index].as_py())[0])
        with contextlib.suppress(ValueError):
            if letter == "W":
                day = datetime.date.fromisocalendar(year, part, 1)
            else:
                day = datetime.date(year, 3 * part - 2, 1)
            seconds[index] = np.datetime64(day, "s").astype(float)
    return seconds


def _guess_numeric_form(text: pa.Array, values: np.ndarray) -> str:
    """Tells compact dates from Unix time and from plain steps.

    Unix time of the 2030s has ten digits too, but hardly ever only those of valid hours.
    """
    form = _COMPACT.get(len(text[0].as_py()))
    if form and np.isnan(_parse_compact(text, form)).mean() < 0.05:
        return form
    if np.median(values) >= _MIN_UNIX:
        return UNIX
    return STEPS


def _parse_compact(text: pa.Array, form: str) -> np.ndarray:
    """Gives NaN unless a cell is a time of these centuries, and is spelt just so."""
    parsed = pc.strptime(text, form, "s", error_is_null=True)
    valid = np.asarray(pc.equal(pc.strftime(parsed, form), text).fill_null(False))
    return np.where(
        valid & cells.matches(text, "^(1[7-9]|2[01])"), _as_floats(parsed.cast(pa.int64())), np.nan
    )


def _unwrap(column: pa.Array) -> pa.Array:
    """Removes an extension type: pandas' periods are numbers under a type of their own."""
    if isinstance(column.type, pa.BaseExtensionType):
        return column.cast(column.type.storage_type)
    return column


def _as_floats(numbers: pa.Array) -> np.ndarray:
    return np.array(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))


def warn_if_backwards(name: str, column: pa.Array) -> list[str]:
    """Returns a warning if the column's first dates, as text or Arrow's types, run backwards."""
    if pa.types.is_duration(column.type) or pa.types.is_time(column.type):
        return []
    text = cells.clean(column[:_ROWS_TO_JUDGE].cast(pa.string())).drop_null()
    if cells.matches(text, _SORTS_AS_TEXT).all():
        readings = [text]
    else:
        days = pc.replace_substring_regex(text, r"[T ,]+\d\d?:\d\d.*", "")
        days = pc.replace_substring_regex(days, "[-/., ]+", " ")
        parsed = (pc.strptime(days, form, "s", error_is_null=True) for form in _DAYS)
        readings = [each for each in parsed if not each.null_count]
    for reading in readings:
        _, ranks = np.unique(reading.to_numpy(False), return_inverse=True)
        steps = np.diff(ranks)
        if (steps < 0).sum() > 1 + 9 * (steps > 0).sum():
            what = repr(name) if name else "the index"
            return [
                f"Warning: {what} runs from newest to oldest, so the rows are learnt backwards "
                "in time. Sort the file with the oldest row first."
            ]
    return []
