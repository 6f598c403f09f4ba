"""How a row's numbers and words become features."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks
from rolling_regret.streams.features import derived as derived_lib
from rolling_regret.streams.features.words import Words

MISSING_WORDS = ("", "?", "na", "n/a", "#n/a", "nan", "-nan", "null")
MISSING_IN_PYTHON = (*MISSING_WORDS, "<na>")
TOTAL_WORDS = ("total", "totals", "subtotal", "grand total")


@dataclasses.dataclass(frozen=True)
class Columns:
    """The features are the numeric columns, an indicator for each category, the derived, and lags.

    Attributes:
        width: The number of numeric columns.
        names: Their names, if they have any.
        categories: The categories of each column of words.
        order: The names of all the columns that features come from, in the file's order.
        time: The columns of the time, and `time_forms` how its days were written.
        lags: How long ago each past label is, and `lag_width` how many features it takes.
    """

    width: int
    names: list[str] | None = None
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    order: list[str] | None = None
    derived: derived_lib.Derived | None = None
    time: Sequence[str] = ()
    time_forms: Sequence[str] = ()
    lags: Sequence[int | str] = ()
    lag_width: int = 0

    def to_json(self) -> dict[str, Any]:
        """Without the later fields that are not used, so that a layout keeps its hash."""
        fields = enumerate(dataclasses.asdict(self).items())
        return {name: value for place, (name, value) in fields if place < 4 or value}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Columns":
        derived = content.get("derived") and derived_lib.Derived(**content["derived"])
        return dataclasses.replace(Columns(**content), derived=derived)

    @property
    def blocks(self) -> list[tuple[str, int]]:
        """After the numeric columns: what the features come from, and how many."""
        blocks = [(repr(name), len(known)) for name, known in self.categories.items()]
        blocks += self.derived.blocks.items() if self.derived else ()
        return blocks + [(f"the label of {lag} before", self.lag_width) for lag in self.lags]

    @property
    def num_features(self) -> int:
        return self.width + sum(size for _, size in self.blocks)

    @property
    def hashed(self) -> list[str]:
        """The columns of text that need no list of their values."""
        return self.derived.hashed + self.derived.text if self.derived else []

    def encode(
        self, numbers: chunks.Rows, words: dict[str, Words], times: np.ndarray | None = None
    ) -> chunks.Rows:
        """All but the lags. A missing word is a NaN in its first indicator; an unknown one is 0."""

        def factor(name: str) -> derived_lib.Factor:
            if name not in self.categories:
                values = chunks.dense(numbers[:, [(self.names or []).index(name)]])[:, 0]
                return derived_lib.Factor(np.zeros(len(values), int), values.astype(float), 1)
            places = words[name].among(self.categories[name])
            values = np.select([places == -1, places == -2], [np.nan, 0], 1).astype(np.float32)
            return derived_lib.Factor(np.maximum(places, 0), values, len(self.categories[name]))

        parts = [factor(name).rows() for name in self.categories]
        parts += self.derived.encode(factor, words, times) if self.derived else ()
        return sparse.hstack([sparse.csr_array(numbers), *parts], "csr") if parts else numbers


def sorted_labels(labels: Sequence[str]) -> tuple[str, ...]:
    """In numeric order if they are all numbers, otherwise in alphabetical order."""
    try:
        return tuple(sorted(labels, key=float))
    except ValueError:
        return tuple(sorted(labels))


def number_label(value: float) -> str:
    """The class name of a number, the same for +1, 1 and 1.0."""
    return str(int(value)) if value == int(value) else repr(float(value))
