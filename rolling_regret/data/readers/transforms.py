"""From parsed rows in any format to chunks: gaps, weights and features."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import encode
from rolling_regret.data import words as words_lib
from rolling_regret.data.batch import Batch
from rolling_regret.data.columns import Role
from rolling_regret.data.readers import blocks
from rolling_regret.data.schema import Schema

UNKNOWN = "cells with a category not seen at the start"
MISSING = "missing feature values, taken as 0"
CLIPPED = "wild labels or weights, each taken as the nearest one before it"
_CHUNK_NUMBERS = 2**22
_MOST_CHUNK_ROWS = 2**14


def without_placeholders(block: blocks.ParsedRows, numbers: Sequence[float]) -> blocks.ParsedRows:
    """With NaN for these numbers, which stand for no value."""

    def blanked(values: Any) -> Any:
        if sparse.issparse(values):
            return sparse.csr_array(
                (blanked(values.data), values.indices, values.indptr), values.shape
            )
        if not (numbers and isinstance(values, np.ndarray)):
            return values
        with np.errstate(over="ignore"):
            return np.where(np.isin(values, np.array(numbers, values.dtype)), np.nan, values)

    parts = {name: blanked(getattr(block, name)) for name in ("numbers", "labels", "weights")}
    return dataclasses.replace(block, **parts)


def with_zero_labels(block: blocks.ParsedRows) -> blocks.ParsedRows:
    """For a loss that ignores the label."""
    header = dataclasses.replace(block.header, target=blocks.NO_TARGET)
    return dataclasses.replace(block, header=header, labels=np.zeros(block.numbers.shape[0]))


def with_checked_weights(block: blocks.ParsedRows) -> blocks.ParsedRows:
    """The block, if every row that has a label has a valid weight or needs none."""
    if (weights := block.weights) is None:
        return block
    if (wrong := blocks.is_labelled(block.labels) & ~(weights >= 0)).any():
        row = int(wrong.argmax())
        what = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise errors.InputError(
            f"{block.place(row)} has {what}. A weight is a number from 0, and 0 leaves a row out."
        )
    return block


def encoded(
    schema: Schema,
    parsed: Iterable[blocks.ParsedRows],
    counts: collections.Counter[str],
    names: dict[float, str],
) -> Iterator[Batch]:
    """The labelled rows' features, in chunks of a bounded size.

    `counts` start again, and `names` gains those of the series.
    """
    encoder = encode.Encoder(schema)
    row_size = chunks.next_power_of_two(encoder.width + 1) if schema.dense else 1
    length = min(max(_CHUNK_NUMBERS // row_size, 1), _MOST_CHUNK_ROWS)
    counts.clear()
    unlabelled: dict[float, int] = {}
    for block in parsed:
        features, unknown = encoder.batch(
            cells_of(schema, block)._replace(numbers=_numbers(schema, block))
        )
        labelled = blocks.is_labelled(block.labels)
        series = _series(schema, block, names) + np.zeros(len(labelled))
        counts.update(
            {"rows skipped for a missing label": int((~labelled).sum()), UNKNOWN: unknown}
        )
        batch = Batch(features, _labels(schema, block), _weights(schema, block))
        if schema.time or schema.logged or schema.derived.counts_skipped:
            skipped = _skipped(series, labelled | (not schema.derived.counts_skipped), unlabelled)
            batch = batch._replace(**_auxiliary(schema, block, series, skipped))
        batch = batch if labelled.all() else batch.take(labelled)
        for first in range(0, batch.size, length):
            part = batch.take(slice(first, first + length))
            layout = chunks.dense if schema.dense else sparse.csr_array
            yield part._replace(features=layout(part.features))


def cells_of(schema: Schema, block: blocks.ParsedRows) -> encode.Cells:
    """With the local time, if the block has times."""
    if not block.header.time or block.auxiliary is None:
        return encode.Cells(block.numbers, block.words)
    offset = block.auxiliary[:, 1 + len(block.header.logged)] * (schema.keeps_zone)
    return encode.Cells(block.numbers, block.words, block.auxiliary[:, 0] + offset, offset)


def beside(auxiliary: np.ndarray | None, column: np.ndarray) -> np.ndarray:
    """With one more column."""
    return np.column_stack([column] if auxiliary is None else [auxiliary, column])


def _auxiliary(
    schema: Schema, block: blocks.ParsedRows, series: np.ndarray, skipped: np.ndarray
) -> dict[str, np.ndarray]:
    """The time, the logged predictions, and the schema's `timing`."""
    given = np.zeros((len(series), 0)) if block.auxiliary is None else block.auxiliary
    width = bool(schema.time) + len(schema.logged)
    timing = dict(zip(("offset", "known"), given.T[width:], strict=False))
    if (
        "known" in timing
        and (lacks := np.isnan(timing["known"]) & blocks.is_labelled(block.labels)).any()
    ):
        raise errors.InputError(
            f"{block.place(int(lacks.argmax()))} has a label, but no data.label_time."
        )
    timing |= {"series": series, "skipped": skipped}
    fields = {"offset": "utc_offset", "known": "label_time"}
    kept = {"offset": schema.keeps_zone, "known": schema.named(Role.LABEL_TIME)}
    kept |= {"series": schema.series, "skipped": schema.derived.counts_skipped}
    columns = {fields.get(name, name): timing[name] for name in kept if kept[name]}
    if schema.time:
        columns["time"] = given[:, 0]
    if schema.logged:
        columns["logged"] = given[:, bool(schema.time) : width]
    return columns


def _series(schema: Schema, block: blocks.ParsedRows, names: dict[float, str]) -> Any:
    series = encode.series_of(block.words, schema.series)
    for number, row in zip(
        *(x.tolist() for x in np.unique(series, return_index=True)), strict=True
    ):
        if schema.series and number not in names:
            columns = (block.words[name] for name in schema.series)
            names[number] = ", ".join(
                x.values[x.codes[row]] if x.codes[row] >= 0 else "(none)" for x in columns
            )
    return series


def _skipped(series: np.ndarray, labelled: np.ndarray, unlabelled: dict[float, int]) -> np.ndarray:
    """The rows without a label just before each in its series. `unlabelled` carries the counts."""
    skipped = np.zeros(len(series))
    for row in np.flatnonzero(np.isin(series, [*unlabelled, *series[~labelled]])).tolist():
        if labelled[row]:
            skipped[row] = unlabelled.pop(series[row], 0)
        else:
            unlabelled[series[row]] = unlabelled.get(series[row], 0) + 1
    return skipped


def _weights(schema: Schema, block: blocks.ParsedRows) -> np.ndarray | None:
    if block.weights is None:
        return np.ones(block.numbers.shape[0]) if schema.weighted else None
    if not schema.weighted and (other := block.weights != 1).any():
        raise errors.InputError(
            f"{block.place(int(other.argmax()))} has a weight, but the pipe's first rows had "
            "none. Give the first row one, such as {1}, or read from a file."
        )
    return block.weights if schema.weighted else None


def _numbers(schema: Schema, block: blocks.ParsedRows) -> chunks.Rows:
    numbers, width = block.numbers, schema.width
    if not block.header.indexed:
        return numbers
    if numbers.shape[1] > width + schema.first_index:
        entry = int(np.argmax(numbers.indices >= width + schema.first_index))
        row = int(np.searchsorted(numbers.indptr, entry, side="right")) - 1
        raise errors.InputError(
            f"{block.place(row)} has the index {numbers.indices[entry]}, but the last feature "
            f"is {width + schema.first_index - 1}. Set data.num_features to the largest index."
        )
    if numbers.indices.min(initial=1) < schema.first_index:
        raise errors.InputError(
            f"{block.place(0)} or a later row has the index 0, which the first rows lacked."
        )
    entries = (numbers.data, numbers.indices - schema.first_index, numbers.indptr)
    return sparse.csr_array(entries, shape=(numbers.shape[0], width))


def _labels(schema: Schema, block: blocks.ParsedRows) -> np.ndarray:
    labels = block.labels
    if schema.classes is None:
        return np.asarray(labels)
    if not isinstance(labels, words_lib.Words):
        values, codes = np.unique(np.nan_to_num(labels), return_inverse=True)
        names = [words_lib.name_number(value) for value in values]
        labels = words_lib.Words(np.where(np.isnan(labels), -1, codes), names)
    places = labels.recode(schema.classes)
    if (places == -2).any():
        row = int(np.argmax(places == -2))
        raise errors.InputError(
            f"{block.place(row)} has the class {labels.values[labels.codes[row]]!r}, which is "
            f"not among {errors.listing(schema.classes)}. The classes are fixed when a run begins: "
            "with --overwrite, list them all in data.classes, or set model.loss to squared if "
            "the labels are quantities."
        )
    return places.astype(np.int32)
