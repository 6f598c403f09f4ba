"""Categories, calendar parts, products and hashed words as features, each written once.

A factor is a function from cells to a code and a value. For a single row the cells are plain
numbers and words; for a batch they are arrays and `Words`. The arithmetic is the same for both.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.data import fill_values, hashing
from rolling_regret.data.hashing import Codes
from rolling_regret.data.schema import Schema
from rolling_regret.data.words import Vocabulary, Words, fold

_DAY = 86_400


class Cells(NamedTuple):
    """What one row's features are made from, or a batch's.

    Attributes:
        numbers: The numeric columns.
        words: By name, a row's word or None; or a batch's `Words`.
        time: The local time in seconds, if there is one.
        offset: The seconds by which that is ahead of Unix time.
    """

    numbers: chunks.Rows
    words: Mapping[str, Any]
    time: Any = None
    offset: Any = 0.0


Values: TypeAlias = float | np.ndarray
# A column's one feature in each row: its code among the column's, or a hash; and its value.
Entry: TypeAlias = tuple[Codes, Values]
Factor: TypeAlias = Callable[[Cells], Entry]


def _weekday(time: Values) -> Values:
    return (time // _DAY + 3) % 7  # From Monday. 1970 began on a Thursday.


def _date(time: Values, unit: str) -> np.ndarray:
    return np.asarray(time // _DAY, np.int64).astype("M8[D]").astype(f"M8[{unit}]")


CALENDAR: dict[str, Callable[[Values], Values]] = {
    "hour": lambda time: time // 3600 % 24,
    "weekday": _weekday,
    "weekend": lambda time: _weekday(time) >= 5,
    "day": lambda time: (_date(time, "D") - _date(time, "M")).astype(int),
    "month": lambda time: _date(time, "M").astype(int) % 12,
}


class Encoder:
    """Computes all of a schema's features but the lags, of which there are `width`.

    A missing category is a NaN in its first indicator, and one that is not known is all zeros.
    """

    def __init__(self, schema: Schema) -> None:
        self.width = schema.num_features - len(schema.lags) * schema.lag_width
        self._schema = schema
        self._fill_values = fill_values.list_fill_values(schema)
        # The factors that have features of their own, each after the index of its first.
        self._categories: list[tuple[int, Factor]] = []
        self._derived: list[tuple[int, Factor]] = []
        self._hashed = [_make_factor(schema, name) for name in schema.hashed]
        start = schema.width
        for name in schema.categories:
            self._categories.append((start, _make_factor(schema, name)))
            start += schema.size_of(name)
        for part in schema.calendar:
            self._derived.append((start, _make_factor(schema, f"@{part}")))
            start += schema.size_of(f"@{part}")
        for names in schema.cross:
            size = schema.size_of(*names)
            if size:
                self._derived.append((start, _make_product(schema, names)))
                start += size
            else:
                self._hashed.append(_make_product(schema, names))
        self._table_start = start

    def batch(self, cells: Cells) -> tuple[chunks.Rows, int]:
        """Returns `(n, width)` features, and how many cells had a category that is not known."""
        cells = cells._replace(numbers=fill_values.blank(cells.numbers, self._fill_values))
        if self.width == self._schema.width:
            return cells.numbers, 0
        entries, unknown = self._compute_entries(cells)
        count = cells.numbers.shape[0]
        shape = (count, self.width)
        numbers = sparse.csr_array(cells.numbers)
        features = sparse.csr_array((numbers.data, numbers.indices, numbers.indptr), shape)
        if entries:
            indices = np.column_stack([np.broadcast_to(index, count) for index, _ in entries])
            values = np.column_stack([np.broadcast_to(value, count) for _, value in entries])
            indptr = np.arange(count + 1) * len(entries)
            rest = sparse.csr_array(
                (values.ravel(), indices.ravel().astype(np.int32), indptr), shape
            )
            rest.sum_duplicates()
            features += rest
        for name in self._schema.text:
            features += self._encode_texts(name, cells.words[name])
        return features, int(np.sum(unknown))

    def row(self, cells: Cells) -> tuple[dict[int, float], int]:
        """Returns a row's features after its numeric ones, by index; and its unknown categories."""
        entries, unknown = self._compute_entries(cells)
        for name in self._schema.text:
            entries += [(index, 1.0) for index in self._find_tokens(name, cells.words[name])]
        features: dict[int, float] = {}
        for index, value in entries:
            features[index] = features.get(index, 0.0) + value
        return features, unknown

    def _compute_entries(self, cells: Cells) -> tuple[list[tuple[Any, Any]], Any]:
        """Returns each factor's index and value, and the count of unknown categories.

        All are numbers for a row, and arrays for a batch.
        """
        entries = []
        unknown: Codes = 0
        for start, factor in self._categories:
            code, value = factor(cells)
            unknown += value == 0
            entries.append((start + code, value))
        for start, factor in self._derived:
            code, value = factor(cells)
            entries.append((start + code, value))
        for factor in self._hashed:
            code, value = factor(cells)
            bucket = hashing.find_bucket(code, self._schema.derived.hash_bits)
            entries.append((self._table_start + bucket, _zero_if_missing(value)))
        return entries, unknown

    def _find_tokens(self, name: str, text: str | None) -> list[int]:
        """Returns the tokens' indices. A token counts once in its text, however often it comes."""
        bits = self._schema.derived.hash_bits
        tokens = hashing.tokenize(text or "", self._schema.derived.tokenizer)
        return [self._table_start + hashing.find_token_bucket(x, name, bits) for x in tokens]

    def _encode_texts(self, name: str, column: Words) -> sparse.csr_array:
        """Encodes each distinct text once, and last the missing one."""
        by_text = [self._find_tokens(name, text) for text in (*column.values, None)]
        indptr = np.cumsum([0, *map(len, by_text)])
        indices = np.fromiter((index for own in by_text for index in own), np.int32, indptr[-1])
        values = np.ones(len(indices), np.float32)
        texts = sparse.csr_array((values, indices, indptr), (len(by_text), self.width))
        texts.sum_duplicates()
        return texts[column.codes % len(by_text)]


def _make_factor(schema: Schema, name: str) -> Factor:
    """Makes the factor of a column, or of a part of the calendar such as "@hour"."""
    if name in schema.hashed:
        seed = hashing.make_seed(name)
        return _make_word_factor(name, lambda word: (hashing.hash_word(word, seed), 1.0), (0, 0.0))
    if name in schema.categories:
        find = Vocabulary(schema.categories[name]).find

        def indicate(word: str) -> Entry:
            code = find(word)
            return (0, 0.0) if code is None else (code, 1.0)

        return _make_word_factor(name, indicate, (0, np.nan))
    if schema.names and name in schema.names:
        index = schema.names.index(name)
        return lambda cells: (0, _take_column(cells.numbers, index))
    part = CALENDAR[name.removeprefix("@")]
    return lambda cells: (_as_codes(part(cells.time)), 1.0)


def _make_product(schema: Schema, names: tuple[str, ...]) -> Factor:
    """Makes the factor of a product. Its code counts the combinations, or else hashes them."""
    factors = [(_make_factor(schema, name), schema.size_of(name)) for name in names]
    is_hashed = not schema.size_of(*names)
    first_code = hashing.make_seed("*".join(names)) if is_hashed else 0

    def multiply(cells: Cells) -> Entry:
        code: Codes = first_code
        value: Values = 1.0
        for factor, size in factors:
            own_code, own_value = factor(cells)
            code = hashing.combine(code, own_code) if is_hashed else code * size + own_code
            value = value * own_value
        return code, value

    return multiply


def _make_word_factor(name: str, encode_word: Callable[[str], Entry], missing: Entry) -> Factor:
    """Makes the factor of a word column. A batch calls `encode_word` once per distinct word."""

    def factor(cells: Cells) -> Entry:
        column = cells.words[name]
        if not isinstance(column, Words):
            if column is None:
                return missing
            return encode_word(column)
        codes, values = zip(*map(encode_word, column.values), missing, strict=True)
        return np.array(codes, np.uint64)[column.codes], np.array(values, np.float32)[column.codes]

    return factor


def _take_column(numbers: chunks.Rows, index: int) -> Values:
    if numbers.ndim == 1:
        return float(numbers[index])
    return chunks.dense(numbers[:, [index]])[:, 0].astype(float)


def _as_codes(values: Values) -> Codes:
    if isinstance(values, np.ndarray):
        return values.astype(np.uint64)
    return int(values)


def _zero_if_missing(values: Values) -> Values:
    if isinstance(values, np.ndarray) or math.isnan(values):
        return np.nan_to_num(values)
    return values


def identify_series(
    words: Mapping[str, Words], names: Sequence[str], exact: bool = False
) -> np.ndarray:
    """Returns for each row a number that stands for its values in these columns, or a lone 0.

    Values that are equal under NFKC are one, unless `exact`.
    """
    total = np.zeros((), np.uint64)
    for name in names:
        column = words[name]
        spellings = column.values if exact else map(fold, column.values)
        hashes = np.array([*map(hashing.hash_series_name, spellings), 0], np.uint64)
        total = total * np.full(1, hashing.ODD_NUMBER, np.uint64) + hashes[column.codes]
    return (total >> np.uint64(12)).astype(np.float64)  # A float holds 52 bits exactly.


def identify_one_series(
    words: Mapping[str, str | None], names: Sequence[str], exact: bool
) -> float:
    """Does what `identify_series` does, for one row."""
    total = 0
    for name in names:
        word = words[name]
        own = 0 if word is None else hashing.hash_series_name(word if exact else fold(word))
        total = (total * hashing.ODD_NUMBER + own) % 2**64
    return float(total >> 12)
