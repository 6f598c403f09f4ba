"""`rr.monitor`, and young logs through it."""

import pathlib

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import rolling_regret as rr


def numbers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=3200, freq="h")})
    frame["x"] = rng.normal(size=3200)
    frame["right"] = 3 * frame.x
    frame["y"] = frame.right + rng.normal(size=3200)
    frame.loc[1600:, "x"] = np.nan
    return frame.assign(p=3 * frame.x.fillna(0))


def test_it_gives_the_commands_verdict_and_leaves_no_trace(command, capsys):
    frame = numbers().drop(columns="right")
    report = rr.monitor(frame, logged="p", target="y", time="t", window=200)
    assert capsys.readouterr() == ("", "") and not list(pathlib.Path().iterdir())
    assert (report.verdict, report.cause, report.findings[0].column) == ("degraded", None, "x")

    frame.to_parquet("log.parquet")
    keys = {"data__logged": "p", "data__target": "y", "data__time": "t", "window": 200}
    summary = command(data__path="log.parquet", learners="", regret__enabled=False, **keys)
    (stored,) = summary["runs"][0]["audit"]["findings"]
    assert (stored["since"], stored["observed"]) == (1600, report.findings[0].observed)
    said = command.said
    assert all(line in said for line in str(report).splitlines())
    assert "why 'x' went blank" in said


def test_of_several_models_it_speaks_of_the_gravest():
    report = rr.monitor(numbers(), logged=["right", "p"], target="y", time="t", window=200)
    assert (report.name, report.verdict) == ("p", "degraded")
    assert report.models["right"].verdict == "fine" and "'right' is fine" in str(report)


def test_a_mistyped_key_is_named():
    with pytest.raises(rr.InputError, match="target"):
        rr.monitor(numbers(), logged="p", targt="y")


def test_rows_with_a_blank_prediction_are_skipped_and_counted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"p": rng.uniform(0.1, 0.9, 1003)})
    frame["y"] = 1 * (rng.random(1003) < frame.p)
    frame.loc[[0, 7, 500], "p"] = np.nan
    report = rr.monitor(frame, logged="p", window=200)
    kept = frame.dropna()
    assert report.audit.loss / 1000 == pytest.approx(metrics.log_loss(kept.y, kept.p), rel=1e-5)
    assert "3 rows skipped for a blank logged prediction." in report.notes


@pytest.mark.parametrize(
    ("column", "label", "other"),
    [("p", 0, "1"), ("p", "No", "Yes"), ("p_fraud", "ok", "fraud"), ("p", "ok", "not ok")],
)
def test_a_log_with_one_class_so_far_is_judged(column, label, other):
    report = rr.monitor(
        pd.DataFrame({column: [0.001] * 1000, "y": label}), logged=column, window=200
    )
    assert report.verdict == "undecided" and "too few events" in report.cause
    assert f"Logged: {column!r} is the probability of {other!r}." in report.notes
    assert report.audit.loss == pytest.approx(-1000 * np.log(0.999), rel=1e-4)


def test_a_class_that_has_not_occurred_is_taken_from_the_columns():
    chances = {"p_dog": 0.6, "p_eel": 0.001, "p_cat": 0.399}
    frame = pd.DataFrame(chances | {"y": ["dog", "cat", "dog", "cat", "dog"] * 200})
    report = rr.monitor(frame, logged=list(chances), window=200)
    assert report.verdict == "fine"
    assert report.audit.loss == pytest.approx(-600 * np.log(0.6) - 400 * np.log(0.399), rel=1e-5)
