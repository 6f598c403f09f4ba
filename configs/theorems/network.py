"""Theorems 3 and 4, on streams of two windows. experiments/network_theorems.py draws them.

`window` is the longest window N. A learner's step is `step_sizes` times its eta1 / sqrt(N).
"""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr

ETA1 = {"dnn_gd": 1.0, "dnn_adam": 0.25}
SHORTEST_WINDOW = 256


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "teacher"
    config.data.seed = 0
    config.model.intercept = False
    config.model.unit = 1.0
    config.learners = tuple(ETA1)
    config.step_sizes = (1.0,)
    config.window = 65_536
    return config


def sweep(add: Callable[..., None], config: ml_collections.ConfigDict, seeds: int = 16) -> None:
    """Adds each learner and seed at each window, with the step sizes that the theorems give."""
    window = SHORTEST_WINDOW
    while window <= config.window:
        stream = {"data.limit": 2 * window, "window": window}
        for learner in config.learners:
            steps = [x * ETA1.get(learner, 1.0) / window**0.5 for x in config.step_sizes]
            for seed in range(seeds):
                add(stream, learners=learner, step_sizes=steps, seed=seed)
        window *= 4
