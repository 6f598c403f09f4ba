"""Solves jobs on several cores.

The jobs are cut into lanes of neighbours, and each solve starts from those before it in its lane.
The number of lanes is fixed, so the answers do not depend on the cores, or on which lane is ahead.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent import futures

import jax
import numpy as np

from rolling_regret import hardware
from rolling_regret.regret.solvers import batches, posing


@contextlib.contextmanager
def solving(
    posed: posing.Posed, warm: batches.WarmStarts | None, jobs: Sequence[batches.Job], effort: int
) -> Iterator[Iterator[batches.Solved]]:
    """Batches of the jobs, which are in the stream's order. The last has the warm starts of all.

    Leaving the context drops those not begun.
    """
    size = batches.batch_size(posed)
    calls = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    lanes = [x for x in np.array_split(range(len(calls)), hardware.current().lanes) if len(x)]
    latest, firsts = [warm] * len(lanes), [calls[lane[0]][0].first for lane in lanes]

    def solve(place: int, call: int) -> batches.Solved:
        with jax.enable_x64(True):
            found = batches.solve(posed, latest[place], calls[call], effort)
        latest[place] = found.warm
        jax.block_until_ready(found.answers)
        return found._replace(warm=None)

    def in_turn(waiting: collections.deque[futures.Future]) -> Iterator[batches.Solved]:
        while waiting:
            found = waiting.popleft().result()
            yield found if waiting else found._replace(warm=_joined(warm, latest, firsts))

    if len(lanes) == 1:  # As on any accelerator. Another thread would not see `default_device`.
        yield (solve(0, call)._replace(warm=latest[0]) for call in range(len(calls)))
        return
    with contextlib.ExitStack() as stack:
        threads = [futures.ThreadPoolExecutor(1) for _ in lanes]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)
        submitted = (
            threads[place].submit(solve, place, call)
            for turn in itertools.zip_longest(*lanes)
            for place, call in enumerate(turn)
            if call is not None
        )
        yield in_turn(collections.deque(submitted))


def _joined(
    before: batches.WarmStarts | None,
    lanes: Sequence[batches.WarmStarts | None],
    firsts: Sequence[int],
) -> batches.WarmStarts | None:
    """Each lane's warm starts, from its first sample on."""
    known = [(warm, first) for warm, first in zip(lanes, firsts, strict=True) if warm]
    if not known:
        return None
    dual = known[0][0].dual.copy()
    for warm, first in known[1:]:
        dual[:, first:] = warm.dual[:, first:]
    share = batches.WARM_STARTS // len(known)
    parts = [before.recent if before else (), *(warm.recent[-share:] for warm, _ in known)]
    recent = {id(start): start for part in parts for start in part}
    return batches.WarmStarts(dual, tuple(recent.values())[-batches.WARM_STARTS :])
