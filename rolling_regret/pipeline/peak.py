"""The peak scale: each feature over its largest magnitude so far, outliers aside.

Peaks are measured on the blocks of `robust`, and stand still between them. A value is an outlier
if it is over ten times both the peak and its block's third largest. It is clipped, and raises no
peak. One that is off by orders of magnitude, such as a fill value, counts as missing.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.pipeline import robust

_BOUND = 2.0
_OUTLIER_FACTOR = 10
_WITNESSES = 3
_OUTDATED = 1e4  # A peak this far above a whole block came from a run of outliers.


def refresh(statistics: np.ndarray, block: chunks.Rows, position: int) -> None:
    """Updates the peaks in place, from the block that ends after `position` rows."""
    (peaks,) = statistics
    columns, sizes = _find_largest(block)
    peak = peaks[columns] if position > robust.BLOCK else np.zeros(len(columns))
    peak = np.where(peak > _OUTDATED * sizes[0], 0, peak)
    typical = np.maximum(peak, sizes[-1])
    typical = np.where(typical > 0, typical, sizes.min(axis=0, where=sizes > 0, initial=np.inf))
    peaks[columns] = np.maximum(peak, (sizes * (sizes <= _OUTLIER_FACTOR * typical)).max(axis=0))


def apply(statistics: Sequence[np.ndarray] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scales values. For a feature that has been 0 so far, any value counts as one."""
    peak = statistics[0]
    sizes = np.abs(values)
    unit = np.maximum(peak, sizes / np.where(peak, _BOUND, 1))
    return values / (unit + (unit == 0)) * ((sizes <= _OUTDATED * peak) | (peak == 0))


def _find_largest(block: chunks.Rows) -> tuple[np.ndarray, np.ndarray]:
    """Gives the columns that have any value but 0, and their few largest magnitudes as rows."""
    if not sparse.issparse(block):
        padding = np.zeros((_WITNESSES, block.shape[1]), block.dtype)
        ordered = np.sort(np.vstack([padding, np.fmax(np.abs(block), 0)]), axis=0)
        sizes = ordered[::-1][:_WITNESSES].astype(np.float64)
        return np.flatnonzero(sizes[0]), sizes[:, sizes[0] > 0]
    kept = np.abs(block.data) > 0
    indices = block.indices[kept]
    values = np.abs(block.data[kept])
    values = values[np.lexsort((-values, indices))]
    columns, counts = np.unique(indices, return_counts=True)
    ranks = np.arange(_WITNESSES)[:, None]
    entries = np.cumsum(counts) - counts + np.minimum(ranks, counts - 1)
    return columns, np.where(ranks < counts, values[entries], 0).astype(np.float64)
