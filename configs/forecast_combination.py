"""Mixes three forecasts of France's weekly electricity load, against the best fixed mix."""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.path = "experts.csv"
    config.data.labels = "targets.csv"
    config.model.loss = "squared"
    config.model.intercept = False
    config.domain.kind = "simplex"
    config.window = 26
    config.stride = 1
    return config


def sweep(add: Callable[..., None]) -> None:
    """Gives each learner step sizes of its own."""
    # The loads are in megawatts, so gradients are huge. Only ConvgAdam divides their size out.
    add(learners="ogd", step_sizes=(1e-9, 1e-8, 1e-7, 1e-6))
    add(learners="convg_adam", step_sizes=(1.0, 10.0, 100.0, 1000.0))
