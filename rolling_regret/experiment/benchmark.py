"""A ready-made comparison: the paper's and the field's learners on five streams, and yours."""

from collections.abc import Callable
from typing import NamedTuple

import optax

from rolling_regret._core import errors

Learner = Callable[..., optax.GradientTransformation]

_WINDOW = 500
_SEEDS = 6  # The first chooses the step sizes, and the others are reported.
_SETTINGS = {
    "learners": (
        *("ogd", "convg_adam", "ogd_diminishing", "convg_adam_diminishing"),
        *("adam", "amsgrad", "adagrad", "adabound", "ons", "ader", "sword", "saol"),
        *("self_tuning", "auto"),
    ),
    "step_sizes": (0.00025, 0.001, 0.004, 0.016, 0.064, 0.25, 1.0, 4.0, 16.0),
    "data.limit": 4000,
    "data.period": 1500,
    "domain.kind": "ball",
    "window": _WINDOW,
    "burn_in": _WINDOW,
    "tune_seeds": (0,),
    "regret.curve": False,
}
# Each stream's ball holds good weights for it, so that every learner has the same problem.
_STREAMS = (
    {"data.generator": "abrupt_classes", "model.loss": "logistic", "domain.radius": 10},
    {"data.generator": "abrupt_regression", "domain.radius": 3},
    {"data.generator": "gradual_regression", "domain.radius": 3},
    {"data.generator": "stationary_regression", "domain.radius": 3},
    {"data.generator": "cycle", "domain.radius": 1},  # Adversarial: Adam fails on it.
)


class Benchmark(NamedTuple):
    """The three functions of a config file."""

    get_config: Callable[[], dict[str, object]]
    learners: Callable[[], dict[str, Learner]]
    sweep: Callable[[Callable[..., None]], None]


def benchmark(**own: Learner) -> Benchmark:
    """Makes a config file's functions, which compare your optimizers with 14 others.

    The streams are generated: three drift, one is stationary, and one is adversarial. Each step
    size is chosen on one seed, and reported on five others. A whole config file is::

        import optax
        import rolling_regret as rr
        get_config, learners, sweep = rr.benchmark(lion=optax.lion)

    Args:
        **own: Your optimizers by name, each as a function of the step size, or of nothing.

    Returns:
        `get_config`, `learners` and `sweep`, to be assigned to those names.

    >>> get_config, learners, sweep = rr.benchmark(lion=optax.lion)
    >>> get_config()["learners"][-2:]
    ('auto', 'lion')
    """
    for name, learner in own.items():
        if not callable(learner):
            raise errors.InputError(
                f"{name} must be a function of the step size, such as optax.lion, and not an "
                "optimizer that is already built."
            )

    def get_config() -> dict[str, object]:
        names = dict.fromkeys([*_SETTINGS["learners"], *own])  # type: ignore[misc]
        return _SETTINGS | {"learners": tuple(names)}

    def sweep(add: Callable[..., None]) -> None:
        for stream in _STREAMS:
            for seed in range(_SEEDS):
                add(stream, seed=seed)

    return Benchmark(get_config, lambda: dict(own), sweep)
