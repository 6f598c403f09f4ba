"""DnnGD and DnnAdam on one teacher network's stream, from eight seeds of the weights and draws.

The report gives equation 3: the worst window of the regret's mean over those seeds.
"""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "teacher"
    config.data.seed = 0
    config.data.limit = 10_000
    config.model.intercept = False
    config.learners = ("dnn_gd", "dnn_adam")
    config.step_sizes = (0.003, 0.01, 0.03, 0.1, 0.3)
    return config


def sweep(add: Callable[..., None]) -> None:
    """Repeats the runs from eight seeds."""
    for seed in range(8):
        add(seed=seed)
