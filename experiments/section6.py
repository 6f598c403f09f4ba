"""Figures 1 to 5 of the paper: the worst window loss so far, on its three data sets.

Each data set is its real file if a flag names one, and otherwise a stand-in. Workdirs are kept, so
an interrupted run resumes. The files configs/figure*.py describe the runs.
"""

import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

import rolling_regret as rr
from experiments import common
from rolling_regret.report import findings, style, thinning
from rolling_regret.workdir import stored

_CONFIGS = {
    "targeting": "figures_1_to_3.py",
    "learning_to_rank": "figure_4.py",
    "mnist8m": "figure_5.py",
}
_PATHS = {
    "targeting": flags.DEFINE_string("targeting", None, "Yahoo's user-targeting file."),
    "learning_to_rank": flags.DEFINE_string("learning_to_rank", None, "Yahoo's set1.train.txt."),
    "mnist8m": flags.DEFINE_string("mnist8m", None, "The MNIST8M file."),
}
_ONLY = flags.DEFINE_list("only", [*_PATHS, "real"], "Data sets to run; real is those in --data.")
_LIMIT = flags.DEFINE_integer("limit", None, "Stop after so many samples, for a quick look.")
_NAMES = {"ogd": "OGD", "convg_adam": "ConvgAdam"}
_VARIED = ("window", "seed", "data.target")

Line = tuple[str, thinning.Curve]


class Study:
    """One data set's runs: every step size, and the paper's chosen ones under each variation."""

    def __init__(self, results: stored.Results, stand_in: bool) -> None:
        self._results, self._curves = results, thinning.thinned(results)
        self._runs = results.summary["runs"]
        self.chosen = {
            x.learner: x.step_size for x in results.runs if "window" in x.summary["overrides"]
        }
        if set(self.chosen) != set(_NAMES):
            raise rr.InputError("The config must sweep the window for both ogd and convg_adam.")
        self.windows, self.seeds = sorted(self.values("window")), self.values("seed")
        self.steps: Sequence[float] = results.config["config"]["step_sizes"]
        name = pathlib.Path(results.summary["groups"][0]["name"]).name
        self.title = name + ", not the paper's data" * stand_in

    def values(self, key: str) -> list[Any]:
        """The values that a key takes, from that of the first run on."""
        return list(
            dict.fromkeys(common.setting(self._results, x, key) for x in self._results.runs)
        )

    def find(self, learner: str, step: float | None = None, **changes: Any) -> int:
        """The index of the run at that step size, or at the paper's choice."""
        wanted = {key: self.values(key)[0] for key in _VARIED} | changes
        return next(
            run.index
            for run in self._results.runs
            if (run.learner, run.step_size) == (learner, step or self.chosen[learner])
            and all(common.setting(self._results, run, key) == wanted[key] for key in _VARIED)
        )

    def worst(self, learner: str, step: float | None = None, **changes: Any) -> float:
        return self._runs[self.find(learner, step, **changes)]["worst_loss"]["value"]

    def mean(self, learner: str, step: float | None = None, **changes: Any) -> float:
        return self._runs[self.find(learner, step, **changes)]["mean_loss"]

    def line(self, label: str, learner: str, step: float | None = None, **changes: Any) -> Line:
        return label, self._curves[self.find(learner, step, **changes)]

    def by_step(self, learner: str) -> tuple[str, list[Line]]:
        return f"{_NAMES[learner]}: step sizes", [
            self.line(f"{x:.2g}", learner, x) for x in self.steps
        ]

    def by_order(self, learner: str) -> tuple[str, list[Line]]:
        lines = [self.line(f"order {x + 1}", learner, seed=x) for x in self.seeds]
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


def _report(study: Study, variations: dict[str, dict[str, Any]]) -> None:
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


def _targeting(study: Study) -> None:
    orders = {f"order {seed + 1}": {"seed": seed} for seed in study.seeds[1:]}
    labels = {f"label {x}": {"data.target": x} for x in study.values("data.target")[1:]}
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


def _four_panels(number: int, study: Study) -> None:
    _draw(number, study, [*map(study.by_step, _NAMES), study.by_window("convg_adam"), study.duel()])
    _report(study, {})


def _data_settings(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides, with the path and the limit that this program's own flags give."""
    given = {"data.path": _PATHS[name].value, "data.limit": _LIMIT.value}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value} | overrides
    if name == "learning_to_rank":
        if common.DATA.value:
            sample = pathlib.Path(common.DATA.value, common.REAL_STREAMS["MSLR"].file)
            settings.setdefault("data.path", sample)
        if "data.path" in settings:  # The sweep leaves out the windows that exceed the limit.
            length = rr.streams.read(settings["data.path"]).length or 0
            settings["data.limit"] = min(length, settings.get("data.limit") or length)
    return settings


def _real_rows() -> Iterator[Sequence[str]]:
    for name, stream in common.REAL_STREAMS.items():
        data = common.real_arrays(name)
        best = [common.tuned(rule, data, stream.window) for rule in (rr.ogd, rr.convg_adam)]
        cells = (f"{findings.number(loss)} at {step:g}" for loss, step in best)
        yield name, *cells, "OGD" if best[0] < best[1] else "ConvgAdam"


def main(config: str | None, overrides: dict[str, Any]) -> None:
    names = [name for name in _CONFIGS if name in _ONLY.value]
    if (config or "data.path" in overrides) and len(names) != 1:
        raise rr.InputError("A config or a path is for one data set. Name it with --only.")
    for name in names:
        settings = _data_settings(name, overrides)
        if name == "learning_to_rank" and not (config or "data.path" in settings):
            print("Figure 4 needs --learning_to_rank, or --data for the MSLR sample.")
            continue
        file = config or common.CONFIGS / _CONFIGS[name]
        results = rr.run_config(file, common.workdir(name), overrides=settings)
        study = Study(results, stand_in=not _PATHS[name].value)
        if name == "targeting":
            _targeting(study)
        else:
            _four_panels(4 if name == "learning_to_rank" else 5, study)
    if "real" in _ONLY.value and common.DATA.value:
        common.print_table(("stream", *_NAMES.values(), "winner"), _real_rows())


if __name__ == "__main__":
    common.run_program(main)
