"""Streams of chunks for the library, from files, frames and seeded generators."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys, values
from rolling_regret.data import batch as batches
from rolling_regret.data import generators
from rolling_regret.data.batch import Batch
from rolling_regret.data.readers import parsed_rows
from rolling_regret.data.source import Source
from rolling_regret.pipeline.scale import SCALES, Scaler

__all__ = ["Stream", "generate", "read"]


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
    _truth: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(default=None, repr=False)

    def truth(self, start: int, count: int) -> np.ndarray:
        """Returns the linear weights behind some samples' labels, `(count, rows, features)`.

        Args:
            start: The first of the samples.
            count: How many there are.

        >>> rr.streams.generate("abrupt_classes").truth(0, 7).shape
        (7, 3, 10)
        """
        errors.check_count("start", start, least=0)
        errors.check_count("count", count)
        if self._truth is None:
            raise errors.InputError(
                f"{self.name} has no known weights. Only the drifts, heavy_tails and teacher do, "
                "before any scaling."
            )
        return self._truth(start + np.arange(count))

    def __iter__(self) -> Iterator[chunks.Chunk]:
        return self.chunks_from(0)

    def take(self, count: int) -> "Stream":
        """Limits the stream to its first samples.

        Args:
            count: How many to keep. A shorter stream keeps all.

        >>> rr.streams.generate("teacher").take(100).length
        100
        """
        errors.check_count("count", count)

        def chunks_from(start: int) -> Iterator[chunks.Chunk]:
            if start < count:
                for batch in batches.limit_rows(self._batches_from(start), count - start):
                    yield batch.chunk

        length = min(count, self.length or count)
        return dataclasses.replace(self, length=length, chunks_from=chunks_from)

    def scaled(self, scale: str = "maxabs", *, intercept: bool = True) -> "Stream":
        """Scales each sample by those up to and including it, and appends a constant 1.

        Args:
            scale: "none", "peak", "maxabs", "standard" or "robust".
            intercept: Whether to append the constant.

        >>> rr.streams.generate("teacher").scaled("standard").num_features
        5
        """
        errors.check_choice("scale", scale, SCALES)

        def scale_batches() -> Iterator[Batch]:
            scaler = Scaler(scale, self.num_features, intercept)
            for batch in self._batches_from(0):
                scaler, features = scaler.update(batch.features)
                yield batch._replace(features=features)

        def chunks_from(start: int) -> Iterator[chunks.Chunk]:
            return (batch.chunk for batch in batches.skip_rows(scale_batches(), start))

        width = self.num_features + intercept
        return dataclasses.replace(self, num_features=width, chunks_from=chunks_from, _truth=None)

    def arrays(self) -> chunks.Chunk:
        """Reads the whole stream into one chunk. An endless one needs `take` first.

        >>> features, labels = rr.streams.generate("teacher").take(100).arrays()
        >>> features.shape
        (100, 4)
        """
        if self.length is None:
            raise errors.InputError(f"{self.name} has no known end: use take(count).arrays().")
        return batches.concatenate(list(self._batches_from(0))).chunk

    def _batches_from(self, start: int) -> Iterator[Batch]:
        return map(Batch.from_chunk, self.chunks_from(start))


def generate(
    name: str = "digits",
    *,
    seed: int = 0,
    num_features: int | None = None,
    period: int = 5000,
    target: int | None = None,
) -> Stream:
    """Opens an endless stream that depends only on its arguments.

    Args:
        name: "digits" (real MNIST images, deformed); "abrupt_classes", "gradual_classes",
            "recurring_classes" and the same with "_regression"; "heavy_tails"; "teacher";
            "targeting" (sparse); "prices" (ratios, for a portfolio); or, for the linear loss,
            "alternating", "flip" and "cycle".
        seed: Chooses among the streams of this kind.
        num_features: The width, where it can vary.
        period: The samples between changes of concept, or before the flip.
        target: Which of the labels of "targeting" to use, from 1.

    >>> features, labels = rr.streams.generate("digits", seed=1).take(6000).arrays()
    >>> features.shape, float(features.max())
    ((6000, 784), 1.0)
    """
    return _as_stream(generators.open_source(name, seed, num_features, period, target))


def read(
    path: object,
    *,
    format: str | None = None,
    target: str | int | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    missing: Sequence[str] = (),
    labels: object = None,
    weight: str | int | None = None,
    classify: bool | None = None,
    classes: Sequence[str] = (),
    num_features: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    cache: bool = True,
    hashed: Sequence[str] = (),
    text: Sequence[str] = (),
    hash_bits: int = 18,
    time: str | Sequence[str] = (),
    calendar: Sequence[str] = (),
    cross: Sequence[str] = (),
) -> Stream:
    """Opens a file as a stream, in memory that does not depend on its length.

    Missing features are 0.

    Args:
        path: A file, a folder or glob of files that make one stream, "-" for standard input, or a
            data frame of pandas, polars or Arrow.
        format: "csv", "jsonl", "libsvm", "yahoo", "arff", "parquet", "npz" or "idx". By default,
            detected.
        target: The label's column, by name or by position from 0; by default the last. In a
            multilabel or Yahoo file, the label to predict. Numeric columns "a,b" give labels of
            the shape `(n, 2)`.
        ignore: Columns to leave out.
        categorical: Columns to treat as categories, whatever they look like.
        header: Whether a CSV file has a header. By default, detected.
        decimal: A CSV file's decimal mark, "." or ",". By default, detected.
        encoding: A text file's encoding, by Python's name for it. By default, detected.
        skip_rows: The lines at the top of a text file that are no data.
        missing: The words or numbers for a missing value, in place of "NA", "?" and the like.
        labels: A second file that holds the labels, one for each row.
        weight: The column of sample weights. Chunks are then `(features, labels, weights)`.
        classify: Whether the labels are classes. By default words are, and a few common codes.
        classes: All the classes. With `num_features`, this spares a sparse file its first pass.
        num_features: The largest index of a sparse format.
        shuffle: Give the samples in a random order.
        seed: Chooses that order.
        cache: Parse a large text file once, into a temporary file, and not for each pass.
        hashed: Columns of identifiers, each hashed whole into a table of features.
        text: Columns of text, hashed word by word into the same table.
        hash_bits: The table has 2 to this power features.
        time: The column of times, for the next two.
        calendar: Its parts to use as categories: "hour", "weekday", "weekend", "day", "month".
        cross: Products of columns or such parts, as in "hour*weekday".

    >>> _ = open("pets.csv", "w").write("kg,coat,pet\\n4,long,cat\\n30,short,dog\\n")
    >>> stream = rr.streams.read("pets.csv")
    >>> stream.classes, stream.arrays()[0].tolist()
    (('cat', 'dog'), [[4.0, 1.0, 0.0], [30.0, 0.0, 1.0]])
    """
    given = dict(locals())
    from rolling_regret.data.readers import files  # Only now is Arrow loaded.

    _check_readable(path)
    if labels is not None:
        _check_readable(labels)
    for key, value in given.items():
        if isinstance(value, str) and keys.is_list(f"data.{key}"):
            given[key] = (value,)  # It is one name, whatever commas it has.
    source = files.open_files(parsed_rows.ReadOptions.checked(given, prefix="data."))
    return _as_stream(source).scaled("none", intercept=False)


def _check_readable(path: object) -> None:
    if not (isinstance(path, str | os.PathLike) or values.is_frame(path)):
        raise errors.InputError(f"read takes a path or a data frame, not {type(path).__name__}.")


def _as_stream(source: Source) -> Stream:
    """Keeps only the columns that the library's functions take."""
    return Stream(
        name=source.name,
        num_features=source.schema.num_features,
        classes=source.schema.classes,
        length=source.length,
        chunks_from=lambda start: (batch.chunk for batch in source.batches_from(start)),
        notes=source.notes,
        num_outputs=source.schema.outputs,
        weighted=source.schema.weighted,
        _truth=source.truth,
    )
