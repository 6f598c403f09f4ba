"""What every format's reader takes and gives, and the limits that they share."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import sparse

from rolling_regret import chunks, errors
from rolling_regret.streams.features.columns import Words

MOST_FEATURES = 2**26
MOST_CLASSES = 2**16
MOST_CATEGORIES = 10_000
LONGEST_LINE = 2**28


@dataclasses.dataclass(frozen=True)
class Options:
    """The user's choices that affect parsing. See `read`."""

    target: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    header: bool | None = None
    decimal: str | None = None

    def refuse_column_names(self) -> None:
        """For formats that have none, where these choices would otherwise be silently dropped."""
        if self.ignore or self.categorical:
            raise errors.InputError(
                "data.ignore and data.categorical need named columns, which this format lacks."
            )


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a reader knows of the columns.

    Attributes:
        target: The label's name.
        names: The names of the numeric columns, if the format has names.
        order: The names of the numeric and word columns together, in the file's order.
        indexed: Columns are a sparse format's indices, so their range is not known in advance.
        notes: What the reader left out, as sentences.
    """

    target: str = "label"
    names: list[str] | None = None
    order: list[str] | None = None
    indexed: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)


def _unplaced(row: int) -> str:
    return "The data"


@dataclasses.dataclass
class ParsedRows:
    """A block of consecutive parsed rows. A missing number or numeric label is NaN.

    `place(row)` names a row's file and line. It may be slow, as only errors call it.
    """

    schema: Schema
    numbers: chunks.Rows
    labels: np.ndarray | Words
    words: dict[str, Words] = dataclasses.field(default_factory=dict)
    place: Callable[[int], str] = _unplaced

    def __post_init__(self) -> None:
        if sparse.issparse(self.numbers):
            self.numbers.data = _compact(self.numbers.data)
        else:
            self.numbers = _compact(self.numbers)


def _compact(values: np.ndarray) -> np.ndarray:
    """In float32 where that loses nothing."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if (
        values.dtype.itemsize <= 2
        or narrow is values
        or ((narrow == values) | np.isnan(narrow)).all()
    ):
        return narrow
    return values.astype(np.float64, copy=False)
