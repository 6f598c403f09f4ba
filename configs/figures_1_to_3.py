"""Figures 1 to 3: the runs of targeting.py, and the chosen steps by window, order and label."""

from collections.abc import Callable

import ml_collections
from _section6 import sweep_figures
from targeting import CHOSEN, get_config

__all__ = ["get_config", "sweep"]


def sweep(add: Callable[..., None], config: ml_collections.ConfigDict) -> None:
    """Adds every step size, and then the chosen ones at each window, order and label."""
    orders = [{"seed": seed} for seed in (1, 2)]
    labels = [{"data.target": label} for label in (2, 3, 4, 5)]
    windows = [label | {"window": window} for label in labels for window in (100, 10_000)]
    sweep_figures(add, config, CHOSEN, [*orders, *labels, *windows])
