"""Paths to bytes: globs, standard input and compression."""

import bz2
import contextlib
import dataclasses
import glob
import gzip
import hashlib
import lzma
import os
import re
import select
import statistics
import sys
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from rolling_regret import errors

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ZIP_DAMAGE = (UnicodeDecodeError, RuntimeError)  # For damaged names, and for encryption.
_HEAD_BYTES = 2**16
_GATHER_SECONDS = 0.5


@dataclasses.dataclass
class Input:
    """A file, or a pipe, which can be read only once."""

    path: str
    _pipe: Any = None

    @property
    def name(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @property
    def once(self) -> bool:
        return self.path == "-" or not os.path.isfile(self.path)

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
        stream = _Rejoined(magic, stream, wait=True)
        for prefix, decompress in _DECOMPRESSORS.items():
            if magic.startswith(prefix):
                return decompress(stream)
        return stream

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
    """The inputs that a path or glob names, with part-2 before part-10."""
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        suffixes = [os.path.splitext(name)[1] for _, _, names in os.walk(path) for name in names]
        pattern = os.path.join(path, "**", f"*{statistics.mode(suffixes or [''])}")
        raise errors.InputError(f"{path} is a folder. Give a file, or a glob such as '{pattern}'.")
    if path == "-" or os.path.exists(path):
        return [Input(path)]
    matches = [match for match in glob.glob(path, recursive=True) if os.path.isfile(match)]
    if not matches:
        raise errors.InputError(f"There is no file {path}.")
    matches.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [Input(match) for match in matches]


def digest(paths: list[str]) -> str:
    """A hash of the files' content."""
    whole = hashlib.sha256()
    for path in paths:
        with explained(path), open(path, "rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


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
    """A stream with bytes put back in front of it."""

    def __init__(self, front: bytes, rest: Any, *, wait: bool) -> None:
        self._front, self._rest, self._wait = front, rest, wait

    def read(self, size: int) -> bytes:
        front, self._front = self._front[:size], self._front[size:]
        if len(front) == size or (front and not self._wait):
            return front
        return front + self._rest.read(size - len(front))
