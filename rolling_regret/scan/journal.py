"""Lets a run survive a failed or interrupted chunk, although the scan overwrites its state.

A copy of the state before each chunk would do, but a million weights cost more to copy than a few
sparse rows cost to learn. So while the chunks are smaller than the state, they are kept beside one
old copy, from which a lost state can be learnt again.
"""

import copy
from typing import NamedTuple

import jax
import numpy as np

from rolling_regret._core import chunks, pytrees
from rolling_regret.scan import driver, step

_CALL_BYTES = 2**20  # A call takes as long as copying this much, however small its chunk is.


class Journal(NamedTuple):
    """A run's latest state, with the means to make it again.

    Attributes:
        latest: The backup after all the entries. It is overwritten only if there is a backup.
        backup: An earlier state, which is never overwritten.
        entries: The chunks since the backup, each with its flags of which samples to learn.
        replay_bytes: The cost of learning the entries again, as the bytes copied in that time.
    """

    latest: driver.ScanState
    backup: driver.ScanState | None = None
    entries: tuple[tuple[chunks.Chunk, np.ndarray], ...] = ()
    replay_bytes: int = 0


def advance(
    setup: driver.ScanSetup, journal: Journal, chunk: chunks.Chunk, learn: np.ndarray
) -> tuple[Journal, step.Outputs]:
    """Calls `driver.advance`. Whether or not that succeeds, the old journal stays usable."""
    latest = recover(setup, journal)
    replay_bytes = journal.replay_bytes + _CALL_BYTES + pytrees.size_in_bytes(chunk)
    if replay_bytes >= pytrees.size_in_bytes(latest.carry):
        progress, outputs = driver.advance(setup, driver.copy_progress(latest), chunk, learn)
        return Journal(progress), outputs

    backup = journal.backup
    if backup is None:
        backup = latest
        latest = driver.copy_progress(latest)
    progress, outputs = driver.advance(setup, latest, chunk, learn)
    entries = (*journal.entries, copy.deepcopy((chunk, learn)))
    return Journal(progress, backup, entries, replay_bytes), outputs


def recover(setup: driver.ScanSetup, journal: Journal) -> driver.ScanState:
    """Returns the latest state, learnt again from the backup if a failed call overwrote it."""
    leaves = jax.tree.leaves(journal.latest.carry)
    if journal.backup is None or not any(leaf.is_deleted() for leaf in leaves):
        return journal.latest
    progress = driver.copy_progress(journal.backup)
    for chunk, learn in journal.entries:
        progress, _ = driver.advance(setup, progress, chunk, learn)
    return progress
