"""Parquet."""

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from rolling_regret import errors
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
            inputs.explained(file.name, pa.ArrowException),
            pyarrow.parquet.ParquetFile(
                file.path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as source,
        ):
            names = [x for x in source.schema_arrow.names if not x.startswith("__index_level_")]
            order = table.aligned(names, file.name) if table else range(len(names))
            size, seen = max(_BATCH_CELLS // max(len(names), 1), 1), 0
            for batch in source.iter_batches(size, columns=names, use_threads=False):
                batch.validate(full=True)
                table = table or table_lib.Table(names, batch.columns, options, [])
                place = functools.partial(arrays.place_of_row, file.name, seen)
                yield table.block([batch.column(i) for i in order], place)
                seen += len(batch)


def _recognises(preview: base.Preview) -> bool:
    return preview.head.startswith(b"PAR1")


FORMAT = base.Format(("parquet",), _recognises, read)
