"""Batches: every sample is scored as it comes, and waits in the state until its batch is full."""

from typing import Any, TypeAlias

import jax
import numpy as np

from rolling_regret import chunks, errors, pytrees

Pending: TypeAlias = tuple[Any, ...] | None  # The leaves of a chunk with weights, if any wait.


def after_pending(pending: Pending, chunk: chunks.Chunk, xp: Any = np) -> chunks.Chunk:
    """The pending samples and then the chunk's, dense and with weights. `xp` joins them."""
    features, labels, weights = jax.tree.map(chunks.dense, chunks.parts(chunk))
    weights = xp.ones(pytrees.length(chunk)) if weights is None else weights
    leaves, structure = jax.tree.flatten((features, labels, weights))
    if pending is None:
        return features, labels, weights
    if [x.shape[1:] for x in pending] != [x.shape[1:] for x in leaves]:
        raise errors.InputError("These samples are unlike those that wait for their batch to fill.")
    return jax.tree.unflatten(structure, map(xp.concatenate, zip(pending, leaves, strict=True)))


def pending_of(rows: chunks.Chunk, places: np.ndarray) -> Pending:
    """A copy of those rows."""
    return tuple(jax.tree.leaves(pytrees.take(rows, places))) if len(places) else None


def count(pending: Pending) -> int:
    return len(pending[0]) if pending else 0
