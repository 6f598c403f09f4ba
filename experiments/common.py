"""What the experiments and the benchmarks share: flags, real streams, timing and output."""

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
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from unittest import mock

import jax
import numpy as np
import optax
from absl import flags
from numpy.typing import ArrayLike

import rolling_regret as rr
from rolling_regret._core import machine
from rolling_regret.cli import flags as command_flags
from rolling_regret.experiment.results import Results
from rolling_regret.report import page, style
from rolling_regret.workdir import reader

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUT = flags.DEFINE_string("out", "out/experiments", "The folder for figures and workdirs.")
DATA = flags.DEFINE_string("data", None, "The folder of real streams; see docs/benchmarks.md.")
ROOT = pathlib.Path(__file__).resolve().parent.parent
CONFIGS = ROOT / "configs"
STEP_SIZES = rr.default_config().step_sizes

logging.getLogger("jax").setLevel(logging.WARNING)  # absl would show its search for a TPU.

Data: TypeAlias = tuple[np.ndarray, np.ndarray]  # Features and labels.
Row: TypeAlias = Sequence[object]  # The cells of one line of a table.

# A child's peak memory starts at its parent's size, so this small process stands between them.
_MEMORY_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class RealStream(NamedTuple):
    """A public data set's file, how to read it, and the window to judge it by."""

    file: str
    options: dict[str, Any]
    window: int = 1000


class Tuning(NamedTuple):
    """The best step size of a grid, and the worst window loss that it has."""

    loss: float
    step_size: float


class ProcessCost(NamedTuple):
    """A whole process's time, and its peak memory."""

    seconds: float
    megabytes: float


class PrintedTable(NamedTuple):
    """A table's headings, and the function that measures its rows."""

    headings: Sequence[str]
    rows: Callable[[], Iterable[Row]]


REAL_STREAMS = {
    "MNIST": RealStream("mnist/train-images-idx3-ubyte.gz", {}),
    "Elec2": RealStream("elec2.csv.gz", {}),
    "Elec2, shuffled": RealStream("elec2.csv.gz", {"shuffle": True}),
    "weather": RealStream("weather.csv", {}),
    "bike": RealStream(
        "bike_hourly.csv", {"ignore": ("instant", "dteday", "casual", "registered")}
    ),
    "MSLR": RealStream("mslr_train_5k.txt.xz", {"classes": tuple("01234")}),
    "RCV1": RealStream("rcv1_1500.svm.bz2", {}),
    "yeast": RealStream("yeast_multilabel.svm.gz", {"target": 1}, window=300),
}


# Flags and configs.


def define_choices(name: str, choices: Iterable[str], text: str) -> flags.FlagHolder:
    """Defines a flag that takes a list of some of the choices, and all of them by default."""
    known = list(choices)
    flag = flags.DEFINE_list(name, known, text, module_name=sys.argv[0])
    flags.register_validator(flag, set(known).issuperset, f"Choose from {known}.")
    return flag


def run_program(main: Callable[[str | None, dict[str, object]], None]) -> None:
    """Calls `main` with the values of `--config` and `--config.KEY`, as the command reads them."""

    def program(given: command_flags.ConfigFlags) -> None:
        try:
            main(given.file_name, given.overrides)
        except rr.InputError as error:
            raise rr.InputError(str(error).replace("--workdir", "--out")) from error

    command_flags.run(program, sys.argv)


def workdir(name: str) -> pathlib.Path:
    """Returns the workdir of that name in `--out`."""
    return pathlib.Path(OUT.value, name)


def run_without_report(config: Mapping[str, object], folder: pathlib.Path) -> Results:
    """Calls `rr.run_config`, but does not spend time on drawing the report."""
    with mock.patch.object(page, "write"):
        return rr.run_config(dict(config), folder)


def check_one_step_size(results: reader.StoredResults) -> None:
    """Refuses results with several step sizes, for a figure that has one line per learner."""
    if len(results.config["config"]["step_sizes"]) > 1:
        raise rr.InputError(f"This figure shows one step size. {results.workdir} has them all.")


def setting(results: reader.StoredResults, run: reader.StoredRun, key: str) -> Any:
    """Returns the value that a dotted key had in one run: the sweep's, or else the config's."""
    overrides = run.summary["overrides"]
    if key in overrides:
        return overrides[key]
    value = results.config["config"]
    for name in key.split("."):
        value = value[name]
    return value


# Real streams.


def data_file(name: str) -> pathlib.Path:
    """Returns the path of a file in `--data`, or exits if that flag is missing."""
    if DATA.value is None:
        sys.exit("This needs --data, the folder of real streams. See docs/benchmarks.md.")
    return pathlib.Path(DATA.value, name)


def real_path(name: str) -> pathlib.Path:
    """Returns the path of one of `REAL_STREAMS`."""
    return data_file(REAL_STREAMS[name].file)


def real_stream(name: str) -> rr.streams.Stream:
    """Opens one of `REAL_STREAMS`, unscaled."""
    return rr.streams.read(real_path(name), **REAL_STREAMS[name].options)


def river_stream(name: str) -> rr.streams.Stream:
    """Opens one of the data sets that come with River, unscaled."""
    from river import datasets

    dataset = getattr(datasets, name)()
    rows, targets = zip(*dataset, strict=True)
    features = np.array([[row[key] for key in rows[0]] for row in rows], np.float32)
    if dataset.task == datasets.base.REG:
        classes = None
        labels = np.array(targets, np.float32)
    else:
        names, indices = np.unique(targets, return_inverse=True)
        classes = tuple(map(str, names))
        labels = indices.astype(np.int32)

    def chunks_from(start: int) -> Iterator[Data]:
        yield features[start:], labels[start:]

    return rr.streams.Stream(name, features.shape[1], classes, len(labels), chunks_from)


def real_arrays(name: str) -> Data:
    """Loads MNIST divided by 255, or another stream as the command scales it, with an intercept."""
    if name != "MNIST":
        return real_stream(name).scaled().arrays()
    pixels, labels = real_stream(name).arrays()
    return pixels / np.float32(255), labels


# Losses and their growth.


def linear_model(data: Data, l2: float = 0.0) -> rr.Linear:
    """Makes a model with the hinge loss for classes, or the squared loss for numbers."""
    features, labels = data
    if labels.dtype.kind == "f":
        return rr.Linear("squared", features.shape[1], l2=l2)
    return rr.Linear("hinge", features.shape[1], int(labels.max()) + 1, l2)


def worst_loss(
    optimizer: optax.GradientTransformation, data: Data, window: int, l2: float = 0.0
) -> float:
    """Runs a linear model, and returns its worst window's loss: infinite if it diverges."""
    losses = rr.run(optimizer, linear_model(data, l2), data).losses.astype(np.float64)
    worst = rr.window_sums(losses, window).max()
    return float(np.nan_to_num(worst, nan=np.inf, posinf=np.inf))


def tune_step_size(
    rule: Callable[[float], optax.GradientTransformation], data: Data, window: int, l2: float = 0.0
) -> Tuning:
    """Finds which of the default step sizes gives a rule the least worst window loss."""
    return min(Tuning(worst_loss(rule(step), data, window, l2), step) for step in STEP_SIZES)


def slope(x: ArrayLike, y: ArrayLike) -> float:
    """Returns the slope of the least-squares line of log y against log x."""
    gradient, _ = np.polyfit(np.log(x), np.log(y), 1)
    return float(gradient)


# Timing.


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Calls a function so many times, and returns the least time that a call took."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def race(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Returns each function's least time. They take turns, so a busy spell slows all alike."""
    best = dict.fromkeys(functions, np.inf)
    for _ in range(rounds):
        for name, function in functions.items():
            best[name] = min(best[name], seconds(function))
    return best


@contextlib.contextmanager
def scratch() -> Iterator[pathlib.Path]:
    """Makes a temporary folder, which also holds the readers' cache while it lasts."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, XDG_CACHE_HOME=name):
        yield pathlib.Path(name)


def command(workdir: pathlib.Path, *arguments: str) -> list[str]:
    """Returns the argument list that runs the command in a new process."""
    return [sys.executable, "-m", "rolling_regret", f"--workdir={workdir}", *arguments]


def config_flags(settings: Mapping[str, object]) -> list[str]:
    """Writes dotted keys and their values as the command's flags."""
    return [f"--config.{key}={value}" for key, value in settings.items()]


def measure_process(
    arguments: Sequence[str],
    cwd: pathlib.Path | None = None,
    env: Mapping[str, str] | None = None,
) -> ProcessCost:
    """Runs a process and returns its cost. If it fails, this program exits with its errors."""
    call = [sys.executable, "-c", _MEMORY_WATCHER, *arguments]
    start = time.perf_counter()
    done = subprocess.run(call, capture_output=True, cwd=cwd, env=env)
    elapsed = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr.decode())
    units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e3
    return ProcessCost(elapsed, int(done.stdout) / units_per_megabyte)


def measure_command(workdir: pathlib.Path, settings: Mapping[str, object]) -> ProcessCost:
    """Runs the command with these keys in a new process, and returns its cost."""
    return measure_process(command(workdir, *config_flags(settings)))


# Output.


def print_table(headings: Sequence[str], rows: Iterable[Row]) -> None:
    """Prints a Markdown table, each row as soon as it is measured."""
    print("\n| " + " | ".join(headings) + " |")
    print("|" + "---|" * len(headings))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_tables(tables: Mapping[str, PrintedTable], names: Iterable[str]) -> None:
    """Measures and prints the tables of those names."""
    for name in names:
        print_table(tables[name].headings, tables[name].rows())


def _processor_name() -> str:
    listing = pathlib.Path("/proc/cpuinfo")
    if listing.exists():
        for line in listing.read_text().splitlines():
            key, _, value = line.partition(":")
            if key.startswith("model name"):
                return value.strip()
    return platform.machine()


def print_machine(*libraries: str) -> None:
    """Prints the hardware, and the versions of Python, JAX and these libraries."""
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", *libraries)]
    device = jax.devices()[0].device_kind
    print(f"{_processor_name()}, {machine.usable_cores()} cores, JAX on {device}")
    print(f"Python {platform.python_version()}, {', '.join(versions)}")


def save(figure: "Figure", name: str) -> None:
    """Writes a figure to `--out` as PNG and PDF. Call it inside the report's style."""
    folder = pathlib.Path(OUT.value)
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("png", "pdf"):
        (folder / f"{name}.{kind}").write_bytes(style.render(figure, kind))
    print(f"\nFigure: {folder / name}.png")
