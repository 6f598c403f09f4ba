"""A stream on which Adam walks to the worst point, and ConvgAdam to the best.

The gradient is 40 once and then -1 twenty times, on [-1, 1]. Adam forgets the large one too soon.
configs/theorems/counterexample.py describes the runs.
"""

from typing import Any

import numpy as np

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style
from rolling_regret.workdir import stored

CONFIG = common.CONFIGS / "theorems/counterexample.py"
_NAMES = {"adam": "Adam", "convg_adam": "ConvgAdam"}


def measure(results: stored.Results) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each learner's weight at every step, and its regret in every window."""
    config = results.config["config"]
    if (config["data"]["generator"], config["stride"]) != ("cycle", 1) or config["model"]["l2"]:
        raise rr.InputError("The weights show only on the cycle, with stride 1 and no penalty.")
    runs = {(run.learner, run.summary["window"]): run for run in results.runs}
    measured = {}
    for learner in config["learners"]:
        losses = runs[learner, 1].curve()["window_loss"]
        features, labels = rr.streams.generate("cycle").take(len(losses)).arrays()
        weights = losses / (features[:, 0] * labels)  # A loss is the weight times the slope.
        regret = runs[learner, config["window"]].curve()["regret_upper"]
        measured[_NAMES.get(learner, learner)] = weights, regret
    return measured


def main(config: str | None, overrides: dict[str, Any]) -> None:
    workdir = common.workdir("adam_counterexample")
    results = rr.run_config(config or CONFIG, workdir, overrides=overrides)
    common.check_one_step_size(results)
    measured, window = measure(results), results.config["config"]["window"]
    rows = ((name, f"{w[-1]:+.2f}", f"{regret[-1]:,.0f}") for name, (w, regret) in measured.items())
    common.print_table(("learner", "final weight", "regret of the last window"), rows)
    with style.applied():
        figure, panels = style.new_figure(
            "Adam's counter-example · generated cycle of slopes", 1, 2
        )
        for (name, curves), colour in zip(measured.items(), style.COLOURS, strict=False):
            for axes, curve in zip(panels, curves, strict=True):
                axes.plot(curve, color=colour, lw=1, label=name)
        panels[0].set(title="Weight; the best is -1", xlabel="sample")
        panels[1].set(title=f"Regret per {window:,} samples", xlabel="first sample")
        panels[0].legend()
        common.save(figure, "adam_counterexample")


if __name__ == "__main__":
    common.run_program(main)
