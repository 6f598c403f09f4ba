"""Logs as people keep them, through the command: the verdict must be true."""

import json
import pathlib

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import rolling_regret as rr

EXHAUSTIVE = pytest.mark.exhaustive
LOG = {"data__path": "log.csv", "learners": "", "window": 200, "regret__enabled": False}


def log(count=1200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.integers(18, 80, count), "kind": rng.choice([*"abcd"], count)})
    p = 1 / (1 + np.exp(-2 * rng.normal(size=count)))
    return frame.assign(p=p, y=1 * (rng.random(count) < p))


def audited(command, frame, *flags, logged="p", **keys):
    frame.to_csv("log.csv", index=False)
    return command(*flags, data__logged=logged, **LOG | keys)["runs"][0]


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        ({"p_fraud": 1}, ("legit", "fraud")),
        ({"score": 1}, ("legit", "fraud")),
        ({"p_not_fraud": 0}, ("legit", "fraud")),
        ({"p_spam": 1, "p_not_spam": 0}, ("not_spam", "spam")),
        ({"p_1": 1, "p_0": 0}, (0, 1)),
        ({"p_0": 0}, (0, 1)),
    ],
)
def test_probabilities_are_matched_to_their_classes(command, columns, classes):
    frame = log().round(2).assign(p=lambda x: x.p.clip(0.01, 0.99))
    given = {name: frame.p if own else 1 - frame.p for name, own in columns.items()}
    table = pd.DataFrame(given).assign(y=np.take(classes, frame.y))
    run = audited(command, table, logged=",".join(columns))
    assert run["mean_loss"] == pytest.approx(metrics.log_loss(frame.y, frame.p), rel=1e-5)
    assert run["auc"] == pytest.approx(metrics.roc_auc_score(frame.y, frame.p), abs=0.005)


@pytest.mark.parametrize("numbered", [pytest.param(True, marks=EXHAUSTIVE), False])
def test_many_classes_in_any_order(command, numbered):
    rng, size = np.random.default_rng(0), 12 if numbered else 3
    p = rng.dirichlet(np.ones(size) / 2, 900).clip(1e-4)
    p /= p.sum(axis=1, keepdims=True)
    y = (np.log(p) + rng.gumbel(size=p.shape)).argmax(axis=1)
    table = pd.DataFrame({f"p_{k}": p[:, k] for k in sorted(range(size), key=str)})
    names = np.array(range(12) if numbered else ["water", "cloud", "land"])
    run = audited(command, table.assign(y=names[y]), logged=",".join(table), model__loss="logistic")
    assert run["mean_loss"] == pytest.approx(-np.log(p[np.arange(900), y]).mean(), rel=1e-5)


def test_a_rounded_pair_is_one_model_and_one_that_is_not_normalised_is_refused(command):
    frame = log()
    pair = pd.DataFrame({"p_0": np.floor(100 - 100 * frame.p) / 100, "p_1": frame.p.round(2)})
    pair.assign(y=frame.y).to_csv("log.csv", index=False)
    assert len(command(data__logged="p_0,p_1", **LOG)["runs"]) == 1
    (0.9 * pair).assign(y=frame.y).to_csv("log.csv", index=False)
    assert "do not sum to 1" in command(data__logged="p_0,p_1", workdir="b", status=2, **LOG)


def test_labels_are_joined_by_id_and_late_ones_need_overwrite(command):
    frame = log().assign(id=[f"r{i}" for i in range(1200)])
    frame[["id", "y"]][:1000].sample(frac=1, random_state=0).to_csv("y.csv", index=False)
    frame.drop(columns="y").to_csv("log.csv", index=False)
    keys = LOG | {"data__logged": "p", "data__labels": "y.csv"}
    assert "data.id=id" in command(status=2, **keys)
    keys |= {"data__id": "id"}
    (run,) = command(**keys)["runs"]
    assert run["mean_loss"] == pytest.approx(metrics.log_loss(frame.y[:1000], frame.p[:1000]))

    frame[["id", "y"]].drop(index=5).to_csv("y.csv", index=False)
    assert "--overwrite" in command(status=2, **keys)
    pathlib.Path("out/notes.txt").write_text("mine")
    assert "5,000" in command("--overwrite", status=2, **keys | {"window": 5000})
    assert rr.load("out").runs[0].summary == run  # A failed start left the old results.
    command("--overwrite", **keys)
    assert rr.load("out").runs[0].summary["samples"] == 1199
    assert len(rr.load("out").runs[0].periods()["start"]) == 5
    assert pathlib.Path("out/notes.txt").exists() and not list(pathlib.Path("out").glob(".*/"))


def test_a_change_is_found_dated_alerted_resumed_and_over(command):
    frame = log(16_000)
    struck = (frame.kind == "c") & (frame.index >= 5000) & (frame.index < 10_000)
    frame.loc[struck & (frame.index % 3 > 0), "y"] = 0
    assert audited(command, frame[:5000], "--alert", window=500)["audit"]["verdict"] == "fine"
    frame[:9000].to_csv("log.csv", index=False)
    command("--alert", data__logged="p", status=3, draw=True, **LOG | {"window": 500})
    audit = json.loads(pathlib.Path("out/summary.json").read_text())["runs"][0]["audit"]
    (found,) = audit["findings"]
    assert (audit["verdict"], found["column"], found["value"]) == ("degraded", "kind", "c")
    rows = frame[found["since"] : 9000].query("kind == 'c'")
    assert abs(found["since"] - 5000) <= 500 and found["rows"] == len(rows)
    assert (found["observed"], found["predicted"]) == pytest.approx((rows.y.mean(), rows.p.mean()))
    assert "is degraded: it has changed where 'kind' is 'c'" in command.said
    assert pathlib.Path("out/figures/finding_1.png").exists()
    resumed = audited(command, frame, "--alert", window=500)["audit"]
    assert resumed["verdict"] == "fine" and 10_000 <= resumed["degraded_until"] <= 12_500
    whole = audited(command, frame, window=500, workdir="whole")["audit"]
    assert whole["degraded_until"] == resumed["degraded_until"]


@pytest.mark.parametrize("periods", [6, 40])
def test_a_constant_bias_is_corrected_once(command, periods):
    frame = log(200 * periods).assign(p=lambda x: 3 * x.p / (1 + 2 * x.p))
    audit = audited(command, frame)["audit"]
    assert audit["verdict"] == "miscalibrated" and audit["findings"][0]["since"] == 0
    assert "Correct it once" in command.said


def test_too_short_a_log_is_undecided(command):
    audit = audited(command, log(500))["audit"]
    assert audit["verdict"] == "undecided" and "there are 2" in audit["cause"]


def test_rows_of_one_time_never_teach_each_other(command):
    rng, days = np.random.default_rng(0), np.repeat(pd.date_range("2024-01-01", periods=300), 10)
    y = np.repeat(3 * rng.normal(size=300), 10) + rng.normal(size=3000)
    frame = pd.DataFrame({"day": days, "x": rng.normal(size=3000), "p": 0.0, "y": y})
    audit = audited(command, frame, data__time="day")["audit"]
    assert audit["stale"] <= 1 and audit["verdict"] == "fine"


@pytest.mark.parametrize("apart", [pytest.param(False, marks=EXHAUSTIVE), True])
def test_a_label_teaches_only_once_it_is_known(command, apart):
    rng, hours = np.random.default_rng(0), pd.date_range("2024-01-01", periods=2000, freq="h")
    y = np.convolve(rng.normal(size=2023), np.ones(24), "valid")
    frame = pd.DataFrame({"t": hours, "x": rng.normal(size=2000), "p": 0.0, "y": y})
    expected = audited(command, frame, data__time="t", data__label_delay="24h", workdir="delay")
    frame.insert(0, "known", hours + pd.Timedelta("24h"))
    keys = {"data__time": "t", "data__label_time": "known"}
    if apart:
        frame.assign(id=frame.index)[["id", "known", "y"]][::-1].to_csv("y.csv", index=False)
        frame = frame.assign(id=frame.index).drop(columns=["known", "y"])
        keys |= {"data__labels": "y.csv", "data__id": "id"}
    found = audited(command, frame, **keys)
    assert found["baselines"]["last_label"] == expected["baselines"]["last_label"]
    assert found["audit"]["stale"] <= 1 and found["audit"]["verdict"] == "fine"


@EXHAUSTIVE
def test_real_logs(command, real_data):
    keys = {"learners": "", "regret__enabled": False}
    census = command(
        data__path=real_data / "census_log.parquet", data__logged="predicted_probability", **keys
    )
    assert census["runs"][0]["audit"]["verdict"] in ("fine", "miscalibrated")
    keys |= {"data__path": real_data / "flights_log.csv.gz", "data__time": "time"}
    audit = command(workdir="b", data__logged="monthly", **keys)["runs"][0]["audit"]
    first = audit["findings"][0]
    assert (audit["verdict"], first["column"], first["range"]) == (
        "miscalibrated",
        "hour",
        [None, 6],
    )


def dated(count=6000):
    rng, frame = np.random.default_rng(0), log(count)
    frame = frame.assign(id=frame.index, t=pd.date_range("2025-01-01", periods=count, freq="30min"))
    return frame.assign(known=frame.t + pd.to_timedelta(rng.integers(1, 72, count), "h"))


def test_a_nightly_job_goes_on_while_labels_are_outstanding(command):
    frame, samples = dated(), []
    keys = LOG | {"data__logged": "p", "data__time": "t", "data__labels": "y.csv"}
    for night in ("2025-03-01", "2025-03-02", "2025-03-03"):
        frame[frame.t < night].drop(columns=["known", "y"]).to_csv("log.csv", index=False)
        frame[frame.known < night].sort_values("known")[["id", "known", "y"]].to_csv(
            "y.csv", index=False
        )
        summary = command(data__id="id", data__label_time="known", **keys)
        samples.append(summary["runs"][0]["samples"])
    assert summary["resumed_at"] == samples[1] > samples[0] > 2600


@pytest.mark.parametrize(
    ("days", "kind"), [pytest.param(15, "suspected", marks=EXHAUSTIVE), (45, "degraded")]
)
def test_a_huge_fault_is_named_at_once_and_nothing_else_is_blamed(command, days, kind):
    frame, rng = dated(8000).drop(columns=["id", "known"]), np.random.default_rng(1)
    since = frame.t.max() - pd.Timedelta(days=days)
    frame["y"] = (
        frame.pop("y") * 0
        + frame.p
        + rng.normal(size=8000)
        + 20 * (frame.kind == "c") * (frame.t > since)
    )
    (found,) = audited(command, frame, data__time="t", window=1000)["audit"]["findings"]
    assert (found["kind"], found["column"], found["value"]) == (kind, "kind", "c")
    assert abs(pd.Timestamp(found["date"]) - since) < pd.Timedelta(days=8)
