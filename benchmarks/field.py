"""Six learners as their papers write them, in NumPy, and their time beside ours.

Each loop takes rows z and labels y, has the loss `(w z - y)^2 / 4`, and yields the weights w that
it plays. The tests use these loops as references.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import optax
from absl import app
from scipy import optimize

import rolling_regret as rr
from experiments import common

BALL = rr.Ball(1.0)
DIAMETER = 2.0
HORIZON = 10_000
MODEL = rr.Linear(lambda scores, label: (scores[0] - label) ** 2 / 4, 3)
_TIMED_SAMPLES = 32_768


class DriftingSamples(NamedTuple):
    """Rows in the unit ball, their labels, and the weights behind each label."""

    rows: np.ndarray
    labels: np.ndarray
    path: np.ndarray


class Implementations(NamedTuple):
    """Our optimizer, and the NumPy loop that must agree with it."""

    optimizer: optax.GradientTransformation
    loop: Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]


def stream(count: int, seed: int = 0) -> DriftingSamples:
    """Draws samples whose weights change every 400 rows. The gradient bound G and L are 1."""
    rng = np.random.default_rng(seed)
    rows = _project(rng.normal(size=(count, 3)))
    path = _project(rng.normal(size=(count, 3)) / 2)[np.arange(count) // 400]
    labels = np.clip(np.sum(rows * path, axis=1) + rng.normal(0, 0.05, count), -1, 1)
    return DriftingSamples(rows, labels, path)


def _project(w: np.ndarray) -> np.ndarray:
    """Projects each vector on the unit ball."""
    return w / np.maximum(np.linalg.norm(w, axis=-1, keepdims=True), 1)


def _project_in_norm(w: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Projects a point that is outside the unit ball on it, in the norm of a matrix."""

    def pull_in(multiplier: float) -> np.ndarray:
        return np.linalg.solve(matrix + multiplier * np.eye(3), matrix @ w)

    return pull_in(optimize.brentq(lambda x: np.linalg.norm(pull_in(x)) - 1, 0, 1e9))


def _loss(w: np.ndarray, z: np.ndarray, y: float) -> np.ndarray:
    return (w @ z - y) ** 2 / 4


def _gradient(w: np.ndarray, z: np.ndarray, y: float) -> np.ndarray:
    return np.multiply.outer((w @ z - y) / 2, z)


def _step_size_grid() -> np.ndarray:
    """Returns the experts' step sizes, which double, as a column."""
    count = math.ceil(math.log2(HORIZON) / 2) + 1
    return DIAMETER / math.sqrt(HORIZON) * 2.0 ** np.arange(count)[:, None]


def hedge(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays exponential weights on the simplex."""
    w = np.full(3, 1 / 3)
    for z, y in zip(rows, labels, strict=True):
        yield w
        w = w * np.exp(-0.1 * _gradient(w, z, y))
        w /= w.sum()


def ons(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays the online Newton step."""
    w = np.zeros(3)
    matrix = 64 * np.eye(3)
    for z, y in zip(rows, labels, strict=True):
        yield w
        gradient = _gradient(w, z, y)
        matrix += np.outer(gradient, gradient)
        w = w - 16 * np.linalg.solve(matrix, gradient)
        if w @ w > 1:
            w = _project_in_norm(w, matrix)


def discounted_vaw(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays the discounted Vovk-Azoury-Warmuth forecaster, with its own forecast as the hint."""
    w = np.zeros(3)
    matrix = np.eye(3)
    moments = np.zeros(3)
    for z, y in zip(rows / math.sqrt(2), labels / math.sqrt(2), strict=True):
        matrix = 0.99 * matrix + np.outer(z, z)
        hint = w @ z
        yield np.linalg.solve(matrix, hint * z + 0.99 * moments)
        moments = 0.99 * moments + y * z
        w = np.linalg.solve(matrix, moments)


def ader(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays Ader: exponential weights over OGD at a grid of step sizes."""
    steps = _step_size_grid()
    experts = np.zeros((len(steps), 3))
    ranks = np.arange(1, len(steps) + 1)
    mixture = (1 + 1 / len(steps)) / (ranks * (ranks + 1))
    for z, y in zip(rows, labels, strict=True):
        yield mixture @ experts
        mixture = mixture * np.exp(-math.sqrt(8 / HORIZON) / DIAMETER * _loss(experts, z, y))
        mixture = mixture / mixture.sum()
        experts = _project(experts - steps * _gradient(experts, z, y))


def sword(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays Sword++: optimistic exponential weights over optimistic OGD."""
    steps = _step_size_grid()
    experts = np.zeros((len(steps), 3))
    centres = np.zeros((len(steps), 3))
    total_losses = np.zeros(len(steps))
    hints = np.zeros(len(steps))
    movement = np.zeros(len(steps))
    last_gradient = np.zeros(3)
    variation = 1e-30
    for z, y in zip(rows, labels, strict=True):
        rate = min(1 / (8 * DIAMETER**2), math.sqrt(math.log(len(steps)) / variation) / DIAMETER)
        mixture = np.exp(-rate * (total_losses + hints))
        w = mixture @ experts / mixture.sum()
        yield w
        gradient = _gradient(w, z, y)
        total_losses = total_losses + experts @ gradient + 2 * movement
        variation = variation + (gradient - last_gradient) @ (gradient - last_gradient)
        last_gradient = gradient
        centres = _project(centres - steps * gradient)
        next_experts = _project(centres - steps * gradient)
        movement = np.sum((next_experts - experts) ** 2, axis=1)
        experts = next_experts
        hints = experts @ gradient + 2 * movement


def saol(rows: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Plays the strongly adaptive learner: a mixture of experts that restart at dyadic times."""
    shortest = math.ceil(math.log2(math.log2(HORIZON) ** 2))
    lengths = 2 ** np.arange(shortest, int(math.log2(HORIZON)) + 1)
    rates = np.minimum(1 / 2, lengths**-0.5)
    experts = np.zeros((len(lengths), 3))
    squares = np.zeros(len(lengths))
    wealth = np.zeros(len(lengths))
    for t, (z, y) in enumerate(zip(rows, labels, strict=True)):
        restarts = t % lengths == 0
        experts[restarts] = 0
        squares[restarts] = 0
        wealth[restarts] = rates[restarts]
        w = wealth @ experts / wealth.sum()
        yield w
        wealth *= 1 + rates * (_loss(w, z, y) - _loss(experts, z, y)) / DIAMETER
        gradients = _gradient(experts, z, y)
        squares += np.sum(gradients**2, axis=1)
        experts = _project(experts - DIAMETER / 2 * gradients / np.sqrt(1 + squares)[:, None])


LEARNERS = {
    "hedge": Implementations(rr.hedge(0.1), hedge),
    "ons": Implementations(rr.ons(16.0, BALL, 64.0), ons),
    "discounted_vaw": Implementations(rr.discounted_vaw(0.99), discounted_vaw),
    "ader": Implementations(rr.ader(BALL, HORIZON, 1.0), ader),
    "sword": Implementations(rr.sword(BALL, HORIZON, 1.0, 1.0), sword),
    "saol": Implementations(rr.saol(BALL, HORIZON, 1.0), saol),
}


def losses_of(name: str, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Runs a learner's NumPy loop, and returns each sample's loss."""
    weights = np.array(list(LEARNERS[name].loop(rows, labels)))
    return (np.sum(weights * rows, axis=1) - labels) ** 2 / 4


def main(_: Sequence[str]) -> None:
    """Prints one table, with a row for each learner."""
    common.print_machine()
    rows, labels, _path = stream(_TIMED_SAMPLES)
    table = []
    for name, learner in LEARNERS.items():
        calls: dict[str, Callable[[], object]] = {
            "ours": functools.partial(rr.run, learner.optimizer, MODEL, (rows, labels)),
            "loop": functools.partial(losses_of, name, rows, labels),
        }
        times = common.race(calls, rounds=2)
        microseconds = 1e6 * times["ours"] / _TIMED_SAMPLES
        table.append((name, f"{microseconds:.2f}", f"{times['loop'] / times['ours']:.0f}"))
    common.print_table(("learner", "µs per sample", "times faster than NumPy"), table)


if __name__ == "__main__":
    app.run(main)
