"""Files that grow night by night, beside fresh runs of the whole; and the cost of one night."""

import pathlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from absl import app, flags

from experiments import common
from rolling_regret.experiment.results import Results

_FILES = flags.DEFINE_integer("files", 20, "The number of files that grow.")
_ROWS = flags.DEFINE_integer("rows", 1_000_000, "The rows of the file whose night is timed.")
_LENGTH = 4000
_NIGHTS = 5  # After the first.
_SHOPS = 8
_LEARNER = {"learners": "auto", "regret.enabled": False}

# The file's content once it has so many rows, and the keys to run it with.
Growing = tuple[Callable[[int], pd.DataFrame], dict[str, object]]


def _make_rows(rng: np.random.Generator, count: int, late: int) -> pd.DataFrame:
    """Makes a table in which a third region appears from row `late` on."""
    frame = pd.DataFrame(rng.normal(size=(count, 3)).round(4), columns=["a", "b", "c"])
    is_new = (frame.index >= late) & (rng.random(count) < 0.1)
    frame["region"] = np.where(is_new, "west", rng.choice(["north", "south"], count))
    frame["y"] = (2 * frame.a - frame.b + 3 * is_new + rng.normal(size=count)).round(4)
    return frame


def _make_table(rng: np.random.Generator) -> Growing:
    return _make_rows(rng, _LENGTH, late=int(rng.integers(_LENGTH))).head, _LEARNER


def _make_series(rng: np.random.Generator) -> Growing:
    times = pd.date_range("2025-01-01", periods=_LENGTH, freq="h")
    values = 50 + 20 * np.sin(times.hour / 24 * 2 * np.pi) - 15 * (times.weekday > 4)
    frame = pd.DataFrame({"t": times, "y": rng.normal(values, 3).round(2)})
    return frame.head, _LEARNER | {"data.time": "t"}


def _make_panel(rng: np.random.Generator) -> Growing:
    days, shops = np.divmod(np.arange(_LENGTH), _SHOPS)
    levels = rng.uniform(20, 200, _SHOPS)[shops] * rng.uniform(0.5, 1.5, 7)[days % 7]
    frame = pd.DataFrame({"t": pd.to_datetime(days, unit="D", origin="2024-01-01")})
    frame["shop"] = [f"shop {number}" for number in shops]
    frame["y"] = rng.normal(levels, 4).round(2)
    return frame.head, _LEARNER | {"data.time": "t", "data.series": "shop"}


def _make_log(rng: np.random.Generator) -> Growing:
    """Makes a log with late labels. Its model is wrong in the new region, if that ever appears."""
    frame = _make_rows(rng, _LENGTH, late=int(rng.choice([_LENGTH // 2, _LENGTH])))
    frame["p"] = (2 * frame.a - frame.b).round(4)
    frame["t"] = pd.date_range("2025-01-01", periods=_LENGTH, freq="h")
    hours = np.where(rng.random(_LENGTH) < 0.005, 1000, rng.integers(1, 48, _LENGTH))
    frame["known"] = frame.t + pd.to_timedelta(hours, "h")

    def cut(rows: int) -> pd.DataFrame:
        head = frame.head(rows)
        is_known = head.known <= head.t.max()
        return head.assign(known=head.known.where(is_known), y=head.y.where(is_known))

    columns = {"target": "y", "time": "t", "logged": "p", "label_time": "known"}
    return cut, {"learners": ""} | {f"data.{key}": name for key, name in columns.items()}


_KINDS = {"table": _make_table, "series": _make_series, "panel": _make_panel, "log": _make_log}


def _late_loss(results: Results) -> float:
    """Gives the mean loss of the windows that start in the last half."""
    curve = results.runs[0].curve()
    is_late = curve["start"] >= results.runs[0].summary["samples"] / 2
    return float(curve["window_loss"][is_late].mean())


def _verdict(results: Results) -> str:
    return results.runs[0].summary.get("audit", {}).get("verdict", "")


def _growth_rows() -> Iterator[common.Row]:
    restarts = 0
    for seed in range(_FILES.value):
        rng = np.random.default_rng(seed)
        kind = list(_KINDS)[seed % len(_KINDS)]
        cut, keys = _KINDS[kind](rng)
        first = int(np.exp(rng.uniform(np.log(100), np.log(_LENGTH / 2))))
        lengths = [first, *np.sort(rng.integers(first + 1, _LENGTH, _NIGHTS - 1)), _LENGTH]
        with common.scratch() as folder:
            keys = keys | {"data.path": folder / "data.csv"}
            resumed = 0
            for length in lengths:
                cut(length).to_csv(folder / "data.csv", index=False)
                nightly = common.run_without_report(keys, folder / "nightly")
                resumed += bool(nightly.summary["resumed_at"])
            fresh = common.run_without_report(keys, folder / "fresh")
            ratio = _late_loss(nightly) / _late_loss(fresh)
        restarts += _NIGHTS - resumed
        again = f"{_NIGHTS - resumed} of {_NIGHTS}"
        yield kind, f"{first:,}", f"{ratio:.4f}", _verdict(nightly), _verdict(fresh), again
    yield "all", "", "", "", "", f"{restarts / (_NIGHTS * _FILES.value):.0%}"


def _time_command(workdir: pathlib.Path, path: pathlib.Path) -> float:
    return common.measure_command(workdir, {"data.path": path}).seconds


def _cost_rows() -> Iterator[common.Row]:
    rows = _ROWS.value
    frame = _make_rows(np.random.default_rng(0), rows + rows // 100, late=0)
    with common.scratch() as folder:
        path = folder / "data.csv"
        frame[:rows].to_csv(path, index=False)
        _time_command(folder / "nightly", path)
        frame[rows:].to_csv(path, index=False, header=False, mode="a")
        night = _time_command(folder / "nightly", path)
        fresh = _time_command(folder / "fresh", path)
    yield f"{rows:,}", f"{night:.1f}", f"{fresh:.1f}", f"{night / fresh:.2f}"


_TABLES = {
    "growth": common.PrintedTable(
        ("file", "first rows", "loss over fresh", "verdict", "fresh verdict", "started again"),
        _growth_rows,
    ),
    "cost": common.PrintedTable(
        ("rows", "seconds for 1% more", "seconds afresh", "ratio"), _cost_rows
    ),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine()
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
