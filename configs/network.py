"""DnnGD and DnnAdam on eight teacher networks, one per seed.

The report averages each seed's worst window. Equation 3 is the worst window of the average, on one
stream, which `experiments/network_theorems.py` measures.
"""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "teacher"
    config.data.limit = 10_000
    config.model.intercept = False
    config.learners = ("dnn_gd", "dnn_adam")
    config.step_sizes = (0.003, 0.01, 0.03, 0.1, 0.3)
    return config


def sweep(add: Callable[..., None]) -> None:
    for seed in range(8):
        add(seed=seed)
