"""Theorems 3 and 4, as slopes of the worst expected regret against the window.

The expectation is a mean over seeds of the initial weights and the draws, on one teacher's stream.
configs/theorems/network.py describes the runs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import ranking, reader

CONFIG = common.CONFIGS / "theorems/network.py"


class RegretGrowth(NamedTuple):
    """One learner's worst regret at each length of window."""

    windows: list[int]
    expected: np.ndarray  # (windows,): the worst of the mean over the seeds.
    by_seed: np.ndarray  # (windows, seeds)


def measure(results: reader.StoredResults, learner: str) -> RegretGrowth:
    """Collects a learner's worst regrets from the stored runs."""
    contenders = [
        contender
        for comparison in ranking.compare_runs(results.record.runs)
        for contender in comparison.contenders
        if contender.learner == learner
    ]
    expected = [x.expected_regret.upper if x.expected_regret else np.nan for x in contenders]
    return RegretGrowth(
        windows=[x.runs[0].window for x in contenders],
        expected=np.array(expected),
        by_seed=np.array([x.values(ranking.regret_upper) for x in contenders]),
    )


def _row(name: str, growth: RegretGrowth) -> common.Row:
    slope = common.slope(growth.windows, growth.expected)
    slopes = [common.slope(growth.windows, regrets) for regrets in growth.by_seed.T]
    return name, f"{slope:.2f}", f"{min(slopes):.2f} to {max(slopes):.2f}"


def _draw(growths: Mapping[str, RegretGrowth], seeds: int) -> None:
    title = f"Theorems 3 and 4 · generated teacher network · bands span {seeds} seeds"
    figure, (axes,) = style.new_figure(title)
    for (name, growth), colour in zip(growths.items(), style.COLOURS, strict=False):
        label = f"{name}: slope {common.slope(growth.windows, growth.expected):.2f}"
        axes.loglog(growth.windows, growth.expected, "o-", color=colour, label=label)
        lowest = growth.by_seed.min(axis=1)
        highest = growth.by_seed.max(axis=1)
        axes.fill_between(growth.windows, lowest, highest, color=colour, alpha=0.2)
    axes.set(xlabel="window", ylabel="worst expected regret")
    axes.legend()
    common.save(figure, "network_theorems")


def main(config: str | None, overrides: dict[str, object]) -> None:
    """Runs the config, prints the slopes and draws the figure."""
    workdir = common.workdir("network_theorems")
    results = rr.run_config(config or CONFIG, workdir, overrides=overrides)
    common.check_one_step_size(results)
    learners = dict.fromkeys(run.learner for run in results.runs)
    growths = {name: measure(results, name) for name in learners}
    rows = (_row(name, growth) for name, growth in growths.items())
    common.print_table(("learner", "slope of the mean", "slopes of single seeds"), rows)
    with style.apply():
        _draw(growths, seeds=len({run.summary["seed"] for run in results.runs}))


if __name__ == "__main__":
    common.run_program(main)
