"""The binary formats of arrays, NumPy's .npz and MNIST's IDX, streamed a block at a time."""

import functools
import math
import os
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import blocks, inputs, roles

_BLOCK_NUMBERS = 2**20
_FEATURES = ("x", "features", "data", "inputs", "images", "x_train")
_LABELS = ("y", "labels", "label", "target", "targets", "y_train")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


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
    options: blocks.ReadOptions,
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
        yield blocks.ParsedRows(blocks.Header(target), numbers, parsed, place=place)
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


def _words(column: np.ndarray, missing: tuple[str, ...]) -> words_lib.Words:
    text = np.strings.strip(np.strings.decode(column) if column.dtype.kind == "S" else column)
    present = ~np.isin(np.strings.lower(text), missing)
    values = np.unique(text[present])
    return words_lib.Words(np.where(present, np.searchsorted(values, text), -1), values.tolist())


def read_npz(
    files: Sequence[inputs.Input], options: blocks.ReadOptions
) -> Iterator[blocks.ParsedRows]:
    options.refuse_column_names()
    return same_width(block for file in files for block in _npz_blocks(file, options))


def _npz_blocks(file: inputs.Input, options: blocks.ReadOptions) -> Iterator[blocks.ParsedRows]:
    if file.once:
        raise errors.InputError("An .npz file cannot be read from a pipe. Give the file's path.")
    damage = (ValueError, SyntaxError, tokenize.TokenError)
    with inputs.explained(file.name, *damage), zipfile.ZipFile(file.path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if {"format", "shape", "data"} <= set(names):
            raise errors.InputError(
                f"{file.name} is a sparse matrix from scipy.sparse.save_npz, and has no labels. "
                "Write both as LIBSVM, with sklearn.datasets.dump_svmlight_file."
            )
        features, labels = _choose(file.name, names, options.target)
        with archive.open(f"{features}.npy") as first, archive.open(f"{labels}.npy") as second:
            x = _npy_header(first, f"{file.name}: {features!r}", "biuf")
            y = _npy_header(second, f"{file.name}: {labels!r}", "biufUS")
            length = block_length(file.name, x[0], y[0])
            yield from as_blocks(
                file.name,
                labels,
                _npy_rows(first, *x, length),
                _npy_rows(second, *y, length),
                options,
            )


def _choose(file: str, names: list[str], target: str | None) -> tuple[str, str]:
    labels = [name for name in names if name.lower() in _LABELS]
    if target is not None:
        labels = [names[roles.position(names, target, "data.target")]]
    features = [name for name in names if name.lower() in _FEATURES and name not in labels]
    if len(names) == 2:
        labels = labels or [name for name in names if name not in features][-1:]
        features = [name for name in names if name not in labels]
    if len(features) != 1 or len(labels) != 1:
        raise errors.InputError(
            f"{file} has the arrays {errors.listing(names)}. Name the features X, and the labels y "
            "or as in data.target."
        )
    return features[0], labels[0]


def _npy_header(stream: Any, name: str, kinds: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    reader = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = reader(stream)
    if dtype.kind not in kinds:
        raise errors.InputError(
            f"{name} has the type {dtype}. Save it as numbers, or labels as text with astype(str); "
            "pickled objects are never loaded."
        )
    return shape, by_column, dtype


def _npy_rows(
    stream: Any, shape: tuple[int, ...], by_column: bool, dtype: np.dtype, length: int
) -> Iterator[np.ndarray]:
    if not by_column:
        return rows(stream, shape, dtype, length)
    # In Fortran order a row is spread over the whole file.
    whole = np.frombuffer(stream.read(), dtype).reshape(shape, order="F").reshape(shape[0], -1)
    return (whole[first : first + length] for first in range(0, len(whole), length))


def is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and head[3] > 0


def idx_companions(path: str) -> list[str]:
    """`train-labels-idx1-ubyte` for `train-images-idx3-ubyte`."""
    folder, name = os.path.split(path)
    labels, renamed = re.subn("images|patterns", "labels", re.sub(r"idx\d", "idx1", name))
    return [os.path.join(folder, labels)] if renamed and "idx" in name else []


def read_idx(
    files: Sequence[inputs.Input], options: blocks.ReadOptions
) -> Iterator[blocks.ParsedRows]:
    options.refuse_column_names()
    return same_width(block for file in files for block in _idx_blocks(file, options))


def _idx_blocks(file: inputs.Input, options: blocks.ReadOptions) -> Iterator[blocks.ParsedRows]:
    path = options.labels or next(iter(idx_companions(file.path)), None)
    if path is None or not os.path.isfile(path):
        raise errors.InputError(
            f"{file.name} needs its labels beside it, in {path or 'a second file'}. Give the path "
            "of the images, named like train-images-idx3-ubyte beside train-labels-idx1-ubyte, "
            "or name the labels' file in data.labels."
        )
    labels = inputs.Input(path)
    length = block_length(file.name, *(_idx_shape(each) for each in (file, labels)))
    return as_blocks(
        file.name, "label", _idx_rows(file, length), _idx_rows(labels, length), options
    )


def _idx_shape(file: inputs.Input) -> tuple[int, ...]:
    with file.open() as stream:
        return _idx_header(stream)[0]


def _idx_rows(file: inputs.Input, length: int) -> Iterator[np.ndarray]:
    with file.open() as stream:
        yield from rows(stream, *_idx_header(stream), length)


def _idx_header(stream: Any) -> tuple[tuple[int, ...], np.dtype]:
    magic = stream.read(4)
    if not is_idx(magic) or len(sizes := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise EOFError("it has no IDX header")
    return struct.unpack(f">{magic[3]}I", sizes), np.dtype(_IDX_TYPES[magic[2]])
