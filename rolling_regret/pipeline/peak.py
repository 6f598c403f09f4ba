"""The peak scale: each feature over its largest magnitude so far, outliers aside.

Peaks are measured on the blocks of `robust`, and stand still between them. A value is an outlier
if it is over ten times both the peak and its block's third largest, and then it raises no peak.
Whatever is beyond twice the peak is clipped, so a larger value is never scaled to less. A value
that is off by orders of magnitude gets a bound of its own, by which its row can be discounted: the
prediction should follow its direction, but one such error would slow Adam's steps for good.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.pipeline import robust

_BOUND = 2.0
_ABSURD = 1e4  # Times the peak.
_ABSURD_BOUND = 4.0  # Both bounds are powers of two, which scaling reaches exactly.
DISCOUNT = 2.0**-14  # Of a row's weight. It is not 0, so that the row's loss can be restored.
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
    largest = (sizes * (sizes <= _OUTLIER_FACTOR * typical)).max(axis=0)
    # A rare feature may have only outliers in a block. They count as they were clipped, so that a
    # lone one does little harm, and a range that has really grown is followed step by step.
    largest = np.where(largest > 0, largest, _BOUND * peak)
    peaks[columns] = np.maximum(peak, largest)


def apply(statistics: Sequence[np.ndarray] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Scales values. For a feature that has been 0 so far, any value counts as one."""
    peak = statistics[0]
    sizes = np.abs(values)
    bound = np.where(peak, np.where(sizes > _ABSURD * peak, _ABSURD_BOUND, _BOUND), 1)
    unit = np.maximum(peak, sizes / bound)
    return values / (unit + (unit == 0))


def find_clipped(statistics: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Tells which values `apply` clips."""
    (peak,) = statistics
    return np.abs(values) > np.where(peak, _BOUND * peak, np.inf)


def is_absurd(scaled: np.ndarray) -> np.ndarray:
    """Tells which scaled values were off by orders of magnitude."""
    return np.abs(scaled) > _BOUND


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
