"""Theorems 3 and 4, as slopes of the worst expected regret against the window.

The expectation is a mean over seeds of the initial weights and the draws, on one teacher's stream.
configs/theorems/network.py describes the runs.
"""

import pathlib
from typing import Any

import numpy as np
import pyarrow.parquet

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.results import stored

CONFIG = common.CONFIGS / "theorems/network.py"
_SAVED_SAMPLES = 2**20


def run(
    config: str | pathlib.Path, overrides: dict[str, Any], folder: pathlib.Path
) -> stored.Results:
    """Runs the config on one teacher's saved stream, so that the seeds all see the same samples."""
    path = folder / "teacher.npz"
    features, labels = rr.streams.generate("teacher").take(_SAVED_SAMPLES).arrays()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(path, X=features, y=labels)
    return rr.run_config(config, folder / "runs", overrides={"data.path": path} | overrides)


def measure(results: stored.Results, learner: str) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The windows; the worst of the mean regret, `(windows,)`; each seed's, `(windows, seeds)`."""
    by_window: dict[int, list[int]] = {}
    for each in results.runs:
        if each.learner == learner:
            by_window.setdefault(each.summary["window"], []).append(each.index)
    curves = pyarrow.parquet.read_table(
        results.workdir / "curves.parquet", columns=["run", "regret_upper"]
    )
    runs, upper = (np.asarray(column) for column in curves.columns)
    regrets = [np.stack([upper[runs == index] for index in seeds]) for seeds in by_window.values()]
    expected = np.array([regret.mean(axis=0).max() for regret in regrets])
    return list(by_window), expected, np.array([regret.max(axis=1) for regret in regrets])


def main(config: str | None, overrides: dict[str, Any]) -> None:
    results, rows = run(config or CONFIG, overrides, common.workdir("network_theorems")), []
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
