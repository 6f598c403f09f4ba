"""A stream: chunks that can be read from any position, and what is known about them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.streams import asides, growth
from rolling_regret.streams.features import columns, scaling

LEGACY_READING, READING = 1, 2


@dataclasses.dataclass(frozen=True)
class Stream:
    """An iterable of `(features, labels)` chunks, as `rr.run` and `rr.window_regret` take.

    With sample weights, a chunk is `(features, labels, weights)`.

    Attributes:
        name: Where the data comes from.
        num_features: The width of a row.
        classes: The sorted class names, which the labels index. None if the labels are numbers.
        length: The number of samples. None if the stream is endless, or not known to end.
        chunks_from: Gives the chunks from any sample on.
        notes: What was left out or looks wrong, as sentences.
        num_outputs: The number of labels of each sample, if it has several.
        weighted: Whether the chunks have sample weights.
    """

    name: str
    num_features: int
    classes: tuple[str, ...] | None
    length: int | None
    chunks_from: Callable[[int], Iterator[chunks.Chunk]] = dataclasses.field(repr=False)
    notes: tuple[str, ...] = ()
    num_outputs: int | None = None
    weighted: bool = False

    def __iter__(self) -> Iterator[chunks.Chunk]:
        return self.chunks_from(0)

    def take(self, count: int) -> "Stream":
        """The first `count` samples, or all if there are fewer."""
        errors.check_count("count", count)

        def chunks_from(start: int) -> Iterator[chunks.Chunk]:
            left = count - start
            for chunk in self.chunks_from(start) if left > 0 else ():
                yield chunk if len(chunk[1]) <= left else chunks.sliced(chunk, slice(left))
                left -= len(chunk[1])
                if left <= 0:
                    return

        length = min(count, self.length or count)
        return dataclasses.replace(self, length=length, chunks_from=chunks_from)

    def scaled(self, scale: str = "maxabs", *, intercept: bool = True) -> "Stream":
        """Each sample scaled by those up to and including it, with a constant 1 appended.

        Args:
            scale: "none", "maxabs", "standard" or "robust".
            intercept: Whether to append the constant.
        """
        errors.check_choice("scale", scale, scaling.SCALES)

        def all_chunks() -> Iterator[chunks.Chunk]:
            scaler = scaling.Scaler(scale, self.num_features, intercept)
            for features, *rest in self:
                scaler, rows = scaler.update(features)
                yield rows, *rest

        def chunks_from(start: int) -> Iterator[chunks.Chunk]:
            return skipped(all_chunks(), start)

        width = self.num_features + intercept
        return dataclasses.replace(self, num_features=width, chunks_from=chunks_from)

    def arrays(self) -> chunks.Chunk:
        """The whole stream in memory. An endless one needs `take` first."""
        if self.length is None:
            raise errors.InputError(f"{self.name} has no known end: use take(count).arrays().")
        return chunks.joined(self)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What the first rows of a file or a pipe decided, which holds for all that follow them.

    Attributes:
        columns: The layout, without lags, as JSON.
        first_index: The first column's index in a sparse format.
        extents: The files as they were. There are none for a pipe.
        has_checksum: The learnt rows have one, by which a file that is written anew can be checked.
        rows: The number of the files' samples, if all were learnt; and then their `counts`.
    """

    columns: dict[str, object]
    classes: list[str] | None
    label_size: float
    weighted: bool = False
    first_index: int = 0
    dense: bool = True
    notes: list[str] = dataclasses.field(default_factory=list)
    extents: list[growth.Extent] = dataclasses.field(default_factory=list)
    has_checksum: bool = False
    rows: int | None = None
    counts: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return tuple(self.classes) if self.classes else None


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream whose missing values are still NaN, with what a launcher reports and stores.

    Attributes:
        stream: The samples.
        format: The file format, or "generated".
        target: The name of the label.
        columns: How raw rows become features.
        digest: Identifies the files' content. Empty for other sources.
        label_size: About how large a file's numeric labels are.
        counts: Rows and cells that were passed over, which grow as a one-pass stream is read.
        reading: The version of the rules by which files are read, which a workdir keeps.
        asides: What else the chunks hold, if anything.
        origin: For a file or a pipe.
        grew: The files begin with the very bytes of the origin that they were opened with.
        packing: How a config file's stream has been turned into rows.
        label_type: That of such a stream's labels.
        reads: The config's keys that such a stream has looked at so far.
    """

    stream: Stream
    format: str
    target: str
    columns: columns.Columns
    digest: str = ""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    label_size: float = 1.0
    reading: int = READING
    asides: asides.Asides = dataclasses.field(default_factory=asides.Asides)
    origin: Origin | None = None
    grew: bool = False
    packing: Any = None
    reads: set[str] = dataclasses.field(default_factory=set)
    label_type: Any = None

    def split(self, chunk: chunks.Chunk) -> tuple[chunks.Chunk, np.ndarray | None]:
        """One of its chunks as a learner takes it, and its asides."""
        return (chunk[:-1], chunk[-1]) if self.asides else (chunk, None)


def changed(name: str) -> errors.InputError:
    """For files that a workdir cannot go on with."""
    return errors.InputError(
        f"{name} is not the data that this workdir was started with: it has changed, other than by "
        "more rows at its end, or is another file. Nothing was changed. Use another --workdir."
    )


def skipped(stream: Iterable[chunks.Chunk], count: int) -> Iterator[chunks.Chunk]:
    """The chunks without their first `count` samples."""
    for chunk in stream:
        if count < len(chunk[1]):
            yield chunks.sliced(chunk, slice(count, None)) if count else chunk
        count = max(count - len(chunk[1]), 0)
