"""Data that gains rows, and sweeps that gain runs."""

import pathlib

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.data import infer as inference
from rolling_regret.experiment import group

SETTINGS = {"learners": "ogd", "step_sizes": 0.1, "window": 50, "regret__enabled": False}


@pytest.fixture
def frame(command):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(3000) < 0.01, np.nan, rng.normal(size=3000))
    return pd.DataFrame(
        {"a": rng.normal(size=3000), "k": rng.choice(["u", "v"], 3000), "y": labels}
    )


def write(frame, name):
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_csv(name, index=False)


@pytest.mark.parametrize("name", ["d.csv", "d.csv.gz", "d.parquet", "d*.csv"])
def test_more_rows_give_the_unbroken_runs_results(command, frame, name):
    settings = SETTINGS | {"data__path": name, "data__lags": 2}
    for begin, end in ((0, 2800), (2800, 2900), (2900, 3000)):
        write(frame[begin * ("*" in name) : end], name.replace("*", str(begin)))
        found = command(**settings)
    whole = command(**settings, workdir="whole")
    assert found["runs"] == whole["runs"] and found["resumed_at"] == frame.y[:2900].count()
    assert found["groups"] == whole["groups"]
    assert command(**settings)["runs"] == whole["runs"]


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_a_change_to_what_was_learnt_is_refused(command, frame, name):
    write(frame[:2000], name)
    before = command(**SETTINGS, data__path=name)
    frame.loc[1500, "a"] = 0
    write(frame, name)
    assert "it has changed" in command(**SETTINGS, data__path=name, status=2)
    assert rr.load("out").summary == before


@pytest.mark.parametrize(("half", "whole"), [("8", "86.591"), ("", "86.591"), ("ca", "cat")])
def test_a_last_line_that_was_half_written_ends_as_in_a_fresh_run(command, frame, half, whole):
    frame = frame.assign(y=np.where(frame.a > 0, "cat", "dog")) if whole == "cat" else frame
    for last in (half, f"{whole}\n2,v,{whole}\n"):
        pathlib.Path("d.csv").write_text(f"{frame.to_csv(index=False)}1,u,{last}")
        found = command(**SETTINGS, data__path="d.csv")
    fresh = command(**SETTINGS, data__path="d.csv", workdir="fresh")
    assert (found["runs"], found["groups"]) == (fresh["runs"], fresh["groups"])
    np.testing.assert_equal(rr.load("out").best.curve(), rr.load("fresh").best.curve())


def test_rows_that_a_logger_appends_during_a_run_are_learnt_once(command, frame, monkeypatch):
    def logging(*arguments, infer=inference.infer_schema):
        frame[2000:].to_csv("d.csv", mode="a", header=False, index=False)
        return infer(*arguments)

    write(frame[:2000], "d.csv")
    with monkeypatch.context() as patch:
        patch.setattr(inference, "infer_schema", logging)
        command(**SETTINGS, data__path="d.csv")
    (run,) = command(**SETTINGS, data__path="d.csv")["runs"]
    assert run["samples"] == frame.y.count()
    assert [run] == command(**SETTINGS, data__path="d.csv", workdir="fresh")["runs"]


def test_a_run_that_is_added_after_a_new_category_gets_the_same_columns(command, frame):
    write(frame[:1000], "d.csv")
    command(**SETTINGS, data__path="d.csv")
    write(pd.concat([frame[:1000], frame[1000:].assign(k="new")]), "d.csv")
    found = command(**SETTINGS | {"step_sizes": "0.1,0.100001"}, data__path="d.csv")
    assert {group["features"] for group in found["groups"]} == {4}
    first, added = (run["mean_loss"] for run in found["runs"])
    assert added == pytest.approx(first, rel=1e-4)


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
@pytest.mark.parametrize(("column", "said"), [("k", "categories of 'k'"), ("y", "classes of 'y'")])
def test_a_new_category_or_class_starts_the_runs_again(command, frame, name, column, said):
    frame["y"] = np.where(frame.a > 0, "yes", "no")
    frame.loc[2500::7, column] = "a new one"
    write(frame[:2000], name)
    before = command(**SETTINGS, data__path=name)

    assert "seed was" in command(**SETTINGS, data__path=name, seed=1, status=2)
    write(frame.assign(a=frame.a.mask(frame.index == 1500, 0)), name)
    command(**SETTINGS, data__path=name, status=2)
    write(frame, name)
    assert "seed was" in command(**SETTINGS, data__path=name, seed=1, status=2)
    assert rr.load("out").summary == before

    found = command(**SETTINGS, data__path=name)
    assert said in command.err and "start again" in command.err
    assert found == command(**SETTINGS, data__path=name, workdir="fresh")


def test_a_short_files_window_moves_in_a_few_steps(command, frame):
    settings = SETTINGS | {"data__path": "d.csv"}
    del settings["window"]
    nights = []
    for rows in (320, 400, 590, 650, 1100):
        write(frame[:rows], "d.csv")
        found = command(**settings)
        nights.append((found["runs"][0]["window"], bool(found["resumed_at"])))
    assert nights == [(75, False), (75, True), (75, True), (150, False), (1000, False)]
    assert found == command(**settings, workdir="fresh")


def test_events_at_random_times_go_on_and_equal_a_fresh_run(command, frame):
    gaps = np.random.default_rng(1).exponential(3600, len(frame)).round()
    frame.insert(0, "t", pd.to_datetime(1.7e9 + gaps.cumsum(), unit="s"))
    settings = SETTINGS | {"data__path": "d.csv", "data__time": "t", "window": "7d"}
    for rows in (2100, 2500, 3000):
        write(frame[:rows], "d.csv")
        found = command(**settings)
    assert found["resumed_at"] == frame.y[:2500].count()
    assert found["runs"] == command(**settings, workdir="fresh")["runs"]


def test_a_shuffled_file_that_only_gained_rows_starts_again(command, frame):
    settings = SETTINGS | {"data__path": "d.csv", "data__shuffle": True}
    for rows in (2000, 2500):
        write(frame[:rows], "d.csv")
        found = command(**settings)
    assert found == command(**settings, workdir="fresh")
    write(frame.assign(a=frame.a.mask(frame.index == 1500, 0)), "d.csv")
    assert "it has changed" in command(**settings, status=2)


def test_a_config_may_hold_a_frame_that_grows(command, frame, monkeypatch):
    config = {key.replace("__", "."): value for key, value in SETTINGS.items()}
    monkeypatch.setattr("rolling_regret.report.page.write", lambda *arguments: None)
    rr.run_config(config | {"data.path": frame[:1000]}, "out")
    grown, whole = (rr.run_config(config | {"data": {"path": frame}}, x) for x in ("out", "whole"))
    assert grown.summary["runs"] == whole.summary["runs"] and grown.summary["resumed_at"]


def test_a_sweep_that_gains_runs_runs_only_those(command, frame, monkeypatch):
    write(frame, "d.csv")
    settings = SETTINGS | {"data__path": "d.csv"}
    (first,) = command(**settings)["runs"]
    started, start = [], group.RunningGroup.__init__
    monkeypatch.setattr(
        group.RunningGroup, "__init__", lambda *x: started.extend(x[1].group.runs) or start(*x)
    )
    settings |= {"learners": "convg_adam,ogd", "step_sizes": "0.01,0.1"}
    runs = command(**settings)["runs"]
    assert runs[0] == first and len(started) == 3
    fresh = command(**settings, workdir="fresh")["runs"]
    assert sorted(x["mean_loss"] for x in runs) == sorted(x["mean_loss"] for x in fresh)
    assert command(**settings)["runs"] == runs
    assert [run.live().params.tolist() for run in rr.load("out").runs] == [
        x.params.tolist() for x in rr.load("out").runs
    ]
    assert "it has 4 runs" in command(**SETTINGS, data__path="d.csv", status=2)
