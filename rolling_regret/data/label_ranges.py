"""The ranges of a stream's first labels and weights, against which outliers are judged."""

import numpy as np

FIRST_ROWS = 100
_FEWEST_TO_TRIM, _OPENING = 5, 3


def first_range(values: np.ndarray) -> tuple[float, float]:
    """That of a stream's first values without their extremes, as the very first could be wild."""
    ordered = np.sort(values[:FIRST_ROWS])
    trimmed = int(len(ordered) >= _FEWEST_TO_TRIM)
    return float(ordered[trimmed]), float(ordered[-1 - trimmed])


def first_ranges(
    labels: np.ndarray | None, weights: np.ndarray | None
) -> tuple[tuple[float, float], ...]:
    """For each column of numeric labels, and last for the weights. Some must be positive."""
    rows = slice(None) if weights is None else weights > 0
    columns = [] if labels is None else list(labels[rows].reshape(-1, labels[0].size).T)
    return *map(first_range, columns), (1.0, 1.0) if weights is None else first_range(weights[rows])


def openings(rows: np.ndarray) -> np.ndarray:
    """Of some rows of a series and a label, the first few of each series, by series."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    return rows[np.arange(len(rows)) - rows[:, 0].searchsorted(rows[:, 0]) < _OPENING]


def widened(first: tuple[float, float], rows: np.ndarray) -> tuple[float, float]:
    """With the median of each series' `openings`, as a large series is no wild value."""
    _, places, counts = np.unique(rows[:, 0], return_inverse=True, return_counts=True)
    usual = np.median(rows[counts[places] == _OPENING, 1].reshape(-1, _OPENING), axis=1)
    return float(usual.min(initial=first[0])), float(usual.max(initial=first[1]))
