"""Turns parsed blocks into chunks, once the survey has fixed the columns and classes."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks, errors
from rolling_regret.streams import blocks, survey
from rolling_regret.streams.features import columns

_CHUNK_NUMBERS = 2**22
_MOST_CHUNK_ROWS = 2**14


@dataclasses.dataclass(frozen=True)
class Encoder:
    """`first_index` is the first column's index in a sparse format. `dense` is for the output."""

    columns: columns.Columns
    classes: tuple[str, ...] | None
    first_index: int
    dense: bool
    counts: collections.Counter[str]
    weighted: bool = False
    earlier_counts: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def encode(self, parsed: Iterable[blocks.ParsedRows]) -> Iterator[chunks.Chunk]:
        """The labelled rows, in chunks of a bounded size."""
        row_size = chunks.next_power_of_two(self.columns.num_features + 1) if self.dense else 1
        length = min(max(_CHUNK_NUMBERS // row_size, 1), _MOST_CHUNK_ROWS)
        self.counts.clear()
        self.counts.update(self.earlier_counts)
        for block in parsed:
            times = block.asides[:, 0] if block.schema.time and block.asides is not None else None
            features = self.columns.encode(self._numbers(block), block.words, times)
            labels, labelled = self._labels(block), survey.is_labelled(block.labels)
            self.counts["rows skipped for a missing label"] += int((~labelled).sum())
            for name, known in self.columns.categories.items():
                unknown = block.words[name].among(known) == -2
                self.counts["cells with a category not seen at the start"] += int(unknown.sum())
            chunk = chunks.of(features, labels, self._weights(block))
            chunk += () if block.asides is None else (block.asides,)
            chunk = chunk if labelled.all() else chunks.sliced(chunk, labelled)
            for first in range(0, len(chunk[1]), length):
                rows, *rest = chunks.sliced(chunk, slice(first, first + length))
                yield chunks.dense(rows) if self.dense else sparse.csr_array(rows), *rest

    def _weights(self, block: blocks.ParsedRows) -> np.ndarray | None:
        if block.weights is None:
            return np.ones(block.numbers.shape[0]) if self.weighted else None
        if not self.weighted and (other := block.weights != 1).any():
            raise errors.InputError(
                f"{block.place(int(other.argmax()))} has a weight, but the pipe's first rows had "
                "none. Give the first row one, such as {1}, or read from a file."
            )
        return block.weights if self.weighted else None

    def _numbers(self, block: blocks.ParsedRows) -> chunks.Rows:
        numbers, width = block.numbers, self.columns.width
        if not block.schema.indexed:
            return numbers
        if numbers.shape[1] > width + self.first_index:
            entry = int(np.argmax(numbers.indices >= width + self.first_index))
            row = int(np.searchsorted(numbers.indptr, entry, side="right")) - 1
            raise errors.InputError(
                f"{block.place(row)} has the index {numbers.indices[entry]}, but the last feature "
                f"is {width + self.first_index - 1}. Set data.num_features to the largest index."
            )
        entries = (numbers.data, numbers.indices - self.first_index, numbers.indptr)
        return sparse.csr_array(entries, shape=(numbers.shape[0], width))

    def _labels(self, block: blocks.ParsedRows) -> np.ndarray:
        labels = block.labels
        if self.classes is None:
            return np.asarray(labels)
        if not isinstance(labels, columns.Words):
            values, codes = np.unique(np.nan_to_num(labels), return_inverse=True)
            names = [columns.number_label(value) for value in values]
            labels = columns.Words(np.where(np.isnan(labels), -1, codes), names)
        places = labels.among(self.classes)
        if (places == -2).any():
            row = int(np.argmax(places == -2))
            raise errors.InputError(
                f"{block.place(row)} has the class {labels.values[labels.codes[row]]!r}, which is "
                f"not among {errors.listing(self.classes)}. List all the classes in data.classes, "
                "or set model.loss to squared if the labels are quantities."
            )
        return places.astype(np.int32)
