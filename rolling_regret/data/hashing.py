"""Hashes of words and tokens. They are the same in every process and on every machine.

Stored models depend on every value here. Each function of hashes takes an int or an array of
uint64, and gives the same result for both.
"""

import functools
import hashlib
import re
import unicodedata
import zlib
from typing import TypeAlias

import numpy as np

from rolling_regret.data.schema import Tokenizer
from rolling_regret.data.words import normalise

Codes: TypeAlias = int | np.ndarray

ODD_NUMBER = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio.
_MASK = 2**64 - 1
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_RUN_WITHOUT_SPACES = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]+)"
)


def make_seed(column: str) -> int:
    """Returns the seed that keeps one column's words apart from another's."""
    return zlib.crc32(column.encode())


def hash_word(word: str, seed: int) -> int:
    """Returns a word's CRC-32. A data frame may spell 7 as 7.0 and true as True, to no effect."""
    if word.endswith(".0") and _WHOLE_NUMBER.fullmatch(word):
        word = word.removesuffix(".0")
    elif word in ("True", "False"):
        word = word.lower()
    return zlib.crc32(word.encode(), seed)


def combine(hashes: Codes, codes: Codes) -> Codes:
    """Adds one more factor to the hash of a product."""
    total: Codes = _mix(hashes + 1) + codes
    return total & _MASK


def find_bucket(hashes: Codes, bits: int) -> Codes:
    """Returns an index into a table of `2^bits`. CRC-32 is linear, so it is mixed first."""
    return ((_mix(hashes) * ODD_NUMBER) & _MASK) >> (64 - bits)


def _mix(hashes: Codes) -> Codes:
    product = (hashes * ODD_NUMBER) & _MASK
    return product ^ (product >> 32)


@functools.lru_cache(maxsize=2**16)
def find_token_bucket(token: str, column: str, bits: int) -> int:
    """Returns the index of a column's token in a table of `2^bits`."""
    return int(find_bucket(hash_word(token, make_seed(column)), bits))


@functools.lru_cache(maxsize=2**17)
def hash_series_name(word: str) -> int:
    """Returns a hash of 64 bits, which is the same for 7, 07 and 7.0."""
    value = normalise(word)
    spelling = value if isinstance(value, str) else str(value).removesuffix(".0")
    return int.from_bytes(hashlib.blake2b(spelling.encode(), digest_size=8).digest())


def tokenize(text: str, tokenizer: Tokenizer = Tokenizer.WORDS_AND_BIGRAMS) -> set[str]:
    """Returns the distinct runs of letters and digits in lower case, and each other sign by itself.

    With bigrams, each letter and each pair of neighbours stands in for the words of a script that
    has no spaces.
    """
    spaced = text.translate(_SPACING)
    tokens = set[str]()
    if not spaced.isascii() and tokenizer == Tokenizer.WORDS_AND_BIGRAMS:
        parts = _RUN_WITHOUT_SPACES.split(spaced)
        runs = parts[1::2]
        tokens = {run[i : i + size] for run in runs for size in (1, 2) for i in range(len(run))}
        spaced = " ".join(parts[::2])
    return tokens.union(spaced.split(" ")) - {""}


class _Spacing(dict[int, str]):
    """A table for `str.translate` that works out each character when it is first met."""

    def __missing__(self, code_point: int) -> str:
        lower = chr(code_point).lower()[0]
        category = unicodedata.category(lower)
        if category.startswith(("Z", "C")) and category != "Cn":  # Separators and controls.
            self[code_point] = " "
        elif category.startswith(("L", "N", "M")):  # Letters, digits and accents.
            self[code_point] = lower
        else:
            self[code_point] = f" {lower} "
        return self[code_point]


_SPACING = _Spacing()
