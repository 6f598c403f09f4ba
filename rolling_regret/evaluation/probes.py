"""When to look inside a learner: after 128, 192, 256, 384, 512 samples, and so on.

The places are fixed, so the record is the same however the stream is cut, and it stays short.
"""

from collections.abc import Iterator

from rolling_regret._core import chunks

_FIRST = 128


def next_probe(position: int) -> int:
    """The first place after `position`."""
    power = max(chunks.next_power_of_two(position + 1), _FIRST)
    halfway = power * 3 // 4
    return halfway if _FIRST <= position < halfway else power


def stretches(position: int, length: int) -> Iterator[tuple[slice, bool]]:
    """Cuts the next `length` samples at the probes: each part's rows, and whether one ends it."""
    begin = 0
    while begin < length:
        probe = next_probe(position + begin) - position
        yield slice(begin, min(probe, length)), probe <= length
        begin = probe
