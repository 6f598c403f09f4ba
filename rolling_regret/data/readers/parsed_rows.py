"""What every format's reader takes (`ReadOptions`) and gives (`ParsedRows`), and their limits."""

import dataclasses
import re
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.data.columns import COLUMN_KEYS, Column, Kind, Role, select_names
from rolling_regret.data.schema import MISSING_WORDS
from rolling_regret.data.words import Words

MAX_FEATURES = 2**26
MAX_CLASSES = 2**16
MAX_CATEGORIES = 10_000
LONGEST_LINE = 2**27
NO_TARGET = "(none)"
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"

# From the index of a row or a cell to its place in a file, for a message. It may be slow.
Place: TypeAlias = Callable[[int], str]


class ReadOptions(keys.DataConfig):
    """The config's `data`, and what else is settled before parsing.

    Attributes:
        classify: Whether the labels are classes. None leaves that to the data.
        unlabelled: The rows need no label, so no column is taken for one.
        is_label_file: The file is the one that `labels` names.
        automatic: A regular series gets lags and a calendar, unless the keys give any.
        is_resumed: An earlier run has shown that the file of labels belongs to the rows.
        late_kinds: What the columns that begin empty turned out to hold, by position.
    """

    classify: bool | None = None
    unlabelled: bool = False
    is_label_file: bool = False
    automatic: bool = False
    is_resumed: bool = False
    late_kinds: tuple[tuple[int, str], ...] = ()

    @property
    def has_target(self) -> bool:
        """Whether the file holds the labels."""
        return (self.labels is None and not self.unlabelled) or self.is_label_file

    @property
    def placeholders(self) -> list[float]:
        """The numbers among the words for a missing value, such as -999, however they are spelt."""
        return [float(word) for word in self.missing if re.fullmatch(NUMBER, word.strip())]

    def missing_words(self, *, label: bool = False, has_nulls: bool = False) -> tuple[str, ...]:
        """Returns the words for a missing value, in lower case.

        Args:
            label: They are for the label's column, where the name of a class is never missing.
            has_nulls: The format has nulls, so no word is guessed to be one.
        """
        words = () if has_nulls else MISSING_WORDS
        if self.missing:
            words = ("", *(word.strip().lower() for word in self.missing))
        if not label:
            return words
        classes = {name.strip().lower() for name in self.classes}
        return tuple(word for word in words if word not in classes)

    def refuse_column_names(self) -> None:
        """Refuses the keys that name columns, which a format without names would silently drop."""
        given = [key for key in COLUMN_KEYS if getattr(self, key)]
        others = [key for key in given if key not in ("ignore", "categorical")]
        if others:
            raise errors.InputError(
                f"data.{others[0]} needs named columns, which this format lacks."
            )
        if given:
            raise errors.InputError(
                "data.ignore and data.categorical need named columns, which this format lacks."
            )


class LateKindError(errors.InputError):
    """A column that began empty holds no numbers. A file can be read again, but not a pipe."""

    def __init__(self, message: str, column: int = 0, kind: str = "word") -> None:
        super().__init__(message)
        self.column = column
        self.kind = kind


@dataclasses.dataclass(frozen=True)
class Header:
    """What a reader knows of the columns. It adds to the two lists as it reads on.

    Attributes:
        target: The label's name.
        columns: The columns in use, with the features in the file's order. None if the format
            has no names.
        indexed: Columns are a sparse format's indices, so their range is not known in advance.
        declared: The word columns that the file itself calls categories.
        quantity: The file declares that the label is a quantity.
        has_nulls: A missing word is a null, so that no word is taken for one.
        notes: What the reader left out, as sentences.
        time_forms: The ways of writing a day that fit the times so far.
    """

    target: str = "label"
    columns: tuple[Column, ...] | None = None
    indexed: bool = False
    declared: tuple[str, ...] = ()
    quantity: bool = False
    has_nulls: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    time_forms: list[str] = dataclasses.field(default_factory=list)

    def names_of(self, *roles: Role) -> tuple[str, ...]:
        """Returns the names of the columns that have these roles."""
        return tuple(name for role in roles for name in self._names_by_role.get(role, ()))

    @cached_property
    def _names_by_role(self) -> dict[Role, list[str]]:
        names: dict[Role, list[str]] = {}
        for column in self.columns or ():
            names.setdefault(column.role, []).append(column.name)
        return names

    @property
    def numeric_names(self) -> tuple[str, ...]:
        """The names of the numeric feature columns."""
        return select_names(self.columns or (), Role.FEATURE, Kind.NUMBER)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The labels' names, if each row has several."""
        targets = self.names_of(Role.TARGET)
        return targets if len(targets) > 1 else ()


def _place_unknown(row: int) -> str:
    return "The data"


@dataclasses.dataclass
class ParsedRows:
    """A block of consecutive parsed rows. A missing number or numeric label is NaN.

    Attributes:
        header: What is known of the columns.
        numbers: The numeric feature columns, dense or sparse.
        labels: Numbers or words. Several labels are `(rows, outputs)`.
        words: The columns of words, by name.
        place: Names a row's file and line.
        columns: What else each row has, such as "weights" or "time", by its field of `Batch`.
    """

    header: Header
    numbers: chunks.Rows
    labels: np.ndarray | Words
    words: dict[str, Words] = dataclasses.field(default_factory=dict)
    place: Place = _place_unknown
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if sparse.issparse(self.numbers):
            self.numbers.data = _narrow(self.numbers.data)
        else:
            self.numbers = _narrow(self.numbers)

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.numbers.shape[0]

    @property
    def has_label(self) -> np.ndarray:
        """Which rows have all their labels."""
        if isinstance(self.labels, Words):
            return self.labels.codes >= 0
        return ~np.isnan(self.labels).any(axis=tuple(range(1, self.labels.ndim)))

    @property
    def has_predictions(self) -> np.ndarray:
        """Which rows have all their logged predictions. Without `data.logged`, all do."""
        if "logged" not in self.columns:
            return np.ones(self.size, bool)
        return ~np.isnan(self.columns["logged"]).any(axis=1)


def _narrow(values: np.ndarray) -> np.ndarray:
    """Casts to float32 where that loses nothing, and otherwise to float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if values.dtype.itemsize <= 2 or narrow is values:
        return narrow
    if ((narrow == values) | np.isnan(narrow)).all():
        return narrow
    return values.astype(np.float64, copy=False)
