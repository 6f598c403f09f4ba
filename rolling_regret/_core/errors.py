"""Reports a user's mistakes: the exception, the checks that raise it, and their wording."""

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
    """Requires `0 <= value < below`. Tracers and schedules cannot be judged, and pass.

    Args:
        name: What the message calls the value.
        value: What the user gave.
        positive: Whether to refuse 0 too.
        below: The exclusive upper limit.
    """
    if value is None or isinstance(value, str | list | tuple):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not isinstance(value, numbers.Real):
        return
    number = float(value)
    if not 0 <= number < below or (positive and number == 0):
        lower_limit = "above 0" if positive else "at least 0"
        upper_limit = "finite" if below == math.inf else f"below {below:g}"
        raise InputError(f"{name} must be {lower_limit} and {upper_limit}, not {value}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Requires a whole number that is at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Requires one of `choices`, and suggests the nearest otherwise."""
    choices = list(choices)
    if value not in choices:
        raise InputError(
            f"{name} cannot be {value!r}.{suggestion(str(value), choices)} "
            f"The choices are {listing(choices, 20)}."
        )


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Offers the nearest choice in a sentence that starts with a space, or returns "".

    Args:
        word: What the user wrote.
        choices: What they may have meant.
        cutoff: The similarity, from 0 to 1, below which nothing is offered.
    """
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]!r}?"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Joins names for a message, and only counts those after the first `most`."""
    names = list(names)
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def printable(line: str) -> str:
    """Escapes the characters that are invisible, or that steer the text around them."""

    def escape(match: re.Match[str]) -> str:
        return match["flag"] or ascii(match.group()).strip("'")

    return _UNPRINTABLE.sub(escape, line)
