"""DnnGD and DnnAdam on a teacher network: expected regret, averaged over seeds."""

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
