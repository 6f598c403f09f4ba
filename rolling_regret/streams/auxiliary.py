"""The columns that are neither features nor labels: the time, and models' logged predictions."""

import dataclasses
import re

import numpy as np

from rolling_regret._core import durations, errors
from rolling_regret.streams import blocks

_FIRST_ROWS = 20_000
_MOST_DISORDERED = 0.25
_SUM_TOLERANCE = 2e-3


@dataclasses.dataclass(frozen=True)
class Seen:
    """What a first pass finds of them. `disorder` is where a time first goes back."""

    first: np.ndarray | None = None
    latest: float = -np.inf
    disordered: int = 0
    disorder: str = ""

    def including(self, block: blocks.ParsedRows) -> "Seen":
        if block.auxiliary is None:
            return self
        first = block.auxiliary if self.first is None else self.first
        if self.first is not None and len(first) < _FIRST_ROWS:
            first = np.vstack([first, block.auxiliary])
        if not block.header.time:
            return Seen(first[:_FIRST_ROWS])
        clock = np.maximum.accumulate(np.append(self.latest, block.auxiliary[:, 0]))[1:]
        behind, disorder = block.auxiliary[:, 0] < clock, self.disorder
        if behind.any() and not disorder:
            row = int(behind.argmax())
            own, before = durations.dates(block.auxiliary[row, 0], clock[row])
            disorder = f"{block.place(row)} has {own}, after a row of {before}"
        return Seen(first[:_FIRST_ROWS], clock[-1], self.disordered + int(behind.sum()), disorder)


def interpret(
    seen: Seen, header: blocks.Header, rows: int, classes: tuple[str, ...] | None
) -> tuple[float | None, list[list[int]], list[str]]:
    """The times' usual spacing, each logged model's columns, and notes that say so."""
    if seen.first is None:
        return None, [], []
    spacing, notes = None, []
    if header.time:
        if seen.disordered > _MOST_DISORDERED * rows:
            raise errors.InputError(
                f"data.time: {seen.disordered:,} of {rows:,} rows are out of order. "
                f"{seen.disorder}. Sort the rows by time, with the oldest first."
            )
        spacing = _spacing(seen.first[:, 0])
        notes.append(
            f"The time is {' and '.join(map(repr, header.time))}. The usual spacing of the samples "
            f"is {durations.described(spacing)}."
        )
        if seen.disordered:
            notes.append(
                f"Warning: some rows are out of order. {seen.disorder}. Sort them by time."
            )
    groups = _models(
        seen.first[:, bool(header.time) :], len(classes or header.outputs or "y"), classes
    )
    groups = [_by_class(group, header.logged, classes or header.outputs) for group in groups]
    for group in groups:
        meanings = [f"the probability of {x!r}" for x in classes or ()]
        meanings = meanings or [f"the predicted {x!r}" for x in header.outputs or [header.target]]
        pairs = zip(group, meanings[-len(group) :], strict=True)
        notes.append(f"Logged: {'; '.join(f'{header.logged[i]!r} is {x}' for i, x in pairs)}.")
    return spacing, groups, notes


def _spacing(times: np.ndarray) -> float:
    """Rows that share a time divide the gap to the next among them."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        raise errors.InputError(
            f"data.time: the first {len(times):,} rows all have the same time, so their spacing is "
            "unknown. Give a finer time, or add the hour's column, as in data.time=day,hour."
        )
    gaps, counts = np.diff(distinct), counts[:-1]
    usual = np.median(gaps)
    if np.mean(np.isclose(gaps, usual, rtol=1e-3)) > 1 / 2:
        return float(usual / np.median(counts))
    ordinary = gaps <= 10 * np.quantile(gaps, 0.99, method="lower")  # Not the outages.
    return float(gaps[ordinary].sum() / counts[ordinary].sum())


def _models(first: np.ndarray, size: int, classes: tuple[str, ...] | None) -> list[list[int]]:
    """With two classes a model has one column, or two that sum to 1. Otherwise it has `size`."""
    count = first.shape[1]
    groups: list[list[int]] = []
    if classes and size == 2:
        while (place := sum(map(len, groups))) < count:
            pair = first[:, place : place + 2]
            both = pair.shape[1] == 2 and not (np.abs(pair.sum(axis=1) - 1) > _SUM_TOLERANCE).any()
            groups.append([place, place + 1] if both else [place])
        return groups
    if count % size:
        what = f"a probability for each of the {size} classes ({errors.listing(classes or ())})"
        advice = " If the labels are quantities, set model.loss to squared." if classes else ""
        raise errors.InputError(
            f"data.logged names {count} column{'s' * (count > 1)}, but each model needs "
            f"{what if classes else f'one for each of the {size} targets'}.{advice}"
        )
    return np.arange(count).reshape(-1, size).tolist()


def _by_class(group: list[int], names: list[str], wanted: tuple[str, ...] | list[str]) -> list[int]:
    """In the order of the classes, if each is named by just one column. Otherwise as given."""
    patterns = (rf"(?i)(?<![^\W\d_]){re.escape(x)}(?![^\W_])" for x in wanted)
    found = [[i for i in group if re.search(pattern, names[i])] for pattern in patterns]
    order = [only for only, *more in filter(None, found) if not more]
    return order if sorted(order) == group else group
