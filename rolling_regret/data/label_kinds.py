"""Whether whole numbers are classes or quantities, by how often each comes."""

from collections.abc import Mapping

import numpy as np

from rolling_regret._core import errors

_MOST_CLASSES, _FEW_CLASSES = 50, 10
_RARE = 1 / 20  # Of the mean count.
_NOISE = 4  # Standard deviations.


def are_classes(target: str, counts: Mapping[float, int]) -> tuple[bool, str | None]:
    """The answer, and a sentence that gives it if it was not obvious. Or else a question."""
    values = sorted(counts)
    if len(values) > _MOST_CLASSES or not all(float(x).is_integer() for x in values):
        return False, None
    if len(values) <= 2:
        return True, None
    seen = np.array([counts[value] for value in values])
    what = f"{len(values)} whole numbers from {values[0]:,.0f} to {values[-1]:,.0f} in {target!r}"
    few, mean = len(values) <= _FEW_CLASSES, seen.mean()
    if (_has_thin_tail(seen) or _has_thin_tail(seen[::-1])) or (not few and mean < 3):
        return (
            False,
            f"The {what} were taken as quantities. If they are classes, set model.loss=logistic.",
        )
    common = seen >= _RARE * mean
    if common.mean() >= 0.9 or (few and (common | (seen >= 5)).all()):
        return (
            True,
            f"The {what} were taken as classes. If they are quantities, set model.loss=squared.",
        )
    raise errors.InputError(
        f"The {what} could be classes or quantities: some are rare, but not only the extremes. Set "
        "model.loss=logistic for classes, or model.loss=squared for quantities."
    )


def _has_thin_tail(seen: np.ndarray) -> bool:
    """Whether the counts dwindle to a rare last value, with no second peak on the way.

    The first value is left out of that, as many counts have an excess of zeros.
    """
    mean, tail = seen.mean(), seen[1 + seen[1:].argmax() :]
    is_rare = seen[-1] < max(_RARE * mean, min(3, mean / 2)) and seen[-2] < mean
    lowest = np.minimum.accumulate(tail)
    return bool(is_rare and (tail - lowest <= _NOISE * np.sqrt(tail + lowest) + mean / 2).all())
