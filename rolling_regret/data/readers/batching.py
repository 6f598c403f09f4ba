"""From parsed rows in any format to batches: missing values, weights, classes and features."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.data import encode
from rolling_regret.data.batch import Batch
from rolling_regret.data.columns import NUMERIC_FIELDS, ROLE_TABLE
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.readers.parsed_rows import ParsedRows
from rolling_regret.data.schema import Schema
from rolling_regret.data.words import MISSING_CODE, UNKNOWN_CODE, Words, name_number

# What a stream counts as it is read.
UNKNOWN = "cells with a category not seen at the start"
MISSING = "missing feature values, taken as 0"
CLIPPED = "wild labels or weights, each taken as the nearest one before it"
_UNLABELLED = "rows skipped for a missing label"
_UNPREDICTED = "rows skipped for a blank logged prediction"

_MAX_BATCH_NUMBERS = 2**22
_MAX_BATCH_ROWS = 2**14


def blank_placeholders(block: ParsedRows, placeholders: Sequence[float]) -> ParsedRows:
    """Puts NaN in place of the numbers that stand for no value. Logged predictions are kept."""
    if not placeholders:
        return block

    def blank(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.where(np.isin(values, np.array(placeholders, values.dtype)), np.nan, values)

    numbers = block.numbers
    if sparse.issparse(numbers):
        entries = (blank(numbers.data), numbers.indices, numbers.indptr)
        numbers = sparse.csr_array(entries, numbers.shape)
    else:
        numbers = blank(numbers)
    labels = block.labels if isinstance(block.labels, Words) else blank(block.labels)
    columns = dict(block.columns)
    for field in NUMERIC_FIELDS.values():
        if field in columns and field != "logged":
            columns[field] = blank(columns[field])
    return dataclasses.replace(block, numbers=numbers, labels=labels, columns=columns)


def add_zero_labels(block: ParsedRows) -> ParsedRows:
    """Gives every row the label 0, for a loss that ignores the label."""
    header = dataclasses.replace(block.header, target=parsed_rows.NO_TARGET)
    return dataclasses.replace(block, header=header, labels=np.zeros(block.size))


def check_weights(block: ParsedRows) -> None:
    """Requires a valid weight in every row that has a label, if the block has weights."""
    weights = block.columns.get("weights")
    if weights is None:
        return
    wrong = block.has_label & ~(weights >= 0)
    if wrong.any():
        row = int(wrong.argmax())
        what = "no weight" if np.isnan(weights[row]) else f"the weight {weights[row]:g}"
        raise errors.InputError(
            f"{block.place(row)} has {what}. A weight is a number from 0, and 0 leaves a row out."
        )


def encode_blocks(
    schema: Schema,
    parsed: Iterable[ParsedRows],
    counts: collections.Counter[str],
    series_names: dict[float, str],
) -> Iterator[Batch]:
    """Yields the labelled rows with their features, in batches of a bounded size.

    Args:
        schema: What the rows are held to.
        parsed: The blocks of a whole stream.
        counts: Is cleared, and then counts the rows and cells that are passed over.
        series_names: Gains the name of each series, by the number that identifies it.
    """
    encoder = encode.Encoder(schema)
    row_size = 1
    if schema.dense:
        row_size = chunks.next_power_of_two(encoder.width + 1)
    length = min(max(_MAX_BATCH_NUMBERS // row_size, 1), _MAX_BATCH_ROWS)
    to_layout = chunks.dense if schema.dense else sparse.csr_array
    counts.clear()
    unlabelled_by_series: dict[float, int] = {}
    for block in parsed:
        cells = cells_of(schema, block)._replace(numbers=_align_indices(schema, block))
        features, unknown = encoder.batch(cells)
        has_label = block.has_label
        counts.update({_UNLABELLED: int((~has_label).sum()), UNKNOWN: unknown})
        counts[_UNPREDICTED] += int((has_label & ~block.has_predictions).sum())
        is_kept = has_label & block.has_predictions
        labels = _encode_labels(schema, block)
        batch = Batch(features, labels, **_select_columns(schema, block))
        if schema.series:
            batch = batch._replace(series=_identify_series(schema, block, series_names))
        if schema.derived.counts_skipped:
            skipped = _count_skipped(batch.series_or_zeros, is_kept, unlabelled_by_series)
            batch = batch._replace(skipped=skipped)
        if not is_kept.all():
            batch = batch.take(is_kept)
        for start in range(0, batch.size, length):
            part = batch.take(slice(start, start + length))
            yield part._replace(features=to_layout(part.features))


def cells_of(schema: Schema, block: ParsedRows) -> encode.Cells:
    """Returns what features are made from, with the local time if the block has times."""
    if "time" not in block.columns:
        return encode.Cells(block.numbers, block.words)
    offset = block.columns["utc_offset"] if schema.keeps_zone else np.zeros(block.size)
    return encode.Cells(block.numbers, block.words, block.columns["time"] + offset, offset)


def _select_columns(schema: Schema, block: ParsedRows) -> dict[str, np.ndarray]:
    """Returns those of the block's per-row columns that the schema has."""
    columns = {}
    if schema.weighted:
        columns["weights"] = block.columns.get("weights", np.ones(block.size))
    elif "weights" in block.columns:
        _require_unit_weights(block)
    if "label_time" in block.columns:
        _require_label_times(block)
    for role, spec in ROLE_TABLE.items():
        if spec.field in block.columns and schema.names_of(role):
            columns[spec.field] = block.columns[spec.field]
    if schema.keeps_zone:
        columns["utc_offset"] = block.columns["utc_offset"]
    return columns


def _require_unit_weights(block: ParsedRows) -> None:
    wrong = block.columns["weights"] != 1
    if wrong.any():
        raise errors.InputError(
            f"{block.place(int(wrong.argmax()))} has a weight, but the pipe's first rows had "
            "none. Give the first row one, such as {1}, or read from a file."
        )


def _require_label_times(block: ParsedRows) -> None:
    wrong = np.isnan(block.columns["label_time"]) & block.has_label
    if wrong.any():
        raise errors.InputError(
            f"{block.place(int(wrong.argmax()))} has a label, but no data.label_time."
        )


def _identify_series(schema: Schema, block: ParsedRows, names: dict[float, str]) -> np.ndarray:
    """Returns each row's series as a number, and adds the new ones to `names`."""
    series = encode.identify_series(block.words, schema.series, schema.exact_series)
    numbers, first_rows = np.unique(series, return_index=True)
    columns = [block.words[name] for name in schema.series]
    for number, row in zip(numbers.tolist(), first_rows.tolist(), strict=True):
        if number not in names:
            parts = [x.values[x.codes[row]] if x.codes[row] >= 0 else "(none)" for x in columns]
            names[number] = ", ".join(parts)
    return series


def _count_skipped(
    series: np.ndarray, has_label: np.ndarray, unlabelled: dict[float, int]
) -> np.ndarray:
    """Counts the rows without a label just before each row, in its series.

    `unlabelled` carries each series' count from one block to the next.
    """
    skipped = np.zeros(len(series))
    is_affected = np.isin(series, [*unlabelled, *series[~has_label]])
    for row in np.flatnonzero(is_affected).tolist():
        if has_label[row]:
            skipped[row] = unlabelled.pop(series[row], 0)
        else:
            unlabelled[series[row]] = unlabelled.get(series[row], 0) + 1
    return skipped


def _align_indices(schema: Schema, block: ParsedRows) -> chunks.Rows:
    """Returns the numeric columns, with a sparse format's indices shifted to the schema's."""
    numbers = block.numbers
    if not block.header.indexed:
        return numbers
    end = schema.width + schema.first_index
    if numbers.shape[1] > end:
        entry = int(np.argmax(numbers.indices >= end))
        row = int(np.searchsorted(numbers.indptr, entry, side="right")) - 1
        raise errors.InputError(
            f"{block.place(row)} has the index {numbers.indices[entry]}, but the last feature "
            f"is {end - 1}. Set data.num_features to the largest index."
        )
    if numbers.indices.min(initial=1) < schema.first_index:
        raise errors.InputError(
            f"{block.place(0)} or a later row has the index 0, which the first rows lacked."
        )
    entries = (numbers.data, numbers.indices - schema.first_index, numbers.indptr)
    return sparse.csr_array(entries, shape=(block.size, schema.width))


def _encode_labels(schema: Schema, block: ParsedRows) -> np.ndarray:
    """Returns the labels as numbers, or as indices into the schema's classes."""
    labels = block.labels
    if schema.classes is None:
        return np.asarray(labels)
    if not isinstance(labels, Words):
        values, codes = np.unique(np.nan_to_num(labels), return_inverse=True)
        names = [name_number(value) for value in values]
        labels = Words(np.where(np.isnan(labels), MISSING_CODE, codes), names)
    indices = labels.recode(schema.classes)
    is_unknown = indices == UNKNOWN_CODE
    if is_unknown.any():
        row = int(is_unknown.argmax())
        raise errors.InputError(
            f"{block.place(row)} has the class {labels.values[labels.codes[row]]!r}, which is "
            f"not among {errors.listing(schema.classes)}. The classes are fixed when a run begins: "
            "with --overwrite, list them all in data.classes, or set model.loss to squared if "
            "the labels are quantities."
        )
    return indices.astype(np.int32)
