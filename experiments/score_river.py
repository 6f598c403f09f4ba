"""Scores a learner from another library, River, by the certified regret of every window."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from absl import app
from river import linear_model, optim

import rolling_regret as rr


def river_losses(features: np.ndarray, labels: np.ndarray) -> list[float]:
    """Returns River's logistic loss on each sample, from before it learns that sample."""
    learner = linear_model.SoftmaxRegression(optim.SGD(0.1))
    losses = []
    for row, label in zip(features, labels.tolist(), strict=True):
        sample: dict[Hashable, float] = dict(enumerate(row.tolist()))
        # River gives no probability to a class that it has not met.
        probability = learner.predict_proba_one(sample).get(label, 1 / 3)
        losses.append(-math.log(probability))
        learner.learn_one(sample, label)
    return losses


def main(_: Sequence[str]) -> None:
    """Prints the worst regret of River's learner, and of ConvgAdam."""
    data = rr.streams.generate("abrupt_classes").take(12_000).arrays()
    model = rr.Linear("logistic", num_features=10, num_classes=3)
    losses = {
        "River": np.array(river_losses(*data)),
        "ConvgAdam": rr.run(rr.convg_adam(0.1), model, data).losses,
    }
    worst = rr.window_regret(list(losses.values()), model, data, window=1000).worst
    for index, name in enumerate(losses):
        bounds = f"{worst.lower[index]:.1f} to {worst.upper[index]:.1f}"
        print(f"{name}: worst regret {bounds}, from sample {worst.start[index]}")


if __name__ == "__main__":
    app.run(main)
