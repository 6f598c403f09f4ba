"""Finds where learning left off in a log that has lost its first rows."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from rolling_regret.data import checksums
from rolling_regret.data.batch import Batch
from rolling_regret.data.source import Source

_LAST_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Ends:
    """The two ends of the rows that were learnt.

    Attributes:
        first_hash: The first row's hash.
        last_hashes: Those of the last few rows.
        first_time: The first row's time, if there are times, and `last_time` the last row's.
        ties: The number of rows that have the last time.
    """

    first_hash: int
    last_hashes: tuple[int, ...] = ()
    first_time: float | None = None
    last_time: float | None = None
    ties: int = 0


def extend(ends: Ends | None, batch: Batch) -> Ends:
    """Returns the ends after the next batch."""
    if ends is None:
        first_time = None if batch.time is None else float(batch.time[0])
        ends = Ends(int(checksums.hash_each_row(batch.take(slice(1)))[0]), first_time=first_time)
    hashes = checksums.hash_each_row(batch.take(slice(-_LAST_ROWS, None))).tolist()
    ends = dataclasses.replace(ends, last_hashes=(*ends.last_hashes, *hashes)[-_LAST_ROWS:])
    if batch.time is None:
        return ends
    last_time = float(batch.time[-1])
    ties = int(np.sum(batch.time == last_time))
    if last_time == ends.last_time:
        ties += ends.ties
    return dataclasses.replace(ends, last_time=last_time, ties=ties)


def restore_numbering(source: Source, ends: Ends, learnt: int) -> Source | None:
    """Numbers a rotated log's rows from the true start. Returns None if it is no such log.

    The result can be read from row `learnt` on.
    """
    known = _count_known_rows(source, ends, learnt)
    if known is None:
        return None
    dropped = learnt - known

    def batches_from(start: int) -> Iterator[Batch]:
        return source.batches_from(start - dropped)

    return dataclasses.replace(
        source,
        length=None if source.length is None else source.length + dropped,
        batches_from=batches_from,
        digests={},  # Such files must never be taken for the whole stream.
    )


def _count_known_rows(source: Source, ends: Ends, learnt: int) -> int | None:
    """Counts the source's first rows that were learnt, if it begins later than the stream did."""
    batches = iter(source)
    first = next(batches, None)
    if first is None:  # No row that is left has a label.
        return None if ends.last_time is None else 0
    parts = [checksums.hash_each_row(first)]
    if parts[0][0] == ends.first_hash:
        return None
    time_parts = [first.time]
    for batch in batches:
        parts.append(checksums.hash_each_row(batch))
        time_parts.append(batch.time)
    hashes = np.concatenate(parts)

    found = _find_last_rows(hashes, ends.last_hashes)
    if found is not None and found < learnt:
        return found
    if first.time is None or ends.first_time is None or first.time[0] <= ends.first_time:
        return None
    times = np.concatenate([each for each in time_parts if each is not None])
    earlier = int(np.sum(times < ends.last_time))
    if earlier:
        return earlier + min(ends.ties, int(np.sum(times == ends.last_time)))
    # The cut may have fallen among the rows of the last time, or after them.
    (matches,) = np.nonzero(hashes[: ends.ties] == ends.last_hashes[-1])
    if len(matches):
        return int(matches[-1]) + 1
    return 0


def _find_last_rows(hashes: np.ndarray, last_hashes: tuple[int, ...]) -> int | None:
    """Counts the rows up to the end of these, if they occur exactly once.

    The very last is not compared, as its line may have been half written.
    """
    starts = np.arange(len(hashes) - len(last_hashes) + 1)
    for offset, value in enumerate(last_hashes[:-1]):
        starts = starts[hashes[starts + offset] == value]
    if len(starts) != 1:
        return None
    return int(starts[0]) + len(last_hashes)
