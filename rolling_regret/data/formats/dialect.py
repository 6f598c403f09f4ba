"""Works out how a CSV file is written: its delimiter, title rows, header and decimal mark."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data.formats import text
from rolling_regret.data.readers import blocks, cells

_DELIMITERS = "\t;|, "  # In order of preference: commas and spaces also occur inside values.
_SAMPLE_ROWS = 200
_MOST_COLUMNS = 2**20
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|[-+]?inf")


class Dialect(NamedTuple):
    """`names` is None without a header. `skip` lines precede the data. `used` columns count."""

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


def records(data: bytes, delimiter: str) -> Iterator[Record]:
    """The rows that are not blank, slowly: for the first few, and to find the line of an error."""
    reader = csv.reader(io.StringIO(data.decode(), newline="\n"), delimiter=delimiter)
    begin, limit = 0, csv.field_size_limit(blocks.LONGEST_LINE)
    try:
        for row in reader:
            if row:
                yield Record(row, begin, reader.line_num)
            begin = reader.line_num
    finally:
        csv.field_size_limit(limit)


def normalised(data: bytes, delimiter: str) -> bytes:
    """Without the padding that would hide a quote, or make empty columns between spaces."""
    if delimiter == " ":
        return re.sub(rb"(?m)^ | $", b"", re.sub(rb"[ \t]+", b" ", data))
    if b' "' not in data:
        return data
    mark = re.escape(delimiter.encode())
    return re.sub(rb'(?m)(^|%b) *("(?:[^"]|"")*") *(?=%b|$)' % (mark, mark), rb"\1\2", data)


def is_filler(row: list[str]) -> bool:
    """Whether a row is empty, or a comment."""
    return not any(map(str.strip, row)) or (len(row) == 1 and row[0].startswith("#"))


def are_rows(lines: list[bytes], dialect: Dialect) -> bool:
    """Whether the lines that one quoted cell spans are each a row, so that its quote is stray."""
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


def sniff(piece: text.Piece, options: blocks.ReadOptions) -> Dialect:
    """The dialect of a file that begins with `piece`, whose `options.skip_rows` lines are no data.

    If no header follows those lines, it is the first of them that names every column.
    """
    skip, header = options.skip_rows, options.header
    lines = piece.data.split(b"\n", skip + 5 * _SAMPLE_ROWS)[:-1]
    # A label may have a space in it, and a file of labels needs no delimiter.
    delimiters = _DELIMITERS.strip(" ") if options.is_label_file else _DELIMITERS
    delimiter, fields, rows = _best_split(b"\n".join([b""] * skip + lines[skip:]), delimiters)
    if fields < (1 if options.labels else 2):
        what = "only one column: it needs features and a label" if rows else "no rows of data"
        raise errors.InputError(f"{piece.name} has {what}.")
    if fields > _MOST_COLUMNS:
        raise errors.InputError(
            f"{piece.name} has {fields:,} columns, and the limit is {_MOST_COLUMNS:,}."
        )
    titles = list(itertools.takewhile(lambda x: fields > 1 and _is_title(x.cells, fields), rows))
    rows = rows[len(titles) :] or rows
    notes = [f"Skipped {len(titles)} title line(s) at the top of {piece.name}."] if titles else []
    first = [cell.strip() for cell in rows[0].cells]
    body = [[cell.strip() for cell in row.cells] for row in rows[1:] if len(row.cells) == fields]
    start = rows[0].end
    if skip and header is not False and not _is_header(first, body):
        above = records(normalised(b"\n".join(lines[:skip]), delimiter), delimiter)
        for row in ([cell.strip() for cell in row.cells] for row in above):
            if len(row) == fields and all(row[1:]) and _is_header(row, body):
                first, header, start = row, True, rows[0].begin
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


def _best_split(sample: bytes, delimiters: str) -> tuple[str, int, list[Record]]:
    options = []
    for delimiter in delimiters:
        found = records(normalised(sample, delimiter), delimiter)
        rows = [row for row in itertools.islice(found, _SAMPLE_ROWS) if not is_filler(row.cells)]
        # Later rows count for more, so that title lines do not outvote a short table.
        counts = collections.Counter(len(row.cells) for row in rows + rows[len(rows) // 2 :][::-1])
        fields, count = counts.most_common(1)[0] if rows else (0, 0)
        agreement = min(count / counts.total(), 0.7) if fields > 1 else 0
        options.append((agreement / (2 if delimiter == " " else 1), delimiter, fields, rows))
    return max(options, key=lambda option: option[0])[1:]


def _is_title(row: list[str], fields: int) -> bool:
    filled = [cell.strip() for cell in row if cell.strip()]
    if all(_NUMBER.fullmatch(cell) or cell.lower() in schema.MISSING_WORDS for cell in filled):
        return False
    if row[0].startswith(("#", "sep=")) and len(row) != fields:
        return True
    few = len(filled) <= max(1, min(2, fields - 2))
    return few and bool(row[0].strip())


def _is_header(first: list[str], body: list[list[str]]) -> bool:
    if not body or len(first) != len(body[0]):
        return not any(map(_NUMBER.fullmatch, first))
    if _is_numbered(first, body):
        return True
    for start in (0, 1):  # A data frame's default names, perhaps before a named label.
        if len(first) > 3 and first[:-1] == [str(start + i) for i in range(len(first) - 1)]:
            return not any(row[:-1] == first[:-1] for row in body) and first[-1] not in {
                row[-1] for row in body
            }
    named = valued = recurring = 0
    for cell, column in zip(first, zip(*body, strict=True), strict=True):
        filled = [value for value in column if value.lower() not in schema.MISSING_WORDS]
        if cell.lower() in schema.MISSING_WORDS:
            continue
        if filled and 2 * sum(bool(_NUMBER.fullmatch(value)) for value in filled) >= len(filled):
            named += not _NUMBER.fullmatch(cell)
            valued += bool(_NUMBER.fullmatch(cell)) and not re.fullmatch(r"(19|20)\d\d", cell)
        else:
            recurring += cell in filled
    return named > valued or not (valued or recurring)


def _is_numbered(first: list[str], body: list[list[str]]) -> bool:
    """Whether the first row counts the columns, after an index or above a column of fractions."""
    names = first if first[0] else first[1:]
    if len(names) < 2 or names != [str(place) for place in range(len(names))]:
        return False
    return not first[0] or any(
        len(column) > 1 and all("." in cell for cell in column)
        for column in zip(*body, strict=True)
    )


class DecimalMark:
    """Respells numbers with a point and no grouping. The first telling value fixes the mark."""

    _GROUPED = r"^[-+−]?[1-9]\d{{0,2}}([{groups} '’\x{{a0}}\x{{202f}}]\d{{3}})+({mark}\d*)?$"

    def __init__(self, mark: str | None, delimiter: str) -> None:
        self._mark, self._delimiter = mark, delimiter

    def __call__(self, cells_: Any, place: Callable[[int], str]) -> Any:
        data = np.frombuffer(cells_.buffers()[2] or b"", np.uint8)
        plain = not (data <= ord(",")).any() and not (data > 127).any()
        undecided = self._mark is None and self._delimiter == ";" and (data == ord(".")).any()
        if plain and self._mark != "," and not undecided:
            self._mark = "." if (data == ord(".")).any() else self._mark
            return cells_
        values = pc.utf8_trim_whitespace(cells_)
        self._mark = self._mark or self._detect(values, place)
        mark, groups = (",", ".") if self._mark == "," else (".", ",")
        grouped = cells.matches(values, self._GROUPED.format(groups=groups, mark=re.escape(mark)))
        joined = (
            pc.replace_substring_regex(values, rf"[^-+−\d{mark}]", "") if grouped.any() else values
        )
        values = pc.if_else(grouped, joined, values)
        if mark == "," and (pointed := cells.matches(values, r"^[-+]?\d*\.\d")).any():
            index = int(pointed.argmax())
            raise errors.InputError(
                f"{place(index)}: {values[index].as_py()!r} has a decimal point, but other "
                "numbers have a decimal comma. Use one mark throughout."
            )
        return pc.replace_substring(values, ",", ".") if mark == "," else values

    def _detect(self, values: Any, place: Callable[[int], str]) -> str | None:
        unclear = cells.matches(values, r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$")
        commas, points = (cells.matches(values, rf"^[^{m}]*{m}\d+([eE].*)?$") for m in (",", r"\."))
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
        index, sign = (commas.argmax(), "comma") if commas.any() else (points.argmax(), "point")
        raise errors.InputError(
            f"{place(int(index))}: in {values[int(index)].as_py()!r} the {sign} may be a decimal "
            "mark or separate thousands. Set data.decimal to ',' or '.'."
        )
