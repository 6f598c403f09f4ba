"""A stream on which Adam walks to the worst point, and ConvgAdam to the best.

The gradient is 40 once and then -1 twenty times, on [-1, 1]. Adam forgets the large one too soon.
configs/theorems/counterexample.py describes the runs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import reader

CONFIG = common.CONFIGS / "theorems/counterexample.py"
_NAMES = {"adam": "Adam", "convg_adam": "ConvgAdam"}


class Trajectory(NamedTuple):
    """A learner's weight at every step, and its regret in every window."""

    weights: np.ndarray
    regret: np.ndarray


def measure(results: reader.StoredResults) -> dict[str, Trajectory]:
    """Recovers each learner's trajectory from its stored curves."""
    config = results.config["config"]
    if config["data"]["generator"] != "cycle" or config["stride"] != 1 or config["model"]["l2"]:
        raise rr.InputError("The weights show only on the cycle, with stride 1 and no penalty.")
    runs = {(run.learner, run.summary["window"]): run for run in results.runs}
    trajectories = {}
    for learner in config["learners"]:
        losses = runs[learner, 1].curve()["window_loss"]
        features, labels = rr.streams.generate("cycle").take(len(losses)).arrays()
        weights = losses / (features[:, 0] * labels)  # A loss is the weight times the slope.
        regret = runs[learner, config["window"]].curve()["regret_upper"]
        trajectories[_NAMES.get(learner, learner)] = Trajectory(weights, regret)
    return trajectories


def _draw(trajectories: Mapping[str, Trajectory], window: int) -> None:
    title = "Adam's counter-example · generated cycle of slopes"
    figure, (weight_axes, regret_axes) = style.new_figure(title, 1, 2)
    for (name, trajectory), colour in zip(trajectories.items(), style.COLOURS, strict=False):
        weight_axes.plot(trajectory.weights, color=colour, lw=1, label=name)
        regret_axes.plot(trajectory.regret, color=colour, lw=1, label=name)
    weight_axes.set(title="Weight; the best is -1", xlabel="sample")
    regret_axes.set(title=f"Regret per {window:,} samples", xlabel="first sample")
    weight_axes.legend()
    common.save(figure, "adam_counterexample")


def main(config: str | None, overrides: dict[str, object]) -> None:
    """Runs the config, prints where each learner ends and draws the figure."""
    workdir = common.workdir("adam_counterexample")
    results = rr.run_config(config or CONFIG, workdir, overrides=overrides)
    common.check_one_step_size(results)
    trajectories = measure(results)
    rows = (
        (name, f"{trajectory.weights[-1]:+.2f}", f"{trajectory.regret[-1]:,.0f}")
        for name, trajectory in trajectories.items()
    )
    common.print_table(("learner", "final weight", "regret of the last window"), rows)
    with style.apply():
        _draw(trajectories, results.config["config"]["window"])


if __name__ == "__main__":
    common.run_program(main)
