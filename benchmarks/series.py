"""Real series with only `data.time` set; intervals beside ACI's; and many series in one file."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from absl import app, flags
from river import datasets
from statsmodels import api

import rolling_regret as rr
from experiments import common
from rolling_regret.report import page

_PARTS = flags.DEFINE_list("parts", ["real", "intervals", "many"], "What to run.")
_WEEK, _MISS, _ACI_STEP = 168, 0.1, 0.005


def _bike() -> pd.DataFrame:
    frame = pd.read_csv(common.real_path("bike")).drop(columns=["instant", "casual", "registered"])
    frame.insert(
        0, "t", pd.to_datetime(frame.pop("dteday")) + pd.to_timedelta(frame.pop("hr"), "h")
    )
    return frame


def _series() -> dict[str, pd.DataFrame]:
    def of(times: Any, values: Any) -> pd.DataFrame:
        return pd.DataFrame({"t": list(times), "y": np.asarray(values, float)})

    def of_river(name: str) -> pd.DataFrame:
        rows, values = zip(*getattr(datasets, name)(), strict=True)
        return of((next(iter(row.values())) for row in rows), values)

    co2, nino, economy = (
        getattr(api.datasets, x).load_pandas().data for x in ("co2", "elnino", "macrodata")
    )
    temperatures = nino.drop(columns="YEAR").to_numpy().ravel()
    return {
        "bike demand, hourly": _bike(),
        "water flow, hourly": of_river("WaterFlow"),
        "CO2, weekly": of(co2.index, co2.co2),
        "air passengers, monthly": of_river("AirlinePassengers"),
        "sea temperature, monthly": of(
            pd.date_range("1950", periods=len(temperatures), freq="MS"), temperatures
        ),
        "unemployment, quarterly": of(
            pd.date_range("1959", periods=len(economy), freq="QS"), economy.unemp
        ),
    }


def _best(frame: pd.DataFrame, **keys: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with common.scratch() as folder, mock.patch.object(page, "write"):
        best = rr.run_config(
            {"data.path": frame, "data.time": "t", "regret.enabled": False} | keys, folder
        ).best
        return best.summary, best.curve()


def _real_rows() -> Iterator[Sequence[object]]:
    for name, frame in _series().items():
        found, _ = _best(frame)
        errors = (found["error"], *(found["baselines"][x] for x in ("last_label", "period_ago")))
        ours, *naive = (math.sqrt(x["mean"]) for x in errors)
        yield (
            name,
            found["learner"],
            *(f"{x:.4g}" for x in (ours, *naive)),
            f"{ours / min(naive):.2f}",
        )


def _aci(misses: np.ndarray) -> np.ndarray:
    """Gibbs and Candes (2021): a quantile of the last week's misses, at a level that adapts."""
    widths, level = np.full(len(misses), np.inf), _MISS
    for t in range(1, len(misses)):
        widths[t] = np.quantile(
            misses[max(t - _WEEK, 0) : t], np.clip(1 - level, 0, 1), method="higher"
        )
        level += _ACI_STEP * (_MISS - (misses[t] > widths[t]))
    return widths


def _interval_rows() -> Iterator[Sequence[object]]:
    _, curve = _best(_bike(), learners="auto", coverage=1 - _MISS, window=_WEEK, stride=1)
    misses = abs(curve["label"] - (curve["lower"] + curve["upper"]) / 2)
    for name, widths in (("ours", (curve["upper"] - curve["lower"]) / 2), ("ACI", _aci(misses))):
        held = rr.window_sums((misses <= widths)[1:], _WEEK) / _WEEK
        yield name, f"{held.mean():.1%}", f"{held.min():.1%}", f"{2 * widths[1:].mean():.1f}"


def _many_rows() -> Iterator[Sequence[object]]:
    for series, count in ((1, 1_000_000), (10_000, 1_000_000), (10_000, 250_000)):
        hours, shops = np.divmod(np.arange(count), series)
        values = np.random.default_rng(0).normal(10 + shops % 7 + np.sin(hours))
        frame = pd.DataFrame({"t": pd.to_datetime(hours, unit="h"), "shop": shops, "y": values})
        with common.scratch() as folder:
            frame.to_parquet(folder / "d.parquet", row_group_size=2**16)
            keys = {"data.path": folder / "d.parquet", "data.time": "t", "data.lags": "1,2,24h"}
            keys |= {"data.series": "shop"} if series > 1 else {"data.ignore": "shop"}
            seconds, peak = common.measured_process(
                common.command(folder / "out", *common.config_flags(keys))
            )
        yield f"{series:,}", f"{count:,}", f"{seconds:.0f}", f"{peak:.0f}"


def main(_: Sequence[str]) -> None:
    common.print_machine()
    tables = {
        "real": (
            ("series", "winner", "RMSE", "last value", "seasonal", "over the better"),
            _real_rows,
        ),
        "intervals": (("90% intervals", "held", "in the worst week", "mean width"), _interval_rows),
        "many": (("series", "rows", "seconds", "peak MB"), _many_rows),
    }
    for headings, rows in map(tables.__getitem__, _PARTS.value):
        common.print_table(headings, rows())


if __name__ == "__main__":
    app.run(main)
