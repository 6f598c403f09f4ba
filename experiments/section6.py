"""Figures 1 to 5 of the paper: the worst window loss so far, on its three data sets.

Each data set is its real file if a flag names one, and otherwise a stand-in. Workdirs are kept, so
an interrupted run resumes. The files configs/figure*.py describe the runs.
"""

import math
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

import rolling_regret as rr
from experiments import common
from rolling_regret.report import findings, style, thinning
from rolling_regret.workdir import reader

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
_VARIED_KEYS = ("window", "seed", "data.target")


class _Panel(NamedTuple):
    """One panel of a figure: its title, and the run that each label stands for."""

    title: str
    lines: Mapping[str, reader.StoredRun]


class _Study:
    """One data set's runs: every step size, and the paper's chosen ones under each variation."""

    def __init__(self, results: reader.StoredResults, stand_in: bool) -> None:
        self._results = results
        self.curves = thinning.thin_curves(results)
        self.chosen_steps = {
            run.learner: run.step_size
            for run in results.runs
            if "window" in run.summary["overrides"]
        }
        if set(self.chosen_steps) != set(_NAMES):
            raise rr.InputError("The config must sweep the window for both ogd and convg_adam.")
        self.windows = sorted(self.values("window"))
        self.seeds = self.values("seed")
        self.steps: Sequence[float] = results.config["config"]["step_sizes"]
        self.title = pathlib.Path(results.summary["groups"][0]["name"]).name
        if stand_in:
            self.title += ", not the paper's data"

    def values(self, key: str) -> list[Any]:
        """Returns the values that a key takes, from that of the first run on."""
        settings = (common.setting(self._results, run, key) for run in self._results.runs)
        return list(dict.fromkeys(settings))

    def find(self, learner: str, step: float | None = None, **changes: object) -> reader.StoredRun:
        """Finds the run at that step size, or at the paper's, with these keys changed."""
        wanted = {key: self.values(key)[0] for key in _VARIED_KEYS} | changes
        return next(
            run
            for run in self._results.runs
            if run.learner == learner
            and run.step_size == (step or self.chosen_steps[learner])
            and all(common.setting(self._results, run, key) == wanted[key] for key in _VARIED_KEYS)
        )

    def best_step(self, learner: str) -> float:
        """Finds the step size with the least mean loss.

        The worst window would not do: where it is the cold start, it favours not learning.
        """
        return min(self.steps, key=lambda step: self.find(learner, step).summary["mean_loss"])

    def by_step(self, learner: str) -> _Panel:
        """Compares a learner's step sizes."""
        lines = {f"{step:.2g}": self.find(learner, step) for step in self.steps}
        return _Panel(f"{_NAMES[learner]}: step sizes", lines)

    def by_order(self, learner: str) -> _Panel:
        """Compares the orders of the samples."""
        lines = {f"order {seed + 1}": self.find(learner, seed=seed) for seed in self.seeds}
        return _Panel(f"{_NAMES[learner]}: orders", lines)

    def by_window(self, learner: str) -> _Panel:
        """Compares the lengths of window."""
        lines = {f"{window:,}": self.find(learner, window=window) for window in self.windows}
        return _Panel(f"{_NAMES[learner]}: windows", lines)

    def by_learner(self) -> _Panel:
        """Compares OGD and ConvgAdam, at the paper's step sizes and at the best."""
        lines = {}
        for learner, name in _NAMES.items():
            chosen = self.chosen_steps[learner]
            best = self.best_step(learner)
            lines[f"{name} {chosen:.2g}, the paper's"] = self.find(learner)
            if best != chosen:
                lines[f"{name} {best:.2g}, least mean loss"] = self.find(learner, best)
        return _Panel("OGD against ConvgAdam", lines)


def _draw(number: int, study: _Study, panels: Sequence[_Panel]) -> None:
    with style.apply():
        heading = f"Figure {number} · {study.title} · bold: the worst so far; thin: nearby peaks"
        figure, grid = style.new_figure(heading, math.ceil(len(panels) / 2), 2)
        figure.set_figheight(figure.get_figheight() + 1.2)  # For the legends.
        for axes, letter, panel in zip(grid, "abcd", panels, strict=False):
            for index, (label, run) in enumerate(panel.lines.items()):
                curve = study.curves[run.index]
                colour = style.COLOURS[index % len(style.COLOURS)]
                axes.plot(curve["start"], curve["running_max"], color=colour, label=label)
                axes.plot(curve["start"], curve["peak"], color=colour, lw=0.5, alpha=0.4)
            axes.set(title=f"({letter}) {panel.title}", yscale="log", ylabel="window loss")
            axes.set(xlabel="first sample of the window")
            columns = 4 if max(map(len, panel.lines)) < 9 else 2
            axes.legend(
                loc="upper left", bbox_to_anchor=(-0.15, -0.22), ncols=columns, fontsize=7.5
            )
        for unused in grid[len(panels) :]:
            unused.remove()
        common.save(figure, f"figure{number}")


def _print_losses(study: _Study, variations: Mapping[str, Mapping[str, object]]) -> None:
    """Prints both learners' losses at each step size, each window and each other variation."""

    def cells(step: float | None, changes: Mapping[str, object]) -> list[str]:
        summaries = [study.find(learner, step, **changes).summary for learner in _NAMES]
        worst = [summary["worst_loss"]["value"] for summary in summaries]
        means = [summary["mean_loss"] for summary in summaries]
        return [findings.format_number(loss) for loss in worst + means]

    rows = [(f"step {step:.2g}", *cells(step, {})) for step in study.steps]
    windows = {f"window {window:,}": {"window": window} for window in study.windows}
    for name, changes in {**windows, **variations}.items():
        rows.append((f"the paper's steps, {name}", *cells(None, changes)))
    headings = (f"{name}, {what}" for what in ("worst", "mean") for name in _NAMES.values())
    common.print_table((study.title, *headings), rows)


def _show_figures_1_to_3(study: _Study) -> None:
    for number, learner in enumerate(_NAMES, 1):
        panels = [study.by_step(learner), study.by_order(learner), study.by_window(learner)]
        if learner == "convg_adam":
            panels.append(study.by_learner())
        _draw(number, study, panels)

    labels = {f"label {x}": {"data.target": x} for x in study.values("data.target")[1:]}
    windows = [window for window in (100, 1000, 10_000) if window in study.windows]
    panels = []
    for name, change in labels.items():
        lines = {f"ConvgAdam, {x:,}": study.find("convg_adam", window=x, **change) for x in windows}
        lines["OGD, 1,000"] = study.find("ogd", **change)
        panels.append(_Panel(name.capitalize(), lines))
    _draw(3, study, panels)

    orders = {f"order {seed + 1}": {"seed": seed} for seed in study.seeds[1:]}
    _print_losses(study, orders | labels)


def _show_four_panels(number: int, study: _Study) -> None:
    panels = [*map(study.by_step, _NAMES), study.by_window("convg_adam"), study.by_learner()]
    _draw(number, study, panels)
    _print_losses(study, {})


def _data_settings(name: str, overrides: dict[str, object]) -> dict[str, Any]:
    """Returns the overrides, with the path and the limit that this program's own flags give."""
    given = {"data.path": _PATHS[name].value, "data.limit": _LIMIT.value}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value}
    settings |= overrides
    if name == "learning_to_rank":
        if common.DATA.value:
            settings.setdefault("data.path", common.real_path("MSLR"))
        if "data.path" in settings:  # The sweep leaves out the windows that exceed the limit.
            length = rr.streams.read(settings["data.path"]).length or 0
            settings["data.limit"] = min(length, settings.get("data.limit") or length)
    return settings


def _real_rows() -> Iterator[common.Row]:
    for name, stream in common.REAL_STREAMS.items():
        data = common.real_arrays(name)
        ogd = common.tune_step_size(rr.ogd, data, stream.window)
        adam = common.tune_step_size(rr.convg_adam, data, stream.window)
        cells = (
            f"{findings.format_number(best.loss)} at {best.step_size:g}" for best in (ogd, adam)
        )
        yield name, *cells, "OGD" if ogd < adam else "ConvgAdam"


def main(config: str | None, overrides: dict[str, object]) -> None:
    """Runs each data set's config, draws its figures and prints its table."""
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
        study = _Study(results, stand_in=not _PATHS[name].value)
        if name == "targeting":
            _show_figures_1_to_3(study)
        elif name == "learning_to_rank":
            _show_four_panels(4, study)
        else:
            _show_four_panels(5, study)
    if "real" in _ONLY.value and common.DATA.value:
        common.print_table(("stream", *_NAMES.values(), "winner"), _real_rows())


if __name__ == "__main__":
    common.run_program(main)
