"""Parquet."""

import base64
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import arrays, base
from rolling_regret.streams.formats import table as table_lib

_BATCH_CELLS = 2**20


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    import pyarrow.parquet  # It is large, and other formats do without it.

    table = None
    for file in files:
        if file.once:
            raise errors.InputError("Parquet cannot be read from a pipe. Give the file's path.")
        with (
            inputs.explained(file.name, pa.ArrowException, ValueError),
            pyarrow.parquet.ParquetFile(
                pa.BufferReader(file.raw().read()) if file.is_frame else file.path,
                buffer_size=2**20,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as source,
        ):
            stored, seen = source.schema_arrow.names, 0
            # Only some parts of a data set may have an unnamed index, so it is not read.
            stored = [name for name in stored if not name.startswith("__index_level_")]
            size = max(_BATCH_CELLS // max(len(stored), 1), 1)
            added = list(table_lib.partition_columns(file, stored, 0, options))
            names, declared, flags = _declared(source, stored, added, file, options)
            order = table.aligned(names, file.name) if table else range(len(names))
            for batch in source.iter_batches(size, columns=stored, use_threads=False):
                batch.validate(full=True)
                found = dict(zip(stored, batch.columns, strict=True))
                found |= table_lib.partition_columns(file, stored, len(batch), options)
                found |= {name: found[name].cast(pa.bool_()) for name in flags}
                columns = [found[name] for name in names]
                table = table or table_lib.Table(names, columns, options, [], declared)
                place = functools.partial(arrays.place_of_row, file.name, seen)
                yield table.block([columns[i] for i in order], place)
                seen += len(batch)


def _declared(
    source: Any, stored: list[str], added: list[str], file: inputs.Input, options: blocks.Options
) -> tuple[list[str], table_lib.Declarations, list[str]]:
    """The columns in the frame's order, what is said of them, and the `added` ones of booleans."""
    if len(set(stored)) < len(stored):
        raise errors.InputError(f"{file.name} has two columns of one name. Rename one.")
    if options.legacy:
        return stored, table_lib.Declarations(), []
    frame, schema = source.schema_arrow.pandas_metadata or {}, source.schema_arrow
    types = {x.get("field_name"): x.get("pandas_type") for x in frame.get("columns", ())}
    if written := (source.metadata.metadata or {}).get(b"ARROW:schema"):
        # A dictionary of numbers is read back as plain numbers, and only this remembers it.
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written)))
    categories = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    categories |= {name for name in added if types.get(name) == "categorical"}
    names = stored + added
    if added and set(names) <= set(types):
        names = [name for name in types if name in names]
    index = [x for x in names if x in frame.get("index_columns", ())]
    aside = dict.fromkeys(index, "row index") | table_lib.set_aside(file, added)
    names = [name for name in names if name not in aside] + list(aside)
    flags = [name for name in added if types.get(name) == "bool"]
    return names, table_lib.Declarations(aside, categories, has_nulls=True), flags


def _recognises(preview: base.Preview) -> bool:
    return preview.head.startswith(b"PAR1")


FORMAT = base.Format(("parquet",), _recognises, read, takes_labels=True)
