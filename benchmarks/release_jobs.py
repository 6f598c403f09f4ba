"""The jobs that `release.py` times inside a process, and the worker that runs them.

The worker runs under either version of the package. So this file uses only public names, and
imports nothing else from the project.
"""

import contextlib
import functools
import itertools
import pathlib
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

import rolling_regret as rr

_TRAINING_ROWS = 1500
_EVENTS = 256
_WINDOW = 1000
_RICH_KEYS = {
    "data.time": "when",
    "data.calendar": "hour",
    "data.lags": "1,24h",
    "data.scale": "robust",
}

Work: TypeAlias = Callable[[], object]


class JobSize(NamedTuple):
    """A factor on the lengths of streams, and the number of times that a job will be called."""

    scale: float
    calls: int

    def rows(self, full_size: int) -> int:
        """Scales a number of rows, but keeps more than one window."""
        return max(round(full_size * self.scale), _WINDOW + 100)


class TimedJob(NamedTuple):
    """A job's description, and the function that does its untimed part and returns the rest."""

    title: str
    prepare: Callable[[JobSize], Work]


def _random_table(rows: int) -> pd.DataFrame:
    values = np.random.default_rng(0).normal(size=(rows, 21)).round(5)
    return pd.DataFrame(values).add_prefix("x").rename(columns={"x20": "y"})


def _prepare_dense_scan(size: JobSize) -> Work:
    data = rr.streams.generate("digits").take(size.rows(30_000)).arrays()
    return lambda: rr.run(rr.convg_adam(0.003), rr.Linear("hinge", 784, 10), data)


def _prepare_sparse_scan(size: JobSize) -> Work:
    data = rr.streams.generate("targeting").take(size.rows(50_000)).arrays()
    return lambda: rr.run(rr.convg_adam(0.05), rr.Linear("hinge", 13_346, 3), data)


def _prepare_events(size: JobSize, rich: bool) -> Work:
    """Trains on a table's first rows. Each call then plays the next rows through `Live`."""
    frame = _random_table(_TRAINING_ROWS + size.calls * _EVENTS)
    config = {
        "data.target": "y",
        "data.scale": "maxabs",
        "learners": "ogd",
        "step_sizes": 0.001,
        "regret.enabled": False,
    }
    if rich:
        frame["when"] = pd.date_range("2024", periods=len(frame), freq="h")
        frame["x3"] = np.nan
        frame.loc[0, "x3"] = 1
        config |= _RICH_KEYS
    config["data.path"] = frame[:_TRAINING_ROWS]
    live = rr.run_config(config, "rich" if rich else "plain").best.live()
    rows = iter(frame[_TRAINING_ROWS:].to_dict("records"))

    def play() -> None:
        for row in itertools.islice(rows, _EVENTS):
            live.predict_one(row)
            live.learn_one(row, row["y"])

    return play


def _prepare_reading(size: JobSize, path: str) -> Work:
    frame = _random_table(size.rows(100_000))
    if path.endswith(".csv"):
        frame["kind"] = np.random.default_rng(0).choice(list("abc"), len(frame))
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    return lambda: sum(len(labels) for _, labels in rr.streams.read(path, target="y", cache=False))


def _prepare_regret(size: JobSize, loss: str, every_window: bool) -> Work:
    data = rr.streams.generate("abrupt_classes").take(size.rows(12_000)).arrays()
    model = rr.Linear(loss, num_features=10, num_classes=3, l2=1e-3)
    losses = rr.run(rr.ogd(0.03), model, data).losses
    return lambda: rr.window_regret(losses, model, data, _WINDOW, every_window=every_window)


JOBS = {
    "dense": TimedJob("a scan of digits", _prepare_dense_scan),
    "sparse": TimedJob("a scan of sparse rows", _prepare_sparse_scan),
    "event": TimedJob(f"{_EVENTS} plain events", functools.partial(_prepare_events, rich=False)),
    "rich_event": TimedJob(
        f"{_EVENTS} events with a gap, lags and the hour",
        functools.partial(_prepare_events, rich=True),
    ),
    "read_csv": TimedJob("reading CSV", functools.partial(_prepare_reading, path="table.csv")),
    "read_parquet": TimedJob(
        "reading Parquet", functools.partial(_prepare_reading, path="table.parquet")
    ),
    "worst_window": TimedJob(
        "the worst window's regret, hinge",
        functools.partial(_prepare_regret, loss="hinge", every_window=False),
    ),
    "every_window": TimedJob(
        "every window's regret, logistic",
        functools.partial(_prepare_regret, loss="logistic", every_window=True),
    ),
}


def serve(source: pathlib.Path, size: JobSize) -> None:
    """Runs each job that is named on a line of the input, and answers with its seconds."""
    if not pathlib.Path(rr.__file__).resolve().is_relative_to(source.resolve()):
        sys.exit(f"The package was imported from {rr.__file__}, and not from {source}.")
    ready: dict[str, Work] = {}
    for line in sys.stdin:
        name = line.strip()
        with contextlib.redirect_stdout(sys.stderr):  # The output is for the answers alone.
            if name not in ready:
                ready[name] = JOBS[name].prepare(size)
            start = time.perf_counter()
            ready[name]()
            elapsed = time.perf_counter() - start
        print(elapsed, flush=True)


if __name__ == "__main__":
    _, checkout, scale, calls = sys.argv
    serve(pathlib.Path(checkout), JobSize(float(scale), int(calls)))
