"""For experiments/network_theorems.py. Each step size is eta1 / sqrt(window)."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict(
        {
            "windows": (256, 1024, 4096, 16_384, 65_536),
            "windows_per_stream": 2,
            "seeds": 16,
            "eta1": {"dnn_gd": 1.0, "dnn_adam": 0.25},
        }
    )
