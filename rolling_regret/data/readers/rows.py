"""Rows from Python, in a frame, a dict or an array, as the cells of a stored schema.

A batch becomes Arrow columns, and goes through the parser that files do. That costs more than one
row's whole step, so a row whose cells need no parsing is taken as it is.
"""

import datetime
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import fill_values
from rolling_regret.data.columns import Kind, Role
from rolling_regret.data.encode import Cells
from rolling_regret.data.readers import (
    batching,
    cells,
    frames,
    parsed_rows,
    parser,
    roles,
    time_parser,
)
from rolling_regret.data.schema import Schema
from rolling_regret.data.words import Vocabulary

_UNLABELLED = "The label is missing in row {:,} (from 0). Leave such rows out."
_MAX_LABEL = 1e38  # About the largest float32.
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)


class RowReader:
    """Reads rows and labels from Python for one schema.

    Args:
        schema: The columns to read.
        missing: The config's `data.missing`.
        timed: Whether the times are needed. Otherwise rows may lack them.
    """

    def __init__(self, schema: Schema, missing: Sequence[str], timed: bool) -> None:
        self._schema = schema
        self._options = parsed_rows.ReadOptions(missing=tuple(missing))
        self._placeholders = self._options.placeholders
        self._fill_values = fill_values.list_fill_values(schema)
        self._classes = Vocabulary(schema.classes or ())
        self._names = list(schema.names or ())
        self._words = [*schema.categories, *schema.hashed, *schema.text]
        self._words += [name for name in schema.series if name not in self._words]
        self._time = schema.time if timed else ()
        self._time_forms = schema.clock.forms if schema.clock else ()
        self._takes_unix = time_parser.UNIX in self._time_forms or not schema.keeps_zone
        self._get_numbers = None
        if self._names:  # With the first name again, there is a tuple even for a single name.
            self._get_numbers = operator.itemgetter(*self._names, self._names[0])

    def batch(self, rows: object) -> Cells:
        """Reads a frame or a dict, by name and ignoring other columns; or an array, by position."""
        schema = self._schema
        by_name = frames.find_columns(rows)
        if by_name is None and self._time:
            raise errors.InputError(
                f"The rows need named columns, with the time {self._time[0]!r}."
            )
        if by_name is not None and schema.order is None:
            raise errors.InputError("This model's columns have no names. Pass an array of rows.")
        if by_name is None:
            table = frames.as_table(rows, schema)
            if table.dtype.kind in "biuf" and not self._words:
                return self._to_cells(_make_numeric_block(table))
            order = schema.order or list(map(str, range(schema.width)))
            by_name = dict(zip(order, chunks.dense(table).T, strict=True))

        numeric = self._names
        if schema.order is None:
            numeric = list(by_name)
        names = list(dict.fromkeys([*numeric, *self._words, *self._time]))
        names = names or list(by_name)[:1]  # Any column tells the number of rows.
        columns = frames.select_columns(by_name, names)
        for name, id_type in schema.id_types.items():
            frames.check_ids(name, columns[names.index(name)], id_type)
        layout = roles.Layout(names, schema.missing_words)
        for position in range(len(numeric)):
            layout.add(position, Role.FEATURE, Kind.NUMBER)
        for name in self._words:
            layout.add(names.index(name), Role.FEATURE, Kind.WORD)
        for name in self._time:
            layout.add(names.index(name), Role.TIME, Kind.DATE)
        return self._parse(columns, layout)

    def has_times(self, rows: object) -> bool:
        """Whether the rows have the columns of the time."""
        names = {roles.fold(str(name)) for name in frames.find_columns(rows) or ()}
        return all(roles.fold(name) in names for name in self._time)

    def row(self, row: Any) -> Cells | None:
        """Reads one row quickly. None unless its cells are plain numbers, words, times and gaps."""
        time = None
        offset: float = 0
        try:
            if self._schema.order is None:
                numbers = np.array(row, np.float64)
            else:
                given = self._get_numbers(row) if self._get_numbers else ()
                numbers = np.fromiter(given, np.float64, len(self._names))
            words = {name: self._read_word(name, row[name]) for name in self._words}
            if self._time:
                time, offset = self._read_local_time([row[name] for name in self._time])
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        if numbers.shape != (self._schema.width,):
            return None
        for placeholder in self._placeholders:
            numbers[numbers == placeholder] = np.nan
        if self._fill_values:
            numbers = fill_values.blank(numbers, self._fill_values)
        return Cells(numbers, words, time, offset)

    def as_batch(self, row: Any) -> object:
        """Wraps one row for `batch`. Without names, a dict's keys are the columns' numbers."""
        if sparse.issparse(row):
            return row.reshape(1, -1)
        if not isinstance(row, Mapping) or self._schema.order is not None:
            return [row.to_dict() if hasattr(row, "to_dict") else row]
        width = self._schema.width
        for key in row:
            if not (isinstance(key, int | np.integer) and 0 <= key < width):
                raise errors.InputError(
                    f"The columns have no names, so a key is a number below {width:,}, not {key!r}."
                )
        values = self._parse_quantities(list(row.values()), "values")
        return sparse.csr_array((values, np.array(list(row), int), [0, len(row)]), (1, width))

    def labels(self, labels: object) -> np.ndarray:
        """Reads labels as numbers; or as class indices, where 1, 1.0 and True are one class."""
        if self._schema.classes:
            return self._parse_classes(labels, self._schema.classes)
        if self._schema.outputs:
            table = np.asarray(labels, object)
            numbers = self._parse_quantities(table.ravel().tolist(), "label").reshape(table.shape)
        else:
            numbers = self._parse_quantities(labels, "label")
        missing = np.argwhere(np.isnan(numbers))
        if len(missing):
            raise errors.InputError(_UNLABELLED.format(missing[0, 0]))
        return numbers

    def label(self, label: Any) -> float | None:
        """Reads one label quickly, or returns None if it needs `labels`."""
        if self._schema.classes:
            return self._classes.find(str(label))
        is_plain = isinstance(label, float | int | np.number) and not self._schema.outputs
        if is_plain and abs(label) < _MAX_LABEL and label not in self._placeholders:
            return float(label)
        return None

    def _read_local_time(self, given: list[Any]) -> tuple[float, float]:
        """Returns the time that the calendar follows, and by how much it is ahead of UTC."""
        seconds, offset = _read_time(*given, takes_unix=self._takes_unix)
        if not self._schema.is_own_zone(offset):
            raise ValueError
        if self._schema.keeps_zone:
            return seconds + offset, offset
        return seconds, 0

    def _read_word(self, name: str, cell: Any) -> str | None:
        """Spells a cell as the parser would, or raises a TypeError if that is not plain."""
        if type(cell) is not str:
            if cell is None or cell != cell:
                return None
            is_whole = isinstance(cell, int | np.integer)
            is_whole = is_whole or (cell == int(cell) and abs(cell) < cells.EXACT_FLOATS)
            if not is_whole or self._schema.id_types.get(name) == "text":
                raise TypeError
            if isinstance(cell, bool | np.bool_):
                cell = str(cell).lower()
            else:
                cell = str(int(cell))
        word = cell.strip()
        if word.lower() in self._schema.missing_words:
            return None
        return word

    def _parse_classes(self, labels: object, classes: Sequence[str]) -> np.ndarray:
        words = cells.parse_words(frames.as_arrow(labels, "label"), ())
        matches = [*map(self._classes.find, words.values), None]
        indices = np.array([-1 if x is None else x for x in matches], np.int32)[words.codes]
        if (indices < 0).any():
            row = int(indices.argmin())
            if words.codes[row] < 0:
                raise errors.InputError(_UNLABELLED.format(row))
            word = words.values[words.codes[row]]
            raise errors.InputError(f"The label {word!r} is not among {errors.listing(classes)}.")
        return indices

    def _parse_quantities(self, values: object, name: str) -> np.ndarray:
        layout = roles.Layout([name], ())
        layout.add(0, Role.FEATURE, Kind.NUMBER)
        return self._parse([frames.as_arrow(values, name)], layout).numbers[:, 0].astype(float)

    def _parse(self, columns: list[pa.Array], layout: roles.Layout) -> Cells:
        """Sends the columns through the parser that files go through."""
        times = None
        if layout.find(Role.TIME):
            forms = list(dict.fromkeys([time_parser.FORMS[0], *self._time_forms]))
            times = time_parser.TimeParser(self._time[0], forms)
        raw = parser.RawRows("", len(columns[0]), layout.names, columns, "Row {:,} (from 0)".format)
        try:
            block = parser.parse(raw, layout, parsed_rows.Header(), times, self._options)
        except pa.ArrowException as error:
            raise errors.InputError(
                f"A column is not of the kind that was learnt: {error}."
            ) from error
        return self._to_cells(block)

    def _to_cells(self, block: parsed_rows.ParsedRows) -> Cells:
        block = batching.blank_placeholders(block, self._placeholders)
        return batching.cells_of(self._schema, block)


def _read_time(cell: Any, hours: float = 0, *, takes_unix: bool) -> tuple[float, float]:
    """Returns Unix time and the zone's offset, or raises unless there is only one reading."""
    if isinstance(cell, str) and cell[4] == cell[7] == "-":
        cell = datetime.datetime.fromisoformat(cell)
    elif type(cell) is datetime.date:
        cell = datetime.datetime(cell.year, cell.month, cell.day)
    if not (cell == cell and 0 <= hours <= 24):
        raise ValueError
    if isinstance(cell, datetime.datetime):
        epoch = _EPOCH if cell.tzinfo is None else _UTC_EPOCH
        offset = (cell.utcoffset() or datetime.timedelta()).total_seconds() if cell.tzinfo else 0
        return datetime.datetime.__sub__(cell, epoch).total_seconds() + 3600 * hours, offset
    if not (takes_unix and 1e8 <= cell < 1e11):
        raise ValueError
    return float(cell) + 3600 * hours, 0


def _make_numeric_block(table: chunks.Rows) -> parsed_rows.ParsedRows:
    table = table.astype(float)
    values = table
    if sparse.issparse(table):
        table.sum_duplicates()
        values = table.data
    cells.refuse_infinities(values, lambda index: "A value")
    return parsed_rows.ParsedRows(parsed_rows.Header(), table, np.zeros(table.shape[0]))
