"""What the configs for the paper's section 6 share."""

import sys
from collections.abc import Callable, Mapping, Sequence

import ml_collections

import rolling_regret as rr

ROOT_WINDOW = 1000**0.5
STEP_SIZES = (0.1, 0.01, 1e-3, 1e-4, 1e-5, 5e-6)
WINDOWS = (10, 100, 1000, 10_000, 100_000)


def section6_config(*chosen_steps: float) -> ml_collections.ConfigDict:
    """Sets the hinge loss without penalty or intercept. The paper plots loss, so regret is off."""
    config = rr.default_config()
    config.learners = ("ogd", "convg_adam")
    config.data.clip_labels = False
    config.model.loss = "hinge"
    config.model.l2 = 0.0
    config.model.intercept = False
    config.step_sizes = tuple(sorted({*STEP_SIZES, *chosen_steps}))
    config.regret.enabled = False
    return config


def sweep(add: Callable[..., None], config: ml_collections.ConfigDict, **changes: object) -> None:
    """Adds runs that scale a real file by maxabs. The generated stand-ins need no scaling."""
    scale = config.data.scale
    if not scale and config.data.path:
        scale = "maxabs"
    add(changes | {"data.scale": scale})


def sweep_figures(
    add: Callable[..., None],
    config: ml_collections.ConfigDict,
    chosen: Mapping[str, float],
    variations: Sequence[Mapping[str, int]] = (),
) -> None:
    """Adds every step size, then the chosen ones at each window that fits and each variation."""
    # One stride for all windows keeps the curves of a window of 10 small.
    stride = config.stride
    if not stride and config.data.limit:
        stride = max(config.data.limit // 5000, 1)
    sweep(add, config, stride=stride)
    for change in [*({"window": window} for window in WINDOWS), *variations]:
        if change.get("window", 0) <= (config.data.limit or sys.maxsize):
            for learner, step in chosen.items():
                sweep(add, config, **change, learners=learner, step_sizes=step, stride=stride)
