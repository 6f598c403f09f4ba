import concurrent.futures
import pathlib
import signal

import pytest
from absl import flags

import rolling_regret as rr
from rolling_regret.experiment import console
from rolling_regret.report import page
from rolling_regret.workdir import files

SMALL = {
    "data.generator": "teacher",
    "data.limit": 300,
    "window": 100,
    "learners": "ogd",
    "step_sizes": 0.1,
    "regret.enabled": False,
}


@pytest.fixture
def reports(tmp_path, monkeypatch):
    """The results whose report was asked for. None is drawn."""
    monkeypatch.chdir(tmp_path)
    asked = []
    monkeypatch.setattr(page, "write", asked.append)
    return asked


def test_it_gives_the_commands_results_and_report_on_any_thread(command):
    expected, before = command(**SMALL), flags.FLAGS.flag_values_dict()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        results = pool.submit(rr.run_config, SMALL, "library").result()
    assert results.summary == expected == rr.load("library").summary
    assert "ogd" in pathlib.Path("library/report.html").read_text()
    assert flags.FLAGS.flag_values_dict() == before


def test_overrides_reach_derived_fields_and_leave_the_config_alone(reports):
    config = rr.default_config()
    config.burn_in = config.get_ref("window") // 2
    (run,) = rr.run_config(config, "out", overrides=SMALL).runs
    assert (run.summary["window"], run.summary["burn_in"]) == (100, 50)
    assert (config.window, config.burn_in, config.data.limit) == (1000, 500, None)


@pytest.mark.parametrize(
    ("sweep", "windows"),
    [
        ("def sweep(add, config): add(); add(window=config.window // 2)", [100, 50]),
        ("def sweep(add, window=20): add(window=window)", [20]),
    ],
)
def test_a_file_brings_its_argument_sweep_and_learners(reports, sweep, windows):
    pathlib.Path("c.py").write_text(
        "import optax\n"
        "def get_config(seed): return {'seed': seed, 'window': 7}\n"
        f"def learners(): return {{'mine': optax.sgd}}\n{sweep}\n"
    )
    runs = rr.run_config("c.py:5", "out", overrides=SMALL | {"learners": "mine"}).runs
    found = [(run.learner, run.summary["seed"], run.summary["window"]) for run in runs]
    assert found == [("mine", 5, window) for window in windows]


def test_ctrl_c_saves_then_raises_and_the_same_call_goes_on(reports, monkeypatch):
    config = SMALL | {"data.limit": 40_000}
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            console.ConsoleObserver, "on_progress", lambda *_: signal.raise_signal(signal.SIGINT)
        )
        rr.run_config(config, "out")
    assert [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)] == handlers
    (stopped,) = reports
    resumed, unbroken = rr.run_config(config, "out"), rr.run_config(config, "unbroken")
    assert 0 < stopped.runs[0].summary["samples"] == resumed.summary["resumed_at"] < 40_000
    assert resumed.summary["runs"] == unbroken.summary["runs"]


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({"data": {"limt": 5}}, None, "Did you mean 'data.limit'"),
        (SMALL, {"window": "wide"}, "window must be a whole number"),
        (pathlib.Path("absent.py"), None, "absent.py cannot be read"),
        (None, None, "config must be a ConfigDict"),
    ],
)
def test_a_mistake_is_named_before_the_workdir_is_made(reports, config, overrides, message):
    with pytest.raises(rr.InputError, match=message):
        rr.run_config(config, "out", overrides=overrides)
    assert not pathlib.Path("out").exists()


def test_a_workdir_in_use_is_refused(reports):
    with files.lock(pathlib.Path("out")), pytest.raises(rr.InputError, match="Another process"):
        rr.run_config(SMALL, "out")
