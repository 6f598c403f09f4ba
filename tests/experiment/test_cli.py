"""What the command loads before it answers, and what it keeps for its next launch."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from rolling_regret.launch import choices

import rolling_regret as rr
from rolling_regret import domains, losses
from rolling_regret._core import machine
from rolling_regret.cli import compile_cache
from rolling_regret.features import encoding, scaling
from rolling_regret.models import network
from rolling_regret.report import assistant, page
from rolling_regret.serving import learners
from rolling_regret.streams import generators
from tests import test_release


def test_the_choices_are_those_of_the_tables():
    tables = {
        "ACTIVATIONS": network.ACTIVATIONS,
        "CALENDAR": encoding.CALENDAR,
        "DOMAINS": domains.DOMAINS,
        "GENERATORS": generators.GENERATORS,
        "LEARNERS": learners.LEARNERS,
        "LOSSES": losses.LOSSES,
        "SCALES": scaling.SCALES,
    }
    expected = {name: tuple(table) for name, table in tables.items()}
    expected |= {"HASH_BITS": encoding.HASH_BITS, "MOST_HASH_BITS": encoding.MOST_HASH_BITS}
    assert {name: x for name, x in vars(choices).items() if name.isupper()} == expected


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["--help"], "--config.window"),
        (["--config=own.py", "--config.windwo=5"], "Did you mean 'window'?"),
        (["--wrokdir=out"], "Did you mean 'workdir'?"),
        (["--config.data.scale=standrad"], "Did you mean 'standard'?"),
    ],
)
def test_help_and_mistakes_do_not_load_jax(arguments, answer, tmp_path):
    (tmp_path / "own.py").write_text("import jax\ndef sweep(add): add()")
    call = [sys.executable, "-X", "importtime", "-m", "rolling_regret", *arguments]
    done = subprocess.run(call, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert answer in done.stdout + done.stderr
    assert "absl" in imported and not {"jax", "scipy", "rich"} & imported


def test_a_second_launch_compiles_nothing_and_a_damaged_cache_only_costs_time(tmp_path):
    environment = {x: y for x, y in os.environ.items() if "_CACHE_" not in x}
    environment |= {"XDG_CACHE_HOME": str(tmp_path)}
    folder = tmp_path / "rolling_regret/compiled"
    settings = "data.generator=teacher data.limit=60 window=20 learners=ogd step_sizes=0.1"

    def launched(workdir):
        call = [sys.executable, "-m", "rolling_regret", f"--workdir={tmp_path / workdir}"]
        call += [f"--config.{x}" for x in [*settings.split(), "regret.enabled=False"]]
        done = subprocess.run(call, env=environment, capture_output=True, text=True, check=True)
        assert "cache" not in done.stderr
        return done.stdout.replace(str(tmp_path / workdir), ""), sorted(folder.rglob("*-cache"))

    shown, entries = launched("first")
    assert len(entries) > 3 and folder.stat().st_mode & 0o777 == 0o700
    entries[0].write_bytes(entries[0].read_bytes()[:50])
    assert launched("second") == (shown, entries)


def test_trimming_keeps_what_was_used_last(tmp_path):
    (tmp_path / "host").mkdir()
    for name, used in (("a", 3), ("b", 1), ("c", 4), ("d", 2)):
        (path := tmp_path / f"host/{name}-cache").write_bytes(bytes(100))
        os.utime(path, (used, 0))
    compile_cache.trim(tmp_path, 250)
    assert sorted(x.name for x in tmp_path.glob("host/*")) == ["a-cache", "c-cache"]


def test_a_folder_that_others_can_write_to_is_not_trusted(tmp_path):
    for mode, private in ((0o700, True), (0o755, True), (0o770, False), (0o707, False)):
        tmp_path.chmod(mode)
        assert compile_cache.is_private(tmp_path) == private


@pytest.mark.parametrize("fails", [False, True])
def test_the_report_is_the_same_with_an_assistant(fails, command, tmp_path, monkeypatch):
    def written():
        paths = [tmp_path / "out/report.html", *tmp_path.glob("out/figures/*")]
        return {path.name: path.read_bytes() for path in paths}

    shutil.copytree(test_release.SECOND / "audit", "out")
    command("--report_only", draw=True)
    alone, stored, store = written(), [], page._store
    shutil.rmtree(tmp_path / "out/figures")
    (tmp_path / "out/report.html").unlink()
    monkeypatch.setattr(page, "_store", lambda *x: stored.append(x[1]) or store(*x))
    monkeypatch.setattr(machine, "usable", lambda: 2)
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        patch.delitem(sys.modules, "matplotlib")
        patch.setattr(sys, "executable", shutil.which("false") if fails else sys.executable)
        draw = stack.enter_context(assistant.started())
        patch.undo()
        draw(rr.load("out"))
    assert written() == alone
    assert len(set(stored)) == (len(alone) // 2 if fails else 0)


def test_a_figure_that_cannot_be_saved_is_a_message_also_with_an_assistant(command, tmp_path):
    settings = {"learners": "ogd", "step_sizes": 0.1, "window": 20, "regret__enabled": False}
    command(data__generator="teacher", data__limit=60, **settings)
    (tmp_path / "out/figures/error.pdf/in the way").mkdir(parents=True)
    call = [sys.executable, "-m", "rolling_regret", "--workdir=out", "--report_only"]
    done = subprocess.run(call, capture_output=True, text=True)
    assert done.returncode == 2 and "error.pdf could not be written" in done.stderr
    assert not (tmp_path / "out/report.html").exists()
