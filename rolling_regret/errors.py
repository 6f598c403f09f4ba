"""The one exception for a user's mistake, and the argument checks that raise it."""

import difflib
import math
import numbers
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, setting or file that cannot be used. The message names the cause."""


def check_number(
    name: str, value: object, *, positive: bool = False, below: float = math.inf
) -> None:
    """Requires `0 <= value < below`. Tracers and schedules cannot be judged, and pass."""
    if value is None or isinstance(value, str | list | tuple):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not isinstance(value, numbers.Real):
        return
    number = float(value)
    if not 0 <= number < below or (positive and number == 0):
        least = "above 0" if positive else "at least 0"
        most = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be {least} and {most}, not {value}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Requires a whole number that is at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Requires one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise InputError(
            f"{name} cannot be {value!r}.{suggestion(str(value), choices)} "
            f"The choices are {listing(choices, 20)}."
        )


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
