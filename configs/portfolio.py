"""A portfolio of five generated assets whose leader changes, at three window lengths."""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "prices"
    config.data.limit = 20_000
    config.model.loss = "log_wealth"
    config.model.intercept = False
    config.domain.kind = "simplex"
    config.learners = ("ogd", "convg_adam")
    config.step_sizes = (0.003, 0.03, 0.3, 3.0, 30.0)
    return config


def sweep(add: Callable[..., None]) -> None:
    """Repeats the runs at three windows."""
    # The least worst loss over short windows favours equal shares, so read the regrets too.
    for window in (30, 300, 3000):
        add(window=window)
