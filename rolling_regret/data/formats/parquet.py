"""Parquet files, and data frames, which declare the same things."""

import base64
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.formats import arrays
from rolling_regret.data.readers import inputs, parsed_rows, parser, roles

_BATCH_CELLS = 2**20


# From a number of rows and the `columns` to record batches.
_ReadBatches = Callable[..., Iterable[pa.RecordBatch]]


def read_rows(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parser.RawRows]:
    """Yields the rows of Parquet files, or of a data frame."""
    for file in files:
        damage = (pa.ArrowException, ValueError)
        with inputs.explain_damage(file.name, *damage), _open(file) as (schema, read_batches):
            yield from _read_file(file, schema, read_batches)


def _read_file(
    file: inputs.Input, schema: pa.Schema, read_batches: _ReadBatches
) -> Iterator[parser.RawRows]:
    # Only some parts of a data set may have an unnamed index, so it is not read.
    stored = [name for name in schema.names if not name.startswith("__index_level_")]
    if len(set(stored)) < len(stored):
        raise errors.InputError(f"{file.name} has two columns of one name. Rename one.")
    added = list(file.partition_columns(stored, 0))
    names, declared = _declare_columns(schema, stored, added, file)
    pandas_types = _read_pandas_types(schema)
    booleans = [name for name in added if pandas_types.get(name) == "bool"]
    start = 0
    for batch in read_batches(max(_BATCH_CELLS // max(len(stored), 1), 1), columns=stored):
        batch.validate(full=True)
        by_name = dict(zip(stored, batch.columns, strict=True))
        by_name |= file.partition_columns(stored, len(batch))
        by_name |= {name: by_name[name].cast(pa.bool_()) for name in booleans}
        columns = [by_name[name] for name in names]
        place = functools.partial(arrays.place_of_row, file.name, start)
        yield parser.RawRows(file.name, len(batch), names, columns, place, declared)
        start += len(batch)


@contextlib.contextmanager
def _open(file: inputs.Input) -> Iterator[tuple[pa.Schema, _ReadBatches]]:
    """Gives Arrow's schema, and a function that reads the rows."""
    if file.is_frame:
        table = file.path.table  # type: ignore[attr-defined]
        yield table.schema, lambda size, columns: table.select(columns).to_batches(size)
        return
    if file.once:
        raise errors.InputError("Parquet cannot be read from a pipe. Give the file's path.")
    from pyarrow import parquet  # It is large, and other formats do without it.

    with parquet.ParquetFile(
        file.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    ) as source:
        schema = source.schema_arrow
        written = (source.metadata.metadata or {}).get(b"ARROW:schema")
        if written:
            # A dictionary of numbers is read back as plain numbers, and only this remembers it.
            original = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
            schema = original.with_metadata(schema.metadata or {})
        yield schema, functools.partial(source.iter_batches, use_threads=False)


def _read_pandas_types(schema: pa.Schema) -> dict[str, str]:
    """Returns what pandas called each column's type, in the frame's order."""
    columns = (schema.pandas_metadata or {}).get("columns", ())
    return {column.get("field_name"): column.get("pandas_type") for column in columns}


def _declare_columns(
    schema: pa.Schema, stored: list[str], added: list[str], file: inputs.Input
) -> tuple[list[str], roles.Declarations]:
    """Returns the `stored` and the folders' `added` columns in order, and what is said of them."""
    frame = schema.pandas_metadata or {}
    types = _read_pandas_types(schema)
    categories = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    categories |= {name for name in added if types.get(name) == "categorical"}
    names = stored + added
    if added and set(names) <= set(types):
        names = [name for name in types if name in names]
    index = [x for x in names if x in frame.get("index_columns", ())]
    aside = dict.fromkeys(index, "row index") | file.set_aside(added)
    names = [name for name in names if name not in aside] + list(aside)
    return names, roles.Declarations(aside, categories, has_nulls=True, typed=True)
