"""Takes one group through its stream, and says when to save."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from rolling_regret._core import chunks, errors
from rolling_regret.launch import appending, data, group_summary, plan
from rolling_regret.launch import group as group_lib
from rolling_regret.regret import search, windows
from rolling_regret.results import records
from rolling_regret.streams import base as streams

_SAVING_SHARE = 0.05  # Saves are spaced so that they take no more of the time.
_MOST_UNSAVED_ROWS = 250_000
_NOT_FROM_THE_START = (
    "The piped data does not begin with the samples that this workdir has seen. If it follows on "
    "from them, add --append. Otherwise use another --workdir."
)


class Observer:
    """Hears of a group's progress, and can stop it. This one is silent and never does."""

    def stopping(self) -> bool:
        return False

    def out_of_time(self) -> bool:
        """Whether a stop can no longer wait for solves."""
        return False

    def surveyed(self, rows: int) -> None:
        """The first pass has read so many rows."""

    def started(self, description: records.DataDescription, position: int) -> None:
        """Learning begins, from this sample."""

    def advanced(self, position: int) -> None:
        """So many samples are learnt."""

    def audited(self, name: str, periods: list[records.Period]) -> None:
        """These periods of a logged model have just ended, in data that comes through a pipe."""

    def solved(self, solves: int) -> None:
        """The search in one segment has made so many solves."""


def snapshots(
    group: plan.Group,
    saved: group_lib.Checkpoint | None,
    observer: Observer,
    *,
    save_seconds: float,
    append: bool = False,
    source: streams.Source | None = None,
    pass_over_finished: bool = False,
) -> Iterator[group_lib.Snapshot]:
    """Snapshots to save as they come, the last at the stream's end or when the observer stops it.

    If the data turns out to be bad, the work up to there is yielded before the error is raised.
    `source` is the group's, if it is already open.
    """
    source = source or opened(group, saved.about if saved else None, observer)
    if source is None:
        return
    if append and not data.is_piped(source):
        raise errors.InputError("--append is for data that comes through a pipe.")
    _check_length(group, source.stream.length, saved)
    if pass_over_finished and saved and _is_finished(saved.about, source):
        return
    running = group_lib.RunningGroup(group, source, saved)
    del saved  # As large as all the learners.
    observer.started(running.describe(), running.position)
    saved_at, due = running.position, time.monotonic() + save_seconds

    def solved(solves: int) -> None:
        if observer.out_of_time():
            raise group_lib.Abandoned
        observer.solved(solves)

    def snapshot(look: group_lib.Look, complete: bool = False) -> group_lib.Snapshot:
        with search.watched(solved):
            return running.snapshot(look, complete=complete)

    try:
        with contextlib.closing(data.read_ahead(_rest(group, source, running, append))) as stream:
            while not observer.stopping():
                try:
                    chunk = next(stream)
                except StopIteration:
                    _check_length(group, running.position, None)
                    yield snapshot("full", complete=True)
                    return
                except errors.InputError:
                    if running.position > saved_at:
                        yield snapshot("quick")
                    raise
                if chunk is not None:
                    with search.watched(solved):
                        ended = running.update(chunk)
                    for each in ended if data.is_piped(source) else ():
                        observer.audited(each.name, each.periods)
                    observer.advanced(running.position)
                now = time.monotonic()
                is_due = now >= due or running.unsaved_rows > _MOST_UNSAVED_ROWS
                if running.position > saved_at and is_due and not observer.stopping():
                    yield snapshot("quick")
                    took = time.monotonic() - now
                    saved_at = running.position
                    due = now + max(save_seconds, min(took / _SAVING_SHARE, 60 * save_seconds))
        if not observer.out_of_time() and not (running.must_replay and running.is_as_saved):
            yield snapshot("full")
            return
    except group_lib.Abandoned:
        pass
    if running.position > saved_at:
        yield snapshot("unsolved")


def opened(
    group: plan.Group, before: records.About | None, observer: Observer
) -> streams.Source | None:
    """The source, or None after a stop. Another thread opens it, as a pipe may stay silent."""

    def surveyed(rows: int) -> None:
        if observer.stopping():
            raise group_lib.Abandoned
        observer.surveyed(rows)

    def opening() -> Iterator[streams.Source]:
        yield data.open_source(group, surveyed, before)

    with (
        contextlib.closing(data.read_ahead(opening())) as waiting,
        contextlib.suppress(group_lib.Abandoned),
    ):
        while not observer.stopping():
            if source := next(waiting):
                return source
    return None


def _is_finished(about: records.About, source: streams.Source) -> bool:
    same = about.content == group_summary.content(source)
    return about.complete and same and about.samples == source.stream.length


def _rest(
    group: plan.Group, source: streams.Source, running: group_lib.RunningGroup, append: bool
) -> Iterator[chunks.Chunk]:
    """The samples that are yet to be learnt."""
    stream, limit = source.stream, group.limit
    if running.must_replay:
        rest = data.replayed(
            stream, running.position, running.checksum, streams.changed(stream.name)
        )
        return data.regrouped(rest, running.position)
    if not data.is_piped(source):
        return data.regrouped(stream.chunks_from(running.position), running.position)
    if not append:
        return data.replayed(
            stream, running.position, running.checksum, errors.InputError(_NOT_FROM_THE_START)
        )
    if limit == running.position:
        return iter(())
    new = appending.unless_repeated(iter(stream), running.earlier_batches)
    stream = dataclasses.replace(stream, chunks_from=lambda start: new)
    return iter(stream.take(limit - running.position) if limit else stream)


def _check_length(
    group: plan.Group, length: int | None, saved: group_lib.Checkpoint | None
) -> None:
    if length is None:
        return
    for run in group.runs:
        windows.check_candidates(length, run.settings["window"], run.settings["burn_in"])
    limit = group.limit
    if saved and limit and saved.about.samples > limit:
        raise errors.InputError(
            f"This workdir is already at sample {saved.about.samples:,}, past the limit of "
            f"{limit:,}. Raise data.limit, or use another --workdir."
        )
