"""The field's learners as their papers write them, in NumPy; and their time beside ours.

Each loop takes rows and labels, has the loss `(w z - y)^2 / 4`, and yields the weights that it
plays.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from absl import app
from scipy import optimize

import rolling_regret as rr
from experiments import common

Played = Iterator[np.ndarray]
BALL, DIAMETER, HORIZON = rr.Ball(1.0), 2.0, 10_000
MODEL = rr.Linear(lambda scores, label: (scores[0] - label) ** 2 / 4, 3)


def stream(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows in the unit ball, their labels, and the drifting weights behind those. G and L are 1."""
    rng = np.random.default_rng(seed)
    rows = _in_ball(rng.normal(size=(count, 3)))
    path = _in_ball(rng.normal(size=(count, 3)) / 2)[np.arange(count) // 400]
    return rows, np.clip(np.sum(rows * path, axis=1) + rng.normal(0, 0.05, count), -1, 1), path


def _in_ball(w: np.ndarray) -> np.ndarray:
    return w / np.maximum(np.linalg.norm(w, axis=-1, keepdims=True), 1)


def _loss(w: np.ndarray, z: np.ndarray, y: float) -> tuple[np.ndarray, np.ndarray]:
    return (w @ z - y) ** 2 / 4, np.multiply.outer((w @ z - y) / 2, z)


def _steps() -> np.ndarray:
    return (
        DIAMETER
        / math.sqrt(HORIZON)
        * 2.0 ** np.arange(math.ceil(math.log2(HORIZON) / 2) + 1)[:, None]
    )


def hedge(rows: np.ndarray, labels: np.ndarray) -> Played:
    w = np.full(3, 1 / 3)
    for z, y in zip(rows, labels, strict=True):
        yield w
        w = w * np.exp(-0.1 * _loss(w, z, y)[1])
        w /= w.sum()


def ons(rows: np.ndarray, labels: np.ndarray) -> Played:
    w, matrix = np.zeros(3), 64 * np.eye(3)
    for z, y in zip(rows, labels, strict=True):
        yield w
        matrix += np.outer(g := _loss(w, z, y)[1], g)
        w = w - 16 * np.linalg.solve(matrix, g)
        if w @ w > 1:

            def pulled(
                multiplier: float, matrix: np.ndarray = matrix, w: np.ndarray = w
            ) -> np.ndarray:
                return np.linalg.solve(matrix + multiplier * np.eye(3), matrix @ w)

            w = pulled(optimize.brentq(lambda x: np.linalg.norm(pulled(x)) - 1, 0, 1e9))


def discounted_vaw(rows: np.ndarray, labels: np.ndarray) -> Played:
    w, matrix, moments = np.zeros(3), np.eye(3), np.zeros(3)
    for z, y in zip(rows / math.sqrt(2), labels / math.sqrt(2), strict=True):
        matrix, hint = 0.99 * matrix + np.outer(z, z), w @ z
        yield np.linalg.solve(matrix, hint * z + 0.99 * moments)
        w = np.linalg.solve(matrix, moments := 0.99 * moments + y * z)


def ader(rows: np.ndarray, labels: np.ndarray) -> Played:
    steps = _steps()
    experts, ranks = np.zeros((len(steps), 3)), np.arange(1, len(steps) + 1)
    shares = (1 + 1 / len(steps)) / (ranks * (ranks + 1))
    for z, y in zip(rows, labels, strict=True):
        yield shares @ experts
        losses, gradients = _loss(experts, z, y)
        shares = shares * np.exp(-math.sqrt(8 / HORIZON) / DIAMETER * losses)
        shares, experts = shares / shares.sum(), _in_ball(experts - steps * gradients)


def sword(rows: np.ndarray, labels: np.ndarray) -> Played:
    steps = _steps()
    experts = centres = np.zeros((len(steps), 3))
    total = guess = moved = np.zeros(len(steps))
    last, variation = np.zeros(3), 1e-30
    for z, y in zip(rows, labels, strict=True):
        rate = min(1 / (8 * DIAMETER**2), math.sqrt(math.log(len(steps)) / variation) / DIAMETER)
        shares = np.exp(-rate * (total + guess))
        yield (w := shares @ experts / shares.sum())
        g = _loss(w, z, y)[1]
        total = total + experts @ g + 2 * moved
        variation = variation + (g - last) @ (g - last)
        last = g
        centres = _in_ball(centres - steps * g)
        following = _in_ball(centres - steps * g)
        experts, moved = following, np.sum((following - experts) ** 2, axis=1)
        guess = experts @ g + 2 * moved


def saol(rows: np.ndarray, labels: np.ndarray) -> Played:
    lengths = 2 ** np.arange(
        math.ceil(math.log2(math.log2(HORIZON) ** 2)), int(math.log2(HORIZON)) + 1
    )
    rates, experts = np.minimum(1 / 2, lengths**-0.5), np.zeros((len(lengths), 3))
    squares, wealth = np.zeros((2, len(lengths)))
    for t, (z, y) in enumerate(zip(rows, labels, strict=True)):
        begins = t % lengths == 0
        experts[begins], squares[begins], wealth[begins] = 0, 0, rates[begins]
        yield (w := wealth @ experts / wealth.sum())
        losses, gradients = _loss(experts, z, y)
        wealth *= 1 + rates * (_loss(w, z, y)[0] - losses) / DIAMETER
        squares += np.sum(gradients**2, axis=1)
        experts = _in_ball(experts - DIAMETER / 2 * gradients / np.sqrt(1 + squares)[:, None])


LEARNERS: dict[str, tuple[Any, Callable[[np.ndarray, np.ndarray], Played]]] = {
    "hedge": (rr.hedge(0.1), hedge),
    "ons": (rr.ons(16.0, BALL, 64.0), ons),
    "discounted_vaw": (rr.discounted_vaw(0.99), discounted_vaw),
    "ader": (rr.ader(BALL, HORIZON, 1.0), ader),
    "sword": (rr.sword(BALL, HORIZON, 1.0, 1.0), sword),
    "saol": (rr.saol(BALL, HORIZON, 1.0), saol),
}


def losses_of(name: str, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Those of the NumPy loop."""
    return (
        np.sum(np.array(list(LEARNERS[name][1](rows, labels))) * rows, axis=1) - labels
    ) ** 2 / 4


def main(argv: Sequence[str]) -> None:
    del argv
    common.print_machine()
    data, table = stream(32_768)[:2], []
    for name, (optimizer, _) in LEARNERS.items():
        calls: dict[str, Callable[[], object]] = {
            "ours": functools.partial(rr.run, optimizer, MODEL, data),
            "loop": functools.partial(losses_of, name, *data),
        }
        ours, loop = common.race(calls, rounds=2).values()
        table.append((name, f"{1e6 * ours / len(data[1]):.2f}", f"{loop / ours:.0f}"))
    common.print_table(("learner", "µs per sample", "times faster than NumPy"), table)


if __name__ == "__main__":
    app.run(main)
