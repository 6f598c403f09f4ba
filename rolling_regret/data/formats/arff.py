"""Weka's ARFF, with dense and sparse rows."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data.columns import Kind
from rolling_regret.data.formats import text
from rolling_regret.data.readers import cells, inputs, parsed_rows, parser, roles

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_KINDS = {
    "numeric": Kind.NUMBER,
    "real": Kind.NUMBER,
    "integer": Kind.NUMBER,
    "string": Kind.WORD,
    "date": Kind.DATE,
}
_UNIT = "\x1f"  # Stands in for the commas that separate values.
_WEIGHT = r"(?P<last>[^\s,])[\s,]*\{\s*(?P<weight>[\d.eE+-]+|\?)\s*\}$"
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}


class _Attribute(NamedTuple):
    name: str
    kind: Kind
    values: tuple[str, ...] = ()

    @property
    def default(self) -> str:
        """What a sparse row leaves out: a zero, or a nominal attribute's first value."""
        if self.kind == Kind.DATE:
            return ""
        return self.values[0] if self.values else "0"


def read_rows(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parser.RawRows]:
    """Yields the rows of files that all have the same attributes."""
    first = None
    for file in files:
        pieces = text.read_pieces(file, options)
        attributes, rest = _read_header(pieces, file.name)
        first = first or attributes
        if attributes != first:
            raise errors.InputError(f"{file.name} does not have the first file's attributes.")
        names = [attribute.name for attribute in attributes]
        declared = roles.Declarations(
            has_nulls=True, exact_words=True, kinds=[x.kind for x in attributes]
        )
        for piece in itertools.chain([rest], pieces):
            lines = pc.utf8_trim_whitespace(cells.split_lines(piece.data))
            kept = np.flatnonzero(cells.matches(lines, "^[^%]"))
            if not len(kept):
                continue
            place = piece.place_among(kept)
            lines, weights = _split_off_weights(_remove_comments(lines.take(kept)), place)
            entries = _parse_entries(lines, len(attributes), place)
            is_sparse = len(entries.rows) < len(lines) * len(attributes)
            yield parser.RawRows(
                file.name,
                len(lines),
                names,
                _Columns(attributes, entries, len(lines), place, options),
                place,
                declared,
                entries=entries if is_sparse else None,
                weights=weights,
            )


class _Columns:
    """Each attribute's Arrow column, made only if it is asked for: sparse rows have thousands."""

    def __init__(
        self,
        attributes: list[_Attribute],
        entries: parser.Entries,
        length: int,
        place: parsed_rows.Place,
        options: parsed_rows.ReadOptions,
    ) -> None:
        self._attributes = attributes
        self._entries = entries
        self._length = length
        self._place = place
        self._missing = [*schema.MISSING_WORDS, *options.missing_words()]
        self._order = np.argsort(entries.columns, kind="stable")
        self._bounds = np.searchsorted(entries.columns[self._order], range(len(attributes) + 1))

    def __getitem__(self, column: int) -> pa.Array:
        attribute = self._attributes[column]
        own = self._order[self._bounds[column] : self._bounds[column + 1]]
        entry_of_row = np.full(self._length, -1)
        entry_of_row[self._entries.rows[own]] = own
        values = self._entries.text.take(pa.array(entry_of_row, mask=entry_of_row < 0))
        values = values.fill_null(attribute.default)
        is_present = pc.not_equal(values, "")
        if attribute.values:
            is_declared = pc.is_in(values, pa.array(attribute.values, pa.string()))
            wrong = pc.and_not(cells.clean(values, self._missing).is_valid(), is_declared)
            row = pc.index(wrong, True).as_py()
            if row >= 0:
                raise errors.InputError(
                    f"{self._place(row)}, column {attribute.name!r}: {values[row].as_py()[:60]!r} "
                    "is not one of its declared values."
                )
            is_present = pc.and_(is_present, is_declared)
        return pc.if_else(is_present, values, None)


def _remove_comments(lines: pa.Array) -> pa.Array:
    if not cells.matches(lines, "%").any():
        return lines
    return pc.replace_substring_regex(lines, rf"""^((?:{_QUOTED}|[^%'"])*?)\s*%.*""", r"\1")


def _split_off_weights(
    lines: pa.Array, place: parsed_rows.Place
) -> tuple[pa.Array, np.ndarray | None]:
    """Returns the lines without their weights in braces, and those weights."""
    if not (pc.any(pc.ends_with(lines, "}")).as_py() and cells.matches(lines, _WEIGHT).any()):
        return lines, None
    written = pc.struct_field(pc.extract_regex(lines, _WEIGHT), "weight").fill_null("1")
    return pc.replace_substring_regex(lines, _WEIGHT, r"\1"), cells.parse_numbers(
        written, place, ("?",)
    )


def _read_header(pieces: Iterator[text.Piece], name: str) -> tuple[list[_Attribute], text.Piece]:
    """Reads up to the @data line, and returns the attributes and the rest of that piece."""
    declarations: list[tuple[str, list[str]]] = []
    for piece in pieces:
        for number, line in enumerate(map(str.strip, piece.data.decode().split("\n"))):
            if line.lower().startswith("@data") and declarations:
                attributes = [_parse_attribute(" ".join(x), place) for place, x in declarations]
                return attributes, piece.drop_lines(number + 1)
            if not line or line.lower().startswith(("%", "@relation")):
                continue
            if line.startswith("@") or not declarations:
                declarations.append((piece.place(number), []))
            declarations[-1][1].append(line)
    raise errors.InputError(f"{name} has no @data line.")


def _parse_attribute(line: str, place: str) -> _Attribute:
    match = _ATTRIBUTE.fullmatch(line)
    if match:
        written_name, kind = match.groups()
        (name,) = _unquote(pa.array([written_name])).to_pylist()
        if kind.startswith("{") and "}" in kind:
            listed = pa.array([kind[1 : kind.rindex("}")]])
            if "," not in kind:
                listed = _insert_commas(listed)
            values = _unquote(_split_values(listed).flatten())
            return _Attribute(name, Kind.WORD, tuple(dict.fromkeys(values.to_pylist())))
        first_word = re.split(r"\W", kind)[0].lower()
        if first_word in _KINDS:
            return _Attribute(name, _KINDS[first_word])
    raise errors.InputError(
        f"{place}: {line[:60]!r} is not a numeric, nominal, string or date @attribute."
    )


def _split_values(lines: pa.Array) -> pa.Array:
    """Splits each line into a list of values. A comma at the end of a line adds none."""
    lines = pc.utf8_rtrim(lines, " \t")
    lines = pc.if_else(pc.ends_with(lines, ","), pc.utf8_slice_codeunits(lines, 0, -1), lines)
    if not cells.matches(lines, "['\"]").any():
        return pc.split_pattern(lines, ",")
    ended = pc.binary_join_element_wise(lines, ",", "")
    marked = pc.replace_substring_regex(
        ended, rf"((?:\d+\s+|\s*)(?:{_QUOTED})\s*|[^,]*),", rf"\1{_UNIT}"
    )
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), _UNIT)


def _insert_commas(lines: pa.Array) -> pa.Array:
    """Puts a comma after each value, where spaces or tabs may have stood."""
    return pc.replace_substring_regex(lines, rf"[\s,]*({_QUOTED}|[^\s,]+)[\s,]*", r"\1,")


def _unquote(values: pa.Array) -> pa.Array:
    """Removes padding, and the quotes and escapes of the values that are quoted."""
    values = pc.utf8_trim_whitespace(values)
    quoted = pc.or_(pc.starts_with(values, "'"), pc.starts_with(values, '"'))
    if not pc.any(quoted).as_py():
        return values
    inner = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), "\\\\", _UNIT)
    for letter, character in _ESCAPES.items():
        inner = pc.replace_substring(inner, f"\\{letter}", character)
    inner = pc.replace_substring(pc.replace_substring_regex(inner, r"\\(.)", r"\1"), _UNIT, "\\")
    return pc.if_else(quoted, inner, values)


def _parse_entries(lines: pa.Array, count: int, place: parsed_rows.Place) -> parser.Entries:
    """Finds the cells of dense rows, and of sparse rows in braces, for `count` attributes."""
    braced = cells.matches(lines, r"^\{.*\}$")
    lines = pc.if_else(braced, pc.utf8_slice_codeunits(lines, 1, -1), lines)
    lists = _split_values(lines)
    lacks_commas = ~braced & (np.asarray(pc.list_value_length(lists)) < count)
    if lacks_commas.any():
        lists = _split_values(pc.if_else(lacks_commas, _insert_commas(lines), lines))
    lengths = np.asarray(pc.list_value_length(lists))
    ragged = ~braced & (lengths != count)
    if ragged.any():
        row = int(ragged.argmax())
        raise errors.InputError(f"{place(row)} has {lengths[row]} values for {count} attributes.")
    rows = np.repeat(np.arange(len(lines)), lengths)
    row_starts = np.cumsum(lengths) - lengths
    entries = parser.Entries(rows, np.arange(len(rows)) - row_starts[rows], lists.flatten())
    if braced.any():
        entries = _parse_indices(entries, braced, count, place)
    values = pc.utf8_trim_whitespace(entries.text)
    is_unknown = pc.equal(values, "?")  # Only without quotes.
    return entries._replace(text=pc.if_else(is_unknown, "", _unquote(values)))


def _parse_indices(
    entries: parser.Entries, braced: np.ndarray, count: int, place: parsed_rows.Place
) -> parser.Entries:
    """Splits the `braced` rows' entries into a column's index and a value."""
    entries = entries.select(~braced[entries.rows] | cells.matches(entries.text, r"\S"))
    has_index = braced[entries.rows]
    parts = pc.extract_regex(entries.text, r"^\s*(?P<index>\d{1,9})\s+(?P<value>.*)")
    indices = np.asarray(pc.struct_field(parts, "index").fill_null(str(count)).cast(pa.int64()))
    values = pc.if_else(has_index, pc.struct_field(parts, "value"), entries.text)
    columns = np.where(has_index, indices, entries.columns)
    _, first_uses = np.unique(entries.rows * (count + 1) + columns, return_index=True)
    wrong = np.ones(len(columns), bool)
    wrong[first_uses] = False
    wrong |= columns >= count
    if wrong.any():
        entry = int(wrong.argmax())
        raise errors.InputError(
            f"{place(entries.rows[entry])}: {entries.text[entry].as_py()[:60].strip()!r} must be "
            f"an index below {count} that is new in its row, and a value."
        )
    return parser.Entries(entries.rows, columns, values)
