"""Section 6.2. Set data.path to Yahoo's set1.train.txt, or to a file of MSLR as a stand-in."""

import ml_collections
from _section6 import ROOT_WINDOW, section6_config

CHOSEN = {"ogd": 2 / ROOT_WINDOW, "convg_adam": 3 / ROOT_WINDOW}


def get_config() -> ml_collections.ConfigDict:
    config = section6_config(*CHOSEN.values())
    config.data.path = "set1.train.txt"
    config.data.shuffle = True
    config.data.scale = "maxabs"
    return config
