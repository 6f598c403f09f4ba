"""Runs a config in a workdir, for the command and for the library alike."""

import functools
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from rolling_regret._core import errors
from rolling_regret.config import config_file, keys
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import (
    checkpointing,
    cluster,
    group,
    growth,
    overwriting,
    plan,
    runner,
)
from rolling_regret.experiment import results as results_lib
from rolling_regret.workdir import files, migrate, reader, summaries

if TYPE_CHECKING:
    import ml_collections


class Launch(NamedTuple):
    """The workdir's results, and whether a signal ended the launch early."""

    results: results_lib.Results
    interrupted: bool


def run_config(
    config: "ml_collections.ConfigDict | Mapping[str, object] | str | os.PathLike[str]",
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, object] | None = None,
) -> results_lib.Results:
    """Does what the `rolling-regret` command does: runs or resumes, and writes the report.

    Progress goes to standard error. On the main thread, Ctrl-C or SIGTERM saves, writes the report
    and then raises `KeyboardInterrupt`; the same call goes on from there.

    Args:
        config: A `ConfigDict` such as `default_config()`, or a dict of nested or dotted keys;
            neither is changed. Or the path of a config file, whose other functions then
            apply. `FILE.py:TEXT` calls its `get_config(TEXT)`.
        workdir: The folder for results and checkpoints.
        overrides: Values by dotted key, like the command's `--config.KEY=VALUE`.

    Returns:
        What `load(workdir)` gives.

    >>> config = {"data": {"generator": "teacher", "limit": 300}, "window": 100}
    >>> results = rr.run_config(config, "out", overrides={"learners": "ogd", "step_sizes": 0.1})
    >>> results.best.learner, results.best.summary["samples"]
    ('ogd', 300)
    """
    changes = keys.parse_settings(overrides or {})
    workdir = pathlib.Path(workdir).expanduser()
    if isinstance(config, str | os.PathLike):
        file = config_file.ConfigFile.read(os.fspath(config))
    elif hasattr(config, "items"):
        file = config_file.ConfigFile()
        given = config_file.apply_overrides(config, changes)
        if given.get("learners") == keys.Config().learners:  # The workdir may have its own default.
            del given["learners"]
        changes = given | changes
    else:
        raise errors.InputError(
            f"config must be a ConfigDict, a dict or a config file's path, not {config!r}."
        )
    results, interrupted = launch(plan.make(file, changes, migrate.read_defaults(workdir)), workdir)
    if interrupted:
        raise KeyboardInterrupt
    return results


def launch(
    planned: plan.Plan,
    workdir: pathlib.Path,
    *,
    overwrite_with: plan.Plan | None = None,
    scheduler: str | None = None,
    append: bool = False,
    save_seconds: float = keys.SAVE_SECONDS,
    show: Callable[[reader.StoredResults], None] = lambda results: None,
) -> Launch:
    """Starts or resumes a workdir's runs, or starts them again if its data has outgrown them.

    A signal that comes before anything is saved raises `KeyboardInterrupt`.

    Args:
        planned: The plan, with the defaults that the workdir was begun with.
        workdir: The folder for results and checkpoints.
        overwrite_with: The plan with today's defaults, to run if the workdir refuses to go on.
        scheduler: The address of a Dask scheduler.
        append: The piped data follows on from what was learnt.
        save_seconds: The least time between checkpoints.
        show: Gets the results before the report is drawn, which takes a while.
    """
    if overwrite_with and any(run.config.data.path == "-" for run in planned.runs):
        raise errors.InputError("--overwrite may read the data twice, which a pipe does not allow.")
    run = functools.partial(
        _run_plan, scheduler=scheduler, append=append, save_seconds=save_seconds, show=show
    )
    note = None
    try:
        return run(planned, workdir)
    except growth.StartAgain as cause:
        note = f"{cause}, so the runs start again."
    except errors.InputError:
        if not (overwrite_with and (workdir / files.SUMMARY).exists()):
            raise
        planned = overwrite_with
    with overwriting.stage(workdir) as staging:
        if run(planned, staging, note=note).interrupted:
            raise KeyboardInterrupt
    return Launch(results_lib.load(workdir), interrupted=False)


def _run_plan(
    planned: plan.Plan,
    workdir: pathlib.Path,
    *,
    scheduler: str | None,
    append: bool,
    save_seconds: float,
    show: Callable[[reader.StoredResults], None],
    note: str | None = None,
) -> Launch:
    """Locks the workdir, says the note, starts or resumes every group, and writes the report."""
    # Imported late, as importing the package must not load rich.
    from rolling_regret.experiment import console
    from rolling_regret.report import page

    def run_locally() -> Iterator[group.Snapshot]:
        for each in kept.groups:
            if not observer.stopping():
                yield from runner.snapshots(job_of(each), observer, save_seconds)

    def job_of(each: plan.Group) -> runner.GroupJob:
        job = kept.job(each)._replace(append=append, only_if_new=kept.gained_runs)
        if job.schema:
            return job
        return job._replace(source=sources.pop(each.data_key, None))

    def run_remotely(address: str) -> Iterator[group.Snapshot]:
        observer.say(f"Sending {len(kept.groups)} group(s) of runs to {address}.")
        for snapshot in cluster.snapshots(
            address, list(map(kept.job, kept.groups)), observer, save_seconds
        ):
            metadata = snapshot.checkpoint.metadata
            observer.describe(metadata.data)
            observer.say(f"Group {metadata.group}: {metadata.samples:,} samples")
            yield snapshot

    with files.lock(workdir):
        observer = console.ConsoleObserver()
        if note:
            observer.say(note)
        for line in plan.warnings(planned):
            observer.say(summaries.WARNING + line)
        with observer.watching():
            planned, sources = _fit_to_data(planned, workdir, observer, is_local=not scheduler)
            kept = checkpointing.Store(workdir, planned)
            for snapshot in run_remotely(scheduler) if scheduler else run_locally():
                kept.save(snapshot)
                del snapshot  # It would still be held while the next is made.
        if observer.stopping() and not (workdir / files.SUMMARY).exists():
            raise KeyboardInterrupt
        results = results_lib.load(workdir)
        show(results)
        page.write(results)
    return Launch(results, observer.stopping())


def _fit_to_data(
    planned: plan.Plan, workdir: pathlib.Path, observer: runner.Observer, is_local: bool
) -> tuple[plan.Plan, dict[str, Source]]:
    """Completes the plan, and gives the sources that were opened for it: a pipe opens only once."""
    known: dict[str, Schema] = {}
    schemas = {}
    sources = {}
    for each in planned.groups:
        data = each.config.data
        may_be_short = is_local and data.path and any(map(plan.has_default_window, each.runs))
        if not (data.time or data.logged or may_be_short):
            continue
        schema = checkpointing.read_saved_schema(workdir, each) or known.get(each.schema_key)
        if schema is None:
            try:
                sources[each.data_key] = source = runner.open_source(each, None, observer)
            except group.Abandoned:
                raise KeyboardInterrupt from None
            schema = source.schema
        schemas[each.index] = known[each.schema_key] = schema
    return plan.fit_to_data(planned, schemas), sources
