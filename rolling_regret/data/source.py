"""`Source`: batches that can be read from any row, and what is known about them."""

import collections
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from rolling_regret.data.batch import Batch, limit_rows
from rolling_regret.data.digests import Digests
from rolling_regret.data.feeds import Feeds
from rolling_regret.data.schema import Schema
from rolling_regret.models.packing import Packing


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream before lags and scaling, whose missing values are still NaN.

    Attributes:
        name: Where the data comes from.
        schema: Its columns, and the features that are made of them.
        length: The number of rows. None if the stream is endless, or not known to end.
        batches_from: Gives the batches from any row on.
        notes: What was left out or looks wrong, as sentences.
        format: The file format, or "generated".
        counts: Rows and cells that were passed over. They grow as the stream is read.
        piped: Whether it can be read only once.
        files: The size of each file that it is read from, by its path.
        digests: The checksums of those files and of the labels' file.
        labelled: The number of rows with a label, before any limit, if a first pass saw them all.
        new_categories: The words that it found, and that the schema has no category for.
        feeds: What it found of a log's labels and predictions, unless a limit leaves the end out.
        usual_wait: The time within which nearly all labels came, if they have times.
        waiting: The labelled rows past its end, which wait for earlier rows' labels.
        reopen: Opens the same data with another schema, or with None an inferred one, by that pass.
        series_names: The name of each series read so far, by the number that identifies it.
        truth: Gives the linear weights behind the labels of these rows, if a generator knows them.
        first_row: The first row of a config file's stream, by which it is recognised again.
        packing: How such a stream's pytrees of features were flattened into rows.
        label_type: The type of such a stream's labels.
        reads: The config keys that such a stream has looked at so far.
    """

    name: str
    schema: Schema
    length: int | None
    batches_from: Callable[[int], Iterator[Batch]] = dataclasses.field(repr=False)
    notes: tuple[str, ...] = ()
    format: str = "generated"
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    piped: bool = False
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    digests: Digests = dataclasses.field(default_factory=dict)
    labelled: int | None = None
    new_categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    feeds: Feeds | None = None
    usual_wait: float | None = None
    waiting: int = 0
    reopen: Callable[[Schema | None], "Source"] | None = dataclasses.field(default=None, repr=False)
    series_names: dict[float, str] = dataclasses.field(default_factory=dict)
    truth: Callable[[np.ndarray], np.ndarray] | None = None
    first_row: Batch | None = None
    packing: Packing | None = None
    label_type: DTypeLike = float
    reads: set[str] = dataclasses.field(default_factory=set)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches_from(0)

    def take(self, count: int) -> "Source":
        """Limits the source to its first `count` rows."""

        def batches_from(start: int) -> Iterator[Batch]:
            if start < count:
                yield from limit_rows(self.batches_from(start), count - start)

        if self.length is not None and self.length <= count:
            return dataclasses.replace(self, batches_from=batches_from)
        return dataclasses.replace(self, length=count, batches_from=batches_from, feeds=None)
