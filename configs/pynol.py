"""The regression example of the PyNOL package, whose published totals these runs match.

    rolling-regret --config=configs/pynol.py --config.data.path=pynol_regression.csv.gz
    --workdir=out

The loss is a quarter of the squared error, and each seed starts somewhere else in the unit ball.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import ml_collections
import optax

import rolling_regret as rr

HORIZON = 10_000
DIAMETER = 2.0


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.scale = "none"
    config.data.clip_labels = False
    config.model.loss = "quarter"
    config.model.intercept = False
    config.model.init_scale = 0.45
    config.domain.kind = "ball"
    config.optimizer.horizon = HORIZON
    config.optimizer.gradient_bound = 1.0
    config.optimizer.smoothness = 1.0
    config.learners = "ogd,anytime_ader,sword,saol"
    config.step_sizes = DIAMETER / HORIZON**0.5
    config.rank_by = "mean_loss"
    config.regret.enabled = False
    return config


def losses() -> dict[str, Callable[[jax.Array, jax.Array], jax.Array]]:
    """Defines PyNOL's loss."""
    return {"quarter": lambda scores, label: (scores[0] - label) ** 2 / 4}


def anytime_rate(count: jax.Array) -> jax.Array:
    """Returns the rate at which PyNOL's Ader mixes. In Ader's paper it is constant."""
    return 1 / (DIAMETER * jnp.sqrt(count + 1))


def learners() -> dict[str, Callable[[], optax.GradientTransformation]]:
    """Defines Ader as PyNOL runs it."""
    return {"anytime_ader": lambda: rr.ader(rr.Ball(DIAMETER / 2), HORIZON, 1.0, anytime_rate)}


def sweep(add: Callable[..., None]) -> None:
    """Repeats the runs from 40 starting points."""
    for seed in range(40):
        add(seed=seed)
