"""Logged models and times, through the command."""

import pathlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import rolling_regret as rr
from experiments import audit as logs
from experiments import frozen_trees

LOG = {"data__path": "log.csv", "data__logged": "p", "learners": "", "data__scale": "none"}


@pytest.fixture
def log(command):
    """3,000 hours with a gap of two days, and a classifier that is wrong from halfway."""
    found = logs.generate_log("logistic", 3, "drift", seed=0, periods=3)
    hours = np.arange(3000) + 48 * (np.arange(3000) >= 1700)
    frame = pd.DataFrame(found.data[0], columns=list("abc"))
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    frame["y"], frame["p"] = np.array(["no", "yes"])[found.data[1]], found.predictions
    frame.to_csv("log.csv", index=False)
    return frame, found


def test_the_command_gives_the_librarys_audit_and_regret_beside_a_learner(command, log):
    frame, found = log
    settings = LOG | {"learners": "ogd", "step_sizes": 0.03, "window": 500, "data__label_delay": 5}
    summary = command(**settings, model__intercept=False)
    assert summary["groups"][0]["features"] == 3 and summary["groups"][0]["target"] == "y"
    learner, logged = rr.load("out").runs
    expected = rr.audit(found.predictions, found.model, found.data, 500, 5)
    np.testing.assert_allclose(logged.periods()["recoverable"], expected.recoverable, atol=1e-6)
    assert logged.periods()["stale"].tolist() == [False] * 3 + [True] * 3
    losses = -np.log(np.where(found.data[1], frame.p, 1 - frame.p))
    worst = rr.window_regret(losses, found.model, found.data, 500).worst
    assert logged.summary["worst_regret"]["lower"] == pytest.approx(worst.lower, rel=0.02)
    assert logged.summary["worst_regret"]["noise"] == 1.5
    assert logged.summary["auc"] == pytest.approx(
        metrics.roc_auc_score(found.data[1], frame.p), abs=1e-4
    )
    assert learner.summary["worst_loss"]["value"] < logged.summary["worst_loss"]["value"]
    audit = logged.summary["audit"]  # Three periods could still be a burst.
    assert (audit["verdict"], audit["findings"][0]["kind"]) == ("undecided", "suspected")
    assert 1500 <= audit["findings"][0]["since"] <= 2000
    with pytest.raises(rr.InputError, match="only the predictions are known"):
        logged.predict(frame)


def test_with_times_it_speaks_in_dates_and_resumes_exactly(command, log):
    frame, _ = log
    settings = LOG | {"learners": "ogd", "step_sizes": 0.03, "data__time": "when"}
    settings |= {"window": "21d", "data__label_delay": "24h"}
    whole = command(**settings, workdir="whole", draw=True)
    assert "window = 21d is taken as 504 samples" in command.err
    page = pathlib.Path("whole/report.html").read_text()
    assert "the same time one period ago" in page and "in samples" not in page
    for run in whole["runs"]:
        for worst in (run["worst_loss"], run["worst_regret"]):
            first, last = frame.when[worst["start"]], frame.when[worst["start"] + 503]
            assert pd.Timestamp(worst["span"]["first"]) == first
            assert worst["span"]["seconds"] == (last - first).total_seconds()
    labels = frame.set_index("when").y
    ago = labels.asof(labels.index - pd.Timedelta("21D")).to_numpy()
    last = labels.asof(labels.index - pd.Timedelta("24h")).fillna("no").to_numpy()
    errors = {name: x["mean"] for name, x in whole["runs"][0]["baselines"].items()}
    assert errors["last_label"] == pytest.approx(np.mean(last != labels))
    assert errors["period_ago"] == pytest.approx(
        np.mean(np.where(pd.isna(ago), last, ago) != labels)
    )
    command(**settings, data__limit=1234)
    assert command(**settings)["runs"] == whole["runs"]
    resumed, unbroken = (rr.load(x).runs[1].periods() for x in ("out", "whole"))
    np.testing.assert_equal(resumed, unbroken)


@pytest.mark.exhaustive
def test_a_delay_by_the_clock_is_one_in_samples_where_the_spacing_is_even(command, log):
    settings = LOG | {
        "data__time": "when",
        "data__limit": 1600,
        "learners": "ogd",
        "step_sizes": 0.1,
    }
    clock, count = (
        command(**settings, data__label_delay=x, workdir=f"out{x}")["runs"] for x in ("24h", 23)
    )
    assert [x["mean_loss"] for x in clock] == [x["mean_loss"] for x in count]
    assert clock[1]["audit"] == count[1]["audit"]


@pytest.mark.exhaustive
def test_a_pipes_verdict_comes_as_its_period_ends(log):
    lines = pathlib.Path("log.csv").read_text().splitlines(keepends=True)
    keys = ["data.path=-", "data.logged=p", "learners=", "window=200", "data.time=when"]
    arguments = [sys.executable, "-m", "rolling_regret", "--workdir=out"]
    arguments += [f"--config.{key}" for key in keys]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdin.writelines(lines[:201])
        process.stdin.flush()
        said = next(line for line in process.stderr if "in the period" in line)
        process.kill()
    assert "no sign of staleness in the period from 2024-01-01" in said


def test_each_period_of_a_pipe_is_announced(command, log, monkeypatch):
    log[0][:300].to_csv("log.csv", index=False)
    with open("log.csv") as rows:
        monkeypatch.setattr(sys, "stdin", rows)
        command(**LOG | {"data__path": "-"}, data__time="when", window=100, regret__enabled=False)
    assert "no sign of staleness in the period from 2024-01-01" in command.err
    assert command.err.count("in the period") == 3


def test_columns_are_matched_to_models_and_classes(command):
    rng = np.random.default_rng(0)
    p = rng.dirichlet([1, 1, 1], 400)
    labels = (np.log(p) + rng.gumbel(size=p.shape)).argmax(axis=1)
    columns = {"p_dog": p[:, 1], "p_eel": p[:, 2], "p_cat": p[:, 0], "q": 1 - p[:, 0]}
    columns |= {"y": np.array(["cat", "dog", "eel"])[labels], "z": labels == 0, "w": p[:, 1]}
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    settings = LOG | {"window": 200, "regret__enabled": False, "data__weight": "w"}
    (run,) = command(**settings | {"data__logged": "p_dog,p_eel,p_cat"}, data__target="y")["runs"]
    assert run["mean_loss"] == pytest.approx(np.mean(-p[:, 1] * np.log(p[np.arange(400), labels])))
    settings |= {"data__logged": "q,p_cat,p_dog", "data__ignore": "p_eel,y"}
    runs = command(**settings, data__target="z", workdir="two")["runs"]
    assert [x["learner"] for x in runs] == ["model logged in 'q,p_cat'", "model logged in 'p_dog'"]
    assert "for each of the 3 classes" in command(
        **LOG | {"data__logged": "q"}, data__target="y", status=2, workdir="three"
    )


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda x: x[::-1], {"data__time": "when"}, "rows are out of order"),
        (lambda x: x, {"window": "7d"}, "name a column in data.time"),
        (lambda x: x, {"window": "1m", "data__time": "when"}, "15min"),
        (lambda x: x, {"window": "10min", "data__time": "when"}, "usually 1 hour apart"),
        (lambda x: x, {"data__time": "a"}, "line 4 has -1.39224, after a row of 0.62915"),
        (lambda x: x, {"data__shuffle": True}, "do not shuffle"),
        (lambda x: x, {"model__loss": "hinge"}, "logistic loss"),
        (lambda x: x, {"data__target": "p"}, "data.target and data.logged name 'p' twice"),
        (lambda x: x.assign(p=x.p.where(x.index != 7, 2)), {}, "Sample 7 (from 0) has logged 2"),
    ],
)
def test_refusals(command, log, change, settings, cause):
    change(log[0]).to_csv("log.csv", index=False)
    assert cause in command(**LOG | settings, status=2)


def test_a_few_rows_out_of_order_get_a_warning(command, log):
    log[0].iloc[np.r_[0:5, 6, 5, 7:300]].to_csv("log.csv", index=False)
    command(**LOG, data__time="when", window=100, regret__enabled=False)
    assert "line 8 has 2024-01-01 05:00, after a row of 2024-01-01 06:00" in command.err
    assert "1 rows out of order" in command.said


@pytest.mark.exhaustive
def test_trees_frozen_in_2011_are_stale_in_2012(command, real_data):
    frozen_trees.write_log(real_data / "bike_hourly.csv", "log.csv")
    settings = {"data__time": "time", "data__label_delay": "24h", "window": "30d"}
    (run,) = command(data__path="log.csv", data__logged="forecast", learners="", **settings)["runs"]
    assert run["audit"]["periods"] == 12 and run["audit"]["stale"] >= 10
