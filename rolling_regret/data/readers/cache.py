"""Temporary files of arrays, and with them one parse of a large text file for all its passes.

Such a file has no name, so nobody else can open it, and it ends with the process.
"""

import contextlib
import dataclasses
import json
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rolling_regret._core import chunks
from rolling_regret.data.readers import blocks
from rolling_regret.data.words import Words

LEAST_BYTES, MOST_BYTES = 2**22, 2**30
_HEADER = struct.Struct("<QQ")


class Spool:
    """Records of JSON and arrays, which are all written before any is read."""

    def __init__(self) -> None:
        self._file, self.size = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)

    def append(self, about: Any, arrays: dict[str, np.ndarray]) -> None:
        from safetensors import numpy as safetensors

        text = json.dumps(about).encode()
        data = safetensors.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})
        left = memoryview(_HEADER.pack(len(text), len(data)) + text + data)
        self.size += len(left)
        while left:
            left = left[self._file.write(left) :]

    def __iter__(self) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
        from safetensors import numpy as safetensors

        place = 0
        while place < self.size:
            self._file.seek(place)  # Another reader may have moved it.
            text, data = map(self._file.read, _HEADER.unpack(self._file.read(_HEADER.size)))
            place = self._file.tell()
            yield json.loads(text), safetensors.load(data)


def cached(
    parse: Callable[[], Iterator[blocks.ParsedRows]],
) -> Callable[[], Iterator[blocks.ParsedRows]]:
    """`parse`, from a spool once that has all its blocks.

    Without room for one, only time is lost.
    """
    whole: list[Spool] = []

    def spooling() -> Iterator[blocks.ParsedRows]:
        spool = None
        with contextlib.suppress(OSError):
            spool = Spool()
        for block in parse():
            try:
                if spool and spool.size < MOST_BYTES:
                    spool.append(*_record(block))
                else:
                    spool = None
            except OSError:
                spool = None
            yield block
        whole.extend([spool] if spool else [])

    return lambda: (_block(*record) for record in whole[0]) if whole else spooling()


def _record(block: blocks.ParsedRows) -> tuple[Any, dict[str, np.ndarray]]:
    labels = block.labels
    about = {
        "header": dataclasses.asdict(block.header),
        "words": {name: words.values for name, words in block.words.items()},
        "labels": labels.values if isinstance(labels, Words) else None,
    }
    arrays = {f"words.{name}": words.codes for name, words in block.words.items()}
    arrays["labels"] = labels.codes if isinstance(labels, Words) else labels
    arrays |= {} if block.weights is None else {"weights": block.weights}
    arrays |= {} if block.auxiliary is None else {"auxiliary": block.auxiliary}
    return about, arrays | chunks.to_arrays("numbers", block.numbers)


def _block(about: Any, arrays: dict[str, np.ndarray]) -> blocks.ParsedRows:
    labels = arrays["labels"]
    return blocks.ParsedRows(
        blocks.Header(**about["header"]),
        chunks.from_arrays("numbers", arrays),
        labels if about["labels"] is None else Words(labels, about["labels"]),
        {name: Words(arrays[f"words.{name}"], values) for name, values in about["words"].items()},
        weights=arrays.get("weights"),
        auxiliary=arrays.get("auxiliary"),
    )
