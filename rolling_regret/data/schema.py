"""`Schema`: what the first rows of a stream decide, and all later rows are held to.

A schema is columns, a label, a clock, and the features that are derived from those. It is stored
as JSON without its defaults, so the fields' names and defaults are part of the format.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rolling_regret._core import durations
from rolling_regret.data.columns import Column, IdType, Kind, Role, select_names
from rolling_regret.data.words import name_number

MISSING_WORDS: tuple[str, ...] = ("", "?", "na", "n/a", "#n/a", "nan", "-nan", "null")
TOTAL_WORDS = ("total", "totals", "subtotal", "grand total")
WIDEST_ALWAYS_DENSE = 1024
CALENDAR_SIZES = {"hour": 24, "weekday": 7, "weekend": 2, "day": 31, "month": 12}
_MAX_CROSS_SIZE = 2**12  # A product with more combinations goes into the hashed table.


@dataclasses.dataclass(frozen=True)
class Label:
    """What is to be predicted.

    Attributes:
        name: The name of its column, or those of its columns with commas between.
        classes: The sorted class names. None if the labels are numbers.
        outputs: The number of labels of each row, if it has several.
        weighted: Whether the rows have weights.
        size: What a network multiplies its output by. None if that follows the labels so far.
        note: Why whole numbers were taken as classes, or were not.
    """

    name: str = "label"
    classes: tuple[str, ...] | None = None
    outputs: int | None = None
    weighted: bool = False
    size: float | None = 1.0
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class Clock:
    """How a stream's times are written and spaced.

    Attributes:
        forms: The ways in which the days were written.
        dated: The times are dates, and not plain numbers.
        spacing: The usual seconds from one row to the next, if the times are dates.
        step: The usual seconds between the times of one series, if that is known.
        rows_per_step: About how many rows all series together have in a step, as a power of two.
        regular: Most of a series' times are about `step` apart.
        start: About the first time.
        keeps_zone: The calendar follows the local time, and not UTC.
        offsets: The UTC offsets of the times' zone, if they have one zone.
        together: Rows of one time never teach each other.
    """

    forms: tuple[str, ...] = ()
    dated: bool = True
    spacing: float | None = None
    step: float | None = None
    rows_per_step: int = 1
    regular: bool = False
    start: float | None = None
    keeps_zone: bool = True
    offsets: tuple[float, ...] = ()
    together: bool = False

    @property
    def seasons(self) -> list[str]:
        """The lengths after which a series of this step may repeat, from the shortest."""
        if not (self.step and self.dated):
            return []
        is_monthly = self.step > 0.9 * durations.MONTH
        lengths = ["12M"] if is_monthly else ["1d", "7d"]
        if self.step >= durations.DAY / 2 and not is_monthly:  # A year of finer steps is too long.
            lengths.append("52w")
        return [length for length in lengths if durations.seconds(length) > 1.5 * self.step]


class Tokenizer(enum.StrEnum):
    """How text is cut up: at spaces and signs, and perhaps also within scripts without spaces."""

    WORDS = enum.auto()
    WORDS_AND_BIGRAMS = enum.auto()


@dataclasses.dataclass(frozen=True)
class DerivedFeatures:
    """The features that are computed from the columns, the time and the past labels.

    Attributes:
        calendar: The parts of the time that are categories, from `CALENDAR_SIZES`.
        cross: Each product's factors: columns, or parts of the calendar such as "@hour".
        lags: How long ago each past label is, in rows or as a duration.
        counts_skipped: Rows without a label count towards a lag, by `Batch.skipped`.
        automatic: The lags and the calendar were chosen from the clock's step.
        mixes_forecasts: Numbers are learnt as differences from a mixture of trivial forecasts,
            and not from the last value. It applies only with `automatic`.
        hash_bits: The hashed table has 2 to this power features.
        tokenizer: How a column of text is cut into the tokens that are hashed.
    """

    calendar: tuple[str, ...] = ()
    cross: tuple[tuple[str, ...], ...] = ()
    lags: tuple[int | str, ...] = ()
    counts_skipped: bool = False
    automatic: bool = False
    mixes_forecasts: bool = False
    hash_bits: int = 0
    tokenizer: Tokenizer = Tokenizer.WORDS_AND_BIGRAMS


@dataclasses.dataclass(frozen=True)
class LoggedModel:
    """A deployed model whose predictions were logged.

    Attributes:
        columns: Its columns of `Batch.logged`, in the order of the classes or the outputs.
        of_first_class: Its one column is the probability of the first of two classes.
    """

    columns: tuple[int, ...]
    of_first_class: bool = False


_NO_CLOCK = Clock(keeps_zone=False)


@dataclasses.dataclass(frozen=True)
class Schema:
    """A stream's columns, its label and its clock, and the features that are made of them.

    In order, the features are the numeric columns, an indicator for each category, the calendar's
    parts, the small products, the hashed table and the lags.

    Attributes:
        width: The number of numeric feature columns.
        columns: The named columns, with the features in the file's order. None for an array.
        label: What is to be predicted.
        clock: How the times are written and spaced, if there are any.
        derived: The calendar, the products, the lags and the hashing.
        deployed: The models whose predictions were logged.
        rows: How many labelled rows there were, if that is known.
        ready: How many of those could be learnt, as their labels were neither late nor held back.
        patience: How long a label is waited for, if the labels have times and are in a file.
        missing_words: What stands for no value in a column of words, in lower case.
        first_index: The first column's index in a sparse format.
        dense: Whether the features are narrow or full enough to be kept dense.
        exact_series: Series are different even if their names are equal under Unicode's NFKC.
        leak: A sentence on the columns that give the label away, if any do.
        notes: What was decided or looks wrong, as sentences.
    """

    width: int
    columns: tuple[Column, ...] | None = None
    label: Label = Label()
    clock: Clock | None = None
    derived: DerivedFeatures = DerivedFeatures()
    deployed: tuple[LoggedModel, ...] = ()
    rows: int | None = None
    ready: int | None = None
    patience: float | None = None
    missing_words: tuple[str, ...] = MISSING_WORDS
    first_index: int = 0
    dense: bool = True
    exact_series: bool = False
    leak: str | None = None
    notes: tuple[str, ...] = ()

    @staticmethod
    def of_array(
        width: int,
        classes: tuple[str, ...] | None = None,
        outputs: int | None = None,
        weighted: bool = False,
        lags: Sequence[int | str] = (),
        target: str = "label",
        names: Sequence[str] | None = None,
    ) -> "Schema":
        """Describes rows of `width` numbers, with no words and no times. A lag of 0 is dropped."""
        return Schema(
            width,
            columns=None if names is None else tuple(map(Column, names)),
            label=Label(target, classes, outputs, weighted),
            derived=DerivedFeatures(lags=tuple(filter(None, lags))),
            dense=width <= WIDEST_ALWAYS_DENSE,
        )

    # The columns. These are cached, since a single event reads them.

    def names_of(self, role: Role) -> tuple[str, ...]:
        """Returns the names of the columns that have this role."""
        return select_names(self.columns or (), role)

    @cached_property
    def names(self) -> list[str] | None:
        """The names of the numeric feature columns. None for an array."""
        if self.columns is None:
            return None
        return list(select_names(self.columns, Role.FEATURE, Kind.NUMBER))

    @cached_property
    def order(self) -> list[str] | None:
        """The names of all the feature columns, in the file's order. None for an array."""
        if self.columns is None:
            return None
        return list(self.names_of(Role.FEATURE))

    @cached_property
    def categories(self) -> dict[str, list[str]]:
        """The categories of each one-hot column."""
        columns = self.columns or ()
        return {x.name: list(x.categories) for x in columns if x.categories is not None}

    @cached_property
    def id_types(self) -> dict[str, IdType]:
        """What each hashed column must come as, where that matters."""
        return {x.name: x.id_type for x in self.columns or () if x.id_type}

    @cached_property
    def hashed(self) -> tuple[str, ...]:
        """The columns of identifiers, each hashed whole."""
        return self.names_of(Role.HASHED)

    @cached_property
    def text(self) -> tuple[str, ...]:
        """The columns that are hashed word by word."""
        return self.names_of(Role.TEXT)

    @cached_property
    def time(self) -> tuple[str, ...]:
        """The column of the time, or those of the day and the hour."""
        return self.names_of(Role.TIME)

    @cached_property
    def series(self) -> tuple[str, ...]:
        """The columns that say which series a row belongs to."""
        return self.names_of(Role.SERIES)

    @cached_property
    def logged(self) -> tuple[str, ...]:
        """The columns of logged predictions."""
        return self.names_of(Role.LOGGED)

    @property
    def logged_models(self) -> tuple[tuple[int, ...], ...]:
        """Each deployed model's columns among `logged`."""
        return tuple(model.columns for model in self.deployed)

    @property
    def logged_first(self) -> tuple[int, ...]:
        """The deployed models that logged the probability of the first of two classes."""
        return tuple(index for index, model in enumerate(self.deployed) if model.of_first_class)

    # The label.

    @cached_property
    def target(self) -> str:
        """The label's name."""
        return self.label.name

    @cached_property
    def classes(self) -> tuple[str, ...] | None:
        """The sorted class names. None if the labels are numbers."""
        return self.label.classes

    @cached_property
    def outputs(self) -> int | None:
        """The number of labels of each row, if it has several."""
        return self.label.outputs

    @cached_property
    def weighted(self) -> bool:
        """Whether the rows have weights."""
        return self.label.weighted

    @property
    def label_note(self) -> str | None:
        """Why whole numbers were taken as classes, or were not."""
        return self.label.note

    # The clock, or what holds without one.

    @cached_property
    def _clock(self) -> Clock:
        return self.clock or _NO_CLOCK

    @cached_property
    def spacing(self) -> float | None:
        """The usual seconds from one row to the next, if there are dates."""
        return self._clock.spacing

    @cached_property
    def step(self) -> float | None:
        """The usual seconds between the times of one series, if that is known."""
        return self._clock.step

    @property
    def rows_per_step(self) -> int:
        """About how many rows all series together have in a step."""
        return self._clock.rows_per_step

    @cached_property
    def regular(self) -> bool:
        """Whether most of a series' times are about `step` apart."""
        return self._clock.regular

    @cached_property
    def dated(self) -> bool:
        """False if the times are plain numbers."""
        return self._clock.dated

    @cached_property
    def start(self) -> float | None:
        """About the first time."""
        return self._clock.start

    @cached_property
    def keeps_zone(self) -> bool:
        """Whether the calendar follows the local time, and batches have a `utc_offset`."""
        return self._clock.keeps_zone

    @cached_property
    def offsets(self) -> tuple[float, ...]:
        """The UTC offsets of the times' zone, if they have one zone."""
        return self._clock.offsets

    @cached_property
    def together(self) -> bool:
        """Whether rows of one time never teach each other."""
        return self._clock.together

    @property
    def seasons(self) -> list[str]:
        """The lengths after which the series may repeat, from the shortest."""
        return self._clock.seasons

    @property
    def no_dates(self) -> str:
        """Why a duration or a calendar is refused, if the times are not `dated`."""
        return (
            f"data.time: {self.time[0]!r} holds plain numbers, which have no calendar and no "
            "durations. Give lengths in rows, or write the times as dates."
        )

    def is_own_zone(self, *offsets: float) -> bool:
        """Tells whether these UTC offsets are of the data's zone, or the zone does not matter."""
        if offsets == self.offsets or not self.offsets:
            return True
        if not (self.calendar or self.cross or self.automatic):
            return True
        # Data of one season has not yet shown the other season's offset.
        slack = durations.HOUR if len(self.offsets) == 1 else 0
        return all(any(abs(offset - own) <= slack for own in self.offsets) for offset in offsets)

    # The features.

    @cached_property
    def calendar(self) -> tuple[str, ...]:
        """The parts of the time that are categories."""
        return self.derived.calendar

    @cached_property
    def cross(self) -> tuple[tuple[str, ...], ...]:
        """Each product's factors."""
        return self.derived.cross

    @cached_property
    def lags(self) -> tuple[int | str, ...]:
        """How long ago each past label is."""
        return self.derived.lags

    @cached_property
    def automatic(self) -> bool:
        """Whether the lags and the calendar were chosen from the clock's step."""
        return self.derived.automatic

    @cached_property
    def is_series(self) -> bool:
        """Whether the rows are one regular series with default lags, or several named ones."""
        return bool(self.series) or (self.automatic and self.regular)

    @cached_property
    def lag_width(self) -> int:
        """The number of features that each lag takes."""
        return len(self.classes or ()) or self.outputs or 1

    def size_of(self, *factors: str) -> int:
        """Counts the features that a column or a product takes: 0 if it is hashed instead."""
        size = math.prod(map(self._factor_size, factors))
        if len(factors) > 1 and size > _MAX_CROSS_SIZE:
            return 0
        return size

    def _factor_size(self, name: str) -> int:
        if name in self.categories:
            return len(self.categories[name])
        if name.startswith("@") and name[1:] in CALENDAR_SIZES:
            return CALENDAR_SIZES[name[1:]]
        return 0 if name in self.hashed else 1

    @cached_property
    def derived_sizes(self) -> dict[str, int]:
        """The widths of the calendar's parts, the products and the hashed table, by a title."""
        sizes = {f"the time's {part}": CALENDAR_SIZES[part] for part in self.calendar}
        sizes |= {"*".join(factors): self.size_of(*factors) for factors in self.cross}
        if self.hashed or self.text or 0 in sizes.values():
            sizes["the hashed table"] = 2**self.derived.hash_bits
        return {title: size for title, size in sizes.items() if size}

    @property
    def blocks(self) -> list[tuple[str, int]]:
        """The title and the width of each block of features after the numeric columns."""
        categories = [(repr(name), len(known)) for name, known in self.categories.items()]
        lags = [(f"the label of {lag} before", self.lag_width) for lag in self.lags]
        return [*categories, *self.derived_sizes.items(), *lags]

    def name_feature(self, index: int) -> str:
        """Names a feature: by its column, its category, or its place in a block such as a lag's."""
        if index < self.width:
            if self.names:
                return self.names[index]
            return f"feature {index}"
        names = [*self.categories, *(title for title, _ in self.blocks[len(self.categories) :])]
        place = index - self.width
        for name, (_, size) in zip(names, self.blocks, strict=True):
            if place < size and name in self.categories:
                return f"{name} = {self.categories[name][place]}"
            if place < size:
                return name if size == 1 else f"{name} [{place}]"
            place -= size
        raise IndexError(index)

    @cached_property
    def num_features(self) -> int:
        """The number of features, the lags included."""
        return self.width + sum(size for _, size in self.blocks)


def class_labels(classes: Sequence[str]) -> np.ndarray:
    """Returns the classes as an array: of numbers or truth values, if that is what they were."""
    if [name.lower() for name in classes] == ["false", "true"]:
        return np.array([False, True])
    try:
        numbers = np.array(classes, float)
        are_numbers = [name_number(number) for number in numbers] == list(classes)
    except (ValueError, OverflowError):
        are_numbers = False
    if not are_numbers:
        return np.array(classes)
    if (numbers == numbers.round()).all():
        return numbers.astype(np.int64)
    return numbers
