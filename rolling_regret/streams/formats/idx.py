"""MNIST's IDX: a file of images, with its labels in a second file beside it."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rolling_regret._core import errors
from rolling_regret.streams import blocks, inputs
from rolling_regret.streams.formats import arrays, base

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _TYPES and head[3] > 0


def _companions(path: str) -> list[str]:
    """`train-labels-idx1-ubyte` for `train-images-idx3-ubyte`."""
    folder, name = os.path.split(path)
    labels, renamed = re.subn("images|patterns", "labels", re.sub(r"idx\d", "idx1", name))
    return [os.path.join(folder, labels)] if renamed and "idx" in name else []


def read(files: Sequence[inputs.Input], options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    options.refuse_column_names()
    return arrays.same_width(block for file in files for block in _read(file, options))


def _read(file: inputs.Input, options: blocks.Options) -> Iterator[blocks.ParsedRows]:
    path = options.labels or next(iter(_companions(file.path)), None)
    if path is None or not os.path.isfile(path):
        raise errors.InputError(
            f"{file.name} needs its labels beside it, in {path or 'a second file'}. Give the path "
            "of the images, named like train-images-idx3-ubyte beside train-labels-idx1-ubyte, "
            "or name the labels' file in data.labels."
        )
    labels = inputs.Input(path)
    length = arrays.block_length(file.name, *(_shape(each) for each in (file, labels)))
    return arrays.as_blocks(file.name, "label", _rows(file, length), _rows(labels, length), options)


def _shape(file: inputs.Input) -> tuple[int, ...]:
    with file.open() as stream:
        return _header(stream)[0]


def _rows(file: inputs.Input, length: int) -> Iterator[np.ndarray]:
    with file.open() as stream:
        yield from arrays.rows(stream, *_header(stream), length)


def _header(stream: Any) -> tuple[tuple[int, ...], np.dtype]:
    magic = stream.read(4)
    if not _is_idx(magic) or len(sizes := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise EOFError("it has no IDX header")
    return struct.unpack(f">{magic[3]}I", sizes), np.dtype(_TYPES[magic[2]])


def _recognises(preview: base.Preview) -> bool:
    return _is_idx(preview.head)


FORMAT = base.Format(("idx",), _recognises, read, companions=_companions, takes_labels=True)
