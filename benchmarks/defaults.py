"""The command with no key set, beside our best setting, River and Vowpal Wabbit.

It also measures how well the winner recovers from one outlier.
"""

import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import rolling_regret as rr
from benchmarks import sources
from benchmarks.sources import TableSource
from experiments import common
from rolling_regret.experiment.results import Results, Run

_STREAMS = {
    "design": {
        "Elec2": TableSource("elec2.csv.gz"),
        "bike": sources.BIKE,
        "outdoor": TableSource("drift/outdoor.csv.gz"),
        "flights": TableSource("flights_log.csv.gz", "late", ("time", "monthly")),
        "Phishing": TableSource("Phishing"),
        "TrumpApproval": TableSource("TrumpApproval"),
    },
    "held_out": {
        "weather": TableSource("weather.csv"),
        "census": sources.CENSUS,
        "keystroke": TableSource("drift/keystroke.csv.gz"),
        "ImageSegments": TableSource("ImageSegments"),
        "ChickWeights": TableSource("ChickWeights"),
        "WaterFlow": TableSource("WaterFlow", left_out=("Time",)),
    },
}
_SET = flags.DEFINE_enum("streams", "design", list(_STREAMS), "Which half to run.")
_SCALES = ("none", "peak", "maxabs", "standard", "robust")
_LEARNERS = "ogd,convg_adam,auto,kalman,self_tuning"
_OUTLIER = 1e9
_MIN_PROBABILITY = 1e-15  # So that a probability of zero costs a finite loss.


def _run(frame: pd.DataFrame, workdir: pathlib.Path, **keys: object) -> Results:
    config = {"data.path": frame, "regret.enabled": False, "window": min(1000, len(frame) // 6)}
    return common.run_without_report(config | keys, workdir)


def _best_in_hindsight(frame: pd.DataFrame, folder: pathlib.Path) -> tuple[float, str]:
    """Returns the least mean loss of any learner under any scaling, and which those were."""
    settings = {}
    for scale in _SCALES:
        for run in _run(frame, folder / scale, **{"data.scale": scale}, learners=_LEARNERS).runs:
            settings[run.summary["mean_loss"] or math.inf] = f"{run.learner}, {scale}"
    return min(settings.items())


def _river_loss(stream: rr.streams.Stream) -> float:
    """Returns the mean progressive loss of River's linear model, behind its standard scaler."""
    from river import linear_model, preprocessing

    classes = len(stream.classes or ())
    kinds = {0: linear_model.LinearRegression, 2: linear_model.LogisticRegression}
    learner = kinds.get(classes, linear_model.SoftmaxRegression)()
    model: Any = preprocessing.StandardScaler() | learner
    features, labels = stream.arrays()
    total = 0.0
    for values, label in zip(features.tolist(), labels.tolist(), strict=True):
        row = dict(enumerate(values))
        if classes:
            probability = model.predict_proba_one(row).get(label, 1 / classes)
            total -= math.log(max(probability, _MIN_PROBABILITY))
        else:
            total += np.square(model.predict_one(row) - label) / 2
        model.learn_one(row, label)
    return total / len(labels)


def _vowpal_loss(stream: rr.streams.Stream) -> float:
    """Returns the mean progressive loss of Vowpal Wabbit's defaults."""
    import vowpalwabbit

    classes = len(stream.classes or ())
    options = "--quiet"
    if classes:
        options += f" --oaa {classes} --probabilities --loss_function logistic"
    model: Any = vowpalwabbit.Workspace(options)
    features, labels = stream.arrays()
    total = 0.0
    for values, label in zip(features.tolist(), labels.tolist(), strict=True):
        line = "| " + " ".join(f"f{index}:{value}" for index, value in enumerate(values) if value)
        prediction = model.predict(line)
        if classes:
            total -= math.log(max(prediction[label], _MIN_PROBABILITY))
            model.learn(f"{label + 1} {line}")
        else:
            total += (prediction - label) ** 2 / 2
            model.learn(f"{label} {line}")
    return total / len(labels)


def _window_loss(run: Run, start: int) -> float:
    curve = run.curve()
    return curve["window_loss"][np.searchsorted(curve["start"], start)]


def _loss_after_outlier(
    frame: pd.DataFrame, column: str, clean: Run, workdir: pathlib.Path
) -> float:
    """Returns the winner's window loss two windows after an outlier, over the clean run's."""
    window = clean.summary["window"]
    with_outlier = frame.astype({column: float})
    with_outlier.loc[2 * window, column] = _OUTLIER
    winner = _run(with_outlier, workdir).best
    return _window_loss(winner, 4 * window) / _window_loss(clean, 4 * window)


def _row(frame: pd.DataFrame, folder: pathlib.Path) -> Iterator[str]:
    winner = _run(frame, folder / "default").best
    ours = winner.summary["mean_loss"]
    yield f"{ours:.4g} ({winner.learner})"

    best, setting = _best_in_hindsight(frame, folder)
    yield f"{ours / best:.3f} ({setting})"

    stream = rr.streams.read(frame)
    with np.errstate(all="ignore"):
        peers = [_river_loss(stream), _vowpal_loss(stream)]
    yield from (f"{loss:.4g}" for loss in peers)

    columns = [frame.select_dtypes("number").columns[0]]
    if stream.classes is None:
        columns.append(frame.columns[-1])
    ratios = [_loss_after_outlier(frame, x, winner, folder / f"outlier in {x}") for x in columns]
    yield "; ".join(f"{ratio:.3f}" for ratio in ratios)


def main(_: Sequence[str]) -> None:
    """Prints one table, with a row for each stream."""
    common.print_machine("river", "vowpalwabbit")
    headings = ("stream", "mean loss", "over our best", "River", "Vowpal Wabbit", "after 1e9")
    with common.scratch() as folder:
        tables = _STREAMS[_SET.value]
        rows = ((name, *_row(source.load(), folder / name)) for name, source in tables.items())
        common.print_table(headings, rows)


if __name__ == "__main__":
    app.run(main)
