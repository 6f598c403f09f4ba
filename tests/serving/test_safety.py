"""Nothing is lost or leaked."""

import os
import pathlib
import re
import shlex
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from safetensors import numpy as safetensors
from sklearn import datasets, linear_model, model_selection, pipeline, preprocessing

import rolling_regret as rr
from rolling_regret.data.readers import cache
from rolling_regret.sklearn import OnlineClassifier, OnlineRegressor

KEYS = {"data__path": "d.csv", "window": 50, "step_sizes": 0.1, "regret__enabled": False}
ROW = {"a": 0.5, "b": 0.25}


@pytest.fixture
def frame(command):
    table = pd.DataFrame(np.random.default_rng(0).random((400, 3)), columns=[*"aby"])
    table.to_csv("d.csv", index=False)
    return table


@pytest.mark.parametrize("learner", ["kalman", "auto", "convg_adam"])
def test_a_row_that_would_overflow_is_refused_and_the_state_kept(command, frame, learner):
    command(**KEYS, learners=learner)
    live = rr.load("out").best.live()
    before = live.predict_one(ROW)
    for label, weight in ((1e20, 1), (1, 1e39)):
        with pytest.raises(rr.InputError, match="too large"):
            live.learn_one(ROW, label, weight)
    with pytest.raises(rr.InputError, match="missing in row 1"):
        live.learn([ROW, ROW], [1.0, None])
    assert live.predict_one(ROW) == before


def test_an_estimator_that_diverges_raises():
    features = np.random.default_rng(0).random((2000, 100))
    with pytest.raises(rr.InputError, match="smaller step size"):
        OnlineRegressor("ogd", step_size=1).fit(features, features.sum(axis=1))


@pytest.mark.exhaustive
def test_the_default_estimator_learns_where_a_large_step_diverges():
    features = np.random.default_rng(0).random((2000, 100))
    assert OnlineRegressor().fit(features, features.sum(1)).score(features, features.sum(1)) > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_digits])
def test_the_classifier_cross_validates_as_scikit_learns_does(load):
    scaled = preprocessing.StandardScaler(), linear_model.SGDClassifier(random_state=0)
    ours, theirs = (
        model_selection.cross_val_score(x, *load(return_X_y=True), cv=3).mean()
        for x in (OnlineClassifier(), pipeline.make_pipeline(*scaled))
    )
    assert ours > theirs - 0.02


def test_settings_that_an_estimator_cannot_heed_are_refused():
    data = np.eye(3), np.arange(3.0)
    with pytest.raises(rr.InputError, match="window"):
        OnlineRegressor(window="7d").fit(*data)
    started = OnlineRegressor("ogd").partial_fit(*data)
    with pytest.raises(rr.InputError, match="step_size cannot change"):
        started.set_params(step_size=1).partial_fit(*data)


def test_saving_touches_only_its_own_file_and_keeps_its_mode_and_link(command, frame):
    command(**KEYS, learners="ogd")
    live, notes, real, link = (
        rr.load("out").best.live(),
        *map(pathlib.Path, (".tmp_notes", "a", "b")),
    )
    notes.write_text("mine")
    live.save(real)
    real.chmod(0o600)
    link.symlink_to(real)
    live.learn_one(ROW, 1.0)
    live.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and notes.exists()
    assert rr.Live.load(real).predict_one(ROW) == live.predict_one(ROW)


def test_a_private_files_workdir_is_private_and_holds_none_of_its_rows(command, frame):
    os.chmod("d.csv", 0o600)
    command(**KEYS, learners="ogd")
    stored = [x for x in pathlib.Path("out").rglob("*") if x.is_file() and x.stat().st_size]
    assert len(stored) > 3 and not any(x.stat().st_mode & 0o077 for x in stored)
    rows = {tuple(row) for row in frame[["a", "b"]].to_numpy().round(5)}
    for path in pathlib.Path("out").rglob("*.safetensors"):
        tables = [x for x in safetensors.load_file(path).values() if x.ndim == 2 and len(x) > 9]
        assert sum(tuple(row[:2]) in rows for x in tables for row in x.round(5)) < 5


def test_parsing_leaves_nothing_behind(command, frame, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setattr(cache.tempfile, "tempdir", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert len(rr.streams.read("d.csv").arrays()[1]) == 400 and not list(folder.iterdir())


@pytest.mark.exhaustive
def test_the_docs_server_saves_when_it_is_told_to_end(tmp_path):
    page = (pathlib.Path(__file__).parents[2] / "docs/serving.md").read_text()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = "\n".join([*re.findall(r"```python\n(.*?)```", page, re.S)[:4], f"serve({port})"])
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as server:
        (line,) = re.findall(r"(?m)^curl .*", page)
        curl = [*shlex.split(line.replace("8000", str(port))), "--fail", "--noproxy", "*"]
        while subprocess.run(curl, capture_output=True).returncode:
            assert server.poll() is None
            time.sleep(0.2)
        before = rr.Live.load(tmp_path / "clicks.safetensors").params
        server.send_signal(signal.SIGTERM)
    assert (rr.Live.load(tmp_path / "clicks.safetensors").params != before).any()
