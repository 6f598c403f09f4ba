"""Labels that arrive late, as a reordering of the stream.

With a delay of d, sample t is scored, and then sample t - d, whose label has just arrived, is
learnt. So each sample appears twice, once to be scored and once to be learnt, and any scan that
takes a flag per row can play the stream without knowing of the delay.
"""

from typing import TypeVar

import jax
import numpy as np

from rolling_regret import chunks, errors, pytrees

Samples = TypeVar("Samples")  # A pytree of arrays or CSR arrays, with samples on the first axis.


def interleave(
    waiting: Samples | None, chunk: Samples, delay: int
) -> tuple[Samples | None, Samples, np.ndarray]:
    """Orders a chunk's samples as a learner meets them when labels are `delay` samples late.

    Args:
        waiting: The samples that are scored but not yet learnt. None at the stream's start.
        chunk: The next `n` samples.
        delay: How many more samples are scored before a sample's label arrives.

    Returns:
        The samples that wait now, at most `delay`; the rows to play, at most `2 n`; and a flag
        per row that says whether to learn from it. The `n` rows whose flag is False are the
        chunk's samples in order, and their losses are the ones to report. That holds for a delay
        of 0 too, where it is quicker to play the chunk as it is.
    """
    errors.check_count("label_delay", delay, least=0)
    known = chunk
    if waiting is not None:
        known = jax.tree.map(lambda *parts: chunks.concatenate(parts), waiting, chunk)
    count = pytrees.length(known)
    scored = np.arange(count - pytrees.length(chunk), count)
    order = np.column_stack([scored, scored - delay]).ravel()
    learn = np.tile([False, True], len(scored))
    exists = order >= 0  # No label arrives during the stream's first `delay` samples.
    unlabelled = np.arange(max(count - delay, 0), count)
    # Indexing by an array copies, so a source may reuse its buffers.
    waiting = pytrees.take(known, unlabelled) if delay else None
    return waiting, pytrees.take(known, order[exists]), learn[exists]
