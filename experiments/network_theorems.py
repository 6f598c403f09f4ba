"""Theorems 3 and 4, as slopes of the worst expected regret against the window.

The expectation is a mean over seeds of the initial weights and the draws, on one teacher's stream.
configs/theorems/network.py describes the runs.
"""

from typing import Any

import numpy as np

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import ranking, stored

CONFIG = common.CONFIGS / "theorems/network.py"


def measure(results: stored.Results, learner: str) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The windows; the worst of the mean regret, `(windows,)`; each seed's, `(windows, seeds)`."""
    found = ranking.comparisons(results.record.runs)
    own = [x for comparison in found for x in comparison.contenders if x.learner == learner]
    by_seed = np.array([x.values(ranking.regret_upper) for x in own])
    expected = [x.expected_regret.upper if x.expected_regret else np.nan for x in own]
    return [x.runs[0].window for x in own], np.array(expected), by_seed


def main(config: str | None, overrides: dict[str, Any]) -> None:
    workdir, rows = common.workdir("network_theorems"), []
    results = rr.run_config(config or CONFIG, workdir, overrides=overrides)
    common.check_one_step_size(results)
    seeds = len({each.summary["seed"] for each in results.runs})
    learners = dict.fromkeys(each.learner for each in results.runs)
    with style.applied():
        title = f"Theorems 3 and 4 · generated teacher network · bands span {seeds} seeds"
        figure, (axes,) = style.new_figure(title)
        for name, colour in zip(learners, style.COLOURS, strict=False):
            windows, expected, by_seed = measure(results, name)
            slope = common.slope(windows, expected)
            slopes = [common.slope(windows, regrets) for regrets in by_seed.T]
            rows.append((name, f"{slope:.2f}", f"{min(slopes):.2f} to {max(slopes):.2f}"))
            axes.loglog(windows, expected, "o-", color=colour, label=f"{name}: slope {slope:.2f}")
            axes.fill_between(windows, by_seed.min(1), by_seed.max(1), color=colour, alpha=0.2)
        axes.set(xlabel="window", ylabel="worst expected regret")
        axes.legend()
        common.print_table(("learner", "slope of the mean", "slopes of single seeds"), rows)
        common.save(figure, "network_theorems")


if __name__ == "__main__":
    common.run_program(main)
