import jax
import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from tests import reference


@pytest.mark.parametrize("delay", [0, 24])
def test_the_bound_holds_on_every_window_though_the_scale_jumps_tenfold(delay):
    rng, window = np.random.default_rng(0), 400
    labels = np.float32(rng.standard_t(3, 8000) * np.repeat([1, 10, 1, 0, 1], 1600))
    lower, upper = map(
        np.asarray, jax.jit(lambda y: rr.conformal(0 * y, y, 0.9, window, delay))(labels)
    )
    assert np.isinf(upper[: delay + 1]).all() and np.isfinite(upper[delay + 1 :]).all()
    step, level = min(1.5 / np.sqrt(window), 2 / (delay + 1)), np.log(upper[delay:])
    missed = reference.sums((labels < lower) | (labels > upper), window) / window
    rise = level[window:] - level[:-window]
    assert (missed[window : len(rise)] <= 0.1 + rise[window:] / (step * window) + 1e-4).all()
    assert abs(missed[window:4400].mean() - 0.1) < 0.01


def test_an_interval_does_not_see_its_label_and_needs_no_scale():
    labels = np.random.default_rng(0).normal(size=300)
    upper = rr.conformal(np.zeros(300), labels, label_delay=2)[1]
    changed = rr.conformal(
        np.zeros(300), np.where(np.arange(300) < 100, labels, 1e3), label_delay=2
    )
    np.testing.assert_array_equal(changed[1][:103], upper[:103])
    np.testing.assert_allclose(
        rr.conformal(np.zeros(300), 1e6 * labels, label_delay=2)[1], 1e6 * upper, 1e-3
    )


@pytest.mark.parametrize("delay", [0, 5])
def test_the_command_a_resume_and_live_give_the_librarys_intervals(command, delay):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=900)}).assign(y=lambda f: f.x + rng.normal(size=900))
    frame.to_csv("d.csv", index=False)
    keys = {"data__path": "d.csv", "window": 100, "coverage": 0.8, "data__label_delay": delay}
    keys |= {"learners": "ogd", "step_sizes": 0.1, "stride": 1, "regret__enabled": False}
    command(data__limit=600, **keys)
    live = rr.load("out").best.live()
    found = command(draw=True, **keys)["runs"][0]["intervals"]
    curve = rr.load("out").best.curve()
    middle = (curve["lower"] + curve["upper"]) / 2
    lower, upper = rr.conformal(middle, frame.y[:801].to_numpy(), 0.8, 100, delay)
    np.testing.assert_allclose(curve["upper"][delay + 1 :], upper[delay + 1 :], atol=1e-3)
    assert (
        found["worst"] == pytest.approx(curve["covered"].min()) and "80% intervals" in command.said
    )
    for row in range(600, 620):
        interval = live.predict_interval_one({"x": frame.x[row]})
        assert interval == pytest.approx((float(lower[row]), float(upper[row])), abs=1e-3)
        live.learn_one({"x": frame.x[row]}, frame.y[row])
        live.save("live")
        live = rr.Live.load("live")


def test_classes_have_no_intervals(command):
    assert "one number" in command(coverage=0.9, data__generator="abrupt_classes", status=2)
