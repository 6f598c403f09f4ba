"""What the configs for the paper's section 6 share."""

import sys
from collections.abc import Callable, Mapping, Sequence

import ml_collections

import rolling_regret as rr

ROOT_WINDOW = 1000**0.5
STEP_SIZES = (0.1, 0.01, 1e-3, 1e-4, 1e-5, 5e-6)
WINDOWS = (10, 100, 1000, 10_000, 100_000)


def section6_config(*chosen_steps: float) -> ml_collections.ConfigDict:
    """The hinge loss without penalty or intercept, and window loss, which the paper plots."""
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
    """Real files are scaled by maxabs. The generators that stand in for them need no scaling."""
    add(changes | {"data.scale": config.data.scale or ("maxabs" if config.data.path else None)})


def sweep_figures(
    add: Callable[..., None],
    config: ml_collections.ConfigDict,
    chosen: Mapping[str, float],
    variations: Sequence[Mapping[str, int]] = (),
) -> None:
    """Every step size; then the chosen ones at each window that fits, and in each variation."""
    # One stride for all windows keeps the curves of a window of 10 small.
    stride = config.stride or (max(config.data.limit // 5000, 1) if config.data.limit else None)
    sweep(add, config, stride=stride)
    for change in [*({"window": window} for window in WINDOWS), *variations]:
        if change.get("window", 0) <= (config.data.limit or sys.maxsize):
            for learner, step in chosen.items():
                sweep(add, config, **change, learners=learner, step_sizes=step, stride=stride)
