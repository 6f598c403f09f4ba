"""What the configs for the paper's section 6 share."""

import ml_collections

import rolling_regret as rr

ROOT_WINDOW = 1000**0.5
STEP_SIZES = (0.1, 0.01, 1e-3, 1e-4, 1e-5, 5e-6)


def section6_config(*chosen_steps: float) -> ml_collections.ConfigDict:
    """The hinge loss without penalty or intercept, and window loss, which the paper plots."""
    config = rr.default_config()
    config.model.loss = "hinge"
    config.model.l2 = 0.0
    config.model.intercept = False
    config.step_sizes = tuple(sorted({*STEP_SIZES, *chosen_steps}))
    config.regret.enabled = False
    return config
