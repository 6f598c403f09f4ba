"""`Span`: when a window or a period began and ended."""

import dataclasses
import math

from rolling_regret._core import durations
from rolling_regret._core.codec import Float


@dataclasses.dataclass(frozen=True)
class Span:
    """The times of a window's first and last samples, and the seconds between them."""

    first: str
    last: str
    seconds: Float

    @staticmethod
    def of(first: float, last: float) -> "Span | None":
        """Makes a span from Unix seconds, which are NaN in a stream without times."""
        if math.isnan(first):
            return None
        dates = durations.format_times(first, last)
        return Span(dates[0], dates[1], float(last - first))
