"""Takes one group through its stream, and says when to save."""

import contextlib
import time
from collections.abc import Iterator

from rolling_regret import chunks, errors
from rolling_regret.launch import data, plan
from rolling_regret.launch import group as group_lib
from rolling_regret.regret import windows
from rolling_regret.results import records
from rolling_regret.streams import base as streams

_SAVING_SHARE = 0.05  # Saves are spaced so that they take no more of the time.
_MOST_UNSAVED_ROWS = 250_000


class Observer:
    """Hears of a group's progress, and can stop it. This one is silent and never does."""

    def stopping(self) -> bool:
        return False

    def surveyed(self, rows: int) -> None:
        """The first pass has read so many rows."""

    def started(self, description: records.DataDescription, position: int) -> None:
        """Learning begins, from this sample."""

    def advanced(self, position: int) -> None:
        """So many samples are learnt."""


def snapshots(
    group: plan.Group,
    saved: group_lib.Checkpoint | None,
    observer: Observer,
    *,
    save_seconds: float,
    append: bool = False,
) -> Iterator[group_lib.Snapshot]:
    """Snapshots to save as they come, the last at the stream's end or when the observer stops it.

    If the data turns out to be bad, the work up to there is yielded before the error is raised.
    """
    source = data.open_source(
        group.settings, observer.surveyed, saved.about.pipe if saved else None
    )
    piped = data.is_piped(source)
    if append and not piped:
        raise errors.InputError("--append is for data that comes through a pipe.")
    _check_length(group, source.stream.length, saved)
    running = group_lib.RunningGroup(group, source, saved)
    observer.started(running.describe(), running.position)
    saved_at, due = running.position, time.monotonic() + save_seconds
    with contextlib.closing(
        data.read_ahead(_rest(group, source, running, piped, append))
    ) as stream:  # type: ignore[type-var]
        while not observer.stopping():
            try:
                chunk = next(stream)
            except StopIteration:
                _check_length(group, running.position, None)
                yield running.snapshot(final=True, complete=True)
                return
            except errors.InputError:
                if running.position > saved_at:
                    yield running.snapshot(final=False, complete=False)
                raise
            if chunk is not None:
                running.update(chunk)
                observer.advanced(running.position)
            now = time.monotonic()
            if running.position > saved_at and (
                now >= due or running.unsaved_rows > _MOST_UNSAVED_ROWS
            ):
                yield running.snapshot(final=False, complete=False)
                took = time.monotonic() - now
                saved_at = running.position
                due = now + max(save_seconds, min(took / _SAVING_SHARE, 60 * save_seconds))
    yield running.snapshot(final=True, complete=False)


def _rest(
    group: plan.Group,
    source: streams.Source,
    running: group_lib.RunningGroup,
    piped: bool,
    append: bool,
) -> Iterator[chunks.Chunk]:
    """The samples that are yet to be learnt."""
    stream, limit = source.stream, plan.limit(group.settings)
    if not piped:
        return data.regrouped(stream.chunks_from(running.position), running.position)
    if not append:
        return data.replayed(stream, running.position, running.checksum)
    if limit == running.position:
        return iter(())
    return iter(stream.take(limit - running.position) if limit else stream)


def _check_length(
    group: plan.Group, length: int | None, saved: group_lib.Checkpoint | None
) -> None:
    if length is None:
        return
    for run in group.runs:
        windows.check_candidates(length, run.settings["window"], run.settings["burn_in"])
    limit = plan.limit(group.settings)
    if saved and limit and saved.about.samples > limit:
        raise errors.InputError(
            f"This workdir is already at sample {saved.about.samples:,}, past the limit of "
            f"{limit:,}. Raise data.limit, or use another --workdir."
        )
