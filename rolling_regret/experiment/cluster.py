"""Sends groups to a Dask cluster.

A task takes a checkpoint, works for a while, and returns the next one. Only the launching process
writes files, so workers need no access to the workdir, and losing one loses a single task. With
workers to spare, a task hands its runs and its segments on to them.
"""

import concurrent.futures
import dataclasses
import functools
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from rolling_regret._core import errors, placement
from rolling_regret.experiment import group as group_lib
from rolling_regret.experiment import plan, runner

if TYPE_CHECKING:
    import distributed

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.5  # So often, the launcher looks for a request to stop or a lost scheduler.
_SAVES_PER_TASK = 4  # A task must first find its place in the data, so it should not be short.


def snapshots(
    address: str,
    jobs: list[runner.GroupJob],
    observer: runner.Observer,
    save_seconds: float,
) -> Iterator[group_lib.Snapshot]:
    """Runs the jobs on the cluster at that address, and yields their snapshots as they arrive."""
    try:
        import distributed
    except ImportError:
        raise errors.InputError(
            "--scheduler needs Dask. In a clone, run pip install '.[cluster]'."
        ) from None
    # It would log a traceback for a lost scheduler, beside our message.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    jobs = [job._replace(group=_make_paths_absolute(job.group)) for job in jobs]
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise errors.InputError(f"There is no Dask scheduler at {address}: {error}") from error

    try:
        with client:
            yield from _run_jobs(client, jobs, observer, _SAVES_PER_TASK * save_seconds)
    except (
        OSError,
        concurrent.futures.CancelledError,
        distributed.KilledWorker,
        distributed.client.ClosedClientError,
    ) as error:
        if isinstance(error, concurrent.futures.CancelledError):
            cause = ""
        else:
            cause = f" ({error})"
        raise errors.InputError(
            f"The cluster at {address} was lost, or lost a task{cause}. "
            "What was saved is intact. Run the same command to go on."
        ) from error


def _run_jobs(
    client: "distributed.Client",
    jobs: list[runner.GroupJob],
    observer: runner.Observer,
    task_seconds: float,
) -> Iterator[group_lib.Snapshot]:
    """Keeps one task of each job running, until all are complete or the observer stops them."""
    import distributed

    def submit(job: runner.GroupJob) -> distributed.Future:
        workers_per_job = len(client.nthreads()) // len(jobs)
        return client.submit(_Task(_run_task, job, task_seconds, workers_per_job), pure=False)

    running = {submit(job) for job in jobs}
    while running and not observer.stopping():
        if client.status != "running":
            raise ConnectionError("the scheduler no longer answers")
        try:
            finished, running = distributed.wait(running, _POLL_SECONDS, "FIRST_COMPLETED")
        except TimeoutError:
            continue
        for future in finished:
            snapshot = future.result()
            yield snapshot
            metadata = snapshot.checkpoint.metadata
            if not metadata.complete:
                group = jobs[metadata.group].group
                running.add(submit(runner.GroupJob(group, snapshot.checkpoint, metadata.schema)))


class _Task(Generic[_Result]):
    """A call as a plain object, so that Dask does not search its arguments for other tasks."""

    def __init__(self, function: Callable[..., _Result], *arguments: object) -> None:
        self._function = function
        self._arguments = arguments

    def __call__(self) -> _Result:
        return self._function(*self._arguments)


def _run_task(job: runner.GroupJob, seconds: float, workers: int) -> group_lib.Snapshot:
    """Runs a job on a worker until its next snapshot, with so many workers to share the work."""
    import distributed

    job_snapshots = runner.snapshots(job, runner.Observer(), seconds)
    if workers < 2:
        return next(job_snapshots)
    with distributed.worker_client() as client:
        others = placement.Workers(workers, functools.partial(_map_on_cluster, client))
        with placement.spread_over(others):
            return next(job_snapshots)


def _map_on_cluster(
    client: "distributed.Client", function: Callable[[_Item], _Result], items: list[_Item]
) -> Iterable[_Result]:
    """Applies a function to each item, in tasks that are named after it."""
    inner = function.func if isinstance(function, functools.partial) else function
    name = inner.__name__.strip("_")
    futures = [
        client.submit(_Task(function, item), key=f"{name}-{uuid.uuid4().hex}") for item in items
    ]
    return client.gather(futures)


def _make_paths_absolute(group: plan.Group) -> plan.Group:
    """Resolves the data's and the config file's paths.

    A worker may start in any folder, and the config may import its neighbours.
    """
    paths = {"data.path": group.config.data.path, "data.labels": group.config.data.labels}
    if "-" in paths.values():
        raise errors.InputError("Standard input cannot be sent to a cluster. Use a file.")
    changes = {key: _absolute_path(path) for key, path in paths.items() if path}
    runs = [dataclasses.replace(run, config=run.config.replace(changes)) for run in group.runs]
    file = dataclasses.replace(group.file, path=_absolute_path(group.file.path))
    return dataclasses.replace(group, runs=runs, file=file)


def _absolute_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
