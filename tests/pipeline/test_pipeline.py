"""Scores are of the true labels, and predicting changes no weights."""

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret._core.chunks import Row
from rolling_regret.data.batch import Batch
from rolling_regret.pipeline.label_queue import LabelQueue, WaitingRow

KEYS = {"data__path": "d.csv", "learners": "ogd", "step_sizes": 0.1, "regret__enabled": False}


def replay(live, frame, weights=None):
    """Each row's prediction from before it was learnt."""
    predictions = []
    for index, row in enumerate(frame.to_dict("records")):
        predictions.append(live.predict_one(row))
        live.learn_one(row, row["y"], 1.0 if weights is None else float(weights[index]))
    return np.array(predictions)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("squared", lambda p, y: (p - y) ** 2 / 2),
        ("pinball", lambda p, y: np.abs(p - y) / 2),
        ("poisson", lambda p, y: p - y * np.log(p) + y * np.log(y) - y),
    ],
)
@pytest.mark.parametrize("outlier", [500.0, 1e30])
def test_an_outlier_is_scored_as_it_is_and_learnt_as_clipped(command, loss, formula, outlier):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(400), "w": 0.5 + rng.random(400)})
    frame["y"] = 1 + frame.x + rng.random(400)
    clipped = frame.copy()
    frame.loc[350, "y"], clipped.loc[350, "y"] = outlier, frame.y[:350].max()
    frame.loc[370, "w"], clipped.loc[370, "w"] = 1e4, frame.w[:370].max()
    keys = KEYS | {"model__loss": loss, "model__quantile": 0.5, "data__weight": "w", "window": 1}
    frame.to_csv("d.csv", index=False)
    command(**keys, data__limit=300, workdir="head")
    (summary,) = command(**keys)["runs"]

    made = replay(rr.load("head").best.live(), clipped[300:], clipped.w[300:].to_numpy())
    expected = frame.w[300:] * formula(made, frame.y[300:])
    losses = rr.load("out").best.curve()["window_loss"]
    np.testing.assert_allclose(losses[300:], expected, rtol=1e-3, atol=1e-5)
    assert summary["worst_loss"]["value"] == pytest.approx(expected.max(), rel=1e-3)
    others = np.delete(losses, [350, 370])
    assert summary["without_outliers"]["worst_loss"] == pytest.approx(others.max())


def test_an_outlier_does_not_choose_the_winner(command):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["a", "b"])
    frame["y"] = frame.a - frame.b + 0.1 * rng.normal(size=1500)
    keys = KEYS | {"step_sizes": "1e-4,0.3", "window": 200}
    for sign in (1, -1):  # One of the two favours the learner that predicts least.
        frame.loc[900, "y"] = sign * 1e9
        frame.to_csv("d.csv", index=False)
        command(**keys, workdir=f"out{sign}")
        assert rr.load(f"out{sign}").best.step_size == 0.3


def shops(days=120):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": pd.date_range("2024", periods=days).repeat(3)})
    frame["shop"] = ["a", "b", "c"] * days
    frame["x"] = rng.normal(size=len(frame))
    return frame.assign(y=np.tile([10, 100, 1000], days) * (1 + 0.1 * frame.x))


@pytest.mark.parametrize(
    "keys",
    [
        {"data__series": "shop"},
        {"data__series": "shop", "data__label_delay": 2, "coverage": 0.8},
        {"data__label_delay": "3d", "data__lags": 0, "data__scale": "standard"},
        {"data__label_delay": 20, "data__lags": 0, "data__scale": "maxabs"},
        {"data__label_delay": "9d", "data__lags": 0, "data__hashed": "shop", "data__hash_bits": 11},
    ],
    ids=["series", "late series", "by the clock", "by rows", "sparse"],
)
def test_every_way_to_predict_gives_the_commands_answer_and_changes_no_weights(command, keys):
    frame = shops()
    frame.loc[300, "x"] = 5  # A record, which moves a running scale.
    frame.to_csv("d.csv", index=False)
    keys = KEYS | {"data__time": "t", "step_sizes": 0.03, "window": 1} | keys
    command(**keys)
    command(**keys, data__limit=300, workdir="head")
    error = np.sqrt(2 * rr.load("out").best.curve()["window_loss"][300])
    run, day = rr.load("head").best, frame[300:303]
    live = run.live()
    before = live.params

    live.predict(day.assign(t=pd.Timestamp("2024-06-01")))  # All waiting labels are due by then.
    expected = run.predict(day)
    assert abs(expected[0] - day.y[300]) == pytest.approx(error, rel=1e-3)
    rows = day.to_dict("records")
    np.testing.assert_allclose(live.predict(day), expected, rtol=1e-5)
    np.testing.assert_allclose([live.predict_one(row) for row in rows], expected, rtol=1e-5)
    assert live.predict_one(rows[0], id="first") == pytest.approx(expected[0], rel=1e-5)
    np.testing.assert_array_equal(live.params, before)


def test_the_queue_releases_rows_in_order_however_they_came():
    queue = LabelQueue(1)
    for number in range(100):
        queue = queue.push(WaitingRow(Row(None, np.array([number])), number, 1.0, 2 * number))
    assert queue.count_due(21) == 11 and queue.count_due(199) == 100
    queue = queue.drop(11)
    assert [row.label for row in queue.peek(0, 89)] == list(range(11, 100))

    batch = Batch(np.array([[100.0], [101.0]]), np.array([100, 101]))
    queue, turn = queue.interleave(batch, 200, np.array([175, 173, 4]))
    assert turn.rows.labels[:6].tolist() == [11, 12, 100, 13, 101, 14]
    assert turn.scored.tolist() == [2, 4]
    assert [row.label for row in queue.peek(0, queue.size)] == [99, 100, 101]
