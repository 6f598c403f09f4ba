"""Runs batches of solves side by side, in threads.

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

from rolling_regret._core import hardware, placement
from rolling_regret.regret.solvers import batches, problem, warm_starts
from rolling_regret.regret.solvers.batches import Job, SolvedBatch


@contextlib.contextmanager
def solve(
    segment: problem.SegmentData,
    warm: warm_starts.WarmStarts | None,
    jobs: Sequence[Job],
    effort: int,
) -> Iterator[Iterator[SolvedBatch]]:
    """Solves the jobs, which are in the stream's order, and gives an iterator over their batches.

    The last batch has the warm starts of all. Leaving the context drops the batches not begun.
    """
    size = batches.batch_size(segment)
    calls = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    lanes = np.array_split(range(len(calls)), hardware.current().lanes)
    lanes = [lane for lane in lanes if len(lane)]
    first_samples = [calls[lane[0]][0].first for lane in lanes]
    latest = [warm] * len(lanes)
    device = placement.default_device()

    def solve_in_lane(lane: int, call: int) -> SolvedBatch:
        """Solves a batch from its lane's latest warm starts."""
        with jax.enable_x64(True), placement.on(device):
            batch = batches.solve(segment, latest[lane], calls[call], effort)
        latest[lane] = batch.warm
        jax.block_until_ready(batch.answers)
        return batch._replace(warm=None)

    def collect(waiting: collections.deque[futures.Future]) -> Iterator[SolvedBatch]:
        """Yields the batches in the order in which they were submitted."""
        while waiting:
            batch = waiting.popleft().result()
            if not waiting:
                batch = batch._replace(warm=warm_starts.merge(warm, latest, first_samples))
            yield batch

    if len(lanes) == 1:
        yield (solve_in_lane(0, call)._replace(warm=latest[0]) for call in range(len(calls)))
        return
    with contextlib.ExitStack() as stack:
        threads = [futures.ThreadPoolExecutor(1) for _ in lanes]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)
        waiting: collections.deque[futures.Future] = collections.deque()
        for turn in itertools.zip_longest(*lanes):
            for lane, call in enumerate(turn):
                if call is not None:
                    waiting.append(threads[lane].submit(solve_in_lane, lane, call))
        yield collect(waiting)
