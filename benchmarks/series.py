"""Forecasts of real series, their intervals, and the cost of many series in one file.

The forecasts have only `data.time` set, and for panels `data.series`. The intervals are compared
with those of adaptive conformal inference (ACI).
"""

import math
from collections.abc import Iterator, Sequence
from unittest import mock

import numpy as np
import pandas as pd
from absl import app, flags
from statsmodels import api

import rolling_regret as rr
from benchmarks import panels
from experiments import common
from rolling_regret._core.pytrees import PyTree
from rolling_regret.experiment import catalogue
from rolling_regret.metrics.base import Metric, Samples, Scope, Series

_WEEK = 168  # Hours.
_MISS_RATE = 0.1
_ACI_STEP = 0.005
_KEYS = {"data.time": "t", "regret.enabled": False}
_SET = flags.DEFINE_enum("set", "tuning", panels.SETS, "The panels that --parts=panels runs.")


def _bike() -> pd.DataFrame:
    return panels.read_bike(common.real_path("bike").parent)


def _real_series() -> dict[str, pd.DataFrame]:
    co2 = api.datasets.co2.load_pandas().data
    economy = api.datasets.macrodata.load_pandas().data
    temperatures = api.datasets.elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
    months = pd.date_range("1950", periods=len(temperatures), freq="MS")
    quarters = pd.date_range("1959", periods=len(economy), freq="QS")
    return {
        "bike demand, hourly": _bike(),
        "water flow, hourly": panels.read_river_series("WaterFlow"),
        "CO2, weekly": panels.as_frame(co2.index, co2.co2),
        "air passengers, monthly": panels.read_river_series("AirlinePassengers"),
        "sea temperature, monthly": panels.as_frame(months, temperatures),
        "unemployment, quarterly": panels.as_frame(quarters, economy.unemp),
    }


def _real_rows() -> Iterator[common.Row]:
    for name, frame in _real_series().items():
        with common.scratch() as folder:
            summary = common.run_without_report(_KEYS | {"data.path": frame}, folder).best.summary
        ours = math.sqrt(summary["error"]["mean"])
        naive = [math.sqrt(summary["baselines"][x]["mean"]) for x in ("last_label", "period_ago")]
        errors = (f"{error:.4g}" for error in (ours, *naive))
        yield name, summary["learner"], *errors, f"{ours / min(naive):.2f}"


def _run_and_record(panel: panels.Panel) -> tuple[str, pd.DataFrame]:
    """Runs the default learners, and names the winner.

    The frame has each row's prediction by the "winner" and by "auto". The curves hold only windows,
    so those are taken from what the metric of the error is shown.
    """
    make_metric = catalogue.METRICS["error"]
    predictions: dict[int, np.ndarray] = {}

    def make_recorder(scope: Scope) -> Metric:
        metric = make_metric(scope)
        assert metric is not None

        def update(state: PyTree, samples: Samples) -> tuple[PyTree, list[Series]]:
            rows = slice(samples.first, samples.first + samples.batch.size)
            np.testing.assert_allclose(samples.batch.labels, panel.frame["y"][rows], rtol=1e-6)
            for run, outputs in zip(scope.runs, samples.outputs, strict=True):
                recorded = predictions.setdefault(run.index, np.full(len(panel.frame), np.nan))
                recorded[rows] = outputs.predictions
            return metric.update(state, samples)

        return metric._replace(update=update)

    config = _KEYS | panel.keys | {"data.path": panel.frame}
    with common.scratch() as folder, mock.patch.dict(catalogue.METRICS, error=make_recorder):
        results = common.run_without_report(config, folder)
        winner = results.best
    auto = next(run for run in results.runs if run.learner == "auto")
    columns = {"winner": predictions[winner.index], "auto": predictions[auto.index]}
    return winner.learner, pd.DataFrame(columns)


def measure_panel(panel: panels.Panel) -> common.Row:
    """Compares RMSEs on the rows that have an earlier label in their series."""
    learner, ours = _run_and_record(panel)
    trivial = panels.forecast_trivially(panel.frame)
    errors = ours.join(trivial).sub(panel.frame["y"], axis="index")
    rmse = errors[trivial["last value"].notna()].pow(2).mean(skipna=False) ** 0.5
    best = rmse[trivial.columns].idxmin()
    figures = (f"{rmse[name]:.4g}" for name in ("winner", "auto", best))
    ratios = (f"{rmse[name] / rmse[best]:.2f}" for name in ("winner", "auto"))
    return panel.name, f"{len(panel.frame):,}", learner, *figures, best, *ratios


def _panel_rows() -> Iterator[common.Row]:
    for panel in panels.load_panels(_SET.value, common.real_path("bike").parent):
        yield measure_panel(panel)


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
    has_interval = np.isfinite(curve["upper"])  # A series' first rows have none.
    label, lower, upper = (curve[name][has_interval] for name in ("label", "lower", "upper"))
    errors = abs(label - (lower + upper) / 2)
    methods = {"ours": (upper - lower) / 2, "ACI": _aci_half_widths(errors)}
    for name, half_widths in methods.items():
        # ACI has no interval for the first of these.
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
    "panels": common.PrintedTable(
        (
            *("panel", "rows", "winner", "its RMSE", "auto's", "the best trivial forecast's"),
            *("which is", "winner over it", "auto over it"),
        ),
        _panel_rows,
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
