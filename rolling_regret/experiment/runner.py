"""Takes one group through its stream, and says when to save."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from rolling_regret._core import errors, placement
from rolling_regret.data import checksums
from rolling_regret.data.batch import concatenate
from rolling_regret.data.schema import Schema
from rolling_regret.data.source import Source
from rolling_regret.experiment import group as group_lib
from rolling_regret.experiment import growth, plan, sources
from rolling_regret.experiment import setup as setup_lib
from rolling_regret.metrics import base, monitor_records, scores
from rolling_regret.monitoring import monitor
from rolling_regret.regret import search, windows
from rolling_regret.workdir import migrate, summaries

_MIN_ROWS = 2  # No window is shorter.
_SAVING_SHARE = 0.05  # Saves are spaced so that they take no more of the time.
_MAX_UNSAVED_VALUES = 2_000_000
_NOT_FROM_THE_START = (
    "The piped data does not begin with the samples that this workdir has seen. If it follows on "
    "from them, add --append. Otherwise use another --workdir."
)

Result = TypeVar("Result")


class Observer:
    """Hears of a group's progress, and can stop it. This one is silent and never does."""

    def say(self, line: str) -> None:
        """Shows something that the user should know."""

    def stopping(self) -> bool:
        """Whether the user has asked for a stop."""
        return False

    def out_of_time(self) -> bool:
        """Whether a stop can no longer wait for solves."""
        return False

    def on_survey(self, rows: int) -> None:
        """The first pass has read so many rows."""

    def on_start(self, description: summaries.DataDescription, position: int) -> None:
        """Learning begins, from this sample."""

    def on_progress(self, position: int) -> None:
        """So many samples are learnt."""

    def on_periods(self, name: str, periods: list[monitor_records.Period]) -> None:
        """These periods of a logged model have just ended, in data that comes through a pipe."""

    def on_solves(self, solves: int) -> None:
        """The search in one segment has made so many solves."""

    def on_lengths(self, share: float) -> None:
        """This share of a stage is done, in the search for the regret of every length."""


class GroupJob(NamedTuple):
    """A group, with what its workdir has of it.

    Attributes:
        schema: The workdir's for this data, which a new run keeps to as well.
        source: The group's, if it is already open.
        append: The piped data follows on from what was learnt.
        only_if_new: A finished group is passed over unless its data has grown.
        regret_curves: Those that were stored with the checkpoint, by run.
    """

    group: plan.Group
    saved: summaries.Checkpoint | None = None
    schema: Schema | None = None
    source: Source | None = None
    append: bool = False
    only_if_new: bool = False
    regret_curves: dict[int, scores.CurveSummary] | None = None


class _Started(NamedTuple):
    source: Source
    running: group_lib.RunningGroup
    seen: sources.Seen
    rest: Iterator[sources.CheckedBatch]


def snapshots(
    job: GroupJob, observer: Observer, save_seconds: float
) -> Iterator[group_lib.Snapshot]:
    """Yields snapshots to save, the last at the stream's end or when the observer stops it.

    If the data turns out to be bad, the work up to there is yielded before the error is raised.

    Raises:
        growth.StartAgain: If the checkpoint would not lead to the results of a fresh run.
    """
    try:
        started = _start(job, observer)
    except group_lib.Abandoned:
        return
    if started is None:
        return
    source, running, seen, rest = started
    group = job.group
    del job  # Its checkpoint is as large as all the learners.
    workers = placement.workers()
    if workers:  # A batch must hold a segment for each of them.
        longest = max(int(run.config.window) for run in group.runs)
        rest = _gather_batches(rest, workers.number * windows.starts_per_segment(longest))
    observer.on_start(running.describe(), running.position)
    due = time.monotonic() + save_seconds

    def on_solves(solves: int) -> None:
        if observer.out_of_time():
            raise group_lib.Abandoned
        observer.on_solves(solves)

    def snapshot(effort: base.Effort, complete: bool = False) -> group_lib.Snapshot:
        with search.watch_solves(on_solves):
            return running.snapshot(effort, seen, complete=complete)

    try:
        with contextlib.closing(sources.read_ahead(rest)) as stream:
            for item in stream:
                if observer.stopping():
                    break
                if isinstance(item, errors.InputError):
                    if running.position > running.saved_at:
                        yield snapshot("quick")
                    raise item
                if item:
                    with search.watch_solves(on_solves):
                        series = running.update(item.batch)
                    seen = item.seen
                    if source.piped:
                        _announce(group, series, observer)
                    observer.on_progress(running.position)
                now = time.monotonic()
                is_due = now >= due or running.unsaved_values > _MAX_UNSAVED_VALUES
                if running.position > running.saved_at and is_due and not observer.stopping():
                    yield snapshot("quick")
                    took = time.monotonic() - now
                    due = now + max(save_seconds, min(took / _SAVING_SHARE, 60 * save_seconds))
        complete = not observer.stopping()
        if complete:
            _check_length(group, running.position, 0)
        if complete and running.lacks_regret_curves:
            if running.position > running.saved_at:  # The curves may take long, and be abandoned.
                yield snapshot("full")
            yield snapshot("final", complete)
            return
        if not observer.out_of_time():
            yield snapshot("full", complete)
            return
    except group_lib.Abandoned:
        pass
    if running.position > running.saved_at:
        yield snapshot("none")


def open_source(group: plan.Group, schema: Schema | None, observer: Observer) -> Source:
    """Opens the group's source. A stop raises `Abandoned`."""

    def on_rows(rows: int) -> None:
        if observer.stopping():
            raise group_lib.Abandoned
        observer.on_survey(rows)

    return _call_until_stop(lambda: sources.open_source(group, schema, on_rows), observer)


def _start(job: GroupJob, observer: Observer) -> _Started | None:
    """Opens the data and finds the checkpoint's place in it. None if there is nothing to do."""
    group = job.group
    saved = job.saved
    source = job.source or open_source(group, job.schema, observer)
    if job.append and not source.piped:
        raise errors.InputError("--append is for data that comes through a pipe.")
    learnt = saved.metadata.samples if saved else 0
    if saved and job.schema:
        choose = functools.partial(growth.choose_again, group, source, saved.metadata)
        source = _call_until_stop(choose, observer)
    # A file that is too short may be what is left of a longer one, so only its limit is checked.
    _check_length(group, (group.limit or None) if learnt else source.length, learnt)

    def on_lengths(share: float) -> None:
        if observer.stopping():
            raise group_lib.Abandoned
        observer.on_lengths(share)

    setup = setup_lib.make(group, source, on_lengths)

    def find_place() -> tuple[summaries.Checkpoint | None, Source, sources.Remaining]:
        whole = None
        try:
            whole = saved and migrate.complete_checkpoint(saved, source, setup.scopes)
            metadata = whole and whole.metadata
            return whole, source, sources.find_remaining(group, source, metadata, job.append)
        except checksums.ChangedError as error:
            return whole, *_follow_change(job, source, error)

    whole, source, remaining = _call_until_stop(find_place, observer)
    _check_length(group, source.length, learnt)
    is_done = saved and saved.metadata.complete and saved.metadata.files == source.files
    if job.only_if_new and is_done and learnt == source.length:
        return None
    running = group_lib.RunningGroup(setup._replace(source=source), whole, job.regret_curves)
    return _Started(source, running, remaining.seen, remaining.batches)


def _follow_change(
    job: GroupJob, source: Source, error: checksums.ChangedError
) -> tuple[Source, sources.Remaining]:
    """Goes on in a rotated log. Other data whose first rows are not those learnt raises."""
    if source.piped:
        raise errors.InputError(_NOT_FROM_THE_START) from None
    assert job.saved
    saved = job.saved.metadata
    if error.same == saved.samples - 1:  # The last line was half written. It cannot be unlearnt.
        raise growth.StartAgain("The last row that was learnt has changed") from None
    if growth.has_only_gained(source, saved):
        raise growth.StartAgain("New rows or labels fall among those that were learnt") from None
    rotated = sources.find_after_rotation(job.group, source, saved)
    if rotated is None:
        raise errors.InputError(
            f"{source.name} is not the data that this workdir was started with: it has "
            "changed, other than by more rows at its end, or is another file."
            f"{_describe_changed_file(saved.files, source.files)} "
            "Nothing was changed. Add --overwrite to start again."
        ) from None
    if job.only_if_new:
        raise errors.InputError(
            f"{source.name} has lost its first rows, so new runs cannot see what the others have. "
            "Nothing was changed. Use the same config to go on, or add --overwrite to start again."
        ) from None
    source, remaining = rotated
    notes = (*source.notes, *growth.describe_rotation(source))
    return dataclasses.replace(source, notes=notes), remaining


def _gather_batches(
    batches: Iterator[sources.CheckedBatch], rows: int
) -> Iterator[sources.CheckedBatch]:
    """Joins batches until they have so many rows."""
    for first in batches:
        held = [first]
        try:
            while sum(each.batch.size for each in held) < rows:
                following = next(batches, None)
                if following is None:
                    break
                held.append(following)
        finally:  # The rows before a bad one are still learnt.
            yield sources.CheckedBatch(concatenate([each.batch for each in held]), held[-1].seen)


def _call_until_stop(function: Callable[[], Result], observer: Observer) -> Result:
    """Calls a function in another thread, as a pipe may stay silent. A stop raises `Abandoned`."""
    with contextlib.closing(sources.read_ahead(each() for each in [function])) as waiting:
        for item in waiting:
            if isinstance(item, errors.InputError):
                raise item
            if item:
                return item
            if observer.stopping():
                break
    raise group_lib.Abandoned


def _announce(group: plan.Group, series: list[base.Series], observer: Observer) -> None:
    names = {run.index: run.learner for run in group.runs}
    for each in series:
        if each.table == "periods":
            observer.on_periods(names[each.runs[0]], monitor.periods_of(each))


def _check_length(group: plan.Group, length: int | None, learnt: int) -> None:
    if length is None:
        return
    if length < _MIN_ROWS:
        raise errors.InputError(
            f"Too few rows have a label so far: {length:,}. Run this again when there are more."
        )
    for run in group.runs:
        windows.check_candidates(length, int(run.config.window), int(run.config.burn_in))
    if group.limit and learnt > group.limit:
        raise errors.InputError(
            f"This workdir is already at sample {learnt:,}, past the limit of "
            f"{group.limit:,}. Raise data.limit, or use another --workdir."
        )


def _describe_changed_file(before: dict[str, int], now: dict[str, int]) -> str:
    """Names, in a sentence, the first file of a folder or glob that is not as it was."""
    for place, (old, new) in enumerate(itertools.zip_longest(before, now), 1):
        if old is None or len(before | now) == 1:
            break
        if old not in now:
            return f" {old} is gone."
        if new != old:
            return f" {new} now comes before {old}."
        if now[old] < before[old] or (now[old] > before[old] and place < len(before)):
            return f" {old} had {before[old]:,} bytes, and has {now[old]:,}."
    return ""
