"""CSV and TSV."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rolling_regret._core import errors
from rolling_regret.data.formats import dialect as dialect_lib
from rolling_regret.data.formats import text
from rolling_regret.data.readers import inputs, parsed_rows, parser, roles

_MIN_LINES_TO_SNIFF = 20
_LONGEST_LINE = 2**24
_LONGEST_QUOTED_CELL = 2**26
_LINES_TO_JUDGE_A_QUOTE = 20
_QUOTED = re.compile(rb'"(?:[^"]++|"")*+"')


def read_rows(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parser.RawRows]:
    """Yields the rows of CSV files as text. Each file may have a dialect of its own."""
    for file in files:
        dialect, pieces = _open(file, options)
        own = dialect.names or [str(index) for index in range(dialect.used)]
        added = list(file.partition_columns(own, 0))
        declared = roles.Declarations(file.set_aside(added), notes=dialect.notes)
        respell = dialect_lib.DecimalMark(options.decimal, dialect.delimiter)
        for piece in _join_cut_rows(pieces, dialect):
            columns = _drop_empty_rows(_split_columns(piece, dialect, options))
            if not columns:
                continue
            count = len(columns[0])
            columns += file.partition_columns(own, count).values()
            place = functools.partial(_place, piece, dialect)
            yield parser.RawRows(file.name, count, own + added, columns, place, declared, respell)


def _open(
    file: inputs.Input, options: parsed_rows.ReadOptions
) -> tuple[dialect_lib.Dialect, Iterator[text.Piece]]:
    """Returns the file's dialect, and its text from the first row of data."""
    pieces = text.read_pieces(file, options.model_copy(update={"skip_rows": 0}), _LONGEST_LINE)
    first = next(pieces)
    wanted = options.skip_rows + _MIN_LINES_TO_SNIFF
    while first.data.count(b"\n") < wanted:
        more = next(pieces, None)
        if more is None:
            break
        first = first._replace(data=first.data + more.data)
    lines = [x for x in first.data.split(b"\n", wanted)[options.skip_rows : -1] if x]
    # A semicolon that only ends each line is no delimiter.
    if all(x.endswith(b";") and x.count(b";") == 1 for x in lines):
        pieces = (
            x._replace(data=x.data.replace(b";\n", b"\n")) for x in itertools.chain([first], pieces)
        )
        first = next(pieces)
    dialect = dialect_lib.sniff(first, options)
    return dialect, itertools.chain([first.drop_lines(dialect.skip)], pieces)


def _join_cut_rows(
    pieces: Iterator[text.Piece], dialect: dialect_lib.Dialect
) -> Iterator[text.Piece]:
    """Joins pieces that were cut inside a quoted cell."""
    held = None
    for piece in pieces:
        held = held._replace(data=held.data + piece.data) if held else piece
        data = dialect_lib.remove_padding(held.data, dialect.delimiter)
        data, end = _check_quotes(held._replace(data=data), dialect)
        if end is None:
            yield held._replace(data=data)
            held = None
        elif len(held.data) - end > _LONGEST_QUOTED_CELL:
            break
    if held:
        place = held.place(data.count(b"\n", 0, end))
        raise errors.InputError(f"{place} opens a quote that is never closed.")


def _check_quotes(piece: text.Piece, dialect: dialect_lib.Dialect) -> tuple[bytes, int | None]:
    """Returns the text, and where in it a quote opens that is not closed.

    A quote that would swallow whole rows is a character between tabs, and otherwise an error.
    """
    data = piece.data
    mark = dialect.delimiter.encode()
    # A quote opens a cell only at its start; elsewhere it is a character, as in 12".
    within_lines = re.compile(
        rb'(?:[^"]++|(?<![\n%b])(?<!^)"|"(?:[^"\n]++|"")*+")*+' % re.escape(mark)
    )
    parts = []
    copied = 0
    at = 0 if b'"' in data else len(data)
    while True:
        harmless = within_lines.match(data, at)
        assert harmless  # It may be empty.
        at = harmless.end()
        if at == len(data):
            break
        cell = _QUOTED.match(data, at)
        begin = data.rfind(b"\n", 0, at) + 1
        end = data.find(b"\n", cell.end()) if cell else len(data) - 1
        lines = re.split(rb"\n+", data[begin:end], maxsplit=_LINES_TO_JUDGE_A_QUOTE)
        stray = dialect_lib.are_rows(lines[: max(len(lines) - 1, 2)], dialect)
        if stray and mark == b"\t":
            quoted = (b'"%b"' % x.replace(b'"', b'""') for x in lines[0].split(mark))
            parts += [data[copied:begin], mark.join(quoted)]
            at = copied = begin + len(lines[0])
        elif not cell:
            return data, at
        elif stray:
            first = data.count(b"\n", 0, at)
            last = data.count(b"\n", 0, end)
            raise errors.InputError(
                f"{piece.place(first)} has a stray quote, which would make one cell of the rows "
                f'up to line {piece.line + last:,}. Remove it, or write it as "" inside quotes.'
            )
        else:
            at = cell.end()
    return b"".join([*parts, data[copied:]]), None


def _split_columns(
    piece: text.Piece, dialect: dialect_lib.Dialect, options: parsed_rows.ReadOptions
) -> list[pa.Array]:
    """Returns the columns as text, or nothing if there are no rows."""
    if not piece.data.strip():
        return []
    names = [str(index) for index in range(dialect.fields)]

    def skip_filler(row: pyarrow.csv.InvalidRow) -> str:
        if dialect_lib.is_filler(row.text.split(dialect.delimiter)):
            return "skip"
        return "error"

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
                null_values=[
                    x for x in ("", "?", "NA") if x.lower() in options.missing_words(label=True)
                ],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid as error:
        raise _explain_ragged_row(piece, dialect, error) from error
    for column in table.columns[dialect.used :]:
        if column.null_count < len(column):
            place = _place(piece, dialect, column.is_valid().index(True).as_py())
            raise errors.InputError(f"{place} has a value after the last column.")
    if len(table):
        return table.columns[: dialect.used]
    return []


def _drop_empty_rows(columns: list[pa.Array]) -> list[pa.Array]:
    """Drops the rows of only commas, which a spreadsheet writes below its last."""
    if len(columns) > 1 and all(column.null_count for column in columns):
        filled = functools.reduce(pc.or_, (column.is_valid() for column in columns))
        columns = [column.filter(filled) for column in columns]
    if columns and len(columns[0]):
        return columns
    return []


def _explain_ragged_row(
    piece: text.Piece, dialect: dialect_lib.Dialect, error: Exception
) -> Exception:
    """Finds the row with the wrong number of values, on which Arrow has failed."""
    for row in dialect_lib.read_records(piece.data, dialect.delimiter):
        if len(row.cells) != dialect.fields and not dialect_lib.is_filler(row.cells):
            is_cut = len(row.cells) < dialect.fields and row.begin == piece.data.count(b"\n") - 1
            advice = ""
            if is_cut:
                advice = " If it is still being written, run this again."
            return errors.InputError(
                f"{piece.place(row.begin)} has {len(row.cells)} values, but the other rows have "
                f"{dialect.fields}.{advice}"
            )
    return errors.InputError(f"{piece.place(0)} or a later one cannot be read: {error}")


def _place(piece: text.Piece, dialect: dialect_lib.Dialect, row: int) -> str:
    """Names the line on which one of a piece's rows begins."""
    records = dialect_lib.read_records(piece.data, dialect.delimiter)
    lines = (
        record.begin
        for record in records
        if len(record.cells) == dialect.fields and any(record.cells)
    )
    return piece.place(next(itertools.islice(lines, row, None), 0))
