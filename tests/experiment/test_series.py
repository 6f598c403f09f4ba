"""Time as people keep it, and many series in one file."""

import numpy as np
import pandas as pd
import pytest
from safetensors import numpy as safetensors

import rolling_regret as rr
from rolling_regret.data import batch as batches
from rolling_regret.data.readers import batching, files, parsed_rows
from rolling_regret.pipeline import lags as history
from rolling_regret.pipeline import series_scale
from rolling_regret.serving import by_id

ONE = {"data__path": "d.csv", "data__time": "t", "learners": "auto", "regret__enabled": False}


def run(command, frame, **keys):
    frame.to_csv("d.csv", index=False)
    found = command(**ONE | keys)
    return found if isinstance(found, str) else found["runs"][0]


def saved(live):
    live.save("saved")
    return safetensors.load_file("saved")


def series(times, pattern=(0,), noise=0.1):
    values = np.resize(pattern, len(times)) + noise * np.random.default_rng(0).normal(
        size=len(times)
    )
    return pd.DataFrame({"t": times, "y": values})


def lagged(frame, lags, size=37, **keys):
    frame.to_csv("d.csv", index=False)
    source = files.open_files(parsed_rows.ReadOptions(path="d.csv", time="t", lags=lags, **keys))
    batch = batches.concatenate(list(source))
    state, parts, lookback = history.History(), [], history.Lookback(source.schema, 0, lags)
    for first in range(0, batch.size, size):
        state, past = lookback.update(state, batch.take(slice(first, first + size)))
        parts.append(past.labels)
    return np.vstack(parts), state


@pytest.mark.parametrize("seed", range(6))
def test_lags_are_those_of_pandas_with_gaps_zones_and_daylight_saving(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    rng, zone = np.random.default_rng(seed), ["Europe/London", "America/New_York", "UTC"][seed % 3]
    start, frequency = ("2024-03-05", "h") if seed < 3 else ("2024-01-01", "D")
    times = pd.date_range(start, periods=800, freq=frequency, tz=zone)
    parts = [
        pd.DataFrame({"t": times[rng.integers(50) : -rng.integers(1, 50)], "shop": x})
        for x in "abc"
    ]
    frame = pd.concat(parts, ignore_index=True).sample(frac=0.9, random_state=seed).sort_index()
    frame["y"] = np.where(
        rng.random(len(frame)) < 0.1, np.nan, rng.normal(size=len(frame)).round(3)
    )
    ordered = frame.sort_values("t", kind="stable")
    found, state = lagged(ordered if seed % 2 else frame, (1, 7, "2d"), series="shop")
    filled, known = ordered.groupby("shop").y.ffill(), ordered.dropna()
    for place, lag in enumerate((1, 7)):
        np.testing.assert_allclose(
            found[:, place], filled.groupby(ordered.shop).shift(lag)[known.index], 1e-6
        )
    wall = known.assign(t=known.t.dt.tz_localize(None))
    ago = pd.merge_asof(
        wall[["t", "shop"]], wall.assign(t=wall.t + pd.Timedelta(days=2)), on="t", by="shop"
    )
    np.testing.assert_allclose(found[:, 2], ago.y, 1e-6)
    assert len(state.labels) < 3 * 52


def test_rows_without_a_label_count_as_rows_ago(command):
    frame = series(pd.date_range("2022-01-03", periods=700), [5, 2, 3, 9, 1, 7, 4], 0.01)
    frame.loc[3::10, "y"] = np.nan
    found, _ = lagged(frame, (7,))
    np.testing.assert_allclose(found[:, 0], frame.y.ffill().shift(7)[frame.y.notna()], 1e-6)


@pytest.mark.parametrize("frequency", ["MS", "ME"])
def test_months_are_those_of_the_calendar(command, frequency):
    frame = series(pd.date_range("2000-01-01", periods=240, freq=frequency), np.arange(12) ** 2)
    found, _ = lagged(frame, ("12M", "30d", "1y"))
    np.testing.assert_allclose(found, np.transpose([frame.y.shift(x) for x in (12, 1, 12)]), 1e-6)
    ago = frame.y.shift(12).fillna(frame.y.shift(1))
    baseline = run(command, frame, window=12)["baselines"]["period_ago"]
    assert baseline["mean"] == pytest.approx(((frame.y - ago) ** 2).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("frequency", "form"),
    [
        ("h", "%Y%m%d%H"),
        ("30min", "%Y%m%d%H%M"),
        ("D", "%Y%m%d"),
        ("MS", "%Y%m"),
        ("W-MON", "%G-W%V"),
        ("MS", "%b %Y"),
    ],
)
def test_compact_times_and_weeks(command, frequency, form):
    times = pd.date_range("2024-03-01", periods=200, freq=frequency)
    worst = run(command, series(times.strftime(form)), window=50)["worst_loss"]
    assert pd.Timestamp(worst["span"]["first"]) == times[worst["start"]]


@pytest.mark.parametrize("first", [1, 45292, 1900])
def test_plain_numbers_are_steps(command, first):
    frame = series(first + np.arange(200), range(200))
    found = run(command, frame)
    assert found["window"] == 37 and found["worst_loss"].get("span") is None
    assert "plain numbers" in run(command, frame, window="7d", workdir="b", status=2)


def test_periods_of_pandas(command):
    series(pd.period_range("2010-01", periods=180, freq="M"), range(180)).to_parquet("d.parquet")
    assert command(**ONE | {"data__path": "d.parquet"})["runs"][0]["samples"] == 180


def test_a_window_counts_the_rows_that_its_time_holds(command):
    assert (
        run(command, series(pd.bdate_range("2022-01-03", periods=520)), window="28d")["window"]
        == 20
    )
    bursts = np.add.outer(86_400 * np.arange(60), np.arange(60)).ravel() + 1_700_000_000
    assert run(command, series(bursts), window="7d", workdir="b")["window"] == pytest.approx(
        420, rel=0.02
    )


def test_the_calendar_is_the_files_own(command):
    times = pd.date_range("2022-01-03", periods=728, tz="Europe/London")
    frame = series(times, [0, 0, 0, 0, 0, 10, 10])
    found = run(command, frame, data__calendar="weekday", window=28, burn_in=56)
    assert found["error"]["worst"] < 0.1  # A wrong weekday costs 100.
    best, row = rr.load("out").best, {"t": "2024-06-01T00:00:00+01:00"}
    assert best.predict([row])[0] == pytest.approx(10, abs=0.3)
    assert best.live().predict_one(row) == pytest.approx(10, abs=0.3)


def test_an_hour_that_is_repeated_is_no_disorder(command):
    times = pd.date_range("2024-10-22", periods=960, freq="15min", tz="Europe/Berlin").tz_localize(
        None
    )
    assert run(command, series(times), window=100)["samples"] == 960
    assert "daylight saving" in command.err and "out of order." not in command.err


@pytest.mark.parametrize("row", [0, 300])
def test_one_wild_date_harms_nothing(command, row):
    frame = series(pd.date_range("2024-01-01", periods=900, freq="h"), np.arange(24))
    keys = {"data__label_delay": "2h", "window": 100, "burn_in": 400}
    clean = run(command, frame, workdir="clean", **keys)
    frame.loc[row, "t"] = pd.Timestamp("2042-01-01")
    assert run(command, frame, **keys)["worst_loss"]["value"] < 1.5 * clean["worst_loss"]["value"]
    live = rr.load("out").best.live()
    live.learn_one({"t": "2042-01-01 00:00"}, 0.0)
    for time in pd.date_range("2024-02-07 13:00", periods=60, freq="h"):
        live.learn_one({"t": time}, float(time.hour))
    assert len(saved(live)["pipeline/queue/labels"]) <= 2


def test_a_time_and_a_value_are_enough_and_the_season_is_in_phase(command):
    frame = series(
        pd.date_range("2024-01-01", periods=3000, freq="h"), 100 + np.arange(24) % 7 * 9, 1
    )
    found = run(command, frame, burn_in=500)
    assert "labels of 1, 2, 3, 1d, 25h, 7d, 169h before" in command.err
    assert found["error"]["worst"] < found["baselines"]["period_ago"]["worst"] < 2.5
    run(command, frame, data__label_delay="6h", workdir="late")
    assert "labels of 6, 7, 8, 1d" in command.err


def panel():
    days, rng = pd.date_range("2023-01-01", periods=300), np.random.default_rng(0)
    shops = {"north": 1000, "east": 100, "south": 10}
    parts = [
        pd.DataFrame({"t": days, "shop": x, "y": y * rng.normal(1, 0.02, 300)})
        for x, y in shops.items()
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("by_day", [True, False])
def test_each_series_has_its_own_past(command, by_day):
    frame = panel().sort_values("t", kind="stable") if by_day else panel()
    assert "data.series=shop" in run(command, frame, data__lags="1d", status=2)
    found = run(command, frame, data__series="shop")
    own = frame.groupby("shop").y.shift()
    assert found["baselines"]["last_label"]["mean"] == pytest.approx(
        ((frame.y - own) ** 2).mean(), rel=1e-4
    )
    assert not rr.load("out").best.live().counts[batching.MISSING]
    rows = [{"t": "2023-10-28", "shop": x} for x in ("south", "north")]
    best = rr.load("out").best
    live = best.live()
    week = pd.DataFrame(
        [
            {"t": t, "shop": x}
            for x in ("east", "north")
            for t in pd.date_range("2023-10-28", periods=7)
        ]
    )
    by_time = week.sort_values("t")
    np.testing.assert_allclose(best.predict(week)[by_time.index], best.predict(by_time), 1e-6)
    with pytest.raises(rr.InputError, match="only later rows"):
        best.predict(frame)
    assert best.predict(rows) == pytest.approx([10, 1000], abs=40)
    assert [live.predict_one(x) for x in rows] == pytest.approx(best.predict(rows), abs=5)


def test_labels_that_really_come_late_and_in_any_order(command, monkeypatch):
    frame = series(
        pd.date_range("2024-01-01", periods=2000, freq="h"),
        np.random.default_rng(1).normal(0, 5, 48),
        1,
    )
    run(command, frame[:1500], data__label_delay=24, data__lags=48, window=200)
    live, errors = rr.load("out").best.live(), []
    for row in range(1500, 2000):
        errors.append(live.predict_one({}, id=row) - frame.y[row])
        for due in (row - 22, row - 23) if row % 2 and row > 1522 else ():
            live.label(due, frame.y[due])
        if row == 1700:
            live.save("live")
            live = rr.Live.load("live")
    assert np.sqrt(np.mean(np.square(errors[48:]))) < 1.6  # Two noises of 1; a wrong lag gives 7.
    with pytest.raises(rr.InputError, match="No prediction waits"):
        live.label(1500, 0.0)
    with pytest.raises(rr.InputError, match="still waiting"):
        live.predict_one({}, id=1999)
    monkeypatch.setattr(by_id, "MAX_PENDING", 30)
    for key in range(200):
        live.predict_one({}, id=f"k{key}")
    assert live.counts[by_id.DROPPED] == 192
    assert len(saved(live)["pipeline/history/labels"]) < 100


def test_a_series_far_from_zero_does_not_lose_to_its_last_value_and_is_served_alike(command):
    walk = 5000 + np.random.default_rng(1).normal(size=700).cumsum()
    frame = series(pd.date_range("2020-01-01", periods=700), walk)
    found = run(command, frame, data__limit=600, workdir="head")
    assert found["error"]["mean"] < 1.1 * np.mean(np.diff(walk[:600]) ** 2)
    live, late = (rr.load("head").best.live() for _ in range(2))
    assert rr.load("head").best.predict(frame[600:601]) == pytest.approx(walk[599], abs=2)
    for place, row in enumerate(frame[600:].to_dict("records")):
        assert live.predict_one(row) == pytest.approx(late.predict_one(row, place), abs=1e-2)
        assert live.predict_one(row) == pytest.approx(row["y"], abs=6)
        live.learn_one(row, row["y"])
        late.label(place, row["y"])


def test_each_series_has_its_own_intervals_and_another_zone_is_refused(command):
    frame = panel().assign(t=lambda x: x.t.dt.tz_localize("Asia/Tokyo"))
    run(command, frame, data__series="shop", coverage=0.9)
    live = rr.load("out").best.live()
    small, large = (
        np.ptp(live.predict_interval_one({"t": "2023-10-28T00:00:00+09:00", "shop": x}))
        for x in ("south", "north")
    )
    assert large > 5 * small
    with pytest.raises(rr.InputError, match="UTC\\+9"):
        live.predict_one({"t": "2023-10-27T15:00:00Z", "shop": "north"})


def test_a_small_series_beside_large_ones_beats_its_own_last_value(command):
    rng, days = np.random.default_rng(0), pd.date_range("2023", periods=400)
    frame = pd.DataFrame({"t": days.repeat(3), "shop": ["kiosk", "shop", "market"] * 400})
    frame["promotion"] = 1 * (rng.random(1200) < 0.2)
    effects = 1 + 0.3 * (frame.t.dt.day_of_week > 4) + 0.4 * frame.promotion
    frame["y"] = np.tile([10, 300, 10_000], 400) * (effects + rng.normal(0, 0.05, 1200))
    run(command, frame[:1080], data__series="shop")
    live, later = (best := rr.load("out").best).live(), frame[1080:].copy()
    np.testing.assert_allclose(best.predict(later[:3]), later.y[:3], rtol=0.15)  # Noise: 0.05.
    for _, day in later.groupby("t"):
        later.loc[day.index, "predicted"] = live.predict(day)
        live.learn(day, day.y)
    ours = ((later.y - later.predicted) ** 2).groupby(later.shop).mean()
    last = (later.groupby("shop").y.diff() ** 2).groupby(later.shop).mean()
    assert (ours < last / 3).all()


def test_a_series_is_judged_beside_its_own_last_value(command):
    frame = panel().sort_values("t", kind="stable", ignore_index=True)
    found = run(command, frame, data__series="shop", coverage=0.9, window=2, stride=1)
    curve = rr.load("out").best.curve()
    frame["ours"] = pd.Series((curve["label"] - (curve["lower"] + curve["upper"]) / 2) ** 2)
    frame["last"] = frame.groupby("shop").y.diff() ** 2
    means = frame.dropna().groupby("shop")[["ours", "last"]].mean()
    ratios = np.sqrt(means.ours / means["last"]).sort_values(ascending=False)
    worst = {x["name"]: x["over_last_value"] for x in found["worst_series"]}
    assert list(worst) == list(ratios.index) and worst == pytest.approx(ratios.to_dict(), rel=0.02)
    assert f"fared worst: {ratios.index[0]!r} (" in command.read_page()
    found = run(command, frame[["t", "shop", "y"]], data__series="shop", data__lags=1, workdir="by")
    assert found["worst_series"][0]["name"] == "north"


@pytest.mark.parametrize("l2", [0, 0.5])
def test_losses_are_in_the_labels_units_with_the_penalty_on_top(command, l2):
    frame = panel().sort_values("t", kind="stable", ignore_index=True)
    keys = {"data__series": "shop", "learners": "ogd", "step_sizes": 0.05, "model__l2": l2}
    run(command, frame, window=1, **keys)
    run(command, frame, window=1, data__limit=600, workdir="head", **keys)
    head, row = rr.load("head").best.live(), frame[600:601]
    error = (head.predict(row) - row.y).item()
    head.learn(row, row.y)  # Its own label waits, and those that were due by its time are learnt.
    expected = error**2 / 2 + l2 / 2 * np.sum(head.params**2)
    assert rr.load("out").best.curve()["window_loss"][600] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("sizes", "opens"), [((5, 5000), 0), ((5, 5000), 200), ((1e6, 5), 0)])
def test_a_large_series_is_no_wild_value_and_spoils_no_small_one(command, sizes, opens):
    rng, days = np.random.default_rng(0), pd.date_range("2023", periods=500)
    parts = [
        pd.DataFrame({"t": days, "shop": f"s{x}", "y": x * rng.normal(1, 0.1, 500)}) for x in sizes
    ]
    frame = pd.concat([parts[0], parts[1][opens:]], ignore_index=True)
    found = run(command, frame, data__series="shop")  # 1,000 rows are one short of a window.
    assert max(x["over_last_value"] for x in found["worst_series"]) < 1.1
    assert rr.load("out").best.live().counts[batching.CLIPPED] == 0
    frame.loc[0, "y"] = 1e9
    run(command, frame, data__series="shop", workdir="wild")
    assert rr.load("wild").best.live().counts[batching.CLIPPED] == 1


def test_rows_of_weight_zero_do_not_set_a_series_opening_level(command):
    frame = panel().assign(w=1.0)[["t", "shop", "w", "y"]]
    frame.loc[300:301, ["w", "y"]] = 0, 1e9
    frame.loc[100, "y"] = 1e8
    run(command, frame, data__series="shop", data__weight="w")
    assert rr.load("out").best.live().counts[batching.CLIPPED] == 1


def test_sizes_do_not_depend_on_chunks_or_last_after_a_wild_label():
    rng = np.random.default_rng(0)
    own = rng.integers(2, size=2000).astype(float)
    lagged = np.column_stack([np.zeros(2000), np.where(own, 100.0, 1.0)])
    lagged[500, 1] = 1e9
    _, whole = series_scale.update(series_scale.SeriesScales(), own, lagged)
    state, first = series_scale.update(series_scale.SeriesScales(), own[:77], lagged[:77])
    _, rest = series_scale.update(state, own[77:], lagged[77:])
    np.testing.assert_array_equal(whole, np.append(first, rest))
    np.testing.assert_allclose(whole[10:], np.where(own, 100, 1)[10:], rtol=0.15)


def test_a_short_file_needs_no_window(command):
    pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["x", "y"]).to_csv(
        "d.csv", index=False
    )
    assert command(data__path="d.csv", learners="ogd", step_sizes=0.1)["runs"][0]["window"] == 75
