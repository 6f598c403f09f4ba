"""The number of rented bikes that should be enough in nine hours of ten."""

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.path = "bike_hourly.csv"
    config.data.target = "cnt"
    config.data.ignore = ("instant", "dteday", "casual", "registered")
    config.data.categorical = ("hr",)
    config.model.loss = "pinball"
    config.model.quantile = 0.9
    config.learners = ("ogd", "convg_adam")
    config.step_sizes = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
    config.burn_in = 1000
    config.regret.radius = 10_000  # Weights are in bikes, so the usual ball would be too small.
    return config
