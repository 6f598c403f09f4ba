"""Categories, calendar parts, products and hashed words, each written once.

A feature is a function from cells to a place and a value. For a single row the cells are plain
numbers and words; for a batch they are arrays and `Words`. The arithmetic is the same for both.
Hashes come from CRC-32, so they are the same in every process and on every machine.
"""

import functools
import hashlib
import re
import unicodedata
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.data.schema import Schema
from rolling_regret.data.words import Vocabulary, Words, normalise

_ODD_NUMBER, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_DAY = 86_400
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]+)"
)


class Cells(NamedTuple):
    """One row's numeric columns, words and local time; or a batch's. A missing word is None.

    The time is `offset` seconds ahead of Unix time.
    """

    numbers: chunks.Rows
    words: Mapping[str, Any]
    time: Any = None
    offset: Any = 0.0


# A column's one feature in each row: its code among the column's, or a hash; and its value.
Factor: TypeAlias = Callable[[Cells], tuple[Any, Any]]


def _weekday(time: Any) -> Any:
    return (time // _DAY + 3) % 7  # From Monday. 1970 began on a Thursday.


def _date(time: Any, unit: str) -> Any:
    return np.int64(time // _DAY).astype("M8[D]").astype(f"M8[{unit}]")


CALENDAR: dict[str, Callable[[Any], Any]] = {
    "hour": lambda time: time // 3600 % 24,
    "weekday": _weekday,
    "weekend": lambda time: _weekday(time) >= 5,
    "day": lambda time: (_date(time, "D") - _date(time, "M")).astype(int),
    "month": lambda time: _date(time, "M").astype(int) % 12,
}


class Encoder:
    """All of a schema's features but the lags.

    A missing category is a NaN in its first indicator, and one that is not known is all zeros.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema, self._categories = schema, len(schema.categories)
        self.width = schema.num_features - len(schema.lags) * schema.lag_width
        parts = [(name,) for name in (*schema.categories, *(f"@{x}" for x in schema.calendar))]
        self._placed: list[tuple[int, Factor]] = []
        self._hashed = [_factor(schema, name) for name in schema.hashed]
        self._table = schema.width
        for names in (*parts, *schema.cross):
            factor = _product(schema, names) if names[1:] else _factor(schema, names[0])
            if size := schema.size_of(*names):
                self._placed.append((self._table, factor))
                self._table += size
            else:
                self._hashed.append(factor)

    def batch(self, cells: Cells) -> tuple[chunks.Rows, int]:
        """`(n, width)` features, and how many cells had a category that is not known."""
        if self.width == self._schema.width:
            return cells.numbers, 0
        (entries, unknown), count = self._entries(cells), cells.numbers.shape[0]
        numbers, rows = sparse.csr_array(cells.numbers), np.arange(count + 1)
        shape = (count, self.width)
        features = sparse.csr_array((numbers.data, numbers.indices, numbers.indptr), shape)
        if entries:
            places, values = (
                np.column_stack([np.broadcast_to(x, count) for x in part]).ravel()
                for part in zip(*entries, strict=True)
            )
            rest = sparse.csr_array((values, places.astype(np.int32), rows * len(entries)), shape)
            rest.sum_duplicates()
            features += rest
        for name in self._schema.text:
            features += self._text_rows(name, cells.words[name])
        return features, int(np.sum(unknown))

    def row(self, cells: Cells) -> tuple[dict[int, float], int]:
        """One row's features after its numeric columns, by place; and its unknown categories."""
        entries, unknown = self._entries(cells)
        for name in self._schema.text:
            entries += [(place, 1.0) for place in self._text_places(name, cells.words[name])]
        features: dict[int, float] = {}
        for place, value in entries:
            features[place] = features.get(place, 0.0) + value
        return features, unknown

    def _entries(self, cells: Cells) -> tuple[list[tuple[Any, Any]], Any]:
        entries: list[tuple[Any, Any]] = []
        unknown, bits = 0, self._schema.derived.hash_bits
        for first, factor in self._placed:
            code, value = factor(cells)
            unknown += (value == 0) if len(entries) < self._categories else 0
            entries.append((first + code, value))
        for factor in self._hashed:
            code, value = factor(cells)
            entries.append((self._table + place_of(code, bits), _zero_if_missing(value)))
        return entries, unknown

    def _text_places(self, name: str, text: str | None) -> list[int]:
        """A token counts once in its text, however often it comes."""
        bits, found = (
            self._schema.derived.hash_bits,
            tokens(text or "", self._schema.derived.tokenizer != "words"),
        )
        return [self._table + _token_place(token, name, bits) for token in found]

    def _text_rows(self, name: str, column: Words) -> sparse.csr_array:
        each = [self._text_places(name, text) for text in (*column.values, None)]
        ends = np.cumsum([0, *map(len, each)])
        places = np.fromiter((place for own in each for place in own), np.int32, ends[-1])
        texts = sparse.csr_array(
            (np.ones(ends[-1], np.float32), places, ends), (len(each), self.width)
        )
        texts.sum_duplicates()
        return texts[column.codes % len(each)]


def _factor(schema: Schema, name: str) -> Factor:
    if name in schema.hashed:
        seed = seed_of(name)
        return _of_words(name, lambda word: (hash_of(word, seed), 1.0), missing=(0, 0.0))
    if name in schema.categories:
        place = Vocabulary(schema.categories[name]).find

        def indicator(word: str) -> tuple[int, float]:
            return (0, 0.0) if (code := place(word)) is None else (code, 1.0)

        return _of_words(name, indicator, missing=(0, np.nan))
    if name in (schema.names or ()):
        column = (schema.names or ()).index(name)
        return lambda cells: (0, _column(cells.numbers, column))
    part = CALENDAR[name.removeprefix("@")]
    return lambda cells: (_whole(part(cells.time)), 1.0)


def _product(schema: Schema, names: tuple[str, ...]) -> Factor:
    """Its code counts the combinations, or else hashes them."""
    factors = [(_factor(schema, name), schema.size_of(name)) for name in names]
    seed = None if schema.size_of(*names) else seed_of("*".join(names))

    def product(cells: Cells) -> tuple[Any, Any]:
        code, value = seed or 0, 1.0
        for factor, size in factors:
            own, own_value = factor(cells)
            code = code * size + own if seed is None else (_mixed(code + 1) + own) & _MASK
            value = value * own_value
        return code, value

    return product


def _of_words(
    name: str, function: Callable[[str], tuple[int, float]], missing: tuple[int, float]
) -> Factor:
    """A batch calls the function once for each distinct word."""

    def factor(cells: Cells) -> tuple[Any, Any]:
        if not isinstance(column := cells.words[name], Words):
            return missing if column is None else function(column)
        codes, values = zip(*map(function, column.values), missing, strict=True)
        return np.array(codes, np.uint64)[column.codes], np.array(values, np.float32)[column.codes]

    return factor


def _column(numbers: chunks.Rows, place: int) -> Any:
    if numbers.ndim == 1:
        return float(numbers[place])
    return chunks.dense(numbers[:, [place]])[:, 0].astype(float)


def _whole(values: Any) -> Any:
    return values.astype(np.uint64) if isinstance(values, np.ndarray) else int(values)


def _zero_if_missing(values: Any) -> Any:
    return np.nan_to_num(values) if isinstance(values, np.ndarray) or values != values else values


def seed_of(column: str) -> int:
    return zlib.crc32(column.encode())


def hash_of(word: str, seed: int) -> int:
    """A data frame may spell 7 as 7.0, and true as True."""
    if word.endswith(".0") and (whole := _WHOLE_NUMBER.fullmatch(word)):
        word = whole[1]
    return zlib.crc32((word.lower() if word in ("True", "False") else word).encode(), seed)


def place_of(hashes: Any, bits: int) -> Any:
    """In a table of `2^bits`. CRC-32 is linear, so similar words need mixing to be spread."""
    return ((_mixed(hashes) * _ODD_NUMBER) & _MASK) >> (64 - bits)


def _mixed(hashes: Any) -> Any:
    product = (hashes * _ODD_NUMBER) & _MASK
    return product ^ (product >> 32)


@functools.lru_cache(maxsize=2**16)
def _token_place(token: str, column: str, bits: int) -> int:
    return place_of(hash_of(token, seed_of(column)), bits)


def tokens(text: str, unspaced: bool = True) -> set[str]:
    """The distinct runs of letters and digits in lower case, and each other sign by itself.

    In a script that is `unspaced`, each letter and each pair of neighbours stands in for the words.
    """
    spaced, found = text.translate(_SPACED), set[str]()
    if unspaced and not spaced.isascii():
        parts = _UNSPACED.split(spaced)
        found = {
            run[i : i + size] for run in parts[1::2] for size in (1, 2) for i in range(len(run))
        }
        spaced = " ".join(parts[::2])
    return found.union(spaced.split(" ")) - {""}


class _Spaced(dict[int, str]):
    """Each character as `tokens` needs it, worked out when it is first met."""

    def __missing__(self, point: int) -> str:
        lower = chr(point).lower()[0]
        kind = unicodedata.category(lower)
        is_blank = kind[0] in "ZC" and kind != "Cn"
        self[point] = " " if is_blank else lower if kind[0] in "LNM" else f" {lower} "
        return self[point]


_SPACED = _Spaced()


def series_of(words: Mapping[str, Words], names: Sequence[str]) -> Any:
    """For each row, a number that stands for its values in these columns. A float holds it."""
    total: Any = np.uint64(0)
    for codes, values in map(words.__getitem__, names):
        hashes = np.array([*map(_long_hash, values), 0], np.uint64)
        total = total * np.full(1, _ODD_NUMBER, np.uint64) + hashes[codes]
    return (total >> np.uint64(12)).astype(np.float64)


@functools.lru_cache(2**17)
def _long_hash(word: str) -> int:
    meant = normalise(word)
    spelt = meant if isinstance(meant, str) else str(meant).removesuffix(".0")
    return int.from_bytes(hashlib.blake2b(spelt.encode(), digest_size=8).digest())
