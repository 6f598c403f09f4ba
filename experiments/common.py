"""What the programs share: flags, real streams, timing, and output."""

import contextlib
import importlib.metadata
import logging
import os
import pathlib
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from absl import flags

import rolling_regret as rr
from rolling_regret._core import chunks, machine
from rolling_regret.cli import flags as command_flags
from rolling_regret.report import style
from rolling_regret.workdir import stored

OUT = flags.DEFINE_string("out", "out/experiments", "The folder for figures and workdirs.")
DATA = flags.DEFINE_string("data", None, "The folder of real streams; see docs/benchmarks.md.")
CONFIGS = pathlib.Path(__file__).parent.parent / "configs"
logging.getLogger("jax").setLevel(logging.WARNING)  # absl would show its search for a TPU.
STEP_SIZES = rr.default_config().step_sizes


class RealStream(NamedTuple):
    """A public data set's file, how to read it, and the window to judge it by."""

    file: str
    options: dict[str, Any]
    window: int = 1000


REAL_STREAMS = {
    "MNIST": RealStream("mnist/train-images-idx3-ubyte.gz", {}),
    "Elec2": RealStream("elec2.csv.gz", {}),
    "Elec2, shuffled": RealStream("elec2.csv.gz", {"shuffle": True}),
    "weather": RealStream("weather.csv", {}),
    "bike": RealStream(
        "bike_hourly.csv", {"ignore": ("instant", "dteday", "casual", "registered")}
    ),
    "MSLR": RealStream("mslr_train_5k.txt.xz", {}),
    "RCV1": RealStream("rcv1_1500.svm.bz2", {}),
    "yeast": RealStream("yeast_multilabel.svm.gz", {"target": 1}, window=300),
}


def run_program(main: Callable[[str | None, dict[str, Any]], None]) -> None:
    """Calls `main` with the values of `--config` and `--config.KEY`, as the command reads them."""

    def program(given: command_flags.ConfigFlags) -> None:
        try:
            main(given.file_name, given.overrides)
        except rr.InputError as error:
            raise rr.InputError(str(error).replace("--workdir", "--out")) from error

    command_flags.run(program, sys.argv)


def workdir(name: str) -> pathlib.Path:
    return pathlib.Path(OUT.value, name)


def check_one_step_size(results: stored.Results) -> None:
    """For figures with one line per learner."""
    if len(results.config["config"]["step_sizes"]) > 1:
        raise rr.InputError(f"This figure shows one step size. {results.workdir} has them all.")


def setting(results: stored.Results, run: stored.StoredRun, key: str) -> Any:
    """The value that a dotted key had in one run: the sweep's, or else the config's."""
    section, _, name = key.rpartition(".")
    config = results.config["config"]
    return run.summary["overrides"].get(key, (config[section] if section else config)[name])


def real_path(name: str) -> pathlib.Path:
    if DATA.value is None:
        sys.exit("This needs --data, the folder of real streams. See docs/benchmarks.md.")
    return pathlib.Path(DATA.value, REAL_STREAMS[name].file)


def real_stream(name: str) -> rr.streams.Stream:
    """Unscaled."""
    return rr.streams.read(real_path(name), **REAL_STREAMS[name].options)


def river_stream(name: str) -> rr.streams.Stream:
    """One of the data sets that come with River, unscaled."""
    from river import datasets

    dataset = getattr(datasets, name)()
    rows, targets = zip(*dataset, strict=True)
    features = np.array([[row[key] for key in rows[0]] for row in rows], np.float32)
    if dataset.task == datasets.base.REG:
        classes, labels = None, np.array(targets, np.float32)
    else:
        names, numbers = np.unique(targets, return_inverse=True)
        classes, labels = tuple(map(str, names)), numbers.astype(np.int32)

    def chunks_from(start: int) -> Iterator[chunks.Chunk]:
        yield features[start:], labels[start:]

    return rr.streams.Stream(name, features.shape[1], classes, len(labels), chunks_from)


def real_arrays(name: str) -> chunks.Chunk:
    """MNIST divided by 255; the others as the command scales them, with an intercept."""
    if name != "MNIST":
        return real_stream(name).scaled().arrays()
    pixels, labels = real_stream(name).arrays()
    return pixels / np.float32(255), labels


def linear_model(data: chunks.Chunk, l2: float = 0.0) -> rr.Linear:
    """The hinge loss for classes, and the squared loss for numbers."""
    features, labels = data
    if labels.dtype.kind == "f":
        return rr.Linear("squared", features.shape[1], l2=l2)
    return rr.Linear("hinge", features.shape[1], int(labels.max()) + 1, l2)


def worst_loss(optimizer: Any, data: chunks.Chunk, window: int, l2: float = 0.0) -> float:
    """Infinite if the run diverges."""
    losses = rr.run(optimizer, linear_model(data, l2), data).losses.astype(np.float64)
    return float(np.nan_to_num(rr.window_sums(losses, window).max(), nan=np.inf, posinf=np.inf))


def tuned(rule: Any, data: chunks.Chunk, window: int, l2: float = 0.0) -> tuple[float, float]:
    """The least worst window loss over the default step sizes, and its step size."""
    return min((worst_loss(rule(step), data, window, l2), step) for step in STEP_SIZES)


def slope(x: Sequence[float], y: Any) -> float:
    """Of the least-squares line through the logarithms."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """The least time of some calls."""
    return race({"": function}, repeats)[""]


def race(functions: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each function's least time. They take turns, so that a busy spell slows them all alike."""
    best = dict.fromkeys(functions, np.inf)
    for _ in range(rounds):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


@contextlib.contextmanager
def scratch() -> Iterator[pathlib.Path]:
    """A temporary folder, which also holds the readers' cache."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, XDG_CACHE_HOME=name):
        yield pathlib.Path(name)


def command(workdir: pathlib.Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "rolling_regret", f"--workdir={workdir}", *arguments]


def config_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]


def measured_process(arguments: Sequence[str]) -> tuple[float, float]:
    """A process's seconds, and its peak memory in megabytes."""
    # A child's peak starts at its parent's size, so a small process stands between.
    watcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", watcher, *arguments], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, int(done.stdout) / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, row by row."""
    print("\n| " + " | ".join(headings) + " |\n|" + "---|" * len(headings))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_machine(*libraries: str) -> None:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", *libraries))
    processor, listing = platform.machine(), pathlib.Path("/proc/cpuinfo")
    if listing.exists():
        names = (line for line in listing.read_text().splitlines() if line.startswith("model name"))
        processor = next(names, f":{processor}").split(":")[1].strip()
    print(f"{processor}, {machine.usable_cores()} cores, JAX on {jax.devices()[0].device_kind}")
    print(f"Python {platform.python_version()}, {', '.join(versions)}")


def save(figure: Any, name: str) -> None:
    """As PNG and PDF. Call it inside `style.applied()`."""
    folder = pathlib.Path(OUT.value)
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf"):
        (folder / f"{name}.{kind}").write_bytes(style.rendered(figure, kind))
    print(f"\nFigure: {folder / name}.png")
