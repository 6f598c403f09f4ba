"""Section 6.3. Set data.path to the real MNIST8M; without it, the MNIST8M-like stream stands in."""

import ml_collections
from _section6 import ROOT_WINDOW, section6_config, sweep

__all__ = ["get_config", "sweep"]

CHOSEN = {"ogd": 1 / 1000, "convg_adam": 2 / ROOT_WINDOW}


def get_config() -> ml_collections.ConfigDict:
    config = section6_config(*CHOSEN.values())
    config.data.generator = "digits"
    config.data.limit = 8_100_000
    config.data.num_features = 784
    return config
