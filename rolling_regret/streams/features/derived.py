"""Features that the user asks for: calendar parts, products of columns, and a hashed table."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import errors
from rolling_regret.streams.features import hashing
from rolling_regret.streams.features.words import Words

HASH_BITS, MOST_HASH_BITS = 18, 26
_WIDEST_CROSS = 2**12  # A product with more combinations goes into the hashed table.


def _days(times: np.ndarray) -> np.ndarray:
    return (times // 86_400).astype(np.int64).astype("datetime64[D]")


def _weekday(times: np.ndarray) -> np.ndarray:
    return (times // 86_400 + 3) % 7  # From Monday. 1970 began on a Thursday.


CALENDAR: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "hour": (24, lambda times: times // 3600 % 24),
    "weekday": (7, _weekday),
    "weekend": (2, lambda times: _weekday(times) >= 5),
    "day": (31, lambda times: _days(times) - _days(times).astype("datetime64[M]")),
    "month": (12, lambda times: _days(times).astype("datetime64[M]").astype(np.int64) % 12),
}


class Factor(NamedTuple):
    """A column with at most one feature in each row: which of its `size`, and the value there.

    A hashed column has no size, and its `codes` are hashes.
    """

    codes: np.ndarray
    values: np.ndarray
    size: int | None

    def rows(self) -> sparse.csr_array:
        entries = self.values, self.codes.astype(np.int32), np.arange(len(self.codes) + 1)
        return sparse.csr_array(entries, shape=(len(self.codes), self.size))


@dataclasses.dataclass(frozen=True)
class Derived:
    """Their order is the calendar's parts, the small products, and then the table.

    Attributes:
        cross: Each product's factors: parts of the calendar, as "@hour", or columns.
        sizes: Each product's number of features, or 0 if it goes into the table.
    """

    hashed: list[str]
    text: list[str]
    hash_bits: int
    calendar: list[str]
    cross: list[list[str]]
    sizes: list[int]

    @property
    def blocks(self) -> dict[str, int]:
        """The number of features in each block, by a name for people."""
        blocks = {f"the time's {part}": CALENDAR[part][0] for part in self.calendar}
        blocks |= {
            "*".join(x): size for x, size in zip(self.cross, self.sizes, strict=True) if size
        }
        has_table = self.hashed or self.text or 0 in self.sizes
        return blocks | ({"the hashed table": 2**self.hash_bits} if has_table else {})

    @property
    def needs_time(self) -> bool:
        return bool(self.calendar) or any(x.startswith("@") for each in self.cross for x in each)

    def encode(
        self,
        plain: Callable[[str], Factor],
        words: Mapping[str, Words],
        times: np.ndarray | None,
    ) -> list[sparse.csr_array]:
        """The blocks. `plain(name)` gives a column of numbers or categories."""

        def factor(name: str) -> Factor:
            if name in self.hashed:
                hashes = np.append(hashing.of_words(words[name].values, name), np.uint64(0))
                return Factor(hashes[words[name].codes], 1.0 * (words[name].codes >= 0), None)
            if name[:1] != "@" or name[1:] not in CALENDAR:
                return plain(name)
            assert times is not None
            size, part = CALENDAR[name[1:]]
            return Factor(part(times).astype(np.int64), np.ones(len(times)), size)

        factors = [factor(f"@{part}") for part in self.calendar] + list(map(factor, self.hashed))
        for names, size in zip(self.cross, self.sizes, strict=True):
            factors.append(_product("*".join(names), list(map(factor, names)), size))
        blocks = [x.rows() for x in factors if x.size]
        table = [self._hashed_rows(x) for x in factors if not x.size]
        table += [self._text_rows(name, words[name]) for name in self.text]
        return blocks + ([sum(table[1:], table[0])] if table else [])

    def _hashed_rows(self, factor: Factor) -> sparse.csr_array:
        places = hashing.place(factor.codes, self.hash_bits)
        rows = Factor(places, np.nan_to_num(factor.values), 2**self.hash_bits).rows()
        rows.eliminate_zeros()
        return rows

    def _text_rows(self, name: str, column: Words) -> sparse.csr_array:
        """A token counts once in its text, however often it comes."""
        owners, codes, tokens = hashing.tokens(column.values)
        owners, codes = np.divmod(np.unique(owners * len(tokens) + codes), max(len(tokens), 1))
        places = hashing.place(hashing.of_words(tokens, name), self.hash_bits).astype(np.int64)
        shape = (len(column.values) + 1, 2**self.hash_bits)  # The last is for a missing text.
        texts = sparse.csr_array((np.ones(len(codes), np.float32), (owners, places[codes])), shape)
        return texts[column.codes % shape[0]]


def planned(asked: Derived, sizes: Mapping[str, int], timed: bool) -> Derived | None:
    """With its products' factors found among the columns, which have these `sizes`.

    In what is `asked`, each product is one text, such as "hour*weekday".
    """
    for part in asked.calendar:
        errors.check_choice("data.calendar", part, CALENDAR)
    if asked.calendar and not timed:
        raise errors.InputError("data.calendar needs the column of times, in data.time.")
    # A part of the calendar comes before a column of its name only if it is asked for.
    known = {part: f"@{part}" for part in CALENDAR if timed}
    known |= {name.strip().casefold(): name for name in (*sizes, *asked.hashed)}
    known |= {part: f"@{part}" for part in asked.calendar}
    sizes = {f"@{part}": size for part, (size, _) in CALENDAR.items()} | dict(sizes)
    cross = []
    for (product,) in asked.cross:
        names = [name.strip().casefold() for name in product.split("*")]
        if len(names) < 2:
            raise errors.InputError(f"data.cross takes products such as a*b, not {product!r}.")
        for name in (name for name in names if name not in known):
            raise errors.InputError(
                f"data.cross: {name!r} is no column of numbers, categories or hashed identifiers, "
                f"and no part of a time.{errors.suggestion(name, known)}"
            )
        cross.append([known[name] for name in names])
    cross = list(map(list, dict.fromkeys(map(tuple, cross))))
    widths = [math.prod(sizes.get(name, 0) for name in names) for names in cross]
    widths = [width * (width <= _WIDEST_CROSS) for width in widths]
    derived = dataclasses.replace(asked, cross=cross, sizes=widths)
    return derived if derived.blocks else None


def _product(name: str, factors: list[Factor], size: int) -> Factor:
    values = np.prod([factor.values for factor in factors], axis=0)
    if size:
        shape = [factor.size or 1 for factor in factors]
        return Factor(np.ravel_multi_index([x.codes for x in factors], shape), values, size)
    hashes = np.full(len(values), hashing.seed_of(name), np.uint64)
    for factor in factors:
        hashes = hashing.combined(hashes, factor.codes.astype(np.uint64))
    return Factor(hashes, values, None)
