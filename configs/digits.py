"""The default run, spelt out: a file to copy and change."""

import ml_collections

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "digits"
    config.data.limit = 10_000
    config.model.loss = "hinge"
    config.model.l2 = 0.01
    config.learners = ("ogd", "convg_adam", "auto")
    config.window = 1000
    return config
