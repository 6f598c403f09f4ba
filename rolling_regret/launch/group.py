"""One group's whole state: scaling, learners, baselines and scoreboards. It writes no file."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import chunks, errors
from rolling_regret.launch import (
    baselines,
    bounds,
    capacity,
    data,
    learners,
    plan,
    scoreboard,
    training,
)
from rolling_regret.models import network
from rolling_regret.results import curves, files, predictor
from rolling_regret.streams import base as streams
from rolling_regret.streams.features import scaling

_SCORING_KEYS = ("window", "burn_in", "stride", "regret.")
_SPARSE_ROW_BYTES = 2000  # A guess, for data that is too wide to be held dense.
_WIDEST_DENSE = 10_000


class Checkpoint(NamedTuple):
    """All that a group needs to go on."""

    about: dict[str, Any]
    arrays: files.Arrays


class Snapshot(NamedTuple):
    """What is saved together. The checkpoint holds the summaries, and `curves` only new rows."""

    group: int
    checkpoint: Checkpoint
    curves: list[curves.Rows]
    models: dict[int, predictor.Predictor]


class GroupState:
    """Learns from raw chunks and scores them. Runs that differ only in scoring share a learner."""

    def __init__(self, group: plan.Group, source: streams.Source) -> None:
        self._group, self._source = group, source
        settings, stream, own = group.settings, source.stream, group.file.learners()
        self._names = [None if run.learner in own else run.learner for run in group.runs]
        self._models = [
            learners.model_of(name, run.settings, source)
            for name, run in zip(self._names, group.runs, strict=True)
        ]
        self._learner_of, firsts = _numbered([_learning_key(run) for run in group.runs])
        self._board_of, board_firsts = _numbered(
            [
                scoreboard.sharing_key(m, r.settings)
                for m, r in zip(self._models, group.runs, strict=True)
            ]
        )
        self._boards = [
            scoreboard.Scoreboard(
                [group.runs[place].index for place in np.flatnonzero(self._board_of == board)],
                self._models[first],
                group.runs[first].settings,
            )
            for board, first in enumerate(board_firsts)
        ]
        self._training = self._new_training(firsts, board_firsts, own)
        self._scaler = scaling.Scaler(
            settings["data.scale"], stream.num_features, settings["model.intercept"]
        )
        classes = len(stream.classes) if stream.classes else None
        self._baselines = baselines.Baselines(classes, settings["data.label_delay"])
        self._extremes = np.zeros(3)
        self.checksum = 0

    def _new_training(
        self, firsts: list[int], board_firsts: list[int], own: dict[str, Any]
    ) -> training.Training:
        runs, pairs = self._group.runs, []
        for first in firsts:
            run = runs[first]
            with self._group.file.explained():
                made = learners.optimizer_of(
                    run.learner, run.step_size, run.settings, own.get(run.learner)
                )
            pairs.append((made, self._models[first]))
        width = self._source.stream.num_features
        boards = zip(self._boards, board_firsts, strict=True)
        certified = [runs[first].settings["window"] for board, first in boards if board.tracker]
        capacity.check(pairs, certified, 4 * width if width <= _WIDEST_DENSE else _SPARSE_ROW_BYTES)
        return training.Training(
            [learners.started(*x, runs[i].settings) for x, i in zip(pairs, firsts, strict=True)],
            [training.Label(self._names[first], runs[first].step_size) for first in firsts],
            self._group.settings["data.label_delay"],
        )

    @property
    def position(self) -> int:
        return self._training.position

    @property
    def unsaved_rows(self) -> int:
        return sum(board.unsaved_rows for board in self._boards)

    def update(self, raw: chunks.Chunk) -> None:
        labels = raw[1]
        self._scaler, features = self._scaler.update(raw[0])
        chunk = features, labels
        if any(run.settings["domain.kind"] == "box" for run in self._group.runs):
            self._extremes = np.maximum(self._extremes, bounds.extremes(chunk))
        losses, predictions, _ = self._training.update(chunk)
        with np.errstate(over="ignore", invalid="ignore"):
            misses = np.square(np.vstack([predictions, self._baselines.update(labels)]) - labels)  # type: ignore[list-item]
        misses = np.minimum(misses, 1) if self._source.stream.classes else misses
        guesses = len(losses) + np.arange(len(baselines.NAMES))
        for index, board in enumerate(self._boards):
            rows = self._learner_of[self._board_of == index]
            board.update(losses[rows], misses[np.append(rows, guesses)], chunk)

    def describe(self) -> dict[str, Any]:
        """What was understood of the data, and what is compared with what."""
        source, stream, settings = self._source, self._source.stream, self._group.settings
        notes = list(stream.notes)
        runs = self._group.runs
        same = [r for r, m in zip(runs, self._models, strict=True) if not _is_random(r, m)]
        if len({run.settings["seed"] for run in same}) > 1:
            notes.append(
                "Warning: the seeds give identical runs, as the file is read in its own order from "
                "zero weights. Set data.shuffle or model.init_scale."
            )
        units = sorted({getattr(model, "unit", 1) for model in self._models} - {1})
        notes += [f"The networks predict in units of {unit:g} (model.unit)." for unit in units]
        counts = {**source.counts, "missing feature values, taken as 0": self._scaler.missing}
        return {
            "name": stream.name,
            "format": source.format,
            "rows": stream.length,
            "features": stream.num_features,
            "target": source.target,
            "classes": list(stream.classes) if stream.classes else None,
            "loss": list(dict.fromkeys(map(_loss_name, self._models))),
            "scale": settings["data.scale"],
            "comparator": list(dict.fromkeys(map(_comparator_name, self._boards))),
            "notes": notes,
            "counts": {what: count for what, count in counts.items() if count},
        }

    def snapshot(self, *, final: bool, complete: bool) -> Snapshot:
        """The state and the results so far. Only a final one settles the last segment."""
        standings = [board.standing(final) for board in self._boards]
        scores = {
            run: summary
            for board, (summaries, _) in zip(self._boards, standings, strict=True)
            for run, summary in zip(board.runs, summaries, strict=True)
        }
        runs, probes = self._group.runs, self._training.probes
        if self.position and self.position not in probes[:, 0]:
            probes = np.vstack([probes, self._training.probe()])
        summaries = {
            str(run.index): self._summary(place, scores[run.index], probes)
            for place, run in enumerate(runs)
        }
        about = {"runs": summaries, "data": self.describe(), "samples": self.position}
        about |= {"complete": complete, "content": self._content(), "checksum": self.checksum}
        about["pipe"] = data.understood(self._source) if data.is_piped(self._source) else None
        params = self._training.params()
        models = {run.index: self._predictor(place, params) for place, run in enumerate(runs)}
        rows = [rows for _, rows in standings if rows]
        return Snapshot(self._group.index, Checkpoint(about, self._to_arrays()), rows, models)

    def _summary(self, place: int, scores: dict[str, Any], probes: np.ndarray) -> dict[str, Any]:
        run, row, model = self._group.runs[place], self._learner_of[place], self._models[place]
        known = {"samples": self.position, "loss": _loss_name(model)}
        known["comparator"] = _comparator_name(self._boards[self._board_of[place]])
        if (diverged_at := int(self._training.diverged_at[row])) >= 0:
            return known | {"status": "diverged", "diverged_at": diverged_at}
        bound = bounds.for_run(
            self._names[place], run.step_size, run.settings, model, self._extremes
        )
        steps = {"samples": probes[:, 0].astype(int), "values": probes[:, 1 + row]}
        status = "ok" if scores else "pending"
        return known | {"status": status} | scores | {"bound": bound, "effective_step": steps}

    def _predictor(self, place: int, params: list[Any]) -> predictor.Predictor:
        model, weights = self._models[place], params[self._learner_of[place]]
        is_network, classes = isinstance(model, network.Network), self._source.stream.classes
        return predictor.Predictor(
            weights | {"w2": model.unit * weights["w2"]} if is_network else {"w": weights},
            self._source.columns,
            self._scaler,
            list(classes) if classes else None,
            model.rho if is_network and model.activation != "relu" else None,
        )

    def _content(self) -> str:
        """Identifies the data, and how it was understood."""
        layout = dataclasses.astuple(self._source.columns), self._source.stream.classes
        return f"{self._source.digest}/{hashlib.sha256(repr(layout).encode()).hexdigest()}"

    def _parts(self) -> dict[str, Any]:
        boards = {f"board{index}": board for index, board in enumerate(self._boards)}
        return {"training": self._training, "baselines": self._baselines} | boards

    def _to_arrays(self) -> files.Arrays:
        arrays = {"scaling": self._scaler.statistics, "missing": np.array(self._scaler.missing)}
        for name, part in self._parts().items():
            arrays |= files.under(name, part.to_arrays())
        return arrays | {"extremes": self._extremes}

    def restore(self, checkpoint: Checkpoint) -> None:
        about, arrays = checkpoint
        if about["content"] != self._content():
            raise errors.InputError(
                f"{self._source.stream.name} is not the data that this workdir was started with: "
                "it has changed, or is another file. Nothing was changed. Use another --workdir."
            )
        self._scaler = dataclasses.replace(
            self._scaler, statistics=arrays["scaling"], missing=int(arrays["missing"])
        )
        self._extremes, self.checksum = arrays["extremes"], about["checksum"]
        for name, part in self._parts().items():
            part.restore(files.within(name, arrays))


def _numbered(keys: list[str]) -> tuple[np.ndarray, list[int]]:
    """Each key's number among the distinct keys, and the first place of each."""
    distinct = list(dict.fromkeys(keys))
    return np.array([distinct.index(key) for key in keys]), [keys.index(key) for key in distinct]


def _learning_key(run: plan.Run) -> str:
    learning = [value for key, value in run.settings.items() if not key.startswith(_SCORING_KEYS)]
    # A learner without a step size tunes itself to the window.
    return repr((run.learner, run.step_size or run.settings["window"], learning))


def _is_random(run: plan.Run, model: Any) -> bool:
    return isinstance(model, network.Network) or run.settings["model.init_scale"] > 0


def _loss_name(model: Any) -> str:
    if isinstance(model, network.Network):
        return "squared" if model.activation == "relu" else "expected squared"
    return model.loss + (f" with l2 = {model.l2:g}" if model.l2 else "")


def _comparator_name(board: scoreboard.Scoreboard) -> str:
    if board.tracker is None:
        return "none (window loss only)"
    domain = board.tracker.domain
    return (
        f"{type(domain).__name__.lower()} of radius {domain.radius:g}" if domain else "all weights"
    )
