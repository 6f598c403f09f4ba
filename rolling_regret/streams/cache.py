"""Keeps a large text file's parsed blocks, so that it is parsed only once."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.streams import blocks, records
from rolling_regret.streams.features.columns import Words

LEAST_BYTES = 2**22
_VERSION = 4
_END = "end"
_ABANDONED_SECONDS = 24 * 3600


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
    with contextlib.suppress(OSError, records.DamagedRecordError), path.open("rb") as file:
        stored = records.read(file)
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
            records.write(file, stamp, {})
        for block in parsed:
            if file:
                with or_give_up():
                    records.write(file, *_record(block))
            yield block
        if file:
            with or_give_up():
                records.write(file, _END, {})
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
        "schema": dataclasses.asdict(block.schema),
        "words": {name: words.values for name, words in block.words.items()},
        "labels": labels.values if isinstance(labels, Words) else None,
    }
    arrays = {f"words.{name}": words.codes for name, words in block.words.items()}
    arrays["labels"] = labels.codes if isinstance(labels, Words) else labels
    arrays |= {} if block.weights is None else {"weights": block.weights}
    arrays |= {} if block.asides is None else {"asides": block.asides}
    return about, arrays | chunks.to_arrays("numbers", block.numbers)


def _block(about: Any, arrays: dict[str, np.ndarray]) -> blocks.ParsedRows:
    labels = arrays["labels"]
    return blocks.ParsedRows(
        blocks.Schema(**about["schema"]),
        chunks.from_arrays("numbers", arrays),
        labels if about["labels"] is None else Words(labels, about["labels"]),
        {name: Words(arrays[f"words.{name}"], values) for name, values in about["words"].items()},
        weights=arrays.get("weights"),
        asides=arrays.get("asides"),
    )
