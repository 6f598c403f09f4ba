"""Whether whole numbers are classes or quantities, by how often each comes."""

from collections.abc import Mapping

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data.readers import parsed_rows

_MAX_CLASSES = 50
_FEW_CLASSES = 10
_RARE = 1 / 20  # Of the mean count.
_NOISE = 4  # Standard deviations.


def are_classes(target: str, counts: Mapping[float, int]) -> tuple[bool, str | None]:
    """Tells whether the labels are classes, with a sentence if they could be either.

    Raises:
        InputError: If only the user can tell.
    """
    values = sorted(counts)
    if len(values) > parsed_rows.MAX_CLASSES or not all(float(x).is_integer() for x in values):
        return False, None
    if len(values) < 2 or values in ([0, 1], [-1, 1]):
        return True, None
    what = f"{len(values):,} whole numbers from {values[0]:,.0f} to {values[-1]:,.0f} in {target!r}"
    as_classes = (
        f"The {what} were taken as classes. If they are quantities, set model.loss=squared."
    )
    as_quantities = (
        f"The {what} were taken as quantities. If they are classes, set model.loss=logistic."
    )
    if len(values) == 2:
        return True, as_classes
    if len(values) > _MAX_CLASSES:
        return False, as_quantities
    frequencies = np.array([counts[value] for value in values])
    few = len(values) <= _FEW_CLASSES
    mean = frequencies.mean()
    if (_has_thin_tail(frequencies) or _has_thin_tail(frequencies[::-1])) or (not few and mean < 3):
        return False, as_quantities
    common = frequencies >= _RARE * mean
    if common.mean() >= 0.9 or (few and (common | (frequencies >= 5)).all()):
        return True, as_classes
    raise errors.InputError(
        f"The {what} could be classes or quantities: some are rare, but not only the extremes. Set "
        "model.loss=logistic for classes, or model.loss=squared for quantities."
    )


def _has_thin_tail(frequencies: np.ndarray) -> bool:
    """Tells whether the counts dwindle to a rare last value, with no second peak on the way.

    The first value is left out of that, as many counts have an excess of zeros.
    """
    mean = frequencies.mean()
    tail = frequencies[1 + frequencies[1:].argmax() :]
    is_rare = frequencies[-1] < max(_RARE * mean, min(3, mean / 2)) and frequencies[-2] < mean
    lowest = np.minimum.accumulate(tail)
    return bool(is_rare and (tail - lowest <= _NOISE * np.sqrt(tail + lowest) + mean / 2).all())
