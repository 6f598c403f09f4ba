"""Times that are far ahead of the clock. They are taken as mistyped until others confirm them."""

import numpy as np

from rolling_regret._core import durations

_LEAP_STEPS = 100
_MIN_LEAP = 7 * durations.DAY
_WITNESSES = 6  # A leap counts once so many different times in a row confirm it.


def choose_limit(step: float) -> float:
    """Says how far ahead a time is believed at once, if times are usually `step` apart."""
    if step:
        return max(_LEAP_STEPS * step, _MIN_LEAP)
    return np.inf


def doubt(
    given: np.ndarray, *, now: float, previous: float | None, count: int, limit: float, step: float
) -> tuple[np.ndarray, int]:
    """Returns the times with those in doubt replaced, and the next `count`.

    Args:
        given: The next rows' times.
        now: The clock before them.
        previous: The time that was given for the row before them.
        count: How many different times in a row have been in doubt so far.
        limit: What `choose_limit` gave.
        step: How far a time that is in doubt moves the clock.
    """
    if not count and not (np.diff(given, prepend=now) > limit).any():
        return given, 0
    likely = given.copy()
    for row, time in enumerate(given.tolist()):
        if time > now + limit:
            count += time != previous
            if count < _WITNESSES:
                likely[row] = now + step
        if likely[row] == time:
            count = 0
        now = max(now, likely[row])
        previous = time
    return likely, count
