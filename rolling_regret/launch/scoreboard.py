"""Window statistics of the runs that share a window and a comparator, and so their solves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rolling_regret import chunks
from rolling_regret.launch import baselines, keys, learners
from rolling_regret.regret import comparators, outcome, segments, tracker, windows
from rolling_regret.results import curves, files

_REGRET_KEYS = ("rtol", "radius", "max_solves", "every_window", "curve")


class _Totals(NamedTuple):
    """Per series: its sum, its largest window sum after the burn-in, and where that starts."""

    total: np.ndarray
    worst: np.ndarray
    start: np.ndarray


def sharing_key(model: Any, settings: keys.Settings) -> str:
    """Runs with the same key can share a scoreboard."""
    names = ("window", "burn_in", "stride", *(f"regret.{name}" for name in _REGRET_KEYS))
    comparator = _has_regret(model, settings) and comparators.choose(
        model, learners.domain_of(settings), settings["regret.radius"]
    )
    return repr((comparator, [settings[name] for name in names]))


def _has_regret(model: Any, settings: keys.Settings) -> bool:
    return settings["regret.enabled"] and getattr(model, "activation", None) != "relu"


class Scoreboard:
    """Its series are each run's loss, then each run's error, then the baselines' errors."""

    def __init__(self, runs: Sequence[int], model: Any, settings: keys.Settings) -> None:
        self.runs = list(runs)
        self._window, self._burn_in = settings["window"], settings["burn_in"]
        self._stride = settings["stride"]
        self._segmenter = segments.Buffer()
        count = 2 * len(runs) + len(baselines.NAMES)
        self._totals = _Totals(np.zeros(count), np.full(count, -np.inf), np.full(count, -1))
        self._unsaved: list[curves.Rows] = []
        self.tracker = None
        if _has_regret(model, settings):
            self.tracker = tracker.RegretTracker(
                model,
                self._window,
                domain=learners.domain_of(settings),
                burn_in=self._burn_in,
                **{name: settings[f"regret.{name}"] for name in _REGRET_KEYS},
            )

    @property
    def unsaved_rows(self) -> int:
        return sum(rows.values[0].size for rows in self._unsaved)

    def update(self, losses: np.ndarray, errors: np.ndarray, chunk: chunks.Chunk) -> None:
        """Takes a row of losses per run, and a row of errors per run and baseline."""
        regret = self.tracker.update(losses, chunk) if self.tracker else None
        series = np.vstack([losses, errors]).T
        self._segmenter, whole = segments.push(self._segmenter, self._window, series=series)
        for segment in whole:
            rows, self._totals = self._settle(
                segment, regret, segments.starts_per_segment(self._window)
            )
            self._unsaved.append(rows)

    def standing(self, final: bool) -> tuple[list[dict[str, Any]], curves.Rows | None]:
        """Each run's summary so far, and the curves' rows since the last call."""
        samples, count = self._segmenter.samples, len(self.runs)
        if samples < self._window + self._burn_in:
            return [{} for _ in self.runs], self._taken([])
        regret = self.tracker.result(quick=not final) if self.tracker else None
        rows, totals = self._settle(self._segmenter.held(), regret, None)

        def error(series: int) -> dict[str, float]:
            worst = totals.worst[series] / self._window
            return {"mean": totals.total[series] / samples, "worst": worst}

        summaries = [
            {
                "mean_loss": totals.total[row] / samples,
                "worst_loss": {"value": totals.worst[row], "start": totals.start[row]},
                "worst_regret": regret and {k: v[row] for k, v in vars(regret.worst).items()},
                "error": error(count + row),
                "baselines": {x: error(2 * count + i) for i, x in enumerate(baselines.NAMES)},
                "regret_message": regret
                and (None if regret.worst.converged[row] else regret.message),
            }
            for row in range(count)
        ]
        if regret and regret.message and regret.worst.converged.all():
            summaries = [summary | {"regret_message": regret.message} for summary in summaries]
        return summaries, self._taken([rows])

    def _taken(self, unfinished: list[curves.Rows]) -> curves.Rows | None:
        parts, self._unsaved = self._unsaved + unfinished, []
        if not parts:
            return None
        starts = np.concatenate([part.starts for part in parts])
        return parts[0]._replace(starts=starts, values=np.dstack([part.values for part in parts]))

    def _settle(
        self, segment: segments.Segment, regret: outcome.Windows | None, own: int | None
    ) -> tuple[curves.Rows, _Totals]:
        """The segment's rows, and the totals with its first `own` samples."""
        series, count, old = segment.columns["series"], len(self.runs), self._totals
        # A fixed memory layout fixes the order of additions.
        series = np.ascontiguousarray(series, np.float64)
        sums = (
            windows.window_sums(series, self._window) if len(series) >= self._window else series[:0]
        )
        starts = segment.first + np.arange(len(sums))
        candidates = np.vstack(
            [old.worst, np.where(starts[:, None] < self._burn_in, -np.inf, sums)]
        )
        place = candidates.argmax(axis=0)
        running = np.maximum.accumulate(candidates[:, :count])[1:]
        start = np.where(place == 0, old.start, segment.first + place - 1)
        totals = _Totals(old.total + series[:own].sum(axis=0), candidates.max(axis=0), start)

        kept = np.flatnonzero(starts % self._stride == 0)
        loss, errors = sums[kept, :count].T, sums[kept, count:].T / self._window
        bounds = [np.full_like(loss, np.nan)] * 2
        if regret:
            bounds = [x[:, starts[kept] - regret.first] for x in (regret.lower, regret.upper)]
        guesses = (np.broadcast_to(row, loss.shape) for row in errors[count:])
        values = np.array([loss, *bounds, running[kept].T, errors[:count], *guesses])
        values[~np.isfinite(values)] = np.nan
        return curves.Rows(self.runs, self._stride, starts[kept], values), totals

    def to_arrays(self) -> files.Arrays:
        regret = files.under("regret", self.tracker.to_arrays()) if self.tracker else {}
        return self._segmenter.to_arrays() | self._totals._asdict() | regret

    def restore(self, arrays: files.Arrays) -> None:
        self._segmenter = segments.Buffer.from_arrays(arrays, self._segmenter)
        self._totals = _Totals(*(arrays[name] for name in _Totals._fields))
        if self.tracker:
            self.tracker.restore(files.within("regret", arrays))
