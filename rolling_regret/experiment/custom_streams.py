"""Opens the streams that a config file's `streams()` defines, as sources like any other."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from rolling_regret import streams
from rolling_regret._core import chunks, errors
from rolling_regret.config import keys
from rolling_regret.data.batch import Batch, skip_rows
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import plan
from rolling_regret.models import packing
from rolling_regret.pipeline import problems

_MAX_BATCH_ROWS = 4096  # So that a whole data set in one chunk is still saved as it goes.
_ROWS_FOR_CLASSES = 10_000
_MAX_CLASSES = 10_000
_HOW_TO_LIST = "List them all in data.classes, or give labels that are no classes as floats."
_READ_TO_THE_END = "The stream is read to its end. If it has none, set data.limit, or press Ctrl-C."


def open_source(group: plan.Group) -> Source:
    """Opens a stream that a config file defines.

    Integer labels are taken as classes, unless the loss says otherwise.
    """
    config = group.config
    name = config.data.generator
    keys_read = set[str]()
    classify = None
    if config.model.loss:
        classify = problems.find_loss(config.model.loss, config, group.file.losses()).classifies

    def make_stream() -> chunks.Data:
        seeded = config.replace({"seed": config.data_seed, "data.seed": config.data_seed})
        with group.file.explain_errors():
            return group.file.streams()[name](keys.as_config_dict(seeded, keys_read))

    def read(stream: chunks.Data, start: int) -> Iterator[Batch]:
        with group.file.explain_errors():
            if isinstance(stream, streams.Stream):
                yield from _copy_batches(stream.chunks_from(start))
            else:
                yield from skip_rows(_copy_batches(chunks.iterate(stream)), start)

    stream = make_stream()
    declared = stream if isinstance(stream, streams.Stream) else None
    classes = config.data.classes or (declared and declared.classes) or None
    must_find_classes = not (classes or declared or classify is False)
    rest = read(stream, 0)
    head = _read_head(rest, _ROWS_FOR_CLASSES if must_find_classes else 1)
    if not head:
        raise errors.InputError(f"The stream {name!r} has no samples.")
    if must_find_classes:
        surveyed = read(stream, 0) if isinstance(stream, Sequence) else head
        classes = _find_classes([batch.labels for batch in surveyed], classify)
    if classify and not classes:
        raise errors.InputError(f"The stream {name!r} has no classes. Leave model.loss unset.")
    if classify is False:
        classes = None

    first_row = head[0].take(slice(1))
    layout = packing.Packing.of(head[0].features, keep_types=config.data.scale == "none")
    if config.data.lags and not layout.is_plain:
        raise errors.InputError("data.lags needs features that are one row of floats.")
    unread = [itertools.chain(head, rest)]

    def batches_from(start: int) -> Iterator[Batch]:
        # The rows that were looked at are not asked for again, as they may come only once.
        if unread and not (start and declared):
            batches = skip_rows(unread.pop(), start)
        else:
            batches = read(make_stream(), start)
        for batch in batches:
            yield _pack(batch, first_row, layout, classes, start)
            start += batch.size

    schema = Schema.of_array(
        layout.width,
        lags=config.data.lags,
        classes=classes,
        outputs=first_row.labels.shape[1] if first_row.labels.ndim > 1 else None,
        weighted=first_row.weights is not None,
    )
    source = Source(
        name,
        schema,
        None,
        batches_from,
        first_row=_pack(first_row, first_row, layout, classes, 0),
        packing=layout,
        label_type=first_row.labels.dtype,
        reads=keys_read,
    )
    if declared:
        source = dataclasses.replace(source, length=declared.length, notes=declared.notes)
    if config.data.limit is not None or source.length:
        return source
    if declared:  # It is known to be endless.
        return source.take(plan.DEFAULT_GENERATED)
    return dataclasses.replace(source, notes=(_READ_TO_THE_END,))


def _copy_batches(given: Iterator[chunks.Chunk]) -> Iterator[Batch]:
    """Checks and copies the chunks, as they are read ahead and a generator may reuse buffers."""
    for chunk in given:
        batch = Batch.from_chunk(chunk)
        features = packing.on_host(batch.features)
        labels = np.asarray(batch.labels)
        if labels.ndim not in (1, 2) or labels.dtype.kind not in "biuf":
            raise errors.InputError(
                f"Labels must be numbers of the shape (n,) or (n, outputs), not {labels.dtype} of "
                f"the shape {labels.shape}. Anything more can go among the features."
            )
        packing.check_count(features, len(labels))
        batch = Batch(features, labels, chunks.validate_weights(batch.weights, len(labels)))
        for first in range(0, batch.size, _MAX_BATCH_ROWS):
            rows = batch.take(slice(first, first + _MAX_BATCH_ROWS))
            yield Batch.from_chunk(packing.copy_aligned(rows.chunk))


def _read_head(batches: Iterator[Batch], rows: int) -> list[Batch]:
    """Reads about so many first rows; or only one batch, if its labels cannot be classes."""
    head = []
    for batch in batches:
        head.append(batch)
        rows -= batch.size
        if rows <= 0 or batch.labels.dtype.kind not in "iu":
            break
    return head


def _find_classes(labels: list[np.ndarray], classify: bool | None) -> tuple[str, ...] | None:
    if labels[0].ndim > 1 or not (classify or labels[0].dtype.kind in "biu"):
        return None
    lowest = min(each.min() for each in labels)
    highest = max(each.max() for each in labels)
    if not 0 <= lowest <= highest < _MAX_CLASSES:
        return None
    return tuple(map(str, range(max(int(highest) + 1, 2))))


def _pack(
    batch: Batch,
    first_row: Batch,
    layout: packing.Packing,
    classes: tuple[str, ...] | None,
    position: int,
) -> Batch:
    """Flattens a batch's features into rows, if it is like the stream's first row."""
    is_alike = (
        (batch.weights is None) == (first_row.weights is None)
        and batch.labels.shape[1:] == first_row.labels.shape[1:]
        and layout.suits(batch.features)
        and sparse.issparse(batch.features) == sparse.issparse(first_row.features)
    )
    if not is_alike:
        raise errors.InputError(
            f"Sample {position:,} (from 0) is unlike the first, in its shapes or in having a "
            "weight."
        )
    labels = batch.labels
    chunks.check_finite((np.zeros(0), labels), position)
    if classes:
        unknown = ~np.isin(labels, range(len(classes)))
        if unknown.any():
            raise errors.InputError(
                f"Sample {position + unknown.argmax():,} (from 0) has the label "
                f"{labels[unknown][0]}, but the classes are numbered from 0 to "
                f"{len(classes) - 1}. {_HOW_TO_LIST}"
            )
        labels = labels.astype(np.int32)
    return batch._replace(features=layout.pack(batch.features), labels=labels)
