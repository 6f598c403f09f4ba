"""Times the regret curve of every length, beside all the windows of one length."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from absl import app, flags

import rolling_regret as rr
from experiments import common

_ROWS = flags.DEFINE_integer("rows", 20_000, "The rows of a generated stream.")
_ONLY = flags.DEFINE_string("only", None, "Find just this loss's curve, to measure the process.")
_WINDOW = 1000
_WIDTH = 10
_L2 = 1e-3
_LOSSES = ("squared", "logistic")


class Case(NamedTuple):
    """A run's losses, with its model and its data: the first arguments of both functions."""

    losses: np.ndarray
    model: rr.Linear
    data: common.Data


def _run_ogd(data: common.Data) -> Case:
    features, labels = data
    if labels.dtype.kind == "f":
        model = rr.Linear("squared", features.shape[1], l2=_L2)
    else:
        model = rr.Linear("logistic", features.shape[1], 2, _L2)
    return Case(rr.run(rr.ogd(0.02), model, data).losses, model, data)


def _generate(loss: str, rows: int, concepts: int) -> Case:
    """Makes a stream whose true weights jump at random times, so that it has so many concepts."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, _WIDTH)).astype(np.float32)
    features[:, 0] = 1
    truths = rng.normal(size=(concepts, _WIDTH))[np.sort(rng.integers(concepts, size=rows))]
    scores = np.sum(features * truths, axis=1) * 2 / _WIDTH**0.5
    if loss == "squared":
        return _run_ogd((features, scores + rng.normal(size=rows)))
    return _run_ogd((features, (scores + rng.logistic(size=rows) > 0).astype(int)))


def _compare(name: str, case: Case) -> common.Row:
    curve = rr.regret_curve(*case)
    rr.window_regret(*case, _WINDOW, every_window=True)
    times = common.race(
        {
            "all": lambda: rr.regret_curve(*case),
            "one": lambda: rr.window_regret(*case, _WINDOW, every_window=True),
        },
        rounds=2,
    )
    return (
        name,
        case.model.loss_name,
        f"{len(case.losses):,}",
        f"{curve.converged.mean():.1%}",
        f"{times['all']:.2f}",
        f"{times['one']:.3f}",
        f"{times['all'] / times['one']:.1f}",
    )


def _generated_rows() -> Iterator[common.Row]:
    for loss in _LOSSES:
        yield _compare("stationary", _generate(loss, _ROWS.value, concepts=1))
        yield _compare("drifting", _generate(loss, _ROWS.value, concepts=8))


def _real_rows() -> Iterator[common.Row]:
    for name in ("Elec2", "bike"):
        yield _compare(name, _run_ogd(common.real_arrays(name)))


def _growth_rows() -> Iterator[common.Row]:
    """Measures a fresh process for each length, of which the second call is timed."""
    for loss in _LOSSES:
        costs = []
        for rows in (_ROWS.value, 10 * _ROWS.value):
            with common.scratch() as folder:
                arguments = [f"--only={loss}", f"--rows={rows}", f"--out={folder}"]
                process = common.measure_process([sys.executable, "-m", __spec__.name, *arguments])
                costs.append(process._replace(seconds=float((folder / "seconds").read_text())))
        short, long = costs
        times = f"{short.seconds:.2f}; {long.seconds:.2f}"
        memory = f"{short.megabytes:.0f}; {long.megabytes:.0f}"
        yield loss, times, f"{long.seconds / short.seconds:.1f}", memory


def _time_one_curve(loss: str) -> None:
    case = _generate(loss, _ROWS.value, concepts=8)
    rr.regret_curve(*case)
    seconds = common.seconds(lambda: rr.regret_curve(*case))
    with open(f"{common.OUT.value}/seconds", "w") as file:
        file.write(str(seconds))


_HEADINGS = ("stream", "loss", "rows", "within 1%", "all lengths, s", "one length, s", "ratio")
_TABLES = {
    "generated": common.PrintedTable(_HEADINGS, _generated_rows),
    "real": common.PrintedTable(_HEADINGS, _real_rows),
    "growth": common.PrintedTable(
        ("ten times the rows", "seconds", "ratio", "peak MB"), _growth_rows
    ),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    if _ONLY.value:
        _time_one_curve(_ONLY.value)
        return
    common.print_machine()
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
