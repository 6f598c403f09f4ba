"""Text files as pieces of whole UTF-8 lines, whatever their encoding and line ends."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data.readers import inputs, parsed_rows

PIECE_BYTES = 2**21
_NOT_ASCII = re.compile(rb"[\x80-\xff].*")


class Piece(NamedTuple):
    """Whole lines, each ending in a line feed, and the number of the first."""

    name: str
    line: int
    data: bytes

    def place(self, lines_in: int) -> str:
        """Names the line that follows so many of the piece's, for a message."""
        return f"{self.name}, line {self.line + lines_in:,}"

    def place_among(self, lines: np.ndarray) -> parsed_rows.Place:
        """Returns a function that names the rows, given the line that each stands on."""
        return lambda row: self.place(int(lines[row]))

    def drop_lines(self, lines: int) -> "Piece":
        """Returns the piece without its first lines."""
        return Piece(self.name, self.line + lines, self.data.split(b"\n", lines)[-1])


def read_pieces(
    file: inputs.Input, options: parsed_rows.ReadOptions, longest_line: int | None = None
) -> Iterator[Piece]:
    """Yields the file's text, after `options.skip_rows` lines."""
    for piece in _cut_into_pieces(file, options, longest_line or parsed_rows.LONGEST_LINE):
        zero = piece.data.find(0)
        if zero >= 0:
            place = piece.place(piece.data.count(b"\n", 0, zero))
            raise errors.InputError(
                f"{place} has a zero byte: the file is damaged, is not text, or needs "
                "data.encoding."
            )
        skipped = options.skip_rows + 1 - piece.line
        if skipped > 0:
            piece = piece.drop_lines(skipped)
        if piece.data:
            yield piece


def _cut_into_pieces(
    file: inputs.Input, options: parsed_rows.ReadOptions, longest_line: int
) -> Iterator[Piece]:
    with file.open() as stream:
        line = 1
        held = bytearray()
        try:
            for data in _unify_line_ends(_read_utf8(stream, options)):
                if len(held) + len(data.partition(b"\n")[0]) > longest_line:
                    raise errors.InputError(
                        f"{file.name}, line {line:,} is longer than the limit of "
                        f"{longest_line >> 20} MB."
                    )
                end = data.rfind(b"\n") + 1
                if end:
                    piece = Piece(file.name, line, bytes(held) + data[:end])
                    held.clear()
                    line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                    yield piece
                held += data[end:]
        except UnicodeDecodeError as error:
            line += max(error.object.count(end, 0, error.start) for end in b"\n\r")
            raise errors.InputError(
                f"{file.name}, line {line:,} has the byte {error.object[error.start]:#04x}, which "
                "does not fit the file's encoding. Correct it, or set data.encoding (such as "
                "utf-8, cp1252 or shift_jis)."
            ) from error
        except UnicodeError as error:
            raise errors.InputError(f"{file.name} does not fit data.encoding: {error}.") from error
        if held.strip(b"\x1a"):  # DOS marked the end of a file.
            yield Piece(file.name, line, bytes(held) + b"\n")
        elif line == 1:
            raise errors.InputError(f"{file.name} is empty.")


def detect_encoding(data: bytes, options: parsed_rows.ReadOptions) -> str:
    """Tells Unicode by its first bytes, or Windows-1252 if a line beyond ASCII is no UTF-8."""
    if options.encoding:
        return options.encoding
    # Libraries that detect encodings are made for prose, and take some UTF-8 tables for Windows'.
    unicode = json.detect_encoding(data)
    line = _NOT_ASCII.search(data)
    if unicode == "utf-8" and line and "\ufffd" in line[0].decode(errors="replace"):
        return "cp1252"
    return unicode


def _read_utf8(stream: inputs.Readable, options: parsed_rows.ReadOptions) -> Iterator[bytes]:
    """Yields the bytes as UTF-8. The encoding is not settled while all are ASCII."""
    parts = iter(functools.partial(stream.read, PIECE_BYTES), b"")
    for data in parts:
        if options.encoding or not data.isascii() or 0 in data:
            break
        yield data
    else:
        return
    if not data.endswith(b"\n"):  # A character may have been cut.
        data += next(parts, b"")
    text = codecs.iterdecode(itertools.chain([data], parts), detect_encoding(data, options))
    yield from (part.removeprefix("\ufeff").encode(errors="replace") for part in text)


def _unify_line_ends(parts: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for part in parts:
        data = part.removeprefix(b"\n") if after_return else part
        after_return = part.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield data
