"""Finds the windows in which huge entries hide a direction from a least-squares solver.

A fill value of 1e20 in two columns of one row makes them parallel to float64 precision. Rank does
not depend on how rows and columns are scaled, so a better scaling can prove that they are not.
"""

import numpy as np

_SAFE_RANGE = 1e10  # Between the largest and the smallest magnitude in a column.
_CLEARLY_SPANNED = 1e-9


def understated(features: np.ndarray, ridge: float, window: int, ranks: np.ndarray) -> np.ndarray:
    """For each window, whether its rows and the penalty's span more than `ranks` directions."""
    found, width = np.zeros(len(ranks), bool), features.shape[1]
    deficient = np.flatnonzero(ranks < (width if ridge else min(width, window)))
    if not len(deficient) or not _is_lopsided(features):
        return found
    pending = [deficient]
    while pending:
        starts = pending.pop()
        rows = np.vstack([features[starts[0] : starts[-1] + window], ridge * np.eye(width)])
        starts = starts[ranks[starts] < _balanced_rank(rows)]
        if len(starts) > 1:
            pending += np.array_split(starts, 2)
        elif len(starts) and len(rows) > window + width:
            pending.append(starts)
        else:
            found[starts] = True
    return found


def _is_lopsided(features: np.ndarray) -> bool:
    sizes = np.abs(features)
    least = sizes.min(axis=0, where=sizes > 0, initial=np.inf)
    return bool((sizes.max(axis=0) / _SAFE_RANGE > least).any())


def _balanced_rank(rows: np.ndarray) -> int:
    """With the least entry of each column scaled to one, and then the largest of each row."""
    sizes = np.abs(rows)
    with np.errstate(over="ignore"):
        rows = np.nan_to_num(rows / sizes.min(axis=0, where=sizes > 0, initial=np.inf))
    for axis in (1, 0):
        largest = np.abs(rows).max(axis=axis, keepdims=True)
        rows = rows / np.where(largest > 0, largest, 1)
    return int(np.linalg.matrix_rank(rows, rtol=_CLEARLY_SPANNED))
