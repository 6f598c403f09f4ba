"""Opens the source that a config names, finds a checkpoint's place in it, and reads it ahead."""

import contextlib
import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.data import checksums, generators, rotation
from rolling_regret.data.batch import Batch, concatenate, limit_rows
from rolling_regret.data.columns import COLUMN_KEYS
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import custom_streams, plan
from rolling_regret.pipeline import problems
from rolling_regret.workdir import summaries

_MAX_BATCH_ROWS = 2**14
_MAX_BATCH_NUMBERS = 2**22
_POLL_SECONDS = 0.1
_KEYS_OF_FILES = (
    *("format", "header", "decimal", "encoding", "skip_rows", "missing"),
    *("labels", "hash_bits", "calendar", "cross"),
    *COLUMN_KEYS,
)

Item = TypeVar("Item")


class Seen(NamedTuple):
    """What recognises the rows so far. Only files have `ends`."""

    checksums: checksums.Checksums
    ends: rotation.Ends | None = None


class CheckedBatch(NamedTuple):
    """A batch, with the checksums of all the rows up to its end."""

    batch: Batch
    seen: Seen


class Remaining(NamedTuple):
    """The checksums of the rows that were learnt, and the batches that follow them."""

    seen: Seen
    batches: Iterator[CheckedBatch]


def open_source(
    group: plan.Group, schema: Schema | None, progress: Callable[[int], None]
) -> Source:
    """Opens a group's data, up to its limit.

    Args:
        group: The runs that share the data.
        schema: The schema that the workdir has for it, if any.
        progress: Hears how many rows the first pass has read.
    """
    data = group.config.data
    labels = problems.labels_of(group.config, group.file.losses())
    if group.has_custom_stream:
        _refuse_keys(data, _KEYS_OF_FILES)
        source = custom_streams.open_source(group)
    elif data.path is None:
        _refuse_keys(data, (*_KEYS_OF_FILES, "classes"))
        source = _open_generator(data, group.config.data_seed, labels.classify)
    else:
        from rolling_regret.data.readers import files  # Only now is Arrow loaded.

        options = parsed_rows.ReadOptions(
            **dict(data), automatic=True, classify=labels.classify, unlabelled=labels.absent
        ).model_copy(update={"seed": group.config.data_seed})
        source = files.open_files(options, schema, progress)
    if group.limit:
        return source.take(group.limit)
    return source


def find_remaining(
    group: plan.Group, source: Source, saved: summaries.CheckpointMetadata | None, append: bool
) -> Remaining:
    """Finds the rows that a checkpoint has not learnt yet.

    A file's learnt rows are read again and compared. A generator is recognised by its config, and
    a config file's stream also by its first row.

    Raises:
        checksums.ChangedError: If the rows that were learnt are not the same.
    """
    position = saved.samples if saved else 0
    learnt = saved.checksums if saved else {}
    if source.format == "generated":
        seen = checksums.Checksums({})
        if source.first_row:
            checksums.verify_and_skip(learnt, [source.first_row])
            seen = checksums.Checksums(checksums.compute_marks([1], source.first_row))
        batches = align_batches(source.batches_from(position), position)
        return Remaining(Seen(seen), (CheckedBatch(batch, Seen(seen)) for batch in batches))
    if not source.piped:
        ends = saved.ends if saved else None
        if position and ends is None:  # An earlier release stored none.
            ends = functools.reduce(rotation.extend, source.take(position), ends)
        batches = align_batches(checksums.verify_and_skip(learnt, source), position)
        return _attach_checksums(batches, Seen(checksums.Checksums(learnt), ends))

    earlier_pipes = [each for each in (saved and saved.batches) or () if each]
    earlier_pipes = earlier_pipes[-checksums.MAX_DELIVERIES :]
    seen = checksums.Checksums(learnt, [*earlier_pipes, {}])
    if not append:
        return _attach_checksums(checksums.verify_and_skip(learnt, source), Seen(seen))
    batches = checksums.refuse_repeats(iter(source), earlier_pipes)
    if group.limit:
        batches = limit_rows(batches, group.limit - position)
    return _attach_checksums(batches, Seen(seen))


def find_after_rotation(
    group: plan.Group, source: Source, saved: summaries.CheckpointMetadata
) -> tuple[Source, Remaining] | None:
    """Finds the new rows of a log that has lost its first ones. None if it is no such log.

    The source that it returns counts the rows from the true start.
    """
    if saved.ends is None or group.config.data.shuffle:
        return None
    whole = rotation.restore_numbering(source, saved.ends, saved.samples)
    if whole is None:
        return None
    if group.limit:
        whole = whole.take(group.limit)
    batches = align_batches(whole.batches_from(saved.samples), saved.samples)
    return whole, _attach_checksums(batches, Seen(checksums.Checksums(saved.checksums), saved.ends))


def _attach_checksums(batches: Iterator[Batch], before: Seen) -> Remaining:
    is_piped = before.checksums.batches is not None

    def check_batches() -> Iterator[CheckedBatch]:
        seen = before
        for batch in batches:
            ends = None if is_piped else rotation.extend(seen.ends, batch)
            seen = Seen(seen.checksums.update(batch), ends)
            yield CheckedBatch(batch, seen)

    return Remaining(before, check_batches())


def _refuse_keys(data: keys.DataConfig, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(data, name) != keys.KEYS[f"data.{name}"].default:
            raise errors.InputError(f"data.{name} applies to a file. Set data.path too.")


def _open_generator(data: keys.DataConfig, seed: int, classifies: bool | None) -> Source:
    target = "label"
    label_number = None
    if data.target is not None:
        if not data.target.isdecimal():
            raise errors.InputError(f"data.target is {data.target!r}, but there is no data.path.")
        target = f"label {data.target}"
        label_number = int(data.target)
    elif data.generator == "prices":
        target = parsed_rows.NO_TARGET

    source = generators.open_source(
        data.generator, seed, data.num_features, data.period, label_number
    )
    if classifies and not source.schema.classes:
        raise errors.InputError(
            f"The {data.generator} stream has no classes. Leave model.loss unset."
        )
    schema = Schema.of_array(
        source.schema.width,
        lags=data.lags,
        target=target,
        classes=source.schema.classes if classifies else None,
    )
    return dataclasses.replace(source, schema=schema)


def align_batches(batches: Iterator[Batch], position: int) -> Iterator[Batch]:
    """Cuts batches at multiples of a power of two, so that the scan's blocks need no padding."""
    held: list[Batch] = []
    try:
        for batch in batches:
            row_size = chunks.next_power_of_two(batch.features.size // batch.size + 1)
            length = min(max(_MAX_BATCH_NUMBERS // row_size, 1), _MAX_BATCH_ROWS)
            position += batch.size
            aligned = batch.size - position % length
            if aligned > 0:
                yield concatenate([*held, batch.take(slice(aligned))])
                held = []
                batch = batch.take(slice(aligned, None))
            if batch.size:
                held.append(batch)
    except errors.InputError:
        yield from held  # The rows before a bad one are still learnt.
        raise
    yield from held


def read_ahead(items: Iterator[Item]) -> Generator[Item | errors.InputError | None, None, None]:
    """Yields the items, which a second thread reads, and last any error in the data.

    While it waits it yields None now and then, so that the caller can check for a stop.
    """
    ready: queue.Queue[Item | BaseException] = queue.Queue(maxsize=2)
    closed = threading.Event()

    def offer(item: Item | BaseException) -> bool:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                ready.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    def read() -> None:
        try:
            if all(map(offer, items)):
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
                yield None
                continue
            if isinstance(item, StopIteration):
                return
            if isinstance(item, BaseException) and not isinstance(item, errors.InputError):
                raise item
            yield item
    finally:
        closed.set()
        thread.join(timeout=1)
