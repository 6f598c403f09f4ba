"""Adam against ConvgAdam on a cycle of slopes. experiments/adam_counterexample.py draws it."""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "cycle"
    config.data.limit = 21_000
    config.model.intercept = False
    config.domain.kind = "box"
    config.learners = ("adam", "convg_adam")
    config.step_sizes = (0.01,)
    config.window = 2100
    config.stride = 1
    return config


def sweep(add: Callable[..., None]) -> None:
    """Adds the runs, and the same again with a window of one sample."""
    add()
    add({"regret.enabled": False}, window=1)  # Each sample's loss, which shows the weight.
