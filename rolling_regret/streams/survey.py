"""The first pass: finds the width, the categories and the classes, and what looks wrong."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from rolling_regret._core import errors
from rolling_regret.streams import asides, blocks, checks
from rolling_regret.streams.features import columns

_MOST_GUESSED_CLASSES = 50
_MOST_OBVIOUS_CLASSES = 10
_LEAST_IDENTIFIERS = 20


@dataclasses.dataclass(frozen=True)
class Survey:
    """Totals over some blocks: `functools.reduce(Survey.including, blocks, Survey())`.

    `labels` and `words` hold distinct values, and stop growing once past their limits. `filled`
    counts each word column's cells that are not missing.
    """

    schema: blocks.Schema = dataclasses.field(default_factory=blocks.Schema)
    rows: int = 0
    labelled: int = 0
    entries: int = 0
    width: int = 0
    uses_index_zero: bool = False
    word_labels: bool = False
    weighted: bool = False
    label_norm: float = 0.0
    labels: frozenset[str | float] = frozenset()
    words: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    filled: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    of_asides: asides.Seen = dataclasses.field(default_factory=asides.Seen)

    def including(self, block: blocks.ParsedRows) -> "Survey":
        """The survey of these blocks and one more."""
        numbers, labels = block.numbers, block.labels
        words, filled = dict(self.words), dict(self.filled)
        for name, column in block.words.items():
            if name in block.schema.hashed + block.schema.text:
                continue
            filled[name] = filled.get(name, 0) + int((column.codes >= 0).sum())
            seen = words.setdefault(name, frozenset())
            if len(seen) <= blocks.MOST_CATEGORIES and not seen.issuperset(column.values):
                words[name] = seen.union(column.values)
        label_norm, distinct = self.label_norm, self.labels
        if not isinstance(labels, columns.Words):
            label_norm = float(np.hypot.reduce(np.nan_to_num(labels).ravel(), initial=label_norm))
        if len(distinct) <= blocks.MOST_CLASSES:
            distinct = distinct.union(_distinct(labels))
        index_zero = block.schema.indexed and bool(numbers.nnz and numbers.indices.min() == 0)
        return Survey(
            schema=block.schema,
            rows=self.rows + numbers.shape[0],
            labelled=self.labelled + int(is_labelled(labels).sum()),
            entries=self.entries + numbers.size + len(block.words) * numbers.shape[0],
            width=max(self.width, numbers.shape[1]),
            uses_index_zero=self.uses_index_zero or index_zero,
            word_labels=isinstance(labels, columns.Words),
            weighted=self.weighted or block.weights is not None,
            label_norm=label_norm,
            labels=distinct,
            words=words,
            filled=filled,
            notes=self.notes if self.rows else _first_notes(block),
            of_asides=self.of_asides.including(block),
        )

    def classes(self, classify: bool | None) -> tuple[tuple[str, ...] | None, list[str]]:
        """The sorted class names, or None if the labels are numbers to predict; and warnings."""
        target = self.schema.target
        notes: list[str] = []
        if self.schema.outputs and not classify:
            return None, notes
        if self.word_labels and classify is False:
            examples = errors.listing(sorted(map(str, self.labels)), 3)
            raise errors.InputError(
                f"The labels in {target!r} are words ({examples}), which need the hinge or "
                "logistic loss. If that is the wrong column, set data.target."
            )
        if classify is None and not self.word_labels:
            whole = all(float(label).is_integer() for label in self.labels)
            most = 2 if self.schema.quantity else _MOST_GUESSED_CLASSES
            classify = whole and len(self.labels) <= most
            if classify and len(self.labels) > _MOST_OBVIOUS_CLASSES:
                notes.append(
                    f"Warning: the {len(self.labels)} whole numbers in {target!r} are taken as "
                    "classes. If they are quantities, set model.loss to squared."
                )
        if classify is False:
            return None, notes
        if len(self.labels) > blocks.MOST_CLASSES:
            raise errors.InputError(
                f"{target!r} has more than {blocks.MOST_CLASSES:,} classes, which is the limit. "
                "Check data.target, or use the squared loss for numbers."
            )
        names = [x if isinstance(x, str) else columns.number_label(x) for x in self.labels]
        return columns.sorted_labels(names), notes + _lookalikes(target, names)

    def label_size(self) -> float:
        """The power of two nearest to the numeric labels' root mean square."""
        size = self.label_norm / math.sqrt(self.labelled)
        return 2.0 ** round(math.log2(size)) if 0 < size < 1e300 else 1.0

    def categories(self, options: blocks.Options) -> tuple[dict[str, list[str]], list[str]]:
        """The categories of each word column, but for those like identifiers; and notes on them."""
        result, notes, asked = {}, [], {name.strip().casefold() for name in options.categorical}
        if not options.legacy:
            asked = {name.casefold() for name in (*self.schema.asked, *self.schema.declared)}
        for name, seen in self.words.items():
            if totals := sorted(word for word in seen if word.lower() in columns.TOTAL_WORDS):
                notes.append(f"Warning: {name!r} has {totals[0]!r}. Remove any row of totals.")
            if (
                len(seen) > blocks.MOST_CATEGORIES
                and name in self.schema.asked
                and not options.legacy
            ):
                raise errors.InputError(
                    f"data.categorical: {name!r} has more than {blocks.MOST_CATEGORIES:,} values, "
                    "which is the limit. Name it in data.hashed instead, or in data.ignore."
                )
            mostly_new = len(seen) >= _LEAST_IDENTIFIERS and len(seen) > self.filled[name] / 2
            if len(seen) > blocks.MOST_CATEGORIES or (mostly_new and name.casefold() not in asked):
                count = f"{min(len(seen), blocks.MOST_CATEGORIES):,} different values or more"
                notes.append(
                    f"Left out {name!r}: with {count}, it looks like an identifier. To use it, "
                    "name it in data.hashed, or in data.text if it holds sentences."
                )
            elif seen:
                notes.append(f"One-hot encoded {name!r}: {len(seen):,} categories.")
                notes += _lookalikes(name, seen)
                result[name] = list(columns.sorted_labels(list(seen)))
        return result, notes


def is_labelled(labels: np.ndarray | columns.Words) -> np.ndarray:
    """Which rows have all their labels."""
    if isinstance(labels, columns.Words):
        return labels.codes >= 0
    return ~np.isnan(labels).any(axis=tuple(range(1, labels.ndim)))


def _first_notes(block: blocks.ParsedRows) -> tuple[str, ...]:
    singles = (
        [
            dataclasses.replace(
                block, schema=dataclasses.replace(block.schema, target=name), labels=y
            )
            for name, y in zip(block.schema.outputs, np.asarray(block.labels).T, strict=True)
        ]
        if block.schema.outputs
        else [block]
    )
    return tuple(dict.fromkeys(note for x in singles for note in checks.of_first_rows(x)))


def _distinct(labels: np.ndarray | columns.Words) -> Iterable[str | float]:
    if isinstance(labels, columns.Words):
        return labels.values
    return np.unique(labels[~np.isnan(labels)]).tolist()


def _lookalikes(column: str, values: Iterable[str]) -> list[str]:
    """A warning if two values differ only in case, Unicode form or a final full stop."""
    first: dict[str, str] = {}
    for value in sorted(values):
        other = first.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)
        if other != value:
            return [f"Warning: {column!r} has both {other!r} and {value!r}, taken as different."]
    return []
