"""Workdirs that release 0.1 began, on files that are now read otherwise, keep their reading.

Each stopped after 20 samples. `results.json` has what that release gave for the whole file.
"""

import json
import pathlib
import shutil

import pytest

import rolling_regret as rr
from rolling_regret.config import config_file, keys
from rolling_regret.experiment import plan, store
from rolling_regret.streams import base

LEGACY = pathlib.Path(__file__).parent / "legacy"
RESULTS = json.loads((LEGACY / "results.json").read_text())


@pytest.mark.parametrize("case", RESULTS)
def test_a_workdir_goes_on_with_the_reading_that_it_began_with(case, tmp_path, monkeypatch):
    monkeypatch.setattr("rolling_regret.report.page.write", lambda *arguments: None)
    monkeypatch.chdir(shutil.copytree(LEGACY, tmp_path / "legacy"))
    config, data, run = RESULTS[case].values()
    now = rr.streams.read(config["data.path"], target="y")
    assert (now.length, now.classes and list(now.classes)) != (data["rows"], data["classes"])
    for limit in (30, 0):  # The second time, from a checkpoint that this release wrote.
        rr.run_config(config | {"data.limit": limit}, case)
    summary = json.loads(pathlib.Path(case, "summary.json").read_text())
    assert summary["resumed_at"] == 30
    assert {key: summary["groups"][0][key] for key in data} == data
    assert {key: summary["runs"][0][key] for key in run} == pytest.approx(run, rel=1e-4)


def test_a_group_that_had_not_started_reads_as_the_others_did(tmp_path):
    file = config_file.ConfigFile(source="def sweep(add): add(); add({'data.scale': 'none'})")
    planned = plan.make(file, keys.parsed(RESULTS["sales"]["config"]))
    old, new = (store.Store(x, planned).groups()[1] for x in (LEGACY / "sales", tmp_path))
    assert (old.reading, new.reading) == (base.LEGACY_READING, base.READING)
