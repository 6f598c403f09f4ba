"""For experiments/table1.py."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict({"windows": (32, 64, 128, 256, 512), "eta1": 1.0})
