"""The ensemble beside River's adaptive random forest and nearest neighbours, on 10,000 rows each.

Its settings were chosen on the design streams. All get the same rows, scaled as the command does.
"""

import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app
from river import datasets, forest, neighbors
from river.datasets import synth

import rolling_regret as rr
from benchmarks import sources
from benchmarks.sources import TableSource
from experiments import common

_STREAMS: dict[str, dict[str, TableSource | datasets.base.Dataset]] = {
    "design": {
        "Elec2": TableSource("elec2.csv.gz"),
        "weather": TableSource("weather.csv"),
        "chessboard": TableSource("drift/chessboard.csv.gz"),
        "outdoor": TableSource("drift/outdoor.csv.gz"),
        "moving squares": TableSource("drift/moving_squares.csv.gz"),
        "Bananas": TableSource("Bananas"),
        "Phishing": TableSource("Phishing"),
        "ImageSegments": TableSource("ImageSegments"),
    },
    "held_out": {
        "census": sources.CENSUS,
        "Agrawal": synth.Agrawal(classification_function=2, seed=1),
        "SEA": synth.SEA(noise=0.1, seed=1),
        "hyperplane": synth.Hyperplane(seed=1, mag_change=0.01),
        "LED": synth.LEDDrift(seed=1, noise_percentage=0.1, irrelevant_features=True),
        "drifting RBF": synth.RandomRBFDrift(1, 1, 4, change_speed=0.001),
        "sine": synth.Sine(classification_function=2, seed=1),
        "waveform": synth.Waveform(seed=1),
    },
    "numbers": {
        "bike": sources.BIKE,
        "TrumpApproval": TableSource("TrumpApproval"),
        "ChickWeights": TableSource("ChickWeights"),
        "Friedman": synth.Friedman(seed=1),
        "Friedman, drifting": synth.FriedmanDrift("gra", (3000, 6000), seed=1),
        "planes": synth.Planes2D(seed=1),
    },
}
_SETS = common.define_choices("sets", _STREAMS, "Which sets to run.")
_NEIGHBOUR_WINDOW = 200  # The latest rows, among which neighbours are sought.


def _load(source: TableSource | datasets.base.Dataset) -> pd.DataFrame:
    if isinstance(source, TableSource):
        return source.load()
    rows = itertools.islice(source, sources.ROWS)
    return pd.DataFrame([row | {"label": label} for row, label in rows]).rename(columns=str)


def _run_river(model: Any, data: common.Data) -> tuple[np.ndarray, float]:
    """Returns a River model's progressive predictions, and the seconds that they took."""
    features, labels = data
    predictions = []
    start = time.perf_counter()
    without_intercept = features[:, :-1]
    for values, label in zip(without_intercept.tolist(), labels.tolist(), strict=True):
        row = dict(enumerate(values))
        predictions.append(model.predict_one(row) or 0)
        model.learn_one(row, label)
    return np.array(predictions), time.perf_counter() - start


def _score(predictions: np.ndarray, labels: np.ndarray, classifies: bool) -> str:
    """Formats the accuracy in percent, or the RMSE."""
    if classifies:
        return f"{100 * np.mean(predictions == labels):.1f}"
    return f"{np.sqrt(np.mean((predictions - labels) ** 2)):.4g}"


def _row(frame: pd.DataFrame, classifies: bool) -> list[str]:
    stream = rr.streams.read(frame, classify=classifies).scaled("peak")
    data = stream.arrays()
    _, labels = data
    optimizer, model = rr.ensemble(stream.num_features, len(stream.classes or ()) or None)
    run_ensemble = functools.partial(rr.run, optimizer, model, data)
    trees = forest.ARFClassifier if classifies else forest.ARFRegressor
    nearest = neighbors.KNNClassifier if classifies else neighbors.KNNRegressor
    by_forest, forest_seconds = _run_river(trees(seed=1), data)
    by_neighbours, _ = _run_river(nearest(engine=neighbors.LazySearch(_NEIGHBOUR_WINDOW)), data)
    by_auto = rr.run(rr.auto(), model.head, data).predictions
    last_labels = np.append(0, labels[:-1])
    predictions = [run_ensemble().predictions, by_forest, by_neighbours, by_auto, last_labels]
    scores = [_score(np.asarray(each), labels, classifies) for each in predictions]
    return [*scores, f"{common.seconds(run_ensemble) / forest_seconds:.2f}"]


def main(_: Sequence[str]) -> None:
    """Prints a table for each set of streams."""
    common.print_machine("river")
    headings = ("ensemble", "forest", "neighbours", "auto", "last label", "time / forest's")
    for title in _SETS.value:
        classifies = title != "numbers"
        measure = "accuracy, %" if classifies else "RMSE"
        rows = ((name, *_row(_load(x), classifies)) for name, x in _STREAMS[title].items())
        common.print_table((f"{title}, {measure}", *headings), rows)


if __name__ == "__main__":
    app.run(main)
