"""A stop in the middle of solves, or of a pipe's silence."""

import os
import signal
import sys
import types

import pytest

from rolling_regret.config import config_file, keys
from rolling_regret.experiment import checkpointing, console, plan, runner
from rolling_regret.regret import search
from tests.cases import exhaustive
from tests.experiment.test_resume import content

SETTINGS = {"data.path": "data.csv", "window": 200, "step_sizes": 0.1, "regret.max_solves": 8}
FLAGS = [f"--config.{key}={value}" for key, value in SETTINGS.items()]


class Impatient(runner.Observer):
    """Stops at the first solve once so many samples are learnt."""

    def __init__(self, after):
        self.after, self.position, self.stopped = after, 0, False

    def on_progress(self, position):
        self.position = position

    def stopping(self):
        return self.stopped

    def out_of_time(self):
        self.stopped = self.position >= self.after
        return self.stopped


def planned(**changes):
    return plan.make(config_file.ConfigFile(), keys.parse_settings(SETTINGS | changes))


@pytest.mark.parametrize(
    ("after", "kept"), [exhaustive(4096, 4096), (5000, 5000)], ids=["update", "look"]
)
def test_abandoned_solves_resume_to_the_unbroken_run(
    command, table, tmp_path, monkeypatch, after, kept
):
    monkeypatch.setattr("rolling_regret.experiment.sources._MAX_BATCH_ROWS", 1024)
    whole = command(*FLAGS, workdir="whole")
    (snapshot,) = runner.snapshots(runner.GroupJob(planned().groups[0]), Impatient(after), 1e9)
    about = snapshot.checkpoint.metadata
    assert (about.samples, about.complete) == (kept, False)
    for outcome, run in zip(about.runs.values(), whole["runs"], strict=True):
        if kept == 4096:
            assert "was stopped" in outcome.scores.regret_message
        else:
            assert outcome.scores.worst_regret.upper >= run["worst_regret"]["lower"]
    checkpointing.Store(tmp_path / "out", planned()).save(snapshot)
    assert command(*FLAGS)["resumed_at"] == kept
    assert content("out") == content("whole")


def test_a_stop_does_not_wait_for_a_silent_pipe(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, b"a,y\n1,2\n")
    answers, observer = iter([False, False]), runner.Observer()
    observer.stopping = lambda: next(answers, True)
    with open(reading) as pipe, open(writing, "w"):
        monkeypatch.setattr(sys, "stdin", pipe)
        group = planned(**{"data.path": "-"}).groups[0]
        assert not list(runner.snapshots(runner.GroupJob(group), observer, 1))


def test_solves_are_reported_only_to_the_innermost_watcher():
    outer, inner = [], []
    with search.watch_solves(outer.append):
        with search.watch_solves(inner.append):
            search.report_progress(1)
        search.report_progress(2)
    search.report_progress(3)
    assert (inner, outer) == ([1], [2])


def test_the_console_shows_solves_and_runs_out_of_time_after_a_signal(capsys, monkeypatch):
    observer, clock = console.ConsoleObserver(), [1e12]
    monkeypatch.setattr(console, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    with observer.watching():
        observer.on_solves(1200)
        signal.raise_signal(signal.SIGINT)
    assert "Certifying regret: 1,200 solves" in capsys.readouterr().err
    assert observer.stopping() and not observer.out_of_time()
    clock[0] += 2
    assert observer.out_of_time()
