"""Weka's ARFF, with dense and sparse rows."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.features import columns
from rolling_regret.streams.formats import base, cells, table, text, times

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_KINDS = {"numeric": "number", "real": "number", "integer": "number"}
_KINDS |= {"string": "string", "date": "date"}
_UNIT = "\x1f"  # Stands in for the commas that separate values.
_WEIGHT = r"(?P<last>[^\s,])[\s,]*\{\s*(?P<weight>[\d.eE+-]+|\?)\s*\}$"
_WEIGHTS_NOTE = "Each row is weighted by its number in braces, or by 1 if it has none."
_IGNORED_NOTE = "Left out the rows' weights in braces."
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}


class _Attribute(NamedTuple):
    name: str
    kind: str
    values: tuple[str, ...] = ()


class _Cells(NamedTuple):
    """Every value that is written out, with its row and attribute."""

    rows: np.ndarray
    attributes: np.ndarray
    text: Any

    def where(self, chosen: np.ndarray) -> "_Cells":
        return _Cells(self.rows[chosen], self.attributes[chosen], self.text.filter(chosen))


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    layout = None
    for file in files:
        pieces = text.pieces(file, options)
        attributes, rest = _header(pieces, file.name, options.legacy)
        layout = layout or _Layout(attributes, options)
        if attributes != layout.attributes:
            raise errors.InputError(f"{file.name} does not have the first file's attributes.")
        for piece in itertools.chain([rest], pieces):
            lines = pc.utf8_trim_whitespace(cells.lines(piece.data))
            kept = np.flatnonzero(cells.matches(lines, "^[^%]"))
            if len(kept):
                yield layout.block(lines.take(kept), _placer(piece, kept))


def _placer(piece: text.Piece, lines: np.ndarray) -> Callable[[int], str]:
    return lambda row: piece.place(int(lines[row]))


def _header(
    pieces: Iterator[text.Piece], name: str, legacy: bool
) -> tuple[list[_Attribute], text.Piece]:
    declarations: list[tuple[str, list[str]]] = []
    for piece in pieces:
        for number, line in enumerate(map(str.strip, piece.data.decode().split("\n"))):
            if line.lower().startswith("@data") and declarations:
                found = [_attribute(" ".join(x), place, legacy) for place, x in declarations]
                return found, piece.after(number + 1)
            if not line or line.lower().startswith(("%", "@relation")):
                continue
            if line.startswith("@") or not declarations:
                declarations.append((piece.place(number), []))
            declarations[-1][1].append(line)
    raise errors.InputError(f"{name} has no @data line.")


def _attribute(line: str, place: str, legacy: bool) -> _Attribute:
    if match := _ATTRIBUTE.fullmatch(line):
        name, kind = _unquoted(pa.array([match[1]]), legacy)[0].as_py(), match[2]
        if kind.startswith("{") and "}" in kind:
            listed = pa.array([kind[1 : kind.rindex("}")]])
            listed = listed if "," in kind or legacy else _with_commas(listed)
            values = _unquoted(_split(listed).flatten(), legacy)
            return _Attribute(name, "nominal", tuple(dict.fromkeys(values.to_pylist())))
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


def _unquoted(values: Any, legacy: bool) -> Any:
    values = pc.utf8_trim_whitespace(values)
    quoted = pc.or_(pc.starts_with(values, "'"), pc.starts_with(values, '"'))
    if not pc.any(quoted).as_py():
        return values
    inner = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), "\\\\", _UNIT)
    for letter, character in () if legacy else _ESCAPES.items():
        inner = pc.replace_substring(inner, f"\\{letter}", character)
    inner = pc.replace_substring(pc.replace_substring_regex(inner, r"\\(.)", r"\1"), _UNIT, "\\")
    return pc.if_else(quoted, inner, values)


def _cells(lines: Any, count: int, place: Callable[[int], str], legacy: bool) -> _Cells:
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
    found = _Cells(rows, np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows], values)
    if braced.any():
        found = found.where(~braced[rows] | cells.matches(values, r"\S"))
        indexed = braced[found.rows]
        parts = pc.extract_regex(found.text, r"^\s*(?P<index>\d{1,9})\s+(?P<value>.*)")
        indices = np.asarray(pc.struct_field(parts, "index").fill_null(str(count)).cast(pa.int64()))
        values = pc.if_else(indexed, pc.struct_field(parts, "value"), found.text)
        attributes = np.where(indexed, indices, found.attributes)
        wrong = np.ones(len(attributes), bool)
        wrong[np.unique(found.rows * (count + 1) + attributes, return_index=True)[1]] = False
        if (wrong := wrong | (attributes >= count)).any():
            entry = int(wrong.argmax())
            raise errors.InputError(
                f"{place(found.rows[entry])}: {found.text[entry].as_py()[:60].strip()!r} must be "
                f"an index below {count} that is new in its row, and a value."
            )
        found = _Cells(found.rows, attributes, values)
    values = pc.utf8_trim_whitespace(found.text)
    unknown = pc.equal(values, "?")  # Only without quotes.
    return found._replace(text=pc.if_else(unknown, "", _unquoted(values, legacy)))


class _Layout:
    """Where each attribute goes: numbers into one matrix, and the others into word columns."""

    def __init__(self, attributes: list[_Attribute], options: blocks.Options) -> None:
        self.attributes, self._options = attributes, options
        names = [attribute.name for attribute in attributes]
        roles = table.roles(names, options)
        self._targets, self._weight, features, forced, self._time, self._logged, *_ = roles
        self._clock = times.Clock(names[self._time[0]]) if self._time else None
        for date in (i for i in self._targets if attributes[i].kind == "date"):
            raise errors.InputError(f"The label {names[date]!r} is a date. Set data.target.")
        kinds = ["string" if i in forced else each.kind for i, each in enumerate(attributes)]
        roles.check_numeric(names, lambda place: kinds[place] == "number")
        numbers = [i for i in features if kinds[i] == "number"]
        self._words = [i for i in features if kinds[i] in ("nominal", "string")]
        self._numeric_target = all(kinds[i] == "number" for i in self._targets)
        self._columns = np.full(len(names), -1)
        self._columns[numbers] = np.arange(len(numbers))
        self._width = len(numbers)
        self._schema = roles.schema(
            names,
            [table.left_out_note(names[i], "date") for i in features if kinds[i] == "date"],
            names=[names[i] for i in numbers],
            order=[names[i] for i in sorted(numbers + self._words)],
            asked=[names[i] for i in self._words if i in forced],
            quantity=self._numeric_target and not options.legacy,
        )
        self._unchecked_dates = [i for i in features if kinds[i] == "date"]

    def block(self, lines: Any, place: Callable[[int], str]) -> blocks.ParsedRows:
        if cells.matches(lines, "%").any():
            lines = pc.replace_substring_regex(
                lines, rf"""^((?:{_QUOTED}|[^%'"])*?)\s*%.*""", r"\1"
            )
        lines, weights = self._without_weights(lines, place)
        found, count = _cells(lines, len(self.attributes), place, self._options.legacy), len(lines)
        numeric = found.where(self._columns[found.attributes] >= 0)
        entries = (self._numbers(numeric, place), (numeric.rows, self._columns[numeric.attributes]))
        numbers = sparse.csr_array(entries, shape=(count, self._width))
        order = np.argsort(found.attributes, kind="stable")
        bounds = np.searchsorted(found.attributes[order], np.arange(len(self.attributes) + 1))

        def column(attribute: int) -> _Cells:
            own = order[bounds[attribute] : bounds[attribute + 1]]
            return _Cells(found.rows[own], found.attributes[own], found.text.take(own))

        def words(attribute: int) -> columns.Words:
            return self._as_words(self.attributes[attribute], column(attribute), count, place)

        def quantities(attribute: int) -> np.ndarray:
            values, own = np.zeros(count), column(attribute)
            values[own.rows] = self._numbers(own, place)
            return values

        while self._unchecked_dates:
            dates = self._unchecked_dates.pop()
            self._schema.notes.extend(
                times.order_notes(self.attributes[dates].name, column(dates).text)
            )
        labels: np.ndarray | columns.Words = np.full(count, np.nan)
        if self._schema.outputs:
            labels = np.column_stack(list(map(quantities, self._targets)))
        elif self._targets:
            labels = (quantities if self._numeric_target else words)(self._targets[0])
        asides = list(map(quantities, self._logged))
        if self._clock:
            written = [column(i) for i in self._time]
            if any(len(x.rows) < count for x in written):
                raise errors.InputError(f"{place(0)} or a later row leaves out its time.")
            asides.insert(0, self._clock.seconds([x.text for x in written], place))
            self._schema.time_forms[:] = self._clock.forms
        return blocks.ParsedRows(
            self._schema,
            numbers.toarray() if numbers.nnz == count * self._width else numbers,
            labels,
            {self.attributes[i].name: words(i) for i in self._words},
            place,
            quantities(self._weight[0]) if self._weight else weights,
            np.column_stack(asides) if asides else None,
        )

    def _without_weights(
        self, lines: Any, place: Callable[[int], str]
    ) -> tuple[Any, np.ndarray | None]:
        """The lines without their weights in braces, and those weights if they are used."""
        if not (pc.any(pc.ends_with(lines, "}")).as_py() and cells.matches(lines, _WEIGHT).any()):
            return lines, None
        used = not (self._weight or self._options.legacy)
        if (note := _WEIGHTS_NOTE if used else _IGNORED_NOTE) not in self._schema.notes:
            self._schema.notes.append(note)
        written = pc.struct_field(pc.extract_regex(lines, _WEIGHT), "weight").fill_null("1")
        weights = cells.numbers(written, place, ("?",)) if used else None
        return pc.replace_substring_regex(lines, _WEIGHT, r"\1"), weights

    def _numbers(self, found: _Cells, place: Callable[[int], str]) -> np.ndarray:
        def where(entry: int) -> str:
            name = self.attributes[found.attributes[entry]].name
            return f"{place(found.rows[entry])}, column {name!r}"

        return cells.numbers(found.text, where, self._options.missing_words())

    def _as_words(
        self, attribute: _Attribute, found: _Cells, count: int, place: Callable[[int], str]
    ) -> columns.Words:
        known = pa.array(attribute.values or ["0"], pa.string())
        absent = cells.matches(found.text, r"^\??$" if self._options.legacy else "^$")
        if self._options.missing:
            absent |= np.asarray(cells.cleaned(found.text, self._options.missing_words()).is_null())
        if not attribute.values:
            known = pc.unique(pa.concat_arrays([known, found.text]))
        places = np.asarray(pc.index_in(found.text, known).fill_null(-1))
        if (
            wrong := (places < 0) & ~absent & np.asarray(cells.cleaned(found.text).is_valid())
        ).any():
            entry = int(wrong.argmax())
            raise errors.InputError(
                f"{place(found.rows[entry])}, column {attribute.name!r}: "
                f"{found.text[entry].as_py()[:60]!r} is not one of its declared values."
            )
        codes = np.zeros(count, np.int32)  # A sparse row leaves out a nominal's first value.
        codes[found.rows] = np.where(absent, -1, places)
        used, renumbered = np.unique(np.append(codes, -1), return_inverse=True)
        return columns.Words(renumbered[:-1] - 1, known.take(used[1:]).to_pylist())


def _recognises(preview: base.Preview) -> bool:
    return any(x.lstrip().lower().startswith(("@relation", "@attribute")) for x in preview.lines)


FORMAT = base.Format(("arff",), _recognises, read, text=True)
