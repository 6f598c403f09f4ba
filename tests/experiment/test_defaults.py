"""With no key set, a raw file gives a good answer, and one bad row does no lasting harm."""

import json
import pathlib

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.data.readers import inputs, parsed_rows
from rolling_regret.pipeline import scale as scaling

QUICK = {"data__path": "d.csv", "window": 200, "regret__enabled": False}
ONE = QUICK | {"learners": "ogd", "step_sizes": 0.3}


def linear(count=1600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(count, 3)), columns=[*"abc"])
    return frame.assign(y=frame @ [1.0, -2.0, 0.5] + 0.1 * rng.normal(size=count))


def summary(command, frame, workdir="out", **keys):
    frame.to_csv("d.csv", index=False)
    return command(workdir=workdir, **keys)


def test_classes_get_probabilities_and_auto_runs(command):
    frame = linear().assign(y=lambda x: np.where(x.y > 0, "up", "down"))
    runs = summary(command, frame, **QUICK, step_sizes=0.1)["runs"]
    assert [(x["learner"], x["loss"]) for x in runs] == [
        (name, "logistic") for name in ("ogd", "convg_adam", "auto")
    ]
    assert rr.load("out").best.predict_proba({"a": [2], "b": [-2], "c": [0]})[0, 1] > 0.95


@pytest.mark.parametrize("column", ["b", "y", "w"])
@pytest.mark.parametrize("row", [0, 500])
def test_every_default_learner_recovers_from_a_wild_value(command, column, row):
    frame, keys = linear().assign(w=1.0), QUICK | {"step_sizes": 0.3, "data__weight": "w"}
    summary(command, frame, "clean", **keys)
    frame.loc[row, column] = 1e9
    summary(command, frame, **keys)
    for clean, spoilt in zip(rr.load("clean").runs, rr.load("out").runs, strict=True):
        usual, found = (x.curve()["window_loss"][45:].sum() for x in (clean, spoilt))
        assert found < 1.1 * usual


@pytest.mark.parametrize("size", [1e-6, 1e9])
def test_labels_of_any_size_are_learnt(command, size):
    summary(command, linear().assign(y=lambda x: size * (x.y + 20)), **QUICK, learners="auto")
    assert rr.load("out").best.curve()["error"][-1] < 0.02 * size**2


def test_the_peak_scale_is_maxabs_as_of_the_last_block_without_wild_values():
    rows = np.random.default_rng(0).normal(size=(1024, 3)) * [1, 1e-6, 0]
    spoilt = rows.copy()
    spoilt[[0, 300, 400], 0] = 1e9, 1e9, 500
    rows[[0, 300, 400], 0] = 0
    found = scaling.Scaler("peak", 3, False).update(spoilt)[1]
    peaks = np.abs(rows[:768]).max(axis=0) + np.array([0, 0, 1])
    np.testing.assert_allclose(found[768:], rows[768:] / peaks)
    assert found[[300, 400], 0].tolist() == [4, 2]


RNG = np.random.default_rng(0)
KINDS = {
    "visits": (RNG.negative_binomial(2, 0.35, 1600), None),
    "rare counts": (RNG.poisson(0.4, 1600), None),
    "iris": (RNG.integers(3, size=1600), 3),
    "digits": (RNG.integers(10, size=1600), 10),
    "ratings": (RNG.choice(range(1, 6), 1600, p=[0.05, 0.1, 0.15, 0.3, 0.4]), 5),
    "flags": ((RNG.random(1600) < 0.005).astype(int), 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_counts_are_numbers_and_codes_are_classes(command, kind):
    labels, classes = KINDS[kind]
    found = summary(command, linear().assign(y=labels), **ONE)["groups"][0]
    assert len(found.get("classes") or ()) == (classes or 0)
    assert classes == 2 or f"taken as {'classes' if classes else 'quantities'}" in command.said


def test_labels_that_fit_neither_get_a_question(command):
    labels = np.repeat(range(20), [200, 1, 1, 1, 198] * 4)[:1600]
    message = summary(command, linear().assign(y=labels), **ONE, status=2)
    assert "model.loss=logistic" in message and "model.loss=squared" in message


@pytest.mark.parametrize("scale", ["peak", "maxabs", "standard"])
def test_rows_of_weight_zero_have_no_effect(command, scale):
    frame, keys = linear().assign(w=1.0), ONE | {"data__weight": "w", "data__scale": scale}
    keys |= {"step_sizes": 0.05}
    summary(command, frame.drop(index=range(5, 1600, 50)), "without", **keys)
    frame.loc[5::50] = [1e6, -1e6, 1e6, 1e6, 0]
    summary(command, frame, **keys)
    np.testing.assert_allclose(rr.load("out").best.params, rr.load("without").best.params, 1e-5)


def test_the_answer_opens_with_a_leak_or_a_baseline_that_wins(command):
    summary(command, linear().assign(y=lambda x: x.a + x.b), **ONE)
    assert "follows exactly from 'a', 'b'" in command.said[:200]
    walk = linear().assign(y=np.random.default_rng(0).normal(size=1600).cumsum())
    summary(command, walk, "walk", **ONE | {"step_sizes": 0.01})
    assert "last label" in command.said.split(". ")[0]


def test_a_file_that_is_sorted_by_class_is_told_to_shuffle(command):
    frame = linear().assign(y=lambda x: np.where(x.y > x.y.median(), "high", "low"))
    summary(command, frame, **ONE)
    assert "data.shuffle" not in command.said
    summary(command, frame.sort_values("y"), "sorted", **ONE)
    assert "data.shuffle" in command.said and "may not be linear" not in command.said


def test_sentences_without_spaces_are_learnt(command):
    rng = np.random.default_rng(0)
    good, noise = rng.random(1600) < 0.5, rng.choice([*"这个东西我们今天买了一些觉得"], (1600, 8))
    text = [
        "".join([*row[:4], "很好" if x else "太差", *row[4:]])
        for x, row in zip(good, noise, strict=True)
    ]
    keys = ONE | {"data__text": "review", "data__hash_bits": 12}
    found = summary(command, pd.DataFrame({"review": text, "y": good}), **keys)
    assert found["runs"][0]["error"]["mean"] < 0.02


def test_identifiers_that_a_spreadsheet_rounded_are_refused(command):
    frame = linear().assign(a="1.23457E+17")
    assert "spreadsheet" in summary(command, frame, **ONE, data__hashed="a", status=2)


def test_empty_rows_and_json_lines_give_the_clean_result(command):
    frame = linear().round(4).assign(t=pd.date_range("2024", periods=1600, freq="h").astype(str))
    keys = ONE | {"data__time": "t"}
    clean = summary(command, frame, **keys)["runs"]
    pathlib.Path("e.csv").write_text(frame.to_csv(index=False) + ",,,,\n" * 3)
    pathlib.Path("e.jsonl").write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    for name in ("e.csv", "e.jsonl"):
        assert command(workdir=f"out{name}", **keys | {"data__path": name})["runs"] == clean


def test_a_new_class_needs_no_flag(command):
    frame = linear().assign(y=["u", "v"] * 750 + ["w"] * 100)
    summary(command, frame[:1500], **ONE)
    assert summary(command, frame, **ONE)["groups"][0]["classes"] == ["u", "v", "w"]


def test_a_log_that_lost_its_first_file_keeps_its_results(command):
    for part in (1, 2):
        linear(400, part).to_csv(f"log{part}.csv", index=False)
    (before,) = command(**ONE | {"data__path": "log*.csv"})["runs"]
    pathlib.Path("log1.csv").unlink()
    (after,) = command(**ONE | {"data__path": "log*.csv"})["runs"]
    assert "lost its first rows" in command.err
    assert after["mean_loss"] == before["mean_loss"]


def test_a_line_that_is_still_being_written_is_called_so(command):
    pathlib.Path("d.csv").write_text(linear().to_csv(index=False) + "0.1,0.")
    assert "still being written" in command(**ONE, status=2)


def test_limits_give_a_message_and_long_delays_work(command, monkeypatch):
    found = summary(command, linear(), **ONE, data__label_delay=10**9)
    assert found["runs"][0]["mean_loss"] == pytest.approx((linear().y ** 2).mean() / 2, 1e-5)
    monkeypatch.setattr(parsed_rows, "LONGEST_LINE", 2**20)
    pathlib.Path("d.svm").write_text("0 1:1 2:1\n1" + " 1:1" * 2**20 + "\n")
    assert "limit of 1 MB" in command(workdir="long", **ONE | {"data__path": "d.svm"}, status=2)


def test_folders_name_columns_on_windows_too(tmp_path, monkeypatch):
    (tmp_path / "year=2024").mkdir()
    (tmp_path / "year=2024/a.csv").write_text("a,y\n1,2\n")
    with monkeypatch.context() as patch:
        patch.setattr(inputs.os.path, "relpath", lambda *_: "year=2024\\a.csv")
        patch.setattr(inputs.os, "sep", "\\")
        found = inputs.find(str(tmp_path))
    assert found[0].partition == {"year": "2024"}


def test_broken_versions_are_excluded():
    from packaging.requirements import Requirement

    lines = (pathlib.Path(__file__).parents[2] / "requirements.txt").read_text().splitlines()
    wanted = [Requirement(x) for line in lines if (x := line.split("#")[0].strip())]
    allowed = {x.name: x.specifier for x in wanted}
    assert "0.2.7" not in allowed["optax"]
    assert "18.0.0" not in allowed["pyarrow"] and "20.0.0" not in allowed["pyarrow"]
