"""Parquet files, and data frames, which declare the same things."""

import base64
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.data.formats import arrays
from rolling_regret.data.readers import blocks, inputs, parser, roles

_BATCH_CELLS = 2**20


def batches(files: Sequence[inputs.Input], options: blocks.ReadOptions) -> Iterator[parser.Batch]:
    for file in files:
        with inputs.explained(file.name, pa.ArrowException, ValueError), _opened(file) as source:
            (schema, read), seen = source, 0
            # Only some parts of a data set may have an unnamed index, so it is not read.
            stored = [name for name in schema.names if not name.startswith("__index_level_")]
            added = list(file.partition_columns(stored, 0))
            names, declared, flags = _declared(schema, stored, added, file)
            for batch in read(max(_BATCH_CELLS // max(len(stored), 1), 1), columns=stored):
                batch.validate(full=True)
                found = dict(zip(stored, batch.columns, strict=True))
                found |= file.partition_columns(stored, len(batch))
                found |= {name: found[name].cast(pa.bool_()) for name in flags}
                place = functools.partial(arrays.place_of_row, file.name, seen)
                yield parser.Batch(
                    file.name, len(batch), names, [found[x] for x in names], place, declared
                )
                seen += len(batch)


@contextlib.contextmanager
def _opened(file: inputs.Input) -> Iterator[tuple[Any, Any]]:
    """Arrow's schema, and a function from a number of rows and the `columns` to record batches."""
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
        if written := (source.metadata.metadata or {}).get(b"ARROW:schema"):
            # A dictionary of numbers is read back as plain numbers, and only this remembers it.
            original = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
            schema = original.with_metadata(schema.metadata or {})
        yield schema, functools.partial(source.iter_batches, use_threads=False)


def _declared(
    schema: Any, stored: list[str], added: list[str], file: inputs.Input
) -> tuple[list[str], roles.Declarations, list[str]]:
    """The columns in the frame's order, what is said of them, and the `added` ones of booleans."""
    if len(set(stored)) < len(stored):
        raise errors.InputError(f"{file.name} has two columns of one name. Rename one.")
    frame = schema.pandas_metadata or {}
    types = {x.get("field_name"): x.get("pandas_type") for x in frame.get("columns", ())}
    categories = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    categories |= {name for name in added if types.get(name) == "categorical"}
    names = stored + added
    if added and set(names) <= set(types):
        names = [name for name in types if name in names]
    index = [x for x in names if x in frame.get("index_columns", ())]
    aside = dict.fromkeys(index, "row index") | file.set_aside(added)
    names = [name for name in names if name not in aside] + list(aside)
    flags = [name for name in added if types.get(name) == "bool"]
    return names, roles.Declarations(aside, categories, has_nulls=True, typed=True), flags
