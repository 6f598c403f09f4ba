"""What was written against a release, or stored by it, keeps working."""

import json
import pathlib
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.results import files

RELEASE = pathlib.Path(__file__).parent / "fixtures/release_0_1"
PROGRAM = runpy.run_path(str(RELEASE / "program.py"))
SECOND = RELEASE.with_name("release_0_2")
CASES = runpy.run_path(str(RELEASE / "config.py"))["CASES"]


def recorded(name, release=RELEASE):
    return json.loads((release / name).read_text())


def assert_holds(found, expected, rel, place=""):
    """Everything that was recorded is still there. There may be more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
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
        placed = [x for x in before if x[1] != "KEYWORD_ONLY"]
        assert [x[:2] for x in now[name][: len(placed)]] == [x[:2] for x in placed], name
        defaults = {x[0]: x[2] for x in now[name]}
        assert all(x[2] in (None, defaults[x[0]]) for x in before), name
        assert all(defaults[x] for x in defaults.keys() - {x[0] for x in before}), name


@pytest.mark.parametrize("release", [RELEASE, SECOND], ids=lambda x: x.name)
def test_config_keys_keep_their_defaults(release):
    now = json.loads(json.dumps(PROGRAM["interface"]()["config"]))
    assert_holds(now, recorded("interface.json", release)["config"], rel=0)


def test_a_program_keeps_its_results():
    now = PROGRAM["results"]()
    for name, expected in recorded("results.json").items():
        np.testing.assert_allclose(now[name], expected, rtol=2e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_a_half_finished_workdir_goes_on_to_the_releases_own_result(command, case):
    shutil.copytree(RELEASE / case, "out")
    assert len(rr.load("out").best.curve()["start"]) == 66
    summary = command(f"--config={RELEASE}/config.py:{case}", data__limit=260)
    assert summary["resumed_at"] == 150
    for found, expected in zip(summary["runs"], recorded(f"{case}.json")["runs"], strict=True):
        assert_holds(found, expected, rel=1e-3)
    assert len(rr.load("out").best.curve()["start"]) == 121
    before, now = (
        files.read_arrays(files.checkpoint_path(x, 0))[1]
        for x in (RELEASE / case, pathlib.Path("out"))
    )
    assert {x for x in before if not x.endswith("idle")} <= set(now)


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
