"""What changes parsed rows in any format: labels from elsewhere, and numbers for no value."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from rolling_regret._core import errors
from rolling_regret.streams import blocks, survey
from rolling_regret.streams.features import columns


def joined(
    rows: Iterator[blocks.ParsedRows], labelled: Iterator[blocks.ParsedRows], path: str
) -> Iterator[blocks.ParsedRows]:
    """The blocks of `rows`, with the labels of `labelled`, which come from the file at `path`."""
    held, words, theirs, count = np.zeros(0), None, blocks.Schema(), 0
    for block in rows:
        size = block.numbers.shape[0]
        while len(held) < size and (more := next(labelled, None)):
            theirs, labels = more.schema, more.labels
            if words := isinstance(labels, columns.Words):
                labels = np.array([*labels.values, None], object)[labels.codes]
            held = np.concatenate([held, labels]) if len(held) else labels
        if len(held) < size:
            raise _uneven(path, f"{count + len(held):,} labels, and there are more rows")
        own, held, count = held[:size], held[size:], count + size
        schema = dataclasses.replace(block.schema, target=theirs.target, outputs=theirs.outputs)
        yield dataclasses.replace(block, schema=schema, labels=_as_words(own) if words else own)
    if spare := len(held) + sum(block.numbers.shape[0] for block in labelled):
        raise _uneven(path, f"{count + spare:,} labels for {count:,} rows")


def without_placeholders(block: blocks.ParsedRows, missing: Sequence[str]) -> blocks.ParsedRows:
    """With NaN for the numbers among the `missing` words, such as -999, however they are spelt."""
    numbers, labels, weights = block.numbers.copy(), block.labels, block.weights
    values = numbers.data if sparse.issparse(numbers) else numbers
    for word in missing:
        with contextlib.suppress(ValueError):
            values[values == float(word)] = np.nan
            if not isinstance(labels, columns.Words):
                labels = np.where(labels == float(word), np.nan, labels)
            if weights is not None:
                weights = np.where(weights == float(word), np.nan, weights)
    return dataclasses.replace(block, numbers=numbers, labels=labels, weights=weights)


def with_zero_labels(block: blocks.ParsedRows) -> blocks.ParsedRows:
    """For a loss that ignores the label."""
    schema = dataclasses.replace(block.schema, target=blocks.NO_TARGET)
    return dataclasses.replace(block, schema=schema, labels=np.zeros(block.numbers.shape[0]))


def with_checked_weights(block: blocks.ParsedRows) -> blocks.ParsedRows:
    """The block, if every row that has a label has a valid weight or needs none."""
    if (weights := block.weights) is None:
        return block
    if (wrong := survey.is_labelled(block.labels) & ~(weights >= 0)).any():
        row = int(wrong.argmax())
        what = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise errors.InputError(
            f"{block.place(row)} has {what}. A weight is a number from 0, and 0 leaves a row out."
        )
    return block


def _as_words(labels: np.ndarray) -> columns.Words:
    places = {word: place for place, word in enumerate(sorted(set(labels) - {None}))}
    return columns.Words(np.array([places.get(word, -1) for word in labels]), list(places))


def _uneven(path: str, what: str) -> errors.InputError:
    return errors.InputError(
        f"data.labels: {path} has {what}. It needs one for each row, in the same order. If a "
        "first line was misjudged, set data.header."
    )
