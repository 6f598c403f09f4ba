"""Other tools' linear learners, each at its best over a small grid, and the trivial baselines.

All are scored by `rr.Linear`'s logistic or squared loss, on each sample before it is learnt. The
rows already hold a constant, so the tools' own intercepts are off.
"""

import itertools
import math
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import optax
from scipy import sparse

import rolling_regret as rr
from experiments import common
from rolling_regret._core import chunks
from rolling_regret.optimizers import base

# Where a tool gives probabilities, one that was rounded to zero costs it a finite loss.
_LEAST_PROBABILITY = 1e-7
_RATES = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FACTORS = (0.1, 0.3, 1.0, 3.0, 10.0)
_RIVER_RATES = {"SGD": (0.01, 0.1, 1e-3), "Adam": (0.01, 0.1, 1e-3), "AdaGrad": (0.1, 1.0, 0.01)}
# Adam and AdaGrad move a weight by about the rate, and numbers can need far larger weights.
_RIVER_REGRESSION_RATES = (1.0, 10.0, 100.0)
_VOWPAL_OPTIONS = (
    *(f"-l {rate}" for rate in (0.05, 0.15, 0.5, 1.5, 5, 15, 50, 150, 500)),
    *(f"--sgd -l {rate}" for rate in (0.005, 0.05, 0.5, 5)),
    *(f"--sgd --power_t 0 -l {rate}" for rate in (0.001, 0.01, 0.1)),
    "--coin",
)


class Score(NamedTuple):
    """A mean progressive loss, and the learner and setting that had it."""

    loss: float
    learner: str


def mean_loss(losses: Any) -> float:
    """Infinite if the run diverged."""
    mean = float(np.mean(losses, dtype=np.float64))
    return mean if math.isfinite(mean) else math.inf


def _mechanic(s_init: float) -> optax.GradientTransformation:
    return optax.contrib.mechanize(optax.adam(1.0), s_init=s_init)


def best_of_optax(model: rr.Linear, data: chunks.Chunk, label_delay: int = 0) -> Score:
    """Schedule-free AdamW and Prodigy over their rates, and Mechanic over its first scale."""
    grids: dict[str, tuple[base.Factory, tuple[float, ...]]] = {
        "schedule-free": (optax.contrib.schedule_free_adamw, _RATES),
        "Mechanic": (_mechanic, (1e-8, 1e-6, 1e-4, 1e-2, 1.0)),
        "Prodigy": (optax.contrib.prodigy, _FACTORS),
    }
    scores = []
    for name, (factory, grid) in grids.items():
        for value in grid:
            result = rr.run(base.from_recipe(factory, value), model, data, label_delay=label_delay)
            scores.append(Score(mean_loss(result.losses), f"{name} {value:g}"))
    return min(scores)


def best_of_river(model: rr.Linear, data: chunks.Chunk) -> Score:
    """Its linear models with SGD, Adam and AdaGrad, and for numbers its Bayesian regression."""
    samples = list(zip(_as_dicts(data[0]), data[1].tolist(), strict=True))
    best = Score(math.inf, "none")
    for name, learner in _river_learners(model.num_classes):
        total = 0.0
        for row, label in samples:
            if model.classifies:
                total -= math.log(max(learner.predict_proba_one(row)[label], _LEAST_PROBABILITY))
            else:
                error = float(learner.predict_one(row)) - label
                total += error * error / 2
            if not total < best.loss * len(samples):  # It can no longer win, and River is slow.
                break
            learner.learn_one(row, label)
        else:
            best = Score(total / len(samples), name)
    return best


def _river_learners(classes: int | None) -> Iterator[tuple[str, Any]]:
    from river import linear_model, optim

    if classes is None:
        for alpha, smoothing in itertools.product((1.0, 1e-3, 1e-6), (None, 0.99, 0.999)):
            bayesian = linear_model.BayesianLinearRegression(alpha=alpha, smoothing=smoothing)
            yield f"Bayesian {alpha:g}, smoothing {smoothing}", bayesian
    for rule, rates in _RIVER_RATES.items():
        for rate in dict.fromkeys(rates if classes else rates + _RIVER_REGRESSION_RATES):
            optimizer = getattr(optim, rule)(rate)
            learner: Any
            if classes is None:
                learner = linear_model.LinearRegression(optimizer, intercept_lr=0.0)
            elif classes == 2:
                learner = linear_model.LogisticRegression(optimizer, intercept_lr=0.0)
            else:
                learner = linear_model.SoftmaxRegression(optimizer)
                for label in range(classes):  # Our learners know the classes from the start, too.
                    learner.weights[label] = learner.weights.default_factory()
            yield f"{rule} {rate:g}", learner


def best_of_vowpal(model: rr.Linear, data: chunks.Chunk) -> Score:
    """Its default adaptive rule and plain SGD over their rates, and coin betting."""
    labels = data[1]
    written = 2 * labels - 1 if model.num_classes == 2 else labels + model.classifies
    with common.scratch() as folder:
        with (folder / "samples").open("w") as file:
            for row, label in zip(_as_dicts(data[0]), written.tolist(), strict=True):
                file.write(f"{label} | {' '.join(f'{j}:{x:.8g}' for j, x in row.items())}\n")
        return min(
            Score(mean_loss(_vowpal_losses(folder, options, model.num_classes, labels)), options)
            for options in _VOWPAL_OPTIONS
        )


def _vowpal_losses(
    folder: pathlib.Path, options: str, classes: int | None, labels: np.ndarray
) -> np.ndarray:
    import vowpalwabbit

    output = folder / "predictions"
    arguments = ["--quiet", "--noconstant", "--data", str(folder / "samples"), "-p", str(output)]
    if classes:
        arguments += ["--loss_function", "logistic"]
    if classes and classes > 2:
        arguments += ["--oaa", str(classes), "--probabilities", "--indexing", "1"]
    workspace = vowpalwabbit.Workspace(arg_list=arguments + options.split())
    workspace.run_parser()
    workspace.finish()
    lines = output.read_text().splitlines()
    predicted = np.array([[float(x.rpartition(":")[2]) for x in line.split()] for line in lines])
    if classes is None:
        return np.square(predicted[:, 0] - labels) / 2
    if classes == 2:
        return np.logaddexp(0, -(2 * labels - 1) * predicted[:, 0])
    return -np.log(np.maximum(predicted[np.arange(len(labels)), labels], _LEAST_PROBABILITY))


def running_average(model: rr.Linear, labels: np.ndarray) -> float:
    """The mean loss of the earlier labels' mean, or of their frequencies with one added to each."""
    earlier = np.arange(len(labels))
    if model.num_classes is None:
        means = (np.cumsum(labels, dtype=np.float64) - labels) / np.maximum(earlier, 1)
        return mean_loss(np.square(labels - means) / 2)
    counts = np.cumsum(np.eye(model.num_classes)[labels], axis=0)[earlier, labels]
    return mean_loss(-np.log(counts / (earlier + model.num_classes)))


def last_label(labels: np.ndarray) -> float:
    """The mean squared loss of repeating the previous number, from zero."""
    return mean_loss(np.square(np.diff(labels, prepend=0)) / 2)


def _as_dicts(features: Any) -> Iterator[dict[int, float]]:
    rows = sparse.csr_array(features)
    for start, stop in itertools.pairwise(rows.indptr):
        columns, values = rows.indices[start:stop], rows.data[start:stop]
        yield dict(zip(columns.tolist(), values.tolist(), strict=True))
