"""Runs a plan in a workdir."""

import pathlib
from collections.abc import Iterator

from rolling_regret.launch import cluster, console, group, plan, store, worker
from rolling_regret.results import files

SAVE_SECONDS = 5.0


def run(
    planned: plan.Plan,
    workdir: pathlib.Path,
    *,
    scheduler: str | None = None,
    append: bool = False,
    save_seconds: float = SAVE_SECONDS,
) -> None:
    """Starts or resumes every group, and stores the results. The caller locks the workdir."""
    stored, observer = store.Store(workdir, planned), console.ConsoleObserver()

    def locally() -> Iterator[group.Snapshot]:
        for each in planned.groups:
            if not observer.stopping():
                saved = stored.checkpoint(each.index)
                yield from worker.snapshots(
                    each, saved, observer, save_seconds=save_seconds, append=append
                )

    def remotely(address: str) -> Iterator[group.Snapshot]:
        saved = {x.index: found for x in planned.groups if (found := stored.checkpoint(x.index))}
        observer.say(f"Sending {len(planned.groups)} group(s) of runs to {address}.")
        for snapshot in cluster.snapshots(address, planned.groups, saved, observer, save_seconds):
            about = snapshot.checkpoint.about
            observer.describe(about["data"])
            observer.say(f"Group {snapshot.group}: {about['samples']:,} samples")
            yield snapshot

    with observer.watching():
        for snapshot in remotely(scheduler) if scheduler else locally():
            stored.save(snapshot)
    if observer.stopping() and not (workdir / files.SUMMARY).exists():
        raise KeyboardInterrupt
