"""One's own optax chains beside the paper's learners, over three seeds of a drifting stream."""

from collections.abc import Callable

import ml_collections
import optax

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "abrupt_classes"
    config.data.limit = 20_000
    config.model.loss = "logistic"
    config.learners = ("ogd", "convg_adam", "self_tuning", "clipped_momentum", "rmsprop")
    config.step_sizes = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
    return config


def learners() -> dict[str, Callable[[float], optax.GradientTransformation]]:
    """Defines two optax learners, each as a function of the step size."""
    return {
        "clipped_momentum": lambda step: optax.chain(
            optax.clip_by_global_norm(1.0), optax.sgd(step, momentum=0.9)
        ),
        "rmsprop": optax.rmsprop,
    }


def sweep(add: Callable[..., None]) -> None:
    """Repeats the runs from three seeds."""
    for seed in range(3):
        add(seed=seed)
