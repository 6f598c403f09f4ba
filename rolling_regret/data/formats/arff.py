"""Weka's ARFF, with dense and sparse rows."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolling_regret._core import errors
from rolling_regret.data import schema
from rolling_regret.data.formats import text
from rolling_regret.data.readers import blocks, cells, inputs, parser, roles

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_KINDS = {"numeric": "number", "real": "number", "integer": "number"}
_KINDS |= {"string": "word", "date": "date"}
_UNIT = "\x1f"  # Stands in for the commas that separate values.
_WEIGHT = r"(?P<last>[^\s,])[\s,]*\{\s*(?P<weight>[\d.eE+-]+|\?)\s*\}$"
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}


class _Attribute(NamedTuple):
    name: str
    kind: str
    values: tuple[str, ...] = ()


def batches(files: Sequence[inputs.Input], options: blocks.ReadOptions) -> Iterator[parser.Batch]:
    first = None
    for file in files:
        pieces = text.pieces(file, options)
        attributes, rest = _header(pieces, file.name)
        if attributes != (first := first or attributes):
            raise errors.InputError(f"{file.name} does not have the first file's attributes.")
        names = [attribute.name for attribute in attributes]
        declared = roles.Declarations(
            has_nulls=True, exact_words=True, kinds=[x.kind for x in attributes]
        )
        for piece in itertools.chain([rest], pieces):
            lines = pc.utf8_trim_whitespace(cells.lines(piece.data))
            if len(kept := np.flatnonzero(cells.matches(lines, "^[^%]"))):
                place = _placer(piece, kept)
                lines, weights = _without_weights(_without_comments(lines.take(kept)), place)
                entries = _entries(lines, len(attributes), place)
                columns = _Columns(attributes, entries, len(lines), place, options)
                is_sparse = len(entries.rows) < len(lines) * len(attributes)
                batch = parser.Batch(file.name, len(lines), names, columns, place, declared)
                yield batch._replace(entries=entries if is_sparse else None, weights=weights)


class _Columns:
    """Each attribute's Arrow column, made only if it is asked for: sparse rows have thousands."""

    def __init__(
        self,
        attributes: list[_Attribute],
        entries: parser.Entries,
        length: int,
        place: parser.Place,
        options: blocks.ReadOptions,
    ) -> None:
        self._attributes, self._entries, self._length = attributes, entries, length
        self._place, self._missing = place, [*schema.MISSING_WORDS, *options.missing_words()]
        self._order = np.argsort(entries.columns, kind="stable")
        self._bounds = np.searchsorted(entries.columns[self._order], range(len(attributes) + 1))

    def __getitem__(self, column: int) -> Any:
        name, kind, declared = self._attributes[column]
        own = self._order[self._bounds[column] : self._bounds[column + 1]]
        places = np.full(self._length, -1)
        places[self._entries.rows[own]] = own
        values = self._entries.text.take(pa.array(places, mask=places < 0))
        # A sparse row leaves out zeros, and a nominal attribute's first value.
        values = values.fill_null("" if kind == "date" else next(iter(declared), "0"))
        known = pc.is_in(values, pa.array(declared, pa.string())) if declared else True
        if declared:
            wrong = pc.and_not(cells.cleaned(values, self._missing).is_valid(), known)
            if (row := pc.index(wrong, True).as_py()) >= 0:
                raise errors.InputError(
                    f"{self._place(row)}, column {name!r}: {values[row].as_py()[:60]!r} is not one "
                    "of its declared values."
                )
        return pc.if_else(pc.and_(pc.not_equal(values, ""), known), values, None)


def _without_comments(lines: Any) -> Any:
    if not cells.matches(lines, "%").any():
        return lines
    return pc.replace_substring_regex(lines, rf"""^((?:{_QUOTED}|[^%'"])*?)\s*%.*""", r"\1")


def _without_weights(lines: Any, place: parser.Place) -> tuple[Any, np.ndarray | None]:
    """The lines without their weights in braces, and those weights."""
    if not (pc.any(pc.ends_with(lines, "}")).as_py() and cells.matches(lines, _WEIGHT).any()):
        return lines, None
    written = pc.struct_field(pc.extract_regex(lines, _WEIGHT), "weight").fill_null("1")
    return pc.replace_substring_regex(lines, _WEIGHT, r"\1"), cells.numbers(written, place, ("?",))


def _placer(piece: text.Piece, lines: np.ndarray) -> Callable[[int], str]:
    return lambda row: piece.place(int(lines[row]))


def _header(pieces: Iterator[text.Piece], name: str) -> tuple[list[_Attribute], text.Piece]:
    declarations: list[tuple[str, list[str]]] = []
    for piece in pieces:
        for number, line in enumerate(map(str.strip, piece.data.decode().split("\n"))):
            if line.lower().startswith("@data") and declarations:
                found = [_attribute(" ".join(x), place) for place, x in declarations]
                return found, piece.after(number + 1)
            if not line or line.lower().startswith(("%", "@relation")):
                continue
            if line.startswith("@") or not declarations:
                declarations.append((piece.place(number), []))
            declarations[-1][1].append(line)
    raise errors.InputError(f"{name} has no @data line.")


def _attribute(line: str, place: str) -> _Attribute:
    if match := _ATTRIBUTE.fullmatch(line):
        name, kind = _unquoted(pa.array([match[1]]))[0].as_py(), match[2]
        if kind.startswith("{") and "}" in kind:
            listed = pa.array([kind[1 : kind.rindex("}")]])
            listed = listed if "," in kind else _with_commas(listed)
            values = _unquoted(_split(listed).flatten())
            return _Attribute(name, "word", tuple(dict.fromkeys(values.to_pylist())))
        if (word := re.split(r"\W", kind)[0].lower()) in _KINDS:
            return _Attribute(name, _KINDS[word])
    raise errors.InputError(
        f"{place}: {line[:60]!r} is not a numeric, nominal, string or date @attribute."
    )


def _split(lines: Any) -> Any:
    """Each line's values, as a list. A comma at the end of a line adds none."""
    lines = pc.utf8_rtrim(lines, " \t")
    lines = pc.if_else(pc.ends_with(lines, ","), pc.utf8_slice_codeunits(lines, 0, -1), lines)
    if not cells.matches(lines, "['\"]").any():
        return pc.split_pattern(lines, ",")
    ended = pc.binary_join_element_wise(lines, ",", "")
    marked = pc.replace_substring_regex(
        ended, rf"((?:\d+\s+|\s*)(?:{_QUOTED})\s*|[^,]*),", rf"\1{_UNIT}"
    )
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), _UNIT)


def _with_commas(lines: Any) -> Any:
    """With a comma after each value, where spaces or tabs may have stood."""
    return pc.replace_substring_regex(lines, rf"[\s,]*({_QUOTED}|[^\s,]+)[\s,]*", r"\1,")


def _unquoted(values: Any) -> Any:
    values = pc.utf8_trim_whitespace(values)
    quoted = pc.or_(pc.starts_with(values, "'"), pc.starts_with(values, '"'))
    if not pc.any(quoted).as_py():
        return values
    inner = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), "\\\\", _UNIT)
    for letter, character in _ESCAPES.items():
        inner = pc.replace_substring(inner, f"\\{letter}", character)
    inner = pc.replace_substring(pc.replace_substring_regex(inner, r"\\(.)", r"\1"), _UNIT, "\\")
    return pc.if_else(quoted, inner, values)


def _entries(lines: Any, count: int, place: Callable[[int], str]) -> parser.Entries:
    braced = cells.matches(lines, r"^\{.*\}$")
    lines = pc.if_else(braced, pc.utf8_slice_codeunits(lines, 1, -1), lines)
    lists = _split(lines)
    if (spaced := ~braced & (np.asarray(pc.list_value_length(lists)) < count)).any():
        lists = _split(pc.if_else(spaced, _with_commas(lines), lines))
    lengths, values = np.asarray(pc.list_value_length(lists)), lists.flatten()
    if (ragged := ~braced & (lengths != count)).any():
        row = int(ragged.argmax())
        raise errors.InputError(f"{place(row)} has {lengths[row]} values for {count} attributes.")
    rows = np.repeat(np.arange(len(lines)), lengths)
    found = parser.Entries(
        rows, np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows], values
    )
    if braced.any():
        found = found.where(~braced[rows] | cells.matches(values, r"\S"))
        indexed = braced[found.rows]
        parts = pc.extract_regex(found.text, r"^\s*(?P<index>\d{1,9})\s+(?P<value>.*)")
        indices = np.asarray(pc.struct_field(parts, "index").fill_null(str(count)).cast(pa.int64()))
        values = pc.if_else(indexed, pc.struct_field(parts, "value"), found.text)
        attributes = np.where(indexed, indices, found.columns)
        wrong = np.ones(len(attributes), bool)
        wrong[np.unique(found.rows * (count + 1) + attributes, return_index=True)[1]] = False
        if (wrong := wrong | (attributes >= count)).any():
            entry = int(wrong.argmax())
            raise errors.InputError(
                f"{place(found.rows[entry])}: {found.text[entry].as_py()[:60].strip()!r} must be "
                f"an index below {count} that is new in its row, and a value."
            )
        found = parser.Entries(found.rows, attributes, values)
    values = pc.utf8_trim_whitespace(found.text)
    unknown = pc.equal(values, "?")  # Only without quotes.
    return found._replace(text=pc.if_else(unknown, "", _unquoted(values)))
