"""A plain file of checksummed records, each some JSON and some arrays. Nothing is pickled."""

import json
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

_HEADER = struct.Struct("<QQI")


class DamagedRecordError(Exception):
    """A record is not as it was written."""


def write(file: IO[bytes], about: Any, arrays: dict[str, np.ndarray]) -> None:
    """Appends a record."""
    from safetensors import numpy as safetensors

    text = json.dumps(about).encode()
    data = safetensors.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})
    file.writelines([_HEADER.pack(len(text), len(data), zlib.crc32(data, zlib.crc32(text))), text])
    file.write(data)


def read(file: IO[bytes]) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
    """All the records of a file."""
    from safetensors import numpy as safetensors

    size = file.seek(0, 2)
    file.seek(0)
    while header := file.read(_HEADER.size):
        text_size, data_size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
        if file.tell() + text_size + data_size > size:
            raise DamagedRecordError
        text, data = file.read(text_size), file.read(data_size)
        if zlib.crc32(data, zlib.crc32(text)) != checksum:
            raise DamagedRecordError
        yield json.loads(text), safetensors.load(data)
