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
import pyarrow.compute as pc
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import schema as schema_lib
from rolling_regret.data import words as words_lib
from rolling_regret.data.encode import Cells
from rolling_regret.data.readers import blocks, cells, parser, roles, times, transforms

_UNLABELLED = "The label is missing in row {:,} (from 0). Leave such rows out."
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)


class RowReader:
    """`missing` is the config's `data.missing`. Times are read only if it is `timed`."""

    def __init__(self, schema: schema_lib.Schema, missing: Sequence[str], timed: bool) -> None:
        self._schema, self._options = schema, blocks.ReadOptions(missing=tuple(missing))
        self._names, self._time = list(schema.names or ()), schema.time if timed else ()
        self._words = [*schema.categories, *schema.hashed, *schema.text]
        self._words += [name for name in schema.series if name not in self._words]
        self._is_zoned = schema.keeps_zone
        self._is_unix = (
            times.UNIX in (schema.clock.forms if schema.clock else ()) or not self._is_zoned
        )
        self._placeholders = self._options.placeholders
        # With the first name again, there is a tuple even for a single name.
        self._numbers = operator.itemgetter(*self._names, *self._names[:1]) if self._names else None
        self._classes = words_lib.Vocabulary(schema.classes or ())

    def batch(self, rows: Any) -> Cells:
        """Columns are matched by name, and others are ignored. An array has just the schema's."""
        schema, named = self._schema, _by_name(rows)
        if named is None and self._time:
            raise errors.InputError(
                f"The rows need named columns, with the time {self._time[0]!r}."
            )
        if named is not None and schema.order is None:
            raise errors.InputError("This model's columns have no names. Pass an array of rows.")
        if named is None:
            table = _table(rows, schema)
            if table.dtype.kind in "biuf" and not self._words:
                return self._cells(_numeric_block(table))
            order = schema.order or list(map(str, range(schema.width)))
            named = dict(zip(order, chunks.dense(table).T, strict=True))
        numbers = self._names if schema.order is not None else list(named)
        names = list(dict.fromkeys([*numbers, *self._words, *self._time])) or list(named)[:1]
        columns = _columns(named, names)
        for name in schema.id_types:
            _check_ids(name, columns[names.index(name)], schema.id_types[name])
        places = ([names.index(x) for x in part] for part in (self._words, self._time))
        layout = roles.Layout(
            names, range(len(numbers)), next(places), next(places), schema.missing_words
        )
        forms = list(dict.fromkeys([times.FORMS[0], *(schema.clock.forms if schema.clock else ())]))
        clock = times.Clock(self._time[0], forms) if self._time else None
        return self._cells(self._parsed(columns, layout, clock))

    def row(self, row: Any) -> Cells | None:
        """None unless its cells are plain numbers, words, times and gaps."""
        try:
            if self._schema.order is None:
                numbers = np.array(row, np.float64)
            else:
                given = self._numbers(row) if self._numbers else ()
                numbers = np.fromiter(given, np.float64, len(self._names))
            words = {name: self._word(name, row[name]) for name in self._words}
            time, offset = (
                self._local([row[name] for name in self._time]) if self._time else (None, 0)
            )
        except (LookupError, TypeError, ValueError, OverflowError):
            return None
        if numbers.shape != (self._schema.width,):
            return None
        for placeholder in self._placeholders:
            numbers[numbers == placeholder] = np.nan
        return Cells(numbers, words, time, offset)

    def as_batch(self, row: Any) -> Any:
        """One row, as `batch` takes it. Without names, a dict's keys are columns' numbers."""
        if sparse.issparse(row):
            return row.reshape(1, -1)
        if not isinstance(row, Mapping) or self._schema.order is not None:
            return [row.to_dict() if hasattr(row, "to_dict") else row]
        width = self._schema.width
        for key in (x for x in row if not (isinstance(x, int | np.integer) and 0 <= x < width)):
            raise errors.InputError(
                f"The columns have no names, so a key is a number below {width:,}, not {key!r}."
            )
        entries = (
            self._quantities(list(row.values()), "values"),
            np.array(list(row), int),
            [0, len(row)],
        )
        return sparse.csr_array(entries, (1, width))

    def labels(self, labels: Any) -> np.ndarray:
        """Numbers; or class numbers, where 1, 1.0 and True are one class."""
        if not (classes := self._schema.classes):
            if self._schema.outputs:
                table = np.asarray(labels, object)
                found = self._quantities(table.ravel().tolist(), "label").reshape(table.shape)
            else:
                found = self._quantities(labels, "label")
            for row, *_ in np.argwhere(np.isnan(found)):
                raise errors.InputError(_UNLABELLED.format(row))
            return found
        codes, words = cells.words(_as_arrow(labels, "label"), ())
        places = np.array([*map(self._classes.find, words), None])[codes]
        for code in codes[np.equal(places, None)]:  # type: ignore[call-overload]
            if code < 0:
                raise errors.InputError(_UNLABELLED.format(codes.argmin()))
            raise errors.InputError(
                f"The label {words[code]!r} is not among {errors.listing(classes)}."
            )
        return places.astype(np.int32)

    def label(self, label: Any) -> float | None:
        """One label's number, or None if it needs `labels`."""
        if self._schema.classes:
            return self._classes.find(str(label))
        is_plain = isinstance(label, float | int | np.number) and not self._schema.outputs
        return (
            float(label)
            if is_plain and abs(label) < 1e38 and label not in self._placeholders
            else None
        )

    def _local(self, given: list[Any]) -> tuple[float, float]:
        seconds, offset = _seconds(*given, is_unix=self._is_unix)
        if not self._schema.is_own_zone(offset):
            raise ValueError
        return (seconds + offset, offset) if self._is_zoned else (seconds, 0)

    def _word(self, name: str, cell: Any) -> str | None:
        if type(cell) is not str:
            if cell is None or cell != cell:
                return None
            is_whole = isinstance(cell, int | np.integer)
            is_whole = is_whole or (cell == int(cell) and abs(cell) < cells.EXACT_FLOATS)
            if not is_whole or self._schema.id_types.get(name) == "text":
                raise TypeError
            cell = str(cell).lower() if isinstance(cell, bool | np.bool_) else str(int(cell))
        return None if (word := cell.strip()).lower() in self._schema.missing_words else word

    def _quantities(self, values: Any, name: str) -> np.ndarray:
        layout = roles.Layout([name], [0], (), (), ())
        return (
            self._cells(self._parsed([_as_arrow(values, name)], layout, None))
            .numbers[:, 0]
            .astype(float)
        )

    def _parsed(
        self, columns: list[Any], layout: roles.Layout, clock: times.Clock | None
    ) -> blocks.ParsedRows:
        batch = parser.Batch("", len(columns[0]), layout.names, columns, "Row {:,} (from 0)".format)
        try:
            header = blocks.Header(time=list(self._time) if clock else [])
            return parser.parse(batch, layout, header, clock, self._options)
        except pa.ArrowException as error:
            raise errors.InputError(
                f"A column is not of the kind that was learnt: {error}."
            ) from error

    def _cells(self, block: blocks.ParsedRows) -> Cells:
        block = transforms.without_placeholders(block, self._placeholders)
        return transforms.cells_of(self._schema, block)


def _seconds(cell: Any, hours: float = 0, *, is_unix: bool) -> tuple[float, float]:
    """Unix time and the zone's offset, of a time that can be read in only one way."""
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
    if not (is_unix and 1e8 <= cell < 1e11):
        raise ValueError
    return float(cell) + 3600 * hours, 0


def _by_name(rows: Any) -> Mapping[str, Any] | None:
    if isinstance(rows, Mapping):
        return None if sparse.issparse(rows) else rows
    if names := list(getattr(rows, "column_names", getattr(rows, "columns", ()))):
        levels = filter(None, getattr(getattr(rows, "index", None), "names", ()))
        index = {str(name): rows.index.get_level_values(name) for name in levels}
        return index | {str(name): rows[name] for name in names}
    if hasattr(rows, "to_dict") and all(isinstance(name, str) for name in rows.to_dict()):
        return rows.to_dict()  # One row of a data frame.
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        return {name: [row.get(name) for row in rows] for name in {x for row in rows for x in row}}
    return None


def _columns(named: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
    folded = {roles.folded(str(name)): values for name, values in named.items()}
    found = {name: named.get(name, folded.get(roles.folded(name), ...)) for name in wanted}
    if absent := [repr(name) for name, values in found.items() if values is ...]:
        raise errors.InputError(f"The rows lack the columns {errors.listing(absent)}.")
    columns = [_as_arrow(values, name) for name, values in found.items()]
    if len(set(map(len, columns))) != 1:
        raise errors.InputError("The columns must all have the same length.")
    return columns


def _as_arrow(values: Any, name: str) -> Any:
    if isinstance(values, str) or not hasattr(values, "__len__"):
        values = [values]
    try:
        is_arrow = hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc")
        array = pa.chunked_array(values) if is_arrow else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # Its values' types differ.
        is_flat = getattr(values, "ndim", 1) == 1 and not any(map(np.ndim, values))
        array = pa.array(list(map(_as_word, values))) if is_flat else pa.array([[]])
    if pa.types.is_nested(array.type):
        raise errors.InputError(f"{name!r} must have one value per row.")
    return array


def _as_word(cell: Any) -> str | None:
    try:
        return cells.as_text(pa.array([cell], from_pandas=True))[0].as_py()
    except (pa.ArrowException, OverflowError):
        return str(cell)


def _check_ids(name: str, column: Any, needed: str) -> None:
    """Refuses identifiers that a data frame has turned into other ones."""
    held = cells.held_type(column)
    if needed == "text" and not cells.is_text(column) and column.null_count < len(column):
        lost = "were learnt with spellings that a number loses, such as a leading zero"
    elif (
        pa.types.is_floating(held)
        and pc.any(pc.greater_equal(pc.abs(column.cast(pa.float64())), cells.EXACT_FLOATS)).as_py()
    ):
        lost = "have more digits than a float holds"
    else:
        return
    raise errors.InputError(
        f"The identifiers in {name!r} {lost}. Pass them as text, as with pandas.read_csv(path, "
        f"dtype={{{name!r}: str}})."
    )


def _table(rows: Any, schema: schema_lib.Schema) -> Any:
    if not (sparse.issparse(rows) or isinstance(rows, np.ndarray)):
        rows = np.array(rows, object if schema.order else None)
    table: Any = sparse.csr_array(rows) if sparse.issparse(rows) else np.atleast_2d(rows)
    width = len(schema.order) if schema.order else schema.width
    if sparse.issparse(table) and table.shape[1] < width and not schema.order:
        table = sparse.csr_array((table.data, table.indices, table.indptr), (table.shape[0], width))
    if table.shape[1:] != (width,):
        expected = f" ({errors.listing(schema.order)})" if schema.order else ""
        raise errors.InputError(
            f"Each row needs {width:,} values{expected}, but the rows have shape {table.shape}."
        )
    return table


def _numeric_block(table: chunks.Rows) -> blocks.ParsedRows:
    table = table.astype(float)
    if sparse.issparse(table):
        table.sum_duplicates()
    cells.finite(table.data if sparse.issparse(table) else table, lambda at: "A value")
    return blocks.ParsedRows(blocks.Header(), table, np.zeros(table.shape[0]))
