"""The streams of a config file's `streams()`, as sources like any other."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret.config import keys
from rolling_regret.experiment import plan
from rolling_regret.models import packing
from rolling_regret.serving import problems
from rolling_regret.streams import base

_MOST_ROWS = 4096  # Of a chunk, so that a whole data set in one is still saved as it goes.
_ROWS_FOR_CLASSES, _MOST_CLASSES = 10_000, 10_000
_HOW_TO_LIST = "List them all in data.classes, or give labels that are no classes as floats."


def open_source(group: plan.Group) -> base.Source:
    """Unless the loss says otherwise, labels of an integer type are classes."""
    config, reads, loss = group.config, set[str](), group.config.model.loss
    classify = problems.loss_named(loss, config, group.file.losses()).classifies if loss else None
    name, seed = config.data.generator, config.data_seed

    def made() -> Any:
        seeded = config.replace({"seed": seed, "data.seed": seed})
        return group.file.streams()[name](keys.as_config_dict(seeded, reads))

    def pieces(given: Any, start: int) -> Iterator[chunks.Chunk]:
        with group.file.explained():
            given = made() if given is None else given
            if isinstance(given, base.Stream):
                given, start = given.chunks_from(start), 0
            yield from base.skipped(_cut(chunks.iterate(given)), start)

    with group.file.explained():
        first = made()
    declared = first if isinstance(first, base.Stream) else None
    classes = config.data.classes or (declared.classes if declared else None)
    rest = pieces(first, 0)
    head = _head(rest, 1 if classes or declared or classify is False else _ROWS_FOR_CLASSES)
    if not head:
        raise errors.InputError(f"The stream {name!r} has no samples.")
    if not (classes or declared or classify is False):
        whole = pieces(first, 0) if isinstance(first, Sequence) else head
        classes = _classes([chunk[1] for chunk in whole], classify)
    if classify and not classes:
        raise errors.InputError(f"The stream {name!r} has no classes. Leave model.loss unset.")
    classes = None if classify is False else classes
    layout = packing.Packing.of(head[0][0], keep_types=config.data.scale == "none")
    if config.data.lags and not layout.is_plain:
        raise errors.InputError("data.lags needs features that are one row of floats.")
    like, unread = pytrees.take(head[0], slice(1)), [itertools.chain(head, rest)]

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        # What was looked at is not asked for again, as it may come only once.
        fresh = unread.pop() if unread and not (start and declared) else None
        for chunk in base.skipped(fresh, start) if fresh else pieces(None, start):
            yield _checked(chunk, like, layout, classes, start)
            start += len(chunk[1])

    stream = base.Stream(
        name,
        layout.width,
        classes,
        declared.length if declared else None,
        chunks_from,
        declared.notes if declared else (),
        num_outputs=like[1].shape[1] if like[1].ndim > 1 else None,
        weighted=len(like) == 3,
    )
    stream = _bounded(stream, config.data.limit, is_endless=bool(declared and not declared.length))
    schema = base.schema_of(stream, "label", config.data.lags)
    opening = _checked(like, like, layout, classes, 0)
    return base.Source(
        stream, schema, opening=opening, packing=layout, label_type=like[1].dtype, reads=reads
    )


def _cut(given: Iterator[Any]) -> Iterator[chunks.Chunk]:
    """Copies, since they are read ahead and a generator may reuse its buffers."""
    for chunk in given:
        features, labels, weights = chunks.parts(chunk)
        features, labels = packing.on_host(features), np.asarray(labels)
        if labels.ndim not in (1, 2) or labels.dtype.kind not in "biuf":
            raise errors.InputError(
                f"Labels must be numbers of the shape (n,) or (n, outputs), not {labels.dtype} of "
                f"the shape {labels.shape}. Anything more can go among the features."
            )
        packing.check_count(features, len(labels))
        whole = chunks.of(features, labels, chunks.checked_weights(weights, len(labels)))
        for first in range(0, len(labels), _MOST_ROWS):
            yield packing.copied(pytrees.take(whole, slice(first, first + _MOST_ROWS)))


def _head(stream: Iterator[chunks.Chunk], rows: int) -> list[chunks.Chunk]:
    head = []
    while rows > 0 and (chunk := next(stream, None)):
        head.append(chunk)
        rows = rows - len(chunk[1]) if chunk[1].dtype.kind in "iu" else 0
    return head


def _classes(labels: list[np.ndarray], classify: bool | None) -> tuple[str, ...] | None:
    if labels[0].ndim > 1 or not (classify or labels[0].dtype.kind in "biu"):
        return None
    least, most = min(x.min() for x in labels), max(x.max() for x in labels)
    if not 0 <= least <= most < _MOST_CLASSES:
        return None
    return tuple(map(str, range(max(int(most) + 1, 2))))


def _checked(
    chunk: chunks.Chunk,
    like: chunks.Chunk,
    layout: packing.Packing,
    classes: tuple[str, ...] | None,
    first: int,
) -> chunks.Chunk:
    features, labels, *weights = chunk
    alike = len(chunk) == len(like) and labels.shape[1:] == like[1].shape[1:]
    if not (
        alike and layout.suits(features) and sparse.issparse(features) == sparse.issparse(like[0])
    ):
        raise errors.InputError(
            f"Sample {first:,} (from 0) is unlike the first, in its shapes or in having a weight."
        )
    chunks.check_finite((np.zeros(0), labels), first)
    if classes and (wrong := ~np.isin(labels, range(len(classes)))).any():
        raise errors.InputError(
            f"Sample {first + wrong.argmax():,} (from 0) has the label {labels[wrong][0]}, but the "
            f"classes are numbered from 0 to {len(classes) - 1}. {_HOW_TO_LIST}"
        )
    return layout.packed(features), labels.astype(np.int32) if classes else labels, *weights


def _bounded(stream: base.Stream, limit: int | None, *, is_endless: bool) -> base.Stream:
    if limit is not None or stream.length:
        return stream
    if is_endless:
        return stream.take(plan.DEFAULT_GENERATED)
    note = "The stream is read to its end. If it has none, set data.limit, or press Ctrl-C."
    return dataclasses.replace(stream, notes=(*stream.notes, note))
