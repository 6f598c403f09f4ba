"""Paths to bytes: folders, globs, standard input and compression."""

import contextlib
import dataclasses
import glob
import hashlib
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
from typing import Any

from rolling_regret._core import errors
from rolling_regret.config import values

_ARROW_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ = b"\xfd7zXZ"
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ZIP_DAMAGE = (UnicodeDecodeError, RuntimeError)  # For damaged names, and for encryption.
_HEAD_BYTES = 2**16
_GATHER_SECONDS = 0.5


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
    _pipe: Any = None

    @property
    def name(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def once(self) -> bool:
        return self.path == "-" or not (self.is_frame or os.path.isfile(self.path))

    @property
    def is_frame(self) -> bool:
        return isinstance(self.path, values.Frame)

    def __post_init__(self) -> None:
        if os.path.isfile(self.path):
            self.size = os.path.getsize(self.path)

    def digest(self) -> bytes:
        """Identifies a file's content."""
        found = hashlib.sha256()
        with explained(self.name), open(self.path, "rb") as file:
            while data := file.read(min(_HEAD_BYTES, self.size - file.tell())):
                found.update(data)
        return found.digest()

    def partition_columns(self, names: Sequence[str], count: int) -> dict[str, Any]:
        """The Arrow columns that its folders add to its own `names`, for `count` rows."""
        import pyarrow as pa

        added = {x: pa.scalar(y, pa.string()) for x, y in self.partition.items() if x not in names}
        return {name: pa.repeat(value, count) for name, value in added.items()}

    def set_aside(self, partition: Sequence[str]) -> dict[str, str]:
        """A glob names files, so their folders add no feature or target unasked."""
        why = "part of the folders' names. To use it, give the folder in place of a glob"
        return {} if self.in_folder else dict.fromkeys(partition, why)

    def head(self) -> bytes:
        """The first bytes, decompressed. They will be read again."""
        with self.open() as stream:
            head = stream.read(_HEAD_BYTES)
        if self.once:
            self._pipe = _Rejoined(head, self._pipe, wait=len(head) == _HEAD_BYTES)
        return head

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes. Damage found while they are read becomes an `InputError`."""
        with explained(self.name), contextlib.ExitStack() as stack:
            if not self.once:
                yield self._decompressed(stack.enter_context(open(self.path, "rb")), stack)
                return
            if self._pipe is None:
                pipe = _Pipe(sys.stdin.fileno() if self.path == "-" else os.open(self.path, 0))
                self._pipe = self._decompressed(pipe, stack)
            yield self._pipe

    def _decompressed(self, stream: Any, stack: contextlib.ExitStack) -> Any:
        magic = stream.read(6)
        if magic.startswith(b"PK\x03\x04"):
            if self.once:
                raise errors.InputError(f"{self.name} is a zip archive. Pipe it through unzip -p.")
            archive = stack.enter_context(zipfile.ZipFile(stream))
            return stack.enter_context(archive.open(self._only_member(archive)))
        stream = _Rejoined(magic, stream, wait=True, size=self.size)
        for prefix, codec in _ARROW_CODECS.items():
            if magic.startswith(prefix):
                import pyarrow as pa

                return pa.input_stream(pa.PythonFile(stream, "r"), compression=codec)
        return lzma.LZMAFile(stream) if magic.startswith(_XZ) else stream

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        names = [x for x in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", x)]
        if len(names) != 1:
            raise errors.InputError(
                f"{self.name} holds {len(names)} files ({errors.listing(names)}), and a zip "
                "archive must hold one. Unpack it, and give a path or a glob."
            )
        return names[0]


@contextlib.contextmanager
def explained(name: str, *more: type[Exception]) -> Iterator[None]:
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
    """The inputs that a file, folder or glob names, with part-2 before part-10."""
    if isinstance(path, values.Frame):
        return [Input(path)]
    path = os.path.expanduser(path)
    if in_folder := os.path.isdir(path):
        root, matches = path, _files_in(path)
    elif path == "-" or os.path.exists(path):
        return [Input(path)]
    else:
        root = os.path.dirname(re.split(r"[*?[]", path)[0])
        matches = [match for match in glob.glob(path, recursive=True) if os.path.isfile(match)]
    if not matches:
        raise errors.InputError(f"There is no file {'in ' * in_folder}{path}.")
    matches.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [
        Input(x, _partition(os.path.relpath(x, root or ".").replace(os.sep, "/")), in_folder)
        for x in matches
    ]


def _files_in(folder: str) -> list[str]:
    """Without empty files, and those that begin with _ or a dot, such as Spark's _SUCCESS."""
    import pyarrow as pa
    import pyarrow.dataset

    with explained(folder, pa.ArrowException):
        paths = pyarrow.dataset.dataset(folder, schema=pa.schema([])).files
    paths = [path for path in paths if os.path.getsize(path)]
    if len(suffixes := sorted({os.path.splitext(path)[1] for path in paths})) > 1:
        raise errors.InputError(
            f"{folder} holds several kinds of file ({errors.listing(map(repr, suffixes))}). Give "
            f"one file, or a glob such as '{os.path.join(folder, '**', '*' + suffixes[-1])}'."
        )
    return paths


def _partition(path: str) -> dict[str, str | None]:
    if not (names := re.findall(r"([^/=]+)=[^/]*/", path)):
        return {}
    import pyarrow as pa
    from pyarrow import dataset

    names = list(dict.fromkeys(map(urllib.parse.unquote, names)))
    with explained(path, pa.ArrowException):
        hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
        values = dataset.get_partition_keys(hive.parse(path))
    return {name: values.get(name) for name in names}


class _Pipe:
    """Reads what arrives within a moment: a live stream's samples must not wait in a buffer."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, size: int) -> bytes:
        data = bytearray(os.read(self._descriptor, size))
        deadline = time.monotonic() + _GATHER_SECONDS
        while 0 < len(data) < size and self._ready(deadline):
            if not (more := os.read(self._descriptor, size - len(data))):
                break
            data += more
        return bytes(data)

    def _ready(self, deadline: float) -> bool:
        left = deadline - time.monotonic()
        return left > 0 and bool(select.select([self._descriptor], [], [], left)[0])


class _Rejoined:
    """A stream with bytes put back in front, cut at `size`. Whoever opened it closes it."""

    closed = False

    def __init__(self, front: bytes, rest: Any, *, wait: bool, size: int = sys.maxsize) -> None:
        self._front, self._rest, self._wait, self._left = front, rest, wait, size - len(front)

    def read(self, size: int) -> bytes:
        front, self._front = self._front[:size], self._front[size:]
        if len(front) == size or (front and not self._wait) or self._left <= 0:
            return front
        more = self._rest.read(min(size - len(front), self._left))
        self._left -= len(more)
        return front + more

    def close(self) -> None:
        pass
