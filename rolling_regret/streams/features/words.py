"""A column of text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Words(NamedTuple):
    """A column of text, as indices into its distinct values. A missing cell has the index -1."""

    codes: np.ndarray
    values: list[str]

    def among(self, known: Sequence[str]) -> np.ndarray:
        """Each cell's index in `known`: -1 if it is missing, -2 if it is not there."""
        places = {word: place for place, word in enumerate(known)}
        return np.array([*(places.get(word, -2) for word in self.values), -1])[self.codes]
