"""Times this checkout beside another, which take turns in processes of their own."""

import functools
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import rolling_regret as rr

_RELEASE = flags.DEFINE_string("release", None, "A checkout of the version to compare with.")
_ROUNDS, _EVENTS = 3, 3000
_RICH = {"data.time": "when", "data.calendar": "hour", "data.lags": "1,24h", "data.scale": "robust"}


def _events(frame: pd.DataFrame, name: str, keys: dict[str, str]) -> Callable[[], object]:
    config: dict[str, Any] = {"data.path": frame, "data.target": "y", "regret.enabled": False}
    config |= {"learners": "ogd", "step_sizes": 0.001, "data.scale": "maxabs"} | keys
    live, rows = (
        rr.run_config(config, f"{name} {os.getpid()}").best.live(),
        frame.to_dict("records"),
    )

    def play() -> None:
        for row in rows:
            live.predict_one(row)
            live.learn_one(row, row["y"])

    return play


def _jobs() -> dict[str, Callable[[], object]]:
    """Only by public names, so that any version can run them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200_000, 21)).round(5)).add_prefix("x")
    frame = frame.rename(columns={"x20": "y"})
    if not os.path.exists("table.csv"):
        frame.assign(kind=rng.choice(list("abc"), len(frame))).to_csv("table.csv", index=False)
        frame.to_parquet("table.parquet")
    plain = frame[:_EVENTS]
    rich = plain.assign(when=pd.date_range("2024", periods=_EVENTS, freq="h"), x3=np.nan)
    rich.loc[0, "x3"] = 1
    digits = rr.streams.generate("digits").take(30_000).arrays()
    wide = rr.streams.generate("targeting").take(50_000).arrays()
    drift = rr.streams.generate("abrupt_classes").take(12_000).arrays()
    hinge, logistic = (
        rr.Linear(x, 10, int(drift[1].max()) + 1, 1e-3) for x in ("hinge", "logistic")
    )
    losses = {model: rr.run(rr.ogd(0.03), model, drift).losses for model in (hinge, logistic)}

    def read(path: str) -> int:
        return sum(len(chunk[1]) for chunk in rr.streams.read(path, target="y", cache=False))

    def regret(model: rr.Linear, **more: bool) -> object:
        return rr.window_regret(losses[model], model, drift, 1000, **more)  # type: ignore[arg-type]

    return {
        "a plain event": _events(plain, "plain", {}),
        "an event with a gap, lags, the hour and robust": _events(rich, "rich", _RICH),
        "dense scan": lambda: rr.run(rr.convg_adam(0.003), rr.Linear("hinge", 784, 10), digits),
        "sparse scan": lambda: rr.run(rr.convg_adam(0.05), rr.Linear("hinge", 13_346, 3), wide),
        "reading CSV": functools.partial(read, "table.csv"),
        "reading Parquet": functools.partial(read, "table.parquet"),
        "the worst window, hinge": lambda: regret(hinge),
        "every window, logistic": lambda: regret(logistic, every_window=True),
    }


def _least_seconds(job: Callable[[], object]) -> float:
    """The first call compiles. A job of seconds is repeated less."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < 1.5 and len(times) < 10):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def main(_: Sequence[str]) -> None:
    if _RELEASE.value is None:
        print(json.dumps({name: _least_seconds(job) for name, job in _jobs().items()}))
        return
    from experiments import common

    checkouts = [pathlib.Path(__file__).parent.parent, pathlib.Path(_RELEASE.value).resolve()]
    with common.scratch() as folder:
        call = functools.partial(subprocess.run, cwd=folder, capture_output=True, check=True)
        outputs = [
            call([sys.executable, __file__], env=os.environ | {"PYTHONPATH": str(checkout)}).stdout
            for checkout in checkouts * _ROUNDS
        ]
    rounds = pd.DataFrame(map(json.loads, outputs))
    now, before = rounds[::2].min(), rounds[1::2].min()
    common.print_machine("pyarrow")
    common.print_table(
        ("job", "ms", "the release's ms", "ratio"),
        (
            (x, f"{1e3 * now[x]:.0f}", f"{1e3 * before[x]:.0f}", f"{now[x] / before[x]:.2f}")
            for x in rounds
        ),
    )


if __name__ == "__main__":
    app.run(main)
