"""LIBSVM and svmlight: `label [qid:n] index:value ... [# comment]`.

NumPy finds the tokens of a whole piece at once, and Arrow converts them as one column.

In Yahoo's user-targeting layout, `index:value ...<TAB>label:sign ...`, both count from 1.
A label's sign is +1 or -1, and its absence is a third class, 0.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from rolling_regret._core import errors
from rolling_regret.data import words as words_lib
from rolling_regret.data.columns import Kind
from rolling_regret.data.formats import text
from rolling_regret.data.readers import cells, inputs, parsed_rows

_COLON, _SPACE, _LINE_FEED = b": \n"
_SEPARATORS = bytes([*range(_SPACE + 1), _COLON])
_COUNTS = re.compile(rb"\d+ \d+ \d+ *\n")
WITH_AMOUNT = r"^([^;]+);[-+\d.eE]+$"
_YAHOO_LINE = r"^[^\t]*(\t *(\d+:[+-]?1(\.0*)?( +|\s*$))*\s*)?$"


class SparseLines(NamedTuple):
    """A piece's entries, its labels as text (null where absent), and each row's place."""

    numbers: sparse.csr_array
    labels: pa.Array
    place: parsed_rows.Place


def read(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Reads LIBSVM files, whose rows may have several labels if `options.target` picks one."""
    options.refuse_column_names()
    if options.target is not None and options.has_target:
        return _read_one_of_several_labels(files, options, options.target)
    return _read_single_labels(files, options)


def _read_lines(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[SparseLines]:
    missing = options.missing_words()
    for file in files:
        for piece in text.read_pieces(file, options):
            if piece.line == 1 and _COUNTS.match(piece.data):  # Of rows, features and labels.
                piece = piece.drop_lines(1)
            lines = parse(piece, missing)
            if len(lines.labels):
                yield lines


def _read_single_labels(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Reads rows with one label each. The first rows settle whether those are words."""
    name = "label" if options.target is None else f"label {options.target}"
    header = parsed_rows.Header(name, indexed=True)
    missing = options.missing_words(label=True)
    for number, lines in enumerate(_read_lines(files, options)):
        labels = lines.labels
        _refuse_several_labels(labels, lines.place)
        if number == 0:
            has_amounts = cells.matches(labels, WITH_AMOUNT).all()
            if has_amounts:
                header.notes.append("Left out the number after each label's semicolon.")
        if has_amounts:
            labels = pc.replace_substring_regex(labels, WITH_AMOUNT, r"\1")
        if number == 0:
            are_words = cells.guess_kind(labels, missing) in (Kind.WORD, Kind.DATE)
        values: np.ndarray | words_lib.Words
        if are_words:
            values = cells.parse_words(labels, missing)
        else:
            values = cells.parse_numbers(labels, _place_label(lines.place), missing)
        yield parsed_rows.ParsedRows(header, lines.numbers, values, place=lines.place)


def _read_one_of_several_labels(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions, target: str
) -> Iterator[parsed_rows.ParsedRows]:
    """Labels each row 1 if `target` is among its labels, and otherwise 0."""
    header = parsed_rows.Header(f"label {target}", indexed=True)
    is_anywhere = False
    for lines in _read_lines(files, options):
        has_target = cells.matches(lines.labels, rf"(^|,){re.escape(target)}(,|$)")
        is_anywhere |= bool(has_target.any())
        labels = has_target.astype(np.float64)
        yield parsed_rows.ParsedRows(header, lines.numbers, labels, place=lines.place)
    if not is_anywhere:
        raise errors.InputError(f"data.target: no row of {files[0].name} has the label {target!r}.")


def parse(piece: text.Piece, missing: Sequence[str]) -> SparseLines:
    """Parses the rows of a piece. Blank lines and comments make none."""
    data = piece.data
    if b"#" in data:
        data = re.sub(rb"#[^\n]*", b"", data)
    if b"q" in data:
        data = re.sub(rb"qid:\S*", b"", data)
    return _parse_tokens(piece, b"\n" + data, missing, repaired=False)


def _parse_tokens(
    piece: text.Piece, data: bytes, missing: Sequence[str], repaired: bool
) -> SparseLines:
    """Parses `data`, which begins with a line feed. If it is malformed, one repair is tried."""
    raw = np.frombuffer(data, np.uint8)
    is_colon = raw == _COLON
    between = (raw <= _SPACE) | is_colon
    edges = np.flatnonzero(between[1:] != between[:-1])
    before = edges[0::2]  # The byte before each token.
    last = edges[1::2]  # Each token's last byte.
    is_index = is_colon[1:].take(last)
    is_value = is_colon.take(before)
    line_tokens = np.searchsorted(before, np.flatnonzero(raw == _LINE_FEED))
    lines = np.flatnonzero(np.diff(line_tokens))
    firsts = line_tokens[lines]
    labelled = ~(is_index[firsts] | is_value[firsts])
    pairs = np.count_nonzero(is_index)
    if not (
        pairs == np.count_nonzero(is_colon) == np.count_nonzero(is_value)
        and len(before) == 2 * pairs + np.count_nonzero(labelled)
        and not (is_index & is_value).any()
    ):
        if repaired:
            raise _explain_bad_token(piece, data)
        # An index with nothing after its colon is a missing value; labels may be "1, 2".
        data = re.sub(rb", +(?=[^\s:]+\s)", b",", re.sub(rb":(?=\s)", b":nan", data))
        return _parse_tokens(piece, data, missing, repaired=True)

    offsets = np.zeros(len(before) + 1, np.int32)
    np.cumsum(last - before, out=offsets[1:])
    buffers = [pa.py_buffer(offsets), pa.py_buffer(data.translate(None, _SEPARATORS))]
    tokens = pa.Array.from_buffers(pa.string(), len(before), [None, *buffers])
    in_pair = is_index | is_value
    validity = pa.py_buffer(np.packbits(in_pair, bitorder="little"))
    entries = pa.Array.from_buffers(pa.string(), len(before), [validity, *buffers])

    place = piece.place_among(lines)

    def token_place(token: int) -> str:
        row = int(np.searchsorted(firsts, token, side="right")) - 1
        if is_value[token]:
            return f"{place(row)}, index {tokens[token - 1].as_py()[:20]}"
        return place(row)

    numbers = cells.parse_numbers(entries, token_place, missing)[in_pair]
    indptr = np.append(firsts - np.cumsum(labelled) + labelled, 2 * pairs) // 2
    labels = pc.take(tokens, pa.array(firsts, mask=~labelled))
    return SparseLines(
        _make_matrix(numbers[0::2], numbers[1::2].copy(), indptr, place), labels, place
    )


def _make_matrix(
    indices: np.ndarray, values: np.ndarray, indptr: np.ndarray, place: parsed_rows.Place
) -> sparse.csr_array:
    """Makes a CSR array from indices that are yet to be checked and sorted."""

    def refuse(wrong: np.ndarray, indices: np.ndarray, why: str) -> None:
        if wrong.any():
            entry = int(wrong.argmax())
            row = int(np.searchsorted(indptr, entry, side="right")) - 1
            raise errors.InputError(f"{place(row)}: the index {indices[entry]:.15g} {why}.")

    with np.errstate(invalid="ignore"):
        whole = indices.astype(np.int32)
    width = int(whole.max(initial=0)) + 1
    if (whole != indices).any() or whole.min(initial=0) < 0 or width > parsed_rows.MAX_FEATURES + 1:
        limit = f"is above the limit of {parsed_rows.MAX_FEATURES:,} features"
        refuse(indices > parsed_rows.MAX_FEATURES, indices, limit)
        refuse((whole != indices) | (whole < 0), indices, "is not a whole number from 0")
    result = sparse.csr_array((values, whole, indptr.astype(np.int32)), (len(indptr) - 1, width))
    if not result.has_canonical_format:
        result.sort_indices()
        rows = np.repeat(np.arange(result.shape[0]), np.diff(indptr))
        refuse(
            (np.diff(result.indices) == 0) & (np.diff(rows) == 0), result.indices, "occurs twice"
        )
    return result


def _explain_bad_token(piece: text.Piece, data: bytes) -> Exception:
    for number, line in enumerate(data[1:].split(b"\n")):
        for position, token in enumerate(re.findall(rb"[^\0- ]+", line)):
            if not re.fullmatch(rb"[^:]+:[^:]+" if position else rb"[^:]+(:[^:]+)?", token):
                shown = token[:60].decode(errors="replace")
                return errors.InputError(f"{piece.place(number)}: {shown!r} is not index:value.")
    return errors.InputError(f"{piece.place(0)} or a later one is not in LIBSVM format.")


def _place_label(place: parsed_rows.Place) -> parsed_rows.Place:
    return lambda row: f"{place(row)}, label"


def _refuse_several_labels(labels: pa.Array, place: parsed_rows.Place) -> None:
    several = cells.matches(labels, ",")
    if several.any():
        row = int(several.argmax())
        example = words_lib.sort_words(labels[row].as_py().split(","))[0]
        raise errors.InputError(
            f"{place(row)} has several labels, {labels[row].as_py()[:60]}. Pick one to predict, "
            f"present or absent, with data.target (such as --config.data.target={example[:20]})."
        )


def read_yahoo(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Reads Yahoo's user-targeting files, for the label that `options.target` numbers."""
    options.refuse_column_names()
    if not (options.target or "").isdecimal():
        raise errors.InputError(
            f"{files[0].name} has many labels per row. Pick one by its number, from 1, with "
            "data.target (such as --config.data.target=1)."
        )
    label = int(options.target or "")
    header = parsed_rows.Header(f"label {label}", indexed=True)
    for file in files:
        for piece in text.read_pieces(file, options):
            lines = cells.split_lines(piece.data)
            wrong = ~cells.matches(lines, _YAHOO_LINE)
            if wrong.any():
                raise errors.InputError(
                    f"{piece.place(int(wrong.argmax()))}: after the tab there must be only "
                    "label:1 and label:-1."
                )
            # Each line is rewritten as LIBSVM, with the label's sign in front.
            signs = pc.struct_field(pc.extract_regex(lines, rf"\t(?:.* )?{label}:(?P<s>\S+)"), "s")
            signs = pc.if_else(cells.matches(lines, r"^ *(#|$)"), "", signs.fill_null("0"))
            rows = pc.binary_join_element_wise(
                signs, pc.replace_substring_regex(lines, r"\t.*", ""), "\n", " "
            )
            data = rows.buffers()[2].to_pybytes()[: pc.sum(pc.binary_length(rows)).as_py()]
            parsed = parse(piece._replace(data=data), options.missing_words())
            labels = cells.parse_numbers(parsed.labels, parsed.place)
            yield parsed_rows.ParsedRows(header, parsed.numbers, labels, place=parsed.place)
