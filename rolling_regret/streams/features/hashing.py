"""Identifiers and words as places in a table, the same in every process and on every machine."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

_ODD_NUMBER, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_ASCII_TOKEN = re.compile(r"[a-z0-9]+|[!-~]")


def seed_of(column: str) -> int:
    return zlib.crc32(column.encode())


def of_word(word: str, seed: int) -> int:
    """A data frame may spell 7 as 7.0, and true as True."""
    if word.endswith(".0") and (whole := _WHOLE_NUMBER.fullmatch(word)):
        word = whole[1]
    return zlib.crc32((word.lower() if word in ("True", "False") else word).encode(), seed)


def of_words(words: Sequence[str], column: str) -> np.ndarray:
    seed = seed_of(column)
    return np.array([of_word(word, seed) for word in words], np.uint64)


def combined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The hashes of pairs. Integers wrap."""
    mixed = (first + np.uint64(1)) * np.uint64(_ODD_NUMBER)
    return (mixed ^ (mixed >> np.uint64(32))) + second


def place(hashes: Any, bits: int) -> Any:
    """For one hash or an array. CRC-32 is linear, so similar words need mixing to be spread."""
    mixed = (hashes * _ODD_NUMBER) & _MASK
    return (((mixed ^ (mixed >> 32)) * _ODD_NUMBER) & _MASK) >> (64 - bits)


def tokens(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The lower-case runs of letters and digits, and each other sign by itself.

    Returns:
        Each token's text and its index among the distinct tokens; and those.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    lower = pc.utf8_lower(pa.array(texts, pa.large_string()))
    spaced = pc.replace_substring_regex(lower, r"([^\pL\pN\pM\pZ\pC])", r" \1 ")
    lists = pc.split_pattern_regex(spaced, r"[\pZ\pC]+")
    found = lists.flatten()
    kept = pc.not_equal(found, "")
    encoded = found.filter(kept).dictionary_encode()
    owners = np.asarray(pc.list_parent_indices(lists).filter(kept))
    return owners, np.asarray(encoded.indices), encoded.dictionary.to_pylist()


def tokens_of_one(text: str) -> list[str]:
    """The distinct `tokens` of one text, without Arrow's fixed costs where that is possible."""
    return list({*_ASCII_TOKEN.findall(text.lower())}) if text.isascii() else tokens([text])[2]
