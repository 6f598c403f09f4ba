"""What was written against a release, or stored by it, keeps working.

`make test` opens every stored file, and resumes some of each format and kind. `.ci/run` runs all.
"""

import json
import pathlib
import runpy
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from tests.cases import exhaustive_except

RELEASE = pathlib.Path(__file__).parent / "fixtures/release_0_1"
PROGRAM = runpy.run_path(str(RELEASE / "program.py"))
SECOND = RELEASE.with_name("release_0_2")
CASES = runpy.run_path(str(RELEASE / "config.py"))["CASES"]
MISREAD = RELEASE.with_name("release_0_1_misread")
KINDS = RELEASE.with_name("release_0_2_kinds")
KIND_NAMES = list(json.loads((KINDS / "results.json").read_text()))[:-1]

FIXTURES = RELEASE.parent


# None still means no delay. An axis is needed only where the changelog says so.
NOW_NONE = {("auto", "label_delay"), ("fixed_share", "label_delay"), ("window_sums", "axis")}


def recorded(name, release=RELEASE):
    return json.loads((release / name).read_text())


def assert_holds(found, expected, rel, place=""):
    """Everything that was recorded is still there. There may be more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if place.endswith("refitted") and key != "1":  # As the changelog says.
                continue
            loose = key == "worst_regret"  # Two valid intervals, each within regret.rtol.
            assert_holds(found[key], value, 0.02 if loose else rel, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        assert_holds(found, dict(enumerate(expected)), rel, place)
    else:
        assert found == (pytest.approx(expected, rel) if type(expected) is float else expected), (
            place
        )


@pytest.mark.parametrize("release", [RELEASE, SECOND], ids=lambda x: x.name)
def test_signatures_only_gain_optional_parameters(release):
    now = PROGRAM["interface"]()["names"]
    for name, before in recorded("interface.json", release)["names"].items():
        assert name in now
        before = [] if name == "Live" else before  # One comes from a run, or from `Live.load`.
        placed = [x for x in before if x[1] != "KEYWORD_ONLY"]
        assert [x[:2] for x in now[name][: len(placed)]] == [x[:2] for x in placed], name
        defaults = {x[0]: x[2] for x in now[name]}
        changed = {(name, x[0]) for x in before if x[2] not in (None, defaults[x[0]])}
        assert changed <= NOW_NONE
        assert name == "Live" or all(
            defaults[x] for x in defaults.keys() - {x[0] for x in before}
        ), name


@pytest.mark.parametrize("release", [RELEASE, SECOND], ids=lambda x: x.name)
def test_config_keys_keep_their_defaults(release):
    now = json.loads(json.dumps(PROGRAM["interface"]()["config"]))
    assert now["learners"] == ["ogd", "convg_adam", "auto"]  # As the changelog says.
    now["learners"] = ["ogd", "convg_adam"]
    assert_holds(now, recorded("interface.json", release)["config"], rel=0)


def list_folders_with(name):
    return sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.rglob(name))


@pytest.mark.parametrize("folder", list_folders_with("summary.json"))
def test_every_stored_workdir_opens(folder, tmp_path):
    shutil.copytree(FIXTURES / folder, tmp_path / "out")
    stored = recorded("summary.json", FIXTURES / folder)["runs"]
    runs = rr.load(tmp_path / "out").runs
    assert [run.summary["mean_loss"] for run in runs] == [run["mean_loss"] for run in stored]
    begun = [run for run in runs if run.summary["status"] != "pending"]
    for run in begun:
        assert len(run.curve()["start"])
        assert run.summary.get("logged") or run.params is not None


@pytest.mark.parametrize("folder", list_folders_with("live.safetensors"))
def test_every_stored_live_file_opens(folder):
    assert rr.Live.load(FIXTURES / folder / "live.safetensors").params is not None


@pytest.mark.exhaustive
def test_a_program_keeps_its_results():
    now = PROGRAM["results"]()
    for name, expected in recorded("results.json").items():
        np.testing.assert_allclose(now[name], expected, rtol=2e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "case", exhaustive_except(CASES, ["late_labels", "network", "own_optimizer"])
)
def test_a_half_finished_workdir_goes_on_to_the_releases_own_result(command, case):
    shutil.copytree(RELEASE / case, "out")
    assert len(rr.load("out").best.curve()["start"]) == 66
    summary = command(f"--config={RELEASE}/config.py:{case}", data__limit=260)
    assert summary["resumed_at"] == 150
    for found, expected in zip(summary["runs"], recorded(f"{case}.json")["runs"], strict=True):
        assert_holds(found, expected, rel=1e-3)
    assert len(rr.load("out").best.curve()["start"]) == 121


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["audit", "features"])
def test_a_workdir_and_a_live_learner_of_the_second_release_go_on(command, case):
    shutil.copytree(SECOND / case, "out")
    shutil.copy(SECOND / "log.csv", ".")
    summary = command(f"--config={SECOND}/config.py:{case}", data__limit=260)
    assert summary["resumed_at"] == 150
    assert_holds(summary["runs"], recorded(f"{case}.json", SECOND), rel=1e-3)
    if case == "features":
        live, rest = rr.Live.load(SECOND / "live.safetensors"), pd.read_csv("log.csv")[150:]
        live.learn(rest.drop(columns="y"), rest["y"])
        np.testing.assert_allclose(live.params, rr.load("out").best.params, atol=1e-4)


@pytest.fixture
def kinds(command, monkeypatch):
    """Runs a case on a copy of the fixtures, with the whole table on standard input."""
    shutil.copytree(KINDS, ".", dirs_exist_ok=True)
    with open("table.csv") as table:
        monkeypatch.setattr(sys, "stdin", table)
        yield lambda case, how, **more: command(
            f"--config=config.py:{case}", workdir=f"{case}/{how}", **more
        )


def some_rows(case):
    rows = pd.read_csv(KINDS / "table.csv").query("b != -999")[-6:]
    return {"libsvm": np.eye(1100)[:6], "sweep": np.eye(4)}.get(case, rows)


@pytest.mark.parametrize("how", ["finished", "interrupted"])
@pytest.mark.parametrize("case", KIND_NAMES)
def test_each_kind_of_workdir_opens_predicts_and_resumes(kinds, case, how):
    expected, run = recorded("results.json", KINDS)[case], rr.load(f"{case}/{how}").runs[0]
    found = run.params["w"] if case == "custom_model" else run.scores(some_rows(case))
    np.testing.assert_allclose(found, expected[how], rtol=1e-6)
    summary = kinds(case, how)
    assert summary["resumed_at"] == run.summary["samples"] and summary["complete"]
    if (case, how) == ("features", "interrupted"):
        # It stopped at a probe, before the next row's time had shown which labels were due.
        del expected["runs"][0]["effective_step"]
    assert_holds(summary["runs"], expected["runs"], rel=1e-3)
    curve = rr.load(f"{case}/{how}").runs[0].curve()
    assert curve.keys() == expected["curve"].keys()
    for name in curve.keys() - {"regret_lower", "regret_upper"}:
        np.testing.assert_allclose(curve[name][-3:], np.array(expected["curve"][name], float), 1e-3)


@pytest.mark.parametrize("case", ["features", "libsvm", "network", "arff"])
def test_a_live_file_goes_on_as_its_workdir_does(kinds, case):
    lives = rr.Live.load(f"{case}/live.safetensors"), rr.load(f"{case}/finished").best.live()
    rest = pd.read_csv("table.csv").replace(-999, np.nan)[150:]
    samples = {"features": (rest, rest.y, rest.w), "arff": (rest, rest.n, rest.w)}
    samples["libsvm"] = [x[150:] for x in rr.streams.read("wide.svm").arrays()]
    kinds(case, "finished")
    expected = rr.load(f"{case}/finished").best.scores(some_rows(case))
    for live in lives:
        live.learn(*samples.get(case, (rest, rest.n)))
        np.testing.assert_allclose(live.scores(some_rows(case)), expected, 1e-3, 1e-4)
        if case != "network":
            np.testing.assert_allclose(
                live.params, rr.load(f"{case}/finished").best.params, 0, 1e-4
            )


@pytest.mark.parametrize("name", ["lazy", "batched", "tracker", "auditor"])
def test_stored_arrays_go_on(name):
    fresh, data, play = runpy.run_path(str(KINDS / "states.py"))["objects"]()[name]
    with np.load(KINDS / "states.npz") as file:
        arrays = {x.split(":")[1]: file[x] for x in file if x.startswith(name)}
    rest = tuple(part[150:] for part in data)
    if play:
        fresh.restore(arrays)
        found = play(fresh, rest)
    else:
        state = rr.RunState.from_arrays(arrays, rr.init_state(fresh["optimizer"], fresh["model"]))
        found = rr.run(**fresh, data=rest, state=state).losses[-10:]
    np.testing.assert_allclose(found, recorded("results.json", KINDS)["states"][name], 1e-3, 1e-5)


@pytest.mark.exhaustive
def test_a_workdir_that_took_numbers_for_classes_goes_on_with_them(command):
    shutil.copytree(MISREAD, ".", dirs_exist_ok=True)
    config, data, run = recorded("results.json", MISREAD)["sales"].values()
    summary = rr.run_config(config | {"data.limit": 0}, "sales").best.summary
    assert summary["mean_loss"] == pytest.approx(run["mean_loss"])
    assert list(rr.load("sales").best.classes) == data["classes"]


@pytest.mark.parametrize("case", ["frame", "times"])
def test_a_workdir_that_learnt_other_rows_than_are_read_now_opens_but_does_not_go_on(command, case):
    shutil.copytree(MISREAD, ".", dirs_exist_ok=True)
    config, data, _ = recorded("results.json", MISREAD)[case].values()
    now, before = rr.streams.read(config["data.path"], target="y"), rr.load(case)
    assert (now.length, now.classes and list(now.classes)) != (data["rows"], data["classes"])
    row = dict.fromkeys(before.best.columns or (), 1.0) or np.ones(data["features"])
    assert np.isfinite(before.best.scores(row)).all()
    with pytest.raises(rr.InputError, match="read other rows"):
        rr.run_config(config | {"data.limit": 0}, case)
    assert rr.load(case).summary == before.summary and len(before.best.curve()["start"])


@pytest.mark.parametrize("case", exhaustive_except(["series", "log", "field"], ["log"]))
def test_the_files_of_format_2_open_and_go_on(command, case):
    shutil.copytree(folder := RELEASE.with_name("format2"), ".", dirs_exist_ok=True)
    made, expected = runpy.run_path("make.py"), recorded("results.json", folder)
    assert rr.run_config(made["COMMON"] | made["CASES"][case], case).summary["resumed_at"] == 210
    np.testing.assert_allclose(made["results"](case), expected[case], rtol=1e-3)
    live = rr.Live.load("live.safetensors")
    live.label("first", 1.0)
    later = made["ROW"] | {"t": "2024-06-02T00:00:00+02:00"}
    assert live.predict_interval_one(later) == pytest.approx(expected["live"], rel=1e-3)
