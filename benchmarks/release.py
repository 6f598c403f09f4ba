"""Compares this checkout's time and memory with another commit's, in one run.

The other commit is unpacked into a temporary folder. Each side runs in processes of its own, and
uses only public names. After one untimed run, which compiles the code, the two sides take turns,
so that a busy spell slows both alike. Each figure is the median of its turns.
"""

import compileall
import contextlib
import functools
import itertools
import os
import pathlib
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

import numpy as np
import pandas as pd
from absl import app, flags

from benchmarks import peers, release_jobs
from experiments import common

_COMMAND_JOBS = ("csv", "libsvm", "memory")
_ONLY = common.define_choices("only", [*release_jobs.JOBS, *_COMMAND_JOBS], "The jobs to run.")
_COMMIT = flags.DEFINE_string("commit", "17d5095", "The commit to compare with.")
_REPEATS = flags.DEFINE_integer(
    "repeats",
    3,
    "Turns of each command. Shorter jobs take five times as many, and memory a third as many.",
    lower_bound=1,
)
_SCALE = flags.DEFINE_float("scale", 1.0, "A factor on the length of every stream.")

_SHORT_TURNS_PER_REPEAT = 5
_REPEATS_PER_MEMORY_TURN = 3  # Peak memory hardly depends on the machine's load.
_MIN_ROWS = 2000  # Two of the default windows.
_CSV_ROWS = 10_000
_LIBSVM_ROWS = 20_000
_MEMORY_ROWS = (200_000, 1_000_000)
_SWEEP = {
    "learners": "ogd,convg_adam",
    "step_sizes": (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3),
    "model.loss": "hinge",
    "regret.enabled": False,
    "data.num_features": 784,
    "data.classes": tuple(range(10)),
}
_ONE_RUN = {"learners": "ogd", "step_sizes": 0.01, "regret.enabled": False}


class Checkout:
    """One side of the comparison: a copy of the package, with its own workdirs and caches."""

    def __init__(self, source: pathlib.Path, folder: pathlib.Path) -> None:
        folder.mkdir()
        compileall.compile_dir(source / "rolling_regret", quiet=1)  # As installing it would.
        self._source = source
        self._folder = folder
        self._environment = os.environ | {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(folder)}
        self._workdirs = (folder / f"out{count}" for count in itertools.count())
        self._worker: subprocess.Popen[str] | None = None

    def time_job(self, name: str) -> float:
        """Runs one of `release_jobs.JOBS` in this side's worker, and returns its milliseconds."""
        if self._worker is None:
            self._worker = self._start_worker()
        assert self._worker.stdout is not None
        print(name, file=self._worker.stdin, flush=True)
        answer = self._worker.stdout.readline()
        if not answer:
            errors = (self._folder / "errors").read_text()
            sys.exit(f"The job {name} failed in {self._source}:\n{errors}")
        return 1e3 * float(answer)

    def time_command(self, settings: dict[str, object]) -> float:
        """Runs the command in a new workdir, and returns its seconds."""
        return self._run_command(settings).seconds

    def measure_memory(self, settings: dict[str, object]) -> float:
        """Runs the command in a new workdir, and returns its peak memory in megabytes."""
        return self._run_command(settings).megabytes

    def close(self) -> None:
        """Ends the worker, if one was started."""
        if self._worker is not None:
            self._worker.communicate()

    def _run_command(self, settings: dict[str, object]) -> common.ProcessCost:
        # Without the readers' cache, every turn parses the file.
        arguments = common.config_flags(settings | {"data.cache": False})
        call = common.command(next(self._workdirs), *arguments)
        return common.measure_process(call, self._folder, self._environment)

    def _start_worker(self) -> subprocess.Popen[str]:
        calls = 1 + _SHORT_TURNS_PER_REPEAT * _REPEATS.value
        arguments = [str(self._source), str(_SCALE.value), str(calls)]
        with (self._folder / "errors").open("w") as errors:
            return subprocess.Popen(
                [sys.executable, "-P", release_jobs.__file__, *arguments],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )


def _unpack(commit: str, folder: pathlib.Path) -> None:
    """Writes the package, as it was at that commit, into a new folder."""
    call = ["git", "archive", commit, "rolling_regret"]
    archive = subprocess.run(call, cwd=common.ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"git cannot read --commit={commit}: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)


def _scale_rows(rows: int) -> int:
    return max(round(rows * _SCALE.value), _MIN_ROWS)


def _write_csv(path: pathlib.Path, rows: int) -> None:
    """Writes eight numbers and a category to a row, and two classes that depend on the numbers."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(rows, 8)).round(4)
    frame = pd.DataFrame(values).add_prefix("x")
    frame["kind"] = rng.choice(list("abc"), rows)
    frame["y"] = (values.sum(axis=1) + rng.logistic(size=rows) > 0).astype(int)
    frame.to_csv(path, index=False)


def _warm_up(sides: Sequence[Checkout], measure: Callable[[Checkout], float]) -> None:
    """Fills both sides' caches of compiled code. It is not timed, so they can run together."""
    with futures.ThreadPoolExecutor() as pool:
        list(pool.map(measure, sides))


def _compare(
    sides: Sequence[Checkout], measure: Callable[[Checkout], float], turns: int
) -> list[str]:
    """Returns the cells of a row: each side's median and range, and the ratio of the medians."""
    values: dict[Checkout, list[float]] = {side: [] for side in sides}
    order = list(sides)
    for _ in range(turns):
        for side in order:
            values[side].append(measure(side))
        order.reverse()  # Neither side always goes first.
    cells = [f"{statistics.median(x):.4g} ({min(x):.4g} to {max(x):.4g})" for x in values.values()]
    now, before = map(statistics.median, values.values())
    return [*cells, f"{now / before:.3f}"]


def _memory_rows(sides: Sequence[Checkout], folder: pathlib.Path) -> Iterator[common.Row]:
    path = folder / "long.csv"
    measure = functools.partial(Checkout.measure_memory, settings=_ONE_RUN | {"data.path": path})
    turns = max(_REPEATS.value // _REPEATS_PER_MEMORY_TURN, 1)
    for index, rows in enumerate(map(_scale_rows, _MEMORY_ROWS)):
        _write_csv(path, rows)
        if index == 0:
            _warm_up(sides, measure)
        yield "memory", f"peak MB, {rows:,} rows of CSV", *_compare(sides, measure, turns)


def _command_row(name: str, sides: Sequence[Checkout], folder: pathlib.Path) -> common.Row:
    settings: dict[str, object]
    if name == "csv":
        rows = _scale_rows(_CSV_ROWS)
        _write_csv(folder / "table.csv", rows)
        settings = {"data.path": folder / "table.csv"}
        title = f"s, the default command on {rows:,} rows"
    else:
        rows = _scale_rows(_LIBSVM_ROWS)
        peers.write_digits(folder / "digits.svm", rows)
        settings = _SWEEP | {"data.path": folder / "digits.svm"}
        title = f"s, a sweep of 16 runs on {rows:,} digits"
    measure = functools.partial(Checkout.time_command, settings=settings)
    _warm_up(sides, measure)
    return name, title, *_compare(sides, measure, _REPEATS.value)


def _job_row(name: str, sides: Sequence[Checkout]) -> common.Row:
    measure = functools.partial(Checkout.time_job, name=name)
    _warm_up(sides, measure)
    turns = _SHORT_TURNS_PER_REPEAT * _REPEATS.value
    return name, f"ms, {release_jobs.JOBS[name].title}", *_compare(sides, measure, turns)


def _rows(sides: Sequence[Checkout], folder: pathlib.Path) -> Iterator[common.Row]:
    for name in dict.fromkeys(_ONLY.value):
        if name == "memory":
            yield from _memory_rows(sides, folder)
        elif name in _COMMAND_JOBS:
            yield _command_row(name, sides, folder)
        else:
            yield _job_row(name, sides)


def main(_: Sequence[str]) -> None:
    """Prints one table, with a row for each job."""
    common.print_machine("pyarrow")
    with common.scratch() as folder:
        _unpack(_COMMIT.value, folder / "source")
        now = Checkout(common.ROOT, folder / "now")
        before = Checkout(folder / "source", folder / "before")
        with contextlib.closing(now), contextlib.closing(before):
            headings = ("job", "median (range) of", "this checkout", _COMMIT.value, "ratio")
            common.print_table(headings, _rows([now, before], folder))


if __name__ == "__main__":
    app.run(main)
