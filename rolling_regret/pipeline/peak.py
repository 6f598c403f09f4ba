"""The peak scale: each feature over its largest magnitude so far, wild values aside.

Peaks are measured on the blocks of `robust`, and stand still between them. A value is wild if it
is over ten times both the peak and its block's third largest. It is clipped, and raises no peak.
One that is off by orders of magnitude, such as a fill value, says nothing and counts as missing.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.pipeline import robust

_BOUND = 2.0
_WILD = 10
_WITNESSES = 3
_OUTDATED = 1e4  # A peak this far above a whole block came from a run of wild values.


def refresh(statistics: np.ndarray, block: chunks.Rows, position: int) -> None:
    """Updates `statistics` in place, from the block that ends after `position` samples."""
    columns, sizes = _largest(block)
    peak = statistics[0, columns] * (position > robust.BLOCK)
    peak = np.where(peak > _OUTDATED * sizes[0], 0, peak)
    usual = np.maximum(peak, sizes[-1])
    usual = np.where(usual > 0, usual, sizes.min(axis=0, where=sizes > 0, initial=np.inf))
    statistics[0, columns] = np.maximum(peak, (sizes * (sizes <= _WILD * usual)).max(axis=0))


def scaled(statistics: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """A feature that has been 0 so far has no unit, so any value counts as one."""
    peak, sizes = statistics[0], np.abs(values)
    unit = np.maximum(peak, sizes / np.where(peak, _BOUND, 1))
    return values / (unit + (unit == 0)) * ((sizes <= _OUTDATED * peak) | (peak == 0))


def _largest(block: chunks.Rows) -> tuple[np.ndarray, np.ndarray]:
    """The columns that have any value but 0, and their few largest magnitudes, as rows."""
    if not sparse.issparse(block):
        padding = np.zeros((_WITNESSES, block.shape[1]), block.dtype)
        ordered = np.sort(np.vstack([padding, np.fmax(np.abs(block), 0)]), axis=0)
        sizes = ordered[::-1][:_WITNESSES].astype(np.float64)
        return np.flatnonzero(sizes[0]), sizes[:, sizes[0] > 0]
    kept = np.abs(block.data) > 0
    indices, values = block.indices[kept], np.abs(block.data[kept])
    values = values[np.lexsort((-values, indices))]
    columns, counts = np.unique(indices, return_counts=True)
    ranks = np.arange(_WITNESSES)[:, None]
    places = np.cumsum(counts) - counts + np.minimum(ranks, counts - 1)
    return columns, np.where(ranks < counts, values[places], 0).astype(np.float64)
