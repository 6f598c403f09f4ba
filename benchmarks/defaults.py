"""With no key set: the winner beside our best, River and Vowpal Wabbit; and its recovery."""

import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from absl import app, flags

import rolling_regret as rr
from experiments import common
from rolling_regret.pipeline import scale as scaling
from rolling_regret.report import page

_SET = flags.DEFINE_enum("streams", "design", ["design", "held_out"], "Which half to run.")
_ROWS, _WILD = 10_000, 1e9
# Each stream's file or River's name for it, its label, and the columns to leave out.
_STREAMS: dict[str, dict[str, tuple[str, str | None, tuple[str, ...]]]] = {
    "design": {
        "Elec2": ("elec2.csv.gz", None, ()),
        "bike": ("bike_hourly.csv", "cnt", ("instant", "dteday", "casual", "registered")),
        "outdoor": ("drift/outdoor.csv.gz", None, ()),
        "flights": ("flights_log.csv.gz", "late", ("time", "monthly")),
        "Phishing": ("Phishing", None, ()),
        "TrumpApproval": ("TrumpApproval", None, ()),
    },
    "held_out": {
        "weather": ("weather.csv", None, ()),
        "census": (
            "census_log.parquet",
            "employed",
            ("id", "year", "prediction", "predicted_probability"),
        ),
        "keystroke": ("drift/keystroke.csv.gz", None, ()),
        "ImageSegments": ("ImageSegments", None, ()),
        "ChickWeights": ("ChickWeights", None, ()),
        "WaterFlow": ("WaterFlow", None, ("Time",)),
    },
}


def table_of(file: str, target: str | None, left_out: Sequence[str]) -> pd.DataFrame:
    """With the label last."""
    if "." in file:
        path = common.real_path("bike").parent / file
        frame = pd.read_parquet(path) if "parquet" in file else pd.read_csv(path)
    else:
        from river import datasets

        frame = pd.DataFrame([row | {"label": label} for row, label in getattr(datasets, file)()])
    frame = frame.drop(columns=list(left_out))
    target = target or frame.columns[-1]
    frame = frame[[*frame.columns.drop(target), target]].dropna(subset=target)[:_ROWS]
    return frame.reset_index(drop=True) if frame.columns[1:].size else frame.reset_index()


def _run(frame: pd.DataFrame, workdir: pathlib.Path, **keys: Any) -> Any:
    config = {"data.path": frame, "regret.enabled": False, "window": min(1000, len(frame) // 6)}
    with mock.patch.object(page, "write"):
        return rr.run_config(config | keys, workdir)


def _river(stream: rr.streams.Stream) -> float:
    from river import linear_model, preprocessing

    count, (features, labels), total = len(stream.classes or ()), stream.arrays(), 0.0
    kinds = {0: linear_model.LinearRegression, 2: linear_model.LogisticRegression}
    model: Any = preprocessing.StandardScaler() | kinds.get(count, linear_model.SoftmaxRegression)()
    for values, label in zip(features.tolist(), labels.tolist(), strict=True):
        row = dict(enumerate(values))
        if count:
            total -= math.log(max(model.predict_proba_one(row).get(label, 1 / count), 1e-15))
        else:
            total += np.square(model.predict_one(row) - label) / 2
        model.learn_one(row, label)
    return total / len(labels)


def _vowpal(stream: rr.streams.Stream) -> float:
    import vowpalwabbit

    count, (features, labels), total = len(stream.classes or ()), stream.arrays(), 0.0
    task = f"--oaa {count} --probabilities --loss_function logistic" if count else ""
    model = vowpalwabbit.Workspace(f"--quiet {task}")
    for values, label in zip(features.tolist(), labels.tolist(), strict=True):
        line = "| " + " ".join(f"f{place}:{x}" for place, x in enumerate(values) if x)
        found: Any = model.predict(line)
        total += -math.log(max(found[label], 1e-15)) if count else (found - label) ** 2 / 2
        model.learn(f"{label + bool(count)} {line}")
    return total / len(labels)


def _after_a_wild_value(frame: pd.DataFrame, column: str, clean: Any, workdir: pathlib.Path) -> str:
    """The winner's loss in the window that starts two windows later, over the clean run's."""
    window = clean.summary["window"]
    spoilt = frame.astype({column: float})
    spoilt.loc[2 * window, column] = _WILD
    curves = (run.curve() for run in (_run(spoilt, workdir).best, clean))
    wild, usual = (x["window_loss"][np.searchsorted(x["start"], 4 * window)] for x in curves)
    return f"{wild / usual:.3f}"


def _rows(folder: pathlib.Path) -> Iterator[Sequence[str]]:
    for name, source in _STREAMS[_SET.value].items():
        frame, place = table_of(*source), folder / name
        winner = _run(frame, place / "default").best
        found: dict[float, str] = {}
        for scale in scaling.SCALES:
            keys = {"data.scale": scale, "learners": "ogd,convg_adam,auto,kalman,self_tuning"}
            runs = _run(frame, place / scale, **keys).runs
            found |= {(x.summary["mean_loss"] or math.inf): f"{x.learner}, {scale}" for x in runs}
        stream, ours = rr.streams.read(frame), winner.summary["mean_loss"]
        columns = frame.select_dtypes("number").columns[0], frame.columns[-1]
        wild = [
            _after_a_wild_value(frame, x, winner, place / f"wild {x}")
            for x in columns[: 1 + (not winner.classes)]
        ]
        best = f"{ours / min(found):.3f} ({found[min(found)]})"
        with np.errstate(all="ignore"):
            peers = f"{_river(stream):.4g}", f"{_vowpal(stream):.4g}"
        yield name, f"{ours:.4g} ({winner.learner})", best, *peers, "; ".join(wild)


def main(_: Sequence[str]) -> None:
    common.print_machine("river", "vowpalwabbit")
    with common.scratch() as folder:
        headings = "stream", "mean loss", "over our best", "River", "Vowpal Wabbit", "after 1e9"
        common.print_table(headings, _rows(folder))


if __name__ == "__main__":
    app.run(main)
