"""Opens the stream that the settings name, and reads it ahead of the learners."""

import contextlib
import dataclasses
import queue
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.launch import keys, own_streams, plan, problem
from rolling_regret.results import codec, records
from rolling_regret.streams import base, blocks, files, generators
from rolling_regret.streams.features import columns

_CHUNK_ROWS, _CHUNK_NUMBERS = 2**14, 2**22
_OPTION_KEYS = (
    *("ignore", "categorical", "header", "decimal", "classes"),
    *("encoding", "skip_rows", "missing", "labels", "weight", "time", "logged"),
    *("hashed", "text"),
)
_KNOWN_KEYS = ("classes", "num_features", "hash_bits", "calendar", "cross", "lags")
_FILE_KEYS = ("format", *_OPTION_KEYS, "hash_bits", "calendar", "cross")
_POLL_SECONDS = 0.1
_ODD_NUMBER = 0x9E3779B97F4A7C15

Item = TypeVar("Item")


def open_source(
    group: plan.Group, progress: Callable[[int], None], saved: records.About | None = None
) -> base.Source:
    """The samples, before scaling, up to the limit. A resumed run reads them as `saved` did."""
    settings, reading = group.settings, group.reading
    data = {key[5:]: value for key, value in settings.items() if key.startswith("data.")}
    labels = problem.labels_of(settings, group.file.losses())
    origin = saved.origin if saved else None
    origin = codec.from_json(base.Origin, saved.pipe) if saved and saved.pipe else origin
    known = files.Known(labels.classify, **{key: data[key] for key in _KNOWN_KEYS}, origin=origin)
    if group.has_own_stream:
        _refuse_keys_of_files(data | {"classes": ()})
        source = own_streams.open_source(group)
    elif data["path"] is None:
        source = _generated(data, plan.data_seed(settings), labels.classify)
    else:
        options = blocks.Options(
            target=data["target"],
            classify=labels.classify,
            unlabelled=labels.absent,
            legacy=reading == base.LEGACY_READING,
            **{key: data[key] for key in _OPTION_KEYS},
        )
        source = files.open_files(
            data["path"],
            data["format"] or _format_of(saved),
            options,
            known,
            plan.data_seed(settings) if data["shuffle"] else None,
            data["cache"],
            progress,
        )
    source = dataclasses.replace(source, reading=reading)
    if saved and saved.asides:
        source = dataclasses.replace(source, asides=saved.asides)
    if data["lags"]:
        width = len(source.stream.classes or ()) or source.stream.num_outputs or 1
        layout = dataclasses.replace(source.columns, lags=list(data["lags"]), lag_width=width)
        source = dataclasses.replace(source, columns=layout)
    limit = group.limit
    return dataclasses.replace(source, stream=source.stream.take(limit)) if limit else source


def _format_of(saved: records.About | None) -> str | None:
    """The format that an earlier release detected, as detection has changed since."""
    older = saved and saved.reading < base.READING and saved.data.format != "generated"
    return saved.data.format if saved and older else None


def is_piped(source: base.Source) -> bool:
    return source.format != "generated" and not source.digest


def understood(source: base.Source) -> dict[str, Any]:
    """What the first rows decided, as JSON."""
    kept = ("columns", "weighted", "classes", "label_size")
    return {name: getattr(source.origin, name) for name in kept}


def _refuse_keys_of_files(data: keys.Settings) -> None:
    for key in _FILE_KEYS:
        if data[key] != keys.KEYS[f"data.{key}"].default:
            raise errors.InputError(f"data.{key} applies to a file. Set data.path too.")


def _generated(data: keys.Settings, seed: int, classifies: bool | None) -> base.Source:
    name, target = data["generator"], data["target"]
    _refuse_keys_of_files(data)
    if target is not None and not target.isdecimal():
        raise errors.InputError(f"data.target is {target!r}, but there is no data.path.")
    stream = generators.generate(
        name,
        seed=seed,
        num_features=data["num_features"],
        period=data["period"],
        target=target and int(target),
    )
    if classifies and not stream.classes:
        raise errors.InputError(f"The {name} stream has no classes. Leave model.loss unset.")
    stream = stream if classifies else dataclasses.replace(stream, classes=None)
    label = f"label {target}" if target else blocks.NO_TARGET if name == "prices" else "label"
    return base.Source(stream, "generated", label, columns.Columns(stream.num_features))


def checksum(chunk: chunks.Chunk, before: int) -> int:
    """Continues a checksum of samples that does not depend on where chunks end."""
    rows = sparse.csr_array(chunk[0], dtype=np.float64)
    bits = np.nan_to_num(rows.data + 0.0, nan=np.pi).view(np.uint64)
    # Each entry is mixed with its column. Integers wrap, so the order of additions does not matter.
    mixed = (bits ^ (bits >> 32)) * (2 * rows.indices.astype(np.uint64) + _ODD_NUMBER) ** 3
    totals = np.diff(np.append(np.uint64(0), np.cumsum(mixed ^ (mixed >> 29)))[rows.indptr])
    rest = (part.astype(np.float64).view(np.uint64) for part in chunk[1:])
    return zlib.crc32(np.column_stack([totals, *rest]).tobytes(), before)


def replayed(
    stream: base.Stream, count: int, expected: int, refusal: Exception
) -> Iterator[chunks.Chunk]:
    """The samples after the first `count`, which must be those that were learnt before."""
    found = 0
    for chunk in stream:
        old = min(count, len(chunk[1]))
        if old:
            found, count = checksum(chunks.sliced(chunk, slice(old)), found), count - old
        if not count and found != expected:
            break
        if old < len(chunk[1]):
            yield chunks.sliced(chunk, slice(old, None))
    if count or found != expected:
        raise refusal


def regrouped(stream: Iterator[chunks.Chunk], position: int) -> Iterator[chunks.Chunk]:
    """Chunks that end at multiples of a power of two, so that the scan's blocks need no padding."""
    held: list[chunks.Chunk] = []
    try:
        for chunk in stream:
            count = len(chunk[1])
            row_size = chunks.next_power_of_two(chunk[0].size // count + 1)
            length = min(max(_CHUNK_NUMBERS // row_size, 1), _CHUNK_ROWS)
            position += count
            whole = count - position % length
            if whole > 0:
                yield chunks.joined([*held, chunks.sliced(chunk, slice(whole))])
                held, chunk = [], chunks.sliced(chunk, slice(whole, None))
            if len(chunk[1]):
                held.append(chunk)
    except errors.InputError:
        yield from held  # The rows before a bad one are still learnt.
        raise
    yield from held


def read_ahead(stream: Iterator[Item]) -> Generator[Item | None, None, None]:
    """The items, read by a second thread. None, now and then, says that it is still waiting."""
    ready: queue.Queue[Any] = queue.Queue(maxsize=2)
    closed = threading.Event()

    def offer(item: Any) -> bool:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                ready.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    def read() -> None:
        try:
            if all(map(offer, stream)):
                offer(StopIteration())
        except BaseException as error:
            offer(error)

    # A daemon, since a pipe may block for ever.
    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        while True:
            try:
                item = ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                item = None
            if isinstance(item, StopIteration):
                return
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        closed.set()
        thread.join(timeout=1)
