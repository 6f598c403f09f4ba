"""Sorts or shuffles a stream that need not fit in memory.

Each sample has a key, random for a shuffle, and the result is in the order of the keys. A large
stream is first dealt into temporary files by ranges of keys, which does not change that order.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.streams import cache

PILE_BYTES = 2**26
_MOST_PILES = 128  # Open files. A pile that is still too large is dealt again.
_CHUNK_ROWS = 4096

Keyed: TypeAlias = tuple[np.ndarray, chunks.Chunk]


def shuffled(stream: Iterable[chunks.Chunk], size: int, seed: int) -> Iterator[chunks.Chunk]:
    """The samples of a stream of about `size` bytes, in a uniformly random order."""
    rng = np.random.default_rng(seed)
    return in_order(((rng.random(len(x[1])), x) for x in stream), size)


def in_order(parts: Iterable[Keyed], size: int) -> Iterator[chunks.Chunk]:
    """By keys that are spread evenly from 0 to 1. Equal ones keep their order."""
    try:
        yield from _sorted(parts, size, 0.0, 1.0)
    except OSError as error:
        raise errors.InputError(
            f"Reordering the rows needs about {size / 1e9:.1f} GB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Free some space, or set TMPDIR."
        ) from error


def _sorted(parts: Iterable[Keyed], size: float, low: float, high: float) -> Iterator[chunks.Chunk]:
    if size <= PILE_BYTES:
        yield from _sorted_in_memory(list(parts))
        return
    count = min(int(size // PILE_BYTES) + 1, _MOST_PILES)
    edges = np.linspace(low, high, count + 1)
    with contextlib.ExitStack() as stack:
        piles = [stack.enter_context(contextlib.closing(cache.Spool())) for _ in range(count)]
        for keys, chunk in parts:
            places = np.searchsorted(edges[1:-1], keys)
            for place in np.unique(places):
                rows = np.flatnonzero(places == place)
                piles[place].append(None, _to_arrays(keys[rows], chunks.sliced(chunk, rows)))
        for place, pile in enumerate(piles):
            dealt = (_from_arrays(arrays) for _, arrays in pile)
            yield from _sorted(dealt, size / count, edges[place], edges[place + 1])
            pile.close()


def _to_arrays(keys: np.ndarray, chunk: chunks.Chunk) -> dict[str, np.ndarray]:
    rest = {str(place): part for place, part in enumerate(chunk) if place}
    return {"keys": keys} | rest | chunks.to_arrays("x", chunk[0])


def _from_arrays(arrays: dict[str, np.ndarray]) -> Keyed:
    rest = (arrays[name] for name in sorted(arrays) if name.isdecimal())
    return arrays["keys"], (chunks.from_arrays("x", arrays), *rest)


def _sorted_in_memory(parts: list[Keyed]) -> Iterator[chunks.Chunk]:
    if not parts:
        return
    keys, whole = np.concatenate([x for x, _ in parts]), chunks.joined(x for _, x in parts)
    parts.clear()
    order = np.argsort(keys, kind="stable")
    for first in range(0, len(order), _CHUNK_ROWS):
        yield chunks.sliced(whole, order[first : first + _CHUNK_ROWS])
