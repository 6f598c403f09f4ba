"""The ensemble beside River's adaptive random forest and nearest neighbours, on 10,000 rows each.

Its settings were chosen on the design streams. All get the same rows, scaled as the command does.
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from river import forest, neighbors
from river.datasets import synth

import rolling_regret as rr
from benchmarks import defaults
from experiments import common

_SETS = flags.DEFINE_list("sets", ["design", "held_out", "numbers"], "Which sets to run.")
_ROWS, _NEIGHBOURS = 10_000, 200
_CENSUS = ("id", "year", "prediction", "predicted_probability")
# A file or River's name for it, its label, and the columns to leave out; or one of River's
# generators.
_STREAMS: dict[str, dict[str, Any]] = {
    "design": {
        "Elec2": ("elec2.csv.gz", None, ()),
        "weather": ("weather.csv", None, ()),
        "chessboard": ("drift/chessboard.csv.gz", None, ()),
        "outdoor": ("drift/outdoor.csv.gz", None, ()),
        "moving squares": ("drift/moving_squares.csv.gz", None, ()),
        "Bananas": ("Bananas", None, ()),
        "Phishing": ("Phishing", None, ()),
        "ImageSegments": ("ImageSegments", None, ()),
    },
    "held_out": {
        "census": ("census_log.parquet", "employed", _CENSUS),
        "Agrawal": lambda: synth.Agrawal(classification_function=2, seed=1),
        "SEA": lambda: synth.SEA(noise=0.1, seed=1),
        "hyperplane": lambda: synth.Hyperplane(seed=1, mag_change=0.01),
        "LED": lambda: synth.LEDDrift(seed=1, noise_percentage=0.1, irrelevant_features=True),
        "drifting RBF": lambda: synth.RandomRBFDrift(1, 1, 4, change_speed=0.001),
        "sine": lambda: synth.Sine(classification_function=2, seed=1),
        "waveform": lambda: synth.Waveform(seed=1),
    },
    "numbers": {
        "bike": ("bike_hourly.csv", "cnt", ("instant", "dteday", "casual", "registered")),
        "TrumpApproval": ("TrumpApproval", None, ()),
        "ChickWeights": ("ChickWeights", None, ()),
        "Friedman": lambda: synth.Friedman(seed=1),
        "Friedman, drifting": lambda: synth.FriedmanDrift("gra", (3000, 6000), seed=1),
        "planes": lambda: synth.Planes2D(seed=1),
    },
}


def _table(source: Any) -> pd.DataFrame:
    if not callable(source):
        return defaults.table_of(*source)
    rows = itertools.islice(source(), _ROWS)
    return pd.DataFrame([row | {"label": label} for row, label in rows]).rename(columns=str)


def _river(model: Any, data: Any) -> tuple[np.ndarray, float]:
    """Its predictions, and the seconds."""
    predictions, began = [], time.perf_counter()
    for values, label in zip(data[0][:, :-1].tolist(), data[1].tolist(), strict=True):
        predictions.append(model.predict_one(row := dict(enumerate(values))) or 0)
        model.learn_one(row, label)
    return np.array(predictions), time.perf_counter() - began


def _rows(streams: dict[str, Any], classifies: bool) -> Iterator[Sequence[object]]:
    for name, source in streams.items():
        stream = rr.streams.read(_table(source), classify=classifies).scaled("peak")
        data, classes = stream.arrays(), len(stream.classes or ()) or None
        optimizer, model = rr.ensemble(stream.num_features, classes)
        ours = functools.partial(rr.run, optimizer, model, data)
        trees, seconds = _river(
            (forest.ARFClassifier if classes else forest.ARFRegressor)(seed=1), data
        )
        nearest = neighbors.KNNClassifier if classes else neighbors.KNNRegressor
        each = [
            ours().predictions,
            trees,
            _river(nearest(engine=neighbors.LazySearch(_NEIGHBOURS)), data)[0],
            rr.run(rr.auto(), model.head, data).predictions,
            np.append(0, data[1][:-1]),
        ]
        if classes:
            scores = [f"{100 * np.mean(x == data[1]):.1f}" for x in each]
        else:
            scores = [f"{np.sqrt(np.mean((x - data[1]) ** 2)):.4g}" for x in each]
        yield name, *scores, f"{common.seconds(ours) / seconds:.2f}"


def main(_: Sequence[str]) -> None:
    common.print_machine("river")
    for name in _SETS.value:
        title = f"{name}, {'RMSE' if name == 'numbers' else 'accuracy, %'}"
        headings = (
            title,
            "ensemble",
            "forest",
            "neighbours",
            "auto",
            "last label",
            "time / forest's",
        )
        common.print_table(headings, _rows(_STREAMS[name], name != "numbers"))


if __name__ == "__main__":
    app.run(main)
