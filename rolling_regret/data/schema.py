"""What the first rows of a stream decide, and all later rows are held to."""

import dataclasses
import decimal
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rolling_regret._core import durations

MISSING_WORDS = ("", "?", "na", "n/a", "#n/a", "nan", "-nan", "null")
WIDEST_ALWAYS_DENSE = 1024
TOTAL_WORDS = ("total", "totals", "subtotal", "grand total")
CALENDAR_SIZES = {"hour": 24, "weekday": 7, "weekend": 2, "day": 31, "month": 12}
_WIDEST_CROSS = 2**12  # A product with more combinations goes into the hashed table.


class Words(NamedTuple):
    """A column of text, as indices into its distinct values. A missing cell has the index -1."""

    codes: np.ndarray
    values: list[str]

    def among(self, known: Sequence[str]) -> np.ndarray:
        """Each cell's index in `known`: -1 if it is missing, -2 if it is not there."""
        places = {word: place for place, word in enumerate(known)}
        return np.array([*(places.get(word, -2) for word in self.values), -1])[self.codes]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns, and the features that are made of them.

    In order, those are the numeric columns, an indicator for each category, the calendar's parts,
    the small products, the hashed table and the lags.

    Attributes:
        width: The number of numeric columns, and `names` their names, if they have any.
        order: The names of all the columns that features come from, in the file's order.
        hashed: The columns of identifiers, and `text` those that are hashed word by word.
        unspaced: Scripts without spaces are cut into signs and pairs of signs.
        id_types: What a hashed column must come as, if a number could have lost its spelling.
        cross: Each product's factors: columns, or parts of the calendar such as "@hour".
        lags: How long ago each past label is.
        time: The columns of the time, and `time_forms` how its days were written.
        spacing: The usual seconds from one sample to the next, if there are times.
        step: The usual seconds between a series' times. With it, times keep their own zone.
        regular: Most of them are about that far apart.
        dated: The times are dates, and not plain numbers.
        start: About the first time, and `rows` how many there were, if that is known.
        offsets: Those of the times' zone, if they have one zone.
        series: The columns that say which series a row belongs to.
        together: Rows of one time never teach each other.
        automatic: The lags and the calendar follow from the step.
        timing: Which of `history.Times` follow the time and the logged columns in a chunk.
        missing_words: What stands for no value in a column of words, in lower case.
        classes: The sorted class names. None if the labels are numbers.
        outputs: The number of labels of each sample, if it has several.
        label_size: About how large numeric labels are.
        first_ranges: Those of the first numeric labels, and of the first weights.
        label_note: Why whole numbers were taken as classes, or were not.
        logged: The columns of logged predictions, and `logged_models` each model's among them.
        logged_first: The models whose one column is the probability of the first of two classes.
        first_index: The first column's index in a sparse format.
        dense: Whether the features are narrow or full enough to be kept dense.
        leak: A sentence on the columns that give the label away, if any do.
        notes: What was decided or looks wrong, as sentences.
    """

    width: int
    names: Sequence[str] | None = None
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    order: Sequence[str] | None = None
    hashed: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    hash_bits: int = 0
    unspaced: bool = False
    id_types: dict[str, Literal["text", "integer"]] = dataclasses.field(default_factory=dict)
    calendar: tuple[str, ...] = ()
    cross: tuple[tuple[str, ...], ...] = ()
    lags: tuple[int | str, ...] = ()
    time: tuple[str, ...] = ()
    time_forms: tuple[str, ...] = ()
    spacing: float | None = None
    step: float | None = None
    regular: bool = False
    dated: bool = True
    start: float | None = None
    offsets: tuple[float, ...] = ()
    rows: int | None = None
    series: tuple[str, ...] = ()
    together: bool = False
    automatic: bool = False
    timing: tuple[str, ...] = ()
    missing_words: tuple[str, ...] = MISSING_WORDS
    target: str = "label"
    classes: tuple[str, ...] | None = None
    outputs: int | None = None
    label_size: float = 1.0
    weighted: bool = False
    first_ranges: tuple[tuple[float, float], ...] = ()
    label_note: str | None = None
    logged: tuple[str, ...] = ()
    logged_models: tuple[tuple[int, ...], ...] = ()
    logged_first: tuple[int, ...] = ()
    first_index: int = 0
    dense: bool = True
    leak: str | None = None
    notes: tuple[str, ...] = ()

    def size_of(self, *factors: str) -> int:
        """The features that a column or a product takes; 0 if it goes into the hashed table."""
        sizes = {f"@{part}": size for part, size in CALENDAR_SIZES.items()}
        sizes |= {name: len(known) for name, known in self.categories.items()}
        size = math.prod(sizes.get(name, name not in self.hashed) for name in factors)
        return size if size <= _WIDEST_CROSS or len(factors) == 1 else 0

    @functools.cached_property
    def derived(self) -> dict[str, int]:
        """The number of features that each key asks for, by a name for people."""
        blocks = {f"the time's {part}": CALENDAR_SIZES[part] for part in self.calendar}
        blocks |= {"*".join(factors): self.size_of(*factors) for factors in self.cross}
        has_table = bool(self.hashed or self.text or 0 in blocks.values())
        blocks["the hashed table"] = has_table * 2**self.hash_bits
        return {name: size for name, size in blocks.items() if size}

    @property
    def seasons(self) -> list[str]:
        """The lengths after which a series of this step may repeat, from the shortest."""
        if not (self.step and self.dated):
            return []
        lengths = ["12M"] if self.step > 0.9 * durations.MONTH else ["1d", "7d", "52w"]
        return [x for x in lengths if durations.seconds(x) > 1.5 * self.step]

    def is_own_zone(self, *offsets: float) -> bool:
        """Or the zone does not matter. Data of one season has not yet shown the other's offset."""
        if offsets == self.offsets or not (
            self.offsets and (self.calendar or self.cross or self.automatic)
        ):
            return True
        slack = durations.HOUR * (len(self.offsets) == 1)
        return all(any(abs(x - own) <= slack for own in self.offsets) for x in offsets)

    @property
    def no_dates(self) -> str:
        """Why a duration or a calendar is refused, if the times are not `dated`."""
        return (
            f"data.time: {self.time[0]!r} holds plain numbers, which have no calendar and no "
            "durations. Give lengths in rows, or write the times as dates."
        )

    @property
    def lag_width(self) -> int:
        return len(self.classes or ()) or self.outputs or 1

    @property
    def blocks(self) -> list[tuple[str, int]]:
        """After the numeric columns: what the features come from, and how many."""
        categories = [(repr(name), len(known)) for name, known in self.categories.items()]
        lags = [(f"the label of {lag} before", self.lag_width) for lag in self.lags]
        return [*categories, *self.derived.items(), *lags]

    @functools.cached_property
    def num_features(self) -> int:
        return self.width + sum(size for _, size in self.blocks)


class Vocabulary:
    """Known words, however they are spelt: a data frame makes 1.0 of 1, of 01 and of True."""

    def __init__(self, words: Sequence[str]) -> None:
        self._exact = {word: place for place, word in enumerate(words)}
        self._meant = {meaning(word): place for word, place in self._exact.items()}

    def place(self, word: str) -> int | None:
        place = self._exact.get(word)
        return self._meant.get(meaning(word)) if place is None else place


def meaning(word: str) -> str | decimal.Decimal:
    """Equal for all spellings of a number."""
    try:
        number = decimal.Decimal({"false": "0", "true": "1"}.get(word.lower(), word))
    except decimal.InvalidOperation:
        return word.strip()
    return number if number.is_finite() else word


def sorted_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """In numeric order if they are all numbers, otherwise in alphabetical order."""
    try:
        return tuple(sorted(labels, key=float))
    except ValueError:
        return tuple(sorted(labels))


def number_label(value: float) -> str:
    """The class name of a number, the same for +1, 1 and 1.0."""
    return str(int(value)) if value == int(value) else repr(float(value))


def class_labels(classes: Sequence[str]) -> np.ndarray:
    """As numbers or truth values, if that is what they were."""
    if [name.lower() for name in classes] == ["false", "true"]:
        return np.array([False, True])
    try:
        numbers = np.array(classes, float)
        if [number_label(number) for number in numbers] == list(classes):
            return numbers.astype(np.int64) if (numbers == numbers.round()).all() else numbers
    except (ValueError, OverflowError):
        pass
    return np.array(classes)
