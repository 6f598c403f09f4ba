"""Real and generated series, in a set to tune on and one that is held out, and trivial forecasts.

Every frame is in order of its time `t`, has its label in `y`, and any series' names in `series`.
"""

import pathlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from river import datasets
from statsmodels import api
from statsmodels.datasets import elec_equip

SETS = ("tuning", "held_out")
_MAX_ROWS = 5999  # Of any panel but bike demand.


class Panel(NamedTuple):
    """One or more series, and the config keys that read them."""

    name: str
    frame: pd.DataFrame
    keys: dict[str, object]


def load_panels(name: str, folder: str | pathlib.Path) -> list[Panel]:
    """Loads one of `SETS`: five real panels, some from the `folder` of data, and five generated."""
    load: Callable[[pathlib.Path], dict[str, pd.DataFrame]]
    load = {"tuning": _load_tuning, "held_out": _load_held_out}[name]
    return [make_panel(*named) for named in load(pathlib.Path(folder)).items()]


def make_panel(name: str, frame: pd.DataFrame) -> Panel:
    """Puts a frame's labelled rows in order of time, and gives it keys."""
    frame = frame.dropna(subset="y").sort_values("t", kind="stable", ignore_index=True)
    # The loss is the default for numbers. Naming it keeps small counts from being read as classes.
    keys: dict[str, object] = {"data.time": "t", "data.target": "y", "model.loss": "squared"}
    if "series" in frame:
        keys["data.series"] = "series"
    return Panel(name, frame, keys)


def forecast_trivially(frame: pd.DataFrame) -> pd.DataFrame:
    """Makes a column for each trivial forecast, which is missing in each series' first row."""
    series = frame["series"] if "series" in frame else pd.Series(0, frame.index)
    last = frame["y"].groupby(series).shift()
    mean = last.groupby(series).cumsum() / last.groupby(series).cumcount()
    forecasts = {"last value": last, "running mean": mean}
    labels = frame["y"].set_axis(pd.MultiIndex.from_arrays([series, frame["t"]]))
    step = frame["t"].groupby(series).diff().median()
    for name, season in _list_seasons(step).items():
        then = pd.MultiIndex.from_arrays([series, frame["t"] - season])
        forecasts[name] = labels.reindex(then).set_axis(frame.index).fillna(last)
    return pd.DataFrame(forecasts)


def _list_seasons(step: pd.Timedelta) -> dict[str, pd.DateOffset]:
    seasons = {}
    if step < pd.Timedelta(days=1):
        seasons["a day ago"] = pd.DateOffset(days=1)
    if step < pd.Timedelta(days=7):
        seasons["a week ago"] = pd.DateOffset(weeks=1)
    if step < pd.Timedelta(days=28):
        seasons["52 weeks ago"] = pd.DateOffset(weeks=52)
    elif step < pd.Timedelta(days=365):
        seasons["a year ago"] = pd.DateOffset(years=1)
    return seasons


def _load_tuning(folder: pathlib.Path) -> dict[str, pd.DataFrame]:
    co2 = api.datasets.co2.load_pandas().data
    rng = np.random.default_rng(0)
    return {
        "bike demand, hourly": read_bike(folder),
        "flights by origin, hourly": _count_flights(folder, "origin", "h"),
        "CO2, weekly": as_frame(co2.index, co2.co2),
        "air passengers, monthly": read_river_series("AirlinePassengers"),
        "investment by firm, yearly": _read_grunfeld(),
        "shops closed at weekends": _make_weekday_shops(rng, shops=8, days=420, closed=(5, 6)),
        "three years of weekly sales": _make_weekly_sales(rng, shops=1, noise=0.04),
        "many short series": _make_short_series(rng),
        "intermittent demand": _make_intermittent_demand(rng),
        "sizes from 1 to 10,000": _make_unequal_shops(rng),
    }


def _load_held_out(folder: pathlib.Path) -> dict[str, pd.DataFrame]:
    demand = pd.read_csv(folder / "elec2.csv.gz", nrows=_MAX_ROWS)["nswdemand"]
    half_hours = pd.date_range("1996-05-07", periods=len(demand), freq="30min")
    turnover = elec_equip.load_pandas().data
    sunspots = api.datasets.sunspots.load_pandas().data
    rng = np.random.default_rng(1)
    return {
        "electricity demand, half-hourly": as_frame(half_hours, demand),
        "flights by carrier, daily": _count_flights(folder, "carrier", "D"),
        "equipment turnover, monthly": as_frame(turnover.index, turnover.iloc[:, 0]),
        "sunspots, yearly": as_frame(_as_dates(sunspots.YEAR), sunspots.SUNACTIVITY),
        "chicks' weights, every other day": _read_chicks(),
        "shops closed on Sundays": _make_weekday_shops(rng, shops=20, days=200, closed=(6,)),
        "three years of weekly sales, by shop": _make_weekly_sales(rng, shops=6, noise=0.1),
        "sensors with gaps": _make_sensors_with_gaps(rng),
        "random walks among steady shops": _make_walks_among_shops(rng),
        "shops that open late": _make_late_openers(rng),
    }


# Real series.


def as_frame(times: Iterable[object], values: ArrayLike) -> pd.DataFrame:
    """Makes the frame of a single series."""
    return pd.DataFrame({"t": list(times), "y": np.asarray(values, float)})


def read_bike(folder: pathlib.Path) -> pd.DataFrame:
    """Reads bike demand, with the weather and the calendar as features."""
    frame = pd.read_csv(folder / "bike_hourly.csv")
    frame = frame.drop(columns=["instant", "casual", "registered"])
    times = pd.to_datetime(frame.pop("dteday")) + pd.to_timedelta(frame.pop("hr"), "h")
    frame.insert(0, "t", times)
    return frame.rename(columns={"cnt": "y"})


def read_river_series(name: str) -> pd.DataFrame:
    """Reads one of River's data sets whose only feature is the time."""
    rows, values = zip(*getattr(datasets, name)(), strict=True)
    times = [next(iter(row.values())) for row in rows]
    return as_frame(times, values)


def _as_dates(years: pd.Series) -> pd.Series:
    return pd.to_datetime(years.astype(int).astype(str), format="%Y")


def _count_flights(folder: pathlib.Path, column: str, period: str) -> pd.DataFrame:
    flights = pd.read_csv(folder / "flights_log.csv.gz", parse_dates=["time"])
    counts = pd.crosstab(flights["time"].dt.floor(period), flights[column])
    counts = counts.asfreq(period, fill_value=0)
    counts = counts[: _MAX_ROWS // counts.shape[1]]
    return _as_panel(counts.index, counts.to_numpy())


def _read_grunfeld() -> pd.DataFrame:
    firms = api.datasets.grunfeld.load_pandas().data
    return pd.DataFrame({"t": _as_dates(firms.year), "series": firms.firm, "y": firms.invest})


def _read_chicks() -> pd.DataFrame:
    chicks = pd.DataFrame([row | {"y": float(weight)} for row, weight in datasets.ChickWeights()])
    days = pd.Timestamp("2000-01-01") + pd.to_timedelta(chicks["time"], "D")
    return pd.DataFrame({"t": days, "series": "s" + chicks["chick"].astype(str), "y": chicks["y"]})


# Generated series.


def _as_panel(times: pd.DatetimeIndex, values: np.ndarray) -> pd.DataFrame:
    """Makes a frame of `(times, series)` values, in which NaN stands for no row."""
    names = [f"s{number}" for number in range(values.shape[1])]
    columns = {"t": times.repeat(len(names)), "series": names * len(times)}
    return pd.DataFrame(columns | {"y": values.astype(float).ravel()})


def _list_days(count: int) -> pd.DatetimeIndex:
    return pd.date_range("2022-01-03", periods=count)


def _draw_autoregression(
    rng: np.random.Generator, shape: tuple[int, int], memory: float | np.ndarray
) -> np.ndarray:
    values = rng.normal(size=shape)
    for row in range(1, len(values)):
        values[row] += memory * values[row - 1]
    return values


def _draw_daily_sales(
    rng: np.random.Generator, days: pd.DatetimeIndex, sizes: np.ndarray
) -> np.ndarray:
    """Draws `(days, shops)` sales, with a weekly pattern that the shops partly share."""
    pattern = rng.uniform(0.7, 1.3, (7, 1)) * rng.uniform(0.9, 1.1, (7, len(sizes)))
    noise = 0.05 * _draw_autoregression(rng, (len(days), len(sizes)), memory=0.3)
    return sizes * pattern[days.weekday] * np.exp(noise)


def _make_weekday_shops(
    rng: np.random.Generator, shops: int, days: int, closed: tuple[int, ...]
) -> pd.DataFrame:
    dates = _list_days(days)
    dates = dates[~dates.weekday.isin(closed)]
    return _as_panel(dates, _draw_daily_sales(rng, dates, rng.uniform(50, 200, shops)))


def _make_weekly_sales(rng: np.random.Generator, shops: int, noise: float) -> pd.DataFrame:
    weeks = np.arange(156)
    year = 1 + 0.3 * np.sin(2 * np.pi * np.arange(52) / 52) + 0.1 * rng.normal(size=52)
    year[49:] += 0.7  # Christmas.
    expected = np.outer(year[weeks % 52] * (1 + weeks / 2000), rng.uniform(500, 1500, shops))
    sales = expected * rng.lognormal(0, noise, expected.shape)
    frame = _as_panel(pd.date_range("2021-01-04", periods=len(weeks), freq="7D"), sales)
    return frame if shops > 1 else frame.drop(columns="series")


def _make_short_series(rng: np.random.Generator) -> pd.DataFrame:
    values = rng.normal(20, 3, 400) + rng.normal(size=(12, 400))
    return _as_panel(_list_days(12), values)


def _make_intermittent_demand(rng: np.random.Generator) -> pd.DataFrame:
    is_ordered = rng.random((180, 30)) < rng.uniform(0.03, 0.4, 30)
    amounts = 1 + rng.poisson(rng.uniform(0.2, 3, 30), is_ordered.shape)
    return _as_panel(_list_days(180), is_ordered * amounts)


def _make_unequal_shops(rng: np.random.Generator) -> pd.DataFrame:
    days = _list_days(300)
    return _as_panel(days, _draw_daily_sales(rng, days, np.geomspace(1, 1e4, 13)))


def _make_sensors_with_gaps(rng: np.random.Generator) -> pd.DataFrame:
    values = rng.uniform(10, 30, 12) + _draw_autoregression(rng, (450, 12), memory=0.4)
    values[rng.random(values.shape) < 0.3] = np.nan
    for sensor, start in enumerate(rng.integers(400, size=12)):
        values[start : start + 30, sensor] = np.nan  # An outage.
    return _as_panel(_list_days(450), values)


def _make_walks_among_shops(rng: np.random.Generator) -> pd.DataFrame:
    memory = np.where(np.arange(16) < 4, 1.0, 0.2)
    values = rng.uniform(100, 200, 16) + 3 * _draw_autoregression(rng, (350, 16), memory)
    return _as_panel(_list_days(350), values)


def _make_late_openers(rng: np.random.Generator) -> pd.DataFrame:
    days = _list_days(400)
    sizes = rng.uniform(50, 200, 12)
    sizes[-2:] *= 30
    sales = _draw_daily_sales(rng, days, sizes)
    for shop in range(6, 12):
        sales[: rng.integers(100, 360), shop] = np.nan
    return _as_panel(days, sales)
