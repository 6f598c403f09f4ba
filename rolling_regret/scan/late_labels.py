"""Labels that arrive late, as a reordering of the stream.

With a delay of d, sample t is scored, and then sample t - d, whose label has just arrived, is
learnt. So each sample appears twice, once to be scored and once to be learnt, and any scan that
takes a flag per row can play the stream without knowing of the delay.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rolling_regret._core import chunks, errors, pytrees, serialise

Samples = TypeVar("Samples")  # A pytree of arrays or CSR arrays, with samples on the first axis.


@serialise.stored("features", "labels", "weights")
class Waiting(NamedTuple):
    """A chunk of waiting samples, in one structure whether or not there are any, for storage."""

    features: chunks.Rows | None = None
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None

    @staticmethod
    def of(chunk: chunks.Chunk | None) -> "Waiting":
        """Wraps a chunk, or None."""
        return Waiting(*chunk or ())

    @property
    def chunk(self) -> chunks.Chunk | None:
        """The samples, or None if there are none."""
        if self.labels is None:
            return None
        return chunks.of(*self)


def enqueue(
    waiting: Samples | None, chunk: Samples, delay: int | np.ndarray
) -> tuple[Samples, np.ndarray]:
    """Puts a chunk behind the waiting samples, and says when their labels arrive.

    This is the one rule of late labels. The learners, the baselines, the intervals and the audit
    each queue what they need of a sample by it.

    Args:
        waiting: The samples whose labels have not arrived. None at the stream's start.
        chunk: The next `n` samples.
        delay: How many more samples are scored before a sample's label arrives. If that varies,
            `(n + 1,)`: how many labels are outstanding as each sample is scored, and at the end.

    Returns:
        All the samples; and `(n + 1,)`: how many of their labels have arrived as each of the
        chunk's is scored, and at the end.
    """
    if not isinstance(delay, np.ndarray):
        errors.check_count("label_delay", delay, least=0)
    samples = chunk
    if waiting is not None:
        samples = jax.tree.map(lambda *parts: chunks.concatenate(parts), waiting, chunk)
    count = pytrees.length(samples)
    earlier = np.arange(count - pytrees.length(chunk), count + 1)
    return samples, np.maximum(earlier - delay, 0)


def interleave(
    waiting: Samples | None, chunk: Samples, delay: int | np.ndarray
) -> tuple[Samples | None, Samples, np.ndarray]:
    """Orders a chunk's samples as a learner meets them when labels are `delay` samples late.

    The arguments are those of `enqueue`.

    Returns:
        The samples that wait now; the rows to play; and a flag per row that says whether to learn
        from it. The `n` rows whose flag is False are the chunk's samples in order, and their
        losses are the ones to report. That holds for a delay of 0 too, where it is quicker to play
        the chunk as it is.
    """
    samples, arrived = enqueue(waiting, chunk, delay)
    count = pytrees.length(samples)
    new = pytrees.length(chunk)
    learn = np.ones(arrived[-1] + new, bool)
    learn[arrived[:-1] + np.arange(new)] = False
    order = np.empty(len(learn), np.int64)
    order[learn] = np.arange(arrived[-1])
    order[~learn] = np.arange(count - new, count)
    waiting = None
    if arrived[-1] < count:  # Indexing by an array copies, so a source may reuse its buffers.
        waiting = pytrees.take(samples, np.arange(arrived[-1], count))
    return waiting, pytrees.take(samples, order), learn


def order_rows(
    waiting: Waiting, chunk: chunks.Chunk, delay: int | np.ndarray
) -> tuple[Waiting, chunks.Chunk, np.ndarray, np.ndarray | slice]:
    """Applies `interleave` if it is needed, and also says which outputs are the chunk's."""
    if waiting.chunk is None and not np.any(delay):
        return waiting, chunk, np.ones(pytrees.length(chunk), bool), slice(None)
    held, rows, learn = interleave(waiting.chunk, chunk, delay)
    return Waiting.of(held), rows, learn, ~learn
