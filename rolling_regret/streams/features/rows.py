"""Raw rows from Python, in a frame, a dict or an array, as the features of a stored layout."""

import decimal
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.streams.features import columns


def encoded(
    rows: Any, layout: columns.Columns, *, timed: bool
) -> tuple[chunks.Rows, np.ndarray | None]:
    """The features without lags; and the times, if the features need them or it is `timed`."""
    timed |= bool(layout.derived and layout.derived.needs_time)
    timed |= any(isinstance(lag, str) for lag in layout.lags)
    named = _by_name(rows)
    if named is None and timed:
        raise errors.InputError(f"The rows need named columns, with the time {layout.time[0]!r}.")
    if named is None:
        table = _table(rows, layout)
        if not (layout.categories or layout.derived):
            if not sparse.issparse(table):
                return _numbers(table), None
            table = table.astype(float)
            table.sum_duplicates()
            table.data = _numbers(table.data)
            return table, None
        named = dict(zip(layout.order or (), chunks.dense(table).T, strict=True))
    if layout.order is None:
        raise errors.InputError("This model's columns have no names. Pass an array of rows.")
    wanted = [*layout.order, *(layout.time if timed else ())]
    found = _columns(named, wanted or list(named)[:1])
    cells = {name: _cells(values) for name, values in found.items()}
    if len(shapes := {values.shape for values in cells.values()}) > 1 or len(min(shapes)) > 1:
        raise errors.InputError("The columns must all have the same length, and one value per row.")
    empty = np.zeros((*min(shapes), 0))
    numbers = np.column_stack([empty, *(_numbers(cells[x], x) for x in layout.names or ())])
    words = {x: _words(x, cells[x], known) for x, known in layout.categories.items()}
    words |= {name: _words(name, cells[name], None) for name in layout.hashed}
    times = _times(layout, [cells[name] for name in layout.time]) if timed else None
    return layout.encode(numbers, words, times), times


def by_position(row: Mapping[Any, Any], width: int) -> chunks.Rows:
    """One sparse row, from its values by their columns' numbers."""
    for key in row:
        if not (isinstance(key, int | np.integer) and 0 <= key < width):
            raise errors.InputError(
                f"The columns have no names, so a key is a number below {width:,}, not {key!r}."
            )
    values = _numbers(_cells(list(row.values())))
    return sparse.csr_array(
        (values, (np.zeros(len(row), int), np.array(list(row), int))), (1, width)
    )


def quantities(labels: Any) -> np.ndarray:
    """Numeric labels as floats, NaN where one is missing."""
    return _numbers(_cells(labels), "label")


def class_numbers(labels: Any, classes: Sequence[str]) -> np.ndarray:
    """Labels as the data had them, numbered. 1, 1.0, "1" and True are one class."""
    spelling = _spelling(classes)
    values, codes = np.unique(np.strings.strip(_cells(labels).astype(str)), return_inverse=True)
    names = [spelling.get(x, spelling.get(_meaning(x), x)) for x in values.tolist()]
    if unknown := [name for name in names if name not in classes]:
        raise errors.InputError(f"The label {unknown[0]!r} is not among {errors.listing(classes)}.")
    return np.array(list(map(classes.index, names)), np.int32)[codes]


def class_labels(classes: Sequence[str]) -> np.ndarray:
    """As numbers or truth values, if that is what they were."""
    if [name.lower() for name in classes] == ["false", "true"]:
        return np.array([False, True])
    try:
        numbers = np.array(classes, float)
        if [columns.number_label(number) for number in numbers] == list(classes):
            return numbers.astype(np.int64) if (numbers == numbers.round()).all() else numbers
    except (ValueError, OverflowError):
        pass
    return np.array(classes)


def _table(rows: Any, layout: columns.Columns) -> Any:
    if not (sparse.issparse(rows) or isinstance(rows, np.ndarray)):
        rows = np.array(rows, object if layout.categories or layout.derived else None)
    table: Any = sparse.csr_array(rows) if sparse.issparse(rows) else np.atleast_2d(rows)
    width = len(layout.order) if layout.order else layout.width
    if sparse.issparse(table) and table.shape[1] < width and not layout.order:
        table = sparse.csr_array((table.data, table.indices, table.indptr), (table.shape[0], width))
    if table.shape[1:] != (width,):
        expected = f" ({errors.listing(layout.order)})" if layout.order else ""
        raise errors.InputError(
            f"Each row needs {width:,} values{expected}, but the rows have shape {table.shape}."
        )
    return table


def _columns(named: Mapping[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    folded = {str(name).strip().casefold(): values for name, values in named.items()}
    found = {name: named.get(name, folded.get(str(name).casefold(), ...)) for name in wanted}
    if absent := [repr(name) for name, values in found.items() if values is ...]:
        raise errors.InputError(f"The rows lack the columns {errors.listing(absent)}.")
    return found


def _cells(values: Any) -> np.ndarray:
    """NumPy would turn a list's NaN or long integers into text or floats, to match the rest."""
    if isinstance(values, list | tuple):
        return np.array(values, object)
    return np.atleast_1d(np.asarray(values))


def _times(layout: columns.Columns, cells: list[np.ndarray]) -> np.ndarray:
    import pyarrow as pa

    from rolling_regret.streams.formats import times

    texts = [
        pa.array(np.where(_is_missing(x), "", x.astype(str)).tolist(), pa.string()) for x in cells
    ]
    own = [form for form in layout.time_forms if form != times.FORMS[0]]
    clock = times.Clock(layout.time[0], [times.FORMS[0], *own])
    return clock.seconds(texts, lambda row: f"Row {row}")


def _by_name(rows: Any) -> Mapping[str, Any] | None:
    if isinstance(rows, Mapping):
        return None if sparse.issparse(rows) else rows
    if names := list(getattr(rows, "column_names", getattr(rows, "columns", ()))):
        return {str(name): rows[name] for name in names}
    if hasattr(rows, "to_dict") and all(isinstance(name, str) for name in rows.to_dict()):
        return rows.to_dict()  # One row of a data frame.
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        return {name: [row.get(name) for row in rows] for name in {x for row in rows for x in row}}
    return None


def _is_missing(cells: np.ndarray) -> np.ndarray:
    text = np.strings.lower(np.strings.strip(cells.astype(str)))
    nothing = np.array([cell is None for cell in cells.flat], bool).reshape(cells.shape)
    return np.isin(text, columns.MISSING_IN_PYTHON) | nothing


def _numbers(cells: np.ndarray, name: str | None = None) -> np.ndarray:
    column = "A numeric column" if name is None else f"The numeric column {name!r}"
    try:
        if cells.dtype.kind in "OUS":
            cells = np.where(_is_missing(cells), np.nan, cells.astype(object))
        values = cells.astype(float)
    except (ValueError, TypeError, OverflowError) as error:
        raise errors.InputError(f"{column} has a word: {error}.") from error
    if np.isinf(values).any():
        raise errors.InputError(f"{column} is infinite (inf).")
    return values


def _words(column: str, cells: np.ndarray, known: list[str] | None) -> columns.Words:
    """The cells, spelt as the known categories are: a data frame makes 1.0 of 1, 01 or True."""
    values, codes = np.unique(np.strings.strip(cells.astype(str)), return_inverse=True)
    codes = np.where(_is_missing(cells) & ~np.isin(values, known or [])[codes], -1, codes)
    if known is None:
        return columns.Words(codes, values.tolist())
    spelling = _spelling(known)
    names = [spelling.get(x, spelling.get(_meaning(x), x)) for x in values.tolist()]
    if new := sorted({names[code] for code in np.unique(codes[codes >= 0])} - set(known)):
        message = f"{column!r} has new categories, taken as none: {errors.listing(map(repr, new))}."
        warnings.warn(message, stacklevel=2)
    return columns.Words(codes, names)


def _spelling(known: Sequence[str]) -> dict[str | decimal.Decimal, str]:
    return {_meaning(name): name for name in known} | {name: name for name in known}


def _meaning(word: str) -> str | decimal.Decimal:
    try:
        number = decimal.Decimal({"false": "0", "true": "1"}.get(word.lower(), word))
    except decimal.InvalidOperation:
        return word
    return number if number.is_finite() else word
