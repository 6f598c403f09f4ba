"""Keeps a large text file's parsed blocks, so that it is parsed only once."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.features.schema import Words
from rolling_regret.streams import blocks

_HEADER = struct.Struct("<QQI")
LEAST_BYTES = 2**22
_VERSION = 4
_END = "end"
_ABANDONED_SECONDS = 24 * 3600


class DamagedRecordError(Exception):
    """A record is not as it was written."""


def write_record(file: IO[bytes], about: Any, arrays: dict[str, np.ndarray]) -> None:
    """Appends a record."""
    from safetensors import numpy as safetensors

    text = json.dumps(about).encode()
    data = safetensors.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})
    file.writelines([_HEADER.pack(len(text), len(data), zlib.crc32(data, zlib.crc32(text))), text])
    file.write(data)


def read_records(file: IO[bytes]) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
    """All the records of a file."""
    from safetensors import numpy as safetensors

    size = file.seek(0, 2)
    file.seek(0)
    while header := file.read(_HEADER.size):
        text_size, data_size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
        if file.tell() + text_size + data_size > size:
            raise DamagedRecordError
        text, data = file.read(text_size), file.read(data_size)
        if zlib.crc32(data, zlib.crc32(text)) != checksum:
            raise DamagedRecordError
        yield json.loads(text), safetensors.load(data)


def folder() -> pathlib.Path:
    """`$XDG_CACHE_HOME/rolling_regret`, or the same under `~/.cache`."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(home, "rolling_regret")


def cached(
    parse: Callable[[], Iterator[blocks.ParsedRows]], identity: object, digest: str
) -> Iterator[blocks.ParsedRows]:
    """The blocks of `parse()`, from the cache if it has them for this content.

    Each identity (paths and options) has one file, which a change of content replaces. A cache
    that is damaged or cannot be written only costs time.
    """
    path = folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.blocks"
    stamp, served = [_VERSION, digest], 0
    with contextlib.suppress(OSError, DamagedRecordError), path.open("rb") as file:
        stored = read_records(file)
        for about, arrays in stored if next(stored, [None])[0] == stamp else ():
            if about == _END:
                return
            yield _block(about, arrays)
            served += 1
    yield from itertools.islice(_storing(parse(), path, stamp), served, None)


def _storing(
    parsed: Iterator[blocks.ParsedRows], path: pathlib.Path, stamp: object
) -> Iterator[blocks.ParsedRows]:
    file: IO[bytes] | None = None

    def discard() -> None:
        nonlocal file
        if file:
            for release in (pathlib.Path(file.name).unlink, file.close):
                with contextlib.suppress(OSError):
                    release()
        file = None

    @contextlib.contextmanager
    def or_give_up() -> Iterator[None]:
        try:
            yield
        except OSError:
            discard()

    try:
        with or_give_up():
            file = _new_file(path.parent)
            write_record(file, stamp, {})
        for block in parsed:
            if file:
                with or_give_up():
                    write_record(file, *_record(block))
            yield block
        if file:
            with or_give_up():
                write_record(file, _END, {})
                file.close()
                os.replace(file.name, path)
    finally:
        discard()


def _new_file(place: pathlib.Path) -> IO[bytes]:
    place.mkdir(parents=True, exist_ok=True)
    for partial in place.glob("*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
            partial.unlink()
    return tempfile.NamedTemporaryFile(dir=place, suffix=".partial", delete=False)


def _record(block: blocks.ParsedRows) -> tuple[Any, dict[str, np.ndarray]]:
    labels = block.labels
    about = {
        "header": dataclasses.asdict(block.header),
        "words": {name: words.values for name, words in block.words.items()},
        "labels": labels.values if isinstance(labels, Words) else None,
    }
    arrays = {f"words.{name}": words.codes for name, words in block.words.items()}
    arrays["labels"] = labels.codes if isinstance(labels, Words) else labels
    arrays |= {} if block.weights is None else {"weights": block.weights}
    arrays |= {} if block.auxiliary is None else {"auxiliary": block.auxiliary}
    return about, arrays | chunks.to_arrays("numbers", block.numbers)


def _block(about: Any, arrays: dict[str, np.ndarray]) -> blocks.ParsedRows:
    labels = arrays["labels"]
    return blocks.ParsedRows(
        blocks.Header(**about["header"]),
        chunks.from_arrays("numbers", arrays),
        labels if about["labels"] is None else Words(labels, about["labels"]),
        {name: Words(arrays[f"words.{name}"], values) for name, values in about["words"].items()},
        weights=arrays.get("weights"),
        auxiliary=arrays.get("auxiliary"),
    )
