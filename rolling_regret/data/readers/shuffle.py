"""Sorts or shuffles a stream that need not fit in memory.

Each sample has a key, random for a shuffle, and the result is in the order of the keys. A large
stream is first dealt into temporary files by ranges of keys, which does not change that order.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret.data.batch import Batch, concatenate
from rolling_regret.data.readers import cache

PILE_BYTES = 2**26
_MAX_PILES = 128  # Open files. A pile that is still too large is dealt again.
_BATCH_ROWS = 4096

Keyed: TypeAlias = tuple[np.ndarray, Batch]  # A batch, after a key for each of its rows.


def shuffle(stream: Iterable[Batch], size: int, seed: int) -> Iterator[Batch]:
    """Yields the rows of a stream of about `size` bytes in a uniformly random order."""
    rng = np.random.default_rng(seed)
    return sort_by_keys(((rng.random(batch.size), batch) for batch in stream), size)


def sort_by_keys(parts: Iterable[Keyed], size: int) -> Iterator[Batch]:
    """Sorts rows by keys that are spread evenly from 0 to 1. Equal ones keep their order."""
    try:
        yield from _sort_range(parts, size, 0.0, 1.0)
    except OSError as error:
        raise errors.InputError(
            f"Reordering the rows needs about {size / 1e9:.1f} GB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Free some space, or set TMPDIR."
        ) from error


def _sort_range(parts: Iterable[Keyed], size: float, low: float, high: float) -> Iterator[Batch]:
    """Sorts rows of about `size` bytes, whose keys lie between `low` and `high`."""
    if size <= PILE_BYTES:
        yield from _sort_in_memory(list(parts))
        return
    count = min(int(size // PILE_BYTES) + 1, _MAX_PILES)
    edges = np.linspace(low, high, count + 1)
    with contextlib.ExitStack() as stack:
        piles = [stack.enter_context(contextlib.closing(cache.Spool())) for _ in range(count)]
        for keys, batch in parts:
            indices = np.searchsorted(edges[1:-1], keys)
            for index in np.unique(indices):
                rows = np.flatnonzero(indices == index)
                piles[index].append({}, _to_arrays(keys[rows], batch.take(rows)))
        for index, pile in enumerate(piles):
            dealt = (_from_arrays(arrays) for _, arrays in pile)
            yield from _sort_range(dealt, size / count, edges[index], edges[index + 1])
            pile.close()


def _to_arrays(keys: np.ndarray, batch: Batch) -> dict[str, np.ndarray]:
    return serialise.to_arrays({"keys": keys} | batch.columns())


def _from_arrays(arrays: dict[str, np.ndarray]) -> Keyed:
    columns = serialise.from_arrays(arrays, dict.fromkeys(Batch._fields))
    present = {name: column for name, column in columns.items() if column is not None}
    return arrays["keys"], Batch(**present)


def _sort_in_memory(parts: list[Keyed]) -> Iterator[Batch]:
    if not parts:
        return
    keys = np.concatenate([keys for keys, _ in parts])
    whole = concatenate([batch for _, batch in parts])
    parts.clear()
    order = np.argsort(keys, kind="stable")
    for first in range(0, len(order), _BATCH_ROWS):
        yield whole.take(order[first : first + _BATCH_ROWS])
