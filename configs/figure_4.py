"""Figure 4: the runs of learning_to_rank.py, and the paper's chosen steps at each window."""

from collections.abc import Callable

import ml_collections
from _section6 import sweep_figures
from learning_to_rank import CHOSEN, get_config

__all__ = ["get_config", "sweep"]


def sweep(add: Callable[..., None], config: ml_collections.ConfigDict) -> None:
    """Adds every step size, and then the chosen ones at each window."""
    sweep_figures(add, config, CHOSEN)
