"""`read`: a file or a data frame as a stream, for the library."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from rolling_regret._core import chunks, errors
from rolling_regret.config import keys, values
from rolling_regret.streams import base, blocks


def read(
    path: Any,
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
    labels: Any = None,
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
) -> base.Stream:
    """A file as a stream, in memory that does not depend on its length. Missing features are 0.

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
    from rolling_regret.streams import files  # Only now is Arrow loaded.

    for each in [path] if labels is None else [path, labels]:
        if not (isinstance(each, str | os.PathLike) or values.is_frame(each)):
            raise errors.InputError(
                f"read takes a path or a data frame, not {type(each).__name__}."
            )
    # A text in the place of a list is one name, whatever commas it has.
    names = {x: (y,) for x, y in given.items() if isinstance(y, str) and keys.is_list(f"data.{x}")}
    source = files.open_files(blocks.ReadOptions.checked(given | names, prefix="data."))

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        return (source.split(chunk)[0] for chunk in source.stream.chunks_from(start))

    stream = dataclasses.replace(source.stream, chunks_from=chunks_from)
    return stream.scaled("none", intercept=False)
