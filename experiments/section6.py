"""Figures 1 to 5 of the paper: the worst window loss so far, on its three data sets.

Each data set is its real file if a flag names one, and otherwise a stand-in. Workdirs are kept, so
an interrupted run resumes.
"""

import dataclasses
import itertools
import pathlib
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import app, flags

import rolling_regret as rr
from experiments import common
from rolling_regret.launch import config_file, keys, launcher, plan
from rolling_regret.report import findings, style, thinning
from rolling_regret.results import files

_PATHS = {
    "targeting": flags.DEFINE_string("targeting", None, "Yahoo's user-targeting file."),
    "learning_to_rank": flags.DEFINE_string("learning_to_rank", None, "Yahoo's set1.train.txt."),
    "mnist8m": flags.DEFINE_string("mnist8m", None, "The MNIST8M file."),
}
_ONLY = flags.DEFINE_list("only", [*_PATHS, "real"], "Data sets to run; real is those in --data.")
_LIMIT = flags.DEFINE_integer("limit", None, "Stop after so many samples, for a quick look.")
_NAMES = {"ogd": "OGD", "convg_adam": "ConvgAdam"}
_ORDERS, _LABELS = 3, 5
_WINDOWS = (10, 100, 1000, 10_000, 100_000)

Line = tuple[str, thinning.Curve]


@dataclasses.dataclass(frozen=True)
class _SweptFile(config_file.ConfigFile):
    points: tuple[keys.Settings, ...] = ()

    def sweep(self) -> list[keys.Settings]:
        return [keys.parsed(point) for point in self.points]


class Study:
    """One data set's runs: every step size, and the paper's chosen ones under each variation."""

    def __init__(
        self, name: str, overrides: keys.Settings, variations: list[keys.Settings]
    ) -> None:
        path = common.CONFIGS / f"{name}.py"
        sys.path.append(str(path.parent))
        self.chosen = runpy.run_path(str(path))["CHOSEN"]
        file = config_file.ConfigFile.read(str(path))
        length = plan.limit(file.settings(overrides)) or sys.maxsize
        if overrides["data.path"] and name == "learning_to_rank":
            length = min(length, rr.streams.read(overrides["data.path"]).length or 0)
        self.windows = [window for window in _WINDOWS if window <= length]
        # One stride for all windows keeps the curves of a window of 10 small.
        overrides = overrides | {"stride": max(length // 5000, 1)}
        changes = [{"window": window} for window in self.windows] + variations
        changes = [change for change in changes if change.get("window", 0) <= length]
        pairs = [{"learners": x, "step_sizes": step} for x, step in self.chosen.items()]
        points = ({}, *(pair | change for change in changes for pair in pairs))
        workdir = pathlib.Path(common.OUT.value, name)
        self._plan = plan.make(_SweptFile(file.path, file.source, points=points), overrides)
        with files.locked(workdir):
            launcher.run(self._plan, workdir)
        results = rr.load(workdir)
        if not results.summary["complete"]:
            sys.exit("Stopped. Run the same command to go on.")
        self._runs, self._curves = results.summary["runs"], thinning.thinned(results)
        real = "" if _PATHS[name].value else ", not the paper's data"
        self.title = pathlib.Path(results.summary["groups"][0]["name"]).name + real

    def find(self, learner: str, step: float | None = None, **changes: Any) -> int:
        """The index of the run at that step size, or at the paper's choice."""
        wanted = self._plan.settings | {"window": 1000} | changes
        varied = ("window", "seed", "data.target")
        return next(
            run.index
            for run in self._plan.runs
            if (run.learner, run.step_size) == (learner, step or self.chosen[learner])
            and all(run.settings[key] == wanted[key] for key in varied)
        )

    def worst(self, learner: str, step: float | None = None, **changes: Any) -> float:
        return self._runs[self.find(learner, step, **changes)]["worst_loss"]["value"]

    def mean(self, learner: str, step: float | None = None, **changes: Any) -> float:
        return self._runs[self.find(learner, step, **changes)]["mean_loss"]

    def line(self, label: str, learner: str, step: float | None = None, **changes: Any) -> Line:
        return label, self._curves[self.find(learner, step, **changes)]

    @property
    def steps(self) -> Sequence[float]:
        return self._plan.settings["step_sizes"]

    def by_step(self, learner: str) -> tuple[str, list[Line]]:
        return f"{_NAMES[learner]}: step sizes", [
            self.line(f"{x:.2g}", learner, x) for x in self.steps
        ]

    def by_order(self, learner: str) -> tuple[str, list[Line]]:
        lines = [self.line(f"order {x + 1}", learner, seed=x) for x in range(_ORDERS)]
        return f"{_NAMES[learner]}: orders", lines

    def by_window(self, learner: str) -> tuple[str, list[Line]]:
        lines = [self.line(f"{x:,}", learner, window=x) for x in self.windows]
        return f"{_NAMES[learner]}: windows", lines

    def duel(self) -> tuple[str, list[Line]]:
        lines = []
        for learner, name in _NAMES.items():
            best = self.best_step(learner)
            lines.append(self.line(f"{name} {self.chosen[learner]:.2g}, the paper's", learner))
            if best != self.chosen[learner]:
                lines.append(self.line(f"{name} {best:.2g}, least mean loss", learner, best))
        return "OGD against ConvgAdam", lines

    def best_step(self, learner: str) -> float:
        """By mean loss: where the worst window is the cold start, it favours not learning."""
        return min(self.steps, key=lambda step: self.mean(learner, step))


def _draw(number: int, study: Study, panels: Sequence[tuple[str, list[Line]]]) -> None:
    with style.applied():
        heading = f"Figure {number} · {study.title} · bold: the worst so far; thin: nearby peaks"
        figure, grid = style.new_figure(heading, -(-len(panels) // 2), 2)
        figure.set_figheight(figure.get_figheight() + 1.2)  # For the legends.
        for axes, letter, (title, lines) in zip(grid, "abcd", panels, strict=False):
            for place, (label, curve) in enumerate(lines):
                colour = style.COLOURS[place % len(style.COLOURS)]
                axes.plot(curve["start"], curve["running_max"], color=colour, label=label)
                axes.plot(curve["start"], curve["peak"], color=colour, lw=0.5, alpha=0.4)
            axes.set(title=f"({letter}) {title}", yscale="log", ylabel="window loss")
            axes.set(xlabel="first sample of the window")
            columns = 4 if max(len(label) for label, _ in lines) < 9 else 2
            axes.legend(
                loc="upper left", bbox_to_anchor=(-0.15, -0.22), ncols=columns, fontsize=7.5
            )
        for unused in grid[len(panels) :]:
            unused.remove()
        common.save(figure, f"figure{number}")


def _report(study: Study, variations: dict[str, keys.Settings]) -> None:
    def both(step: float | None = None, **changes: Any) -> list[str]:
        measures = itertools.product((study.worst, study.mean), _NAMES)
        return [findings.number(measure(x, step, **changes)) for measure, x in measures]

    rows = [(f"step {step:.2g}", *both(step)) for step in study.steps]
    variations = {f"window {x:,}": {"window": x} for x in study.windows} | variations
    rows += [
        (f"the paper's steps, {name}", *both(**changes)) for name, changes in variations.items()
    ]
    headings = (f"{name}, {what}" for what in ("worst", "mean") for name in _NAMES.values())
    common.print_table((study.title, *headings), rows)


def _targeting(overrides: keys.Settings) -> None:
    orders = {f"order {seed + 1}": {"seed": seed} for seed in range(1, _ORDERS)}
    labels: dict[str, keys.Settings] = {
        f"label {x}": {"data.target": str(x)} for x in range(2, _LABELS + 1)
    }
    windows = [x | {"window": window} for x in labels.values() for window in (100, 10_000)]
    study = Study("targeting", overrides, [*orders.values(), *labels.values(), *windows])
    for number, learner in enumerate(_NAMES, 1):
        panels = [study.by_step(learner), study.by_order(learner), study.by_window(learner)]
        _draw(number, study, panels + [study.duel()] * (learner == "convg_adam"))
    sizes = [window for window in (100, 1000, 10_000) if window in study.windows]
    panels = [
        (
            name.capitalize(),
            [study.line(f"ConvgAdam, {x:,}", "convg_adam", window=x, **change) for x in sizes]
            + [study.line("OGD, 1,000", "ogd", **change)],
        )
        for name, change in labels.items()
    ]
    _draw(3, study, panels)
    _report(study, {**orders, **labels})


def _four_panels(name: str, number: int) -> Callable[[keys.Settings], None]:
    def run(overrides: keys.Settings) -> None:
        study = Study(name, overrides, [])
        _draw(
            number,
            study,
            [*map(study.by_step, _NAMES), study.by_window("convg_adam"), study.duel()],
        )
        _report(study, {})

    return run


def _real_rows() -> Iterator[Sequence[str]]:
    for name, stream in common.REAL_STREAMS.items():
        data = common.real_arrays(name)
        best = [common.tuned(rule, data, stream.window) for rule in (rr.ogd, rr.convg_adam)]
        cells = (f"{findings.number(loss)} at {step:g}" for loss, step in best)
        yield name, *cells, "OGD" if best[0] < best[1] else "ConvgAdam"


def main(_: Sequence[str]) -> None:
    programs = {"targeting": _targeting, "learning_to_rank": _four_panels("learning_to_rank", 4)}
    programs["mnist8m"] = _four_panels("mnist8m", 5)
    for name in (name for name in programs if name in _ONLY.value):
        overrides: keys.Settings = {"data.path": _PATHS[name].value}
        if name == "learning_to_rank" and not overrides["data.path"]:
            if not common.DATA.value:
                print("Figure 4 needs --learning_to_rank, or --data for the MSLR sample.")
                continue
            overrides["data.path"] = f"{common.DATA.value}/{common.REAL_STREAMS['MSLR'].file}"
        programs[name](overrides | ({"data.limit": _LIMIT.value} if _LIMIT.value else {}))
    if "real" in _ONLY.value and common.DATA.value:
        common.print_table(("stream", *_NAMES.values(), "winner"), _real_rows())


if __name__ == "__main__":
    app.run(main)
