"""Section 6.1. Set data.path to Yahoo's user-targeting data; a generated stream stands in."""

import ml_collections
from _section6 import ROOT_WINDOW, section6_config, sweep

__all__ = ["get_config", "sweep"]

CHOSEN = {"ogd": 0.1 / 1000, "convg_adam": 3 / ROOT_WINDOW}


def get_config() -> ml_collections.ConfigDict:
    config = section6_config(*CHOSEN.values())
    config.data.generator = "targeting"
    config.data.limit = 1_589_113
    config.data.num_features = 13_346
    config.data.target = "1"
    config.data.shuffle = True
    return config
