"""For experiments/adam_counterexample.py."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict(
        {"samples": 21_000, "window": 2100, "step_size": 0.01, "b1": 0.8, "b2": 0.81}
    )
