"""`FirstPass`: what one reading of a stream finds, from which its schema is inferred."""

import collections
import dataclasses
import re

import numpy as np

from rolling_regret._core import errors
from rolling_regret.data import plausibility
from rolling_regret.data.columns import IdType, Role
from rolling_regret.data.feeds import Feeds
from rolling_regret.data.fill_values import NumberSample
from rolling_regret.data.late_labels import AwaitedLabels
from rolling_regret.data.logged import LoggedSurvey
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.time_survey import TimeSurvey
from rolling_regret.data.words import Words

# Identifiers that a number, or a float, cannot stand for.
_SPELT_NUMBER = re.compile(r"(?m)^(\+\d+|-?0\d+|-?\d+\.\d+0)$")
_LONG_NUMBER = re.compile(r"(?m)^-?\d{16,}$")
_ROUNDED_NUMBER = re.compile(r"(?m)^\d([.,]\d{1,5})?E\+[1-9]\d$")


@dataclasses.dataclass
class FirstPass:
    """Totals over the blocks that `update` has been given.

    Attributes:
        header: The latest block's.
        rows: The number of rows, of which `labelled` have a label.
        unpredicted: The rows that have a label but lack a logged prediction. They are skipped, and
            are not among the `labelled`.
        entries: The number of stored feature cells.
        width: The largest number of numeric columns.
        uses_index_zero: A sparse format's row has had the index 0.
        word_labels: The labels are words.
        weighted: Some row has had a weight.
        labels: How often each label came. It stops growing once it is past the limit.
        words: Each word column's distinct values. They stop growing once past the limit.
        filled: The number of each word column's cells that are not missing.
        id_types: What each hashed column must come as, where that matters.
        notes: Warnings about the first block.
        leak: A sentence on the columns that give the first block's labels away.
        sample: Rows of the numeric columns, in which to look for fill values.
        times: What was found of the times.
        awaited: How long the labels took to come.
        feeds: Which of a log's rows have labels and predictions.
        logs: The first logged predictions.
    """

    header: parsed_rows.Header = dataclasses.field(default_factory=parsed_rows.Header)
    rows: int = 0
    labelled: int = 0
    unpredicted: int = 0
    entries: int = 0
    width: int = 0
    uses_index_zero: bool = False
    word_labels: bool = False
    weighted: bool = False
    labels: collections.Counter[str | float] = dataclasses.field(
        default_factory=collections.Counter
    )
    words: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    filled: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    id_types: dict[str, IdType] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    leak: str | None = None
    sample: NumberSample = dataclasses.field(default_factory=NumberSample)
    times: TimeSurvey = dataclasses.field(default_factory=TimeSurvey)
    awaited: AwaitedLabels = dataclasses.field(default_factory=AwaitedLabels)
    feeds: Feeds = dataclasses.field(default_factory=Feeds)
    logs: LoggedSurvey = dataclasses.field(default_factory=LoggedSurvey)

    def update(self, block: parsed_rows.ParsedRows) -> None:
        """Adds the next block to the totals."""
        self._add_words(block)
        self._add_labels(block)
        if not self.rows:
            self.notes = tuple(plausibility.warn_of_row_counters(block))
            self.leak = plausibility.find_leak(block)
        self.sample.update(block, self.rows)
        self.times.update(block)
        self.awaited.update(block)
        self.feeds.update(block)
        self.logs.update(block)

        numbers = block.numbers
        self.header = block.header
        self.rows += block.size
        self.labelled += int((block.has_label & block.has_predictions).sum())
        self.unpredicted += int((block.has_label & ~block.has_predictions).sum())
        self.entries += numbers.size + len(block.words) * block.size
        self.width = max(self.width, numbers.shape[1])
        if block.header.indexed and numbers.nnz and numbers.indices.min() == 0:
            self.uses_index_zero = True
        if "weights" in block.columns:
            self.weighted = True

    def _add_words(self, block: parsed_rows.ParsedRows) -> None:
        for name, column in block.words.items():
            if name in block.header.names_of(Role.HASHED):
                self._add_ids(name, column.values)
            elif name not in block.header.names_of(Role.TEXT):
                self.filled[name] += int((column.codes >= 0).sum())
                distinct = self.words.setdefault(name, set())
                if len(distinct) <= parsed_rows.MAX_CATEGORIES:
                    distinct.update(column.values)

    def _add_ids(self, name: str, ids: list[str]) -> None:
        lines = "\n".join(ids)
        rounded = _ROUNDED_NUMBER.search(lines)
        if rounded:
            raise errors.InputError(
                f"data.hashed: {name!r} has {rounded[0]!r}. A spreadsheet has rounded these "
                "identifiers, so many are now one. Export them as text."
            )
        if self.id_types.get(name) == "text" or _SPELT_NUMBER.search(lines):
            self.id_types[name] = "text"
        elif _LONG_NUMBER.search(lines):
            self.id_types[name] = "integer"

    def _add_labels(self, block: parsed_rows.ParsedRows) -> None:
        labels = block.labels
        has_room = len(self.labels) <= parsed_rows.MAX_CLASSES
        self.word_labels = isinstance(labels, Words)
        if isinstance(labels, Words):
            if has_room:
                self.labels.update(labels.values)
            return
        if has_room:
            values, counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
            self.labels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
