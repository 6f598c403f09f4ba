"""A stream: chunks that can be read from any position, and what is known about them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rolling_regret._core import chunks, errors, pytrees
from rolling_regret.features import history, scaling
from rolling_regret.features.schema import WIDEST_ALWAYS_DENSE, Schema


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
        """The linear weights behind so many samples' labels, `(count, rows, features)`."""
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
            scale: "none", "peak", "maxabs", "standard" or "robust".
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
        return dataclasses.replace(self, num_features=width, chunks_from=chunks_from, _truth=None)

    def arrays(self) -> chunks.Chunk:
        """The whole stream in memory. An endless one needs `take` first."""
        if self.length is None:
            raise errors.InputError(f"{self.name} has no known end: use take(count).arrays().")
        return chunks.joined(self)


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream before lags and scaling, whose missing values are still NaN.

    If the schema has times, logged predictions or `timing`, they are one more array at each chunk's
    end: the auxiliary columns, in that order.

    Attributes:
        format: The file format, or "generated".
        counts: Rows and cells that were passed over, which grow as the stream is read.
        files: The size of each file that it is read from, by its path.
        piped: It can be read only once.
        opening: The first sample of a config file's stream, by which it is known again.
        packing: How such a stream has been turned into rows, and `label_type` its labels' type.
        series_names: By the numbers that stand for them, those of the series read so far.
        reads: The config's keys that such a stream has looked at so far.
    """

    stream: Stream
    schema: Schema
    format: str = "generated"
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    piped: bool = False
    files: dict[str, int] = dataclasses.field(default_factory=dict)
    opening: chunks.Chunk | None = None
    packing: Any = None
    label_type: Any = float
    series_names: dict[float, str] = dataclasses.field(default_factory=dict)
    reads: set[str] = dataclasses.field(default_factory=set)

    def split(self, chunk: chunks.Chunk) -> tuple[chunks.Chunk, history.Times, list[np.ndarray]]:
        """A chunk as a learner takes it, its times, and each logged model's predictions."""
        schema, timed = self.schema, bool(self.schema.time)
        if not (timed or schema.logged or schema.timing):
            return chunk, history.Times(), []
        logged = [chunk[-1][:, timed:][:, columns] for columns in schema.logged_models]
        logged = [1 - x if model in schema.logged_first else x for model, x in enumerate(logged)]
        timing = dict(zip(schema.timing, chunk[-1].T[timed + len(schema.logged) :], strict=True))
        times = history.Times(chunk[-1][:, 0] if timed else None, **timing)
        return chunk[:-1], times, [x if x.shape[1] > 1 else x[:, 0] for x in logged]


def skipped(stream: Iterable[chunks.Chunk], count: int) -> Iterator[chunks.Chunk]:
    """The chunks without their first `count` samples."""
    for chunk in stream:
        if count < len(chunk[1]):
            yield pytrees.take(chunk, slice(count, None)) if count else chunk
        count = max(count - len(chunk[1]), 0)


def schema_of(stream: Stream, target: str, lags: tuple[int | str, ...]) -> Schema:
    """That of a stream whose rows are features already."""
    return Schema(
        stream.num_features,
        lags=tuple(filter(None, lags)),
        target=target,
        classes=stream.classes,
        outputs=stream.num_outputs,
        weighted=stream.weighted,
        dense=stream.num_features <= WIDEST_ALWAYS_DENSE,
    )
