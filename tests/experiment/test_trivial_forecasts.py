"""Under the defaults, a series is never much worse than a forecast that pandas can make."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.pipeline import forecasts, lags, outliers
from tests.cases import exhaustive_except

KEYS = {"data__path": "d.csv", "data__time": "t", "learners": "auto", "regret__enabled": False}
SHOPS = {"data__series": "shop"}


def run(command, frame, **keys):
    frame.to_csv("d.csv", index=False)
    found = command(**KEYS | keys)
    return found if isinstance(found, str) else found["runs"][0]


def rmse(summary):
    return summary["error"]["mean"] ** 0.5


def panel(values, frequency="D"):
    """Makes a table of values that are times by shops."""
    times = pd.date_range("2019-01-07", periods=len(values), freq=frequency)
    wide = pd.DataFrame(values, times).rename(columns="shop {}".format)
    return wide.rename_axis(index="t", columns="shop").stack().rename("y").reset_index()


def weekday_shops(days=420, seed=0):
    rng = np.random.default_rng(seed)
    patterns = rng.uniform(20, 90, size=(7, 4))
    return panel(np.resize(patterns, (days, 4)) + rng.normal(0, 3, (days, 4)))


def yearly_shops(rng):
    patterns = rng.uniform(100, 500, size=(52, 6))
    return panel(np.resize(patterns, (156, 6)) + rng.normal(0, 20, (156, 6)), "W-MON")


def best_trivial_rmse(frame, season):
    labels = frame.groupby("shop").y
    last = labels.shift()
    mean = labels.transform(lambda own: own.expanding().mean().shift())
    guesses = [last, mean, labels.shift(season).fillna(last)]
    return min(((forecast - frame.y) ** 2).mean() ** 0.5 for forecast in guesses)


PANELS = {
    "own weekdays": (lambda rng: weekday_shops(), 7),
    "own years": (yearly_shops, 52),
    "short": (lambda rng: panel(rng.normal(5, 1, (9, 200))), 7),
    "gaps": (lambda rng: panel(rng.normal(5, 1, (500, 5))).sample(frac=0.6, random_state=0), 7),
    "slow parts": (lambda rng: panel(rng.poisson(rng.uniform(0, 1, 60), (40, 60)) + 0.5), 7),
}


@pytest.mark.parametrize("name", exhaustive_except(PANELS, ["own weekdays", "short"]))
def test_a_panel_is_within_a_tenth_of_its_best_trivial_forecast(command, name):
    make, season = PANELS[name]
    frame = make(np.random.default_rng(1)).sort_values("t", kind="stable")
    found = run(command, frame, model__loss="squared", **SHOPS)
    assert rmse(found) < 1.1 * best_trivial_rmse(frame, season)


@pytest.mark.parametrize("share", exhaustive_except([0.38, 0.42], [0.42]))
def test_uneven_gaps_withhold_no_lags(command, share):
    rng = np.random.default_rng(2)
    days = np.cumsum(1 + (rng.random(1500) < share))
    times = pd.Timestamp("2015-01-01") + pd.to_timedelta(days, "D")
    frame = pd.DataFrame({"t": times, "y": 200 + np.cumsum(rng.normal(0, 2, 1500))})
    assert rmse(run(command, frame)) < 1.1 * frame.y.diff().std()


def test_a_first_row_that_nothing_could_predict_decides_no_figure(command):
    walk = 8000 + np.cumsum(np.random.default_rng(3).normal(size=1500))
    frame = pd.DataFrame({"t": pd.date_range("2015-01-01", periods=1500), "y": walk})
    found = run(command, frame)
    assert rmse(found) < 1.1
    assert found["worst_loss"]["value"] < 1000


def test_series_that_lack_a_key_column_are_told_which(command):
    frame = pd.concat([weekday_shops(60).assign(article=name) for name in ("tea", "rice")])
    message = run(command, frame.sort_values("t"), data__target="y", status=2, **SHOPS)
    assert "data.series=shop,article" in message


def test_the_spacing_of_bars_passes_over_the_nights(command):
    bars = pd.date_range("2024-01-01", "2024-01-28", freq="5min").to_series()
    times = bars[bars.dt.day_of_week < 5].between_time("09:30", "15:55").index
    run(command, pd.DataFrame({"t": times, "y": np.sin(np.arange(len(times)) / 9)}))
    assert "spacing of the samples is 5 minutes" in " ".join(command.err.split())


def test_the_order_within_a_batch_does_no_harm(command):
    frame = weekday_shops(134)
    run(command, frame[:400], **SHOPS)
    batch = frame[400:-4]
    predictions = []
    for order in ("t", "shop"):
        live = rr.load("out").best.live()
        rows = batch.sort_values(order, kind="stable")
        live.learn(rows.drop(columns="y"), rows.y)
        predictions.append(live.predict(frame[-4:].drop(columns="y")))
    np.testing.assert_allclose(predictions[1], predictions[0], rtol=1e-4)


def test_two_mistyped_dates_in_a_row_do_no_harm(command):
    frame = weekday_shops(200)
    run(command, frame[:400], **SHOPS)
    errors = []
    for is_mistyped in (False, True):
        live = rr.load("out").best.live()
        rows = frame[400:].copy()
        if is_mistyped:
            rows.loc[420:421, "t"] += pd.DateOffset(years=8)
        missed = []
        for row in rows.to_dict("records"):
            label = row.pop("y")
            missed.append(live.predict_one(row) - label)
            live.learn_one(row, label)
        errors.append(np.std(missed[50:]))
        live.predict(frame[-4:].drop(columns="y").assign(t=frame.t.max() + pd.Timedelta(days=1)))
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.exhaustive
def test_a_large_shop_that_opens_late_is_learnt_at_its_size(command):
    frame = weekday_shops(200)
    is_large = frame.shop == "shop 0"
    frame.loc[is_large, "y"] *= 50
    frame = frame[~is_large | (frame.index >= 600)]
    run(command, frame[:-28], **SHOPS)
    week = frame[-28:]
    predicted = rr.load("out").best.predict(week[:4].drop(columns="y"))
    np.testing.assert_allclose(predicted, week.y[:4], rtol=0.35)


def test_yearly_data_is_described_in_years(command):
    times = pd.date_range("1900-01-01", periods=120, freq="YS")
    frame = pd.DataFrame({"t": times, "y": np.random.default_rng(4).normal(size=120)})
    run(command, frame, window=30)
    assert "spacing of the samples is 1 year." in command.err
    assert "one period is 30 years." in command.err


def test_a_few_mistyped_dates_in_a_file_do_no_harm(command):
    frame = weekday_shops(400).query("shop == 'shop 0'")[["t", "y"]].reset_index(drop=True)
    clean = rmse(run(command, frame, workdir="clean"))
    frame.loc[100:102, "t"] += pd.DateOffset(years=8)
    assert rmse(run(command, frame)) < 1.1 * clean
    frame.loc[103:120, "t"] += pd.DateOffset(years=8)  # So many are believed.
    assert "279 of 400 rows are out of order" in run(command, frame, workdir="many", status=2)


@pytest.mark.parametrize(("a_week_ago", "expected"), [(4.0, 7.0), (100.0, 10.0)])
def test_an_untried_season_is_met_halfway_if_the_series_has_moved_that_far(a_week_ago, expected):
    forecaster = forecasts.Forecaster(lags=(1, 2, "7d", "8d"), has_series=False)
    own = forecasts.SeriesState(9, labels=1, peak=5.0, evidence=(forecasts.Evidence(),) * 4)
    state = forecaster.init()._replace(series={0.0: own})
    row = lags.RowPast(0.0, 0.0, [10.0, 10.0, a_week_ago, np.nan], [9, 8, 3, -1])
    _, (found,) = forecaster.forecast(state, [row], outliers.ClipState(), in_sequence=False)
    assert found.value == expected
