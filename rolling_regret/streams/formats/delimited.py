"""CSV and TSV."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from rolling_regret import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import base, text
from rolling_regret.streams.formats import dialect as dialect_lib
from rolling_regret.streams.formats import table as table_lib

_LEAST_LINES_TO_SNIFF = 20
_LONGEST_QUOTED_CELL = 2**26


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    table = None
    for file in files:
        pieces = text.pieces(file)
        first = next(pieces)
        while first.data.count(b"\n") < _LEAST_LINES_TO_SNIFF and (more := next(pieces, None)):
            first = first._replace(data=first.data + more.data)
        dialect = dialect_lib.sniff(first, options.header)
        names = dialect.names or [str(place) for place in range(dialect.used)]
        respell = dialect_lib.DecimalMark(options.decimal, dialect.delimiter)
        order = table.aligned(names, file.name) if table else range(len(names))
        for piece in _whole_rows(itertools.chain([first.after(dialect.skip)], pieces), dialect):
            if arrays := _parse(piece, dialect):
                table = table or table_lib.Table(names, arrays, options, dialect.notes)
                place = functools.partial(_place, piece, dialect)
                yield table.block([arrays[i] for i in order], place, respell)


def _whole_rows(pieces: Iterator[text.Piece], dialect: dialect_lib.Dialect) -> Iterator[text.Piece]:
    """Joins pieces that were cut inside a quoted cell."""
    mark = re.escape(dialect.delimiter.encode())
    # A quote opens a cell only at its start; elsewhere it is a character, as in 12".
    closed = re.compile(rb'(?:[^"]++|(?<![\n%b])(?<!^)"|"(?:[^"]++|"")*+")*+' % mark)
    held = None
    for piece in pieces:
        held = held._replace(data=held.data + piece.data) if held else piece
        data = dialect_lib.normalised(held.data, dialect.delimiter)
        end = closed.match(data).end() if b'"' in data else len(data)  # type: ignore[union-attr]
        if end == len(data):
            yield held._replace(data=data)
            held = None
        elif len(data) - end > _LONGEST_QUOTED_CELL:
            break
    if held:
        place = held.place(data.count(b"\n", 0, end))
        raise errors.InputError(f"{place} opens a quote that is never closed.")


def _parse(piece: text.Piece, dialect: dialect_lib.Dialect) -> list[Any]:
    """The columns as text, or nothing if there are no rows."""
    if not piece.data.strip():
        return []
    names = [str(place) for place in range(dialect.fields)]

    def skip_filler(row: Any) -> str:
        return "skip" if dialect_lib.is_filler(row.text.split(dialect.delimiter)) else "error"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(piece.data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(piece.data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                invalid_row_handler=skip_filler,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", "?", "NA"],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        raise _ragged(piece, dialect, error) from error
    for column in table.columns[dialect.used :]:
        if column.null_count < len(column):
            place = _place(piece, dialect, column.is_valid().index(True).as_py())
            raise errors.InputError(f"{place} has a value after the last column.")
    return table.columns[: dialect.used] if len(table) else []


def _ragged(piece: text.Piece, dialect: dialect_lib.Dialect, error: Exception) -> Exception:
    for row in dialect_lib.records(piece.data, dialect.delimiter):
        if len(row.cells) != dialect.fields and not dialect_lib.is_filler(row.cells):
            return errors.InputError(
                f"{piece.place(row.begin)} has {len(row.cells)} values, but the other rows have "
                f"{dialect.fields}."
            )
    return errors.InputError(f"{piece.place(0)} or a later one cannot be read: {error}")


def _place(piece: text.Piece, dialect: dialect_lib.Dialect, row: int) -> str:
    found = dialect_lib.records(piece.data, dialect.delimiter)
    lines = (record.begin for record in found if len(record.cells) == dialect.fields)
    return piece.place(next(itertools.islice(lines, row, None), 0))


FORMAT = base.Format(("csv", "tsv"), lambda preview: True, read, text=True)
