"""Runs a config in a workdir, for the command and for the library alike."""

import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from rolling_regret import opened
from rolling_regret._core import errors
from rolling_regret.launch import cluster, config_file, fitting, group, keys, plan, store, worker
from rolling_regret.report import assistant
from rolling_regret.results import files, records, stored
from rolling_regret.streams import base as streams

if TYPE_CHECKING:
    import ml_collections


class Launch(NamedTuple):
    """The workdir's results, and whether a signal ended the launch early."""

    results: opened.Results
    interrupted: bool


def run_config(
    config: "ml_collections.ConfigDict | Mapping[str, object] | str | os.PathLike[str]",
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, object] | None = None,
) -> opened.Results:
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
    changes = keys.parsed(overrides or {})
    if isinstance(config, str | os.PathLike):
        planned = plan.make(config_file.ConfigFile.read(os.fspath(config)), changes)
    elif hasattr(config, "items"):
        planned = plan.make(config_file.ConfigFile(), config_file.overridden(config, changes))
    else:
        raise errors.InputError(
            f"config must be a ConfigDict, a dict or a config file's path, not {config!r}."
        )
    results, interrupted = launch(planned, pathlib.Path(workdir).expanduser())
    if interrupted:
        raise KeyboardInterrupt
    return results


def launch(
    planned: plan.Plan,
    workdir: pathlib.Path,
    *,
    scheduler: str | None = None,
    append: bool = False,
    save_seconds: float = keys.SAVE_SECONDS,
    show: Callable[[stored.Results], None] = lambda results: None,
    draw: assistant.Draw = assistant.unaided,
) -> Launch:
    """Locks the workdir, starts or resumes every group, and writes the report.

    `show` gets the results before the report is drawn, which takes a while. A signal that comes
    before anything is saved raises `KeyboardInterrupt`.
    """
    # Imported late, as importing the package must not load rich.
    from rolling_regret.launch import console

    def locally() -> Iterator[group.Snapshot]:
        for each in kept.groups():
            if not observer.stopping():
                yield from worker.snapshots(
                    each,
                    kept.checkpoint(each.index),
                    observer,
                    save_seconds=save_seconds,
                    append=append,
                    source=None
                    if kept.has_started(each.index)
                    else sources.pop(each.data_key, None),
                    pass_over_finished=kept.gained_runs,
                )

    def remotely(address: str) -> Iterator[group.Snapshot]:
        saved = {x.index: found for x in kept.groups() if (found := kept.checkpoint(x.index))}
        observer.say(f"Sending {len(kept.groups())} group(s) of runs to {address}.")
        for snapshot in cluster.snapshots(address, kept.groups(), saved, observer, save_seconds):
            about = snapshot.checkpoint.about
            observer.describe(about.data)
            observer.say(f"Group {about.group}: {about.samples:,} samples")
            yield snapshot

    with files.locked(workdir):
        observer = console.ConsoleObserver()
        for line in plan.warnings(planned):
            observer.say(records.WARNING + line)
        with observer.watching():
            planned, sources = _fitted(planned, workdir, observer)
            kept = store.Store(workdir, planned)
            for snapshot in remotely(scheduler) if scheduler else locally():
                kept.save(snapshot)
                del snapshot  # It would still be held while the next is made.
        if observer.stopping() and not (workdir / files.SUMMARY).exists():
            raise KeyboardInterrupt
        results = opened.load(workdir)
        show(results)
        draw(results)
    return Launch(results, observer.stopping())


def _fitted(
    planned: plan.Plan, workdir: pathlib.Path, observer: worker.Observer
) -> tuple[plan.Plan, dict[str, streams.Source]]:
    """The complete plan, and the sources that were opened for it: a pipe opens only once."""
    found, sources = {}, {}
    for each in filter(fitting.needs_data, planned.groups):
        saved = store.saved_about(workdir, each.index)
        if (
            saved
            and saved.asides
            and saved.asides.suit(each.settings["data.time"], each.settings["data.logged"])
        ):
            found[each.index] = saved.asides
        elif source := worker.opened(each, None, observer):
            sources[each.data_key], found[each.index] = source, source.asides
        else:
            raise KeyboardInterrupt
    return fitting.fitted(planned, found), sources
