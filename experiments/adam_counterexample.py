"""A stream on which Adam walks to the worst point, and ConvgAdam to the best.

The gradient is 40 once and then -1 twenty times, on [-1, 1]. Adam forgets the large one too soon.
"""

from collections.abc import Sequence

import ml_collections
import numpy as np
import optax
from absl import app
from ml_collections import config_flags

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style

_BOX, _MODEL = rr.Box(1.0), rr.Linear("linear", num_features=1)


def measure(config: ml_collections.ConfigDict) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each learner's weight at every step, and its regret in every window."""
    data = rr.streams.generate("cycle").take(config.samples).arrays()
    settings = (config.step_size, config.b1, config.b2)
    project = optax.stateless(lambda step, weight: _BOX.project(weight + step) - weight)
    optimizers = {
        "Adam": optax.chain(optax.adam(*settings), project),
        "ConvgAdam": rr.convg_adam(*settings, domain=_BOX),
    }
    results = {}
    for name, optimizer in optimizers.items():
        run = rr.run(optimizer, _MODEL, data)
        regret = rr.window_regret(run.losses, _MODEL, data, config.window, domain=_BOX)
        results[name] = np.asarray(run.predictions), regret.upper
    return results


def main(_: Sequence[str]) -> None:
    results = measure(_CONFIG.value)
    rows = ((name, f"{w[-1]:+.2f}", f"{regret[-1]:,.0f}") for name, (w, regret) in results.items())
    common.print_table(("learner", "final weight", "regret of the last window"), rows)
    with style.applied():
        figure, panels = style.new_figure(
            "Adam's counter-example · generated cycle of slopes", 1, 2
        )
        for (name, curves), colour in zip(results.items(), style.COLOURS, strict=False):
            for axes, curve in zip(panels, curves, strict=True):
                axes.plot(curve, color=colour, lw=1, label=name)
        panels[0].set(title="Weight; the best is -1", xlabel="sample")
        panels[1].set(title=f"Regret per {_CONFIG.value.window:,} samples", xlabel="first sample")
        panels[0].legend()
        common.save(figure, "adam_counterexample")


if __name__ == "__main__":
    _DEFAULT = common.CONFIGS / "theorems/counterexample.py"
    _CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT))
    app.run(main)
