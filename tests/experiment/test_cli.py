"""What the command loads before it answers, and what it keeps for its next launch."""

import os
import shutil
import subprocess
import sys

import pytest

from rolling_regret.cli import choices, compile_cache, main
from rolling_regret.config import config_file, keys
from rolling_regret.data import formats
from rolling_regret.experiment import plan
from rolling_regret.pipeline import learners, scale
from tests import test_release


def test_help_lists_every_key_with_its_choices(capsys):
    main.main(["rolling-regret", "--help"])
    shown = capsys.readouterr().out
    assert all(f"--config.{key} " in shown for key in keys.KEYS)
    assert all(name in shown for name in (*learners.LEARNERS, *scale.SCALES, "parquet"))


def test_the_help_lists_the_names_that_the_tables_define():
    defined = plan.choices(config_file.ConfigFile()) | {"data.format": list(formats.BY_NAME)}
    del defined["model.name"]  # Its own help names the one that is built in.
    assert defined == choices.BY_KEY


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["--config=own.py", "--config.windwo=5"], "Did you mean 'window'?"),
        (["--help"], "From: ogd, convg_adam"),
        (["--wrokdir=out"], "Did you mean 'workdir'?"),
        (["--config.window=-1"], "window must be"),
    ],
)
def test_mistakes_in_the_flags_do_not_load_jax(arguments, answer, tmp_path):
    (tmp_path / "own.py").write_text("import jax\ndef sweep(add): add()")
    call = [sys.executable, "-X", "importtime", "-m", "rolling_regret", *arguments]
    done = subprocess.run(call, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert answer in done.stdout + done.stderr
    assert "absl" in imported and not {"jax", "scipy", "rich"} & imported


@pytest.mark.exhaustive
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


def test_a_figure_that_cannot_be_saved_is_a_message(command, tmp_path):
    shutil.copytree(test_release.SECOND / "features", "out")
    (tmp_path / "out/figures/regret.pdf/in the way").mkdir(parents=True)
    assert "regret.pdf could not be written" in command("--report_only", draw=True, status=2)
    assert not (tmp_path / "out/report.html").exists()
