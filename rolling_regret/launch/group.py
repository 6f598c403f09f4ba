"""A group while it runs: a shell around its state and its sweep. It writes no file."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

import jax

from rolling_regret._core import chunks, serialise
from rolling_regret.evaluation import scoreboard
from rolling_regret.launch import (
    appending,
    capacity,
    data,
    group_audits,
    group_setup,
    group_state,
    group_summary,
    plan,
)
from rolling_regret.regret import windows
from rolling_regret.results import curves, predictor, records
from rolling_regret.scan import sweep
from rolling_regret.scan.state import RunState
from rolling_regret.streams import base as streams

_LEARNERS_FOLDER = "training"
_UNSOLVED = (
    "The regret's interval is valid but wide, as the run was stopped before its latest windows "
    "were solved. Run the same command to go on."
)

Look: TypeAlias = Literal["full", "quick", "unsolved"]  # How hard to try on the last segment.


class Abandoned(BaseException):
    """Ends the work in hand, from a callback. Like Ctrl-C, it is no error for others to catch."""


class Checkpoint(NamedTuple):
    """All that a group needs to go on."""

    about: records.About
    arrays: serialise.Arrays


class Snapshot(NamedTuple):
    """What is saved together. The checkpoint holds the outcomes, and `curves` only new rows."""

    checkpoint: Checkpoint
    curves: list[curves.Rows]
    models: dict[int, predictor.Predictor]


class RunningGroup:
    """Learns from raw chunks and scores them, from the stream's start or from a checkpoint.

    Attributes:
        checksum: Of the samples so far, if they come through a pipe or the origin has one.
        must_replay: The files have changed, and only their rows can show whether they just grew.
        earlier_batches: How those that were piped before this launch began.
    """

    def __init__(self, group: plan.Group, source: streams.Source, saved: Checkpoint | None) -> None:
        setup = group_setup.make(group, source)
        self._state, members = group_state.init(setup), setup.members
        changed = bool(saved and saved.about.content != group_summary.content(source))
        self.must_replay = changed and not source.grew
        origin = saved.about.origin if saved else source.origin
        self._has_checksum = data.is_piped(source) or bool(origin and origin.has_checksum)
        if self.must_replay and not (origin and origin.has_checksum):
            raise streams.changed(source.stream.name)
        if saved:
            self._state, members = _restored(setup, self._state, saved)
        self._sweep = sweep.Sweep(members)
        # Of the initial states, only the weights are needed from here on.
        lean = [x._replace(state=x.state._replace(opt_state=None)) for x in setup.members]
        self._setup = setup._replace(members=lean)
        self._unsaved: list[list[curves.Rows]] = []
        self._forget_unsaved()
        self._started_at = self.position
        self.checksum = saved.about.checksum if saved else 0
        self.earlier_batches = appending.earlier(saved.about) if saved else []
        self._batch: appending.Marks = {}

    @property
    def position(self) -> int:
        """The number of samples so far."""
        return self._state.training.position

    @property
    def is_as_saved(self) -> bool:
        return self.position == self._started_at

    @property
    def unsaved_rows(self) -> int:
        """The number of the curves' rows that wait for the next snapshot."""
        return sum(rows.values[0].size for board in self._unsaved for rows in board)

    def update(self, raw: chunks.Chunk) -> list[group_audits.Ended]:
        """Takes the next samples, and gives the audits' periods that they end.

        If the solves are `Abandoned`, the group is as it was. After any other error, only the last
        checkpoint can be gone on from.
        """
        if self.is_as_saved:  # Only now is the size of a row known.
            capacity.check(self._setup.budget, raw[0])
        # The learners go first and are overwritten, so they are copied if solves may follow.
        before = self._sweep.states() if self._reaches_solves(len(raw[1])) else []
        try:
            state, settled, ended = group_state.update(self._setup, self._sweep, self._state, raw)
        except Abandoned:
            del self._sweep  # Its memory is needed for the next.
            self._sweep = sweep.Sweep(_with_states(self._setup, before))
            raise
        checksum = data.checksum(raw, self.checksum) if self._has_checksum else 0
        if data.is_piped(self._setup.source):
            self._batch = appending.extended(self._batch, raw)
        settled += [[each.rows] if each.periods else [] for each in ended]
        unsaved = [old + new for old, new in zip(self._unsaved, settled, strict=True)]
        self._state, self._unsaved, self.checksum = state, unsaved, checksum
        return ended

    def describe(self) -> records.DataDescription:
        """What was understood of the data, and what is compared with what."""
        return group_summary.description(self._setup, self._state)

    def snapshot(self, look: Look, *, complete: bool) -> Snapshot:
        """The state and the results so far. If it is `Abandoned`, nothing has changed."""
        setup, state = self._setup, self._state
        scores, rows = self._standings(look)
        about = self._about(scores, complete)
        params = jax.device_get(self._sweep.params())
        arrays = serialise.to_arrays(state)
        arrays |= serialise.to_arrays(self._sweep.states(), _LEARNERS_FOLDER)
        models = {
            entry.run.index: group_summary.predictor_of(setup, state, entry, params[entry.learner])
            for entry in setup.entries
            if entry.run.logged is None
        }
        self._forget_unsaved()
        return Snapshot(Checkpoint(about, arrays), rows, models)

    def _forget_unsaved(self) -> None:
        """There is a list for each scoreboard, and then one for each audit."""
        self._unsaved = [[] for _ in (*self._setup.boards, *self._setup.audited)]

    def _reaches_solves(self, count: int) -> bool:
        """Whether so many more samples complete a segment whose regret may need solves."""
        return any(
            self.position + count - self._state.board(index).buffer.first
            >= windows.starts_per_segment(board.window) + board.window - 1
            for index, board in enumerate(self._setup.boards)
            if board.regret and not board.regret.comparator.closed_form
        )

    def _standings(self, look: Look) -> tuple[dict[int, records.Scores], list[curves.Rows]]:
        """The scores of the runs that have any, and each scoreboard's unsaved rows."""
        scores: dict[int, records.Scores] = {}
        rows = []
        for index, board in enumerate(self._setup.boards):
            parts = self._unsaved[index]
            if standing := _standing(board, self._state.board(index), look):
                found, unfinished = standing
                scores |= zip(board.runs, found, strict=True)
                parts = [*parts, unfinished]
            rows += [curves.concatenated(parts)] if parts else []
        periods = filter(None, self._unsaved[len(self._setup.boards) :])
        return scores, [*rows, *map(curves.concatenated, periods)]

    def _about(self, scores: dict[int, records.Scores], complete: bool) -> records.About:
        setup, state, source = self._setup, self._state, self._setup.source
        batches = [marks for marks in (*self.earlier_batches, self._batch) if marks]
        if self.position and self.position not in state.training.probes[:, 0]:
            # Only for the summary, so that the stored probes do not depend on when saves were.
            state = state._replace(training=group_state.probed(setup, self._sweep, state.training))
        return records.About(
            runs={
                x.run.index: group_summary.outcome(setup, state, x, scores.get(x.run.index))
                for x in setup.entries
            },
            data=self.describe(),
            samples=self.position,
            complete=complete,
            content=group_summary.content(source),
            checksum=self.checksum,
            pipe=data.understood(source) if data.is_piped(source) else None,
            group=setup.group.index,
            batches=batches if data.is_piped(source) else None,
            reading=source.reading,
            asides=source.asides or None,
            origin=self._origin(complete),
        )

    def _origin(self, complete: bool) -> streams.Origin | None:
        source, limit = self._setup.source, self._setup.group.limit
        if source.origin is None or data.is_piped(source):
            return None
        rows = self.position if complete and self.position != limit else None
        counts = {what: count for what, count in source.counts.items() if count and rows}
        return dataclasses.replace(
            source.origin, rows=rows, counts=counts, has_checksum=self._has_checksum
        )


def _standing(
    board: scoreboard.Plan, state: scoreboard.ScoreboardState, look: Look
) -> tuple[list[records.Scores], curves.Rows] | None:
    if look != "unsolved" or not board.regret or board.regret.comparator.closed_form:
        return scoreboard.standing(board, state, quick=look == "quick")
    board = board._replace(regret=dataclasses.replace(board.regret, max_solves=0))
    if not (standing := scoreboard.standing(board, state, quick=True)):
        return None
    scores, rows = standing
    return [
        dataclasses.replace(x, regret_message=x.regret_message and _UNSOLVED) for x in scores
    ], rows


def _with_states(setup: group_setup.Setup, states: list[RunState]) -> list[sweep.Member]:
    pairs = zip(setup.members, states, strict=True)
    return [member._replace(state=state) for member, state in pairs]


def _restored(
    setup: group_setup.Setup, like: group_state.GroupState, saved: Checkpoint
) -> tuple[group_state.GroupState, list[sweep.Member]]:
    initial = [member.state for member in setup.members]
    members = _with_states(setup, serialise.from_arrays(saved.arrays, initial, _LEARNERS_FOLDER))
    return serialise.from_arrays(saved.arrays, like), members
