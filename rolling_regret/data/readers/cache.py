"""Temporary files of arrays, and with them one parse of a large text file for all its passes.

Such a file has no name, so nobody else can open it, and it ends with the process.
"""

import contextlib
import json
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from rolling_regret._core import chunks
from rolling_regret._core.codec import Json
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.words import Words

MIN_BYTES = 2**22  # A smaller file is quick to parse again.
MAX_BYTES = 2**30
_SIZES = struct.Struct("<QQ")  # Of a record's JSON and of its arrays.


class Spool:
    """Records of JSON and arrays, which are all written before any is read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0
        self.close = weakref.finalize(self, self._file.close)

    def append(self, metadata: Json, arrays: dict[str, np.ndarray]) -> None:
        """Writes a record at the end."""
        from safetensors import numpy as safetensors

        text = json.dumps(metadata).encode()
        data = safetensors.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})
        unwritten = memoryview(_SIZES.pack(len(text), len(data)) + text + data)
        self.size += len(unwritten)
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]

    def __iter__(self) -> Iterator[tuple[Json, dict[str, np.ndarray]]]:
        from safetensors import numpy as safetensors

        position = 0
        while position < self.size:
            self._file.seek(position)  # Another reader may have moved it.
            text_size, data_size = _SIZES.unpack(self._file.read(_SIZES.size))
            text = self._file.read(text_size)
            data = self._file.read(data_size)
            position = self._file.tell()
            yield json.loads(text), safetensors.load(data)


class BlockCache:
    """Calls `parse` until a spool has all its blocks. Without room for one, only time is lost."""

    def __init__(self, parse: Callable[[], Iterator[parsed_rows.ParsedRows]]) -> None:
        self._parse = parse
        self._spool: Spool | None = None
        self._headers: list[
            parsed_rows.Header
        ] = []  # Blocks share their columns, so these are small.

    def read(self) -> Iterator[parsed_rows.ParsedRows]:
        """Yields the blocks from the first."""
        if self._spool is None:
            yield from self._parse_and_store()
            return
        for header, (metadata, arrays) in zip(self._headers, self._spool, strict=True):
            yield _load_block(header, metadata, arrays)

    def _parse_and_store(self) -> Iterator[parsed_rows.ParsedRows]:
        spool = None
        headers = []
        with contextlib.suppress(OSError):
            spool = Spool()
        for block in self._parse():
            try:
                if spool and spool.size < MAX_BYTES:
                    _store_block(spool, block)
                    headers.append(block.header)
                else:
                    spool = None
            except OSError:
                spool = None
            yield block
        if spool:
            self._spool = spool
            self._headers = headers


def _store_block(spool: Spool, block: parsed_rows.ParsedRows) -> None:
    metadata: Json = {
        "words": {name: column.values for name, column in block.words.items()},
        "columns": list(block.columns),
    }
    arrays = chunks.to_arrays("numbers", block.numbers)
    arrays |= {f"words.{name}": column.codes for name, column in block.words.items()}
    arrays |= {f"columns.{name}": column for name, column in block.columns.items()}
    if isinstance(block.labels, Words):
        metadata["labels"] = block.labels.values
        arrays["labels"] = block.labels.codes
    else:
        arrays["labels"] = block.labels
    spool.append(metadata, arrays)


def _load_block(
    header: parsed_rows.Header, metadata: Json, arrays: dict[str, np.ndarray]
) -> parsed_rows.ParsedRows:
    labels = arrays["labels"]
    return parsed_rows.ParsedRows(
        header,
        chunks.from_arrays("numbers", arrays),
        Words(labels, metadata["labels"]) if "labels" in metadata else labels,
        {name: Words(arrays[f"words.{name}"], words) for name, words in metadata["words"].items()},
        columns={name: arrays[f"columns.{name}"] for name in metadata["columns"]},
    )
