"""Text files as pieces of whole UTF-8 lines, whatever their encoding and line ends."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data.readers import blocks, inputs

PIECE_BYTES = 2**21
_NOT_ASCII = re.compile(rb"[\x80-\xff].*")


class Piece(NamedTuple):
    """Whole lines, each ending in a line feed, and the number of the first."""

    name: str
    line: int
    data: bytes

    def place(self, lines_in: int) -> str:
        return f"{self.name}, line {self.line + lines_in:,}"

    def after(self, lines: int) -> "Piece":
        """Without its first lines."""
        return Piece(self.name, self.line + lines, self.data.split(b"\n", lines)[-1])


def pieces(
    file: inputs.Input, options: blocks.ReadOptions, longest_line: int | None = None
) -> Iterator[Piece]:
    """The file's text, after `options.skip_rows` lines."""
    for piece in _all_pieces(file, options, longest_line or blocks.LONGEST_LINE):
        if (zero := piece.data.find(0)) >= 0:
            place = piece.place(piece.data.count(b"\n", 0, zero))
            raise errors.InputError(
                f"{place} has a zero byte: the file is damaged, is not text, or needs "
                "data.encoding."
            )
        skipped = options.skip_rows + 1 - piece.line
        if (piece := piece.after(skipped) if skipped > 0 else piece).data:
            yield piece


def _all_pieces(
    file: inputs.Input, options: blocks.ReadOptions, longest_line: int
) -> Iterator[Piece]:
    with file.open() as stream:
        line, held = 1, bytearray()
        try:
            for data in _with_line_feeds(_as_utf8(stream, options)):
                if len(held) + len(data.partition(b"\n")[0]) > longest_line:
                    raise errors.InputError(
                        f"{file.name}, line {line:,} is longer than the limit of "
                        f"{longest_line >> 20} MB."
                    )
                if end := data.rfind(b"\n") + 1:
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


def encoding_of(data: bytes, options: blocks.ReadOptions) -> str:
    """Unicode, by its first bytes; but Windows-1252 if the first line beyond ASCII is no UTF-8."""
    unicode, line = json.detect_encoding(data), _NOT_ASCII.search(data)
    # Libraries that detect encodings are made for prose, and take some UTF-8 tables for Windows'.
    is_windows = unicode == "utf-8" and line and "\ufffd" in line[0].decode(errors="replace")
    return options.encoding or ("cp1252" if is_windows else unicode)


def _as_utf8(stream: Any, options: blocks.ReadOptions) -> Iterator[bytes]:
    parts = iter(functools.partial(stream.read, PIECE_BYTES), b"")
    for data in parts:
        if options.encoding or not data.isascii() or 0 in data:
            break
        yield data
    else:
        return
    if not data.endswith(b"\n"):  # A character may have been cut.
        data += next(parts, b"")
    text = codecs.iterdecode(itertools.chain([data], parts), encoding_of(data, options))
    yield from (part.removeprefix("\ufeff").encode(errors="replace") for part in text)


def _with_line_feeds(parts: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for part in parts:
        data = part.removeprefix(b"\n") if after_return else part
        after_return = part.endswith(b"\r")
        yield data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
