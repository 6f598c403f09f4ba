import math

import jax
import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.models import base, ensemble
from rolling_regret.sklearn import OnlineClassifier
from tests import reference


def crossed(count=1500):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.uniform(-1, 1, (count, 2)), np.ones(count)]
    return rows, rows[:, 0] * rows[:, 1]


@pytest.mark.exhaustive
def test_on_every_window_it_is_within_its_bound_of_each_member():
    (rows, product), window = crossed(3000), 100
    labels = np.where(np.arange(3000) // 500 % 2, rows[:, 0] > 0, product > 0).astype(np.int32)
    optimizer, model = rr.ensemble(3, 2, window)

    def step(state, sample):
        members = -ensemble.predict_members(state.params, sample[0][None])[:, 0, sample[1]]
        state, outputs = rr.scan_stream(
            optimizer, model, state, jax.tree.map(lambda x: x[None], sample)
        )
        return state, outputs.losses - members

    excess = reference.sums(
        np.float64(jax.lax.scan(step, rr.init_state(optimizer, model), (rows, labels))[1]), window
    )
    assert 0 < excess.max() <= math.log(4 * window) + 1 and excess.min(axis=0).max() < -5


def test_numbers_of_any_size_with_weights_late_labels_and_a_resume():
    rows, product = crossed()
    weights = np.arange(1500) % 5 > 0
    data = rows, np.where(weights, 1e4 + 1e3 * product, -1e9), 1.0 * weights
    optimizer, model = rr.ensemble(3, label_delay=3)
    found = rr.run(optimizer, model, data, label_delay=3)
    assert np.std((found.predictions - data[1])[-500:][weights[-500:]]) < 0.3 * np.std(
        1e3 * product
    )
    whole, head = (rr.run(optimizer, model, tuple(x[:count] for x in data)) for count in (600, 250))
    tail = rr.run(optimizer, model, tuple(x[250:600] for x in data), state=head.state)
    np.testing.assert_array_equal(tail.losses, whole.losses[250:])


def test_exported_weights_give_the_models_own_scores():
    rows, _ = crossed(4)
    model = ensemble.Ensemble(3, 2).with_scores()
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    weights = jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)
    expected = jax.jit(model.evaluate)(weights, rows[0], 0, None).aux
    arrays, rho = model.export(weights)
    np.testing.assert_allclose(base.exported_scores(arrays, rho, rows)[0], expected, atol=1e-4)
    np.testing.assert_allclose(base.exported_scores(arrays, rho, rows[0]), expected, atol=1e-4)


@pytest.mark.exhaustive
def test_the_report_offers_it_and_it_serves(command):
    rows, product = crossed()
    frame = pd.DataFrame(
        {"a": rows[:, 0], "b": rows[:, 1], "y": np.where(product > 0, "same", "other")}
    )
    frame.to_csv("d.csv", index=False)
    keys = {"data__path": "d.csv", "window": 200, "burn_in": 500}
    command(learners="auto", workdir="linear", **keys)
    assert "learners=auto,ensemble" in command.said
    command(learners="auto,ensemble", draw=True, **keys)
    best = rr.load("out").best
    assert best.learner == "ensemble" and np.mean(best.predict(frame) == frame.y) > 0.9
    live = best.live()
    live.learn_one({"a": 0.5, "b": 0.5}, "same")
    live.save("live")
    assert rr.Live.load("live").predict_proba_one({"a": -0.5, "b": 0.5})["other"] > 0.9
    assert (
        OnlineClassifier("ensemble", max_iter=1)
        .fit(rows[:, :2], frame.y)
        .score(rows[:, :2], frame.y)
        > 0.9
    )
    assert "cannot take model.loss" in command(
        learners="ensemble", model__loss="hinge", workdir="b", status=2, **keys
    )
