"""Progress that survives an interrupted call, although the scan overwrites it in place.

A copy of the state before each chunk would do, but a million weights cost more to copy than a few
sparse rows cost to learn. So while the chunks are smaller than the state, they are kept beside one
old copy, from which a lost state can be learnt again.
"""

import copy
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret import chunks, pytrees
from rolling_regret.scan import driver, step

_CALL_BYTES = 2**20  # A call takes as long as copying this much, however small its chunk is.


class Journal(NamedTuple):
    """`latest` is `backup` after the `entries`, and is overwritten only if there is a backup."""

    latest: driver.Progress
    backup: driver.Progress | None = None
    entries: tuple[tuple[chunks.Chunk, np.ndarray], ...] = ()
    size: int = 0


def advance(
    setup: driver.Setup, journal: Journal, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[Journal, step.Outputs]:
    """`driver.advance`, after which, or after whose failure, the old journal is still good."""
    latest = current(setup, journal)
    size = journal.size + _CALL_BYTES + pytrees.size_in_bytes(chunk)
    if size >= pytrees.size_in_bytes(latest.carry):
        progress, outputs = driver.advance(setup, _copied(latest), chunk, learn)
        return Journal(progress), outputs
    backup, working = (journal.backup, latest) if journal.backup else (latest, _copied(latest))
    progress, outputs = driver.advance(setup, working, chunk, learn)
    entries = (*journal.entries, copy.deepcopy((chunk, learn)))
    return Journal(progress, backup, entries, size), outputs


def current(setup: driver.Setup, journal: Journal) -> driver.Progress:
    """The latest progress, learnt again from the backup if a failed call overwrote it."""
    leaves = jax.tree.leaves(journal.latest.carry)
    if journal.backup is None or not any(leaf.is_deleted() for leaf in leaves):
        return journal.latest
    progress = _copied(journal.backup)
    for chunk, learn in journal.entries:
        progress, _ = driver.advance(setup, progress, chunk, learn)
    return progress


def _copied(progress: driver.Progress) -> driver.Progress:
    return progress._replace(carry=pytrees.copy(progress.carry))
