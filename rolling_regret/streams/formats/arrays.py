"""What the binary array formats share: reading rows from a stream of bytes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.streams import blocks
from rolling_regret.streams.features import columns

_BLOCK_NUMBERS = 2**20


def rows(stream: Any, shape: tuple[int, ...], dtype: Any, length: int) -> Iterator[np.ndarray]:
    """An array in C order, `length` flattened rows at a time."""
    width = math.prod(shape[1:])
    for first in range(0, shape[0], length):
        size = min(length, shape[0] - first) * width * dtype.itemsize
        if len(data := stream.read(size)) < size:
            raise EOFError(f"it ends before the last of its {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(-1, width)
    if stream.read(1):  # Reading to the end also verifies a checksum.
        raise EOFError(f"it goes on after the last of its {shape[0]:,} rows")


def block_length(name: str, features: tuple[int, ...], labels: tuple[int, ...]) -> int:
    """The rows per block, for arrays whose shapes fit together."""
    if not features or labels not in (features[:1], (features[0], 1)):
        raise errors.InputError(
            f"{name} needs one label per row, but has features {features} and labels {labels}."
        )
    width = math.prod(features[1:])
    if not 0 < width <= blocks.MOST_FEATURES:
        raise errors.InputError(
            f"{name} has {width:,} features, and the limits are 1 and {blocks.MOST_FEATURES:,}."
        )
    return 1 << max(_BLOCK_NUMBERS // width, 1).bit_length() - 1


def as_blocks(
    name: str,
    target: str,
    features: Iterator[np.ndarray],
    labels: Iterator[np.ndarray],
    options: blocks.Options,
) -> Iterator[blocks.ParsedRows]:
    seen, missing = 0, options.missing_words(label=True)
    for numbers, column in zip(features, labels, strict=True):
        place, column = functools.partial(place_of_row, name, seen), column.ravel()
        for values in (numbers, column[:, None]):
            if values.dtype.kind == "f" and (infinite := np.argwhere(np.isinf(values))).size:
                what = f"column {infinite[0, 1]}" if values is numbers else "label"
                raise errors.InputError(f"{place(infinite[0, 0])}, {what} is infinite (inf).")
        parsed: Any = (
            _words(column, missing) if column.dtype.kind in "US" else column.astype(np.float64)
        )
        yield blocks.ParsedRows(blocks.Schema(target), numbers, parsed, place=place)
        seen += len(column)


def same_width(parsed: Iterator[blocks.ParsedRows]) -> Iterator[blocks.ParsedRows]:
    """The blocks of several files, which must agree in width and in the kind of label."""
    first = None
    for block in parsed:
        form = (block.numbers.shape[1], type(block.labels))
        first = first or form
        if form != first:
            raise errors.InputError(
                f"{block.place(0)} does not have the first file's {first[0]:,} features and kind "
                "of label."
            )
        yield block


def place_of_row(name: str, before: int, row: int) -> str:
    return f"{name}, row {before + row + 1:,}"


def _words(column: np.ndarray, missing: tuple[str, ...]) -> columns.Words:
    text = np.strings.strip(np.strings.decode(column) if column.dtype.kind == "S" else column)
    present = ~np.isin(np.strings.lower(text), missing)
    values = np.unique(text[present])
    return columns.Words(np.where(present, np.searchsorted(values, text), -1), values.tolist())
