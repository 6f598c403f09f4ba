"""Opens the stream that a config names, finds a checkpoint's place in it, and reads it ahead."""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.experiment import custom_streams, plan
from rolling_regret.features.schema import Schema
from rolling_regret.serving import problems
from rolling_regret.streams import base, blocks, checksums, generators
from rolling_regret.workdir import records

_CHUNK_ROWS, _CHUNK_NUMBERS = 2**14, 2**22
_KEYS_OF_FILES = (
    *("format", "ignore", "categorical", "header", "decimal", "encoding", "skip_rows", "missing"),
    *("labels", "weight", "time", "logged", "hashed", "text", "hash_bits", "calendar", "cross"),
    *("series", "id", "label_time"),
)
_POLL_SECONDS = 0.1

Item = TypeVar("Item")


def open_source(
    group: plan.Group, schema: Schema | None, progress: Callable[[int], None]
) -> base.Source:
    """The samples, before scaling, up to the limit. `schema` is the workdir's, if it has one."""
    data, labels = group.config.data, problems.labels_of(group.config, group.file.losses())
    if group.has_custom_stream:
        _refuse(data, _KEYS_OF_FILES)
        source = custom_streams.open_source(group)
    elif data.path is None:
        _refuse(data, (*_KEYS_OF_FILES, "classes"))
        source = _generated(data, group.config.data_seed, labels.classify)
    else:
        from rolling_regret.streams import files  # Only now is Arrow loaded.

        given: dict[str, Any] = dict(
            data,
            seed=group.config.data_seed,
            automatic=True,
            classify=labels.classify,
            unlabelled=labels.absent,
        )
        source = files.open_files(blocks.ReadOptions(**given), schema, progress)
    limit = group.limit
    return dataclasses.replace(source, stream=source.stream.take(limit)) if limit else source


def remaining(
    group: plan.Group, source: base.Source, saved: records.CheckpointMetadata | None, append: bool
) -> tuple[checksums.Seen, Iterator[tuple[chunks.Chunk, checksums.Seen]]]:
    """The marks so far; and the chunks that are yet to be learnt, each with the marks after it.

    It reads the samples that were learnt, and raises a `ChangedError` if they are not the same.
    A generator is known by its config, and a config file's stream also by its first sample.
    """
    stream, position = source.stream, saved.samples if saved else 0
    marks = saved.checksums if saved else {}
    if source.format == "generated":
        if source.opening:
            checksums.after(marks, [source.opening])
        seen = checksums.Seen(checksums.marks_at([1], source.opening) if source.opening else {})
        return seen, ((chunk, seen) for chunk in regrouped(stream.chunks_from(position), position))
    if not source.piped:
        seen = checksums.Seen(marks)
        return seen, _marked(regrouped(checksums.after(marks, stream), position), seen)
    batches = [x for x in (saved and saved.batches) or () if x][-checksums.MOST_BATCHES :]
    seen = checksums.Seen(marks, [*batches, {}])
    if not append:
        return seen, _marked(checksums.after(marks, stream), seen)
    if group.limit == position:
        return seen, iter(())
    new = checksums.unless_repeated(iter(stream), batches)
    stream = dataclasses.replace(stream, chunks_from=lambda start: new)
    return seen, _marked(iter(stream.take(group.limit - position) if group.limit else stream), seen)


def _marked(
    stream: Iterator[chunks.Chunk], seen: checksums.Seen
) -> Iterator[tuple[chunks.Chunk, checksums.Seen]]:
    for chunk in stream:
        yield chunk, (seen := seen.including(chunk))


def _refuse(data: keys.DataConfig, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(data, name) != keys.KEYS[f"data.{name}"].default:
            raise errors.InputError(f"data.{name} applies to a file. Set data.path too.")


def _generated(data: keys.DataConfig, seed: int, classifies: bool | None) -> base.Source:
    name, target = data.generator, data.target
    if target is not None and not target.isdecimal():
        raise errors.InputError(f"data.target is {target!r}, but there is no data.path.")
    number = None if target is None else int(target)
    stream = generators.generate(
        name, seed=seed, num_features=data.num_features, period=data.period, target=number
    )
    if classifies and not stream.classes:
        raise errors.InputError(f"The {name} stream has no classes. Leave model.loss unset.")
    stream = stream if classifies else dataclasses.replace(stream, classes=None)
    label = f"label {target}" if target else blocks.NO_TARGET if name == "prices" else "label"
    return base.Source(stream, base.schema_of(stream, label, data.lags))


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


def read_ahead(stream: Iterator[Item]) -> Generator[Item | errors.InputError | None, None, None]:
    """The items, read by a second thread, and last any error in the data.

    None, now and then, says that it is still waiting.
    """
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
            if isinstance(item, BaseException) and not isinstance(item, errors.InputError):
                raise item
            yield item
    finally:
        closed.set()
        thread.join(timeout=1)
