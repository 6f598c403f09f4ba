"""What every format's reader takes and gives, and the limits that they share."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.data.schema import MISSING_WORDS
from rolling_regret.data.words import Words

MOST_FEATURES = 2**26
MOST_CLASSES = 2**16
MOST_CATEGORIES = 10_000
LONGEST_LINE = 2**27
NO_TARGET = "(none)"
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"


class ReadOptions(keys.DataConfig):
    """The config's `data`, and what else is settled before parsing.

    Attributes:
        classify: Whether the labels are classes. None leaves that to the data.
        unlabelled: The rows need no label, so no column is taken for one.
        is_label_file: The file is the one that `labels` names.
        automatic: A regular series gets lags and a calendar, unless the keys give any.
        by_position: The file of labels is known to be in the rows' order.
        late_kinds: What the columns that begin empty turned out to hold, by position.
    """

    classify: bool | None = None
    unlabelled: bool = False
    is_label_file: bool = False
    automatic: bool = False
    by_position: bool = False
    late_kinds: tuple[tuple[int, str], ...] = ()

    @property
    def has_target(self) -> bool:
        """Whether the file holds the labels."""
        return (self.labels is None and not self.unlabelled) or self.is_label_file

    def missing_words(self, *, label: bool = False, has_nulls: bool = False) -> tuple[str, ...]:
        """The words for a missing value, in lower case. None is guessed if a format has nulls."""
        guessed = () if has_nulls else MISSING_WORDS
        words = ("", *(word.strip().lower() for word in self.missing)) if self.missing else guessed
        classes = {name.strip().lower() for name in self.classes if label}
        return tuple(word for word in words if word not in classes)

    def refuse_column_names(self) -> None:
        """For formats that have none, where these choices would otherwise be silently dropped."""
        for key in ("weight", "time", "logged", "hashed", "text", "series", "id", "label_time"):
            if getattr(self, key):
                raise errors.InputError(f"data.{key} needs named columns, which this format lacks.")
        if self.ignore or self.categorical:
            raise errors.InputError(
                "data.ignore and data.categorical need named columns, which this format lacks."
            )

    @property
    def placeholders(self) -> list[float]:
        """The numbers among the words for a missing value, such as -999, however they are spelt."""
        return [float(word) for word in self.missing if re.fullmatch(NUMBER, word.strip())]


class LateKindError(errors.InputError):
    """A column that began empty holds no numbers. A file can be read again, but not a pipe."""

    def __init__(self, message: str, column: int = 0, kind: str = "word") -> None:
        super().__init__(message)
        self.column, self.kind = column, kind


@dataclasses.dataclass(frozen=True)
class Header:
    """What a reader knows of the columns.

    Attributes:
        target: The label's name.
        names: The names of the numeric columns, if the format has names.
        order: The names of the numeric and word columns together, in the file's order.
        indexed: Columns are a sparse format's indices, so their range is not known in advance.
        notes: What the reader left out, as sentences.
        asked: The word columns that the user calls categories.
        declared: Those that the file does.
        quantity: The file declares that the label is a quantity.
        has_nulls: A missing word is a null, so that no word is taken for one.
        outputs: The labels' names, if each row has several.
        time: The columns that the time is read from, and `time_forms` how its days are written.
        logged: The columns of logged predictions.
        series: The word columns that name a row's series.
        id: The word column that labels are joined by, if any; and `label_time` that of their times.
        hashed: The word columns to hash whole, and `text` those to hash word by word.
    """

    target: str = "label"
    names: list[str] | None = None
    order: list[str] | None = None
    indexed: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)
    asked: list[str] = dataclasses.field(default_factory=list)
    declared: list[str] = dataclasses.field(default_factory=list)
    quantity: bool = False
    has_nulls: bool = False
    outputs: list[str] = dataclasses.field(default_factory=list)
    time: list[str] = dataclasses.field(default_factory=list)
    time_forms: list[str] = dataclasses.field(default_factory=list)
    logged: list[str] = dataclasses.field(default_factory=list)
    series: list[str] = dataclasses.field(default_factory=list)
    id: list[str] = dataclasses.field(default_factory=list)
    label_time: list[str] = dataclasses.field(default_factory=list)
    hashed: list[str] = dataclasses.field(default_factory=list)
    text: list[str] = dataclasses.field(default_factory=list)


def _unplaced(row: int) -> str:
    return "The data"


@dataclasses.dataclass
class ParsedRows:
    """A block of consecutive parsed rows. A missing number or numeric label is NaN.

    `place(row)` names a row's file and line. It may be slow, as only errors call it. Several
    labels are `(rows, outputs)`. Without `weights`, every row of the block counts once.
    `auxiliary` has a column for the time, if there is one, and then the logged predictions. With a
    time, its zone's offset follows, and last the label's time if there is one.
    """

    header: Header
    numbers: chunks.Rows
    labels: np.ndarray | Words
    words: dict[str, Words] = dataclasses.field(default_factory=dict)
    place: Callable[[int], str] = _unplaced
    weights: np.ndarray | None = None
    auxiliary: np.ndarray | None = None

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


def is_labelled(labels: np.ndarray | Words) -> np.ndarray:
    """Which rows have all their labels."""
    if isinstance(labels, Words):
        return labels.codes >= 0
    return ~np.isnan(labels).any(axis=tuple(range(1, labels.ndim)))
