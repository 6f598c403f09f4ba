"""NumPy's .npz: an array of features and one of labels, streamed without loading either whole."""

import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import arrays, base, table

_FEATURES = ("x", "features", "data", "inputs", "images", "x_train")
_LABELS = ("y", "labels", "label", "target", "targets", "y_train")


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    options.refuse_column_names()
    return arrays.same_width(block for file in files for block in _read(file, options))


def _read(file: inputs.Input, options: blocks.Options) -> Iterator[blocks.ParsedRows]:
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
            x = _header(first, f"{file.name}: {features!r}", "biuf")
            y = _header(second, f"{file.name}: {labels!r}", "biufUS")
            length = arrays.block_length(file.name, x[0], y[0])
            yield from arrays.as_blocks(
                file.name, labels, _rows(first, *x, length), _rows(second, *y, length), options
            )


def _choose(file: str, names: list[str], target: str | None) -> tuple[str, str]:
    labels = [name for name in names if name.lower() in _LABELS]
    if target is not None:
        labels = [names[table.position(names, target, "data.target")]]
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


def _header(stream: Any, name: str, kinds: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(stream) == (1, 0)
    reader = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = reader(stream)
    if dtype.kind not in kinds:
        raise errors.InputError(
            f"{name} has the type {dtype}. Save it as numbers, or labels as text with astype(str); "
            "pickled objects are never loaded."
        )
    return shape, by_column, dtype


def _rows(
    stream: Any, shape: tuple[int, ...], by_column: bool, dtype: np.dtype, length: int
) -> Iterator[np.ndarray]:
    if not by_column:
        return arrays.rows(stream, shape, dtype, length)
    # In Fortran order a row is spread over the whole file.
    whole = np.frombuffer(stream.read(), dtype).reshape(shape, order="F").reshape(shape[0], -1)
    return (whole[first : first + length] for first in range(0, len(whole), length))


def _recognises(preview: base.Preview) -> bool:
    return any(name.endswith(".npy") for name in preview.members)


FORMAT = base.Format(("npz",), _recognises, read)
