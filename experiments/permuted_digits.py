"""Does the accuracy of each task's worst window decay, as the tasks go on?

configs/permuted_digits.py describes the runs. Each learner gets the step size with the least error
over the whole stream and all seeds.
"""

from typing import Any

import numpy as np

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import stored

CONFIG = common.CONFIGS / "permuted_digits.py"
_TASKS_PER_POINT = 10


def worst_accuracies(run: stored.StoredRun, period: int) -> np.ndarray:
    """For each task, among the stored windows that end in it."""
    curve = run.curve()
    tasks = (curve["start"] + run.summary["window"] - 1) // period
    return np.array([1 - curve["error"][tasks == task].max() for task in np.unique(tasks)])


def main(config: str | None, overrides: dict[str, Any]) -> None:
    workdir = common.workdir("permuted_digits")
    results = rr.run_config(config or CONFIG, workdir, overrides=overrides)
    period, rows = results.config["config"]["data"]["period"], []
    best: dict[str, dict[str, Any]] = {}
    for row in results.table().sort_by("error").to_pylist():
        if row["status"] == "ok":
            best.setdefault(row["learner"], row)
    with style.applied():
        figure, (axes,) = style.new_figure("Permuted digits · bands span the seeds")
        for (name, row), colour in zip(best.items(), style.COLOURS, strict=False):
            seeds = (
                x for x in results.runs if (x.learner, x.step_size) == (name, row["step_size"])
            )
            by_task = np.array([worst_accuracies(run, period) for run in seeds])
            ends = np.arange(_TASKS_PER_POINT, by_task.shape[1] + 1, _TASKS_PER_POINT)
            points = np.array([by_task[:, end - _TASKS_PER_POINT : end].mean(1) for end in ends])
            axes.plot(ends, points.mean(1), color=colour, label=f"{name} at {row['step_size']:g}")
            axes.fill_between(ends, points.min(1), points.max(1), color=colour, alpha=0.2, lw=0)
            early, late = points[1:3].mean(0), points[-2:].mean(0)
            shown = (f"{100 * x.mean():.1f} ± {100 * x.std(ddof=1):.1f}" for x in (early, late))
            rows.append((name, f"{row['step_size']:g}", f"{100 - 100 * row['error']:.1f}", *shown))
        axes.set(xlabel="task", ylabel="accuracy in a task's worst window")
        style.add_legend(figure)
        headings = ("accuracy, %", "worst window, tasks 11 to 30", "the last 20 tasks")
        common.print_table(("learner", "step", *headings), rows)
        common.save(figure, "permuted_digits")


if __name__ == "__main__":
    common.run_program(main)
