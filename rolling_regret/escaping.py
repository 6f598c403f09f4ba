"""Users' text stays text: nothing in it can steer a terminal or a page."""

import re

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


def printable(line: str) -> str:
    """With the characters that are unseen, or that steer the text around them, spelt out."""
    return _UNPRINTABLE.sub(lambda match: match["flag"] or ascii(match[0])[1:-1], line)
