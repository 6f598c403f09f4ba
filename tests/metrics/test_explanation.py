"""`explain` names the cause that was planted, and no drift where there is none."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret.metrics import evidence
from tests.experiment.test_resume import content

WINDOW = 300
KEYS = {"data__path": "d.csv", "learners": "ogd", "step_sizes": 0.3, "window": WINDOW}


def write_stream(cause, rows=5500):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(5500, 3)) * [1, 50, 0.01], columns=["a", "b", "c"])
    is_late = np.arange(5500) >= 4800
    noise = 0.3 * rng.normal(size=5500) * np.where(is_late & (cause == "noise"), 5, 1)
    frame["y"] = frame.a + frame.b / 50 * np.where(is_late & (cause == "drift"), -2, 1) + noise
    if cause == "outlier":
        frame.loc[[4900, 4950], "y"] += 25
    frame[:rows].to_csv("d.csv", index=False)


@pytest.mark.parametrize("cause", ["start", "drift", "noise", "outlier", "none"])
def test_a_planted_cause_is_found(command, cause):
    write_stream(cause)
    command(burn_in=1000 * (cause == "none"), **KEYS)
    found = rr.load("out").best.explain()
    assert found.cause == cause and found.text in command.said
    if cause == "start":
        assert found.start < WINDOW and "After the start, the window from" in found.text
    elif cause != "none":
        assert found.start > 4800 - WINDOW
    # The weight of b fell from 1 to -2 standard deviations.
    assert found.weights == ({"b": pytest.approx(-3, abs=0.3)} if cause == "drift" else {})


def test_a_file_that_grows_gets_a_fresh_runs_explanation(command):
    write_stream("drift", rows=5100)
    command(**KEYS)
    write_stream("drift")
    assert command(**KEYS)["resumed_at"] == 5100
    command(workdir="fresh", **KEYS)
    assert content("out") == content("fresh")


def test_without_regret_there_is_no_explanation(command):
    write_stream("drift", rows=700)
    command(regret__enabled=False, **KEYS)
    with pytest.raises(rr.InputError, match="no explanation"):
        rr.load("out").best.explain()


def examine(features, labels, num_classes=0):
    stretch = evidence.Stretch(features, labels, np.arange(len(labels)), num_classes)
    return stretch.examine(np.ones(500), start=500, calm_loss=np.inf)


@pytest.mark.parametrize("kind", ["heavy tails", "runs", "growing noise", "shifting features"])
def test_fixed_weights_seldom_look_like_drift(kind):
    alarms = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        features = rng.normal(size=(1500, 6))
        noise = rng.standard_t(2 if kind == "heavy tails" else 50, 1500)
        if kind == "runs":
            noise = np.convolve(noise, np.ones(5), "same")
        if kind == "growing noise":
            noise[700:] *= 6
        if kind == "shifting features":
            features[700:] += 1
        alarms += examine(features, features.sum(axis=1) + noise).drift >= 1
    assert alarms <= 2


def test_a_sparse_feature_is_named_by_its_own_index_with_its_twin():
    rng = np.random.default_rng(0)
    features = np.zeros((1500, 2000))
    features[:, 1700] = rng.normal(size=1500)
    features[:, 30] = features[:, 1700] + 0.1 * rng.normal(size=1500)
    labels = (
        np.where(np.arange(1500) < 700, 1, -1) * features[:, 1700] > rng.logistic(size=1500) / 3
    )
    found = examine(sparse.csr_array(features), labels, num_classes=2)
    assert {found.features[0], found.partner} == {30, 1700} and found.changes[0] < 0


@pytest.mark.parametrize("length", [150, 300])
def test_a_weight_that_flips_and_flips_back_is_drift(length):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 2))
    weight = np.where((np.arange(1500) >= 600) & (np.arange(1500) < 600 + length), -2, 2)
    found = examine(features, weight * features[:, 0] + features[:, 1] + rng.normal(size=1500))
    assert found.drift > 1 and found.staleness > 2
    assert found.features[:2].tolist() == [0, evidence.NO_FEATURE] and found.changes[0] < -3


def test_a_change_in_one_category_blames_neither_the_others_nor_the_intercept():
    rng = np.random.default_rng(0)
    features = np.eye(3)[rng.integers(3, size=1500)]
    labels = rng.normal(size=1500) - 6 * features[:, 1] * (np.arange(1500) >= 700)
    found = examine(features, labels)
    assert found.features[:2].tolist() == [1, evidence.NO_FEATURE]
    assert found.changes[0] == pytest.approx(-6 * features[:, 1].std(), rel=0.15)


def test_a_change_of_level_is_the_intercepts():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1500, 3)) + 5
    found = examine(features, features[:, 0] + rng.normal(size=1500) + 3 * (np.arange(1500) >= 700))
    assert found.features[0] == evidence.INTERCEPT and found.changes[0] == pytest.approx(3, abs=0.5)


def test_a_stream_of_one_window_is_not_called_usual(command):
    write_stream("none", rows=WINDOW + 20)
    command(**KEYS)
    assert "too short" in rr.load("out").best.explain().text
