"""Table 1, on the losses `s_t * w` on [-1, 1]. experiments/table1.py draws it.

The standard setting is one window in which `s` alternates. In the streaming one `s` flips once,
after N^2 samples: any earlier, and a diminishing step works. `window` is the longest window N, and
`step_sizes` is eta1: a constant step is eta1 / sqrt(N), and a diminishing one eta1 / sqrt(t).
"""

from collections.abc import Callable

import ml_collections

import rolling_regret as rr

SHORTEST_WINDOW = 32


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.model.intercept = False
    config.domain.kind = "box"
    config.learners = ("ogd", "convg_adam", "ogd_diminishing", "convg_adam_diminishing")
    config.step_sizes = (1.0,)
    config.window = 512
    return config


def sweep(add: Callable[..., None], config: ml_collections.ConfigDict) -> None:
    """Adds both settings at each window, with the step sizes that the theorems give."""
    window = SHORTEST_WINDOW
    while window <= config.window:
        standard = {"data.generator": "alternating", "data.limit": window}
        streaming = {
            "data.generator": "flip",
            "data.period": window**2,
            "data.limit": window**2 + 4 * window,
        }
        for stream in (standard, streaming):
            for learner in config.learners:
                divisor = 1 if learner.endswith("_diminishing") else window**0.5
                steps = [eta1 / divisor for eta1 in config.step_sizes]
                add(stream, window=window, learners=learner, step_sizes=steps)
        window *= 2
