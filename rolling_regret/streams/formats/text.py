"""Text files as pieces of whole UTF-8 lines, whatever their encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs

PIECE_BYTES = 2**21
_SAMPLE_BYTES = 2**12
_NOT_ASCII = re.compile(rb"[\x80-\xff][^\r\n]{0,%d}[\x80-\xbf]{0,3}" % _SAMPLE_BYTES)
# Letters in UTF-8 that make no sense as Windows-1252.
_UTF8_LETTERS = re.compile(rb"[\xc3\xd0][\x80-\xbf]|\xe2\x80|([\xe0-\xef][\x80-\xbf]{2}){2}")
_WIDE = re.compile(rb"\xff\xfe|\xfe\xff|[^\0]?\0")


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
    file: inputs.Input, options: blocks.Options, longest_line: int | None = None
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


def guess_encoding(data: bytes, *, at_start: bool = True) -> str | None:
    """The encoding of text that has only ASCII before `data`. None if that is ASCII too.

    The first line with other letters decides, so that a bad byte further on is found as such.
    """
    if at_start and _WIDE.match(data):
        sample = data[: min(len(data) // 4 * 4, _SAMPLE_BYTES)]
        candidates = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
    elif not data.isascii() and (found := _NOT_ASCII.search(data)):
        sample, candidates = found[0], ["utf_8", "cp1252"]
    else:
        return None
    # Tables look like noise to a measure made for prose, so no amount of it rules an encoding out.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=np.inf, preemptive_behaviour=False
    )
    return next((match.encoding for match in matches if match.encoding != "cp1252"), "cp1252")


def _all_pieces(file: inputs.Input, options: blocks.Options, longest_line: int) -> Iterator[Piece]:
    with file.open() as stream:
        line, held = 1, bytearray()
        try:
            for data in _with_line_feeds(_as_utf8(stream, options)):
                if end := data.rfind(b"\n") + 1:
                    piece = Piece(file.name, line, bytes(held) + data[:end])
                    held.clear()
                    line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                    yield piece
                held += data[end:]
                if len(held) > longest_line:
                    raise errors.InputError(
                        f"{file.name}, line {line:,} is longer than the limit of "
                        f"{longest_line >> 20} MB."
                    )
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


def _as_utf8(stream: Any, options: blocks.Options) -> Iterator[bytes]:
    decoder, at_start = None, True
    while data := stream.read(PIECE_BYTES):
        if decoder is None:
            while data[-1] > 127 and len(data) < 2 * PIECE_BYTES and (more := stream.read(4)):
                data += more  # The guess needs whole letters.
            if encoding := options.encoding or guess_encoding(data, at_start=at_start):
                on_error = "replace" if options.legacy else "strict"
                decoder = codecs.getincrementaldecoder(encoding)(on_error)
        if encoding == "cp1252" and not (options.encoding or options.legacy):
            _refuse_utf8(data)
        data = decoder.decode(data).encode(errors="replace") if decoder else data
        yield data.removeprefix(codecs.BOM_UTF8) if at_start else data
        at_start = False
    if decoder:
        decoder.decode(b"", final=True)


def _refuse_utf8(data: bytes) -> None:
    """Checks the guess of Windows-1252, which one bad byte before any other letter leads to."""
    if found := _UTF8_LETTERS.search(data):
        data[: found.start()].decode()  # Points at the bad byte, if it is here.
        raise UnicodeDecodeError("cp1252", data, *found.span(), "UTF-8")


def _with_line_feeds(parts: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for part in parts:
        data = part.removeprefix(b"\n") if after_return else part
        after_return = part.endswith(b"\r")
        yield data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
