"""Text files as pieces of whole UTF-8 lines, whatever their encoding and line ends."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import errors
from rolling_regret.streams import blocks, inputs

PIECE_BYTES = 2**21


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


def pieces(file: inputs.Input) -> Iterator[Piece]:
    """The file's text. It is UTF-8, UTF-16 or UTF-32, or else taken as Windows-1252."""
    with file.open() as stream:
        line, held = 1, bytearray()
        for data in _with_line_feeds(_narrowed(stream)):
            end = data.rfind(b"\n") + 1
            if end:
                piece = _as_utf8(Piece(file.name, line, bytes(held) + data[:end]))
                held.clear()
                line += int(np.count_nonzero(np.frombuffer(piece.data, np.uint8) == ord("\n")))
                yield piece
            held += data[end:]
            if len(held) > blocks.LONGEST_LINE:
                raise errors.InputError(
                    f"{file.name}, line {line:,} is longer than the limit of "
                    f"{blocks.LONGEST_LINE >> 20} MB."
                )
        if held.strip(b"\x1a"):  # DOS marked the end of a file.
            yield _as_utf8(Piece(file.name, line, bytes(held) + b"\n"))
        elif line == 1:
            raise errors.InputError(f"{file.name} is empty.")


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if the first bytes show it."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros, letters in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if len(head) >= 8 and not any(head[zeros:8:2]) and all(head[letters:8:2]):
            return encoding
    return None


def _narrowed(stream: Any) -> Iterator[bytes]:
    data = stream.read(PIECE_BYTES)
    encoding = wide_encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    data = data.removeprefix(codecs.BOM_UTF8)
    while data:
        yield decoder.decode(data).encode() if decoder else data
        data = stream.read(PIECE_BYTES)
    if decoder:
        decoder.decode(b"", final=True)


def _with_line_feeds(parts: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for part in parts:
        data = part.removeprefix(b"\n") if after_return else part
        after_return = part.endswith(b"\r")
        yield data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _as_utf8(piece: Piece) -> Piece:
    data = piece.data
    if (zero := data.find(0)) >= 0:
        place = piece.place(data.count(b"\n", 0, zero))
        raise errors.InputError(f"{place} has a zero byte: the file is damaged, or is not text.")
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            return piece._replace(data=data.decode("cp1252", "replace").encode())
    return piece
