"""The binary formats of arrays, NumPy's .npz and MNIST's IDX, streamed a block at a time."""

import functools
import math
import os
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import words as words_lib
from rolling_regret.data.readers import inputs, parsed_rows, roles

_BLOCK_NUMBERS = 2**20
_FEATURES = ("x", "features", "data", "inputs", "images", "x_train")
_LABELS = ("y", "labels", "label", "target", "targets", "y_train")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False


def _read_rows(stream: inputs.Readable, header: _ArrayHeader, length: int) -> Iterator[np.ndarray]:
    """Yields an array `length` flattened rows at a time."""
    count, *row_shape = header.shape
    if header.fortran_order:  # A row is spread over the whole file.
        whole = np.frombuffer(stream.read(-1), header.dtype).reshape(header.shape, order="F")
        whole = whole.reshape(count, -1)
        yield from (whole[start : start + length] for start in range(0, count, length))
        return
    width = math.prod(row_shape)
    for start in range(0, count, length):
        size = min(length, count - start) * width * header.dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise EOFError(f"it ends before the last of its {count:,} rows")
        yield np.frombuffer(data, header.dtype).reshape(-1, width)
    if stream.read(1):  # Reading to the end also verifies a checksum.
        raise EOFError(f"it goes on after the last of its {count:,} rows")


def _choose_block_length(name: str, features: tuple[int, ...], labels: tuple[int, ...]) -> int:
    """Returns the rows per block, a power of two, if the arrays' shapes fit together."""
    if not features or labels not in (features[:1], (features[0], 1)):
        raise errors.InputError(
            f"{name} needs one label per row, but has features {features} and labels {labels}."
        )
    width = math.prod(features[1:])
    if not 0 < width <= parsed_rows.MAX_FEATURES:
        raise errors.InputError(
            f"{name} has {width:,} features, and the limits are 1 and {parsed_rows.MAX_FEATURES:,}."
        )
    return 1 << max(_BLOCK_NUMBERS // width, 1).bit_length() - 1


def _make_blocks(
    name: str,
    target: str,
    features: Iterator[np.ndarray],
    labels: Iterator[np.ndarray],
    options: parsed_rows.ReadOptions,
) -> Iterator[parsed_rows.ParsedRows]:
    missing = options.missing_words(label=True)
    start = 0
    for numbers, column in zip(features, labels, strict=True):
        place = functools.partial(place_of_row, name, start)
        if numbers.dtype.kind == "f" and np.isinf(numbers).any():
            row, feature = np.argwhere(np.isinf(numbers))[0]
            raise errors.InputError(f"{place(row)}, column {feature} is infinite (inf).")
        parsed = _parse_labels(column.ravel(), missing, place)
        yield parsed_rows.ParsedRows(parsed_rows.Header(target), numbers, parsed, place=place)
        start += len(column)


def _parse_labels(
    labels: np.ndarray, missing: tuple[str, ...], place: parsed_rows.Place
) -> np.ndarray | words_lib.Words:
    if labels.dtype.kind in "US":
        return _parse_words(labels, missing)
    if np.isinf(labels).any():
        row = int(np.isinf(labels).argmax())
        raise errors.InputError(f"{place(row)}, label is infinite (inf).")
    return labels.astype(np.float64)


def _require_same_form(
    parsed: Iterator[parsed_rows.ParsedRows],
) -> Iterator[parsed_rows.ParsedRows]:
    """Yields the blocks of several files, which must agree in width and in the kind of label."""
    width = None
    for block in parsed:
        if width is None:
            width = block.numbers.shape[1]
            label_type = type(block.labels)
        if block.numbers.shape[1] != width or type(block.labels) is not label_type:
            raise errors.InputError(
                f"{block.place(0)} does not have the first file's {width:,} features and kind "
                "of label."
            )
        yield block


def place_of_row(name: str, before: int, row: int) -> str:
    """Names a row of the block that follows so many rows, for a message."""
    return f"{name}, row {before + row + 1:,}"


def _parse_words(column: np.ndarray, missing: tuple[str, ...]) -> words_lib.Words:
    text = np.strings.strip(np.strings.decode(column) if column.dtype.kind == "S" else column)
    present = ~np.isin(np.strings.lower(text), missing)
    values = np.unique(text[present])
    return words_lib.Words(np.where(present, np.searchsorted(values, text), -1), values.tolist())


def read_npz(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Reads .npz files, each with an array of features and one of labels."""
    options.refuse_column_names()
    return _require_same_form(block for file in files for block in _read_npz_file(file, options))


def _read_npz_file(
    file: inputs.Input, options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    if file.once:
        raise errors.InputError("An .npz file cannot be read from a pipe. Give the file's path.")
    damage = (ValueError, SyntaxError, tokenize.TokenError)
    with inputs.explain_damage(file.name, *damage), zipfile.ZipFile(file.path) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if {"format", "shape", "data"} <= set(names):
            raise errors.InputError(
                f"{file.name} is a sparse matrix from scipy.sparse.save_npz, and has no labels. "
                "Write both as LIBSVM, with sklearn.datasets.dump_svmlight_file."
            )
        features, labels = _choose_arrays(file.name, names, options.target)
        with archive.open(f"{features}.npy") as first, archive.open(f"{labels}.npy") as second:
            x = _read_npy_header(first, f"{file.name}: {features!r}", "biuf")
            y = _read_npy_header(second, f"{file.name}: {labels!r}", "biufUS")
            length = _choose_block_length(file.name, x.shape, y.shape)
            yield from _make_blocks(
                file.name,
                labels,
                _read_rows(first, x, length),
                _read_rows(second, y, length),
                options,
            )


def _choose_arrays(file: str, names: list[str], target: str | None) -> tuple[str, str]:
    """Returns the names of the features' array and of the labels'."""
    labels = [name for name in names if name.lower() in _LABELS]
    if target is not None:
        labels = [names[roles.find_column(names, target, "data.target")]]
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


def _read_npy_header(stream: IO[bytes], name: str, kinds: str) -> _ArrayHeader:
    """Reads the header of an array whose type must be of one of these `kinds`."""
    read_header = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(stream) == (1, 0):
        read_header = np.lib.format.read_array_header_1_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.kind not in kinds:
        raise errors.InputError(
            f"{name} has the type {dtype}. Save it as numbers, or labels as text with astype(str); "
            "pickled objects are never loaded."
        )
    return _ArrayHeader(shape, dtype, fortran_order)


def is_idx(head: bytes) -> bool:
    """Tells whether a file that begins so is in the IDX format."""
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and head[3] > 0


def idx_companions(path: str) -> list[str]:
    """Returns the labels' path: `train-labels-idx1-ubyte` for `train-images-idx3-ubyte`."""
    folder, name = os.path.split(path)
    labels, renamed = re.subn("images|patterns", "labels", re.sub(r"idx\d", "idx1", name))
    if renamed and "idx" in name:
        return [os.path.join(folder, labels)]
    return []


def read_idx(
    files: Sequence[inputs.Input], options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    """Reads IDX files of images, each with its file of labels."""
    options.refuse_column_names()
    return _require_same_form(block for file in files for block in _read_idx_file(file, options))


def _read_idx_file(
    file: inputs.Input, options: parsed_rows.ReadOptions
) -> Iterator[parsed_rows.ParsedRows]:
    path = options.labels or next(iter(idx_companions(file.path)), None)
    if path is None or not os.path.isfile(path):
        raise errors.InputError(
            f"{file.name} needs its labels beside it, in {path or 'a second file'}. Give the path "
            "of the images, named like train-images-idx3-ubyte beside train-labels-idx1-ubyte, "
            "or name the labels' file in data.labels."
        )
    labels = inputs.Input(path)
    length = _choose_block_length(file.name, *(_read_idx_shape(each) for each in (file, labels)))
    return _make_blocks(
        file.name, "label", _read_idx_rows(file, length), _read_idx_rows(labels, length), options
    )


def _read_idx_shape(file: inputs.Input) -> tuple[int, ...]:
    with file.open() as stream:
        return _read_idx_header(stream).shape


def _read_idx_rows(file: inputs.Input, length: int) -> Iterator[np.ndarray]:
    with file.open() as stream:
        yield from _read_rows(stream, _read_idx_header(stream), length)


def _read_idx_header(stream: inputs.Readable) -> _ArrayHeader:
    magic = stream.read(4)
    if not is_idx(magic):
        raise EOFError("it has no IDX header")
    _, _, type_code, rank = magic
    sizes = stream.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise EOFError("it has no IDX header")
    return _ArrayHeader(struct.unpack(f">{rank}I", sizes), np.dtype(_IDX_TYPES[type_code]))
