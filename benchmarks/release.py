"""Times this checkout beside another, which take turns in processes of their own."""

import contextlib
import functools
import itertools
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags

import rolling_regret as rr

_RELEASE = flags.DEFINE_string("release", None, "A checkout of the version to compare with.")
_JOBS = flags.DEFINE_string("jobs", "", "Only the jobs with this in their names.")
_ROUNDS, _ROWS, _EVENTS = 15, 1500, 256
_RICH = {"data.time": "when", "data.calendar": "hour", "data.lags": "1,24h", "data.scale": "robust"}


def _events(frame: pd.DataFrame, name: str, keys: dict[str, str]) -> Callable[[], object]:
    config: dict[str, Any] = {"data.path": frame[:_ROWS], "data.target": "y"}
    config |= {"learners": "ogd", "step_sizes": 0.001, "data.scale": "maxabs"} | keys
    config |= {"regret.enabled": False}
    live = rr.run_config(config, f"{name} {os.getpid()}").best.live()
    rows = iter(frame[_ROWS:].to_dict("records"))

    def play() -> None:
        for row in itertools.islice(rows, _EVENTS):
            live.predict_one(row)
            live.learn_one(row, row["y"])

    return play


def _jobs() -> dict[str, Callable[[], object]]:
    """Only by public names, so that any version can run them."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(100_000, 21)).round(5)).add_prefix("x")
    frame = frame.rename(columns={"x20": "y"})
    if not os.path.exists("table.csv"):
        frame.assign(kind=rng.choice(list("abc"), len(frame))).to_csv("table.csv", index=False)
        frame.to_parquet("table.parquet")
    plain = frame[: _ROWS + _ROUNDS * _EVENTS]
    rich = plain.assign(when=pd.date_range("2024", periods=len(plain), freq="h"), x3=np.nan)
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
        f"{_EVENTS} plain events": _events(plain, "plain", {}),
        "with a gap, lags, the hour and robust": _events(rich, "rich", _RICH),
        "dense scan": lambda: rr.run(rr.convg_adam(0.003), rr.Linear("hinge", 784, 10), digits),
        "sparse scan": lambda: rr.run(rr.convg_adam(0.05), rr.Linear("hinge", 13_346, 3), wide),
        "reading CSV": functools.partial(read, "table.csv"),
        "reading Parquet": functools.partial(read, "table.parquet"),
        "the worst window, hinge": lambda: regret(hinge),
        "every window, logistic": lambda: regret(logistic, every_window=True),
    }


def _serve() -> None:
    """Names the jobs, and then does each that it is asked for."""
    jobs = _jobs()
    print(json.dumps(list(jobs)), flush=True)
    for name in sys.stdin:
        jobs[name.strip()]()
        print(flush=True)


def main(_: Sequence[str]) -> None:
    if _RELEASE.value is None:
        return _serve()
    from experiments import common

    def started(checkout: pathlib.Path) -> Any:
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        call = [sys.executable, __file__]
        process = subprocess.Popen(call, cwd=folder, env=environment, text=True, **pipes)
        return stack.enter_context(process)

    def ask(process: Any, name: str) -> None:
        print(name, file=process.stdin, flush=True)
        assert process.stdout.readline(), process.stderr.read()

    def row(name: str) -> Sequence[str]:
        times = common.race({x: functools.partial(ask, y, name) for x, y in both.items()}, _ROUNDS)
        now, before = times.values()
        return name, f"{1e3 * now:.1f}", f"{1e3 * before:.1f}", f"{now / before:.2f}"

    common.print_machine("pyarrow")
    with common.scratch() as folder, contextlib.ExitStack() as stack:
        both = {}
        for checkout in (common.CONFIGS.parent, pathlib.Path(_RELEASE.value)):
            both[str(checkout)] = process = started(checkout)
            names = json.loads(process.stdout.readline())
        common.print_table(
            ("job", "ms", "the release's ms", "ratio"),
            map(row, (x for x in names if _JOBS.value in x)),
        )


if __name__ == "__main__":
    app.run(main)
