"""Whether a challenger's gain over one period is more than luck. See docs/audit.md."""

import math
from typing import NamedTuple

import numpy as np

from rolling_regret.results.records import FALSE_ALARMS

_FEWEST_BLOCKS = 8


class Verdict(NamedTuple):
    recoverable: float
    standard_error: float
    stale: bool


def of(gains: np.ndarray, delay: int, unit: float) -> Verdict:
    """Judges a period by each sample's logged loss less the challenger's.

    Args:
        gains: `(n,)`.
        delay: The most labels that were outstanding. So many neighbours may share their luck.
        unit: The loss that one nat of evidence stands for.
    """
    from scipy import special  # Slow to load, and most launches audit nothing.

    count = min(max(len(gains) // (delay + 1), _FEWEST_BLOCKS), len(gains))
    blocks = np.add.reduceat(gains, np.arange(count) * len(gains) // count)
    total = float(gains.sum())
    if count < 2:
        return Verdict(total, math.nan, False)
    error = math.sqrt(count * blocks.var(ddof=1))
    # Half the rate, as gains are skewed and Student's quantile is only near the truth.
    surprising = total > special.stdtrit(count - 1, 1 - FALSE_ALARMS / 2) * error
    return Verdict(total, error, bool(surprising and total > -math.log(FALSE_ALARMS) * unit))
