"""Times the LIBSVM reader beside scikit-learn's, and shows that length costs no memory."""

import pathlib
import shutil
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from absl import app, flags
from sklearn import datasets

import rolling_regret as rr
from experiments import common

_ROWS = flags.DEFINE_integer("rows", 60_000, "Rows of the usual file.")
_FULL_SIZE = flags.DEFINE_bool("full_size", False, "Also run the paper's two largest streams.")
_READ = (
    "import sys, time, rolling_regret as rr; start = time.perf_counter();"
    "rows = sum(len(y) for _, y in rr.streams.read(sys.argv[1], num_features=784,"
    " classes=range(10), cache=False));"
    "open(sys.argv[2], 'w').write(str(time.perf_counter() - start))"
)


def write_digits(path: pathlib.Path, rows: int) -> None:
    """In MNIST's LIBSVM form: whole numbers from 0 to 255, and indices from 1."""
    pixels, labels = rr.streams.generate("digits").take(rows).arrays()
    datasets.dump_svmlight_file(
        np.rint(255 * pixels).astype(int), labels, str(path), zero_based=False
    )


def _reading_rows(path: pathlib.Path) -> Iterator[Sequence[str]]:
    def total(**options: object) -> float:
        stream = rr.streams.read(path, **options)  # type: ignore[arg-type]
        return sum(features.sum(axis=1).sum(dtype=np.float64) for features, _ in stream)

    readers = {
        "scikit-learn": lambda: datasets.load_svmlight_file(path)[0].sum(),
        "ours, one pass": lambda: total(num_features=784, classes=range(10), cache=False),
        "ours, with a first pass and no cache": lambda: total(cache=False),
        "ours, parsed once for both passes": total,
    }
    assert len({float(read()) for read in readers.values()}) == 1
    times = common.race(dict(readers), rounds=3)
    for name, seconds in times.items():
        yield name, f"{1e6 * seconds / _ROWS.value:.1f}", f"{times['scikit-learn'] / seconds:.1f}"


def _length_rows(path: pathlib.Path) -> Iterator[Sequence[str]]:
    longer, timing = path.with_name("longer.svm"), path.with_name("seconds")
    with longer.open("wb") as file:
        for _ in range(10):
            file.write(path.read_bytes())
    for factor, each in ((1, path), (10, longer)):
        _, peak = common.measured_process([sys.executable, "-c", _READ, str(each), str(timing)])
        yield f"{factor * _ROWS.value:,}", f"{float(timing.read_text()):.2f}", f"{peak:.0f}"


def _full_size_rows(folder: pathlib.Path) -> Iterator[Sequence[str]]:
    for name, samples, steps in (
        ("mnist8m", 8_100_000, "0.001,0.063"),
        ("targeting", 1_589_113, "0.0001,0.095"),
    ):
        for limit in (samples // 10, samples):
            workdir = folder / f"{name}-{limit}"
            settings = common.config_flags({"step_sizes": steps, "data.limit": limit})
            config = f"--config={common.CONFIGS / name}.py"
            seconds, peak = common.measured_process(common.command(workdir, config, *settings))
            assert all(run.summary["samples"] == limit for run in rr.load(workdir).runs)
            shutil.rmtree(workdir)
            yield name, f"{limit:,}", f"{seconds:.0f}", f"{peak:.0f}"


def main(_: Sequence[str]) -> None:
    common.print_machine("pyarrow", "scikit-learn")
    with common.scratch() as folder:
        path = folder / "digits.svm"
        write_digits(path, _ROWS.value)
        common.print_table(("reader", "µs per row", "times faster"), _reading_rows(path))
        common.print_table(("rows", "seconds", "peak MB"), _length_rows(path))
        if _FULL_SIZE.value:
            common.print_table(("config", "samples", "seconds", "peak MB"), _full_size_rows(folder))


if __name__ == "__main__":
    app.run(main)
