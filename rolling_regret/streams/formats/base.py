"""What describes a file format, and what a format is shown to recognise its files."""

import dataclasses
import functools
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence

from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import text

_ROWS_SHOWN = 200


@dataclasses.dataclass(frozen=True)
class Preview:
    """Views of a file's beginning. Each is read when it is first asked for."""

    file: inputs.Input
    options: blocks.Options

    @property
    def extension(self) -> str:
        """What the file's name says that it is, in lower case and under any compression."""
        name = re.sub(r"\.(gz|bz2|xz|zst|lz4|zip)$", "", self.file.path.lower())
        return name.rpartition(".")[2]

    @functools.cached_property
    def members(self) -> list[str]:
        """The names inside a zip archive; none for any other file."""
        if self.file.once or self.file.is_frame or not zipfile.is_zipfile(self.file.path):
            return []
        with inputs.explained(self.file.name), zipfile.ZipFile(self.file.path) as archive:
            return archive.namelist()

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes, decompressed."""
        return self.file.head()

    @functools.cached_property
    def lines(self) -> list[str]:
        """The head as lines of text."""
        encoding = self.options.encoding or text.guess_encoding(self.head) or "ascii"
        lines = self.head.decode(encoding, "replace").removeprefix("\ufeff").splitlines()
        return lines[self.options.skip_rows :]

    @functools.cached_property
    def rows(self) -> list[str]:
        """The first lines that hold more than a `#` comment, without it."""
        return [row for line in self.lines[:_ROWS_SHOWN] if (row := line.split("#")[0]).strip()]


@dataclasses.dataclass(frozen=True)
class Format:
    """All that is particular to a file format.

    Attributes:
        names: The values of `data.format` that choose it. A detected file reports the first.
        recognises: Whether a file is in this format, given that no earlier format claimed it.
        read: Parses the files of one stream, in order.
        text: Whether it is text, which is slow enough to parse that the result is cached.
        indexed: Whether rows name their columns by index, so that `data.num_features` and the
            classes can stand in for a first pass.
        companions: The paths of the other files that belong to a file, whether or not they exist.
        takes_labels: Whether `data.labels` may name a second file for the labels.
    """

    names: tuple[str, ...]
    recognises: Callable[[Preview], bool]
    read: Callable[[Sequence[inputs.Input], blocks.Options], Iterator[blocks.ParsedRows]]
    text: bool = False
    indexed: bool = False
    companions: Callable[[str], list[str]] = lambda path: []
    takes_labels: bool = False
