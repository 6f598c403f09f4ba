"""Checksums of files' bytes, which tell whether the files have only been added to."""

import os
import zlib
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

_READ_BYTES = 2**20


class Digest(NamedTuple):
    """The checksum of a file's first `size` bytes."""

    size: int
    checksum: int


Digests: TypeAlias = dict[str, Digest]  # By the files' absolute paths.


def compute(sizes: Mapping[str, int]) -> Digests:
    """Computes the digests of so many bytes of each file, by its path."""
    return {os.path.abspath(path): _digest(path, size) for path, size in sizes.items()}


def have_only_gained(before: Digests, now: Digests) -> bool:
    """Tells whether there are more bytes, and each file still begins with those that it had."""
    if not before or before == now or not before.keys() <= now.keys():
        return False
    return all(old == now[path] or old == _digest(path, old.size) for path, old in before.items())


def _digest(path: str, size: int) -> Digest:
    checksum = 0
    with open(path, "rb") as file:
        while data := file.read(min(_READ_BYTES, size - file.tell())):
            checksum = zlib.crc32(data, checksum)
        return Digest(file.tell(), checksum)
