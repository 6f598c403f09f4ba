"""How a row's numbers and words become features."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from rolling_regret import chunks

MISSING_WORDS = ("", "?", "na", "n/a", "#n/a", "nan", "-nan", "null")
TOTAL_WORDS = ("total", "totals", "subtotal", "grand total")


class Words(NamedTuple):
    """A column of text, as indices into its distinct values. A missing cell has the index -1."""

    codes: np.ndarray
    values: list[str]

    def among(self, known: Sequence[str]) -> np.ndarray:
        """Each cell's index in `known`: -1 if it is missing, -2 if it is not there."""
        places = {word: place for place, word in enumerate(known)}
        return np.array([*(places.get(word, -2) for word in self.values), -1])[self.codes]


@dataclasses.dataclass(frozen=True)
class Columns:
    """The features are the numeric columns, followed by one indicator for each category.

    Attributes:
        width: The number of numeric columns.
        names: Their names, if they have any.
        categories: The categories of each column of words.
        order: The names of both kinds of column, in the file's order.
    """

    width: int
    names: list[str] | None = None
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    order: list[str] | None = None

    @property
    def num_features(self) -> int:
        return self.width + sum(map(len, self.categories.values()))

    def encode(self, numbers: chunks.Rows, words: dict[str, Words]) -> chunks.Rows:
        """The features. A missing word is a NaN in its first indicator; an unknown one is zero."""
        parts: list[Any] = [numbers]
        for name, categories in self.categories.items():
            places = words[name].among(categories)
            values = np.select([places == -1, places == -2], [np.nan, 0], 1).astype(np.float32)
            entries = (values, np.maximum(places, 0), np.arange(len(places) + 1))
            parts.append(sparse.csr_array(entries, shape=(len(places), len(categories))))
        if len(parts) == 1:
            return numbers
        return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")


def sorted_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """In numeric order if they are all numbers, otherwise in alphabetical order."""
    try:
        return tuple(sorted(labels, key=float))
    except ValueError:
        return tuple(sorted(labels))


def number_label(value: float) -> str:
    """The class name of a number, the same for +1, 1 and 1.0."""
    return str(int(value)) if value == int(value) else repr(float(value))
