"""Paths to bytes: folders, globs, standard input and compression."""

import contextlib
import dataclasses
import glob
import lzma
import os
import re
import select
import sys
import time
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from rolling_regret._core import errors
from rolling_regret.config import values

if TYPE_CHECKING:
    import pyarrow as pa

_ARROW_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ = b"\xfd7zXZ"
_ZIP = b"PK\x03\x04"
_MAGIC_BYTES = 6
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ZIP_DAMAGE = (UnicodeDecodeError, RuntimeError)  # For damaged names, and for encryption.
_HEAD_BYTES = 2**16
_GATHER_SECONDS = 0.5


class Readable(Protocol):
    """A stream of bytes."""

    def read(self, size: int, /) -> bytes:
        """Returns up to so many bytes, and none at the end."""


@dataclasses.dataclass
class Input:
    """A file, or a pipe, which can be read only once.

    `partition` holds what the `name=value` folders above it say of all its rows. They are columns
    like any other if it was found `in_folder`, and not by a glob.

    `size` is a file's length when it was found. What a logger adds waits for the next run.
    """

    path: str
    partition: dict[str, str | None] = dataclasses.field(default_factory=dict)
    in_folder: bool = False
    size: int = sys.maxsize
    _pipe: Readable | None = None

    @property
    def name(self) -> str:
        """What messages call it."""
        if self.path == "-":
            return "standard input"
        return self.path

    @property
    def once(self) -> bool:
        """Whether it is a pipe."""
        return self.path == "-" or not (self.is_frame or os.path.isfile(self.path))

    @property
    def is_frame(self) -> bool:
        """Whether it is a data frame, which stands in for a path."""
        return isinstance(self.path, values.Frame)

    def __post_init__(self) -> None:
        if os.path.isfile(self.path):
            self.size = os.path.getsize(self.path)

    def partition_columns(self, names: Sequence[str], count: int) -> dict[str, "pa.Array"]:
        """Returns the Arrow columns that its folders add to its own `names`, for `count` rows."""
        import pyarrow as pa

        added = {x: pa.scalar(y, pa.string()) for x, y in self.partition.items() if x not in names}
        return {name: pa.repeat(value, count) for name, value in added.items()}

    def set_aside(self, partition: Sequence[str]) -> dict[str, str]:
        """Marks the folders' columns under a glob, which add no feature or target unasked."""
        why = "part of the folders' names. To use it, give the folder in place of a glob"
        if self.in_folder:
            return {}
        return dict.fromkeys(partition, why)

    def head(self) -> bytes:
        """Returns the first bytes, decompressed. They will be read again."""
        with self.open() as stream:
            head = stream.read(_HEAD_BYTES)
        if self.once:
            self._pipe = _Rejoined(head, stream, wait=len(head) == _HEAD_BYTES)
        return head

    @contextlib.contextmanager
    def open(self) -> Iterator[Readable]:
        """Gives the decompressed bytes. Damage found while they are read is an `InputError`."""
        with explain_damage(self.name), contextlib.ExitStack() as stack:
            if not self.once:
                yield self._open_file(stack)
                return
            if self._pipe is None:
                self._pipe = self._open_pipe()
            yield self._pipe

    def _open_file(self, stack: contextlib.ExitStack) -> Readable:
        file = stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
        magic = file.read(_MAGIC_BYTES)
        if magic.startswith(_ZIP):
            archive = stack.enter_context(zipfile.ZipFile(file))
            return stack.enter_context(archive.open(self._find_only_member(archive)))
        return self._decompress(magic, file)

    def _open_pipe(self) -> Readable:
        pipe = _Pipe(sys.stdin.fileno() if self.path == "-" else os.open(self.path, os.O_RDONLY))
        magic = pipe.read(_MAGIC_BYTES)
        if magic.startswith(_ZIP):
            raise errors.InputError(f"{self.name} is a zip archive. Pipe it through unzip -p.")
        return self._decompress(magic, pipe)

    def _decompress(self, magic: bytes, rest: Readable) -> Readable:
        stream = _Rejoined(magic, rest, wait=True, size=self.size)
        for prefix, codec in _ARROW_CODECS.items():
            if magic.startswith(prefix):
                import pyarrow as pa

                return pa.input_stream(pa.PythonFile(stream, "r"), compression=codec)
        if magic.startswith(_XZ):
            return lzma.LZMAFile(stream)  # type: ignore[arg-type]
        return stream

    def _find_only_member(self, archive: zipfile.ZipFile) -> str:
        names = [x for x in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", x)]
        if len(names) != 1:
            raise errors.InputError(
                f"{self.name} holds {len(names)} files ({errors.listing(names)}), and a zip "
                "archive must hold one. Unpack it, and give a path or a glob."
            )
        return names[0]


@contextlib.contextmanager
def explain_damage(name: str, *more: type[Exception]) -> Iterator[None]:
    """Turns a library's complaint about a file into a message that names it."""
    try:
        yield
    except errors.InputError:
        raise
    except PermissionError as error:
        raise errors.InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (*_DAMAGE, *_ZIP_DAMAGE, *more) as error:  # type: ignore[misc]
        cause = " ".join(str(error).split())[:200]
        raise errors.InputError(f"{name} is damaged or cut short: {cause}") from error


def find(path: str) -> list[Input]:
    """Finds the inputs that a file, folder or glob names, with part-2 before part-10."""
    if isinstance(path, values.Frame):
        return [Input(path)]
    path = os.path.expanduser(path)
    in_folder = os.path.isdir(path)
    if in_folder:
        root = path
        matches = _list_files(path)
    elif path == "-" or os.path.exists(path):
        return [Input(path)]
    else:
        root = os.path.dirname(re.split(r"[*?[]", path)[0])
        matches = [match for match in glob.glob(path, recursive=True) if os.path.isfile(match)]
    if not matches:
        where = f"in {path}" if in_folder else path
        raise errors.InputError(f"There is no file {where}.")
    matches.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [
        Input(x, _parse_partition(os.path.relpath(x, root or ".").replace(os.sep, "/")), in_folder)
        for x in matches
    ]


def _list_files(folder: str) -> list[str]:
    """Lists files that are not empty, and do not begin with _ or a dot as Spark's _SUCCESS does."""
    import pyarrow as pa
    import pyarrow.dataset

    with explain_damage(folder, pa.ArrowException):
        paths = pyarrow.dataset.dataset(folder, schema=pa.schema([])).files
    paths = [path for path in paths if os.path.getsize(path)]
    suffixes = sorted({os.path.splitext(path)[1] for path in paths})
    if len(suffixes) > 1:
        raise errors.InputError(
            f"{folder} holds several kinds of file ({errors.listing(map(repr, suffixes))}). Give "
            f"one file, or a glob such as '{os.path.join(folder, '**', '*' + suffixes[-1])}'."
        )
    return paths


def _parse_partition(path: str) -> dict[str, str | None]:
    """Returns what the `name=value` folders in a relative path say."""
    names = re.findall(r"([^/=]+)=[^/]*/", path)
    if not names:
        return {}
    import pyarrow as pa
    from pyarrow import dataset

    names = list(dict.fromkeys(map(urllib.parse.unquote, names)))
    with explain_damage(path, pa.ArrowException):
        hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
        values = dataset.get_partition_keys(hive.parse(path))
    return {name: values.get(name) for name in names}


class _Pipe:
    """Reads what arrives within a moment: a live stream's samples must not wait in a buffer."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, size: int) -> bytes:
        """Returns up to so many bytes, and none at the end."""
        data = bytearray(os.read(self._descriptor, size))
        deadline = time.monotonic() + _GATHER_SECONDS
        while 0 < len(data) < size and self._wait_for_data(deadline):
            more = os.read(self._descriptor, size - len(data))
            if not more:
                break
            data += more
        return bytes(data)

    def _wait_for_data(self, deadline: float) -> bool:
        left = deadline - time.monotonic()
        return left > 0 and bool(select.select([self._descriptor], [], [], left)[0])


class _Rejoined:
    """A stream with bytes put back in front, cut at `size`. Whoever opened it closes it."""

    closed = False

    def __init__(
        self, front: bytes, rest: Readable, *, wait: bool, size: int = sys.maxsize
    ) -> None:
        self._front = front
        self._rest = rest
        self._wait = wait  # Whether a read goes on past the front, which may block.
        self._left = size - len(front)

    def read(self, size: int) -> bytes:
        """Returns up to so many bytes, and none at the end."""
        front = self._front[:size]
        self._front = self._front[size:]
        if len(front) == size or (front and not self._wait) or self._left <= 0:
            return front
        more = self._rest.read(min(size - len(front), self._left))
        self._left -= len(more)
        return front + more

    def close(self) -> None:
        """Does nothing. Arrow calls it."""
