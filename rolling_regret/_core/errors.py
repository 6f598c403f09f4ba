"""A user's mistake: its exception, the checks that raise it, and their text made safe to show."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile(
    r"""
    (?P<flag> \U0001f3f4 [\U000e0030-\U000e007a]{3,7} \U000e007f )  # An emoji, spelt in tags.
    | [\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]  # Controls, line breaks and surrogates.
    | [\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]  # Controls of direction.
    | [\xad\u180e\u200b\u2060-\u2065\u206a-\u206f\ufeff\ufff9-\ufffb]  # Invisible.
    | [\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e007f]
    | (?<![^\x00-\u05ff\u200c\u200d]) [\u200c\u200d]  # Only emoji and later scripts use joiners.
    """,
    re.VERBOSE,
)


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


def printable(line: str) -> str:
    """With the characters that are unseen, or that steer the text around them, spelt out."""
    return _UNPRINTABLE.sub(lambda match: match["flag"] or ascii(match[0])[1:-1], line)
