"""Sends groups to a Dask cluster.

A task takes a checkpoint, works for a while, and returns the next one. Only the launching process
writes files, so workers need no access to the workdir, and losing one loses a single task. With
workers to spare, a task hands its runs and its segments on to them.
"""

import concurrent.futures
import dataclasses
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rolling_regret._core import errors, placement
from rolling_regret.experiment import group as group_lib
from rolling_regret.experiment import plan, runner

_CONNECT_SECONDS = 15
_SAVES_PER_TASK = 4  # A task must first find its place in the data, so it should not be short.


def snapshots(
    address: str,
    jobs: list[runner.Job],
    observer: runner.Observer,
    save_seconds: float,
) -> Iterator[group_lib.Snapshot]:
    """All the groups' snapshots, in the order in which they arrive."""
    try:
        import distributed
    except ImportError:
        raise errors.InputError(
            "--scheduler needs Dask. In a clone, run pip install '.[cluster]'."
        ) from None
    # It would log a traceback for a lost scheduler, beside our message.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    jobs = [job._replace(group=_with_absolute_paths(job.group)) for job in jobs]
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise errors.InputError(f"There is no Dask scheduler at {address}: {error}") from error

    def submit(job: runner.Job) -> distributed.Future:
        share = len(client.nthreads()) // len(jobs)
        return client.submit(_Task(_work, job, _SAVES_PER_TASK * save_seconds, share), pure=False)

    losses = (
        OSError,
        concurrent.futures.CancelledError,
        distributed.KilledWorker,
        distributed.client.ClosedClientError,
    )
    try:
        with client:
            running = set(map(submit, jobs))
            while running and not observer.stopping():
                if client.status != "running":
                    raise ConnectionError("the scheduler no longer answers")
                try:
                    finished, running = distributed.wait(running, 0.5, "FIRST_COMPLETED")
                except TimeoutError:
                    continue
                for future in finished:
                    yield (snapshot := future.result())
                    if not (metadata := snapshot.checkpoint.metadata).complete:
                        group = jobs[metadata.group].group
                        running.add(submit(runner.Job(group, snapshot.checkpoint, metadata.schema)))
    except losses as error:
        cause = "" if isinstance(error, concurrent.futures.CancelledError) else f" ({error})"
        raise errors.InputError(
            f"The cluster at {address} was lost, or lost a task{cause}. "
            "What was saved is intact. Run the same command to go on."
        ) from error


class _Task:
    """A call as a plain object, so that Dask does not search its arguments for other tasks."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self) -> Any:
        return self._function(*self._arguments)


def _work(job: runner.Job, seconds: float, workers: int) -> group_lib.Snapshot:
    import distributed

    snapshots = runner.snapshots(job, runner.Observer(), seconds)
    if workers < 2:
        return next(snapshots)
    with distributed.worker_client() as client:

        def remote_map(function: Callable[[Any], Any], items: list[Any]) -> Iterable[Any]:
            name = getattr(function, "func", function).__name__.strip("_")
            calls = {f"{name}-{uuid.uuid4().hex}": _Task(function, x) for x in items}
            return client.gather([client.submit(call, key=key) for key, call in calls.items()])

        with placement.spread_over(placement.Workers(workers, remote_map)):
            return next(snapshots)


def _with_absolute_paths(group: plan.Group) -> plan.Group:
    """A worker may start in any folder, and the config may import its neighbours."""
    paths = {"data.path": group.config.data.path, "data.labels": group.config.data.labels}
    if "-" in paths.values():
        raise errors.InputError("Standard input cannot be sent to a cluster. Use a file.")
    change = {key: _absolute(path) for key, path in paths.items() if path}
    file = dataclasses.replace(group.file, path=_absolute(group.file.path))
    runs = [dataclasses.replace(run, config=run.config.replace(change)) for run in group.runs]
    return dataclasses.replace(group, runs=runs, file=file)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
