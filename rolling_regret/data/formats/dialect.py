"""Works out how a CSV file is written: its delimiter, title rows, header and decimal mark."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data.formats import text
from rolling_regret.data.readers import cells, parsed_rows

_DELIMITERS = "\t;|, "  # In order of preference: commas and spaces also occur inside values.
_SAMPLE_ROWS = 200
_MAX_COLUMNS = 2**20
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|[-+]?inf")


class Dialect(NamedTuple):
    """How a CSV file is written.

    Attributes:
        delimiter: What stands between cells.
        fields: The number of cells in a row.
        used: The number of columns, without the empty ones at the end.
        names: The columns' names, or None without a header.
        skip: The number of lines before the data.
        notes: What was guessed, as sentences.
    """

    delimiter: str
    fields: int
    used: int
    names: list[str] | None
    skip: int
    notes: list[str]


class Record(NamedTuple):
    """A row's cells, and the lines from `begin` to before `end` that it stands on."""

    cells: list[str]
    begin: int
    end: int


class _Split(NamedTuple):
    """The rows that a delimiter gives, their usual number of cells, and how well they agree."""

    delimiter: str
    fields: int
    rows: list[Record]
    score: float


def read_records(data: bytes, delimiter: str) -> Iterator[Record]:
    """Yields the rows that are not blank, slowly: for the first few, and to place an error."""
    reader = csv.reader(io.StringIO(data.decode(), newline="\n"), delimiter=delimiter)
    begin = 0
    limit = csv.field_size_limit(parsed_rows.LONGEST_LINE)
    try:
        for row in reader:
            if row:
                yield Record(row, begin, reader.line_num)
            begin = reader.line_num
    finally:
        csv.field_size_limit(limit)


def remove_padding(data: bytes, delimiter: str) -> bytes:
    """Removes the spaces that would hide a quote, or make empty columns between spaces."""
    if delimiter == " ":
        return re.sub(rb"(?m)^ | $", b"", re.sub(rb"[ \t]+", b" ", data))
    if b' "' not in data:
        return data
    mark = re.escape(delimiter.encode())
    return re.sub(rb'(?m)(^|%b) *("(?:[^"]|"")*") *(?=%b|$)' % (mark, mark), rb"\1\2", data)


def is_filler(row: list[str]) -> bool:
    """Tells whether a row is empty, or a comment."""
    return not any(map(str.strip, row)) or (len(row) == 1 and row[0].startswith("#"))


def are_rows(lines: list[bytes], dialect: Dialect) -> bool:
    """Tells whether the lines that a quoted cell spans are each a row, so its quote is stray."""
    rows = [line.decode().split(dialect.delimiter) for line in lines]
    if len(rows) < 2 or any(len(row) != dialect.fields for row in rows):
        return False
    numeric = [x for x in zip(*rows, strict=True) if _NUMBER.fullmatch(x[0].strip())]
    alike = all(
        _NUMBER.fullmatch(cell.strip()) or cell.strip().lower() in schema.MISSING_WORDS
        for column in numeric
        for cell in column
    )
    return alike and (bool(numeric) or len(rows) > 2 or dialect.delimiter == "\t")


def sniff(piece: text.Piece, options: parsed_rows.ReadOptions) -> Dialect:
    """Works out the dialect of a file that begins with `piece`.

    Its first `options.skip_rows` lines are no data. If no header follows those lines, the header is
    the first of them that names every column.
    """
    skip = options.skip_rows
    header = options.header
    lines = piece.data.split(b"\n", skip + 5 * _SAMPLE_ROWS)[:-1]
    # A label may have a space in it, and a file of labels needs no delimiter.
    delimiters = _DELIMITERS
    if options.is_label_file:
        delimiters = _DELIMITERS.strip(" ")
    sample = b"\n".join([b""] * skip + lines[skip:])
    splits = [_try_delimiter(sample, delimiter) for delimiter in delimiters]
    best = max(splits, key=lambda split: split.score)
    delimiter = best.delimiter
    fields = best.fields
    rows = best.rows
    if not rows:
        raise errors.InputError(f"{piece.name} has no rows of data.")
    if fields < 2 and not options.labels:
        raise errors.InputError(f"{piece.name} has only one column: it needs features and a label.")
    if fields > _MAX_COLUMNS:
        raise errors.InputError(
            f"{piece.name} has {fields:,} columns, and the limit is {_MAX_COLUMNS:,}."
        )
    titles = list(itertools.takewhile(lambda x: fields > 1 and _is_title(x.cells, fields), rows))
    rows = rows[len(titles) :] or rows
    notes = []
    if titles:
        notes.append(f"Skipped {len(titles)} title line(s) at the top of {piece.name}.")
    first = [cell.strip() for cell in rows[0].cells]
    body = [[cell.strip() for cell in row.cells] for row in rows[1:] if len(row.cells) == fields]
    start = rows[0].end
    if skip and header is not False and not _is_header(first, body):
        above = read_records(remove_padding(b"\n".join(lines[:skip]), delimiter), delimiter)
        for row in ([cell.strip() for cell in row.cells] for row in above):
            if len(row) == fields and all(row[1:]) and _is_header(row, body):
                first = row
                header = True
                start = rows[0].begin
                break
    if header is None:
        header = _is_header(first, body)
        if not header:
            notes.append("There is no header, so columns are numbered from 0.")
    used = fields
    while used > 1 and not any(row[used - 1] for row in (first, *body) if len(row) >= used):
        used -= 1
    if not header:
        return Dialect(delimiter, fields, used, None, rows[0].begin, notes)
    # R writes no name for its row names, which differ. Otherwise a value has been split in two.
    if len(first) == used - 1 and len({x[0] for x in body}) == len(body):
        first = ["", *first]
        notes.append(f"The header is one name short, so {first[1]!r} is the second column.")
    if len(first) < used or any(first[used:]):
        raise errors.InputError(
            f"{piece.place(rows[0].begin)} names {len(first)} columns, but the rows have {used}."
        )
    names = [first[0].lstrip("# "), *first[1:used]]
    return Dialect(delimiter, fields, used, names, start, notes)


def _try_delimiter(sample: bytes, delimiter: str) -> _Split:
    records = read_records(remove_padding(sample, delimiter), delimiter)
    rows = [row for row in itertools.islice(records, _SAMPLE_ROWS) if not is_filler(row.cells)]
    if not rows:
        return _Split(delimiter, 0, rows, 0)
    # Later rows count for more, so that title lines do not outvote a short table.
    counts = collections.Counter(len(row.cells) for row in rows + rows[len(rows) // 2 :][::-1])
    ((fields, count),) = counts.most_common(1)
    score = min(count / counts.total(), 0.7) if fields > 1 else 0
    if delimiter == " ":
        score /= 2
    return _Split(delimiter, fields, rows, score)


def _is_title(row: list[str], fields: int) -> bool:
    """Tells whether a line above the table is a title: a few words, or a comment."""
    filled = [cell.strip() for cell in row if cell.strip()]
    if all(_NUMBER.fullmatch(cell) or cell.lower() in schema.MISSING_WORDS for cell in filled):
        return False
    if row[0].startswith(("#", "sep=")) and len(row) != fields:
        return True
    few = len(filled) <= max(1, min(2, fields - 2))
    return few and bool(row[0].strip())


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    """Tells whether the first row holds names, by how it differs from the rows below."""
    if not body or len(first) != len(body[0]):
        return not any(map(_NUMBER.fullmatch, first))
    if _counts_columns(first, body):
        return True
    for start in (0, 1):  # A data frame's default names, perhaps before a named label.
        if len(first) > 3 and first[:-1] == [str(start + i) for i in range(len(first) - 1)]:
            recurs = any(row[:-1] == first[:-1] or row[-1] == first[-1] for row in body)
            return not recurs
    named = 0  # Columns of numbers under a word.
    valued = 0  # Columns of numbers under a number that is no year.
    recurring = 0  # Columns of words whose first cell comes again.
    for cell, column in zip(first, zip(*body, strict=True), strict=True):
        filled = [value for value in column if value.lower() not in schema.MISSING_WORDS]
        if cell.lower() in schema.MISSING_WORDS:
            continue
        if filled and 2 * sum(bool(_NUMBER.fullmatch(value)) for value in filled) >= len(filled):
            if not _NUMBER.fullmatch(cell):
                named += 1
            elif not re.fullmatch(r"(19|20)\d\d", cell):
                valued += 1
        elif cell in filled:
            recurring += 1
    return named > valued or not (valued or recurring)


def _counts_columns(first: list[str], body: list[list[str]]) -> bool:
    """Tells whether the first row counts the columns, after an index or above fractions."""
    names = first if first[0] else first[1:]
    if len(names) < 2 or names != [str(index) for index in range(len(names))]:
        return False
    return not first[0] or any(
        len(column) > 1 and all("." in cell for cell in column)
        for column in zip(*body, strict=True)
    )


class DecimalMark:
    """Respells numbers with a point and no grouping. The first telling value fixes the mark."""

    _GROUPED = r"^[-+−]?[1-9]\d{{0,2}}([{groups} '’\x{{a0}}\x{{202f}}]\d{{3}})+({mark}\d*)?$"

    def __init__(self, mark: str | None, delimiter: str) -> None:
        self._mark = mark
        self._delimiter = delimiter

    def __call__(self, texts: pa.Array, place: parsed_rows.Place) -> pa.Array:
        data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
        plain = not (data <= ord(",")).any() and not (data > 127).any()
        undecided = self._mark is None and self._delimiter == ";" and (data == ord(".")).any()
        if plain and self._mark != "," and not undecided:
            if (data == ord(".")).any():
                self._mark = "."
            return texts
        values = pc.utf8_trim_whitespace(texts)
        self._mark = self._mark or self._detect_mark(values, place)
        mark = self._mark or "."
        groups = "." if mark == "," else ","
        grouped = cells.matches(values, self._GROUPED.format(groups=groups, mark=re.escape(mark)))
        if grouped.any():
            joined = pc.replace_substring_regex(values, rf"[^-+−\d{mark}]", "")
            values = pc.if_else(grouped, joined, values)
        if mark == ".":
            return values
        pointed = cells.matches(values, r"^[-+]?\d*\.\d")
        if pointed.any():
            index = int(pointed.argmax())
            raise errors.InputError(
                f"{place(index)}: {values[index].as_py()!r} has a decimal point, but other "
                "numbers have a decimal comma. Use one mark throughout."
            )
        return pc.replace_substring(values, ",", ".")

    def _detect_mark(self, values: pa.Array, place: parsed_rows.Place) -> str | None:
        """Returns the decimal mark, or None if no value shows one. A doubt is an error."""
        unclear = cells.matches(values, r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$")
        commas = cells.matches(values, r"^[^,]*,\d+([eE].*)?$")
        points = cells.matches(values, r"^[^\.]*\.\d+([eE].*)?$")
        if (commas & ~unclear).sum() > (points & ~unclear).sum():
            return ","
        if (points & ~unclear).any() or cells.matches(values, r"\d,\d{3},\d{3}").any():
            return "."
        # Semicolons suggest a decimal comma, and so points that separate thousands.
        european = self._delimiter == ";"
        if not commas.any() and not (european and points.any()):
            return "." if points.any() else None
        if european and not points.any():
            return ","
        sign = "comma" if commas.any() else "point"
        index = int((commas if commas.any() else points).argmax())
        raise errors.InputError(
            f"{place(index)}: in {values[index].as_py()!r} the {sign} may be a decimal "
            "mark or separate thousands. Set data.decimal to ',' or '.'."
        )
