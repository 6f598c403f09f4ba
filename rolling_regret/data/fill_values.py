"""Numbers that stand for no value, such as -9999: finds them in a first pass, and blanks them.

A value is suspect if it recurs far from all of its column's others. It is taken as missing only if
it is also a customary fill value, since a real amount may recur too. Otherwise a warning names it.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data.columns import Kind, Role
from rolling_regret.data.hashing import ODD_NUMBER
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.schema import Schema

_MAX_COLUMNS = 2**12
_MAX_SAMPLE_ROWS = 2**14
_MAX_SAMPLE_CELLS = 2**21
_MIN_COUNT = 3
_MIN_DISTINCT = 10  # Fewer values may be a list of prices or codes, of which 999 is one.
_FAR = 3  # Times the range of the other values.
_MAX_NAMED = 5
_ROUNDING = 1e-7  # A value is the same in float32.
_HUGE = 1e20
_NINES = [10**digits - last for digits in range(2, 13) for last in (1, 0.1, 0.01)]
_INTEGER_LIMITS = [2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64]
_CUSTOMARY_SIZES = np.array([*_NINES, *_INTEGER_LIMITS], np.float32)


class FillValue(NamedTuple):
    """A number that stands for no value in the numeric column of this index."""

    column: int
    value: float


@dataclasses.dataclass
class NumberSample:
    """Rows of the named numeric columns, from all over a stream, wherever its blocks end.

    Attributes:
        parts: The rows, in pieces.
        keys: A hash of each row's number, in the same pieces.
        limit: The largest key of a row in the sample. It is halved whenever the sample is full.
    """

    parts: list[np.ndarray] = dataclasses.field(default_factory=list)
    keys: list[np.ndarray] = dataclasses.field(default_factory=list)
    limit: int = 2**64 - 1

    def update(self, block: parsed_rows.ParsedRows, position: int) -> None:
        """Adds a block that follows so many rows."""
        width = len(block.header.numeric_names)
        if not 0 < width <= _MAX_COLUMNS or sparse.issparse(block.numbers):
            return
        keys = np.arange(position, position + block.size, dtype=np.uint64) * np.uint64(ODD_NUMBER)
        is_kept = keys <= self.limit
        self.parts.append(block.numbers[is_kept])
        self.keys.append(keys[is_kept])
        while sum(map(len, self.keys)) > min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // width):
            self.limit //= 2
            keys = np.concatenate(self.keys)
            is_kept = keys <= self.limit
            self.parts = [np.concatenate(self.parts)[is_kept]]
            self.keys = [keys[is_kept]]


class _Suspect(NamedTuple):
    """A value that recurs far from its column's others, and whether it is surely no real one."""

    value: float
    is_sure: bool


def infer(
    sample: NumberSample, header: parsed_rows.Header, may_guess: bool
) -> tuple[dict[str, tuple[float, ...]], list[str]]:
    """Returns the fill values of each column that has any, and notes on all the suspects.

    Args:
        sample: The first pass's.
        header: The columns' names.
        may_guess: False if the user has said what is missing, so that suspects are only named.
    """
    if not sample.parts:
        return {}, []
    fills: dict[str, tuple[float, ...]] = {}
    taken = []
    doubted = []
    for name, column in zip(header.numeric_names, np.concatenate(sample.parts).T, strict=True):
        for suspect in _find_suspects(column):
            mention = f"{suspect.value:.12g} in {name!r}"
            if suspect.is_sure and may_guess:
                fills[name] = (*fills.get(name, ()), suspect.value)
                taken.append(mention)
            else:
                doubted.append(mention)
    notes = []
    if taken:
        notes.append(
            f"Warning: took {errors.listing(taken, _MAX_NAMED)} as missing: such a value recurs "
            "far from its column's others. If it is real, say what is missing instead, as with "
            "data.missing=NA."
        )
    if doubted:
        notes.append(
            f"Warning: took {errors.listing(doubted, _MAX_NAMED)} as real, though such a value "
            "recurs far from its column's others. If it stands for none, list it in data.missing."
        )
    return fills, notes


def list_fill_values(schema: Schema) -> list[FillValue]:
    """Lists the fill values of all a schema's columns."""
    numeric = [x for x in schema.columns or () if x.role == Role.FEATURE and x.kind == Kind.NUMBER]
    return [FillValue(index, value) for index, x in enumerate(numeric) for value in x.fill_values]


def blank(numbers: chunks.Rows, fills: Sequence[FillValue]) -> chunks.Rows:
    """Returns one row or many, with NaN in place of the fill values."""
    if not fills:
        return numbers
    numbers = np.array(chunks.dense(numbers))
    for fill in fills:
        column = numbers[..., fill.column]
        # Compared as a ratio, which cannot overflow, since no fill value is smaller than 1 in size.
        column[np.abs(column / np.float64(fill.value) - 1) <= _ROUNDING] = np.nan
    return numbers


def _find_suspects(column: np.ndarray) -> list[_Suspect]:
    """Finds the values that recur far from the others. A 0 is always real."""
    values, counts = np.unique(column[~np.isnan(column)].astype(np.float64), return_counts=True)
    sizes = np.minimum(np.abs(values), _HUGE)
    is_huge = sizes == _HUGE
    is_customary = np.isin(sizes.astype(np.float32), _CUSTOMARY_SIZES) | is_huge | (values == -1)
    recurs = (counts >= _MIN_COUNT) & (values != 0)
    ordinary = values[~is_customary]
    if len(ordinary) < 2:  # A flag, whatever its two values are.
        return []
    is_varied = len(ordinary) >= _MIN_DISTINCT

    suspects = []
    for value in values[is_customary & recurs].tolist():
        has_wrong_sign = value < 0 <= ordinary[0] and ordinary[0] - value > 1
        if has_wrong_sign or _is_far(value, ordinary):
            could_be_listed = -1 <= value < _HUGE and not is_varied
            suspects.append(_Suspect(value, is_sure=not could_be_listed))
    if is_varied:
        for end in (0, -1):
            value = float(ordinary[end])
            if recurs[~is_customary][end] and _is_far(value, np.delete(ordinary, end)):
                suspects.append(_Suspect(value, is_sure=False))
    return suspects


def _is_far(value: float, others: np.ndarray) -> bool:
    """Tells whether a value is far from each of these sorted ones, by their range less outliers."""
    trimmed = len(others) // 100
    width = others[-1 - trimmed] - others[trimmed]
    return bool(np.abs(others - value).min() > _FAR * width)
