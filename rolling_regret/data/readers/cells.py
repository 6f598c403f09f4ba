"""Arrow arrays of text as numbers or words, with no Python work per value."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import blocks

# Anything that a person would call a number, also where it cannot be read as one.
_NUMBER_LIKE = (
    r"(?i)^[-+−(]?[$€£]? ?[-+]?([\d.,][\d.,'’_ \x{a0}\x{202f}]*(e[+-]?\d+)?|inf) ?[%$€£)-]?$"
)
EXACT_FLOATS = 2.0**53  # From here on, floats skip whole numbers.
_MANY_VALUES = 50
_DOTTED = r"^\d+(\.\d+){2,}$"  # An address or a version, unless it is one of these:
_DOTTED_AMOUNT_OR_DATE = r"^(\d{1,3}(\.\d{3})+|\d\d\.\d\d\.\d\d|\d{4}\.\d\d?\.\d\d?|.*\.\d{4})$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{4}[-/]\d\d?([-/T ]|$)|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})([T ,]|$)|\d{4}\.\d\d?\.\d\d?$"
    rf"|\d\d?:\d\d|([a-z]+,? )?(\d\d?[-. ]+{_MONTH}[-., ]+\d|{_MONTH}\.? \d\d?,? \d))"
)


def cleaned(cells: Any, missing: Sequence[str] = schema.MISSING_WORDS) -> Any:
    """Without padding, and null where a value is one of the `missing` words."""
    cells = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(pc.utf8_lower(cells), pa.array(missing, cells.type))
    return pc.if_else(absent, pa.scalar(None, cells.type), cells)


def kind(cells: Any, missing: Sequence[str]) -> str:
    """What most of the first filled cells hold: "number", "date" or "word"; or else "empty"."""
    filled = cleaned(cells[:2000], missing).drop_null()
    if not len(filled) and not len(filled := cleaned(cells, missing).drop_null()[:2000]):
        return "empty"
    if many := len(distinct := pc.unique(filled)) >= _MANY_VALUES:
        filled = distinct  # So that a common placeholder, such as "-", does not outvote numbers.
    code = matches(filled, _DOTTED) & ~matches(filled, _DOTTED_AMOUNT_OR_DATE)
    # 1.2.10 may be a day, but days are many and versions are few.
    if 2 * (matches(filled, _DATE) & (many | ~code)).sum() >= len(filled):
        return "date"
    return "number" if 2 * (matches(filled, _NUMBER_LIKE) & ~code).sum() >= len(filled) else "word"


def matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def numbers(
    cells: Any,
    place: Callable[[int], str],
    missing: Sequence[str] = schema.MISSING_WORDS,
    advice: str = "",
) -> np.ndarray:
    """The cells as float64, NaN where missing. Any other word, or an infinity, is an error."""
    try:
        values = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        cells = pc.replace_substring(cleaned(cells, [*missing, "nan"]), "−", "-")
        wrong = ~matches(cells, blocks.NUMBER) & np.asarray(cells.is_valid())
        if wrong.any():
            decorated = advice and matches(cells, _NUMBER_LIKE)[wrong.argmax()]
            advice = " Write it without units or signs of currency." if decorated else advice
            _refuse(cells, wrong, place, f"is not a number.{advice}")
        values = pc.cast(pc.utf8_ltrim(cells, "+"), pa.float64())
    return finite(values.to_numpy(zero_copy_only=False), place)


def finite(values: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """The values, unless one is infinite. `place` takes an index into the flattened array."""
    if (infinite := np.isinf(values)).any():
        where = place(int(infinite.argmax()))
        raise errors.InputError(f"{where} is infinite (inf). Correct it, or leave it empty.")
    return values


def refuse_totals(cells: Any, place: Callable[[int], str]) -> None:
    """For a column that is left out, where nothing else would notice a spreadsheet's sums."""
    totals = np.asarray(pc.is_in(pc.utf8_lower(cleaned(cells)), pa.array(schema.TOTAL_WORDS)))
    if totals.any():
        _refuse(cells, totals, place, "marks a row of totals, which is no sample. Remove the row.")


def words(cells: Any, missing: Sequence[str], *, trim: bool = True) -> words_lib.Words:
    """The cells as categories."""
    cells = as_text(cells)
    clean = cleaned(cells, missing)
    encoded = (clean if trim else pc.if_else(clean.is_valid(), cells, None)).dictionary_encode()
    return words_lib.Words(np.array(encoded.indices.fill_null(-1)), encoded.dictionary.to_pylist())


def lines(data: bytes) -> Any:
    """The lines of a piece of text."""
    return pc.split_pattern(pa.array([data[:-1]], pa.string()), "\n").flatten()


def _refuse(cells: Any, wrong: np.ndarray, place: Callable[[int], str], why: str) -> NoReturn:
    index = int(wrong.argmax())
    raise errors.InputError(f"{place(index)}: {cells[index].as_py()[:60]!r} {why}")


def is_text(array: Any) -> bool:
    return held_type(array) in (pa.string(), pa.large_string(), pa.string_view())


def as_text(array: Any) -> Any:
    """Whole floats as integers, since one gap makes a data frame turn identifiers into floats."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_floating(held_type(array)):
        values = array.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), EXACT_FLOATS))
        integers = values.cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(whole, integers, array.cast(pa.string()))
        return pc.if_else(pc.is_nan(values), pa.scalar(None, pa.string()), text)
    return array if array.type == pa.string() else array.cast(pa.string())


def held_type(array: Any) -> Any:
    return array.type.value_type if pa.types.is_dictionary(array.type) else array.type
