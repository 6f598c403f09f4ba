"""Labels that arrive late, as a reordering of the stream.

With a delay of d, sample t is scored, and then sample t - d, whose label has just arrived, is
learnt. So each sample appears twice, once to be scored and once to be learnt, and any scan that
takes a flag per row can play the stream without knowing of the delay.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rolling_regret._core import chunks, errors, pytrees

Samples = TypeVar("Samples")  # A pytree of arrays or CSR arrays, with samples on the first axis.


class Waiting(NamedTuple):
    """A chunk of waiting samples, in one structure whether or not there are any, for storage."""

    features: chunks.Rows | None = None
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None

    @staticmethod
    def of(chunk: chunks.Chunk | None) -> "Waiting":
        return Waiting(*chunk or ())

    @property
    def chunk(self) -> chunks.Chunk | None:
        return None if self.labels is None else chunks.of(*self)


def interleave(
    waiting: Samples | None, chunk: Samples, delay: int | np.ndarray
) -> tuple[Samples | None, Samples, np.ndarray]:
    """Orders a chunk's samples as a learner meets them when labels are `delay` samples late.

    Args:
        waiting: The samples that are scored but not yet learnt. None at the stream's start.
        chunk: The next `n` samples.
        delay: How many more samples are scored before a sample's label arrives. If that varies,
            `(n + 1,)`: how many labels are outstanding as each sample is scored, and at the end.

    Returns:
        The samples that wait now; the rows to play; and a flag per row that says whether to learn
        from it. The `n` rows whose flag is False are the chunk's samples in order, and their
        losses are the ones to report. That holds for a delay of 0 too, where it is quicker to play
        the chunk as it is.
    """
    if not isinstance(delay, np.ndarray):
        errors.check_count("label_delay", delay, least=0)
    known = chunk
    if waiting is not None:
        known = jax.tree.map(lambda *parts: chunks.concatenate(parts), waiting, chunk)
    count, new = pytrees.length(known), pytrees.length(chunk)
    places = np.arange(count - new, count + 1)
    arrived = np.maximum(places - delay, 0)  # None does during the stream's first `delay` samples.
    learn = np.ones(arrived[-1] + new, bool)
    learn[arrived[:-1] + np.arange(new)] = False
    order = np.empty(len(learn), np.int64)
    order[learn], order[~learn] = np.arange(arrived[-1]), places[:-1]
    # Indexing by an array copies, so a source may reuse its buffers.
    waiting = pytrees.take(known, np.arange(arrived[-1], count)) if arrived[-1] < count else None
    return waiting, pytrees.take(known, order), learn


def played(
    waiting: Waiting, chunk: chunks.Chunk, delay: int | np.ndarray
) -> tuple[Waiting, chunks.Chunk, np.ndarray, np.ndarray | slice]:
    """`interleave` if it is needed; and last, which of the rows' outputs are the chunk's."""
    if waiting.chunk is None and not np.any(delay):
        return waiting, chunk, np.ones(pytrees.length(chunk), bool), slice(None)
    held, rows, learn = interleave(waiting.chunk, chunk, delay)
    return Waiting.of(held), rows, learn, ~learn
