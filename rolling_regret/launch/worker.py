"""Takes one group through its stream, and says when to save."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rolling_regret import chunks, errors
from rolling_regret.launch import data, plan
from rolling_regret.launch import group as group_lib
from rolling_regret.regret import windows
from rolling_regret.streams import base as streams

_SAVING_SHARE = 0.05  # Saves are spaced so that they take no more of the time.
_MOST_UNSAVED_ROWS = 250_000


class Observer:
    """Hears of a group's progress, and can stop it. This one is silent and never does."""

    def stopping(self) -> bool:
        return False

    def surveyed(self, rows: int) -> None:
        """The first pass has read so many rows."""

    def started(self, description: dict[str, Any], position: int) -> None:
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
    source = data.open_source(group.settings, observer.surveyed, saved and saved.about["pipe"])
    piped = data.is_piped(source)
    if append and not piped:
        raise errors.InputError("--append is for data that comes through a pipe.")
    _check_length(group, source.stream.length, saved)
    state = group_lib.GroupState(group, source)
    if saved:
        state.restore(saved)
    observer.started(state.describe(), state.position)
    saved_at, due = state.position, time.monotonic() + save_seconds
    with contextlib.closing(data.read_ahead(_rest(group, source, state, piped, append))) as stream:  # type: ignore[type-var]
        while not observer.stopping():
            try:
                chunk = next(stream)
            except StopIteration:
                _check_length(group, state.position, None)
                yield state.snapshot(final=True, complete=True)
                return
            except errors.InputError:
                if state.position > saved_at:
                    yield state.snapshot(final=False, complete=False)
                raise
            if chunk is not None:
                state.update(chunk)
                state.checksum = data.checksum(chunk, state.checksum) if piped else 0
                observer.advanced(state.position)
            now = time.monotonic()
            if state.position > saved_at and (
                now >= due or state.unsaved_rows > _MOST_UNSAVED_ROWS
            ):
                yield state.snapshot(final=False, complete=False)
                took = time.monotonic() - now
                saved_at = state.position
                due = now + max(save_seconds, min(took / _SAVING_SHARE, 60 * save_seconds))
    yield state.snapshot(final=True, complete=False)


def _rest(
    group: plan.Group,
    source: streams.Source,
    state: group_lib.GroupState,
    piped: bool,
    append: bool,
) -> Iterator[chunks.Chunk]:
    """The samples that are yet to be learnt."""
    stream, limit = source.stream, plan.limit(group.settings)
    if not piped:
        return data.regrouped(stream.chunks_from(state.position), state.position)
    if not append:
        return data.replayed(stream, state.position, state.checksum)
    if limit == state.position:
        return iter(())
    return iter(stream.take(limit - state.position) if limit else stream)


def _check_length(
    group: plan.Group, length: int | None, saved: group_lib.Checkpoint | None
) -> None:
    if length is None:
        return
    for run in group.runs:
        windows.check_candidates(length, run.settings["window"], run.settings["burn_in"])
    limit = plan.limit(group.settings)
    if saved and limit and saved.about["samples"] > limit:
        raise errors.InputError(
            f"This workdir is already at sample {saved.about['samples']:,}, past the limit of "
            f"{limit:,}. Raise data.limit, or use another --workdir."
        )
