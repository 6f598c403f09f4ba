"""Forecasts of real series, their intervals, and the cost of many series in one file.

The forecasts have only `data.time` set. The intervals are compared with those of adaptive conformal
inference (ACI).
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
from absl import app
from numpy.typing import ArrayLike
from river import datasets
from statsmodels import api

import rolling_regret as rr
from experiments import common

_WEEK = 168  # Hours.
_MISS_RATE = 0.1
_ACI_STEP = 0.005
_KEYS = {"data.time": "t", "regret.enabled": False}


def _bike() -> pd.DataFrame:
    frame = pd.read_csv(common.real_path("bike")).drop(columns=["instant", "casual", "registered"])
    times = pd.to_datetime(frame.pop("dteday")) + pd.to_timedelta(frame.pop("hr"), "h")
    frame.insert(0, "t", times)
    return frame


def _as_frame(times: Iterable[object], values: ArrayLike) -> pd.DataFrame:
    return pd.DataFrame({"t": list(times), "y": np.asarray(values, float)})


def _river_series(name: str) -> pd.DataFrame:
    rows, values = zip(*getattr(datasets, name)(), strict=True)
    times = [next(iter(row.values())) for row in rows]
    return _as_frame(times, values)


def _real_series() -> dict[str, pd.DataFrame]:
    co2 = api.datasets.co2.load_pandas().data
    economy = api.datasets.macrodata.load_pandas().data
    temperatures = api.datasets.elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
    months = pd.date_range("1950", periods=len(temperatures), freq="MS")
    quarters = pd.date_range("1959", periods=len(economy), freq="QS")
    return {
        "bike demand, hourly": _bike(),
        "water flow, hourly": _river_series("WaterFlow"),
        "CO2, weekly": _as_frame(co2.index, co2.co2),
        "air passengers, monthly": _river_series("AirlinePassengers"),
        "sea temperature, monthly": _as_frame(months, temperatures),
        "unemployment, quarterly": _as_frame(quarters, economy.unemp),
    }


def _real_rows() -> Iterator[common.Row]:
    for name, frame in _real_series().items():
        with common.scratch() as folder:
            summary = common.run_without_report(_KEYS | {"data.path": frame}, folder).best.summary
        ours = math.sqrt(summary["error"]["mean"])
        naive = [math.sqrt(summary["baselines"][x]["mean"]) for x in ("last_label", "period_ago")]
        errors = (f"{error:.4g}" for error in (ours, *naive))
        yield name, summary["learner"], *errors, f"{ours / min(naive):.2f}"


def _aci_half_widths(errors: np.ndarray) -> np.ndarray:
    """Takes a quantile of the last week's errors, at a level that adapts (Gibbs and Candes)."""
    half_widths = np.full(len(errors), np.inf)
    level = _MISS_RATE
    for t in range(1, len(errors)):
        last_week = errors[max(t - _WEEK, 0) : t]
        half_widths[t] = np.quantile(last_week, np.clip(1 - level, 0, 1), method="higher")
        missed = float(errors[t] > half_widths[t])
        level += _ACI_STEP * (_MISS_RATE - missed)
    return half_widths


def _interval_rows() -> Iterator[common.Row]:
    keys = {
        "data.path": _bike(),
        "learners": "auto",
        "coverage": 1 - _MISS_RATE,
        "window": _WEEK,
        "stride": 1,
    }
    with common.scratch() as folder:
        curve = common.run_without_report(_KEYS | keys, folder).best.curve()
    errors = abs(curve["label"] - (curve["lower"] + curve["upper"]) / 2)
    methods = {"ours": (curve["upper"] - curve["lower"]) / 2, "ACI": _aci_half_widths(errors)}
    for name, half_widths in methods.items():
        # The first sample has no interval.
        held = rr.window_sums((errors <= half_widths)[1:], _WEEK) / _WEEK
        yield name, f"{held.mean():.1%}", f"{held.min():.1%}", f"{2 * half_widths[1:].mean():.1f}"


def _many_series_rows() -> Iterator[common.Row]:
    for series, count in ((1, 1_000_000), (10_000, 1_000_000), (10_000, 250_000)):
        hours, shops = np.divmod(np.arange(count), series)
        values = np.random.default_rng(0).normal(10 + shops % 7 + np.sin(hours))
        frame = pd.DataFrame({"t": pd.to_datetime(hours, unit="h"), "shop": shops, "y": values})
        with common.scratch() as folder:
            path = folder / "sales.parquet"
            frame.to_parquet(path, row_group_size=2**16)
            role = "data.series" if series > 1 else "data.ignore"
            keys = {"data.path": path, "data.time": "t", "data.lags": "1,2,24h", role: "shop"}
            cost = common.measure_command(folder / "out", keys)
        yield f"{series:,}", f"{count:,}", f"{cost.seconds:.0f}", f"{cost.megabytes:.0f}"


_TABLES = {
    "real": common.PrintedTable(
        ("series", "winner", "RMSE", "last value", "seasonal", "over the better"), _real_rows
    ),
    "intervals": common.PrintedTable(
        ("90% intervals", "held", "in the worst week", "mean width"), _interval_rows
    ),
    "many": common.PrintedTable(("series", "rows", "seconds", "peak MB"), _many_series_rows),
}
_PARTS = common.define_choices("parts", _TABLES, "The tables to print.")


def main(_: Sequence[str]) -> None:
    """Prints the tables that `--parts` names."""
    common.print_machine()
    common.print_tables(_TABLES, _PARTS.value)


if __name__ == "__main__":
    app.run(main)
