"""A value beyond the range so far never reverses a prediction, is counted, and is followed."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.pipeline import scale as scaling

both_scales = pytest.mark.parametrize("scale", ["peak", "robust"])
ONE = {"learners": "ogd", "step_sizes": 0.3, "window": 200, "regret__enabled": False}


def amounts(count=1000):
    return np.random.default_rng(0).uniform(0, 100, (count, 1))


@both_scales
def test_a_larger_value_is_never_scaled_to_less(scale):
    scaler, _ = scaling.Scaler(scale, 1, False).update(amounts())
    sizes = np.logspace(-3, 300, 500)
    scaled = scaler.preview(np.concatenate([-sizes[::-1], [0], sizes])[:, None])[:, 0]
    assert (np.diff(scaled) >= 0).all() and scaled[0] <= -2 <= 2 <= scaled[-1] <= 4


@both_scales
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_clipped_values_are_counted_alike_by_rows_batches_and_stored_states(scale, form):
    values = np.hstack([amounts(), np.arange(1000)[:, None] % 2])
    values[[3, 100, 400, 700, 990], 0] = 1e9, 5000, -2e6, np.nan, 500  # The first is too early.
    values[995, 1] = 2  # Exactly at the bound.
    fresh = scaling.Scaler(scale, 2, False)
    assert fresh.update(form(values))[0].count_clipped() == 3
    scaler = fresh
    for first in range(0, 1000, 50):
        scaler, _ = scaler.update(form(values[first : first + 20]))
        for row in range(first + 20, first + 50):
            scaler = scaler.add_row(scaler.scale_row(chunks.row_of(form(values[[row]]), 0)))
        if first % 100:
            scaler = scaling.Scaler.from_arrays(scaler.to_arrays(), fresh)
    assert scaler.count_clipped() == 3


@both_scales
@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_a_step_is_followed_within_a_block(scale, factor):
    values = amounts(1500)
    values[600:] *= factor
    _, scaled = scaling.Scaler(scale, 1, False).update(values)
    assert (scaled[600:768] >= 2).mean() > 0.95
    np.testing.assert_allclose(scaled[768:], values[768:] / (100 * factor), rtol=0.1)


@both_scales
def test_a_rare_feature_follows_a_step_but_not_a_lone_outlier(scale):
    values = np.zeros((256 * 20, 2))
    values[::256] = 7
    values[256 * 4 :: 256, 0] = 7000
    values[256 * 4, 1] = 1e9
    _, scaled = scaling.Scaler(scale, 2, False).update(values)
    assert scaled[-256, 0] == pytest.approx(1) and scaled[-256, 1] >= 0.5


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_only_a_row_that_is_off_by_orders_of_magnitude_is_discounted(form):
    values = np.hstack([amounts(), np.zeros((1000, 1))])
    values[[400, 500, 600], [0, 0, 1]] = 5000, -1e9, 1e9  # The last is its feature's first.
    scaler, scaled = scaling.Scaler("peak", 2, True).update(form(values))
    assert np.flatnonzero(scaler.find_discounted(scaled)).tolist() == [500]


def test_such_a_row_is_scored_in_full_and_hardly_learnt_however_it_comes(command):
    x = amounts(1600)[:, 0]
    frame = pd.DataFrame({"x": np.append(x, 1e9), "y": np.append(3 * x, 30)})
    frame.to_csv("d.csv", index=False)
    keys = ONE | {"data__path": "d.csv", "window": 1}
    command(workdir="head", data__limit=1600, **keys)
    command(**keys)
    head = rr.load("head").best
    whole = rr.load("out").best
    single, batched, by_id = head.live(), head.live(), head.live()
    single.learn_one({"x": 1e9}, 30)
    batched.learn({"x": [1e9]}, [30])
    prediction = by_id.predict_one({"x": 1e9}, id=1)
    by_id.label(1, 30)
    assert prediction > 600
    assert whole.curve()["running_max"][-1] == pytest.approx((prediction - 30) ** 2 / 2, 1e-4)
    for learner in (whole, single, batched, by_id):
        np.testing.assert_allclose(learner.params, head.params, atol=0.1)


def test_a_huge_amount_is_fraud_with_a_warning_and_a_count(command):
    frame = pd.DataFrame({"amount": amounts(1600)[:, 0]})
    frame.loc[900, "amount"] = 1e7
    frame.assign(y=np.where(frame.amount > 80, "fraud", "ok")).to_csv("d.csv", index=False)
    assert command(data__path="d.csv", **ONE)["groups"][0]["counts"] == {scaling.OUT_OF_RANGE: 1}
    run = rr.load("out").best
    with pytest.warns(UserWarning, match="beyond twice their range.*: 2"):
        assert run.predict({"amount": [10, 500, 2e6]}).tolist() == ["ok", "fraud", "fraud"]
    live = run.live()
    assert live.predict_one({"amount": 2e6}, id=1) == "fraud"
    assert live.counts[scaling.OUT_OF_RANGE] == 2


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_clipped_lag_is_not_counted(form):
    values = np.tile(amounts(300), 2)
    values[200] = 500
    scaler, scaled = scaling.Scaler("peak", 2, False, lag_features=1).update(form(values))
    assert scaled[200, 0] == scaled[200, 1] == 2
    assert scaler.count_clipped() == 1


def test_a_file_without_features_has_no_clipped_feature_values(command):
    labels = amounts(600)[:, 0]
    labels[400:] *= 5
    pd.DataFrame({"t": np.arange(600), "y": labels}).to_csv("d.csv", index=False)
    summary = command(data__path="d.csv", data__time="t", **ONE | {"step_sizes": 0.001})
    assert scaling.OUT_OF_RANGE not in summary["groups"][0]["counts"]
    live = rr.load("out").best.live()
    for time in range(600, 605):
        live.learn_one({"t": time}, 3000.0)
    assert not live.counts.get(scaling.OUT_OF_RANGE)
