"""Table 1 and Theorems 1 and 2, as slopes of the worst regret against the window.

configs/theorems/table1.py describes the runs.
"""

from typing import NamedTuple, TypeAlias

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import reader

CONFIG = common.CONFIGS / "theorems/table1.py"
_NAMES = {"ogd": "OGD", "convg_adam": "ConvgAdam"}


class TableEntry(NamedTuple):
    """Standard or streaming; a constant or a diminishing step; and the learner's name."""

    setting: str
    step: str
    learner: str


Regrets: TypeAlias = dict[TableEntry, dict[int, float]]


def measure(results: reader.StoredResults) -> Regrets:
    """Collects the worst regret of each entry of the table, by window."""
    regrets: Regrets = {}
    for run in results.runs:
        generator = common.setting(results, run, "data.generator")
        setting = "streaming" if generator == "flip" else "standard"
        rule = run.learner.removesuffix("_diminishing")
        step = "constant" if rule == run.learner else "diminishing"
        by_window = regrets.setdefault(TableEntry(setting, step, _NAMES.get(rule, rule)), {})
        by_window[run.summary["window"]] = run.summary["worst_regret"]["upper"]
    return regrets


def slope(by_window: dict[int, float]) -> float:
    """Returns the power of the window by which the regret grows."""
    return common.slope(list(by_window), list(by_window.values()))


def _draw(regrets: Regrets) -> None:
    names = list(dict.fromkeys(entry.learner for entry in regrets))
    figure, panels = style.new_figure(
        "Table 1 · generated linear losses on [-1, 1]", 1, 2, sharey=True
    )
    by_setting = dict(zip(("standard", "streaming"), panels, strict=True))
    for entry, by_window in regrets.items():
        by_setting[entry.setting].loglog(
            list(by_window),
            list(by_window.values()),
            "o-" if entry.step == "constant" else "s--",
            color=style.COLOURS[names.index(entry.learner) % len(style.COLOURS)],
            label=f"{entry.learner}, {entry.step}: {slope(by_window):.2f}",
        )
    for axes, title in zip(panels, ("Standard setting", "Streaming"), strict=True):
        axes.set(title=title, xlabel="window")
        axes.legend(title="slope", alignment="left")
    panels[0].set(ylabel="worst regret")
    common.save(figure, "table1")


def main(config: str | None, overrides: dict[str, object]) -> None:
    """Runs the config, prints the slopes and draws the figure."""
    results = rr.run_config(config or CONFIG, common.workdir("table1"), overrides=overrides)
    common.check_one_step_size(results)
    regrets = measure(results)
    rows = ((*entry, f"{slope(by_window):.2f}") for entry, by_window in regrets.items())
    common.print_table(("setting", "step size", "learner", "slope"), rows)
    with style.apply():
        _draw(regrets)


if __name__ == "__main__":
    common.run_program(main)
