"""A group while it runs: a shell around its state and its sweep. It writes no file."""

from typing import NamedTuple

import jax

from rolling_regret import chunks, errors, serialise
from rolling_regret.evaluation import scoreboard
from rolling_regret.launch import data, group_setup, group_state, group_summary, plan
from rolling_regret.results import curves, predictor, records
from rolling_regret.scan import sweep
from rolling_regret.streams import base as streams

_LEARNERS_FOLDER = "training"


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
        checksum: Of the samples so far, if they come through a pipe.
    """

    def __init__(self, group: plan.Group, source: streams.Source, saved: Checkpoint | None) -> None:
        self._setup = setup = group_setup.make(group, source)
        self._state, members = group_state.init(setup), setup.members
        if saved:
            self._state, members = _restored(setup, self._state, saved)
        self._sweep = sweep.Sweep(members)
        self._unsaved: list[list[curves.Rows]] = [[] for _ in setup.boards]
        self.checksum = saved.about.checksum if saved else 0

    @property
    def position(self) -> int:
        """The number of samples so far."""
        return self._state.training.position

    @property
    def unsaved_rows(self) -> int:
        """The number of the curves' rows that wait for the next snapshot."""
        return sum(rows.values[0].size for board in self._unsaved for rows in board)

    def update(self, raw: chunks.Chunk) -> None:
        """Takes the next samples. After an error, only the last checkpoint can be gone on from."""
        state, settled = group_state.update(self._setup, self._sweep, self._state, raw)
        checksum = data.checksum(raw, self.checksum) if data.is_piped(self._setup.source) else 0
        unsaved = [old + new for old, new in zip(self._unsaved, settled, strict=True)]
        self._state, self._unsaved, self.checksum = state, unsaved, checksum

    def describe(self) -> records.DataDescription:
        """What was understood of the data, and what is compared with what."""
        return group_summary.description(self._setup, self._state)

    def snapshot(self, *, final: bool, complete: bool) -> Snapshot:
        """The state and the results so far. Only a final one settles the last segment in full."""
        setup, state = self._setup, self._state
        scores, rows = self._standings(quick=not final)
        arrays = serialise.to_arrays(state)
        arrays |= serialise.to_arrays(self._sweep.states(), _LEARNERS_FOLDER)
        params = jax.device_get(self._sweep.params())
        models = {
            entry.run.index: group_summary.predictor_of(setup, state, entry, params[entry.learner])
            for entry in setup.entries
        }
        snapshot = Snapshot(Checkpoint(self._about(scores, complete), arrays), rows, models)
        self._unsaved = [[] for _ in setup.boards]
        return snapshot

    def _standings(self, quick: bool) -> tuple[dict[int, records.Scores], list[curves.Rows]]:
        """The scores of the runs that have any, and each scoreboard's unsaved rows."""
        scores: dict[int, records.Scores] = {}
        rows = []
        for index, board in enumerate(self._setup.boards):
            parts = self._unsaved[index]
            if standing := scoreboard.standing(board, self._state.board(index), quick=quick):
                found, unfinished = standing
                scores |= zip(board.runs, found, strict=True)
                parts = [*parts, unfinished]
            rows += [curves.concatenated(parts)] if parts else []
        return scores, rows

    def _about(self, scores: dict[int, records.Scores], complete: bool) -> records.About:
        setup, state, source = self._setup, self._state, self._setup.source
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
        )


def _restored(
    setup: group_setup.Setup, like: group_state.GroupState, saved: Checkpoint
) -> tuple[group_state.GroupState, list[sweep.Member]]:
    if saved.about.content != group_summary.content(setup.source):
        raise errors.InputError(
            f"{setup.source.stream.name} is not the data that this workdir was started with: "
            "it has changed, or is another file. Nothing was changed. Use another --workdir."
        )
    optimizers, models, initial = zip(*setup.members, strict=True)
    states = serialise.from_arrays(saved.arrays, initial, _LEARNERS_FOLDER)
    members = list(zip(optimizers, models, states, strict=True))
    return serialise.from_arrays(saved.arrays, like), members
