"""Labels that come late: how long they are waited for, and which rows can be learnt meanwhile.

Rows are learnt in order, so those after a label that may still come must wait. A label that took
longer than the patience is taken as missing, whether or not it has come yet. So while the patience
stays the same, the rows that can be learnt are only ever added to.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rolling_regret._core import durations
from rolling_regret.data.readers.parsed_rows import ParsedRows
from rolling_regret.data.words import MISSING_CODE, Words

TOO_LATE = "labels that came too late to be waited for, taken as missing"

_QUANTILE = 0.98
_MARGIN = 1.5  # The patience is at least so many times that quantile of the waits.


class LabelCounts(NamedTuple):
    """Of the labelled rows, how many can be learnt now, and how many wait for earlier labels."""

    ready: int
    waiting: int


class AwaitedLabels:
    """The rows' times and their labels' waits, in a stream that says when labels became known."""

    def __init__(self) -> None:
        self._times: list[np.ndarray] = []
        self._waits: list[np.ndarray] = []  # NaN where there is no label.

    def update(self, block: ParsedRows) -> None:
        """Adds the next block."""
        if "label_time" not in block.columns:
            return
        # A label without a time is refused later, by its line.
        waits = np.where(block.has_label, np.nan_to_num(_compute_waits(block)), np.nan)
        is_kept = block.has_predictions  # Any other row is skipped, with or without its label.
        self._times.append(block.columns["time"][is_kept])
        self._waits.append(waits[is_kept])

    def find_usual_wait(self) -> float | None:
        """Finds the time within which nearly all labels came, if any came with a time."""
        waits = np.concatenate(self._waits or [np.zeros(0)])
        if np.isnan(waits).all():
            return None
        return float(np.nanquantile(waits, _QUANTILE, method="lower"))

    def choose_patience(self, dated: bool) -> float | None:
        """Chooses how long to wait for a label: a power of two, of days or of plain steps."""
        usual = self.find_usual_wait()
        if usual is None:
            return None
        unit = durations.DAY if dated else 1
        return unit * 2.0 ** math.ceil(math.log2(max(_MARGIN * usual, 1) / unit))

    def count(self, patience: float, now: float, by_time: bool) -> LabelCounts:
        """Counts the labels that came in time, before and after the first that may still come.

        Args:
            patience: How long a label is waited for.
            now: The stream's latest time.
            by_time: The rows are learnt in order of time, and not in the file's.
        """
        times = np.concatenate(self._times)
        waits = np.concatenate(self._waits)
        if by_time:
            order = np.argsort(times, kind="stable")
            times = times[order]
            waits = waits[order]
        in_time = waits <= patience
        total = int(in_time.sum())
        may_come = np.isnan(waits) & (times >= now - patience)
        ready = int(in_time[np.cumsum(may_come) == 0].sum())
        if not ready:  # The log is so young that waiting would leave no row.
            return LabelCounts(total, 0)
        return LabelCounts(ready, total - ready)


def blank_stragglers(
    blocks: Iterable[ParsedRows], patience: float, counts: collections.Counter[str]
) -> Iterator[ParsedRows]:
    """Yields the blocks without the labels that took longer than `patience`, and counts those."""
    for block in blocks:
        is_late = block.has_label & (_compute_waits(block) > patience)
        counts[TOO_LATE] += int(is_late.sum())
        labels = block.labels
        if isinstance(labels, Words):
            labels = Words(np.where(is_late, MISSING_CODE, labels.codes), labels.values)
        else:
            labels = np.where(is_late, np.nan, labels.T).T
        yield dataclasses.replace(block, labels=labels)


def _compute_waits(block: ParsedRows) -> np.ndarray:
    return block.columns["label_time"] - block.columns["time"]
