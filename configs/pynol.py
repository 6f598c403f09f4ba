"""The regression example of the PyNOL package, whose published totals these runs match.

    rolling-regret --config=configs/pynol.py --config.data.path=pynol_regression.csv.gz
    --workdir=out

The loss is a quarter of the squared error, and each seed starts somewhere else in the unit ball.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import rolling_regret as rr

HORIZON, DIAMETER = 10_000, 2.0


def get_config() -> Any:
    config = rr.default_config()
    config.data.scale, config.data.clip_labels = "none", False
    config.model.loss, config.model.intercept, config.model.init_scale = "quarter", False, 0.45
    config.domain.kind, config.optimizer.horizon = "ball", HORIZON
    config.optimizer.gradient_bound = config.optimizer.smoothness = 1.0
    config.learners, config.step_sizes = "ogd,anytime_ader,sword,saol", DIAMETER / HORIZON**0.5
    config.rank_by, config.regret.enabled = "mean_loss", False
    return config


def losses() -> dict[str, Callable[..., Any]]:
    return {"quarter": lambda scores, label: (scores[0] - label) ** 2 / 4}


def anytime_rate(count: Any) -> Any:
    """PyNOL's Ader mixes at this rate, where the paper's is constant."""
    return 1 / (DIAMETER * jnp.sqrt(count + 1))


def learners() -> dict[str, Callable[..., Any]]:
    return {"anytime_ader": lambda: rr.ader(rr.Ball(DIAMETER / 2), HORIZON, 1.0, anytime_rate)}


def sweep(add: Callable[..., None]) -> None:
    for seed in range(40):
        add(seed=seed)
