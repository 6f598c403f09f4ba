"""Finds the columns of what Python hands over, be it a frame, a dict, a list or an array."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data.columns import IdType
from rolling_regret.data.readers import cells, roles
from rolling_regret.data.schema import Schema


def find_columns(rows: Any) -> Mapping[str, object] | None:
    """Returns the columns by name, a frame's named index included. None if they have no names."""
    if isinstance(rows, Mapping):
        return None if sparse.issparse(rows) else rows
    names = list(getattr(rows, "column_names", getattr(rows, "columns", ())))
    if names:
        levels = filter(None, getattr(getattr(rows, "index", None), "names", ()))
        index = {str(name): rows.index.get_level_values(name) for name in levels}
        return index | {str(name): rows[name] for name in names}
    if hasattr(rows, "to_dict") and all(isinstance(name, str) for name in rows.to_dict()):
        return rows.to_dict()  # One row of a data frame.
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        keys = {key for row in rows for key in row}
        return {key: [row.get(key) for row in rows] for key in keys}
    return None


def select_columns(by_name: Mapping[str, object], wanted: Sequence[str]) -> list[pa.Array]:
    """Returns the wanted columns as Arrow arrays. Names may differ in case and padding."""
    spellings = {roles.fold(str(name)): name for name in by_name}
    absent = [repr(name) for name in wanted if roles.fold(name) not in spellings]
    if absent:
        raise errors.InputError(f"The rows lack the columns {errors.listing(absent)}.")
    columns = []
    for name in wanted:
        key = name if name in by_name else spellings[roles.fold(name)]
        columns.append(as_arrow(by_name[key], name))
    if len(set(map(len, columns))) != 1:
        raise errors.InputError("The columns must all have the same length.")
    return columns


def as_arrow(values: Any, name: str) -> pa.Array:
    """Converts a column, or a single value, to an Arrow array."""
    if isinstance(values, str) or not hasattr(values, "__len__"):
        values = [values]
    is_arrow = hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc")
    try:
        if is_arrow:
            array = pa.chunked_array(values)
        else:
            array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # Its values' types differ.
        is_flat = getattr(values, "ndim", 1) == 1 and not any(map(np.ndim, values))
        array = pa.array(list(map(_as_word, values))) if is_flat else None
    if array is None or pa.types.is_nested(array.type):
        raise errors.InputError(f"{name!r} must have one value per row.")
    return array


def _as_word(cell: object) -> str | None:
    try:
        return cells.as_text(pa.array([cell], from_pandas=True))[0].as_py()
    except (pa.ArrowException, OverflowError):
        return str(cell)


def check_ids(name: str, column: pa.Array, needed: IdType) -> None:
    """Refuses identifiers that a data frame has turned into other ones."""
    if needed == "text" and not cells.is_text(column) and column.null_count < len(column):
        lost = "were learnt with spellings that a number loses, such as a leading zero"
    elif _has_inexact_floats(column):
        lost = "have more digits than a float holds"
    else:
        return
    raise errors.InputError(
        f"The identifiers in {name!r} {lost}. Pass them as text, as with pandas.read_csv(path, "
        f"dtype={{{name!r}: str}})."
    )


def _has_inexact_floats(column: pa.Array) -> bool:
    if not pa.types.is_floating(cells.value_type(column)):
        return False
    magnitudes = pc.abs(column.cast(pa.float64()))
    return bool(pc.any(pc.greater_equal(magnitudes, cells.EXACT_FLOATS)).as_py())


def as_table(rows: object, schema: Schema) -> chunks.Rows:
    """Converts rows without names to a matrix that has the schema's columns."""
    width = schema.width
    if schema.order:
        width = len(schema.order)
    if sparse.issparse(rows):
        table = sparse.csr_array(rows)
        if table.shape[1] < width and not schema.order:
            entries = (table.data, table.indices, table.indptr)
            table = sparse.csr_array(entries, (table.shape[0], width))
    elif isinstance(rows, np.ndarray):
        table = np.atleast_2d(rows)
    else:
        table = np.atleast_2d(np.array(rows, object if schema.order else None))
    if table.shape[1:] != (width,):
        expected = ""
        if schema.order:
            expected = f" ({errors.listing(schema.order)})"
        raise errors.InputError(
            f"Each row needs {width:,} values{expected}, but the rows have shape {table.shape}."
        )
    return table
