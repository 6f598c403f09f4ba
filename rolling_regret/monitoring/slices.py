"""The slices of the data in which a model is watched: bands, categories, and pairs of halves.

They are cut from a table that has the watched columns and, last, the model's prediction.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolling_regret._core import chunks, serialise
from rolling_regret.data import encode
from rolling_regret.data.schema import CALENDAR_SIZES, Schema
from rolling_regret.metrics.monitor_records import MISSING, PART_OF_TIME, PREDICTION, RowCondition

ALL_ROWS = 0  # The index of the condition, and of the slice, that every row is in.

_MAX_NUMERIC_COLUMNS = 100
_MAX_COLUMNS = 600  # With the categories.
_MAX_PAIRED_COLUMNS = 24  # The number of pairs grows as its square.
_ALWAYS_WATCHED = ("hour", "weekday")  # Of rows that have dates.
_NUM_BINS = 16
_BINS_PER_BAND = (1, 2, 4)
_LARGEST = float(np.finfo(np.float64).max)  # A missing value is taken as infinite, so above this.


class WatchedColumn(NamedTuple):
    """A column of the table: a number, or 1 in the rows of a category.

    Attributes:
        features: The raw features that it is read from. That is one, except that the category
            `MISSING` is read from all those of its column, and a part of the time from none.
        part: Which part of the time it is a category of, if any.
    """

    features: range
    name: str
    category: str | None = None
    part: str | None = None


class _Band(NamedTuple):
    """The rows in which a column of the table has `low < value <= high`."""

    column: int
    low: float
    high: float


@serialise.stored("column", "low", "high")
class Bands(NamedTuple):
    """Many conditions `low < table[:, column] <= high`, with an entry for each."""

    column: np.ndarray = np.zeros(0, int)
    low: np.ndarray = np.zeros(0)
    high: np.ndarray = np.zeros(0)

    def flag(self, table: np.ndarray) -> np.ndarray:
        """Returns `(bands, rows)` flags that say which rows are in each band."""
        by_column = np.where(np.isnan(table), np.inf, table).T.copy()
        values = by_column[self.column]
        return (values > self.low[:, None]) & (values <= self.high[:, None])


@serialise.stored("bands", "main", "within")
class Slices(NamedTuple):
    """Each slice is the rows that are in two bands. By default there are none.

    Attributes:
        main: The index of each slice's first band.
        within: That of its second, which is `ALL_ROWS` unless it is a pair of halves.
    """

    bands: Bands = Bands()
    main: np.ndarray = np.zeros(0, int)
    within: np.ndarray = np.zeros(0, int)

    @property
    def size(self) -> int:
        """The number of slices."""
        return len(self.main)

    def members(self, in_band: np.ndarray) -> np.ndarray:
        """Returns `(slices, rows)` flags of the rows in each slice, from those of `Bands.flag`."""
        return in_band[self.main] & in_band[self.within]

    def select(self, flags: np.ndarray) -> "Slices":
        """Returns the flagged slices."""
        return self._replace(main=self.main[flags], within=self.within[flags])

    def flag_blanks(self, columns: Sequence[WatchedColumn]) -> np.ndarray:
        """Flags the slices of the rows in which a column is missing."""
        of_category = self._flag_columns([column.category == MISSING for column in columns])
        return of_category | (self.bands.low[self.main] == _LARGEST)

    def flag_times(self, columns: Sequence[WatchedColumn]) -> np.ndarray:
        """Flags the slices of a part of the time, such as an hour."""
        return self._flag_columns([column.part is not None for column in columns])

    def _flag_columns(self, flags: Sequence[bool]) -> np.ndarray:
        with_prediction = np.array([*flags, False])
        return with_prediction[self.bands.column[self.main]] & (self.main != ALL_ROWS)


def choose_columns(schema: Schema) -> list[WatchedColumn]:
    """Lists the numeric columns, the categories and the calendar's parts, while there is room."""
    names = schema.names
    if not names:
        names = [f"feature {index}" for index in range(min(schema.width, _MAX_NUMERIC_COLUMNS))]
    columns = [
        WatchedColumn(range(feature, feature + 1), name)
        for feature, name in enumerate(names[:_MAX_NUMERIC_COLUMNS])
    ]
    blanks = []
    start = schema.width
    for name, values in schema.categories.items():
        for feature, value in enumerate(values, start):
            columns.append(WatchedColumn(range(feature, feature + 1), name, value))
        blanks.append(WatchedColumn(range(start, start + len(values)), name, MISSING))
        start += len(values)
    columns = (columns + _list_times(schema.calendar))[:_MAX_COLUMNS]
    columns += blanks[:_MAX_NUMERIC_COLUMNS]
    if schema.spacing:
        columns += [column for column in _list_times(_ALWAYS_WATCHED) if column not in columns]
    return columns


def tabulate(columns: Sequence[WatchedColumn], raw: chunks.Rows, clock: np.ndarray) -> np.ndarray:
    """Returns the watched columns of some rows, from their raw features and their local times."""
    table = np.zeros((len(clock), len(columns)))
    parts = {column.part for column in columns}
    times = {part: encode.CALENDAR[part](clock) for part in parts if part}
    plain = {}
    for index, column in enumerate(columns):
        if column.part:
            table[:, index] = times[column.part] == int(str(column.category))
        elif column.category == MISSING:
            table[:, index] = raw[:, column.features.start : column.features.stop].sum(axis=1) == 0
        else:
            plain[index] = column.features.start
    table[:, list(plain)] = chunks.dense(raw[:, list(plain.values())])
    return table


def cut(table: np.ndarray, columns: Sequence[WatchedColumn], *, with_pairs: bool) -> Slices:
    """Chooses the slices from some first rows, whose quantiles are the bands' edges."""
    bands = [_Band(0, -np.inf, np.inf)]
    halves = []
    for column, values in enumerate(table.T):
        is_prediction = column == len(columns)
        if not is_prediction and columns[column].category is not None:
            bands.append(_Band(column, 0.5, 1.5))
            continue
        present = values[~np.isnan(values)]
        if len(present) == 0:
            continue
        quantiles = np.quantile(present, np.arange(1, _NUM_BINS) / _NUM_BINS, method="lower")
        bands += _quantile_bands(column, quantiles)
        bands.append(_Band(column, _LARGEST, np.inf))  # The missing values.
        median = quantiles[_NUM_BINS // 2 - 1]
        if with_pairs and not is_prediction and median < present.max():
            halves.append([_Band(column, -np.inf, median), _Band(column, median, _LARGEST)])

    pairs = [(index, ALL_ROWS) for index in range(len(bands))]
    half_indices = []
    for both_halves in halves[:_MAX_PAIRED_COLUMNS]:
        half_indices.append(range(len(bands), len(bands) + 2))
        bands += both_halves
    for one_column, other_column in itertools.combinations(half_indices, 2):
        pairs += itertools.product(one_column, other_column)

    stacked = Bands(
        column=np.array([band.column for band in bands]),
        low=np.array([band.low for band in bands]),
        high=np.array([band.high for band in bands]),
    )
    main, within = np.array(pairs).T
    return Slices(stacked, main, within)


def describe_band(
    bands: Bands, index: int, columns: Sequence[WatchedColumn]
) -> RowCondition | None:
    """Returns a band in the user's terms, or None for the band of all rows."""
    if index == ALL_ROWS:
        return None
    name = PREDICTION
    category = None
    if bands.column[index] < len(columns):
        column = columns[bands.column[index]]
        name = column.name
        category = column.category
    if category is not None or bands.low[index] == _LARGEST:
        return RowCondition(name, value=category or MISSING)
    low = _describe_end(bands.low[index])
    high = _describe_end(bands.high[index])
    return RowCondition(name, range=(low, high))


def _list_times(parts: Sequence[str]) -> list[WatchedColumn]:
    return [
        WatchedColumn(range(0), PART_OF_TIME.format(part), str(value), part)
        for part in parts
        for value in range(CALENDAR_SIZES[part])
    ]


def _quantile_bands(column: int, quantiles: np.ndarray) -> list[_Band]:
    """Returns the bands of one, two and four bins. The wider ones overlap by half."""
    edges = [-np.inf, *np.unique(quantiles).tolist(), _LARGEST]
    num_bins = len(edges) - 1
    bands = set()
    for width in _BINS_PER_BAND:
        for first in range(0, num_bins, max(width // 2, 1)):
            bands.add(_Band(column, edges[first], edges[min(first + width, num_bins)]))
    bands.discard(_Band(column, -np.inf, _LARGEST))
    return sorted(bands)


def _describe_end(edge: float) -> float | None:
    if abs(edge) < _LARGEST:
        return float(edge)
    return None
