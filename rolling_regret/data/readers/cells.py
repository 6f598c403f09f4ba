"""Arrow arrays of text as numbers or words, with no Python work per value."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data import words as words_lib
from rolling_regret.data.columns import Kind
from rolling_regret.data.readers import parsed_rows

# Anything that a person would call a number, also where it cannot be read as one.
_NUMBER_LIKE = (
    r"(?i)^[-+−(]?[$€£]? ?[-+]?([\d.,][\d.,'’_ \x{a0}\x{202f}]*(e[+-]?\d+)?|inf) ?[%$€£)-]?$"
)
EXACT_FLOATS = 2.0**53  # From here on, floats skip whole numbers.
_MANY_VALUES = 50
_CELLS_TO_JUDGE = 2000
_DOTTED = r"^\d+(\.\d+){2,}$"  # An address or a version, unless it is one of these:
_DOTTED_AMOUNT_OR_DATE = r"^(\d{1,3}(\.\d{3})+|\d\d\.\d\d\.\d\d|\d{4}\.\d\d?\.\d\d?|.*\.\d{4})$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{4}[-/]\d\d?([-/T ]|$)|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})([T ,]|$)|\d{4}\.\d\d?\.\d\d?$"
    rf"|\d\d?:\d\d|([a-z]+,? )?(\d\d?[-. ]+{_MONTH}[-., ]+\d|{_MONTH}\.? \d\d?,? \d))"
)


def clean(cells: pa.Array, missing: Sequence[str] = schema.MISSING_WORDS) -> pa.Array:
    """Removes padding, and makes a cell null if it is one of the `missing` words."""
    cells = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(pc.utf8_lower(cells), pa.array(missing, cells.type))
    return pc.if_else(absent, pa.scalar(None, cells.type), cells)


def guess_kind(cells: pa.Array, missing: Sequence[str]) -> Kind | None:
    """Tells what most of the first filled cells hold. None if all are missing."""
    filled = clean(cells[:_CELLS_TO_JUDGE], missing).drop_null()
    if not len(filled):
        filled = clean(cells, missing).drop_null()[:_CELLS_TO_JUDGE]
    if not len(filled):
        return None
    distinct = pc.unique(filled)
    has_many = len(distinct) >= _MANY_VALUES
    if has_many:
        filled = distinct  # So that a common placeholder, such as "-", does not outvote numbers.
    is_code = matches(filled, _DOTTED) & ~matches(filled, _DOTTED_AMOUNT_OR_DATE)
    # 1.2.10 may be a day, but days are many and versions are few.
    if 2 * (matches(filled, _DATE) & (has_many | ~is_code)).sum() >= len(filled):
        return Kind.DATE
    if 2 * (matches(filled, _NUMBER_LIKE) & ~is_code).sum() >= len(filled):
        return Kind.NUMBER
    return Kind.WORD


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Tells which cells contain the regular expression. A null does not."""
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))


def parse_numbers(
    cells: pa.Array,
    place: parsed_rows.Place,
    missing: Sequence[str] = schema.MISSING_WORDS,
    advice: str = "",
) -> np.ndarray:
    """Converts the cells to float64, NaN where missing. Other words and infinities are errors."""
    try:
        values = pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        cells = pc.replace_substring(clean(cells, [*missing, "nan"]), "−", "-")
        wrong = ~matches(cells, parsed_rows.NUMBER) & np.asarray(cells.is_valid())
        if wrong.any():
            if advice and matches(cells, _NUMBER_LIKE)[wrong.argmax()]:
                advice = " Write it without units or signs of currency."
            _refuse(cells, wrong, place, f"is not a number.{advice}")
        values = pc.cast(pc.utf8_ltrim(cells, "+"), pa.float64())
    numbers = values.to_numpy(zero_copy_only=False)
    refuse_infinities(numbers, place)
    return numbers


def refuse_infinities(values: np.ndarray, place: parsed_rows.Place) -> None:
    """Refuses an infinite value. `place` takes an index into the flattened array."""
    infinite = np.isinf(values)
    if infinite.any():
        where = place(int(infinite.argmax()))
        raise errors.InputError(f"{where} is infinite (inf). Correct it, or leave it empty.")


def refuse_totals(cells: pa.Array, place: parsed_rows.Place) -> None:
    """Refuses a spreadsheet's row of sums in a column that is left out, where none would notice."""
    totals = np.asarray(pc.is_in(pc.utf8_lower(clean(cells)), pa.array(schema.TOTAL_WORDS)))
    if totals.any():
        _refuse(cells, totals, place, "marks a row of totals, which is no sample. Remove the row.")


def parse_words(cells: pa.Array, missing: Sequence[str], *, trim: bool = True) -> words_lib.Words:
    """Converts the cells to categories."""
    cells = as_text(cells)
    kept = clean(cells, missing)
    if not trim:
        kept = pc.if_else(kept.is_valid(), cells, None)
    encoded = kept.dictionary_encode()
    return words_lib.Words(np.array(encoded.indices.fill_null(-1)), encoded.dictionary.to_pylist())


def split_lines(data: bytes) -> pa.Array:
    """Splits text that ends in a line feed into its lines."""
    return pc.split_pattern(pa.array([data[:-1]], pa.string()), "\n").flatten()


def _refuse(cells: pa.Array, wrong: np.ndarray, place: parsed_rows.Place, why: str) -> NoReturn:
    index = int(wrong.argmax())
    raise errors.InputError(f"{place(index)}: {cells[index].as_py()[:60]!r} {why}")


def is_text(array: pa.Array) -> bool:
    """Tells whether a column's values are strings."""
    return value_type(array) in (pa.string(), pa.large_string(), pa.string_view())


def as_text(array: pa.Array) -> pa.Array:
    """Converts a column to strings.

    Whole floats are written as integers, since one gap makes a data frame turn identifiers into
    floats.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_floating(value_type(array)):
        values = array.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), EXACT_FLOATS))
        integers = values.cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(whole, integers, array.cast(pa.string()))
        return pc.if_else(pc.is_nan(values), pa.scalar(None, pa.string()), text)
    if array.type == pa.string():
        return array
    return array.cast(pa.string())


def value_type(array: pa.Array) -> pa.DataType:
    """Returns the type of a column's values, even if they are held in a dictionary."""
    if pa.types.is_dictionary(array.type):
        return array.type.value_type
    return array.type
