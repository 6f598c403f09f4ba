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
from numpy.typing import ArrayLike
from scipy import sparse

import rolling_regret as rr
from experiments import common
from rolling_regret.optimizers import base

# Where a tool gives probabilities, one that was rounded to zero costs it a finite loss.
_MIN_PROBABILITY = 1e-7
_RATES = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FACTORS = (0.1, 0.3, 1.0, 3.0, 10.0)
_RIVER_RATES: dict[str, tuple[float, ...]] = {
    "SGD": (0.01, 0.1, 1e-3),
    "Adam": (0.01, 0.1, 1e-3),
    "AdaGrad": (0.1, 1.0, 0.01),
}
# Adam and AdaGrad move a weight by about the rate, and numbers can need far larger weights.
_RIVER_REGRESSION_RATES = (1.0, 10.0, 100.0)
_VOWPAL_OPTIONS = (
    *(f"-l {rate}" for rate in (0.05, 0.15, 0.5, 1.5, 5, 15, 50, 150, 500)),
    *(f"--sgd -l {rate}" for rate in (0.005, 0.05, 0.5, 5)),
    *(f"--sgd --power_t 0 -l {rate}" for rate in (0.001, 0.01, 0.1)),
    "--coin",
)


class BestSetting(NamedTuple):
    """A mean progressive loss, and the learner and setting that had it."""

    loss: float
    learner: str


def mean_loss(losses: ArrayLike) -> float:
    """Returns the mean of the losses, which is infinite if the run diverged."""
    mean = float(np.mean(np.asarray(losses), dtype=np.float64))
    return mean if math.isfinite(mean) else math.inf


def _mechanic(s_init: float) -> optax.GradientTransformation:
    return optax.contrib.mechanize(optax.adam(1.0), s_init=s_init)


def best_of_optax(model: rr.Linear, data: common.Data, label_delay: int = 0) -> BestSetting:
    """Tunes the rates of schedule-free AdamW and Prodigy, and Mechanic's first scale."""
    grids: dict[str, tuple[base.Factory, tuple[float, ...]]] = {
        "schedule-free": (optax.contrib.schedule_free_adamw, _RATES),
        "Mechanic": (_mechanic, (1e-8, 1e-6, 1e-4, 1e-2, 1.0)),
        "Prodigy": (optax.contrib.prodigy, _FACTORS),
    }
    scores = []
    for name, (factory, grid) in grids.items():
        for value in grid:
            result = rr.run(base.from_recipe(factory, value), model, data, label_delay=label_delay)
            scores.append(BestSetting(mean_loss(result.losses), f"{name} {value:g}"))
    return min(scores)


def best_of_river(model: rr.Linear, data: common.Data) -> BestSetting:
    """Tunes River's linear models with SGD, Adam and AdaGrad, and its Bayesian regression."""
    features, labels = data
    samples = list(zip(_as_dicts(features), labels.tolist(), strict=True))
    best = BestSetting(math.inf, "none")
    for name, learner in _river_learners(model.num_classes):
        total = 0.0
        for row, label in samples:
            if model.classifies:
                total -= math.log(max(learner.predict_proba_one(row)[label], _MIN_PROBABILITY))
            else:
                error = float(learner.predict_one(row)) - label
                total += error * error / 2
            if not total < best.loss * len(samples):  # It can no longer win, and River is slow.
                break
            learner.learn_one(row, label)
        else:
            best = BestSetting(total / len(samples), name)
    return best


def _river_learners(classes: int | None) -> Iterator[tuple[str, Any]]:
    """Yields each new learner to try, after its name."""
    from river import linear_model, optim

    if classes is None:
        for alpha, smoothing in itertools.product((1.0, 1e-3, 1e-6), (None, 0.99, 0.999)):
            bayesian = linear_model.BayesianLinearRegression(alpha=alpha, smoothing=smoothing)
            yield f"Bayesian {alpha:g}, smoothing {smoothing}", bayesian
    for rule, rates in _RIVER_RATES.items():
        if classes is None:
            rates += _RIVER_REGRESSION_RATES
        for rate in dict.fromkeys(rates):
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


def best_of_vowpal(model: rr.Linear, data: common.Data) -> BestSetting:
    """Tunes Vowpal Wabbit's default adaptive rule and plain SGD, and tries its coin betting."""
    features, labels = data
    if model.num_classes is None:
        written = labels
    elif model.num_classes == 2:
        written = 2 * labels - 1
    else:
        written = labels + 1
    with common.scratch() as folder:
        with (folder / "samples").open("w") as file:
            for row, label in zip(_as_dicts(features), written.tolist(), strict=True):
                file.write(f"{label} | {' '.join(f'{j}:{x:.8g}' for j, x in row.items())}\n")
        return min(
            BestSetting(
                mean_loss(_vowpal_losses(folder, options, model.num_classes, labels)), options
            )
            for options in _VOWPAL_OPTIONS
        )


def _vowpal_losses(
    folder: pathlib.Path, options: str, classes: int | None, labels: np.ndarray
) -> np.ndarray:
    """Runs Vowpal Wabbit on the folder's samples, and scores each of its predictions."""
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
    return -np.log(np.maximum(predicted[np.arange(len(labels)), labels], _MIN_PROBABILITY))


def running_average_loss(model: rr.Linear, labels: np.ndarray) -> float:
    """Scores the earlier labels' mean, or their frequencies with one added to each count."""
    earlier = np.arange(len(labels))
    if model.num_classes is None:
        means = (np.cumsum(labels, dtype=np.float64) - labels) / np.maximum(earlier, 1)
        return mean_loss(np.square(labels - means) / 2)
    counts = np.cumsum(np.eye(model.num_classes)[labels], axis=0)[earlier, labels]
    return mean_loss(-np.log(counts / (earlier + model.num_classes)))


def last_label_loss(labels: np.ndarray) -> float:
    """Scores repeating the previous number, from zero."""
    return mean_loss(np.square(np.diff(labels, prepend=0)) / 2)


def _as_dicts(features: np.ndarray) -> Iterator[dict[int, float]]:
    rows = sparse.csr_array(features)
    for start, stop in itertools.pairwise(rows.indptr):
        columns = rows.indices[start:stop]
        values = rows.data[start:stop]
        yield dict(zip(columns.tolist(), values.tolist(), strict=True))
