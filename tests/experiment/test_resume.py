import errno
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import rolling_regret as rr
from experiments import common
from rolling_regret.workdir import files

FIXTURES = pathlib.Path(__file__).parent.parent / "fixtures"
BASE = ["--config.window=200", "--config.step_sizes=0.03,0.3", "--config.model.loss=logistic"]
FILE = [*BASE, "--config.data.path=data.csv"]
NO_REGRET = "--config.regret.enabled=False"


def content(workdir):
    """All of a workdir's results, in a form that compares exactly."""
    results = rr.load(workdir)
    weights = [run.params.tobytes() for run in results.runs]
    return results.summary["runs"], pq.read_table(f"{workdir}/curves.parquet").to_pydict(), weights


def all_bytes(workdir):
    return {
        path: path.read_bytes() for path in pathlib.Path(workdir).rglob("[!.]*") if path.is_file()
    }


def samples(workdir):
    path = pathlib.Path(workdir, "summary.json")
    return json.loads(path.read_text())["runs"][0]["samples"] if path.exists() else 0


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


SHUFFLED = [
    *FILE,
    "--config.data.scale=standard",
    "--config.data.shuffle",
    "--config.data.label_delay=9",
]
SPARSE = [*BASE, NO_REGRET, "--config.data.generator=targeting", "--config.stride=1"]
REGRESSION = [
    *BASE[:2],
    "--config.data.generator=teacher",
    "--config.learners=self_tuning,adam,ogd",
]


@pytest.mark.parametrize(
    "more",
    [
        pytest.param([*SHUFFLED, NO_REGRET, "--config.learners=ogd"], id="file without regret"),
        pytest.param(SHUFFLED, id="file", marks=pytest.mark.exhaustive),
        pytest.param(SPARSE, id="sparse", marks=pytest.mark.exhaustive),
        pytest.param(REGRESSION, id="regression"),
    ],
)
def test_raising_the_limit_gives_the_unbroken_run(command, table, more):
    command(*more, data__limit=5000, workdir="whole")
    resumed = [command(*more, data__limit=limit)["resumed_at"] for limit in (300, 4295, 5000, 5000)]
    assert resumed == [None, 300, 4295, 5000]
    assert content("out") == content("whole")


@pytest.mark.parametrize(
    "moments",
    [
        pytest.param([(25_000, 0.031)], id="once"),
        pytest.param(
            [(1, 0), (9000, 0.013), (25_000, 0.031)], id="thrice", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_killed_run_resumes_to_the_unbroken_run(command, moments):
    flags = [*BASE[:2], "--config.data.generator=gradual_regression", "--config.data.limit=60000"]
    flags += ["--config.learners=ogd,convg_adam", "--config.stride=5"]
    command(*flags, workdir="whole")
    for reached, pause in moments:
        with subprocess.Popen(common.command("out", *flags, "--save_seconds=0")) as process:
            wait_for(lambda reached=reached: samples("out") >= reached, process)
            time.sleep(pause)
            process.kill()
    assert 25_000 <= command(*flags)["resumed_at"] < 60_000
    assert content("out") == content("whole")


def test_a_full_disk_at_each_write_destroys_nothing(command, table, monkeypatch):
    flags, sync = [*FILE, NO_REGRET, "--config.learners=ogd"], os.fsync
    command(*flags, workdir="whole")
    command(*flags, data__limit=1000, workdir="start")
    for writes in range(6):  # The config, the curves, the checkpoint, two models and the summary.
        shutil.copytree("start", workdir := f"full{writes}")
        allowed = iter(range(writes))

        def fill_up(descriptor, allowed=allowed):
            if next(allowed, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fill_up)
        assert "No space left" in command(*flags, workdir=workdir, status=2)
        monkeypatch.setattr(os, "fsync", sync)
        assert samples(workdir) == 1000 and not list(pathlib.Path(workdir).rglob("*.partial"))
        command(*flags, workdir=workdir)
        assert content(workdir) == content("whole")


def test_misuse_of_a_workdir_is_explained_and_changes_nothing(command, table):
    flags = [*FILE, NO_REGRET]
    command(*flags, data__limit=1000)
    before = all_bytes("out")
    assert "window was 200, and is now 300" in command(*flags, "--config.window=300", status=2)
    assert "5 runs" in command(*flags, "--config.learners=ogd", status=2)
    assert "already at sample 1,000" in command(*flags, data__limit=500, status=2)
    with files.lock(pathlib.Path("out")):
        assert "Another process" in command(*flags, status=2)
    data = pathlib.Path("data.csv")
    data.write_text(data.read_text().replace("1", "2", 1))
    assert "has changed" in command(*flags, status=2)
    assert all_bytes("out") == before
    (part := next(pathlib.Path("out/curves.parquet").iterdir())).unlink()
    for how in (flags, ["--report_only"]):
        assert "curves.parquet is damaged" in command(*how, status=2)
    part.write_bytes(before[part])
    checkpoint = files.checkpoint_path(pathlib.Path("out"), 0)
    whole = before[checkpoint]
    for damaged in (b"", whole[:-100], whole[:-1] + bytes([whole[-1] ^ 1])):
        checkpoint.write_bytes(damaged)
        assert "is damaged" in command(*flags, status=2)
        assert all_bytes("out") == before | {checkpoint: damaged}


@pytest.mark.parametrize("name", ["config.json", "report.html", "models"])
def test_a_folder_with_other_peoples_files_is_refused(command, name):
    pathlib.Path(name).write_text('{"format": 1}')
    assert f"write over its {name}" in command(NO_REGRET, workdir=".", status=2)
    assert all_bytes(".") == {pathlib.Path(name): b'{"format": 1}'}


def test_a_change_to_what_learners_depends_on_is_refused(command, table):
    def launch(momentum, limit, rule="sgd", **options):
        pathlib.Path("own.py").write_text(
            f"from optax import {rule} as rule\nMOMENTUM, LIMIT = {momentum}, 0\nUNTIL = {limit}\n"
            "def make(step): return rule(step, MOMENTUM)\n"
            "def learners(): return {'own': make}\n"
            "def get_config(): return {'learners': 'own', 'data': {'limit': UNTIL}}\n"
        )
        return command("--config=own.py", *FILE, NO_REGRET, **options)

    launch(0.5, 300)
    assert launch(0.5, 400)["resumed_at"] == 300
    assert "learners() has changed" in launch(0.9, 500, status=2)
    assert "what it imports" in launch(0.5, 500, "adam", status=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_live_stream_with_a_report(command, table, number):
    flags = [*BASE, NO_REGRET, "--config.learners=ogd"]
    command(*flags, data__path="data.csv", workdir="whole")
    arguments = common.command("out", *flags, "--config.data.path=-", "--save_seconds=0.1")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as process:
        process.stdin.write(pathlib.Path("data.csv").read_bytes())
        process.stdin.flush()
        wait_for(lambda: samples("out") == 5000, process)  # The summary is current while it waits.
        process.send_signal(number)
        assert process.wait(120) == 0
    assert "results so far, after 5,000" in pathlib.Path("out/report.html").read_text()
    assert content("out") == content("whole")


@pytest.fixture
def pipe(command, monkeypatch):
    def pipe(text, *more, **options):
        pathlib.Path("pipe").write_text(text)
        with open("pipe") as file:
            monkeypatch.setattr(sys, "stdin", file)
            return command(*BASE, NO_REGRET, "--config.data.path=-", *more, **options)

    return pipe


def test_a_pipe_keeps_its_work_and_resumes_or_appends(command, pipe, table, monkeypatch):
    header, *rows = pathlib.Path("data.csv").read_text().splitlines(keepends=True)
    monkeypatch.setattr("rolling_regret.data.formats.text.PIECE_BYTES", 2**16)

    def piped(lines, *more, **options):
        return pipe(header + "".join(lines), *more, **options)

    command(*FILE, NO_REGRET, workdir="whole")
    message = piped([*rows[:3000], "1,2,3,7\n"], status=2)
    assert "standard input, line 3,002" in message and "data.classes" in message
    assert 1000 < samples("out") <= 3000 and not rr.load("out").summary["complete"]
    assert "--append" in piped(rows[1:], status=2)
    swapped = [",".join((b, a, rest)) for a, b, rest in (row.split(",", 2) for row in rows)]
    assert "--append" in piped(swapped, status=2)
    piped(rows[:4000])
    piped(rows[4000:], "--append")
    for again in (rows[:4000], rows[4000:]):
        assert "learnt before" in piped(again, "--append", status=2)
    assert content("out") == content("whole")


@pytest.mark.exhaustive
def test_an_appended_batch_may_lack_a_class_and_a_category(pipe):
    first, second = "1,a,x\n2,b,y\n3,c,z\n" * 100, "2,b,y\n" * 100

    pipe("n,kind,label\n" + first + second, workdir="whole")
    pipe("n,kind,label\n" + first)
    assert "the same header" in pipe(second, "--append", status=2)
    pipe("n,kind,label\n" + second, "--append")
    assert content("out") == content("whole")


def test_a_stored_workdir_of_format_1_opens_and_resumes(command):
    shutil.copytree(FIXTURES / "format1", "stored")
    flags = ["--config=stored/config.py", "--config.data.path=stored/data.csv"]
    best = rr.load("stored/workdir").best
    assert best.summary["samples"] == 300 and len(best.curve()["start"]) == 51
    assert best.predict({"x": [3, -3], "kind": ["a", "b"]}).tolist() == ["yes", "no"]
    command("--report_only", workdir="stored/workdir", draw=True)
    resumed = command(*flags, data__limit=0, workdir="stored/workdir")
    fresh = command(*flags, data__limit=0, workdir="fresh")
    assert resumed["resumed_at"] == 300
    for ours, theirs in zip(resumed["runs"], fresh["runs"], strict=True):
        assert ours.get("auc") is None and theirs["auc"] > 0.5  # Its first rows were not counted.
        assert ours["mean_loss"] == pytest.approx(theirs["mean_loss"], rel=1e-4)
        assert ours["worst_regret"]["upper"] == pytest.approx(
            theirs["worst_regret"]["upper"], rel=0.02
        )
    np.testing.assert_allclose(
        *(rr.load(x).best.params for x in ("stored/workdir", "fresh")), atol=1e-4
    )
