"""Files that have grown since they were learnt: how to tell, and how to read only what is new."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from rolling_regret.streams import inputs

_HEAD_BYTES = 2**21  # As much as a reader looks at to understand the columns.
_STEP = 2**20


@dataclasses.dataclass(frozen=True)
class Extent:
    """A file's length in bytes, and their hash."""

    size: int
    sha256: str


class Measured(NamedTuple):
    """Files as they are now.

    Attributes:
        are_text: All are uncompressed text, in which a byte marks the end of a line.
        kept: They begin with the earlier ones, of which only the last may have more lines.
        lines: How many lines that last one had.
    """

    extents: list[Extent]
    are_text: bool
    kept: bool
    lines: int

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(bytes.fromhex(x.sha256) for x in self.extents)).hexdigest()


def measured(files: Sequence[inputs.Input], before: Sequence[Extent], text: bool) -> Measured:
    """In one pass over them. `text` is whether their format is."""
    extents, kept, lines = [], 0 < len(before) <= len(files), 0
    are_text = text and all(map(_is_plain, files))
    for place, file in enumerate(files):
        with inputs.explained(file.name), file.raw() as stream:
            found = hashlib.sha256()
            if place == len(before) - 1 and _is_plain(file) and text:
                last = b""
                while data := stream.read(min(_STEP, before[-1].size - stream.tell())):
                    found.update(data)
                    lines, last = lines + data.count(b"\n"), data[-1:]
                kept &= found.hexdigest() == before[-1].sha256
                found.update(following := stream.read(1))
                kept &= last in b"\r\n" or following in b"\r\n"  # Or its last row has changed.
                checked = True
            else:
                checked = place >= len(before)
            while data := stream.read(_STEP):
                found.update(data)
            extents.append(Extent(stream.tell(), found.hexdigest()))
        kept &= checked or extents[-1] == before[place]
    return Measured(extents, are_text, kept, lines)


def abridged(
    files: Sequence[inputs.Input], before: Sequence[Extent], lines: int, text: bool
) -> tuple[list[inputs.Input], list[inputs.Input]]:
    """Little of the old content, but enough to show the columns; and that, followed by the new."""
    old, both = [], []
    for place in sorted({0, len(before) - 1}):
        file, size = files[place], before[place].size
        if not (text and _is_plain(file)):
            old += [] if place else [file]
            both += [] if place else [file]
            continue
        with inputs.explained(file.name), file.raw() as stream:
            head = (stream.read(_HEAD_BYTES) + stream.readline())[:size]
        old.append(dataclasses.replace(file, front=head))
        # Empty lines stand in for those that are left out, so that messages number them rightly.
        rest = dataclasses.replace(
            file, front=head + b"\n" * (lines - head.count(b"\n")), rest=size
        )
        both.append(rest if place == len(before) - 1 else old[-1])
    return old, [*both, *files[len(before) :]]


def _is_plain(file: inputs.Input) -> bool:
    with inputs.explained(file.name), file.raw() as stream:
        head = stream.read(64)
    return b"\0" not in head and file.head().startswith(head)
