"""Remembers how each piped batch began, so that none is appended twice.

A new batch is held back only while it agrees with an earlier one. The first check comes after a
few rows, so a live stream waits no longer than it does for its columns to be understood.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from rolling_regret._core import chunks, errors
from rolling_regret.launch import data
from rolling_regret.results import records

Marks: TypeAlias = dict[int, int]  # By a number of rows, the checksum of so many first rows.

_FIRST_CHECK, _MOST_ROWS = 100, 10_000
_MOST_BATCHES = 1000


def earlier(about: records.About) -> list[Marks]:
    """The latest batches. A checkpoint that lists none still has the checksum of all its rows."""
    if about.batches is not None:
        return about.batches[-_MOST_BATCHES:]
    return [{about.samples: about.checksum}] if 0 < about.samples <= _MOST_ROWS else []


def extended(marks: Marks, chunk: chunks.Chunk) -> Marks:
    """A batch's marks after its next chunk: at the first check, and as far as it is followed."""
    first = max(marks, default=0)
    last = min(first + len(chunk[1]), _MOST_ROWS)
    if last == first:
        return marks
    marks = marks | _marks_at({min(last, _FIRST_CHECK), last}, chunk, first, marks.get(first, 0))
    return {rows: marks[rows] for rows in (min(last, _FIRST_CHECK), last)}


def unless_repeated(
    stream: Iterator[chunks.Chunk], batches: Sequence[Marks]
) -> Iterator[chunks.Chunk]:
    """The chunks, or a refusal if they begin with an earlier batch.

    A batch that is too short for the first check could recur by chance, so it must be the whole.
    """
    held, seen, checksum = [], 0, 0
    for chunk in stream:
        held.append(chunk)
        end = seen + len(chunk[1])
        places = {end, *(rows for marks in batches for rows in marks)}
        found = _marks_at(places, chunk, seen, checksum)
        seen, checksum = end, found.get(end, checksum)
        batches = [
            marks
            for marks in batches
            if all(found.get(rows, value) == value for rows, value in marks.items())
            and not max(marks) < min(seen, _FIRST_CHECK)
        ]
        if not batches or any(_FIRST_CHECK <= max(marks) <= seen for marks in batches):
            break
    if repeated := [max(marks) for marks in batches if max(marks) <= seen]:
        raise errors.InputError(
            f"This batch was learnt before: its first {max(repeated):,} samples are those of an "
            "earlier one. Nothing was changed. With --append, pipe only new samples."
        )
    yield from held
    held.clear()
    yield from stream


def _marks_at(places: set[int], chunk: chunks.Chunk, first: int, before: int) -> Marks:
    """For the places within a chunk, which follows `first` rows whose checksum is `before`."""
    marks, done = {}, 0
    for end in sorted(x - first for x in places if first < x <= first + len(chunk[1])):
        before = data.checksum(chunks.sliced(chunk, slice(done, end)), before)
        marks[first + end], done = before, end
    return marks
