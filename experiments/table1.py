"""Table 1 and Theorems 1 and 2, as slopes of the worst regret against the window.

configs/theorems/table1.py describes the runs.
"""

from typing import Any

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import stored

CONFIG = common.CONFIGS / "theorems/table1.py"
_NAMES = {"ogd": "OGD", "convg_adam": "ConvgAdam"}

Regrets = dict[tuple[str, str, str], dict[int, float]]


def measure(results: stored.Results) -> Regrets:
    """The worst regret by setting, step size and learner, and then by window."""
    regrets: Regrets = {}
    for run in results.runs:
        streaming = common.setting(results, run, "data.generator") == "flip"
        rule = run.learner.removesuffix("_diminishing")
        step = "constant" if rule == run.learner else "diminishing"
        key = ("streaming" if streaming else "standard", step, _NAMES.get(rule, rule))
        regrets.setdefault(key, {})[run.summary["window"]] = run.summary["worst_regret"]["upper"]
    return regrets


def slope(by_window: dict[int, float]) -> float:
    return common.slope(list(by_window), list(by_window.values()))


def _draw(regrets: Regrets) -> None:
    names = list(dict.fromkeys(name for _, _, name in regrets))
    figure, panels = style.new_figure(
        "Table 1 · generated linear losses on [-1, 1]", 1, 2, sharey=True
    )
    for (setting, step, name), by_window in regrets.items():
        panels[int(setting == "streaming")].loglog(
            list(by_window),
            list(by_window.values()),
            "o-" if step == "constant" else "s--",
            color=style.COLOURS[names.index(name) % len(style.COLOURS)],
            label=f"{name}, {step}: {slope(by_window):.2f}",
        )
    for axes, title in zip(panels, ("Standard setting", "Streaming"), strict=True):
        axes.set(title=title, xlabel="window")
        axes.legend(title="slope", alignment="left")
    panels[0].set(ylabel="worst regret")
    common.save(figure, "table1")


def main(config: str | None, overrides: dict[str, Any]) -> None:
    results = rr.run_config(config or CONFIG, common.workdir("table1"), overrides=overrides)
    common.check_one_step_size(results)
    regrets = measure(results)
    rows = ((*key, f"{slope(by_window):.2f}") for key, by_window in regrets.items())
    common.print_table(("setting", "step size", "learner", "slope"), rows)
    with style.applied():
        _draw(regrets)


if __name__ == "__main__":
    common.run_program(main)
