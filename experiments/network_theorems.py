"""Theorems 3 and 4, as slopes of the worst expected regret against the window.

The expectation is a mean over seeds of the initial weights and the draws, on one teacher's stream.
"""

from collections.abc import Sequence
from typing import Any

import ml_collections
import numpy as np
from absl import app
from ml_collections import config_flags

import rolling_regret as rr
from experiments import common
from rolling_regret.report import style

RULES: dict[str, Any] = {"dnn_gd": rr.dnn_gd, "dnn_adam": rr.dnn_adam}


def measure(config: ml_collections.ConfigDict, name: str) -> tuple[np.ndarray, np.ndarray]:
    """At each window: the worst of the mean regret, and each seed's own worst."""
    expected, by_seed = [], []
    for window in config.windows:
        data = rr.streams.generate("teacher").take(config.windows_per_stream * window).arrays()
        model = rr.Network(data[0].shape[1], algorithm=name)
        optimizer = RULES[name](config.eta1[name] / window**0.5)
        losses = [rr.run(optimizer, model, data, seed=seed).losses for seed in range(config.seeds)]
        regret = rr.window_regret(losses, model, data, window)
        expected.append(regret.upper.mean(axis=0).max())
        by_seed.append(regret.worst.upper)
    return np.array(expected), np.array(by_seed)


def main(_: Sequence[str]) -> None:
    config, rows = _CONFIG.value, []
    with style.applied():
        title = f"Theorems 3 and 4 · generated teacher network · bands span {config.seeds} seeds"
        figure, (axes,) = style.new_figure(title)
        for name, colour in zip(RULES, style.COLOURS, strict=False):
            expected, by_seed = measure(config, name)
            slope = common.slope(config.windows, expected)
            slopes = [common.slope(config.windows, regrets) for regrets in by_seed.T]
            rows.append((name, f"{slope:.2f}", f"{min(slopes):.2f} to {max(slopes):.2f}"))
            axes.loglog(
                config.windows, expected, "o-", color=colour, label=f"{name}: slope {slope:.2f}"
            )
            axes.fill_between(
                config.windows, by_seed.min(1), by_seed.max(1), color=colour, alpha=0.2
            )
        axes.set(xlabel="window", ylabel="worst expected regret")
        axes.legend()
        common.print_table(("learner", "slope of the mean", "slopes of single seeds"), rows)
        common.save(figure, "network_theorems")


if __name__ == "__main__":
    _CONFIG = config_flags.DEFINE_config_file("config", str(common.CONFIGS / "theorems/network.py"))
    app.run(main)
