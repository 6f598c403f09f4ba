"""Words as data: columns of them, the spellings of one word, and the names of classes."""

import decimal
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

MISSING_CODE = -1
UNKNOWN_CODE = -2
_TRUTH_VALUES = {"false": "0", "true": "1"}


class Words(NamedTuple):
    """A column of text, as indices into its distinct values. A missing cell has `MISSING_CODE`."""

    codes: np.ndarray
    values: list[str]

    def recode(self, known: Sequence[str]) -> np.ndarray:
        """Returns each cell's index in `known`, or else `MISSING_CODE` or `UNKNOWN_CODE`."""
        indices = _index_spellings(known)
        new_codes = [
            indices[word] if word in indices else indices.get(fold(word), UNKNOWN_CODE)
            for word in self.values
        ]
        return np.array([*new_codes, MISSING_CODE])[self.codes]


class Vocabulary:
    """Known words, however they are spelt: a data frame makes 1.0 of 1, of 01 and of True."""

    def __init__(self, words: Sequence[str]) -> None:
        self._by_spelling = _index_spellings(words)
        self._by_meaning = {normalise(word): index for word, index in self._by_spelling.items()}

    def find(self, word: str) -> int | None:
        """Returns the word's index, or None if it is not known in any spelling."""
        index = self._by_spelling.get(word)
        if index is None:
            index = self._by_spelling.get(fold(word))
        if index is None:
            index = self._by_meaning.get(normalise(word))
        return index


def fold(word: str) -> str:
    """Returns the form that words share if they are equal under Unicode's NFKC."""
    return unicodedata.normalize("NFKC", word).strip()


def merge_spellings(words: Iterable[str]) -> set[str]:
    """Keeps one of the words that fold alike: the folded form, if that is among them."""
    spellings: dict[str, str] = {}
    for word in sorted(words):
        folded = fold(word)
        if word == folded or folded not in spellings:
            spellings[folded] = word
    return set(spellings.values())


def _index_spellings(words: Sequence[str]) -> dict[str, int]:
    """Gives each word's index, also by its folded form. Listed words are always kept apart."""
    folded = {fold(word): index for index, word in enumerate(words)}
    return folded | {word: index for index, word in enumerate(words)}


def normalise(word: str) -> str | decimal.Decimal:
    """Returns a value that is equal for all spellings of a number."""
    try:
        number = decimal.Decimal(_TRUTH_VALUES.get(word.lower(), word))
    except decimal.InvalidOperation:
        return word.strip()
    return number if number.is_finite() else word


def sort_words(words: Iterable[str]) -> tuple[str, ...]:
    """Sorts words in numeric order if they are all numbers, and otherwise alphabetically."""
    words = list(words)
    try:
        return tuple(sorted(words, key=float))
    except ValueError:
        return tuple(sorted(words))


def name_number(value: float) -> str:
    """Returns the class name of a number, which is the same for +1, 1 and 1.0."""
    if value == int(value):
        return str(int(value))
    return repr(float(value))
