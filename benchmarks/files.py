"""Times the LIBSVM reader beside scikit-learn's, and shows that length costs no memory."""

import pathlib
import shutil
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from absl import app, flags
from sklearn import datasets

import rolling_regret as rr
from benchmarks import peers
from experiments import common

_ROWS = flags.DEFINE_integer("rows", 60_000, "Rows of the shorter file.")
_FULL_SIZE = flags.DEFINE_bool("full_size", False, "Also run the paper's two largest streams.")
_TIME_READING = """
import pathlib, sys, time, rolling_regret as rr
start = time.perf_counter()
for chunk in rr.streams.read(sys.argv[1], num_features=784, classes=range(10), cache=False):
    pass
pathlib.Path(sys.argv[2]).write_text(str(time.perf_counter() - start))
"""


def _sum_features(stream: rr.streams.Stream) -> float:
    return sum(features.sum(axis=1).sum(dtype=np.float64) for features, _ in stream)


def _reading_rows(path: pathlib.Path) -> Iterator[common.Row]:
    def read_with_scikit_learn() -> float:
        features, _ = datasets.load_svmlight_file(path)
        return features.sum()

    def read_in_one_pass() -> float:
        stream = rr.streams.read(path, num_features=784, classes=tuple("0123456789"), cache=False)
        return _sum_features(stream)

    def read_twice() -> float:
        return _sum_features(rr.streams.read(path, cache=False))

    readers = {
        "scikit-learn": read_with_scikit_learn,
        "ours, one pass": read_in_one_pass,
        "ours, with a first pass and no cache": read_twice,
        "ours, parsed once for both passes": lambda: _sum_features(rr.streams.read(path)),
    }
    totals = {float(read()) for read in readers.values()}
    assert len(totals) == 1, "The readers disagree."
    times = common.race(readers, rounds=3)
    for name, seconds in times.items():
        yield name, f"{1e6 * seconds / _ROWS.value:.1f}", f"{times['scikit-learn'] / seconds:.1f}"


def _length_rows(path: pathlib.Path) -> Iterator[common.Row]:
    longer = path.with_name("longer.svm")
    timing = path.with_name("seconds")
    with longer.open("wb") as file:
        for _ in range(10):
            file.write(path.read_bytes())
    for copies, each in ((1, path), (10, longer)):
        cost = common.measure_process([sys.executable, "-c", _TIME_READING, str(each), str(timing)])
        seconds = float(timing.read_text())
        yield f"{copies * _ROWS.value:,}", f"{seconds:.2f}", f"{cost.megabytes:.0f}"


def _full_size_rows(folder: pathlib.Path) -> Iterator[common.Row]:
    for name, samples, steps in (
        ("mnist8m", 8_100_000, "0.001,0.063"),
        ("targeting", 1_589_113, "0.0001,0.095"),
    ):
        for limit in (samples // 10, samples):
            workdir = folder / f"{name}-{limit}"
            settings = common.config_flags({"step_sizes": steps, "data.limit": limit})
            config = f"--config={common.CONFIGS / name}.py"
            cost = common.measure_process(common.command(workdir, config, *settings))
            assert all(run.summary["samples"] == limit for run in rr.load(workdir).runs)
            shutil.rmtree(workdir)
            yield name, f"{limit:,}", f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}"


def main(_: Sequence[str]) -> None:
    """Prints the readers' speeds, and then time and memory at two lengths."""
    common.print_machine("pyarrow", "scikit-learn")
    with common.scratch() as folder:
        path = folder / "digits.svm"
        peers.write_digits(path, _ROWS.value)
        common.print_table(("reader", "µs per row", "times faster"), _reading_rows(path))
        common.print_table(("rows", "seconds", "peak MB"), _length_rows(path))
        if _FULL_SIZE.value:
            common.print_table(("config", "samples", "seconds", "peak MB"), _full_size_rows(folder))


if __name__ == "__main__":
    app.run(main)
