"""Seven learners train the paper's network on digits whose pixels are permuted for each task.

experiments/permuted_digits.py adds controls and cures.
"""

from collections.abc import Callable, Iterator

import ml_collections
import numpy as np
import optax

import rolling_regret as rr


def get_config() -> ml_collections.ConfigDict:
    config = rr.default_config()
    config.data.generator = "permuted"
    config.data.period = 3000
    config.data.limit = 200 * config.data.period
    config.model.name = "network"
    config.model.loss = "logistic"
    config.model.hidden = 32
    config.model.intercept = False
    config.batch_size = 16
    config.learners = (
        *("dnn_gd", "dnn_adam", "ogd", "ogd_diminishing"),
        *("optax_adam", "convg_adam", "convg_adam_memory"),
    )
    config.step_sizes = (3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    config.user.memory = 100
    return config


def learners() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Defines optax's Adam, and a ConvgAdam whose running maximum forgets."""
    return {
        "optax_adam": lambda step: optax.adam(step),
        "convg_adam_memory": lambda step, config: rr.convg_adam(step, memory=config.user.memory),
    }


def streams() -> dict[str, Callable[..., rr.streams.Stream]]:
    """Defines the stream, which draws a new order of the pixels for each period."""

    def permute_digits(config: ml_collections.ConfigDict) -> rr.streams.Stream:
        digits = rr.streams.generate("digits", seed=config.data.seed)

        def chunks_from(start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for images, labels in digits.chunks_from(start):
                tasks = (start + np.arange(len(labels))) // config.data.period
                for task in np.unique(tasks).tolist():
                    order = np.random.default_rng([config.data.seed, task]).permutation(784)
                    yield images[tasks == task].take(order, axis=1), labels[tasks == task]
                start += len(labels)

        return rr.streams.Stream("permuted digits", 784, digits.classes, None, chunks_from)

    return {"permuted": permute_digits}


def sweep(add: Callable[..., None]) -> None:
    """Repeats the runs from three seeds."""
    for seed in range(3):
        add(seed=seed)
